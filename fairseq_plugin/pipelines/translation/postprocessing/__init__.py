"""Restores protected spans, letter case and inline tags in the model's output."""
