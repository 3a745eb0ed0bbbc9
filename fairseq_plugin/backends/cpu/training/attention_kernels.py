"""Attention over packed rows, with no padding. Each head's matrices fit in the L1 cache, as those of a sentence do.

Queries are [N, H, d], and keys and values [M, G, d]. Sequence b has the rows from starts[b] to starts[b + 1].
A bias is padded, [B, H, T, T], and `bias_indices` [N] gives each row's index along T. With T = 0 there is none.
"""

import math

import numpy as np

from fairseq_plugin.utils.jit import jit_entry_point
from fairseq_plugin.utils.kernels import jit_kernel
from fairseq_plugin.utils.simd import EXP_LIMIT, LANES, broadcast, exp, load, maximum, reduce_max, reduce_sum, store

# `exp` clamps its argument. Subtracting slightly more than its minimum gives a masked key a weight of exactly 0.
EXP_FLOOR = 1.001 * math.exp(-EXP_LIMIT)


@jit_kernel
def _multiply(out: np.ndarray, left: np.ndarray, right: np.ndarray, column_count: int, accumulate: bool) -> None:
    """Stores or adds left · right to the first `column_count` columns of `out`. The last tile repeats its last row."""
    last_row = len(out) - 1
    for start in range(0, len(out), 6):
        row_0 = np.uint64(start)  # unsigned: no negative-index check
        row_1, row_2 = np.uint64(min(start + 1, last_row)), np.uint64(min(start + 2, last_row))
        row_3, row_4 = np.uint64(min(start + 3, last_row)), np.uint64(min(start + 4, last_row))
        row_5 = np.uint64(min(start + 5, last_row))
        for column in range(0, column_count, LANES):
            sum_0 = sum_1 = sum_2 = sum_3 = sum_4 = sum_5 = broadcast(0.0)
            if accumulate:
                sum_0, sum_1, sum_2 = load(out, row_0, column), load(out, row_1, column), load(out, row_2, column)
                sum_3, sum_4, sum_5 = load(out, row_3, column), load(out, row_4, column), load(out, row_5, column)
            for inner_index in range(np.uint64(len(right))):
                values = load(right, inner_index, column)
                sum_0 += values * left[row_0, inner_index]
                sum_1 += values * left[row_1, inner_index]
                sum_2 += values * left[row_2, inner_index]
                sum_3 += values * left[row_3, inner_index]
                sum_4 += values * left[row_4, inner_index]
                sum_5 += values * left[row_5, inner_index]
            store(out, row_0, column, sum_0)
            store(out, row_1, column, sum_1)
            store(out, row_2, column, sum_2)
            store(out, row_3, column, sum_3)
            store(out, row_4, column, sum_4)
            store(out, row_5, column, sum_5)


@jit_kernel
def _multiply_transposed(out: np.ndarray, left: np.ndarray, right: np.ndarray, scratch: np.ndarray) -> None:
    """out = left · rightᵀ. The columns that complete its last vector get arbitrary finite values from `scratch`."""
    for row in range(np.uint64(len(right))):
        for start in range(0, right.shape[1], LANES):
            for lane in range(LANES):  # a constant count, which LLVM unrolls
                scratch[np.uint64(start + lane), row] = right[row, np.uint64(start + lane)]
    _multiply(out, left, scratch, len(right), False)


@jit_kernel
def _add_bias(scores: np.ndarray, bias: np.ndarray, indices: np.ndarray, scale: float) -> None:
    """scores[i, j] += scale·bias[indices[i], indices[j]]."""
    for row in range(len(indices)):
        for column in range(len(indices)):
            scores[row, column] += scale * bias[np.uint64(indices[row]), np.uint64(indices[column])]


@jit_kernel
def _scatter_scores(out: np.ndarray, scores: np.ndarray, indices: np.ndarray, scale: float) -> None:
    """out[indices[i], indices[j]] = scale·scores[i, j]."""
    for row in range(len(indices)):
        for column in range(len(indices)):
            out[np.uint64(indices[row]), np.uint64(indices[column])] = scale * scores[row, column]


