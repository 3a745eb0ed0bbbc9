"""Text in, results out, for each task. The CLI, `load`, fairseq-interactive and `from_pretrained` all use these."""
