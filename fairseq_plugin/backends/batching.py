"""Groups sequences into batches of similar length, and schedules the batches on threads."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fairseq_plugin.utils.arrays import Array, get_loaded_torch, open_inference_mode
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import PAD
from fairseq_plugin.utils.threads import MapFunction, get_thread_count, open_thread_pool

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from fairseq_plugin.backends.base import Backend

CPU_BATCH_TOKENS = 1024
CPU_SEARCH_TOKENS = 2048  # a decoding step does little work for each sequence, so a search takes larger batches
MAX_CPU_BEAM_ROWS = 480  # limits the KV caches of a batch, for cache locality
MIN_SEARCH_BATCH_SIZE = 32  # a search is not split into smaller batches than this for load balancing
GPU_BYTES_PER_TOKEN = 1 << 20  # several times what the beam search of a base model needs
MIN_WORK_PER_BATCH = 1 << 22  # tokens × embed_dim², below which Python overhead dominates
MAX_WORKERS = 4  # workers contend for the GIL


def _ignore_progress(fraction: float) -> None:
    """Unlike a lambda, it can be pickled."""


class BatchOptions(NamedTuple):
    batch_size: int | None = None  # in sequences; None chooses it from their lengths
    on_progress: Callable[[float], object] = _ignore_progress  # receives each batch's fraction of the sequences

    def without_progress(self) -> BatchOptions:
        return BatchOptions(self.batch_size)


DEFAULT_BATCH_OPTIONS = BatchOptions()


class _CpuSchedule(NamedTuple):
    batches: list[list[int]]
    worker_count: int
    threads_per_worker: int


def get_gpu_batch_tokens(device: torch.device | None = None) -> int:
    """Returns the token limit of a batch, from the total memory of the CUDA `device`."""
    import torch

    return torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_PER_TOKEN


def pad_ids(sequences: Sequence[Sequence[int]]) -> np.ndarray:
    """Returns the token ids of `sequences` as a right-padded array [B, T]."""
    tokens = np.full((len(sequences), max(map(len, sequences))), PAD)
    for row, sequence in zip(tokens, sequences, strict=True):
        row[: len(sequence)] = sequence
    return tokens


def pad_batch(sequences: Sequence[Sequence[int]]) -> Tensor:
    """Like `pad_ids`, as a tensor."""
    import torch

    return torch.from_numpy(pad_ids(sequences))


def pad_for_backend(sequences: Sequence[Sequence[int]], backend: Backend) -> Array:
    """Like `pad_ids`, as the input of `backend`: a tensor on its device, or a numpy array for a compiled model."""
    if not backend.uses_torch:
        return pad_ids(sequences)
    return pad_batch(sequences).to(next(backend.network.parameters()).device)


def _iter_length_sorted_batches(
    lengths: Sequence[int], max_tokens: int, max_sequences: int, batch_size: int | None
) -> Iterator[list[int]]:
    """Yields lists of indices, longest first, so that later batches fit in the memory of earlier ones.

    `batch_size` overrides both limits.
    """
    if batch_size is not None and batch_size < 1:
        raise InputError(f"--batch-size must be 1 or more, got {batch_size}")
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        sequence_count = batch_size or max(min(max_tokens // lengths[order[start]], max_sequences), 1)
        yield order[start : start + sequence_count]
        start += sequence_count


def _build_cpu_schedule(lengths: list[int], backend: Backend, beam_size: int, batch_size: int | None) -> _CpuSchedule:
    thread_count = get_thread_count()
    if beam_size and backend.is_search_multithreaded:  # workers would each read all the weights at every step
        max_sequences = MAX_CPU_BEAM_ROWS // beam_size
        batches = list(_iter_length_sorted_batches(lengths, CPU_SEARCH_TOKENS, max_sequences, batch_size))
        return _CpuSchedule(batches, 1, thread_count)
    embed_dim = backend.input_module.config.embed_dim
    work_units = sum(lengths) * embed_dim**2 // MIN_WORK_PER_BATCH
    # A single-threaded backend needs a batch for each core. The larger its kernels, the less it holds the GIL.
    max_workers = MAX_WORKERS * max(embed_dim // 128, 1) if backend.is_single_threaded else MAX_WORKERS
    worker_count = max(min(thread_count, work_units, max_workers), 1)

    max_tokens = CPU_BATCH_TOKENS
    max_sequences = math.ceil(len(lengths) / worker_count) if backend.is_single_threaded else len(lengths)
    if beam_size:
        max_tokens = CPU_SEARCH_TOKENS * (2 if beam_size == 1 or backend.is_int8 else 1)
        balanced_size = max(math.ceil(len(lengths) / (2 * worker_count)), MIN_SEARCH_BATCH_SIZE)
        max_sequences = min(max_sequences, MAX_CPU_BEAM_ROWS // beam_size, balanced_size)
    batches = list(_iter_length_sorted_batches(lengths, max_tokens, max_sequences, batch_size))

    if work_units < len(batches):
        return _CpuSchedule(batches, 1, 1)
    worker_count = max(min(worker_count, len(batches) if backend.is_single_threaded else len(batches) // 2), 1)
    return _CpuSchedule(batches, worker_count, thread_count // worker_count)


def map_batches[Result](
    batch_fn: Callable[..., Sequence[Result]],
    sequences: Sequence[Sequence[int]],
    backend: Backend,
    batch_options: BatchOptions = DEFAULT_BATCH_OPTIONS,
    beam_size: int = 0,
    per_sequence_args: Sequence[object] | None = None,
) -> list[Result]:
    """Applies `batch_fn` to length-sorted batches of `sequences`, and returns the results in input order.

    `batch_fn` receives padded token ids [B, T] from `pad_for_backend`, in inference mode, and returns a result for
    each row. If `per_sequence_args` has an entry for each sequence, `batch_fn` also receives the list of its batch's
    entries. `beam_size` is 0 for a forward pass; a positive value limits a CPU batch to MAX_CPU_BEAM_ROWS beams.
    A batch that runs out of GPU memory is split in half and retried.
    """
    device: Any = next(backend.network.parameters()).device if backend.uses_torch else None
    retried_errors = [torch.OutOfMemoryError] if (torch := get_loaded_torch()) else []

    def run_batch(batch: list[int]) -> Sequence[Result]:
        with open_inference_mode(), suppress(*retried_errors):
            tokens = pad_for_backend([sequences[index] for index in batch], backend)
            if per_sequence_args is None:
                return batch_fn(tokens)
            return batch_fn(tokens, [per_sequence_args[index] for index in batch])
        if len(batch) == 1:
            beam_hint = f"reduce --beam (currently {beam_size}), or " if beam_size > 1 else ""
            raise InputError(
                f"out of memory on {device}: a line of {len(sequences[batch[0]])} tokens does not fit even at batch "
                f"size 1; {beam_hint}pass --device cpu (--cpu in a fairseq command)"
            )
        midpoint = len(batch) // 2
        return [*run_batch(batch[:midpoint]), *run_batch(batch[midpoint:])]

    lengths = [len(sequence) for sequence in sequences]
    pool: AbstractContextManager[MapFunction]
    if device is None or device.type == "cpu":
        schedule = _build_cpu_schedule(lengths, backend, beam_size, batch_options.batch_size)
        batches = schedule.batches
        pool = open_thread_pool(schedule.worker_count, schedule.threads_per_worker)
    else:
        max_tokens = get_gpu_batch_tokens(device) if device.type == "cuda" else CPU_BATCH_TOKENS
        batches = list(_iter_length_sorted_batches(lengths, max_tokens, len(lengths), batch_options.batch_size))
        pool = nullcontext(map)
    results: dict[int, Result] = {}
    with pool as map_in_order:
        for batch, batch_results in zip(batches, map_in_order(run_batch, batches), strict=True):
            results.update(zip(batch, batch_results, strict=True))
            batch_options.on_progress(len(batch) / len(sequences))
    return [results[index] for index in range(len(sequences))]
