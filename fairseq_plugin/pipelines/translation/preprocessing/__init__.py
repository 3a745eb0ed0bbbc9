"""Splits a source line into segments, sentences and sentence parts."""
