"""Run folders: training, evaluation, checkpoints, export, plots and sweeps."""
