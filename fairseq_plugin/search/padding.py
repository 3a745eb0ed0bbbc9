"""Concatenation of arrays whose last dimensions differ."""

import numpy as np


def concatenate_padded(first: np.ndarray, second: np.ndarray, fill_value: int) -> np.ndarray:
    """Concatenates [B, W] and [B', W'] to [B + B', max(W, W')], padding on the right with `fill_value`."""
    result = np.full((len(first) + len(second), max(first.shape[1], second.shape[1])), fill_value, first.dtype)
    result[: len(first), : first.shape[1]] = first
    result[len(first) :, : second.shape[1]] = second
    return result
