"""Many runs: sweeps, their workers, plots and intervals."""
