"""One package per algorithm, over the shared parts in `base`."""
