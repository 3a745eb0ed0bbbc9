"""Reading checkpoint files. No pickled code is executed, and the stored fairseq config is not interpreted."""

import copy
import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fairseq_plugin.checkpoint.metadata import METADATA_KEY, ModelMetadata
from fairseq_plugin.compat.legacy_serialization import is_legacy_format, load_legacy_checkpoint
from fairseq_plugin.compat.safe_globals import allow_checkpoint_types
from fairseq_plugin.nn.families import NETWORK_CLASSES
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.memory_mapping import mark_as_mapped, release_pages


@dataclass
class Checkpoint:
    """The metadata and the state dict of a model."""

    name: str  # the path, for error messages
    metadata: ModelMetadata
    weights: dict[str, Tensor]
    is_network_validated: bool = field(default=False, init=False)  # caches networks.require_builtin_network

    def copy_to_memory(self) -> Checkpoint:
        """Returns a copy that is unaffected if the memory-mapped file is overwritten. Tied weights remain tied."""
        memo: dict[int, Any] = {}
        for weight in self.weights.values():
            copy.deepcopy(weight, memo)
            release_pages(weight)
        return copy.deepcopy(self, memo)


def read_torch_file(path: str | os.PathLike[str]) -> object:
    """Loads a torch.save file with `weights_only`. Tensors are memory-mapped, so unused ones are never read."""
    if os.path.isdir(path):
        raise InputError(f"{path} is a directory; pass the path of a .pt file")
    if not os.path.isfile(path):
        raise InputError(f"{path} not found")
    allow_checkpoint_types()
    try:
        with open(path, "rb") as file:
            if is_legacy_format(file):
                return load_legacy_checkpoint(file)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except PermissionError:
        raise
    except Exception as error:  # the exception type depends on which part of the file is corrupt
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise InputError(
                f"cannot load {path} safely: it contains pickled objects other than tensors and plain data"
            ) from None
        raise InputError(f"{path} is not a checkpoint, or is corrupt or truncated") from None


def read_state(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads the top-level dictionary of a fairseq checkpoint."""
    state = read_torch_file(path)
    if not isinstance(state, dict) or not isinstance(state.get("model"), dict):
        raise InputError(f"{path} is not a fairseq checkpoint: it has no 'model' state dict")
    return state


def read_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Reads the metadata and the memory-mapped weights of a notes_ model, without validating the weights."""
    state_dict = read_state(path)["model"]
    metadata = ModelMetadata.from_weights(state_dict, os.fspath(path))
    if metadata.family not in NETWORK_CLASSES:
        raise InputError(f"{path} has the architecture {metadata.arch}, which requires a newer fairseq-plugin; upgrade")
    weights = {key: value for key, value in state_dict.items() if key != METADATA_KEY}
    return Checkpoint(os.fspath(path), metadata, weights)


def read_validated_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Reads a checkpoint and checks that its weights are finite. The caller must not modify them in place."""
    checkpoint = read_checkpoint(path)
    with open(path, "rb") as file:
        if not is_legacy_format(file):
            mark_as_mapped(filter(torch.is_tensor, checkpoint.weights.values()))
    require_finite_weights(checkpoint.weights, path)
    return checkpoint


def is_derived_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a checkpoint without training state, such as `import` and `average` write."""
    try:
        state = read_state(path)
    except InputError:
        return False
    if METADATA_KEY not in state["model"]:
        return False
    return not (state.get("last_optimizer_state") or "val_loss" in state["extra_state"])


def require_finite_weights(weights: Mapping[str, object], name: str | os.PathLike[str]) -> None:
    """Raises InputError if a tensor in the state dict `weights` has NaN or infinite values. `name` is its file."""
    for key, value in weights.items():
        if isinstance(value, Tensor):
            if not value.sum(dtype=torch.float32).isfinite():
                raise InputError(
                    f"{name} has NaN or infinite weights in {key}: training diverged; use an earlier checkpoint"
                )
            release_pages(value)
