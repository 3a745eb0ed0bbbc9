"""A beam search that returns the same hypotheses as fairseq's SequenceGenerator, with less work.

The networks run behind `BeamDecoder`. The search state is in numpy, which has much less overhead than torch on small
arrays.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fairseq_plugin.search.beam_decoder import BeamDecoder, LogitBias, MergeableDecoder
from fairseq_plugin.search.options import SearchOptions, SoftConstraints
from fairseq_plugin.search.padding import concatenate_padded
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import EOS, PAD, UNK

# fairseq's two formats. Hard: (source index, target index) tuples. Soft: formatted weights for each target token.
type Alignment = list[Any]

# The batch shrinks only to multiples of this, since each new batch size costs a copy and new oneDNN kernels.
BATCH_SIZE_MULTIPLE = 4
# The arrays of BeamSearch whose first dimension is B, and whose other dimensions are the same in every search.
_PER_SEQUENCE_ATTRIBUTES = (
    "sequence_ids",
    "lengths",
    "max_lengths",
    "is_active",
    "best_scores",
    "beam_thresholds",
    "constraint_bonuses",
)


class Hypothesis(NamedTuple):
    score: float  # the log-probability, divided by the length penalty
    tokens: np.ndarray  # ends with </s>, unless PromptSearch truncated it
    cumulative_log_probs: np.ndarray  # the log-probability of each prefix
    reached_max_length: bool
    alignment: Alignment | None = None  # from fairseq's generator, with --print-alignment


class Candidates(NamedTuple):
    """The best extensions of each sequence's beams, best first. Each field is [B, candidate count]."""

    log_probs: np.ndarray  # cumulative
    parents: np.ndarray  # the beams that they extend
    token_ids: np.ndarray
    is_eos: np.ndarray  # whether the token ends the hypothesis


EMPTY_HYPOTHESIS = Hypothesis(0.0, np.array([EOS]), np.zeros(1, np.float32), False)


def _build_bias_arrays(biases: Mapping[int, float]) -> tuple[np.ndarray, np.ndarray]:
    return np.array(list(biases)), np.array(list(biases.values()), np.float32)


def _find_repeated_suffixes(tokens: np.ndarray, length: int) -> np.ndarray:
    """Returns [B, K]: whether a beam of `tokens` [B, K, T] ends in the same `length` tokens as an earlier beam."""
    suffixes = tokens[..., -length:]
    first_matches = (suffixes[:, :, None] == suffixes[:, None]).all(3).argmax(2)
    return first_matches < np.arange(tokens.shape[1])


