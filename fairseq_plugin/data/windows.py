"""Fixed-stride windows for training and scoring a causal language model, in which each token is scored exactly once.

The overlap is left context only. Bidirectional encoders use `pipelines.sliding_window`, whose windows have equal
lengths and context on both sides.
"""

from typing import NamedTuple

import numpy as np


class CausalLmWindows(NamedTuple):
    """The windows of a causal language model, as offsets into a flat token array. Each field is [window_count].

    A window's input is `tokens[start - 1 : end - 1]` and its target is `tokens[start:end]`. Targets before
    `score_start` are context only, and are scored in the previous window.
    """

    start: np.ndarray
    score_start: np.ndarray
    end: np.ndarray
    span_index: np.ndarray  # of the span that contains the window


def enumerate_span_parts(part_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Given the number of parts of each span, returns each part's span index and its index within that span.

    For example, [2, 1] gives [0, 0, 1] and [0, 1, 0].
    """
    span_indices = np.repeat(np.arange(len(part_counts)), part_counts)
    first_part_indices = np.cumsum(part_counts) - part_counts
    return span_indices, np.arange(len(span_indices)) - first_part_indices[span_indices]


def build_causal_lm_windows(starts: np.ndarray, ends: np.ndarray, max_length: int) -> CausalLmWindows:
    """Covers each span of target tokens, from `starts[i]` to `ends[i]`, with windows of up to `max_length` tokens.

    A longer span gets several windows, which overlap by a quarter of `max_length`.
    """
    overlap = max_length // 4
    stride = max_length - overlap
    excess_lengths = np.maximum(ends - starts - max_length, 0)
    window_counts = 1 + (excess_lengths + stride - 1) // stride
    span_indices, window_indices = enumerate_span_parts(window_counts)
    window_starts = starts[span_indices] + window_indices * stride
    return CausalLmWindows(
        start=window_starts,
        score_start=window_starts + np.where(window_indices > 0, overlap, 0),
        end=np.minimum(window_starts + max_length, ends[span_indices]),
        span_index=span_indices,
    )
