"""Safe loading, validation and averaging of checkpoints, and the metadata that they store."""