@jit_kernel
def _apply_softmax(scores: np.ndarray, key_count: int, scale: float, is_causal: bool, masks: np.ndarray) -> None:
    """Replaces each row by softmax(scale·row) over its visible keys. masks[0, LANES − n :] hides lanes from n on."""
    for row in range(len(scores)):
        visible_count = row + 1 if is_causal else key_count
        max_scores = broadcast(-np.inf)
        for column in range(0, key_count, LANES):
            mask = load(masks, 0, LANES - max(min(visible_count - column, LANES), 0))
            masked = load(scores, row, column) * scale + mask
            store(scores, row, column, masked)
            max_scores = maximum(max_scores, masked)
        max_score = reduce_max(max_scores)
        sums = broadcast(0.0)
        for column in range(0, key_count, LANES):
            exponentials = maximum(exp(load(scores, row, column) - max_score) - EXP_FLOOR, 0.0)
            store(scores, row, column, exponentials)
            sums += exponentials
        inverse_sum = np.float32(1) / reduce_sum(sums)
        for column in range(0, key_count, LANES):
            store(scores, row, column, load(scores, row, column) * inverse_sum)


@jit_entry_point
def compute_forward(
    query_starts: np.ndarray,
    key_starts: np.ndarray,
    is_causal: bool,
    bias: np.ndarray,
    bias_indices: np.ndarray,
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Writes softmax(QKᵀ/√d + bias) to `weights` [N, H, S], where S is a multiple of LANES, and weights·V to `out`."""
    _, num_heads, head_dim = query.shape
    group_size = num_heads // key.shape[1]
    scratch = np.zeros((head_dim, weights.shape[2]), np.float32)
    masks = np.zeros((1, 2 * LANES), np.float32)
    masks[0, LANES:] = -np.inf
    for sequence in range(len(query_starts) - 1):
        rows = slice(query_starts[sequence], query_starts[sequence + 1])
        key_rows = slice(key_starts[sequence], key_starts[sequence + 1])
        for head in range(num_heads):
            scores, head_key = weights[rows, head], key[key_rows, head // group_size]
            _multiply_transposed(scores, query[rows, head], head_key, scratch)
            if bias.size:
                _add_bias(scores, bias[sequence, head], bias_indices[rows], np.float32(head_dim**0.5))
            _apply_softmax(scores, len(head_key), np.float32(head_dim**-0.5), is_causal, masks)
            _multiply(out[rows, head], scores, value[key_rows, head // group_size], head_dim, False)


@jit_entry_point
def compute_backward(
    query_starts: np.ndarray,
    key_starts: np.ndarray,
    grad_bias: np.ndarray,
    bias_indices: np.ndarray,
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    weights: np.ndarray,
    grad_out: np.ndarray,
    grad_query: np.ndarray,
    grad_key: np.ndarray,
    grad_value: np.ndarray,
) -> None:
    """Writes the last three arguments, and `grad_bias` outside the padding.

    With P = `weights` and ∂P = ∂out·Vᵀ, ∂bias = P ⊙ (∂P − Σₛ P ⊙ ∂P), and ∂(QKᵀ) = ∂bias / √d.
    """
    _, num_heads, head_dim = query.shape
    group_size = num_heads // key.shape[1]
    scale = np.float32(head_dim**-0.5)
    scratch = np.zeros((head_dim, weights.shape[2]), np.float32)
    for sequence in range(len(query_starts) - 1):
        rows = slice(query_starts[sequence], query_starts[sequence + 1])
        key_rows = slice(key_starts[sequence], key_starts[sequence + 1])
        key_count = key_rows.stop - key_rows.start
        grad_scores = np.empty((rows.stop - rows.start, weights.shape[2]), np.float32)
        for head in range(num_heads):
            group, is_shared = head // group_size, head % group_size > 0
            head_weights = weights[rows, head]
            _multiply_transposed(grad_scores, grad_out[rows, head], value[key_rows, group], scratch)
            for row in range(len(grad_scores)):
                sums = broadcast(0.0)
                for column in range(0, key_count, LANES):
                    sums += load(head_weights, row, column) * load(grad_scores, row, column)
                mean = reduce_sum(sums)
                for column in range(0, key_count, LANES):
                    centered = load(grad_scores, row, column) - mean
                    store(grad_scores, row, column, centered * load(head_weights, row, column) * scale)
            if grad_bias.size:
                _scatter_scores(grad_bias[sequence, head], grad_scores, bias_indices[rows], 1 / scale)
            _multiply(grad_query[rows, head], grad_scores, key[key_rows, group], head_dim, False)
            _multiply(grad_key[key_rows, group], grad_scores.T, query[rows, head], head_dim, is_shared)
            _multiply(grad_value[key_rows, group], head_weights.T, grad_out[rows, head], head_dim, is_shared)
