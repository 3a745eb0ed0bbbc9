"""Chunking and whole-word masking for masked language modelling. Training and `evaluate` share them."""

from typing import NamedTuple

import numpy as np

from fairseq_plugin.data.windows import enumerate_span_parts
from fairseq_plugin.text.vocabulary import Vocabulary
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import PAD, UNK

DEFAULT_MASK_PROB = 0.15
DEFAULT_TOKENS_PER_SAMPLE = 128
DEFAULT_SEED = 1  # fairseq's default --seed


class LineChunks(NamedTuple):
    """Each array has an entry for each chunk. `starts` and `ends` are token offsets in the chunk's line."""

    line_indices: np.ndarray
    starts: np.ndarray
    ends: np.ndarray


def split_into_chunks(line_lengths: np.ndarray, max_chunk_length: int) -> LineChunks:
    """Splits each line into the fewest chunks of near-equal length that fit. An empty line has no chunk."""
    chunk_counts = -(-line_lengths // max_chunk_length)
    line_indices, chunk_indices = enumerate_span_parts(chunk_counts)
    lengths = line_lengths[line_indices]
    counts = chunk_counts[line_indices]
    return LineChunks(line_indices, lengths * chunk_indices // counts, lengths * (chunk_indices + 1) // counts)


def create_masking_rng(seed: int, chunk_index: int, epoch: int = 0) -> np.random.Generator:
    """Returns the random generator for one chunk's masks. Validation and evaluation use epoch 0."""
    return np.random.default_rng([seed, epoch, chunk_index])


class WordMasker:
    """Selects a fraction `mask_prob` of the words, and replaces each of their tokens with the mask token.

    A selected word instead stays unchanged with `leave_unmasked_prob`, or becomes random tokens with
    `random_token_prob`.
    """

    def __init__(
        self, vocabulary: Vocabulary, mask_prob: float, leave_unmasked_prob: float = 0.0, random_token_prob: float = 0.0
    ) -> None:
        if not 0 < mask_prob <= 1:
            raise InputError(f"--mask-prob must be in (0, 1], got {mask_prob}")
        if min(leave_unmasked_prob, random_token_prob) < 0 or leave_unmasked_prob + random_token_prob > 1:
            raise InputError(
                "--leave-unmasked-prob and --random-token-prob must be non-negative and sum to at most 1, "
                f"got {leave_unmasked_prob} and {random_token_prob}"
            )
        self.mask_prob = mask_prob
        self.leave_unmasked_prob = leave_unmasked_prob
        self.random_token_prob = random_token_prob
        self.mask_id = vocabulary.mask_id
        self.non_special_ids = np.fromiter(vocabulary.ids.values(), dtype=np.int64)
        self.is_word_start = np.array([vocabulary.tokenizer.is_word_start(symbol) for symbol in vocabulary.symbols])

    def mask_words(self, tokens: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Returns the input [T] and the target [T] for `tokens` [T]. At least one word is selected.

        The target is PAD except at the selected words.
        """
        is_word_start = self.is_word_start[tokens]
        is_word_start[0] = True
        word_indices = np.cumsum(is_word_start) - 1
        word_count = word_indices[-1] + 1
        selected_count = max(int(self.mask_prob * word_count + rng.random()), 1)
        is_selected = (rng.permutation(word_count) < selected_count)[word_indices]
        is_selected &= tokens != UNK  # <unk> is never a target
        uniform_samples = rng.random(word_count)[word_indices]

        inputs = np.where(is_selected & (uniform_samples >= self.leave_unmasked_prob), self.mask_id, tokens)
        is_randomized = is_selected & (uniform_samples >= 1 - self.random_token_prob)
        inputs[is_randomized] = self.non_special_ids[rng.integers(len(self.non_special_ids), size=is_randomized.sum())]
        return inputs, np.where(is_selected, tokens, PAD)
