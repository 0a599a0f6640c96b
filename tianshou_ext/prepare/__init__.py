"""Opening a plan's env, probing it, and settling what was left to "auto"."""
