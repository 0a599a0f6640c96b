"""Simulators that step many copies at once, and take and give tensors."""
