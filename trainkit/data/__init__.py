"""From `--data` to batches."""
