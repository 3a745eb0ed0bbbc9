"""Concatenates the hypotheses of a line's sentences into one hypothesis."""

from collections.abc import Sequence

import numpy as np

from fairseq_plugin.search.beam import EMPTY_HYPOTHESIS, Alignment, Hypothesis


def concatenate_hypotheses(hypotheses: Sequence[Hypothesis], source_lengths: Sequence[int]) -> Hypothesis:
    """Joins `hypotheses`, and keeps only the last </s>. The score is their mean, weighted by length.

    `source_lengths` gives the number of tokens in each source sentence, without its </s>.
    """
    if len(hypotheses) < 2:
        return hypotheses[0] if hypotheses else EMPTY_HYPOTHESIS
    scores = [hypothesis.score for hypothesis in hypotheses]
    lengths = [len(hypothesis.tokens) for hypothesis in hypotheses]
    token_log_probs = [np.diff(hypothesis.cumulative_log_probs, prepend=np.float32(0)) for hypothesis in hypotheses]
    return Hypothesis(
        score=float(np.average(scores, weights=lengths)),
        tokens=_concatenate_without_inner_eos([hypothesis.tokens for hypothesis in hypotheses]),
        cumulative_log_probs=_concatenate_without_inner_eos(token_log_probs).cumsum(),
        reached_max_length=any(hypothesis.reached_max_length for hypothesis in hypotheses),
        alignment=None if hypotheses[0].alignment is None else _concatenate_alignments(hypotheses, source_lengths),
    )


def _concatenate_without_inner_eos(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([*(array[:-1] for array in arrays), arrays[-1][-1:]])


def _concatenate_alignments(hypotheses: Sequence[Hypothesis], source_lengths: Sequence[int]) -> Alignment:
    alignment: Alignment = []
    source_offset = target_offset = 0
    for hypothesis, source_length in zip(hypotheses, source_lengths, strict=True):
        entries = hypothesis.alignment or []
        target_length = len(hypothesis.tokens) - 1
        if entries and isinstance(entries[0], tuple):  # a hard alignment
            alignment += [(i + source_offset, j + target_offset) for i, j in entries]
        else:  # a soft alignment, whose last column is the source's </s>
            left_padding = ["0"] * source_offset
            right_padding = ["0"] * (sum(source_lengths) - source_offset - source_length)
            alignment += [[*left_padding, *row[:-1], *right_padding, row[-1]] for row in entries[:target_length]]
        source_offset += source_length
        target_offset += target_length
    return alignment
