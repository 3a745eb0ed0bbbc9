"""Finds the most probable next words, where a word may consist of several subword pieces."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fairseq_plugin.backends.base import Backend
from fairseq_plugin.backends.batching import BatchOptions, map_batches
from fairseq_plugin.nn.language_model import LanguageModel
from fairseq_plugin.pipelines.lines import RankedWords
from fairseq_plugin.text.vocabulary import Vocabulary, is_text_symbol
from fairseq_plugin.utils.symbols import EOS, SPECIAL_SYMBOLS

MAX_PIECES_PER_WORD = 12
FIRST_PIECES_PER_WORD = 8  # word-initial pieces to try for each requested word


class _WordPrefix(NamedTuple):
    log_prob: float
    piece_ids: tuple[int, ...]


class _Expansion(NamedTuple):
    """The model's prediction after a sequence of pieces."""

    boundary_log_prob: float  # that the word ends here
    log_probs: list[float]  # of each of piece_ids
    piece_ids: list[int]  # the most probable next pieces


class NextWordSearch:
    """Best-first search. A word's probability is that of its pieces followed by a word boundary."""

    def __init__(self, backend: Backend[LanguageModel], vocabulary: Vocabulary) -> None:
        self.backend = backend
        self.network = backend.network
        self.vocabulary = vocabulary
        device = next(self.network.parameters()).device
        is_text = torch.tensor([is_text_symbol(symbol) for symbol in vocabulary.symbols], device=device)
        is_word_start = torch.tensor(
            [vocabulary.tokenizer.is_word_start(piece) for piece in vocabulary.symbols], device=device
        )
        self.word_start_mask = is_text & is_word_start
        self.word_start_mask[EOS] = True
        self.continuation_mask = is_text & ~is_word_start

    def _expand_batch(self, allowed_mask: Tensor, piece_count: int, tokens: Tensor) -> list[_Expansion]:
        """Returns the best `piece_count` next pieces in `allowed_mask` [V] for each row of `tokens` [B, T]."""
        log_probs = self.network.compute_next_log_probs(tokens)
        continuation_probs = (log_probs.exp() @ self.continuation_mask.float()).clamp_(max=1 - 1e-7)
        boundary_log_probs = continuation_probs.neg_().log1p_()
        topk = log_probs.masked_fill_(~allowed_mask, -torch.inf).topk(min(piece_count, int(allowed_mask.sum())))
        rows = zip(boundary_log_probs.tolist(), topk.values.tolist(), topk.indices.tolist(), strict=True)
        return [_Expansion(*row) for row in rows]

    def find_top_words(self, prompts: Sequence[list[int]], top: int, batch_options: BatchOptions) -> list[RankedWords]:
        """Returns each prompt's `top` next words with their probabilities. The end of the line is the word </s>."""
        has_subwords = bool(self.continuation_mask.any())
        first_piece_count = top * FIRST_PIECES_PER_WORD if has_subwords else top
        expand_prompts = partial(self._expand_batch, self.word_start_mask, first_piece_count)
        expand_prefixes = partial(self._expand_batch, self.continuation_mask, top)
        frontiers = [
            _extend_prefix(_WordPrefix(0.0, ()), expansion)
            for expansion in map_batches(expand_prompts, prompts, self.backend, batch_options)
        ]
        word_log_probs: list[dict[str, float]] = [{} for _ in prompts]
        while candidates := [
            (index, prefix)
            for index, frontier in enumerate(frontiers)
            for prefix in _pop_best_prefixes(frontier, word_log_probs[index], top)
        ]:
            if has_subwords:
                inputs = [[*prompts[index], *prefix.piece_ids] for index, prefix in candidates]
                expansions = map_batches(expand_prefixes, inputs, self.backend, batch_options.without_progress())
            else:
                expansions = [_Expansion(0.0, [], [])] * len(candidates)
            for (index, prefix), expansion in zip(candidates, expansions, strict=True):
                log_probs = word_log_probs[index]
                if prefix.piece_ids == (EOS,):
                    log_probs[SPECIAL_SYMBOLS[EOS]] = prefix.log_prob
                    continue
                if word := self.vocabulary.decode(prefix.piece_ids):
                    log_probs[word] = max(log_probs.get(word, -math.inf), prefix.log_prob + expansion.boundary_log_prob)
                if len(prefix.piece_ids) < MAX_PIECES_PER_WORD:
                    frontiers[index] += _extend_prefix(prefix, expansion)
        rankings = (sorted(log_probs.items(), key=lambda item: -item[1])[:top] for log_probs in word_log_probs)
        return [[(word, math.exp(log_prob)) for word, log_prob in ranking] for ranking in rankings]


def _extend_prefix(prefix: _WordPrefix, expansion: _Expansion) -> list[_WordPrefix]:
    return [
        _WordPrefix(prefix.log_prob + log_prob, (*prefix.piece_ids, piece_id))
        for log_prob, piece_id in zip(expansion.log_probs, expansion.piece_ids, strict=True)
    ]


def _pop_best_prefixes(frontier: list[_WordPrefix], word_log_probs: dict[str, float], top: int) -> list[_WordPrefix]:
    """Prunes the prefixes that cannot reach the `top` complete words, then removes and returns the best `top`."""
    threshold = sorted(word_log_probs.values())[-top] if len(word_log_probs) >= top else -math.inf
    viable_prefixes = sorted((prefix for prefix in frontier if prefix.log_prob > threshold), reverse=True)
    frontier[:] = viable_prefixes[top:]
    return viable_prefixes[:top]
