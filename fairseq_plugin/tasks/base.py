"""The base class of the notes_ tasks: tuned defaults, mixed precision, and vocabularies stored in checkpoints."""

import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Optional

import numpy as np
import torch
from fairseq.criterions import FairseqCriterion
from fairseq.data import Dictionary, FairseqDataset
from fairseq.data.iterators import EpochBatchIterator
from fairseq.dataclass import ChoiceEnum, FairseqDataclass
from fairseq.dataclass.configs import GenerationConfig
from fairseq.models import BaseFairseqModel
from fairseq.optim import FairseqOptimizer
from fairseq.optim.amp_optimizer import AMPOptimizer
from fairseq.tasks import FairseqTask
from fairseq.utils import split_paths
from omegaconf import II, DictConfig
from torch import Tensor

from fairseq_plugin.backends.base import Backend
from fairseq_plugin.backends.batching import get_gpu_batch_tokens
from fairseq_plugin.checkpoint.files import read_checkpoint
from fairseq_plugin.checkpoint.metadata import ModelMetadata
from fairseq_plugin.checkpoint.validation import validate_checkpoints
from fairseq_plugin.compat.log_filters import set_config_logging, suppress_fairseq_warnings
from fairseq_plugin.compat.unusable_gpu import hide_unusable_gpu
from fairseq_plugin.data.data_directory import require_same_vocabulary
from fairseq_plugin.datasets.unknown_ids import replace_unknown_ids
from fairseq_plugin.generation.bpe_adapter import BpeAdapter
from fairseq_plugin.generation.interactive import InteractiveHandler, run_interactive
from fairseq_plugin.generation.scorers import ScorerContext
from fairseq_plugin.models.base import NotesModel
from fairseq_plugin.pipelines.base import Pipeline
from fairseq_plugin.text.tokenizers import Tokenizer
from fairseq_plugin.text.vocabulary import Vocabularies
from fairseq_plugin.training import hooks
from fairseq_plugin.training.defaults import Flags, apply_lora_defaults, get_common_training_defaults, get_device_type
from fairseq_plugin.training.early_stopping import MAXIMIZED_METRICS
from fairseq_plugin.training.epochs import EpochLengthEstimator
from fairseq_plugin.training.flag_validation import validate_flags
from fairseq_plugin.training.resume import SavedRun
from fairseq_plugin.utils.allocator import reuse_freed_memory
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.hardware import has_fast_bf16, limit_kernel_caches

logger = logging.getLogger(__name__)

MIN_INFERENCE_BATCH_TOKENS = 12000

type FairseqEncoder = Any  # what --tokenizer or --bpe selects, or None; fairseq gives these no base class


@dataclass
class NotesTaskConfig(FairseqDataclass):
    precision: ChoiceEnum(["auto", "fp32", "bf16"]) = field(  # type: ignore[valid-type]
        default="auto",
        metadata={"help": "compute precision in training; auto is bf16 mixed precision where the hardware supports it"},
    )
    backend: ChoiceEnum(["auto", "eager"]) = field(  # type: ignore[valid-type]
        default="auto", metadata={"help": "eager runs the torch modules as written: no CPU runtime and no CUDA graphs"}
    )
    # `set_epoch` does not reach the worker of a reused loader, which would repeat its masks in every epoch.
    reuse_dataloader: bool = field(default=False, metadata={"help": "reuse one data loader for all epochs"})
    encoding: str = field(default="utf-8", metadata={"help": "character encoding of fairseq-interactive's input"})
    train_subset: str = II("dataset.train_subset")
    # Unused, but checkpoint format 1 saved it, and fairseq rejects an undeclared key.
    restore_file: str = II("checkpoint.restore_file")
    decoded_with: Optional[str] = II("common_eval.path")  # set in every command but fairseq-train
    num_shards: int = II("dataset.num_shards")
    shard_id: int = II("dataset.shard_id")
    # Not flags: training/resume.py and training/early_stopping.py set these, so that each checkpoint saves them.
    origin: Optional[str] = None
    best_score: Optional[float] = None
    validations_since_best: int = 0


class FastDictionary(Dictionary):
    def string(self, tensor: Tensor | Sequence[int], *args: object, **kwargs: object) -> str:
        """Converts a 1-D tensor to a list first, since fairseq reads it by element and synchronizes a GPU each time."""
        if isinstance(tensor, Tensor) and tensor.dim() == 1:
            tensor = tensor.tolist()
        return super().string(tensor, *args, **kwargs)


def fill_dictionary(dictionary: Dictionary, symbols: list[str], counts: list[int]) -> None:
    """Replaces the contents in place, because fairseq-generate takes the dictionaries before loading the checkpoint."""
    dictionary.symbols = list(symbols)
    dictionary.count = list(counts)
    dictionary.indices = {symbol: token_id for token_id, symbol in enumerate(symbols)}


