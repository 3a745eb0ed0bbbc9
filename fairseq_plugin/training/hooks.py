"""Every patch of fairseq's commands and training loop. No other module replaces or reads fairseq's private parts there.

`compat.patches.delegate_main_to_task` hands control to `wrap_main`. The hooks run in this order:

    Argument parsing    parser.parse_known_args     `install_defaults_hook`
    Start of a command  main                        `wrap_main`, then `run_training` in each process
                        distributed_init_method     `WorkerGroup.register_init_method`, under torchrun
    Data loading        dataset.ordered_indices     `restrict_to_shard` (decoding only)
                        iterator.__class__          `make_iterator_resumable`
    Each epoch          train                       `TrainLoopHooks.train_epoch`
    Each update         trainer.train_step          `CudaGraphTrainer.train_step`, if `install_cuda_graph_step` ran;
                                                    otherwise fairseq's, which calls `NotesTask.train_step`
                        trainer._log_oom            `_raise_out_of_memory_error`
                        validate_and_save           `TrainLoopHooks.on_update_end`, which reaches the two below
                          get_valid_stats           `TrainLoopHooks.on_split_validated`
                          should_stop_early         `TrainLoopHooks.should_stop_early`

A fork of fairseq that lacks a patched attribute gets an error that names it, before the first update.
"""

import atexit
import gc
import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn

import fairseq
import torch
from fairseq import distributed_utils
from fairseq.data import FairseqDataset
from fairseq.data.iterators import EpochBatchIterator
from fairseq.registry import REGISTRIES
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer
from omegaconf import DictConfig

from fairseq_plugin.backends.graph import UnsupportedNetworkError
from fairseq_plugin.nn.lora import disable_adapters
from fairseq_plugin.training.cpu_kernels import install_cpu_kernels
from fairseq_plugin.training.cuda_graphs import (
    CudaGraphTrainer,
    TrainerCallbacks,
    build_cuda_graph_trainer,
    log_eager_training,
    should_use_cuda_graphs,
)
from fairseq_plugin.training.defaults import Flags, add_component_flags
from fairseq_plugin.training.distributed import open_torchrun_run, require_consistent_ranks
from fairseq_plugin.training.early_stopping import is_best_score, resolve_metric_direction, update_early_stopping
from fairseq_plugin.training.epochs import ResumableIterator
from fairseq_plugin.training.history import init_training_history, record_validation
from fairseq_plugin.training.length_check import require_supported_validation_lengths
from fairseq_plugin.training.module_check import warn_about_faulty_modules
from fairseq_plugin.training.progress import ProgressReporter
from fairseq_plugin.training.rendezvous import WorkerGroup
from fairseq_plugin.training.resume import get_parent_checkpoint, open_training_run
from fairseq_plugin.utils.errors import InputError

logger = logging.getLogger(__name__)

type Command = Literal["train", "interactive", "generate", "eval-lm", "validate"]
type MainFunction = Callable[[DictConfig], None]
type LoopResult = tuple[list[float | None], bool]  # the score of each validation split, and whether to stop

# Each function of fairseq_cli.train that is replaced, with the method of `TrainLoopHooks` that replaces it.
TRAIN_FUNCTION_HOOKS = {
    "train": "train_epoch",
    "validate_and_save": "on_update_end",
    "get_valid_stats": "on_split_validated",
    "should_stop_early": "should_stop_early",
}
PATCHED_METHODS = {
    Trainer: (
        "train_step",
        "begin_valid_epoch",
        "save_checkpoint",
        "_log_oom",
        "_local_cumulative_training_time",
        "_reduce_and_log_stats",
    ),
    EpochBatchIterator: ("state_dict", "load_state_dict"),
}
# The first of these flags that a parser has identifies its command. fairseq-validate has none of them.
COMMAND_BY_FLAG: dict[str, Command] = {
    "--max-epoch": "train",
    "--buffer-size": "interactive",
    "--beam": "generate",
    "--softmax-batch": "eval-lm",
}
_UNSET = object()


