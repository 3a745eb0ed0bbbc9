"""Beam search steps on a GPU. Each is one CUDA graph, from reordering the KV cache to selecting the candidates."""

from functools import partial

import numpy as np
from torch import Tensor

from fairseq_plugin.backends.cuda.graphs import CaptureErrorHandler, CudaGraphCache
from fairseq_plugin.backends.cuda.kernels.launch import round_up_to_power_of_two
from fairseq_plugin.backends.cuda.static_cache import CacheCapacity, StaticKVCache
from fairseq_plugin.backends.eager.decoding import (
    EagerBeamDecoder,
    EagerDecoderState,
    compute_log_probs,
    copy_candidates_to_host,
    find_biased_top_candidates,
)
from fairseq_plugin.nn.autoregressive_decoder import AutoregressiveDecoder
from fairseq_plugin.nn.transformer.cache import KeyValueCache, find_live_slots
from fairseq_plugin.search.beam_decoder import LogitBias
from fairseq_plugin.search.options import SearchOptions
from fairseq_plugin.utils.symbols import PAD

MAX_GRAPH_ROWS = 2560  # more beams than this keep a GPU busy without a graph
SHRINK_FACTOR = 4  # the cache is replaced once its batch size is this many times the number of open sequences
MIN_SLOT_COUNT = 128
MIN_SOURCE_LENGTH = 32
SPARE_STEPS = 12
MAX_POOL_BYTES = 1 << 29

type StepGraphs = CudaGraphCache[tuple[Tensor, Tensor]]


class StaticCachePool:
    """The most recently used static KV caches of a decoder, each with its graphs."""

    def __init__(self, on_capture_error: CaptureErrorHandler | None = None) -> None:
        self.on_capture_error = on_capture_error
        self.entries: dict[tuple[CacheCapacity, int, float], tuple[StaticKVCache, StepGraphs]] = {}

    def acquire_cache(
        self, capacity: CacheCapacity, example: KeyValueCache, candidate_count: int, temperature: float
    ) -> tuple[StaticKVCache, StepGraphs]:
        """Returns a cache of `capacity`, with the graphs that were captured for these search settings."""
        key = capacity, candidate_count, temperature
        entry = self.entries.pop(key, None) or (
            StaticKVCache(capacity, example),
            CudaGraphCache(example.slots.device, self.on_capture_error),
        )
        self.entries[key] = entry
        while self._count_bytes() > MAX_POOL_BYTES:
            del self.entries[next(iter(self.entries))]
        return entry

    def _count_bytes(self) -> int:
        return sum(cache.slots.nbytes + cache.cross_kv_buffer.nbytes for cache, _ in self.entries.values())


