"""`fairseq-plugin prepare`, which converts raw text to a data directory."""
