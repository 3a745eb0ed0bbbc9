"""Writing imported weights as a checkpoint that every fairseq command can load."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fairseq_plugin import register
from fairseq_plugin.checkpoint.inference_config import InferenceConfig
from fairseq_plugin.checkpoint.metadata import METADATA_KEY, ModelMetadata
from fairseq_plugin.nn.sequence_module import DEFAULT_HEAD, TAGGING_HEAD
from fairseq_plugin.nn.transformer.bert import Bert
from fairseq_plugin.text.vocabulary import Vocabularies

ENCODER_PRESET = "notes_bert_base"


def build_expected_encoder_state(
    architecture: dict[str, Any], vocabularies: Vocabularies, with_lm_head: bool
) -> dict[str, Tensor]:
    """Returns the state dict, on the meta device, of a BERT whose `architecture` flags override ENCODER_PRESET."""
    register()
    from fairseq_plugin.models.bert import PRESETS

    options = {"max_positions": 512, **PRESETS[ENCODER_PRESET], **architecture}
    with torch.device("meta"):
        network = Bert(options, len(vocabularies.source), with_lm_head)
        if vocabularies.labels:
            head_name = TAGGING_HEAD if vocabularies.is_tagger else DEFAULT_HEAD
            network.add_classification_head(head_name, len(vocabularies.labels))
    return network.state_dict(keep_vars=True)


def write_encoder_checkpoint(
    path: Path,
    architecture: dict[str, Any],
    vocabularies: Vocabularies,
    weights: dict[str, Tensor],
    inference_config: InferenceConfig,
) -> None:
    """Writes a BERT checkpoint for the task that matches the labels in `vocabularies`."""
    if vocabularies.is_tagger:
        task = "notes_tagging"
    elif vocabularies.labels:
        task = "notes_classification"
    else:
        task = "notes_masked_lm"
    write_checkpoint(path, task, ENCODER_PRESET, architecture, vocabularies, weights, inference_config)


def write_checkpoint(
    path: str | os.PathLike[str],
    task: str,
    arch: str,
    architecture: dict[str, Any],
    vocabularies: Vocabularies,
    weights: dict[str, Tensor],
    inference_config: InferenceConfig | None = None,
    import_source: dict[str, Any] | None = None,
) -> None:
    """Writes a fairseq checkpoint without optimizer state. `architecture` holds flags that override preset `arch`."""
    register()
    from fairseq import options
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf
    from fairseq.models import ARCH_MODEL_REGISTRY
    from omegaconf import OmegaConf

    from fairseq_plugin.models.config import get_architecture_defaults

    args = options.parse_args_and_arch(options.get_training_parser(), [".", "--task", task, "--arch", arch])
    args = Namespace(**{**vars(args), **architecture})
    model_class = ARCH_MODEL_REGISTRY[arch]
    if inference_config is None:
        inference_config = InferenceConfig.from_defaults(model_class.family, vocabularies.languages, False)
    metadata = ModelMetadata(
        family=model_class.family,
        arch=arch,
        options={name: getattr(args, name) for name in get_architecture_defaults(model_class.config_class)},
        vocabularies=vocabularies.to_state(),
        inference_config=inference_config,
        import_source=import_source,
    )
    state = {
        "args": None,
        "cfg": OmegaConf.to_container(convert_namespace_to_omegaconf(args), resolve=True, enum_to_str=True),
        "model": {METADATA_KEY: metadata.to_state(), **weights},
        "task_state": {"lexicon": metadata.vocabularies},
        "optimizer_history": [{"criterion_name": "", "optimizer_name": "", "lr_scheduler_state": {}, "num_updates": 0}],
        "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}},
    }
    torch.save(state, path)
