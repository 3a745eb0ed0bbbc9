"""The base class of the notes_ models: checkpoint metadata, validation on load, backends and Muon tags."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self, cast

from fairseq import utils
from fairseq.data import Dictionary
from fairseq.models import BaseFairseqModel, register_model, register_model_architecture
from fairseq.tasks import TASK_REGISTRY, FairseqTask
from omegaconf import OmegaConf, open_dict
from torch import Tensor, nn

from fairseq_plugin import register
from fairseq_plugin.backends.base import Backend
from fairseq_plugin.backends.cache import BackendCache
from fairseq_plugin.backends.eager.backend import EagerBackend
from fairseq_plugin.backends.eager.packed_linear import pack_linears
from fairseq_plugin.backends.graph import UnsupportedNetworkError
from fairseq_plugin.backends.options import BackendName, BackendOptions
from fairseq_plugin.backends.support import require_unmodified_instance, require_unmodified_modules
from fairseq_plugin.checkpoint.files import require_finite_weights
from fairseq_plugin.checkpoint.inference_config import InferenceConfig
from fairseq_plugin.checkpoint.metadata import METADATA_KEY, ModelMetadata, format_flag
from fairseq_plugin.checkpoint.upstream import UpstreamCheckpoint
from fairseq_plugin.data.data_directory import count_text_columns, read_manifest, read_tokenizer
from fairseq_plugin.models.config import (
    ConfigSection,
    ModelOptions,
    TransferConfig,
    TransformerLayerConfig,
    add_module_flags,
    get_architecture_defaults,
    is_option_overridable,
    read_options,
    resolve_architecture,
)
from fairseq_plugin.models.hub import NotesHub
from fairseq_plugin.models.lora import LORA_STATE_KEY, apply_lora_options, validate_lora_options
from fairseq_plugin.models.transfer import apply_transfer_options
from fairseq_plugin.models.upstream_flags import reject_unsupported_flags
from fairseq_plugin.models.upstream_presets import UPSTREAM_ARCHITECTURES, resolve_upstream_architecture
from fairseq_plugin.models.upstream_tasks import get_task_config, require_supported_task
from fairseq_plugin.models.upstream_weights import (
    UpstreamRestoreMixin,
    convert_upstream_state,
    drop_mask_embedding,
    parse_layers_to_keep,
    prune_layers,
)
from fairseq_plugin.models.vocabulary_extension import configure_new_rows, extend_checkpoint
from fairseq_plugin.nn.families import NETWORK_CLASSES, is_builtin_module
from fairseq_plugin.nn.ops.linear import Linear
from fairseq_plugin.nn.transformer.registry import find_registered_modules
from fairseq_plugin.optim.optimizers import tag_matrix
from fairseq_plugin.text.labels import match_labels
from fairseq_plugin.text.vocabulary import Vocabularies, Vocabulary, is_text_symbol
from fairseq_plugin.utils.errors import InputError, is_fairseq_command
from fairseq_plugin.utils.symbols import MASK_SYMBOL

# These flags read a file when training starts. Like the transfer flags, they are not saved.
INITIALIZATION_FLAGS = "encoder_embed_path", "decoder_embed_path", "encoder_layers_to_keep", "decoder_layers_to_keep"


def read_task_vocabulary(task: FairseqTask, dictionary: Dictionary, language: str | None = None) -> Vocabulary:
    """Combines `dictionary` with the tokenizer for `language` in the task's first data directory."""
    data_directory = Path(utils.split_paths(getattr(get_task_config(task), "data", None) or ".")[0])
    return Vocabulary(list(dictionary.symbols), list(dictionary.count), read_tokenizer(data_directory, language))


