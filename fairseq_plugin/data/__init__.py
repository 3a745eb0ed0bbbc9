"""Data directories: reading corpora and preparing them for fairseq. Nothing here imports fairseq."""
