"""What the plugin adds to fairseq-train: hooks, defaults, resuming and progress."""