class BeamSearch:
    """The search over one batch of B sequences, with K = `beam_size` beams each.

    `max_lengths` [B] holds each sequence's maximum number of tokens before </s>. `start_token` is the input of the
    first step, and `suppressed_ids` are never generated. Nor are `masked_ids`, which the softmax also excludes.
    """

    def __init__(
        self,
        decoder: BeamDecoder,
        beam_size: int,
        max_lengths: np.ndarray,
        options: SearchOptions,
        start_token: int = EOS,
        suppressed_ids: Sequence[int] = (),
        masked_ids: Sequence[int] = (),
    ) -> None:
        if options.min_len > max_lengths.min():
            raise InputError(
                f"--min-len {options.min_len} exceeds the maximum output length of {max_lengths.min()} tokens; "
                "reduce --min-len, or increase --max-len-b"
            )
        batch_size = len(max_lengths)
        self.decoder = decoder
        self.beam_size = beam_size
        self.options = options
        self.step = 0
        biases = {EOS: 0.0, UNK: -options.unkpen, **dict.fromkeys([PAD, *suppressed_ids, *masked_ids], -np.inf)}
        self.masked_token_ids = np.array(sorted(set(masked_ids)), np.int64)
        self.shared_bias = _build_bias_arrays(biases)
        self.shared_bias_without_eos = _build_bias_arrays({**biases, EOS: -np.inf})

        # By sequence id, which is the position in the original batch.
        self.finished_hypotheses: dict[int, list[Hypothesis]] = {index: [] for index in range(batch_size)}

        # Indexed by its position in the current batch. The first step has one beam, since all K would be equal.
        self.sequence_ids = np.arange(batch_size)
        self.lengths = np.zeros(batch_size, np.int64)  # equal to `step`, except for sequences that were merged later
        self.max_lengths = max_lengths
        self.constraint_token_ids = np.empty((batch_size, 0), np.int64)  # [B, W], padded with PAD
        self.constraint_bonuses = np.zeros(batch_size, np.float32)
        self.is_active = np.ones(batch_size, dtype=bool)
        self.best_scores = np.full(batch_size, -np.inf)
        self.beam_thresholds = np.full((batch_size, 1), options.beam_threshold, np.float32)
        self.tokens = np.full((batch_size, 1, 1), start_token)  # [B, K, step + 1], left-padded with PAD
        self.cumulative_log_probs = np.zeros((batch_size, 1, 1), dtype=np.float32)  # [B, K, step + 1]

    def set_constraints(self, soft_constraints: Sequence[SoftConstraints]) -> None:
        """Sets the constraints of each sequence. Call it before `run`, whose scores then include the bonuses."""
        token_count = max(len(constraints.tokens) for constraints in soft_constraints)
        self.constraint_token_ids = np.array(
            [[*tokens, *[PAD] * (token_count - len(tokens))] for tokens, _ in soft_constraints]
        )
        self.constraint_bonuses = np.array([bonus if tokens else 0 for tokens, bonus in soft_constraints], np.float32)
        # Otherwise a beam would be pruned only because it has not received its bonus yet.
        self.beam_thresholds[:, 0] += self.constraint_bonuses

    def set_prefix(self, tokens: np.ndarray, cumulative_log_probs: np.ndarray) -> None:
        """Starts the search from `tokens` [B, T], with their `cumulative_log_probs` [B, T]. Call it before `run`.

        The first column replaces `start_token`, and the hypotheses include the others. The decoder must have read all
        but the last column.
        """
        self.tokens = tokens[:, None]
        self.cumulative_log_probs = cumulative_log_probs[:, None]
        self.step = self.lengths[:] = tokens.shape[1] - 1

    def run(self) -> list[list[Hypothesis]]:
        """Returns up to K hypotheses for each sequence, best first."""
        while self.run_step():
            pass
        return self.pop_hypotheses(list(self.finished_hypotheses))

    def pop_hypotheses(self, sequence_ids: Iterable[int]) -> list[list[Hypothesis]]:
        """Removes and returns the hypotheses of the finished sequences `sequence_ids`, best first."""
        return [
            sorted(self.finished_hypotheses.pop(sequence_id), key=lambda hypothesis: -hypothesis.score)
            for sequence_id in sequence_ids
        ]

    def merge(self, other: BeamSearch) -> list[int]:
        """Takes over the sequences of `other` between two steps, and returns their new sequence ids.

        `other` must not have run a step. Both must have the same options and special tokens, and a MergeableDecoder.
        """
        self._select_sequences(np.flatnonzero(self.is_active))
        cast(MergeableDecoder, self.decoder).merge(other.decoder, self.beam_size)
        first_id = max(self.finished_hypotheses) + 1
        sequence_ids = list(range(first_id, first_id + len(other.sequence_ids)))
        self.finished_hypotheses.update((sequence_id, []) for sequence_id in sequence_ids)
        other.sequence_ids = np.array(sequence_ids)

        self.step = int(self.lengths.max())
        old_count, beam_count, _ = self.tokens.shape
        tokens = np.full((old_count + len(sequence_ids), self.beam_size, self.step + 1), PAD)
        log_probs = np.full(tokens.shape, -np.inf, np.float32)
        tokens[:old_count] = self.tokens[..., -self.step - 1 :]
        tokens[old_count:, :, -1:] = other.tokens
        log_probs[:old_count, :beam_count] = self.cumulative_log_probs[..., -self.step - 1 :]
        log_probs[old_count:, 0] = 0
        self.tokens, self.cumulative_log_probs = tokens, log_probs
        self.constraint_token_ids = concatenate_padded(self.constraint_token_ids, other.constraint_token_ids, PAD)
        for name in _PER_SEQUENCE_ATTRIBUTES:
            setattr(self, name, np.concatenate([getattr(self, name), getattr(other, name)]))
        return sequence_ids

    @property
    def _candidate_count(self) -> int:
        """Up to K candidates are </s>, so 2K always leave K to continue. Greedy search stops at its first </s>."""
        return 1 if self.beam_size == 1 else 2 * self.beam_size

    def _find_candidates(self) -> Candidates:
        """Runs one step of the decoder."""
        prefix_log_probs = np.where(self.is_active[:, None], self.cumulative_log_probs[..., -1], -np.inf)
        log_probs, parents, token_ids = self.decoder.step_topk(
            self.tokens[..., -1], prefix_log_probs, self._build_logit_bias(), self._candidate_count
        )
        if self.options.beam_threshold < np.inf:
            log_probs[log_probs < log_probs[:, :1] - self.beam_thresholds] = -np.inf
        return Candidates(log_probs, parents, token_ids, token_ids == EOS)

    def _end_step(self, was_active: np.ndarray) -> None:
        """A hook for further stopping rules. `was_active` [B] is `is_active` at the start of the step."""

    def run_step(self) -> bool:
        """Extends each beam by one token, and returns whether any sequence is still active."""
        options = self.options
        beam_size = self.beam_size
        was_active = self.is_active.copy()
        log_probs, parents, token_ids, is_eos = self._find_candidates()
        rows = np.arange(len(self.sequence_ids))[:, None]
        continuing: tuple[slice | np.ndarray, ...] = np.s_[:, :beam_size]
        if is_eos[continuing].any():
            self._finalize_hypotheses(is_eos[continuing], parents, log_probs)
            continuing = rows, is_eos.argsort(axis=1, kind="stable")[continuing]
        parents = parents[continuing]
        token_ids = token_ids[continuing]
        log_probs = log_probs[continuing]
        self.tokens = np.concatenate([self.tokens[rows, parents], token_ids[..., None]], axis=2)
        if options.recombination_length:
            log_probs = np.where(_find_repeated_suffixes(self.tokens, options.recombination_length), -np.inf, log_probs)
        self.cumulative_log_probs = np.concatenate(
            [self.cumulative_log_probs[rows, parents], log_probs[..., None]], axis=2
        )
        self.step += 1
        self.lengths += 1
        self._end_step(was_active)

        min_log_probs: np.ndarray | float = -np.inf
        if options.early_stop_lookahead:
            lookahead_lengths = self.lengths + float(options.early_stop_lookahead)
            min_log_probs = self.best_scores * options.compute_length_penalty(lookahead_lengths)
        self.is_active &= (self.max_lengths >= self.lengths) & (log_probs[:, 0] > min_log_probs)
        active_count = int(np.count_nonzero(self.is_active))
        if active_count:
            if beam_size > 1:
                self.decoder.reorder_beams(parents)
            self._shrink_batch(active_count)
        return active_count > 0

    def _build_logit_bias(self) -> LogitBias:
        batch_size, beam_count, _ = self.tokens.shape
        token_ids = np.empty((batch_size, beam_count, 0), np.int64)
        biases = np.empty((batch_size, beam_count, 0), np.float32)
        if self.constraint_token_ids.size:
            token_ids = self.constraint_token_ids[:, None].repeat(beam_count, 1)
            is_generated = (self.tokens[:, :, None, :] == token_ids[..., None]).any(3)
            biases = np.where(is_generated, -np.inf, self.constraint_bonuses[:, None, None])
        if 0 < (ngram_size := self.options.no_repeat_ngram_size) <= self.step + 1:
            ngrams = sliding_window_view(self.tokens, ngram_size, axis=2)
            is_repeat = (ngrams[..., :-1] == self.tokens[:, :, None, self.step + 2 - ngram_size :]).all(3)
            is_repeat &= ngrams[..., -1] != EOS  # the initial </s> must not block the final one
            token_ids = np.concatenate([token_ids, ngrams[..., -1]], axis=2)
            biases = np.concatenate([biases, np.where(is_repeat, -np.inf, np.float32(0))], axis=2)
        shared_bias = self.shared_bias
        if self.step < self.options.min_len:
            shared_bias = self.shared_bias_without_eos
        elif (is_too_short := self.lengths < self.options.min_len).any():
            eos_biases = np.where(is_too_short, -np.inf, np.float32(0))[:, None, None].repeat(beam_count, 1)
            token_ids = np.concatenate([token_ids, np.full(eos_biases.shape, EOS)], axis=2)
            biases = np.concatenate([biases, eos_biases], axis=2)
        return LogitBias(*shared_bias, token_ids, biases, self.max_lengths == self.lengths, self.masked_token_ids)

    def _finalize_hypotheses(self, is_eos: np.ndarray, parents: np.ndarray, log_probs: np.ndarray) -> None:
        """Stores the candidates that `is_eos` [B, K] marks. A sequence finishes once it has K hypotheses."""
        rows, ranks = (is_eos & self.is_active[:, None] & (log_probs[:, : self.beam_size] > -np.inf)).nonzero()
        beams = parents[rows, ranks]
        final_log_probs = log_probs[rows, ranks]
        tokens = np.concatenate([self.tokens[rows, beams, 1:], np.full((len(rows), 1), EOS)], axis=1)
        cumulative_log_probs = np.concatenate(
            [self.cumulative_log_probs[rows, beams, 1:], final_log_probs[:, None]], axis=1
        )
        lengths = self.lengths[rows]
        scores = final_log_probs / np.float32(self.options.compute_length_penalty(lengths + 1.0))
        np.maximum.at(self.best_scores, rows, scores)
        reached_max_length = (self.max_lengths[rows] == lengths) & (lengths > 0)
        values = (array.tolist() for array in (rows, self.step - lengths, scores, reached_max_length))
        for index, (row, start, score, is_truncated) in enumerate(zip(*values, strict=True)):
            hypotheses = self.finished_hypotheses[self.sequence_ids[row]]
            if len(hypotheses) < self.beam_size:
                columns = index, slice(start, None)
                hypotheses.append(Hypothesis(score, tokens[columns], cumulative_log_probs[columns], is_truncated))
            if len(hypotheses) == self.beam_size:
                self.is_active[row] = False

    def _shrink_batch(self, active_count: int) -> None:
        """Moves the last active sequences to the indices of finished ones, and truncates the batch."""
        batch_size = active_count
        if batch_size > BATCH_SIZE_MULTIPLE:
            batch_size += -batch_size % BATCH_SIZE_MULTIPLE
        if batch_size >= len(self.is_active):
            return
        order = np.arange(batch_size)
        moved_indices = batch_size + np.flatnonzero(self.is_active[batch_size:])
        order[np.flatnonzero(~self.is_active[:batch_size])[: len(moved_indices)]] = moved_indices
        self._select_sequences(order)

    def _select_sequences(self, order: np.ndarray) -> None:
        for name in (*_PER_SEQUENCE_ATTRIBUTES, "constraint_token_ids", "tokens", "cumulative_log_probs"):
            setattr(self, name, getattr(self, name)[order])
        self.decoder.select_sequences(order)
