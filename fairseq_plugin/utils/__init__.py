"""Errors, special symbols, atomic output, threads and hardware detection."""
