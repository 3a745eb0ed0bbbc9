"""The residual connection and the norms, each in one pass over the rows from `start` to `end` of [N, D] arrays.

The dropout mask is a hash of each element's index and a 62-bit seed, so the backward pass recomputes it.
"""

import numpy as np

from fairseq_plugin.utils.jit import jit_entry_point
from fairseq_plugin.utils.kernels import jit_kernel
from fairseq_plugin.utils.simd import LANES, broadcast, load, reduce_sum, store


@jit_kernel
def _fill_dropout_mask(mask: np.ndarray, row: int, seed: int, dropout_p: float) -> None:
    """Sets each entry of `mask` [1, D] to 0 with probability `dropout_p`, and otherwise to 1 / (1 − `dropout_p`)."""
    threshold, scale = np.uint32(dropout_p * 2**32), np.float32(1 / (1 - dropout_p))
    offset, key = np.uint32(seed + row * mask.shape[1]), np.uint32(seed >> 30)
    for column in range(mask.shape[1]):
        # MurmurHash3's finalizer, keyed between its rounds. Each cast lets LLVM keep 32-bit lanes.
        bits = np.uint32(np.uint32(column) + offset)
        bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
        bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(13)) ^ key) * np.uint32(0xC2B2AE35))
        bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
        mask[0, column] = scale if bits >= threshold else np.float32(0)


@jit_entry_point
def compute_add_norm_forward(
    start: int,
    end: int,
    seed: int,
    dropout_p: float,
    eps: float,
    residual: np.ndarray,
    x: np.ndarray,
    gain_and_bias: np.ndarray,
    normalized: np.ndarray,
    inverse_deviations: np.ndarray,
    out: np.ndarray,
) -> None:
    """Writes the last three arguments, for `out` = LayerNorm(residual + Dropout(x)).

    `normalized` is `out` before the gain and the bias, which are [2, D].
    """
    feature_count = x.shape[1]
    mask = np.empty((1, feature_count), np.float32)
    for row in range(start, end):
        _fill_dropout_mask(mask, row, seed, dropout_p)
        sums = squares = broadcast(0.0)
        for column in range(0, feature_count, LANES):
            values = load(residual, row, column) + load(x, row, column) * load(mask, 0, column)
            store(normalized, row, column, values)
            sums += values
        mean = reduce_sum(sums) / np.float32(feature_count)
        for column in range(0, feature_count, LANES):
            centered = load(normalized, row, column) - mean
            squares += centered * centered
        inverse_deviations[row] = 1 / np.sqrt(reduce_sum(squares) / feature_count + eps)
        for column in range(0, feature_count, LANES):
            values = (load(normalized, row, column) - mean) * inverse_deviations[row]
            store(normalized, row, column, values)
            store(out, row, column, values * load(gain_and_bias, 0, column) + load(gain_and_bias, 1, column))


@jit_entry_point
def compute_add_norm_backward(
    start: int,
    end: int,
    seed: int,
    dropout_p: float,
    grad_out: np.ndarray,
    gain_and_bias: np.ndarray,
    normalized: np.ndarray,
    inverse_deviations: np.ndarray,
    grad_residual: np.ndarray,
    grad_x: np.ndarray,
) -> np.ndarray:
    """Writes the last two arguments, and returns these rows' gradient of `gain_and_bias`.

    With g = gain ⊙ ∂out and z = `normalized`, ∂residual = (g − mean(g) − z·mean(g ⊙ z)) / deviation.
    """
    feature_count = grad_out.shape[1]
    mask = np.empty((1, feature_count), np.float32)
    grad_parameters = np.zeros((2, feature_count), np.float32)
    for row in range(start, end):
        _fill_dropout_mask(mask, row, seed, dropout_p)
        sums = products = broadcast(0.0)
        for column in range(0, feature_count, LANES):
            grad, values = load(grad_out, row, column), load(normalized, row, column)
            store(grad_parameters, 0, column, load(grad_parameters, 0, column) + grad * values)
            store(grad_parameters, 1, column, load(grad_parameters, 1, column) + grad)
            sums += grad * load(gain_and_bias, 0, column)
            products += grad * load(gain_and_bias, 0, column) * values
        mean = reduce_sum(sums) / np.float32(feature_count)
        mean_product = reduce_sum(products) / np.float32(feature_count)
        for column in range(0, feature_count, LANES):
            grad = load(grad_out, row, column) * load(gain_and_bias, 0, column)
            grad = (grad - mean - load(normalized, row, column) * mean_product) * inverse_deviations[row]
            store(grad_residual, row, column, grad)
            store(grad_x, row, column, grad * load(mask, 0, column))
    return grad_parameters


@jit_entry_point
def apply_dropout(
    start: int, end: int, seed: int, dropout_p: float, x: np.ndarray, residual: np.ndarray, out: np.ndarray
) -> None:
    """out = Dropout(x), plus `residual` unless it has no rows."""
    mask = np.empty((1, x.shape[1]), np.float32)
    for row in range(start, end):
        _fill_dropout_mask(mask, row, seed, dropout_p)
        for column in range(0, x.shape[1], LANES):
            values = load(x, row, column) * load(mask, 0, column)
            store(out, row, column, values + load(residual, row, column) if len(residual) else values)


@jit_entry_point
def compute_rms_norm_forward(
    start: int, end: int, eps: float, x: np.ndarray, gain: np.ndarray, inverse_rms: np.ndarray, out: np.ndarray
) -> None:
    """Writes the last two arguments, for `out` = gain ⊙ x / rms(x). `gain` is [1, D]."""
    feature_count = x.shape[1]
    for row in range(start, end):
        squares = broadcast(0.0)
        for column in range(0, feature_count, LANES):
            squares += load(x, row, column) * load(x, row, column)
        inverse_rms[row] = 1 / np.sqrt(reduce_sum(squares) / feature_count + eps)
        for column in range(0, feature_count, LANES):
            store(out, row, column, load(x, row, column) * inverse_rms[row] * load(gain, 0, column))


@jit_entry_point
def compute_rms_norm_backward(
    start: int,
    end: int,
    grad_out: np.ndarray,
    x: np.ndarray,
    gain: np.ndarray,
    inverse_rms: np.ndarray,
    grad_x: np.ndarray,
) -> np.ndarray:
    """Writes `grad_x`, and returns these rows' gradient of `gain`.

    With g = gain ⊙ ∂out and z = x / rms(x), ∂x = (g − z·mean(g ⊙ z)) / rms(x).
    """
    feature_count = x.shape[1]
    grad_gain = np.zeros((1, feature_count), np.float32)
    for row in range(start, end):
        scale = inverse_rms[row]
        products = broadcast(0.0)
        for column in range(0, feature_count, LANES):
            product = load(grad_out, row, column) * load(x, row, column) * scale
            store(grad_gain, 0, column, load(grad_gain, 0, column) + product)
            products += product * load(gain, 0, column)
        x_factor = reduce_sum(products) / np.float32(feature_count) * scale
        for column in range(0, feature_count, LANES):
            grad = load(grad_out, row, column) * load(gain, 0, column)
            store(grad_x, row, column, (grad - load(x, row, column) * x_factor) * scale)
    return grad_gain
