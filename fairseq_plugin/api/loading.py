"""Opens a checkpoint as the model class of its task."""

import importlib.util
import logging
import os
import pkgutil
from typing import TYPE_CHECKING

from fairseq_plugin.api.checkpoint_info import CheckpointFileInfo, describe_checkpoint
from fairseq_plugin.api.model import Model
from fairseq_plugin.api.results import CheckpointInfo
from fairseq_plugin.backends.compiled.storage import is_compiled_model
from fairseq_plugin.backends.options import BackendName
from fairseq_plugin.checkpoint.metadata import ModelMetadata
from fairseq_plugin.text.line_reader import PathLike
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.threads import limit_threads_after_fork
from fairseq_plugin.utils.user_packages import import_user_package

if TYPE_CHECKING:
    import torch

    from fairseq_plugin.backends.compiled.backend import CompiledModel

logger = logging.getLogger(__name__)

# Only the class of the loaded model is imported, since each task imports its own pipeline.
MODEL_CLASS_PATH_BY_FAMILY = {
    "translator": "translation:TranslationModel",
    "lstm_translator": "translation:TranslationModel",
    "bert": "masked_lm:MaskedLanguageModel",
    "word2vec": "language_model:Word2VecModel",
}


def _get_model_class_path(metadata: ModelMetadata) -> str:
    labels = metadata.vocabularies["labels"]
    if not labels:
        return MODEL_CLASS_PATH_BY_FAMILY.get(metadata.family, "language_model:CausalLanguageModel")
    if metadata.vocabularies.get("tags_words"):
        return "tagging:TaggingModel"
    if metadata.vocabularies.get("multilabel"):
        return "multilabel:MultiLabelClassificationModel"
    return "classification:RegressionModel" if len(labels) == 1 else "classification:ClassificationModel"


def get_model_class(metadata: ModelMetadata) -> type[Model]:
    return pkgutil.resolve_name(f"{__package__}.{_get_model_class_path(metadata)}")


def describe_checkpoint_file(path: PathLike, output: PathLike | None = None, overwrite: bool = False) -> CheckpointInfo:
    """Returns what `Model.info` would for the checkpoint at `path`, without validating its weights."""
    if is_compiled_model(path):
        return open_model(path).info(output, overwrite)
    return describe_checkpoint(
        CheckpointFileInfo.from_path(path), lambda metadata: get_model_class(metadata).description, output, overwrite
    )


def open_model(
    path: PathLike,
    device: str | None = None,
    fast: bool = False,
    backend: BackendName = "auto",
    user_dir: PathLike | None = None,
) -> Model:
    """Implements `fairseq_plugin.load`, which documents the parameters."""
    if is_compiled_model(path):
        return _open_compiled_model(path, device, fast, backend)
    if user_dir is not None:
        user_dir = os.path.abspath(user_dir) if os.path.exists(user_dir) else user_dir
        import_user_package(user_dir)
    if importlib.util.find_spec("torch") is None:
        raise InputError(f"{path} is not a compiled model, and reading a checkpoint requires torch; install it")
    from fairseq_plugin.checkpoint.files import read_validated_checkpoint

    with limit_threads_after_fork():
        file_info = CheckpointFileInfo.from_path(path)
        checkpoint = read_validated_checkpoint(path)
        model_class = get_model_class(checkpoint.metadata)
        if not fast or not model_class.supports_quantization(checkpoint.metadata):
            return model_class(checkpoint.copy_to_memory(), _resolve_device(device), backend, file_info)
        model = model_class(checkpoint, _resolve_device(device), backend, file_info)
        model._release_fp32_weights()
    # The model has no fp32 weights to pickle, so unpickling loads the file again.
    model._reduce_value = open_model, (os.path.abspath(path), device, True, backend, user_dir)
    return model


def wrap_compiled_model(compiled: CompiledModel) -> Model:
    return get_model_class(compiled.metadata).from_compiled_model(compiled)


def _open_compiled_model(path: PathLike, device: str | None, fast: bool, backend: BackendName) -> Model:
    from fairseq_plugin.backends.compiled.backend import CompiledModel

    for flag, value, default in (("--device", str(device or "cpu"), "cpu"), ("--backend", backend, "auto")):
        if value != default:
            raise InputError(f"{path} is a compiled model, which runs on the CPU runtime; remove {flag} {value}")
    model = wrap_compiled_model(CompiledModel(path))
    model._get_backend(model._build_backend_options(fast))  # raises if the model was not compiled for `fast`
    model._reduce_value = open_model, (os.path.abspath(path),)
    return model


def _resolve_device(name: str | None) -> torch.device:
    """Launches a kernel, since allocating succeeds even on a GPU that this build of torch has no kernels for."""
    import torch

    try:
        return torch.ones(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).add_(1).device
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        if name is not None:
            raise InputError(f"--device {name} is not available ({reason}); pass cpu, or a usable GPU") from None
        logger.warning("running on the CPU, since torch cannot use the GPU: %s", reason)
        return torch.device("cpu")
