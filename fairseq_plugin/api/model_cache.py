"""Opens a checkpoint through its compiled form in the user's cache, so that a repeated command does not load torch."""

import ctypes
import importlib.util
import logging
import os
from contextlib import suppress

from fairseq_plugin.api.loading import wrap_compiled_model
from fairseq_plugin.api.model import Model
from fairseq_plugin.backends.compiled.backend import CompiledModel
from fairseq_plugin.backends.compiled.cache import CompiledModelCache, compute_cache_key
from fairseq_plugin.text.line_reader import PathLike
from fairseq_plugin.utils.errors import InputError

logger = logging.getLogger(__name__)

type RequestedDirection = tuple[str | None, str | None]  # source and target language; None is the model's default

_GPU_DRIVER_LIBRARIES = "libcuda.so.1", "nvcuda.dll"
_GPU_DEVICE_FILES = "/dev/kfd", "/dev/dxg"  # of ROCm and of WSL


def _may_have_gpu() -> bool:
    """False only if torch would find no GPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return False
    for name in _GPU_DRIVER_LIBRARIES:
        with suppress(OSError):
            ctypes.CDLL(name)
            return True
    return any(map(os.path.exists, _GPU_DEVICE_FILES))


def open_cached_model(path: PathLike, device: str | None, direction: RequestedDirection) -> Model | None:
    """Returns the checkpoint at `path` as a compiled int8 model, which is compiled and stored on a cache miss.

    A translator supports only `direction`. Returns None if `device` may be a GPU, or the checkpoint cannot be cached;
    `open_model` then loads it, or reports why it is invalid. The key does not cover code outside the plugin, so a
    process that may have modified the network's classes must not call this function.
    """
    cache = CompiledModelCache.from_environment()
    is_cpu = device == "cpu" or (device is None and not _may_have_gpu())
    if not (cache and is_cpu and os.path.isfile(path) and importlib.util.find_spec("torch")):
        return None
    try:
        if not 0 < os.path.getsize(path) <= cache.max_bytes:
            return None
        key = compute_cache_key(path, direction)
        compiled = _read_entry(cache, key) or _write_entry(cache, key, path, direction)
    except (InputError, OSError) as error:
        logger.debug("running %s without the model cache: %s", path, error)
        return None
    compiled.name = os.fspath(path)
    return wrap_compiled_model(compiled)


def _read_entry(cache: CompiledModelCache, key: str) -> CompiledModel | None:
    """Returns None if the entry is missing or corrupt."""
    if entry := cache.find_entry(key):
        with suppress(InputError):
            return CompiledModel(entry)
        cache.remove_entry(key)
    return None


def _write_entry(cache: CompiledModelCache, key: str, path: PathLike, direction: RequestedDirection) -> CompiledModel:
    with cache.create_entry(key) as output_directory:
        from fairseq_plugin.convert.compiled import compile_for_direction

        compiled = compile_for_direction(path, output_directory, *direction)
        if compute_cache_key(path, direction) != key:  # a training run may replace its checkpoint at any time
            raise InputError(f"{path} changed while it was being compiled")
    logger.info("cached the compiled form of %s in %s, so that the next run starts sooner", path, cache.directory)
    return compiled
