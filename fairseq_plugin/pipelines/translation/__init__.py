"""Translation of raw text that preserves its layout, markup and placeholders. `pipeline.py` is the entry point."""
