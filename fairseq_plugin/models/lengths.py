"""Length statistics of a translator's training sentences, for its checkpoint metadata."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from fairseq.utils import split_paths

from fairseq_plugin.checkpoint.inference_config import LengthStats
from fairseq_plugin.data.data_directory import read_sentence_sizes
from fairseq_plugin.text.languages import Direction

MAX_LENGTH_QUANTILE = 0.999
MAX_LENGTH_LOWER_BOUND = 20  # so that a model trained on very short sentences does not split ordinary ones


@dataclass
class TrainingLengths:
    """Reads the lengths when the model is first saved, so a run that only decodes never opens the training split."""

    data_paths: str | None  # the task's `data`: directories separated by ":"
    split: str
    directions: Sequence[Direction]

    def _read_lengths(self, side: int) -> np.ndarray:
        """Returns the length without </s> of each source (`side` 0) or target (`side` 1) sentence."""
        index_paths = (
            index_path
            for data_directory in map(Path, split_paths(self.data_paths or "."))
            for direction in self.directions
            for pair in (direction, direction[::-1])
            for index_path in data_directory.glob(f"{self.split}*.{'-'.join(pair)}.{direction[side]}.idx")
        )
        return np.concatenate([np.empty(0, np.int32), *map(read_sentence_sizes, index_paths)]) - 1

    @cached_property
    def stats(self) -> LengthStats | None:
        source_lengths = self._read_lengths(side=0)
        target_lengths = self._read_lengths(side=1)
        if not source_lengths.any():
            return None
        max_length = int(np.quantile(source_lengths, MAX_LENGTH_QUANTILE, method="higher"))
        return LengthStats(
            mean_source_length=max(round(float(source_lengths.mean())), 1),
            max_source_length=max(max_length, MAX_LENGTH_LOWER_BOUND),
            length_ratio=float(target_lengths.sum() / source_lengths.sum()),
        )

    def merge_lengths(self, parent_stats: LengthStats | None) -> LengthStats | None:
        """Combines `stats` with those of the parent checkpoint, whose lengths a fine-tuned model still handles."""
        if self.stats is None or parent_stats is None:
            return self.stats or parent_stats
        return LengthStats(
            max(parent_stats.mean_source_length, self.stats.mean_source_length),
            max(parent_stats.max_source_length, self.stats.max_source_length),
            self.stats.length_ratio,
        )
