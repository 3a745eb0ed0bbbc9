"""The n-gram language model, with its counts in a trie of sorted arrays.

Level k holds the k-grams. A k-gram's key is V·(index of its first k − 1 tokens on level k − 1) + its last token, so a
binary search finds it, and the continuations of one history are contiguous. Index 0 of each level means "unseen".
Within a history, </s> stands for the start of the sentence.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from fairseq_plugin.nn.baselines.context_window import ContextWindowDecoder
from fairseq_plugin.nn.config import ContextWindowConfig
from fairseq_plugin.nn.language_model import LanguageModel
from fairseq_plugin.nn.ops.loss import LossOutput
from fairseq_plugin.utils.symbols import EOS, PAD

SMOOTHINGS = "none", "add-one", "kneser-ney"
EMPTY_HISTORY_INDEX = 1  # on level 0, which is not stored
# Replaces zero. fairseq-eval-lm would skip a token of probability 0, which would reward the model for it.
MIN_PROBABILITY = 1e-30
# Kneser-Ney's discounts of the counts 0, 1, 2, and 3 or more, for a corpus too small to estimate them.
FALLBACK_DISCOUNTS = 0.0, 0.5, 1.0, 1.5


class NgramLevel(nn.Module):
    """The sorted `keys` of the n-grams of one length, and their `counts`."""

    keys: Tensor
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("keys", torch.tensor([-1]))
        self.register_buffer("counts", torch.zeros(1, dtype=torch.int32))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, buffer in self.named_buffers():  # their length depends on the corpus
            setattr(self, name, buffer.new_empty(state_dict.get(prefix + name, buffer).shape))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def find_indices(self, keys: Tensor) -> Tensor:
        """Returns the index of each of `keys`, or 0 where it is unseen."""
        indices = torch.searchsorted(self.keys, keys).clamp_(max=len(self.keys) - 1)
        return torch.where(self.keys[indices] == keys, indices, 0)


class InterpolationWeights(NamedTuple):
    """P(token | history) = discounted_probs[history, token] + backoff_weights[history]·P(token | shorter history)."""

    discounted_probs: Tensor  # one per n-gram of this level
    backoff_weights: Tensor  # one per n-gram of the level below


def estimate_kneser_ney_discounts(counts: Tensor) -> Tensor:
    """Returns the discounts of the counts 0, 1, 2, and 3 or more, given the `counts` of one level's n-grams.

    Chen and Goodman's D(c) = c − (c + 1)·Y·n[c + 1]/n[c], where n[c] n-grams have count c, and Y = n[1]/(n[1] + 2n[2]).
    """
    n = torch.bincount(counts.clamp(max=5), minlength=6).double()
    c = torch.arange(1, 4, device=counts.device)
    discounts = c - (c + 1) * n[1] / (n[1] + 2 * n[2]) * n[2:5] / n[1:4]
    is_valid = ((discounts > 0) & (discounts < c)).all()
    return torch.cat([n.new_zeros(1), discounts]) if is_valid else n.new_tensor(FALLBACK_DISCOUNTS)


class NgramDecoder(ContextWindowDecoder):
    """A decoder whose hidden states are the histories themselves. `output` looks up their log-probabilities."""

    possible: Tensor  # [V]: True for the tokens that smoothing gives probability mass to

    def __init__(self, config: ContextWindowConfig, vocabulary_size: int) -> None:
        super().__init__()
        self.config = config
        self.vocabulary_size = vocabulary_size
        self.levels = cast(list[NgramLevel], nn.ModuleList(NgramLevel() for _ in range(config.order)))
        self.register_buffer("possible", torch.ones(vocabulary_size, dtype=torch.bool))
        self.unused = nn.Parameter(torch.zeros(1))  # fairseq requires a parameter to optimize
        # The unigram keys that the weights were computed for, and those weights.
        self._weights_cache: tuple[Tensor, list[InterpolationWeights]] | None = None

    @classmethod
    def build_decoder_only(cls, options: Mapping[str, Any], vocabulary_size: int) -> Self:
        return cls(ContextWindowConfig.from_options(options, "decoder"), vocabulary_size)

    @property
    def output_size(self) -> int:
        return self.vocabulary_size

    def fit(self, corpus: np.ndarray, excluded_ids: list[int]) -> None:
        """Counts the n-grams of the token ids `corpus`, in which each sentence ends with </s>.

        `excluded_ids` are the symbols that never occur in text, which smoothing gives no probability.
        """
        tokens = corpus.astype(np.int64)
        history_indices = np.full(len(tokens), EMPTY_HISTORY_INDEX)  # of each token's history, on the level below
        lower_indices = None  # of the n-gram that ends at each token, on the level below
        level_keys: list[np.ndarray] = []
        level_counts: list[np.ndarray] = []
        for _ in self.levels:
            token_keys = np.where(history_indices > 0, history_indices * self.vocabulary_size + tokens, -1)
            keys, indices, counts = np.unique(np.r_[-1, token_keys], return_inverse=True, return_counts=True)
            indices = indices[1:]
            counts[0] = 0
            if lower_indices is not None and self.config.smoothing == "kneser-ney":
                # A lower-order n-gram gets its continuation count, the number of distinct tokens before it. One that
                # starts a sentence has none, and retains its raw count.
                suffix_indices = np.zeros_like(keys)
                suffix_indices[indices] = lower_indices
                continuation_counts = np.bincount(suffix_indices[1:], minlength=len(level_keys[-1]))
                level_counts[-1] = np.where(continuation_counts > 0, continuation_counts, level_counts[-1])
            level_keys.append(keys)
            level_counts.append(counts)
            # </s> can start a history, but no longer history crosses it.
            history_indices = np.roll(indices if lower_indices is None else np.where(tokens != EOS, indices, 0), 1)
            lower_indices = indices
        for level, keys, counts in zip(self.levels, level_keys, level_counts, strict=True):
            level.keys = torch.from_numpy(keys).to(level.keys)
            level.counts = torch.from_numpy(counts).to(level.counts)
        self.possible[excluded_ids] = False

    def get_interpolation_weights(self) -> list[InterpolationWeights]:
        """Returns each level's weights, recomputed whenever fitting, loading or a device move replaces the counts."""
        if self._weights_cache is None or self._weights_cache[0] is not self.levels[0].keys:
            history_counts = [EMPTY_HISTORY_INDEX + 1, *(len(level.keys) for level in self.levels[:-1])]
            weights = list(map(self._compute_level_weights, self.levels, history_counts, strict=True))
            self._weights_cache = self.levels[0].keys, weights
        return self._weights_cache[1]

    def _compute_level_weights(self, level: NgramLevel, history_count: int) -> InterpolationWeights:
        history_indices = level.keys.clamp(min=0) // self.vocabulary_size
        counts = level.counts.double()
        totals = counts.new_zeros(history_count).index_add_(0, history_indices, counts)
        if self.config.smoothing == "add-one":  # (count + 1) / (total + |V|)
            totals += self.possible.sum()
        elif self.config.smoothing == "kneser-ney":
            counts -= estimate_kneser_ney_discounts(level.counts)[level.counts.clamp(max=3)]
        totals.clamp_(min=1)
        discounted_totals = counts.new_zeros(history_count).index_add_(0, history_indices, counts)
        return InterpolationWeights(
            discounted_probs=(counts / totals[history_indices]).float(),
            backoff_weights=((totals - discounted_totals) / totals).float(),
        )

    def _iterate_levels(self, histories: Tensor) -> Iterator[tuple[NgramLevel, InterpolationWeights, Tensor, Tensor]]:
        """Yields each level, its weights, each row's history index, and whether that history is within the sentence."""
        for length, (level, weights) in enumerate(zip(self.levels, self.get_interpolation_weights(), strict=True)):
            suffixes = histories[:, histories.shape[1] - length :]
            indices = histories.new_full((len(histories),), EMPTY_HISTORY_INDEX)
            for lower_level, tokens in zip(self.levels, suffixes.unbind(1), strict=False):
                indices = lower_level.find_indices(indices * self.vocabulary_size + tokens)
            yield level, weights, indices, (suffixes[:, 1:] != EOS).all(1)

    def compute_features(self, histories: Tensor) -> Tensor:
        return histories

    def output(self, histories: Tensor) -> Tensor:  # type: ignore[override]
        """Maps `histories` [..., history_length] to log-probabilities [..., V], in place of an output projection."""
        uniform_probs = self.possible / self.possible.sum()
        rows = histories.flatten(0, -2)
        probs = uniform_probs.repeat(len(rows), 1)
        for level, weights, history_indices, is_within_sentence in self._iterate_levels(rows):
            if self.config.smoothing == "add-one":  # which never backs off to a shorter history
                probs[is_within_sentence] = uniform_probs
            probs *= weights.backoff_weights[history_indices, None]
            # The n-grams that continue each row's history are level.keys[starts[row] : ends[row]].
            starts = torch.searchsorted(level.keys, history_indices * self.vocabulary_size)
            ends = torch.searchsorted(level.keys, (history_indices + 1) * self.vocabulary_size)
            row_indices = torch.repeat_interleave(ends - starts)
            row_offsets = ends - (ends - starts).cumsum(0)
            ngram_indices = torch.arange(len(row_indices), device=rows.device) + row_offsets[row_indices]
            token_ids = level.keys[ngram_indices] % self.vocabulary_size
            probs[row_indices, token_ids] += weights.discounted_probs[ngram_indices]
        return probs.clamp_(min=MIN_PROBABILITY).log_().view(*histories.shape[:-1], -1)

    def compute_target_log_probs(self, hidden_states: Tensor, targets: Tensor) -> Tensor:
        probs = uniform_probs = self.possible[targets] / self.possible.sum()
        for level, weights, history_indices, is_within_sentence in self._iterate_levels(hidden_states):
            if self.config.smoothing == "add-one":
                probs = torch.where(is_within_sentence, uniform_probs, probs)
            ngram_indices = level.find_indices(history_indices * self.vocabulary_size + targets)
            probs = weights.discounted_probs[ngram_indices] + weights.backoff_weights[history_indices] * probs
        return probs.clamp(min=MIN_PROBABILITY).log()

    def compute_loss(self, hidden_states: Tensor, targets: Tensor, smoothing: float) -> LossOutput:
        nll = -self.compute_target_log_probs(hidden_states, targets)[targets != PAD].sum()
        return LossOutput(nll + 0 * self.unused.sum(), nll, None)  # `unused` makes the loss differentiable


class NgramModel(LanguageModel):
    decoder_class = NgramDecoder
    decoder: NgramDecoder
