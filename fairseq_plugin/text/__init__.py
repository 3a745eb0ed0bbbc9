"""Line reading, normalization, tokenizers, vocabularies and language codes. Imports neither fairseq nor torch."""
