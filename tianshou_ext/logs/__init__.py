"""Learning from a table of logs: reading it, and fitting a simulator to it."""
