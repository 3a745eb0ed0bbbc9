"""Attention weights as an HTML page, a heatmap or NumPy arrays, and learning curves."""
