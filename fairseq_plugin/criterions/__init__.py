"""The criterions of the notes_ tasks. Checkpoints store their class names."""