class NotesTask(FairseqTask):
    """Without a data directory, `vocabularies` is None and the dictionaries are empty until a checkpoint is loaded."""

    model_classes: ClassVar[tuple[type[NotesModel], ...]]
    scorer_name: ClassVar[str]
    subcommand: str  # the subcommand of fairseq-plugin that runs the trained model
    metrics: ClassVar[tuple[str, ...]] = ("loss",)  # reported by validation
    vocabularies: Vocabularies | None = None
    is_training = False
    has_unknown_ids = False  # whether the data extends the vocabulary of the checkpoint that is evaluated

    @classmethod
    def get_training_defaults(cls, user_flags: Flags) -> dict[str, Any]:
        """Returns the task's defaults for fairseq-train, given the flags that the user passed."""
        raise NotImplementedError

    @classmethod
    def get_reported_metrics(cls, user_flags: Flags) -> tuple[str, ...]:
        """Returns the valid values of --best-checkpoint-metric."""
        return cls.metrics

    @classmethod
    def get_scorer_name(cls, metadata: ModelMetadata) -> str:
        """Returns the default of --scoring for a checkpoint."""
        return cls.scorer_name

    @classmethod
    def load_dictionary(cls, filename: str) -> Dictionary:
        return FastDictionary.load(filename)

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        super().add_args(parser)
        command = hooks.detect_parser_command(parser)

        def get_defaults(user_flags: Flags) -> dict[str, Any]:
            validate_flags(user_flags, command)
            validate_checkpoints(user_flags, command)
            reuse_freed_memory()
            set_config_logging("log_format" in user_flags)
            # fairseq's default world size is the number of GPUs.
            device_defaults = {"distributed_world_size": 1} if hide_unusable_gpu(user_flags) else {}
            if command == "train":
                return cls._resolve_training_defaults(user_flags) | device_defaults
            return cls._resolve_inference_defaults(user_flags, command) | device_defaults

        hooks.install_defaults_hook(parser, get_defaults)

    @classmethod
    def _resolve_training_defaults(cls, user_flags: Flags) -> dict[str, Any]:
        """Merges the common defaults, the task's, and the flags of a resumed run, in increasing precedence."""
        cls.require_supported_architecture(user_flags.get("arch"))
        saved_run = SavedRun.from_checkpoint_flags(user_flags)
        resumed_flags = {}
        if saved_run and saved_run.get_config_section("model").get("_name") == user_flags["arch"]:
            resumed_flags = saved_run.get_resumed_flags(user_flags)
        fixed_flags = dict(user_flags)
        if "optimizer" in resumed_flags:  # other defaults depend on it
            fixed_flags["optimizer"] = resumed_flags["optimizer"]
        task_defaults = apply_lora_defaults(fixed_flags, cls.get_training_defaults(fixed_flags))
        defaults = get_common_training_defaults(fixed_flags) | task_defaults | resumed_flags

        metric = user_flags.get("best_checkpoint_metric", "loss")
        reported_metrics = cls.get_reported_metrics(user_flags)
        if metric not in reported_metrics and user_flags.get("criterion", "notes_").startswith("notes_"):
            raise InputError(
                f"--best-checkpoint-metric must be one of {', '.join(reported_metrics)}; this task reports no {metric}"
            )
        if metric in MAXIMIZED_METRICS:
            defaults["maximize_best_checkpoint_metric"] = True
        return defaults

    @classmethod
    def _resolve_inference_defaults(cls, user_flags: Flags, command: hooks.Command) -> dict[str, Any]:
        defaults: dict[str, Any] = {"num_workers": 0, "required_batch_size_multiple": 1}
        if command in ("generate", "interactive"):
            defaults["scoring"] = cls.scorer_name
            if user_flags.get("scoring") == "sacrebleu":  # that scorer shares the task's flag, and rejects None
                defaults["sacrebleu_tokenizer"] = "13a"
            if "path" in user_flags and not user_flags.get("checkpoint_suffix"):
                metadata = read_checkpoint(split_paths(user_flags["path"])[0]).metadata
                defaults.update(metadata.inference_config.get_generation_defaults(user_flags))
                defaults["scoring"] = cls.get_scorer_name(metadata)
        if command != "interactive" and "batch_size" not in user_flags:
            defaults["max_tokens"] = MIN_INFERENCE_BATCH_TOKENS
            if command == "generate" and get_device_type(user_flags) == "cuda":
                defaults["max_tokens"] = max(get_gpu_batch_tokens(), MIN_INFERENCE_BATCH_TOKENS)
        return defaults

    @classmethod
    def wrap_main(cls, cfg: DictConfig, main: hooks.MainFunction) -> AbstractContextManager[hooks.MainFunction | None]:
        """Returns a context that yields the function to run instead of a fairseq command's `main`, or None."""
        if torch.cuda.is_available():  # fairseq-hydra-train bypasses `add_args`
            hide_unusable_gpu({**cfg.common, **cfg.distributed_training})
        return hooks.wrap_main(cfg, main, run_interactive)

    @classmethod
    def require_supported_architecture(cls, arch: str | None) -> None:
        """Rejects other architectures. This is also a security check: upstream models `eval` saved config strings."""
        presets = [preset for model_class in cls.model_classes for preset in model_class.presets]
        if arch not in presets:
            raise InputError(
                f"this task cannot run {arch}; --arch must be one of {', '.join(presets)}, "
                "or a preset that --user-dir registers"
            )

    def __init__(self, cfg: DictConfig, *dictionaries: Dictionary) -> None:
        super().__init__(cfg, *dictionaries)
        self.precision = str(self.cfg.precision)
        self.data_directories = [Path(data_directory) for data_directory in split_paths(self.cfg.data or ".")]
        self.scorer_context = ScorerContext()
        self.flag_tokenizer: FairseqEncoder = None
        self.pipelines: dict[tuple[NotesModel, BpeAdapter], Any] = {}
        self.train_iterator: EpochBatchIterator | None = None
        require_same_vocabulary(self.data_directories)

    def require_vocabularies(self) -> Vocabularies:
        """Returns `vocabularies`, or raises `InputError` if neither the data nor a checkpoint has provided them."""
        if self.vocabularies is None:
            raise InputError(
                f"{self.cfg.data} is not a data directory for this task; create one with fairseq-plugin prepare"
            )
        return self.vocabularies

    def build_model(self, cfg: DictConfig | Namespace, from_checkpoint: bool = False) -> BaseFairseqModel:
        self.require_supported_architecture(getattr(cfg, "_name", None) or getattr(cfg, "arch", None))
        self.require_vocabularies()
        if not from_checkpoint:
            self.is_training = True
            limit_kernel_caches()
            reuse_freed_memory()
            self.epoch_length_estimator = EpochLengthEstimator(self.data_directories, self.cfg.train_subset)
        return super().build_model(cfg, from_checkpoint)

    def state_dict(self) -> dict[str, Any]:
        return {"lexicon": self.require_vocabularies().to_state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "lexicon" not in state_dict:  # trained under an upstream task: the model validates its own metadata
            return
        saved_vocabularies = Vocabularies.from_state(state_dict["lexicon"])
        self.validate_checkpoint_vocabularies(saved_vocabularies)
        is_supervised = bool(saved_vocabularies.target or saved_vocabularies.labels)  # masking indexes arrays by id
        if self.vocabularies is None:
            self.vocabularies = saved_vocabularies
            self.fill_dictionaries(saved_vocabularies)
        elif self.cfg.decoded_with and is_supervised and self.vocabularies.is_extension_of(saved_vocabularies):
            logger.warning("the data adds tokens to the checkpoint's vocabulary; the model reads them as <unk>")
            self.vocabularies.source, self.vocabularies.target = saved_vocabularies.source, saved_vocabularies.target
            self.fill_dictionaries(self.vocabularies)
            self.has_unknown_ids = True

    def validate_checkpoint_vocabularies(self, saved_vocabularies: Vocabularies) -> None:
        """Raises `InputError` if a checkpoint's vocabularies show that it belongs to another task."""
        if saved_vocabularies.labels:
            task_name = "notes_tagging" if saved_vocabularies.is_tagger else "notes_classification"
        elif saved_vocabularies.target is not None:
            task_name = "notes_translation"
        else:
            return
        raise InputError(f"this task cannot run the checkpoint, which was trained for another; use --task {task_name}")

    def fill_dictionaries(self, vocabularies: Vocabularies) -> None:
        """Copies `vocabularies` into the task's fairseq dictionaries."""
        fill_dictionary(self.source_dictionary, vocabularies.source.symbols, vocabularies.source.counts)
        if vocabularies.target is not None:
            fill_dictionary(self.target_dictionary, vocabularies.target.symbols, vocabularies.target.counts)

    def build_bpe_adapter(
        self, tokenizer: FairseqEncoder, bpe: FairseqEncoder, marker: str | None = None
    ) -> BpeAdapter:
        return BpeAdapter(self.require_vocabularies(), tokenizer, bpe, marker, self.scorer_context)

    def build_tokenizer(self, args: DictConfig | Namespace | None) -> None:
        """Stores the tokenizer for `build_bpe`, which fairseq calls next and whose adapter applies both."""
        self.flag_tokenizer = super().build_tokenizer(args)

    def build_bpe(self, args: DictConfig | Namespace | None) -> BpeAdapter:
        return self.build_bpe_adapter(self.flag_tokenizer, super().build_bpe(args))

    def get_pipeline[PipelineT: Pipeline](
        self,
        pipeline_class: type[PipelineT],
        model: NotesModel,
        bpe_adapter: BpeAdapter,
        backend: Backend[Any] | None = None,
    ) -> PipelineT:
        """Returns the cached pipeline that `load` would build for `model`'s checkpoint, whatever the data directory."""
        if backend is None:
            backend = model.get_backend()
        pipeline = self.pipelines.get((model, bpe_adapter))
        if pipeline is not None and pipeline.backend is backend:
            return pipeline
        vocabularies = model.vocabularies
        if model.loaded_metadata:
            saved_vocabularies = Vocabularies.from_state(model.loaded_metadata.vocabularies)
            if saved_vocabularies.target is not None and saved_vocabularies.source.tokenizer.kind != Tokenizer.kind:
                vocabularies = saved_vocabularies
        inference_config = (model.loaded_metadata or model).inference_config
        pipeline = pipeline_class(backend, bpe_adapter.override_tokenizers(vocabularies), inference_config)
        self.pipelines[model, bpe_adapter] = pipeline
        return pipeline

    def format_validation_example(self, model: BaseFairseqModel, split: str) -> list[str]:
        """Returns the lines of a sample prediction on `split`, which are printed after each validation."""
        return []

    def build_interactive_handler(
        self, models: list[BaseFairseqModel], flags: GenerationConfig, bpe_adapter: BpeAdapter, **options: Any
    ) -> InteractiveHandler:
        """Returns the function that maps input lines to results, for fairseq-interactive and `from_pretrained`."""
        raise NotImplementedError

    def get_batch_iterator(
        self, dataset: FairseqDataset, max_tokens: int | None = None, **kwargs: Any
    ) -> EpochBatchIterator:
        is_training_split = self.is_training and dataset is self.datasets.get(self.cfg.train_subset)
        if max_tokens and not is_training_split and len(dataset):
            # Otherwise a validation line longer than `max_tokens` aborts the run, after the epoch and before its save.
            max_tokens = max(max_tokens, int(np.max(dataset.sizes)))
        if self.cfg.decoded_with and self.cfg.num_shards > 1 and kwargs.get("num_shards", 1) == 1:
            hooks.restrict_to_shard(dataset, self.cfg.shard_id, self.cfg.num_shards)
        if self.has_unknown_ids:
            replace_unknown_ids(dataset, self.require_vocabularies())
        suppress_fairseq_warnings()
        iterator = super().get_batch_iterator(dataset, max_tokens, **kwargs)
        if is_training_split:
            hooks.make_iterator_resumable(iterator)
            self.train_iterator = iterator
        return iterator

    def plan_lr_schedule(self, optimizer: FairseqOptimizer, update_num: int) -> None:
        """Passes the number of remaining batches to `notes_linear`, since a fairseq scheduler cannot see the data."""
        schedule = getattr(optimizer, "schedule", None)
        iterator = self.train_iterator
        if schedule and iterator is not None:
            batch_counts = self.epoch_length_estimator.estimate_batch_counts(iterator.epoch, len(iterator))
            remaining_batches = len(iterator) - iterator.iterations_in_epoch
            schedule.plan_remaining_updates(update_num, iterator.epoch, remaining_batches, batch_counts)

    def optimizer_step(self, optimizer: FairseqOptimizer, model: BaseFairseqModel, update_num: int) -> None:
        self.plan_lr_schedule(optimizer, update_num)
        super().optimizer_step(optimizer, model, update_num)

    def uses_bf16(self, device_type: str) -> bool:
        """Whether --precision selects bf16 mixed precision on this type of device."""
        return self.precision == "bf16" or (self.precision == "auto" and has_fast_bf16(device_type))

    def train_step(
        self,
        sample: dict[str, Any],
        model: BaseFairseqModel,
        criterion: FairseqCriterion,
        optimizer: FairseqOptimizer,
        update_num: int,
        ignore_grad: bool = False,
    ) -> tuple[Tensor, int, dict[str, Any]]:
        """Runs the forward and backward pass of one batch, under bf16 autocast if --precision selects it."""
        parameter = next(model.parameters())
        device_type = parameter.device.type
        if not self.uses_bf16(device_type) or parameter.dtype != torch.float32 or isinstance(optimizer, AMPOptimizer):
            return super().train_step(sample, model, criterion, optimizer, update_num, ignore_grad)
        with torch.autocast(device_type, torch.bfloat16):
            loss, sample_size, logging_output = criterion(model, sample)
        optimizer.backward(loss * 0 if ignore_grad else loss)
        return loss, sample_size, logging_output
