"""The collector, the buffers, and sampling from any Tianshou buffer."""
