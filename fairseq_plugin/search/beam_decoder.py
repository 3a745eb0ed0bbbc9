"""The interface between the beam search and a backend."""

from typing import Any, NamedTuple, Protocol

import numpy as np


class LogitBias(NamedTuple):
    """Biases to add to the log-probabilities of some tokens at one step. A bias of −∞ suppresses its token."""

    shared_token_ids: np.ndarray  # [W], for every beam
    shared_biases: np.ndarray  # [W]
    per_beam_token_ids: np.ndarray  # [B, K, W']
    per_beam_biases: np.ndarray  # [B, K, W']
    force_eos: np.ndarray  # [B]: whether </s> is the only allowed token
    # [M]: suppressed tokens whose probability is redistributed over the others, before the biases are added
    masked_token_ids: np.ndarray = np.empty(0, np.int64)


class BeamDecoder(Protocol):
    """The decoder state of one batch of B sequences. Each has one beam at the first step, and K afterwards."""

    def prefill(self, tokens: np.ndarray) -> None:
        """Feeds `tokens` [B, 1] of a forced prefix to the decoder, without scoring their successors."""

    def step_topk(
        self, tokens: np.ndarray, cumulative_log_probs: np.ndarray, logit_bias: LogitBias, candidate_count: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Runs one step, and returns the top candidates' cumulative log-probabilities, parent beams and token ids.

        `tokens` [B, K] holds each beam's last token. `cumulative_log_probs` [B, K] is −∞ for a pruned or finished beam.
        Each result is [B, candidate_count], best first.
        """

    def reorder_beams(self, parents: np.ndarray) -> None:
        """Makes beam k of sequence b continue from its beam `parents[b, k]`."""

    def select_sequences(self, order: np.ndarray) -> None:
        """Keeps only the sequences at the indices `order`, in that order."""


class MergeableDecoder(BeamDecoder, Protocol):
    """A decoder whose sequences may be at different positions."""

    def merge(self, other: Any, beam_size: int) -> None:
        """Appends the sequences of `other`, a decoder of the same backend that has only run `prefill`.

        Afterwards every sequence has `beam_size` beams.
        """
