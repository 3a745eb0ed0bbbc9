"""Adapters for fairseq-generate, fairseq-interactive and the scorers."""
