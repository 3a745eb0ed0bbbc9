"""The position of a run within its epoch, and the lengths of the epochs that follow."""

from pathlib import Path
from typing import Any

from fairseq.data.iterators import EpochBatchIterator


class ResumableIterator(EpochBatchIterator):
    """Resumes at the same fraction of an epoch, even if the batch size has changed since the checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "batches": len(self)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved_batch_count = state_dict.get("batches", len(self))
        batch_index = state_dict.get("iterations_in_epoch", 0) * len(self) // saved_batch_count
        super().load_state_dict({**state_dict, "iterations_in_epoch": min(batch_index, len(self) - 1)})


class EpochLengthEstimator:
    """Estimates the number of batches in an epoch of each data directory, which fairseq reads in rotation."""

    def __init__(self, data_directories: list[Path], split: str) -> None:
        self.byte_counts = [
            max(sum(path.stat().st_size for path in data_directory.rglob(f"{split}*.bin")), 1)
            for data_directory in data_directories
        ]
        self.observed_batch_counts: dict[int, int] = {}

    def estimate_batch_counts(self, epoch: int, batch_count: int) -> list[int]:
        """Records the `batch_count` of `epoch`. A directory that has not been read yet is scaled by its file sizes."""
        current_index = (epoch - 1) % len(self.byte_counts)
        self.observed_batch_counts[current_index] = batch_count
        return [
            self.observed_batch_counts.get(index, max(batch_count * byte_count // self.byte_counts[current_index], 1))
            for index, byte_count in enumerate(self.byte_counts)
        ]
