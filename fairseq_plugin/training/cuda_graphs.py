"""A training step that replays CUDA graphs, for `hooks.install_cuda_graph_step`.

fairseq synchronizes on the metrics of each update before it prepares the next batch. Here they are logged one update
later, while the GPU is busy, and are flushed before anything is reported, validated or saved.
"""

import logging
import math
import os
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from fairseq import distributed_utils, metrics
from fairseq.data.iterators import EpochBatchIterator
from fairseq.trainer import Trainer
from torch import Tensor

from fairseq_plugin.backends.cuda.backend import require_fusable_network
from fairseq_plugin.backends.cuda.graphs import AsyncHostCopy
from fairseq_plugin.backends.graph import UnsupportedNetworkError
from fairseq_plugin.backends.support import require_unmodified_modules
from fairseq_plugin.criterions.cross_entropy import NotesCrossEntropy
from fairseq_plugin.nn.lora import find_lora_layers
from fairseq_plugin.nn.transformer.model import Transformer
from fairseq_plugin.optim.optimizers import NotesAdamW
from fairseq_plugin.utils.hardware import has_triton

logger = logging.getLogger(__name__)

MIN_CUDA_GRAPH_UPDATES = 300  # a shorter run does not amortize the compilation of the kernels
MAX_REASON_LENGTH = 2000  # a compiler's error may exceed the buffer of all_gather_list
COUNT_KEYS = "sample_size", "targets", "ntokens", "nsentences"
SUMMED_KEYS = *COUNT_KEYS, "seconds"  # summed over all processes, in the same all-reduce as the gradients


class TrainerCallbacks(NamedTuple):
    """The private members of fairseq's `Trainer` that a replacement of `train_step` needs."""

    get_local_training_time: Callable[[], float]
    set_training_time: Callable[[float], None]
    log_stats: Callable[[list[dict[str, float]], float, Tensor], object]  # logging outputs, sample size, gradient norm


def find_cuda_graph_blocker(trainer: Trainer) -> str | None:
    """Returns the reason why a Transformer cannot be trained with CUDA graphs, or None if it can."""
    cfg = trainer.cfg
    ddp_backend = cfg.distributed_training.ddp_backend
    zero_sharding = cfg.distributed_training.zero_sharding
    criterion_class = type(trainer.get_criterion())
    blockers = {
        "--fp16": cfg.common.fp16,
        "--amp": cfg.common.amp,
        "--precision fp32": trainer.task.precision == "fp32",
        "common.bf16 (parameters in bf16)": cfg.common.bf16,
        f"--optimizer {type(trainer.optimizer).__name__}": not isinstance(trainer.optimizer, NotesAdamW),
        f"--criterion {criterion_class.__name__}": criterion_class is not NotesCrossEntropy,
        "--lora-rank": bool(find_lora_layers(trainer.get_model())),
        "--store-ema": cfg.ema.store_ema,
        f"--ddp-backend {ddp_backend}": ddp_backend in ("fully_sharded", "slowmo"),
        f"--zero-sharding {zero_sharding}": zero_sharding != "none",
        "--use-bmuf": cfg.optimization.use_bmuf,
        "training the new rows of frozen embeddings": trainer.get_model().has_trainable_rows,
        "a GPU without bf16, or a system without Triton and a C compiler,": not has_triton(trainer.device.type),
    }
    for description, is_present in blockers.items():
        if is_present:
            return f"{description} is not supported"
    model = trainer.get_model()
    try:
        require_unmodified_modules(model)  # the graphs also bypass the forward of fairseq's wrapper
        model.require_unmodified_wrappers()
        require_fusable_network(model.network)
    except UnsupportedNetworkError as error:
        return str(error)
    return None


def should_use_cuda_graphs(trainer: Trainer, iterator: EpochBatchIterator) -> bool:
    """Returns whether CUDA graphs support this run, and it is long enough. A blocker is logged."""
    model = trainer.get_model()
    is_eager_requested = getattr(trainer.task.cfg, "no_graphs", False) or model.backend_name == "eager"
    if not trainer.cuda or not isinstance(model.network, Transformer) or is_eager_requested:
        return False
    optimization = trainer.cfg.optimization
    batches_until_max_epoch = optimization.max_epoch * len(iterator) or math.inf
    batches_until_max_update = optimization.max_update * optimization.update_freq[-1] or math.inf
    if min(batches_until_max_epoch, batches_until_max_update) < MIN_CUDA_GRAPH_UPDATES:
        return False
    if blocker := find_cuda_graph_blocker(trainer):
        log_eager_training(blocker)
    return blocker is None


def log_eager_training(reason: str) -> None:
    logger.info("training eagerly, without CUDA graphs, which are several times as fast: %s", reason)