def _run_step(
    decoder: AutoregressiveDecoder, cache: StaticKVCache, temperature: float, candidate_count: int, *inputs: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, parents, free_slots, position, *log_probs_and_biases = inputs
    cache.set_step_inputs(parents, free_slots, position)
    log_probs = compute_log_probs(decoder, decoder.decode_step(tokens.flatten(), cache), temperature)
    return find_biased_top_candidates(
        log_probs.unflatten(0, tokens.shape), *log_probs_and_biases, candidate_count=candidate_count
    )


class CudaGraphBeamDecoder(EagerBeamDecoder):
    """Decodes eagerly while the padded batch size times the beam size exceeds MAX_GRAPH_ROWS.

    It then copies the KV cache into a StaticKVCache with power-of-two dimensions, and replays a graph for each step.
    """

    def __init__(self, state: EagerDecoderState, cache_pool: StaticCachePool, options: SearchOptions) -> None:
        super().__init__([state], options)
        assert isinstance(state.cache, KeyValueCache)
        self.state = state
        self.cache = state.cache
        self.beam_size = state.cache.beam_size
        self.cache_pool = cache_pool
        self.graphs: StepGraphs | None = None
        self.batch_indices = np.arange(self.cache.batch_size)  # of the search's sequences in the cache
        self.parents: np.ndarray | None = None
        self.used_slot_count = 0
        self.position = 0

    def reorder_beams(self, parents: np.ndarray) -> None:
        self.parents = parents

    def select_sequences(self, order: np.ndarray) -> None:
        self.batch_indices = self.batch_indices[order]
        if self.parents is not None:
            self.parents = self.parents[order]

    def step_topk(
        self, tokens: np.ndarray, cumulative_log_probs: np.ndarray, logit_bias: LogitBias, candidate_count: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if round_up_to_power_of_two(len(tokens)) * self.beam_size > MAX_GRAPH_ROWS:
            self._reorder_eager_cache()
            return super().step_topk(tokens, cumulative_log_probs, logit_bias, candidate_count)
        if not isinstance(self.cache, StaticKVCache) or self._should_resize(self.cache.capacity):
            self._move_to_static_cache(candidate_count)
        assert self.graphs is not None and isinstance(self.cache, StaticKVCache)

        beam_size = self.beam_size
        bias_count = logit_bias.per_beam_token_ids.shape[2]
        bias_shape = beam_size, round_up_to_power_of_two(bias_count) if bias_count else 0
        force_eos = logit_bias.force_eos
        candidates = self.graphs.run(
            partial(_run_step, self.state.decoder, self.cache, self.options.temperature, candidate_count),
            self._scatter_to_cache_rows(tokens, PAD, beam_size),
            self._scatter_to_cache_rows(tokens[:, :0] if self.parents is None else self.parents, 0, beam_size),
            np.arange(self.used_slot_count, self.used_slot_count + beam_size),
            np.array([self.position]),
            self._scatter_to_cache_rows(cumulative_log_probs, -np.inf, beam_size),
            logit_bias.shared_token_ids,
            logit_bias.shared_biases,
            self._scatter_to_cache_rows(logit_bias.per_beam_token_ids, PAD, *bias_shape),
            self._scatter_to_cache_rows(logit_bias.per_beam_biases.astype(np.float32), 0, *bias_shape),
            self._scatter_to_cache_rows(force_eos, False) if force_eos.any() else force_eos[:0],
            logit_bias.masked_token_ids,
        )
        self.used_slot_count += beam_size
        self.position += 1
        scores, flat_indices = (array[self.batch_indices] for array in copy_candidates_to_host(*candidates))
        parents, token_ids = np.divmod(flat_indices, self.state.decoder.output_size)
        return scores, parents.clip(max=tokens.shape[1] - 1), token_ids  # the first step has only one live beam

    def _scatter_to_cache_rows(self, values: np.ndarray, fill_value: float, *shape: int) -> np.ndarray:
        """Returns [cache batch size, *shape], with each sequence's `values` at its index in the cache."""
        padded = np.full((self.cache.batch_size, *shape), fill_value, values.dtype)
        index: tuple[np.ndarray | slice, ...] = self.batch_indices, *(slice(size) for size in values.shape[1:])
        padded[index] = values
        return padded

    def _reorder_eager_cache(self) -> None:
        """Applies the pending `select_sequences` and `reorder_beams`."""
        if len(self.batch_indices) < self.cache.batch_size:
            self.cache.parents = None
            super().select_sequences(self.batch_indices)
            self.batch_indices = np.arange(len(self.batch_indices))
        if self.parents is not None:
            super().reorder_beams(self.parents)

    def _should_resize(self, capacity: CacheCapacity) -> bool:
        is_mostly_empty = len(self.batch_indices) * SHRINK_FACTOR <= capacity.batch_size
        is_large = capacity.batch_size * capacity.beam_size > MIN_SLOT_COUNT
        return (is_mostly_empty and is_large) or self.used_slot_count + self.beam_size > capacity.slot_count

    def _move_to_static_cache(self, candidate_count: int) -> None:
        """Drops the finished sequences, and the slots that no beam descends from."""
        old_cache = self.cache
        batch_indices = self.to_tensor(self.batch_indices)
        live_slots = None if old_cache.mask is None else find_live_slots(old_cache.mask[batch_indices])
        self.used_slot_count = 0 if live_slots is None else live_slots.shape[2]
        if self.graphs is None:
            self.position = old_cache.position
        capacity = CacheCapacity(
            round_up_to_power_of_two(len(batch_indices)),
            self.beam_size,
            round_up_to_power_of_two(old_cache.cross_kv_buffer.shape[4], MIN_SOURCE_LENGTH),
            round_up_to_power_of_two(self.used_slot_count + SPARE_STEPS * self.beam_size, MIN_SLOT_COUNT),
        )
        cache, self.graphs = self.cache_pool.acquire_cache(
            capacity, old_cache, candidate_count, self.options.temperature
        )
        cache.copy_from(old_cache, batch_indices, live_slots)
        self.cache = self.state.cache = cache  # frees the eager cache
        self.batch_indices = np.arange(len(batch_indices))