def _require_attributes(owner_name: str, available_names: Container[str], required_names: Iterable[str]) -> None:
    for name in required_names:
        if name not in available_names:
            raise InputError(
                f"{owner_name}.{name} is missing, and {__name__} patches or calls it; "
                f"the installed fairseq is {fairseq.__version__}, so install the unmodified fairseq 0.12.2"
            )


def detect_parser_command(parser: ArgumentParser) -> Command:
    """Returns the fairseq command that `parser` was built for."""
    matches = (command for flag, command in COMMAND_BY_FLAG.items() if flag in parser._option_string_actions)
    return next(matches, "validate")


def install_defaults_hook(parser: ArgumentParser, get_defaults: Callable[[Flags], dict[str, Any]]) -> None:
    """Makes the next parse, which is fairseq's final one, use `get_defaults(user_flags)` as its defaults.

    `parser.set_defaults` alone is not enough: fairseq has already chosen, from its own defaults, the criterion,
    optimizer and scheduler whose flags it adds.
    """
    upstream_parse = parser.parse_known_args

    def parse_user_flags(args: Sequence[str] | None) -> dict[str, Any]:
        unset_flags = Namespace(**{action.dest: _UNSET for action in parser._actions})
        parsed, _ = upstream_parse(args, unset_flags)
        return {name: value for name, value in vars(parsed).items() if value is not _UNSET}

    def parse_with_defaults(
        args: Sequence[str] | None = None, namespace: Namespace | None = None
    ) -> tuple[Namespace, list[str]]:
        del parser.parse_known_args
        defaults = get_defaults(parse_user_flags(args))
        for name, choice in defaults.items():
            if name in REGISTRIES and name not in parse_user_flags(args):
                add_component_flags(parser, REGISTRIES[name]["registry"][choice])
        parser.set_defaults(**defaults)
        parsed, unknown_args = upstream_parse(args, namespace or Namespace())
        if getattr(parsed, "bf16", False) and not parsed.tpu and "optimizer" in defaults:
            # fairseq would take --bf16 to imply --tpu.
            parsed.bf16 = False
            parsed.precision = "bf16"
        return parsed, unknown_args

    vars(parser)["parse_known_args"] = parse_with_defaults


@contextmanager
def wrap_main(cfg: DictConfig, main: MainFunction, interactive_main: MainFunction) -> Iterator[MainFunction | None]:
    """Yields the function that each process runs instead of a command's `main`, or None if training has finished."""
    module_name = Path(main.__code__.co_filename).stem  # `main.__module__` is "__main__" under `python -m`
    if module_name != "train":
        yield interactive_main if module_name == "interactive" else main
        return
    _require_attributes("fairseq_cli.train", main.__globals__, TRAIN_FUNCTION_HOOKS)
    for owner, method_names in PATCHED_METHODS.items():
        _require_attributes(f"{owner.__module__}.{owner.__name__}", dir(owner), method_names)
    resolve_metric_direction(cfg)
    workers = None if cfg.distributed_training.distributed_init_method else WorkerGroup.from_environment()
    if workers:
        distributed_utils.infer_init_method(cfg.distributed_training)  # also sets the rank and the world size
        cfg.distributed_training.distributed_init_method = workers.register_init_method()
    with open_torchrun_run(cfg, workers) if workers else open_training_run(cfg) as has_remaining_updates:
        yield partial(run_training, main) if has_remaining_updates else None


def run_training(main: MainFunction, cfg: DictConfig) -> None:
    """Runs `fairseq_cli.train.main` in this process, with `TrainLoopHooks` installed in its module."""
    upstream_functions = {name: main.__globals__[name] for name in TRAIN_FUNCTION_HOOKS}
    hooks = TrainLoopHooks(cfg, upstream_functions)
    main.__globals__.update({name: getattr(hooks, hook_name) for name, hook_name in TRAIN_FUNCTION_HOOKS.items()})
    try:
        with hooks.reporter.filter_console_logs() if hooks.reporter else nullcontext():
            main(cfg)
    except torch.OutOfMemoryError as error:
        _raise_out_of_memory_error(cfg, error)
    except FloatingPointError:
        raise InputError(
            "training diverged: the gradients became NaN or infinite; "
            f"use a lower learning rate than --lr {cfg.optimization.lr[0]:g}"
        ) from None
    finally:
        main.__globals__.update(upstream_functions)
    atexit.register(_destroy_gloo_process_group)  # not yet, because fairseq calls a barrier after `main`
    if hooks.reporter and hooks.trainer is not None:
        hooks.reporter.on_train_end(hooks.trainer)


