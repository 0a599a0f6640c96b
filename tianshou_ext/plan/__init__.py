"""What to run: the table of algorithms, a run's settings, and its env."""
