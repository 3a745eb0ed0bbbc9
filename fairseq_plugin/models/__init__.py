"""Thin fairseq wrappers around the networks in nn/, and their presets."""
