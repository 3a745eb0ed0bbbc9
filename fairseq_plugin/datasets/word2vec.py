"""The word2vec dataset: subsampled blocks of words, each with its negative samples."""

from typing import Any

import numpy as np
import torch

from fairseq_plugin.datasets.monolingual import SizedDataset
from fairseq_plugin.utils.symbols import EOS, PAD

SPAN_LENGTH = 256  # a batch is drawn from the whole corpus, in contiguous spans of this many tokens
BLOCK_SIZE = 32  # the number of words that share their negative samples
NEGATIVES_PER_BLOCK = 16
UNIGRAM_TABLE_SIZE = 1 << 22


def compute_keep_probs(counts: np.ndarray, subsample: float) -> np.ndarray:
    """Returns word2vec's probability √(t/f) + t/f of keeping a word with relative frequency f, for t = `subsample`."""
    ratio = subsample * counts.sum() / np.maximum(counts, 1) if subsample else np.ones(len(counts))
    return (np.minimum(np.sqrt(ratio) + ratio, 1) * (counts > 0)).astype(np.float32)


def build_unigram_table(counts: np.ndarray) -> np.ndarray:
    """Repeats each word id in proportion to count^0.75, so that a uniform draw from the table is a negative sample."""
    boundaries = np.round(np.cumsum(counts**0.75) / np.sum(counts**0.75) * UNIGRAM_TABLE_SIZE).astype(np.int64)
    return np.repeat(np.arange(len(counts), dtype=np.int32), np.diff(boundaries, prepend=0))


class BlockDataset(SizedDataset):
    """Each item is a span of SPAN_LENGTH tokens. Words whose entry in `counts` is 0 are dropped."""

    def __init__(self, tokens: np.ndarray, counts: np.ndarray, subsample: float, seed: int, is_training: bool) -> None:
        span_starts = np.arange(0, len(tokens), SPAN_LENGTH)
        super().__init__(np.minimum(len(tokens) - span_starts, SPAN_LENGTH), sort_pool_size=1)
        self.tokens = tokens
        self.keep_probs = compute_keep_probs(counts, subsample)
        self.unigram_table = build_unigram_table(counts)
        self.seed = seed
        self.is_training = is_training

    def make_batch(self, ids: np.ndarray) -> dict[str, Any]:
        """Returns the word ids and line numbers, both [blocks, BLOCK_SIZE], and the negative samples of each block."""
        rng = np.random.default_rng([self.seed, self.epoch if self.is_training else 0, ids[0]])
        spans = [self.tokens[start : start + SPAN_LENGTH] for start in (ids * SPAN_LENGTH).tolist()]
        tokens = np.concatenate(spans).astype(np.int64)
        is_boundary = tokens == EOS
        is_boundary[np.cumsum(self.sizes[ids])[:-1]] = True
        retained_indices = np.flatnonzero(rng.random(len(tokens), np.float32) < self.keep_probs[tokens])
        word_count = len(retained_indices)
        pad_count = -word_count % BLOCK_SIZE if word_count else BLOCK_SIZE
        words = np.r_[tokens[retained_indices], np.full(pad_count, PAD)].reshape(-1, BLOCK_SIZE)
        starts_line = np.diff(np.cumsum(is_boundary)[retained_indices], prepend=0) > 0
        # Each padding token is a line by itself, so that it is in no (word, context) pair.
        line_numbers = np.r_[starts_line, np.ones(pad_count, bool)].reshape(-1, BLOCK_SIZE).cumsum(1)
        table_indices = rng.integers(len(self.unigram_table), size=(len(words), NEGATIVES_PER_BLOCK))
        net_input = {
            "words": torch.from_numpy(words),
            "lines": torch.from_numpy(line_numbers),
            "negatives": torch.from_numpy(self.unigram_table[table_indices].astype(np.int64)),
        }
        return {"net_input": net_input, "word_count": word_count}
