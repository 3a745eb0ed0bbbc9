"""The metrics of each task on a raw-text test set."""