def _tag_muon_matrices(network: nn.Module) -> None:
    """Tags the weight matrices between the embeddings and the output layer, which Muon optimizes."""
    for name, module in network.named_modules():
        if isinstance(module, Linear | nn.Linear) and re.match(r"\w*(en|de)coder\.(?!output)", name):
            tag_matrix(module.weight, getattr(module, "block_count", 1))
        elif isinstance(module, nn.RNNBase):
            for weight in module.all_weights[0][:2]:
                tag_matrix(weight, len(weight) // module.hidden_size)  # one block for each gate


class NotesModel(UpstreamRestoreMixin, BaseFairseqModel):
    """Wraps a network of nn/. Its children are registered directly on the model, so both have one state dict layout."""

    family: ClassVar[str]  # a key of NETWORK_CLASSES
    config_class: ClassVar[type]
    presets: ClassVar[Mapping[str, ModelOptions]]
    # Matches the task-specific weights, which --finetune-from-model drops or initializes as needed.
    head_pattern: ClassVar[str | None] = None

    network: Any  # an instance of NETWORK_CLASSES[family]
    training: bool
    _is_generation_fast: bool

    def __init__(self, arch: str, options: ModelOptions, vocabularies: Vocabularies, task: FairseqTask) -> None:
        """`options` is the result of `resolve_options`."""
        super().__init__()
        network = self.build_network(options, vocabularies, task)
        self._modules.update(network.named_children())
        self.set_unregistered_modules(network=network)
        self.arch = arch
        self.vocabularies = vocabularies
        self.options = {name: options[name] for name in get_architecture_defaults(self.config_class, options)}
        self.inference_config = InferenceConfig.from_defaults(
            self.family, vocabularies.languages, bool(vocabularies.labels), bool(options.get("double_separator"))
        )
        self.frozen_layers = apply_transfer_options(network, vocabularies, options) if "init_from" in options else []
        _tag_muon_matrices(network)
        self.lora = apply_lora_options(network, options)
        self.has_trainable_rows = configure_new_rows(network, vocabularies, options)
        self.layers_to_keep = parse_layers_to_keep(options)
        self.backend_name = cast(BackendName, str(getattr(task.cfg, "backend", "auto")))
        # In a command, no user code runs between loading the weights and generating.
        self.backends = BackendCache(network, vocabularies, is_exposed=not is_fairseq_command())
        self.loaded_metadata: ModelMetadata | None = None
        self.training_history: dict[str, Any] | None = None

    def set_unregistered_modules(self, **modules: nn.Module) -> None:
        """Sets attributes without registering them as submodules, for modules that wrap the registered ones."""
        self.__dict__.update(modules)

    @classmethod
    def register_architectures(cls, model_name: str) -> None:
        """Registers the class with fairseq as `model_name`, and each of its presets as an --arch."""
        register_model(model_name, dataclass=cls.config_class)(cls)
        for arch in cls.presets:
            register_model_architecture(model_name, arch)(partial(cls.apply_preset, arch))

    @classmethod
    def apply_preset(cls, arch: str, cfg: ConfigSection) -> None:
        """Fills the unset flags of `cfg` from the preset `arch`. fairseq calls this after parsing and at each build."""
        if isinstance(cfg, Namespace) and "task" in cfg:  # before the task reads any data
            require_supported_task(TASK_REGISTRY[cfg.task], cls.family, arch)
        if arch in UPSTREAM_ARCHITECTURES:
            resolve_upstream_architecture(cfg, cls.config_class, arch)
        else:
            resolve_architecture(cfg, cls.config_class, cls.presets[arch])
        options = read_options(cfg, cls.config_class)
        reject_unsupported_flags(options, cls.config_class)
        validate_lora_options(options, arch)

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        super().add_args(parser)
        if issubclass(cls.config_class, TransformerLayerConfig):
            add_module_flags(parser)

    @classmethod
    def read_vocabularies(cls, task: FairseqTask) -> Vocabularies:
        """Builds the vocabularies from the dictionaries of `task`, which may be an upstream fairseq task."""
        vocabularies = Vocabularies(read_task_vocabulary(task, task.source_dictionary))
        if hasattr(task, "label_dictionary") and not getattr(task.cfg, "regression_target", False):
            symbols = task.label_dictionary.symbols[task.label_dictionary.nspecial :]
            vocabularies.labels = [symbol for symbol in symbols if is_text_symbol(symbol)]
            data_directory = Path(utils.split_paths(task.cfg.data)[0])
            vocabularies.text_column_count = count_text_columns(data_directory)
            vocabularies.is_tagger = read_manifest(data_directory).get("kind") == "tagging"
        return vocabularies

    @classmethod
    def resolve_options(cls, options: ModelOptions, vocabularies: Vocabularies, task: FairseqTask) -> ModelOptions:
        """Returns `options` with the values that depend on the data or the task filled in."""
        return options

    def build_network(self, options: ModelOptions, vocabularies: Vocabularies, task: FairseqTask) -> nn.Module:
        return NETWORK_CLASSES[self.family](options, len(vocabularies.source))

    @classmethod
    def build_model(cls, cfg: ConfigSection, task: FairseqTask) -> BaseFairseqModel:
        model = cls.from_config(cfg, task)
        model.store_options(cfg)
        return model

    @classmethod
    def from_config(cls, cfg: ConfigSection, task: FairseqTask) -> Self:
        arch = getattr(cfg, "_name", None) or getattr(cfg, "arch", "")
        if arch not in cls.presets:
            raise InputError(f"--arch {arch} names a model family; expected one of {', '.join(cls.presets)}")
        require_supported_task(type(task), cls.family, arch)
        vocabularies = getattr(task, "vocabularies", None) or cls.read_vocabularies(task)
        options = cls.resolve_options(read_options(cfg, cls.config_class), vocabularies, task)
        layer_counts = {f"{side}_layers": len(indices) for side, indices in parse_layers_to_keep(options).items()}
        return cls(arch, {**options, **layer_counts}, vocabularies, task)

    def store_options(self, cfg: ConfigSection) -> None:
        """Writes the architecture to `cfg`, which fairseq saves, and resets the flags that depend on other files."""
        defaults = read_options(Namespace(), self.config_class)
        reset_names = defaults.keys() & {*read_options(Namespace(), TransferConfig), *INITIALIZATION_FLAGS}
        for name, value in (self.options | {name: defaults[name] for name in reset_names}).items():
            if OmegaConf.is_config(cfg):
                with open_dict(cfg):
                    cfg[name] = value
            else:
                setattr(cfg, name, value)

    def build_metadata(self) -> ModelMetadata:
        return ModelMetadata(
            self.family,
            self.arch,
            self.options,
            self.vocabularies.to_state(),
            self.inference_config,
            training_history=self.training_history,
            custom_modules=self.list_custom_modules(),
        )

    def list_custom_modules(self) -> list[str]:
        """Returns the names of the unregistered classes that change the computation. `load` cannot rebuild them."""
        registered = {child for module in find_registered_modules(self.network) for child in module.modules()}
        modules = {*self.network.modules(), *self.modules()} - registered - {self}
        names = {type(module).__name__ for module in modules if not is_builtin_module(module)}
        if not type(self).forward.__module__.startswith("fairseq_plugin."):
            names.add(type(self).__name__)
        return sorted(names)

    def require_unmodified_wrappers(self) -> None:
        """Raises UnsupportedNetworkError if the encoder or decoder adapter, which backends bypass, was modified."""
        for name in ("encoder", "decoder"):
            if name in vars(self):
                require_unmodified_instance(name, vars(self)[name])

    def get_backend(self, quantize: bool = False, compile: bool = False) -> Backend[Any]:
        """Returns the backend for the network's current state. See BackendOptions for `quantize` and `compile`."""
        if not self._is_generation_fast:  # validation during training
            return EagerBackend(self.network)
        options = BackendOptions(self.backend_name, quantize, compile=compile)
        return self.backends.get_backend(next(self.network.parameters()).device, options)

    def get_extra_state(self) -> dict[str, Any]:
        return self.build_metadata().to_state() | ({LORA_STATE_KEY: self.lora.to_state()} if self.lora else {})

    def set_extra_state(self, state: object) -> None:
        """Does nothing: `upgrade_state_dict_named` has already read the metadata."""

    def load_state_dict(self, state_dict: dict[str, Any], strict: bool = True, *args: Any, **kwargs: Any) -> Any:
        if not strict and METADATA_KEY not in state_dict:  # --store-ema loads tensors alone, at every update
            return nn.Module.load_state_dict(self, state_dict, strict=False)
        return super().load_state_dict(state_dict, strict, *args, **kwargs)

    def upgrade_state_dict_named(self, state_dict: dict[str, Any], name: str) -> None:
        """Validates the metadata in `state_dict`, and adapts its task-specific heads to this model.

        Raises InputError for weights whose shapes match but whose meaning does not, such as 2 heads loaded as 4.
        """
        metadata = ModelMetadata.from_weights(state_dict)
        if metadata.family != self.family:
            raise InputError(
                f"the checkpoint has --arch {metadata.arch}, but this run has --arch {self.arch}; "
                "use --init-from to initialize from it"
            )
        saved_vocabularies = Vocabularies.from_state(metadata.vocabularies)
        source, target = saved_vocabularies.source, saved_vocabularies.target
        if target and source.symbols == target.symbols == [*self.vocabularies.source.symbols, MASK_SYMBOL]:
            drop_mask_embedding(state_dict)
            for vocabulary in (source, target):
                del vocabulary.symbols[-1], vocabulary.counts[-1]
            metadata.vocabularies = saved_vocabularies.to_state()
        if self.family in ("translator", "bert") and self.vocabularies.is_extension_of(saved_vocabularies):
            extend_checkpoint(state_dict, saved_vocabularies, self.vocabularies, self.network)
            metadata.vocabularies = saved_vocabularies.to_state()
        is_multilingual = metadata.inference_config.has_language_tokens() or bool(metadata.inference_config.directions)
        self.vocabularies.merge_from_checkpoint(saved_vocabularies, is_multilingual)
        self._require_same_architecture(prune_layers(state_dict, metadata.options, self.layers_to_keep))
        if missing_classes := set(metadata.custom_modules) - set(self.list_custom_modules()):
            raise InputError(
                f"the checkpoint was trained with the custom class {min(missing_classes)}, which --arch {self.arch} "
                "does not use; pass the --user-dir and the --arch that define it"
            )
        require_finite_weights(state_dict, "the checkpoint")
        self.loaded_metadata = metadata
        if self.head_pattern:
            label_indices = match_labels(self.vocabularies.labels, metadata.vocabularies["labels"])
            self._adapt_heads(state_dict, self.head_pattern, label_indices)
        if self.lora:
            self.lora.restore_factors(state_dict)

    def convert_upstream_weights(self, checkpoint: UpstreamCheckpoint) -> dict[str, Tensor]:
        saved_options = checkpoint.get_architecture()
        arch = {"transformer": "transformer_wmt_en_de", "transformer_tiny": "transformer_wmt_en_de"}.get(
            checkpoint.arch, checkpoint.arch
        )
        advice = f"; to load {checkpoint.path}, use --arch notes_{arch} with the model flags that it was trained with"
        if self.family != ("bert" if checkpoint.is_roberta else "translator"):
            raise InputError(f"--arch {self.arch} is another kind of model than the checkpoint{advice}")
        weights = dict(checkpoint.weights)
        symbols = self.vocabularies.source.symbols
        if len(weights["encoder.embed_tokens.weight"]) == len(symbols) + 1 and MASK_SYMBOL not in symbols:
            drop_mask_embedding(weights)
        self._require_same_architecture(prune_layers(weights, saved_options, self.layers_to_keep), advice)
        return convert_upstream_state(checkpoint.path, weights, self.network)

    def _require_same_architecture(self, saved_options: ModelOptions, advice: str = "") -> None:
        if issubclass(self.config_class, TransformerLayerConfig):  # the checkpoint may be older than some flags
            saved_options = {**get_architecture_defaults(TransformerLayerConfig), **saved_options}
        for name, saved_value in saved_options.items():
            # An imported checkpoint stores None for a boolean flag that is off.
            is_different = (saved_value or None) != (self.options.get(name) or None)
            if is_different and not is_option_overridable(name, saved_options):
                raise InputError(
                    f"the checkpoint was trained with {format_flag(name, saved_value)}, "
                    f"but this run has {format_flag(name, self.options.get(name))}{advice}"
                )

    def _adapt_heads(self, state_dict: dict[str, Any], head_pattern: str, label_indices: list[int] | None) -> None:
        """Drops unused head weights from `state_dict`, adds missing ones, and orders label rows by `label_indices`."""
        model_state = self.network.state_dict()
        for key in {*model_state, *state_dict}:
            if not re.match(head_pattern, key):
                continue
            if key not in model_state:
                del state_dict[key]
            elif key.endswith(".output.weight") and not key.startswith("classification_heads."):  # tied embeddings
                state_dict[key] = next(state_dict[name] for name in model_state if name.endswith("embed_tokens.weight"))
            elif key not in state_dict:
                state_dict[key] = model_state[key]
            elif ".output." in key and self.vocabularies.labels:
                state_dict[key] = model_state[key] if label_indices is None else state_dict[key][label_indices]
            elif state_dict[key].shape != model_state[key].shape:  # another number of classes
                state_dict[key] = model_state[key]

    def train(self, mode: bool = True) -> Self:
        # fairseq calls this twice for each update, and traversing the modules is slow relative to a GPU step.
        if mode != self.training and not self._is_generation_fast:
            self.training = mode
            self.network.train(mode)
        for layer in self.frozen_layers:
            if layer.training:
                layer.eval()  # dropout has no regularizing effect on frozen weights
        return self

    def set_num_updates(self, num_updates: int) -> None:
        """Skips fairseq's traversal of the submodules, none of which depends on the update count."""

    def max_positions(self) -> Any:  # fairseq accepts an int, a (source, target) pair or None
        return next(self.network.children()).config.max_positions

    def make_generation_fast_(
        self, retain_dropout: bool = False, retain_dropout_modules: Sequence[str] | None = None, **unused: object
    ) -> None:
        if retain_dropout_modules:
            raise InputError("--retain-dropout-modules is not supported; use --retain-dropout, which keeps all dropout")
        self.training = False
        self._is_generation_fast = True
        self.network.train(retain_dropout)
        if self.backend_name == "auto" and not self.backends.is_exposed:  # for upstream generators and scorers
            with suppress(UnsupportedNetworkError):
                require_unmodified_modules(self.network)
                pack_linears(self.network)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> NotesHub:
        """Loads a checkpoint. Takes the arguments of fairseq's `from_pretrained`."""
        register()  # importing one model class does not register the tasks
        return NotesHub.from_checkpoint(*args, **kwargs)
