"""Console output of a training run: its summary, the remaining time, each validation, and the next command."""

import logging
import math
import shlex
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from textwrap import shorten
from typing import NoReturn

from fairseq.data.iterators import EpochBatchIterator
from fairseq.trainer import Trainer
from omegaconf import DictConfig
from tqdm import tqdm

from fairseq_plugin.training.history import ValidationEntry
from fairseq_plugin.training.summary import describe_run

LINE_INTERVAL_SECONDS = 30
BAR_INTERVAL_SECONDS = 0.2
MAX_EXAMPLE_CHARS = 150
BAR_FORMAT = "{percentage:3.0f}% |{bar}| {desc}"
# In a pipe or a file, fairseq's metric lines are retained for the programs that parse them.
METRIC_LOGGER_NAMES = "train", "train_inner"
STOP_MESSAGE_PREFIXES = "Stopping training due to cumulative", "stopping training because"


def _format_duration(seconds: float) -> str:
    return tqdm.format_interval(max(seconds, 0))


class ProgressReporter:
    """Shows one progress bar for the whole run on a terminal, and otherwise a periodic line with the remaining time."""

    def __init__(self, cfg: DictConfig) -> None:
        self.cfg = cfg
        self.uses_progress_bar = sys.stdout.isatty() and sys.stderr.isatty() and not cfg.common.no_progress_bar
        self.progress_bar: tqdm[NoReturn] | None = None
        self.start_time = self.last_report_time = time.monotonic()
        self.initial_update_count = 0
        cfg.common.no_progress_bar = True  # disables fairseq's bar, which restarts at each epoch

    def filter_record(self, record: logging.LogRecord) -> bool:
        """Returns whether the console shows `record`, and if so clears the progress bar first."""
        is_metric_line = not self.uses_progress_bar and (
            record.name in METRIC_LOGGER_NAMES or record.name in self.cfg.dataset.valid_subset.split(",")
        )
        is_stop_message = isinstance(record.msg, str) and record.msg.startswith(STOP_MESSAGE_PREFIXES)
        is_visible = (
            record.levelno > logging.INFO
            or record.name.startswith("fairseq_plugin")
            or is_stop_message
            or is_metric_line
        )
        if is_visible and self.progress_bar is not None:
            self.progress_bar.clear()
        return is_visible

    @contextmanager
    def filter_console_logs(self) -> Iterator[None]:
        """Applies `filter_record` to the console handlers. --log-file still receives every record."""
        handlers = [handler for handler in logging.getLogger().handlers if not isinstance(handler, logging.FileHandler)]
        for handler in handlers:
            handler.addFilter(self.filter_record)
        try:
            yield
        finally:
            for handler in handlers:
                handler.removeFilter(self.filter_record)
            if self.progress_bar is not None:
                self.progress_bar.close()

    def print_lines(self, lines: Sequence[str]) -> None:
        for line in lines:
            tqdm.write(line, file=sys.stdout)
        sys.stdout.flush()

    def on_train_begin(self, trainer: Trainer) -> None:
        self.print_lines([*describe_run(self.cfg, trainer), ""])
        self.start_time = time.monotonic()
        self.initial_update_count = trainer.get_num_updates()
        if self.uses_progress_bar:
            column_count, row_count = shutil.get_terminal_size()
            self.progress_bar = tqdm(
                total=1, leave=False, ncols=column_count - 1, nrows=row_count, bar_format=BAR_FORMAT
            )

    def _count_remaining_updates(self, trainer: Trainer, iterator: EpochBatchIterator) -> float:
        optimization = self.cfg.optimization
        remaining_epochs = optimization.max_epoch - iterator.epoch + 1 if optimization.max_epoch else math.inf
        remaining_batches = len(iterator) * remaining_epochs - iterator.iterations_in_epoch
        return min(
            remaining_batches / optimization.update_freq[-1],
            (optimization.max_update or math.inf) - trainer.get_num_updates(),
        )

    def on_update_end(self, trainer: Trainer, iterator: EpochBatchIterator) -> None:
        current_time = time.monotonic()
        update_count = trainer.get_num_updates()
        interval = LINE_INTERVAL_SECONDS if self.progress_bar is None else BAR_INTERVAL_SECONDS
        if current_time - self.last_report_time < interval or update_count == self.initial_update_count:
            return
        self.last_report_time = current_time

        optimization = self.cfg.optimization
        seconds_per_update = (current_time - self.start_time) / (update_count - self.initial_update_count)
        remaining_seconds = self._count_remaining_updates(trainer, iterator) * seconds_per_update
        if optimization.stop_time_hours > 0:
            time_limit = 3600 * optimization.stop_time_hours
            remaining_seconds = min(remaining_seconds, time_limit - trainer.cumulative_training_time())

        epoch_text = f"{iterator.epoch} of {optimization.max_epoch}" if optimization.max_epoch else iterator.epoch
        time_text = f"{_format_duration(remaining_seconds)} left" if remaining_seconds < math.inf else "no limit is set"
        description = f"epoch {epoch_text}, update {update_count:,}, {time_text}"
        if self.progress_bar is None:
            self.print_lines([description])
            return
        elapsed_seconds = update_count * seconds_per_update
        self.progress_bar.n = elapsed_seconds / (elapsed_seconds + max(remaining_seconds, 0))
        self.progress_bar.set_description_str(description)

    def on_validation_end(self, trainer: Trainer, entry: ValidationEntry, is_best: bool) -> None:
        if self.uses_progress_bar:
            scores = ", ".join(f"{name} {value:g}" for name, value in entry["scores"].items())
            suffix = " (best)" if is_best else ""
            self.print_lines([f"epoch {entry['epoch']}, update {entry['update']:,}: {scores}{suffix}"])
        first_split = self.cfg.dataset.valid_subset.split(",")[0]
        example_lines = trainer.task.format_validation_example(trainer.get_model(), first_split)
        self.print_lines([f"    {shorten(line, MAX_EXAMPLE_CHARS, placeholder=' …')}" for line in example_lines])

    def on_train_end(self, trainer: Trainer) -> None:
        if self.progress_bar is not None:
            self.progress_bar.close()
        self.print_lines(["", f"done training in {_format_duration(time.monotonic() - self.start_time)}"])
        if not self.cfg.checkpoint.no_save:
            self.print_lines(self._describe_final_checkpoint(trainer))

    def _describe_final_checkpoint(self, trainer: Trainer) -> list[str]:
        checkpoint_cfg = self.cfg.checkpoint
        best_score = self.cfg.task.best_score
        path = Path(checkpoint_cfg.save_dir, f"checkpoint_best{trainer.checkpoint_suffix}.pt")
        if best_score is not None and path.is_file():
            description = f"Best checkpoint: {path}, with {checkpoint_cfg.best_checkpoint_metric} {best_score:g}"
        else:
            path = Path(checkpoint_cfg.save_dir, f"checkpoint_last{trainer.checkpoint_suffix}.pt")
            if not path.is_file():
                return []
            description = f"Last checkpoint: {path}"
        return [description, f"Next: fairseq-plugin {trainer.task.subcommand} {shlex.quote(str(path))}"]
