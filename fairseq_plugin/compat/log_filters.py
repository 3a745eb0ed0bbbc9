"""Filters for the log records and warnings of fairseq's commands that a user cannot act on."""

import logging
import warnings

from omegaconf import DictConfig

CONFIG_LOGGING_COMMANDS = "generate", "validate", "eval_lm"  # in training, `ProgressReporter` filters the log


def _is_not_config(record: logging.LogRecord) -> bool:
    return not isinstance(record.msg, DictConfig)


def set_config_logging(is_enabled: bool) -> None:
    """Sets whether fairseq's commands log their whole config, which is one line of 7,000 characters."""
    for command in CONFIG_LOGGING_COMMANDS:
        logger = logging.getLogger(f"fairseq_cli.{command}")
        if is_enabled:
            logger.removeFilter(_is_not_config)
        else:
            logger.addFilter(_is_not_config)


def suppress_fairseq_warnings() -> None:
    """Hides torch's warnings that fairseq requests pinned memory on a CPU, and uses the deprecated autocast API."""
    warnings.filterwarnings("ignore", "`torch.cuda.amp", FutureWarning, "fairseq")
    warnings.filterwarnings("ignore", "'pin_memory' argument is set as true")
