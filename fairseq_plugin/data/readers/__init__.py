"""Readers for tables, parallel files and CoNLL."""
