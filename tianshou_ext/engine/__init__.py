"""What runs a step: devices, optimizers, compiling, seeds and the process's own state."""
