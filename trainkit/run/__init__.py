"""A run in progress: its folder, checkpoints, steps and metrics."""
