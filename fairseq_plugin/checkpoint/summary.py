"""The summary of a checkpoint's architecture and training that `info` reports."""

import os
from dataclasses import asdict
from typing import Any

from fairseq_plugin.checkpoint.files import Checkpoint, read_checkpoint, read_state
from fairseq_plugin.checkpoint.metadata import ModelMetadata
from fairseq_plugin.checkpoint.networks import build_meta_network
from fairseq_plugin.nn.sequence_module import SequenceModule

SIZE_FIELDS = "layers embed_dim ffn_embed_dim hidden_size attention_heads order window max_positions".split()


def summarize_checkpoint(path: str | os.PathLike[str]) -> tuple[ModelMetadata, dict[str, Any]]:
    """Returns the metadata of the checkpoint at `path`, and its summary as plain data.

    No weights are loaded, so a checkpoint with NaN weights or of a modified model is described too.
    """
    checkpoint = read_checkpoint(path)
    metadata = checkpoint.metadata
    vocabularies = metadata.vocabularies
    sides = [side for side in ("source", "target") if vocabularies[side]]
    return metadata, {
        "arch": metadata.arch,
        "source_languages": list(metadata.inference_config.source_languages),
        "target_languages": list(metadata.inference_config.target_languages),
        "directions": metadata.inference_config.directions,
        "labels": vocabularies["labels"],
        "shape": _get_stack_sizes(checkpoint),
        "parameters": _count_parameters(checkpoint),
        "file_bytes": os.path.getsize(path),
        "tokenizer": vocabularies["source"]["tokenizer"],
        "vocabulary": {side: vocabularies[side]["symbols"].count("\n") + 1 for side in sides},
        **_summarize_training(read_state(path), metadata),
    }


def _get_stack_sizes(checkpoint: Checkpoint) -> dict[str, dict[str, int]]:
    """The sizes of the encoder and the decoder, keyed by the names of fairseq's flags."""
    family = checkpoint.metadata.family
    if family == "ngram":
        return {"decoder": {"order": checkpoint.metadata.options["order"]}}
    unused_fields = ("layers", "max_positions") if family in ("word2vec", "nnlm") else ()
    sizes = {}
    for side, module in build_meta_network(checkpoint).named_children():
        if isinstance(module, SequenceModule):
            config = asdict(module.config)
            sizes[side] = {name: config[name] for name in SIZE_FIELDS if name in config and name not in unused_fields}
    return sizes


def _count_parameters(checkpoint: Checkpoint) -> int:
    """Tied weights count once, although GPU training saves copies. The parameters of an n-gram model are its counts."""
    if checkpoint.metadata.family == "ngram":
        return sum(len(counts) - 1 for key, counts in checkpoint.weights.items() if key.endswith(".counts"))
    return sum(parameter.numel() for parameter in build_meta_network(checkpoint).parameters())


def _summarize_training(state: dict[str, Any], metadata: ModelMetadata) -> dict[str, Any]:
    """Uses the training history in `metadata`, and falls back on fairseq's own `state` where there is none."""
    extra_state = state.get("extra_state") or {}
    training_history = metadata.training_history or {}
    update_count = (state.get("optimizer_history") or [{}])[-1].get("num_updates", 0)
    iterator_state = extra_state.get("train_iterator") or {}
    epoch = iterator_state.get("epoch", 1)
    if not iterator_state.get("iterations_in_epoch"):
        epoch -= 1  # between epochs, fairseq saves the number of the next one

    checkpoint_flags = _get_config_group(state, "checkpoint")
    metric = checkpoint_flags.get("best_checkpoint_metric") or "loss"
    validations = training_history.get("validations") or []
    select_best = max if checkpoint_flags.get("maximize_best_checkpoint_metric") else min
    best_validation = select_best(
        (validation for validation in validations if metric in validation["scores"]),
        key=lambda validation: validation["scores"][metric],
        default=None,
    )
    if best_validation is None and extra_state.get("best") is not None:
        best_validation = {"update": None, "scores": {metric: float(extra_state["best"])}}

    if extra_state.get("val_loss") is None:  # an averaged checkpoint, for example, was never validated
        current_validation = None
    elif validations and validations[-1]["update"] == update_count:
        current_validation = validations[-1]
    else:
        current_validation = {"update": update_count, "scores": {metric: float(extra_state["val_loss"])}}

    training_data = training_history.get("data") or None
    if training_data is None and update_count:
        training_data = {"folder": _get_config_group(state, "task").get("data"), "sentences": None}
    return {
        "parent": training_history.get("parent", checkpoint_flags.get("finetune_from_model")),
        "data": training_data,
        "updates": update_count,
        "epoch": epoch,
        "seconds": extra_state.get("previous_training_time"),
        "validation": current_validation,
        "best_validation": best_validation,
        "validations": validations,
    }


def _get_config_group(state: dict[str, Any], group: str) -> dict[str, Any]:
    """Upstream fairseq's legacy tasks and architectures store their flags in a Namespace."""
    flags = (state.get("cfg") or {}).get(group) or {}
    return flags if isinstance(flags, dict) else getattr(flags, "__dict__", {})
