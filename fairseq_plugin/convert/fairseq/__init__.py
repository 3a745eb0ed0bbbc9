"""Import of upstream fairseq checkpoints."""
