"""Buffers, and reading transitions, sequences and returns from any Tianshou buffer."""
