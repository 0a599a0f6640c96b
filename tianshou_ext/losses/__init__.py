"""Pure tensor functions: network outputs in, per-element values out."""
