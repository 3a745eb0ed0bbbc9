"""Checks the validation pairs before training. fairseq would fail at the first validation, before it saves."""

import numpy as np
from fairseq.data import LanguagePairDataset
from fairseq.trainer import Trainer
from fairseq.utils import resolve_max_positions

from fairseq_plugin.utils.errors import InputError


def require_supported_validation_lengths(trainer: Trainer) -> None:
    """Raises InputError if a validation pair exceeds the position limits, and fairseq would not skip it."""
    flags = trainer.cfg.dataset
    if flags.disable_validation or flags.skip_invalid_size_inputs_valid_test:
        return
    for split in flags.valid_subset.split(","):
        dataset = trainer.task.datasets.get(split)
        if not isinstance(dataset, LanguagePairDataset):
            continue
        limits = resolve_max_positions(trainer.task.max_positions(), trainer.get_model().max_positions())
        _, long_indices = dataset.filter_indices_by_size(np.arange(len(dataset)), limits)
        if long_indices:
            raise InputError(
                f"pair {long_indices[0] + 1:,} of the {split} split exceeds the position limit of {limits[0]} source "
                f"and {limits[1]} target tokens; pass --skip-invalid-size-inputs-valid-test to skip such pairs"
            )