def restrict_to_shard(dataset: FairseqDataset, shard_id: int, shard_count: int) -> None:
    """Batches only every `shard_count`-th example. fairseq-generate parses --num-shards, but does not apply it."""
    _require_attributes(type(dataset).__name__, dir(dataset), ["ordered_indices"])
    if shard_id >= len(dataset):
        raise InputError(f"--shard-id {shard_id} is empty: the split has only {len(dataset)} lines; lower --num-shards")
    indices = dataset.ordered_indices()
    dataset.ordered_indices = lambda: indices[indices % shard_count == shard_id]


def make_iterator_resumable(iterator: EpochBatchIterator) -> None:
    """Converts the training iterator in place, because fairseq's task hard-codes its class and caches the instance."""
    iterator.__class__ = ResumableIterator


def install_cuda_graph_step(trainer: Trainer) -> CudaGraphTrainer | None:
    """Replaces `trainer.train_step`, and flushes the deferred metrics before each validation and each save.

    Returns None, and leaves the eager step, if the fused kernels fail their probe. If they fail later, the eager step
    repeats that update and continues the run.
    """
    callbacks = TrainerCallbacks(
        get_local_training_time=trainer._local_cumulative_training_time,
        set_training_time=partial(setattr, trainer, "_cumulative_training_time"),
        log_stats=trainer._reduce_and_log_stats,
    )
    graph_trainer = build_cuda_graph_trainer(trainer, callbacks)
    if graph_trainer is None:
        return None
    eager_step = trainer.train_step

    def train_step(samples: list[dict[str, Any]]) -> dict[str, Any]:
        try:
            return graph_trainer.train_step(samples)
        except UnsupportedNetworkError as error:
            if trainer.data_parallel_world_size > 1:  # the other processes are already in this update's all-reduce
                raise InputError(f"{error}; repeat the command with --no-graphs to resume") from error
            log_eager_training(str(error))
        graph_trainer.close()
        trainer.train_step = eager_step
        return eager_step(samples)

    def add_metrics_flush[**Params, Result](method: Callable[Params, Result]) -> Callable[Params, Result]:
        def flush_and_call(*args: Params.args, **kwargs: Params.kwargs) -> Result:
            graph_trainer.flush_metrics()
            return method(*args, **kwargs)

        return flush_and_call

    trainer.train_step = train_step
    trainer.begin_valid_epoch = add_metrics_flush(trainer.begin_valid_epoch)
    trainer.save_checkpoint = add_metrics_flush(trainer.save_checkpoint)
    return graph_trainer


