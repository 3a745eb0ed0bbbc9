"""`notes_linear`: a linear learning-rate warmup, then a linear decay to zero at the end of the run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import List

from fairseq.dataclass import FairseqDataclass
from fairseq.optim import FairseqOptimizer
from fairseq.optim.lr_scheduler import FairseqLRScheduler, register_lr_scheduler
from omegaconf import II

UNBOUNDED_RUN_WARMUP_UPDATES = 400


@dataclass
class NotesLinearConfig(FairseqDataclass):
    warmup_updates: int = field(
        default=-1,
        metadata={"help": "learning-rate warmup updates; by default a tenth of the run, clamped to [10, 2000]"},
    )
    lr: List[float] = II("optimization.lr")
    max_update: int = II("optimization.max_update")
    max_epoch: int = II("optimization.max_epoch")
    update_freq: List[int] = II("optimization.update_freq")


@register_lr_scheduler("notes_linear", dataclass=NotesLinearConfig)
class NotesLinearSchedule(FairseqLRScheduler):
    """Linear warmup and decay. With neither --max-update nor --max-epoch, the decay is the inverse square root.

    fairseq tells a scheduler nothing about the data, so a notes_ task calls `plan_remaining_updates`. It finds the
    scheduler as `optimizer.schedule`.
    """

    def __init__(self, cfg: NotesLinearConfig, optimizer: FairseqOptimizer) -> None:
        super().__init__(cfg, optimizer)
        self.peak_lr = cfg.lr[0]
        self.warmup_updates = cfg.warmup_updates
        self.max_update = cfg.max_update
        self.max_epoch = cfg.max_epoch
        self.update_freq = list(cfg.update_freq)
        self.total_updates: float = self.max_update or math.inf
        optimizer.schedule = self

    def plan_remaining_updates(
        self, num_updates: int, epoch: int, remaining_batches: int, shard_batch_counts: Sequence[int]
    ) -> None:
        """Recomputes the run's length, and sets the learning rate of the update that follows `num_updates`.

        After that update, `epoch` (counted from 1) has `remaining_batches`. `shard_batch_counts` is the epoch length
        of each data directory; epochs cycle through them. The length is counted forward from the current update,
        since earlier epochs may have had other lengths.
        """
        if self.max_epoch:
            remaining_updates = self._count_remaining_updates(epoch, remaining_batches, shard_batch_counts)
            self.total_updates = min(self.max_update or math.inf, num_updates + 1 + remaining_updates)
        self.step_update(num_updates)

    def _count_remaining_updates(self, epoch: int, remaining_batches: int, shard_batch_counts: Sequence[int]) -> int:
        shard_count = len(shard_batch_counts)

        def count_updates(batch_count: int, epoch_index: int) -> int:
            return math.ceil(batch_count / self.update_freq[min(epoch_index, len(self.update_freq) - 1)])

        update_count = count_updates(remaining_batches, epoch - 1)
        # From this zero-based epoch on, --update-freq has its last value, so all epochs of one shard are equally long.
        periodic_start = min(max(epoch, len(self.update_freq)), self.max_epoch)
        for index in range(epoch, periodic_start):
            update_count += count_updates(shard_batch_counts[index % shard_count], index)
        for index in range(periodic_start, min(periodic_start + shard_count, self.max_epoch)):
            epoch_count = len(range(index, self.max_epoch, shard_count))
            update_count += epoch_count * count_updates(shard_batch_counts[index % shard_count], index)
        return update_count

    def _get_warmup_updates(self) -> int:
        if self.warmup_updates >= 0:
            return self.warmup_updates
        if self.total_updates == math.inf:
            return UNBOUNDED_RUN_WARMUP_UPDATES
        return int(min(max(self.total_updates / 10, 10), 2000, self.total_updates / 2))

    def step_update(self, num_updates: int) -> float:
        """Sets and returns the learning rate of the update that follows `num_updates`."""
        warmup_updates = self._get_warmup_updates()
        if num_updates < warmup_updates:
            fraction = (num_updates + 1) / warmup_updates
        elif self.total_updates == math.inf:
            fraction = math.sqrt(max(warmup_updates, 1) / (num_updates + 1))
        else:
            fraction = max(self.total_updates - num_updates, 0) / max(self.total_updates - warmup_updates, 1)
        lr = self.peak_lr * fraction
        self.optimizer.set_lr(lr)
        return lr
