"""The training history in a checkpoint's metadata, which `fairseq-plugin info` prints."""

import math
from collections.abc import Mapping
from typing import Any, TypedDict

from fairseq import metrics
from fairseq.trainer import Trainer
from omegaconf import DictConfig

# The validation statistics that fairseq logs and that are not scores.
NON_SCORE_PREFIXES = "wps", "wpb", "bsz", "num_updates", "best_"


class ValidationEntry(TypedDict):
    """One validation. The keys are stored in checkpoints."""

    update: int
    epoch: int
    seconds: float
    scores: dict[str, float]


def init_training_history(cfg: DictConfig, trainer: Trainer, parent_checkpoint: str | None) -> None:
    """Sets the model's `training_history`. A resumed run continues the history of its checkpoint."""
    model = trainer.get_model()
    saved_history: dict[str, Any] = {}
    if trainer.get_num_updates() and model.loaded_metadata:
        saved_history = model.loaded_metadata.training_history or {}
    model.training_history = {
        "parent": parent_checkpoint and str(parent_checkpoint),
        "validations": [],
        **saved_history,
        "data": {"folder": str(cfg.task.data), "sentences": len(trainer.task.dataset(cfg.dataset.train_subset))},
    }


def record_validation(trainer: Trainer, epoch: int, stats: Mapping[str, Any]) -> ValidationEntry:
    """Appends the scores in fairseq's validation `stats` to the model's history, and returns the new entry."""
    scores = {name: float(value) for name, value in stats.items() if not name.startswith(NON_SCORE_PREFIXES)}
    loss_meter = metrics.get_meter("train", "loss")
    if loss_meter is not None and loss_meter.count and math.isfinite(loss_meter.avg):
        scores["train_loss"] = round(float(loss_meter.avg), 3)
    entry = ValidationEntry(
        update=trainer.get_num_updates(),
        epoch=epoch,
        seconds=round(float(trainer.cumulative_training_time()), 1),
        scores=scores,
    )
    trainer.get_model().training_history["validations"].append(entry)
    return entry