def build_cuda_graph_trainer(trainer: Trainer, callbacks: TrainerCallbacks) -> CudaGraphTrainer | None:
    """Returns None, and logs the reason, if the fused kernels fail their probe on the GPU of any process."""
    graph_trainer = reason = None
    try:
        graph_trainer = CudaGraphTrainer(trainer, callbacks)
    except UnsupportedNetworkError as error:
        reason = str(error)[:MAX_REASON_LENGTH]
    if trainer.data_parallel_world_size > 1:  # the two steps all-reduce differently, so all processes take the same
        reasons = distributed_utils.all_gather_list(reason, group=trainer.data_parallel_process_group)
        reason = next(filter(None, reasons), None)
    if reason is None:
        return graph_trainer
    if graph_trainer:
        graph_trainer.close()
    log_eager_training(reason)
    return None


class CudaGraphTrainer:
    """Provides a `train_step` with the same effect on `trainer` as fairseq's own."""

    def __init__(self, trainer: Trainer, callbacks: TrainerCallbacks) -> None:
        from fairseq_plugin.backends.cuda.graphed_update import GraphedUpdate, Objective

        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns if this is unset
        cfg = trainer.cfg
        self.trainer = trainer
        self.callbacks = callbacks
        self.model = trainer.get_model().train()
        self.criterion = trainer.get_criterion()
        self.seed = cfg.common.seed
        self.log_interval = cfg.common.log_interval
        objective = Objective(self.criterion.label_smoothing, self.model.consistency, cfg.optimization.clip_norm)
        self.graphed_update = GraphedUpdate(
            self.model.network, trainer.optimizer.optimizer, objective, len(SUMMED_KEYS)
        )
        self.world_size = trainer.data_parallel_world_size
        self.all_reduce = None
        if self.world_size > 1:
            self.all_reduce = partial(distributed_utils.all_reduce, group=trainer.data_parallel_process_group)
        self.pending_metrics: deque[AsyncHostCopy] = deque()
        self.is_first_update = True

    @metrics.aggregate("train")
    def train_step(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        """Accumulates the gradients of `samples`, one for each of --update-freq batches, and updates the weights."""
        trainer = self.trainer
        update_count = trainer.get_num_updates()
        metrics.log_start_time("train_wall", priority=800, round=0)
        # fairseq reseeds in the same way, so that a resumed run draws the same random numbers.
        torch.default_generator.manual_seed(self.seed + update_count)
        torch.cuda.manual_seed(self.seed + update_count)
        training_seconds = self.callbacks.get_local_training_time()
        counts = Counter[str]()
        for sample in filter(None, samples):  # a process may have no batch in the last update of an epoch
            sample = trainer.task.augment_batch(sample, self.model)
            net_input = sample["net_input"]
            batch = self.model.add_special_tokens(
                net_input["src_tokens"],
                net_input["prev_output_tokens"],
                sample["target"],
                net_input.get("directions", ()),
            )
            self.graphed_update.add_batch(*batch)
            counts.update(self.criterion.compute_sample_counts(sample))
        trainer.task.plan_lr_schedule(trainer.optimizer, update_count)
        summands = [*(counts[key] for key in COUNT_KEYS), training_seconds]
        self.pending_metrics.append(self.graphed_update.step(trainer.get_lr(), summands, self.all_reduce))
        trainer.set_num_updates(update_count + 1)
        is_logged_now = self.is_first_update or (update_count + 1) % self.log_interval == 0
        self.flush_metrics(max_pending=0 if is_logged_now else 1)
        self.is_first_update = False
        metrics.log_stop_time("train_wall")
        return {}

    def close(self) -> None:
        """Logs the pending metrics and frees the graphs, so that fairseq's step can continue the run."""
        self.flush_metrics()
        self.graphed_update.restore_optimizer()
        del self.graphed_update

    def flush_metrics(self, max_pending: int = 0) -> None:
        """Waits for and logs the metrics of all updates but the last `max_pending`."""
        while len(self.pending_metrics) > max_pending:
            gradient_norm, *sums = self.pending_metrics.popleft().wait_for_values()
            if not math.isfinite(gradient_norm):
                raise FloatingPointError(f"the gradient norm is {gradient_norm}")
            logging_output = dict(zip(("loss", "nll_loss", *SUMMED_KEYS), sums, strict=True))
            if self.world_size > 1:  # all processes must agree on when --stop-time-hours has elapsed
                self.callbacks.set_training_time(logging_output["seconds"] / self.world_size)
            with metrics.aggregate("train_inner"):
                self.callbacks.log_stats([logging_output], logging_output["sample_size"], torch.tensor(gradient_norm))
                if max_pending == 0 and self.trainer.cuda_env is not None:
                    free_gigabytes = self.trainer.cuda_env.total_memory_in_GB - torch.cuda.memory_reserved() / 2**30
                    metrics.log_scalar("gb_free", free_gigabytes, priority=1500, round=1, weight=0)
