"""The options and the soft constraints of a beam search."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fairseq_plugin.utils.errors import InputError

FAST_EARLY_STOP_LOOKAHEAD = 2
FAST_BEAM_THRESHOLD = 1.5
FAST_RECOMBINATION_LENGTH = 2
MAX_BEAM_SIZE = 1000  # each beam holds a score for every token, and a mask over all other beams
MAX_LENPEN = 10  # a length to this power still fits in a float32


@dataclass(frozen=True)
class SearchOptions:
    """All fields but the last four are fairseq's generation flags, with the same meanings and defaults."""

    beam: int = 5
    max_len_a: float = 0.0
    max_len_b: int = 200
    min_len: int = 1
    lenpen: float = 1.0
    unnormalized: bool = False
    unkpen: float = 0.0
    temperature: float = 1.0
    no_repeat_ngram_size: int = 0
    lm_weight: float = 0.0
    # Stops a sequence once no beam could outscore its best hypothesis, even if that beam's next
    # `early_stop_lookahead` tokens had probability 1. 0 disables it.
    early_stop_lookahead: int = 0
    # Prunes a beam whose log-probability is more than this below the best beam's. ∞ disables it.
    beam_threshold: float = np.inf
    # Prunes a beam that ends in the same `recombination_length` tokens as a better beam, since their continuations
    # would score almost equally (Zhang et al., 2018). 0 disables it.
    recombination_length: int = 0
    # Added to a hypothesis's length in the length penalty. A negative value excludes the tokens of a prompt.
    length_offset: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.beam <= MAX_BEAM_SIZE:
            raise InputError(f"--beam must be 1 or more and at most {MAX_BEAM_SIZE}, got {self.beam}")
        if not abs(self.lenpen) <= MAX_LENPEN:
            raise InputError(f"--lenpen must be from -{MAX_LENPEN} to {MAX_LENPEN}, got {self.lenpen}")
        if self.temperature <= 0:
            raise InputError(f"--temperature must be greater than 0, got {self.temperature}")

    def with_pruning(self, recombines: bool = False) -> SearchOptions:
        """Returns a copy with the beam pruning and early stopping of --fast.

        `recombines` suits a single best translation, whose continuation the source determines more than the prefix.
        """
        return replace(
            self,
            early_stop_lookahead=FAST_EARLY_STOP_LOOKAHEAD,
            beam_threshold=FAST_BEAM_THRESHOLD,
            recombination_length=FAST_RECOMBINATION_LENGTH if recombines else 0,
        )

    def compute_max_lengths(self, source_lengths: np.ndarray, max_positions: int) -> np.ndarray:
        """Returns the maximum number of tokens before each output's </s>, if the decoder has `max_positions` left."""
        return np.minimum((self.max_len_a * source_lengths + self.max_len_b).astype(np.int64), max_positions - 1)

    def compute_length_penalty[Length: (float, np.ndarray)](self, length: Length) -> Length | float:
        """Returns the divisor that turns the log-probability of `length` tokens into a hypothesis score."""
        return 1.0 if self.unnormalized else (length + self.length_offset) ** self.lenpen


class SoftConstraints(NamedTuple):
    """Tokens that an output should contain once each. The first occurrence adds `bonus`, and a second is blocked."""

    tokens: Sequence[int] = ()
    bonus: float = 0.0