class TrainLoopHooks:
    """Adds early stopping that survives a resume, the training history and progress output to fairseq's loop."""

    def __init__(self, cfg: DictConfig, upstream_functions: dict[str, Callable[..., Any]]) -> None:
        self.upstream_functions = upstream_functions
        self.parent_checkpoint = get_parent_checkpoint(cfg)
        self.reporter: ProgressReporter | None = None
        shows_progress = cfg.common.log_format is None and logger.isEnabledFor(logging.INFO)
        if shows_progress and distributed_utils.is_master(cfg.distributed_training):
            self.reporter = ProgressReporter(cfg)
        self.epoch = 0
        self.trainer: Trainer = None
        self.graph_trainer: CudaGraphTrainer | None = None
        self.split_stats: list[dict[str, Any]] = []  # of the current validation, one entry for each split

    def on_train_begin(self, cfg: DictConfig, trainer: Trainer, iterator: EpochBatchIterator) -> None:
        """Runs before the first epoch, after fairseq has built the trainer and loaded the checkpoint."""
        _require_attributes("fairseq.trainer.Trainer", dir(trainer), ["_cumulative_training_time"])  # set by __init__
        require_consistent_ranks(cfg, trainer, iterator)
        require_supported_validation_lengths(trainer)
        self.trainer = trainer
        trainer._log_oom = partial(_raise_out_of_memory_error, cfg)
        init_training_history(cfg, trainer, self.parent_checkpoint)
        warn_about_faulty_modules(trainer.get_model())
        with disable_adapters(trainer.get_model()):  # the kernels call the linear layers, so they support LoRA
            install_cpu_kernels(trainer)
        if self.reporter:
            self.reporter.on_train_begin(trainer)
        if should_use_cuda_graphs(trainer, iterator):
            self.graph_trainer = install_cuda_graph_step(trainer)

    def train_epoch(
        self, cfg: DictConfig, trainer: Trainer, task: FairseqTask, iterator: EpochBatchIterator
    ) -> LoopResult:
        if self.trainer is None:
            self.on_train_begin(cfg, trainer, iterator)
        return self.upstream_functions["train"](cfg, trainer, task, iterator)

    def on_update_end(
        self, cfg: DictConfig, trainer: Trainer, task: FairseqTask, iterator: EpochBatchIterator, *args: object
    ) -> LoopResult:
        """Reports progress, and then lets fairseq validate and save if an interval has elapsed."""
        validate_and_save = partial(self.upstream_functions["validate_and_save"], cfg, trainer, task, iterator, *args)
        self.epoch = iterator.epoch
        if self.reporter:
            self.reporter.on_update_end(trainer, iterator)
        is_epoch_end = iterator.end_of_epoch()
        if self.graph_trainer and (is_epoch_end or trainer.get_num_updates() == cfg.optimization.max_update):
            self.graph_trainer.flush_metrics()
        if not is_epoch_end or iterator.epoch != cfg.optimization.max_epoch:
            return validate_and_save()
        # fairseq would not save the last epoch unless --save-interval divides --max-epoch.
        intervals = cfg.checkpoint.save_interval, cfg.dataset.validate_interval
        cfg.checkpoint.save_interval = cfg.dataset.validate_interval = 1
        try:
            return validate_and_save()
        finally:
            cfg.checkpoint.save_interval, cfg.dataset.validate_interval = intervals

    def on_split_validated(
        self, cfg: DictConfig, trainer: Trainer, stats: dict[str, Any], *args: object
    ) -> dict[str, Any]:
        self.split_stats.append(stats)
        return self.upstream_functions["get_valid_stats"](cfg, trainer, stats, *args)

    def should_stop_early(self, cfg: DictConfig, score: float | None) -> bool:
        """Records a validation. `score` is that of the first split, or None if this update had no validation."""
        if score is None:
            return False
        entry = record_validation(self.trainer, self.epoch, self.split_stats[0])
        self.split_stats.clear()
        if self.reporter:
            self.reporter.on_validation_end(self.trainer, entry, is_best_score(cfg, score))
        return update_early_stopping(cfg, score)


def _raise_out_of_memory_error(cfg: DictConfig, error: RuntimeError) -> NoReturn:
    """fairseq would log pages of memory statistics and skip the batch, so that its examples are never trained on."""
    max_tokens = cfg.dataset.max_tokens
    flag = f"--max-tokens {max_tokens}" if max_tokens else f"--batch-size {cfg.dataset.batch_size}"
    raise InputError(
        f"out of memory: a batch of {flag} does not fit in GPU memory. Halve that value and double --update-freq, "
        "which keeps the effective batch size. If the parameters alone fill the GPU, choose a smaller --arch"
    ) from None


def _destroy_gloo_process_group() -> None:
    """A gloo thread that frees a tensor during interpreter shutdown aborts the process. Freeing its group joins it."""
    if torch.distributed.is_initialized() and torch.distributed.get_backend() == "gloo":
        vars(distributed_utils.get_global_group).clear()
        torch.distributed.destroy_process_group()
        gc.collect()
