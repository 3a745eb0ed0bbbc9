"""Kernels on logits: exact rescoring after a low-rank projection, and a fused log-softmax and top-k."""

import math

import numpy as np

from fairseq_plugin.utils.kernels import jit_kernel
from fairseq_plugin.utils.simd import (
    LANES,
    broadcast,
    exp,
    is_any_greater,
    load,
    maximum,
    prefetch,
    reduce_max,
    reduce_min,
    reduce_sum,
)
from fairseq_plugin.utils.symbols import EOS


@jit_kernel
def rescore_top_logits(
    x: np.ndarray, weight: np.ndarray, mean_weight: np.ndarray, bias: np.ndarray, logits: np.ndarray
) -> None:
    """Replaces each row's largest approximate `logits` with the exact x·(weight[token] − mean_weight) + bias[token].

    `x` is [N, D], `weight` is [V, D] in bfloat16, and `mean_weight` is [1, D]. The threshold is the smallest of the
    lanes' maxima, which at least 15 logits exceed, and typically about 50.
    """
    for row in range(len(x)):
        maxima = broadcast(-np.inf)
        for start in range(0, logits.shape[1], LANES):
            maxima = maximum(maxima, load(logits, row, start))
        threshold = reduce_min(maxima)
        next_row = min(row + 1, len(x) - 1)
        for start in range(0, logits.shape[1], LANES):
            prefetch(logits, next_row, start)
            if is_any_greater(load(logits, row, start), threshold):
                for token in range(start, min(start + LANES, len(weight))):
                    if logits[row, token] > threshold:
                        sums = broadcast(0.0)
                        for column in range(0, x.shape[1], LANES):
                            sums += load(x, row, column) * (load(weight, token, column) - load(mean_weight, 0, column))
                        logits[row, token] = reduce_sum(sums) + bias[token]


@jit_kernel
def select_topk_candidates(
    logits: np.ndarray,
    sequence_indices: np.ndarray,
    beam_indices: np.ndarray,
    cumulative_log_probs: np.ndarray,
    shared_columns: np.ndarray,
    shared_biases: np.ndarray,
    per_beam_columns: np.ndarray,
    per_beam_biases: np.ndarray,
    force_eos: np.ndarray,
    top_scores: np.ndarray,
    top_indices: np.ndarray,
) -> None:
    """Merges the candidates of each row of `logits` [N, column_count] into the top-k of its sequence.

    Row n is beam `beam_indices[n]` of sequence `sequence_indices[n]`. A candidate's score is its beam's
    `cumulative_log_probs` [B, K], plus log_softmax(logits), plus its bias. The five bias arguments are the fields of a
    LogitBias, with columns in place of token ids, and the biases are added to `logits` in place.

    `top_scores` [B, candidate_count] starts at −∞ and stays in descending order. `top_indices` receives
    beam·column_count + column.
    """
    column_count = logits.shape[1]
    last_rank = top_scores.shape[1] - 1
    for row in range(len(logits)):
        sequence = sequence_indices[row]
        beam = beam_indices[row]
        maxima = broadcast(-np.inf)
        for start in range(0, column_count, LANES):
            maxima = maximum(maxima, load(logits, row, start))
        max_logit = reduce_max(maxima)
        exp_sums = broadcast(0.0)
        next_row = min(row + 1, len(logits) - 1)
        for start in range(0, column_count, LANES):
            prefetch(logits, next_row, start)  # overlaps reading a large chunk from memory with the arithmetic
            exp_sums += exp(load(logits, row, start) - max_logit)
        log_sum = math.log(reduce_sum(exp_sums))
        prefix_score = cumulative_log_probs[sequence, beam]

        for index in range(len(shared_columns)):
            logits[row, shared_columns[index]] += shared_biases[index]
        for index in range(per_beam_columns.shape[2]):
            logits[row, per_beam_columns[sequence, beam, index]] += per_beam_biases[sequence, beam, index]

        # The logit that a candidate must exceed to enter the top-k. EOS is in the first vector.
        threshold = top_scores[sequence, last_rank] - prefix_score + log_sum + max_logit
        for start in range(0, LANES if force_eos[sequence] else column_count, LANES):
            if not is_any_greater(load(logits, row, start), threshold):
                continue
            for column in range(start, start + LANES):
                if logits[row, column] > threshold and (column == EOS or not force_eos[sequence]):
                    score = prefix_score + (logits[row, column] - max_logit - log_sum)
                    rank = last_rank
                    while rank and top_scores[sequence, rank - 1] < score:
                        top_scores[sequence, rank] = top_scores[sequence, rank - 1]
                        top_indices[sequence, rank] = top_indices[sequence, rank - 1]
                        rank -= 1
                    top_scores[sequence, rank] = score
                    top_indices[sequence, rank] = beam * column_count + column
                    threshold = top_scores[sequence, last_rank] - prefix_score + log_sum + max_logit
