"""Sampled softmax: a training step scores only a sample of the rare tokens, and its normalizer remains unbiased."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fairseq_plugin.utils.symbols import SPECIAL_SYMBOLS

FREQUENT_TOKEN_COUNT = 32  # a token that occurs this often in the training targets is always scored
MIN_INCLUSION_PROB = 1 / 8
SAMPLE_SIZE_MULTIPLE = 256
MAX_SAMPLE_FRACTION = 0.8  # of the vocabulary; a larger sample saves too little


class VocabularySample(NamedTuple):
    token_ids: Tensor  # in ascending order
    log_weights: Tensor  # each token's log importance weight, which is added to its logit


def compute_inclusion_probs(counts: Sequence[int]) -> Tensor:
    """Returns [V]: each token's probability of being scored in a step whose targets lack it, given its `counts`."""
    inclusion_probs = (torch.tensor(counts) / FREQUENT_TOKEN_COUNT).clamp_(MIN_INCLUSION_PROB, 1)
    inclusion_probs[: len(SPECIAL_SYMBOLS)] = 1
    return inclusion_probs


def sample_vocabulary(inclusion_probs: Tensor, targets: Tensor) -> VocabularySample | None:
    """Samples all `targets`, and other tokens by `inclusion_probs` [V]. Returns None if that is nearly all tokens.

    This is priority sampling (Duffield, Lund and Thorup, 2007), which fixes the sample size, so tensor shapes recur.
    """
    inclusion_probs = inclusion_probs.index_fill(0, targets, 1)
    sample_size = (int(inclusion_probs.sum()) // SAMPLE_SIZE_MULTIPLE + 1) * SAMPLE_SIZE_MULTIPLE
    if sample_size > MAX_SAMPLE_FRACTION * len(inclusion_probs):
        return None
    is_optional = inclusion_probs < 1
    keys = torch.rand(len(inclusion_probs)) / inclusion_probs * is_optional  # 0 for a token that is always scored
    smallest_keys, token_ids = keys.topk(sample_size + 1, largest=False)
    threshold = smallest_keys[-1]  # the key of the first token that is left out
    token_ids = token_ids[:-1].sort().values
    log_weights = -(inclusion_probs[token_ids] * threshold).clamp_(max=1).log_() * is_optional[token_ids]
    return VocabularySample(token_ids, log_weights)
