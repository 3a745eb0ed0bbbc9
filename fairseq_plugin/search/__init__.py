"""Beam search over token ids, and the interface that it needs from a backend. It imports numpy, never torch."""
