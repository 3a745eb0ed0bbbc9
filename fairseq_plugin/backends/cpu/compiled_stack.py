"""Runs a compiled Transformer stack: on whole sequences, or one decoding step at a time with a paged KV cache."""

from abc import ABC, abstractmethod
from functools import partial
from typing import NamedTuple

import numpy as np

from fairseq_plugin.backends.cpu.compiler import (
    ATTENTION_METADATA,
    ATTENTION_OPS,
    CROSS_ATTN_QUERIES,
    SCORE_BUFFER,
    GraphCompiler,
    NodeLinearBuilder,
    allocate_score_buffer,
    build_attention_inputs,
)
from fairseq_plugin.backends.cpu.runtime.program import Program, Workspace, allocate_aligned, get_thread_team
from fairseq_plugin.backends.graph import StackGraph, UnsupportedNetworkError, sort_nodes
from fairseq_plugin.nn.config import TransformerConfig
from fairseq_plugin.search.padding import concatenate_padded
from fairseq_plugin.utils.errors import InputError

ROW_CHUNK_SIZE = 256  # the activations of a chunk fit in the CPU cache
PREALLOCATED_STEPS = 4
EXPECTED_CONTINUATION_LENGTH = 64


class StackSpec(NamedTuple):
    config: TransformerConfig
    is_causal: bool
    source_dim: int | None  # the embedding dimension of the encoder, for a stack with cross-attention


class PackedRows(NamedTuple):
    """A batch of sequences with no padding, in consecutive rows."""

    hidden_states: np.ndarray  # [N, D]
    lengths: np.ndarray  # [B]


class PrefillMetadata(NamedTuple):
    """The first four rows of ATTENTION_METADATA, each [N]."""

    slots: np.ndarray
    positions: np.ndarray
    sequence_indices: np.ndarray
    key_counts: np.ndarray


def build_slot_table(lengths: np.ndarray) -> np.ndarray:
    """Returns the slot table [B, max(lengths)] of sequences that occupy consecutive slots."""
    return (lengths.cumsum() - lengths)[:, None] + np.arange(lengths.max())


def build_prefill_metadata(lengths: np.ndarray, causal: bool) -> PrefillMetadata:
    """Returns the self-attention metadata of every token, for sequences of `lengths` that occupy consecutive slots."""
    slots = np.arange(lengths.sum())
    sequence_indices = np.repeat(np.arange(len(lengths)), lengths)
    positions = slots - (lengths.cumsum() - lengths)[sequence_indices]
    key_counts = positions + 1 if causal else lengths[sequence_indices]
    return PrefillMetadata(slots, positions, sequence_indices, key_counts)


def _require_cached_attention(graph: StackGraph, layer_count: int, has_source: bool) -> None:
    """A decoding step reads earlier tokens only through the KV cache, which has one entry for each layer."""
    nodes = sort_nodes([graph.output])
    for op in ATTENTION_OPS if has_source else ATTENTION_OPS[:1]:
        if [node.constants["cache_index"] for node in nodes if node.op == op] != list(range(layer_count)):
            raise UnsupportedNetworkError(f"each of the {layer_count} decoder layers must run one cached {op}")


class CompiledStack(ABC):
    """The programs of a stack, compiled from its traced `graph`. A subclass supplies the embeddings."""

    def __init__(self, spec: StackSpec, graph: StackGraph, int8: bool, build_linear: NodeLinearBuilder) -> None:
        config = self.config = spec.config
        self.source_dim = spec.source_dim
        self.layer_count = config.layers
        self.slot_dim = 2 * config.kv_heads * config.head_dim
        self.self_attn_inputs, self.cross_attn_inputs = build_attention_inputs(int8)
        is_language_model = spec.is_causal and self.source_dim is None
        compiler = GraphCompiler(config, int8, build_linear, is_sharded=is_language_model)
        if spec.is_causal:
            _require_cached_attention(graph, config.layers, has_source=self.source_dim is not None)
        if self.source_dim is not None:
            self.cross_kv_program = Program(self.source_dim, partial(compiler.emit_cross_kvs, graph.cross_kvs))
        self.layers_program = Program(config.embed_dim, partial(compiler.emit_layers, graph.output))

    @abstractmethod
    def embed_inputs(self, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Returns the input of the layers [N, D], for packed `tokens` and `positions` [N]."""

    def decode_step(self, tokens: np.ndarray, state: CompiledDecoderState) -> np.ndarray:
        """Returns the hidden states [N, D] after `tokens` [N], whose slots `state` has assigned."""
        return state.workspace.run(self.embed_inputs(tokens, state.positions))

    def require_position(self, position: int) -> None:
        """The kernels would read past their tables, which end at the position `max_positions`."""
        max_positions = self.config.max_positions
        if position > max_positions:
            raise InputError(f"the decoder's position {position} exceeds the model's maximum of {max_positions}")

    def allocate_kv_cache(self, layer_count: int, slot_count: int) -> np.ndarray:
        """Returns an uninitialized KV cache [layer_count, slot_count, slot_dim]."""
        return allocate_aligned(layer_count, slot_count, self.slot_dim, dtype=self.self_attn_inputs.kv_cache.dtype)

    def create_workspace(self, capacity: int, max_key_count: int) -> Workspace:
        """Returns a workspace for `capacity` rows. The caller binds `self_attn_inputs` and ATTENTION_METADATA."""
        workspace = Workspace(self.layers_program, capacity, get_thread_team())
        workspace.bind_input(SCORE_BUFFER, allocate_score_buffer(max_key_count, workspace.team.thread_count))
        return workspace

    def transform_sequences(self, sequences: PackedRows, causal: bool) -> None:
        """Runs a stack without cross-attention on `sequences`, in place. Rows after the last sequence are unchanged."""
        rows, lengths = sequences
        end_rows = lengths.cumsum()
        max_length = int(lengths.max())
        capacity = min(ROW_CHUNK_SIZE + max_length, int(end_rows[-1]))
        workspace = self.create_workspace(capacity, max_length)
        workspace.bind_input(self.self_attn_inputs.kv_cache, self.allocate_kv_cache(1, capacity))
        first_sequence = 0
        while first_sequence < len(lengths):  # each chunk holds as many whole sequences as fit
            start_row = end_rows[first_sequence] - lengths[first_sequence]
            chunk_lengths = lengths[first_sequence : end_rows.searchsorted(start_row + capacity, "right")]
            workspace.bind_input(self.self_attn_inputs.slot_table, build_slot_table(chunk_lengths))
            workspace.bind_input(ATTENTION_METADATA, np.array(build_prefill_metadata(chunk_lengths, causal)))
            chunk = rows[start_row : start_row + chunk_lengths.sum()]
            chunk[:] = workspace.run(chunk)
            first_sequence += len(chunk_lengths)

    def compute_cross_kv(self, source: PackedRows) -> np.ndarray:
        """Returns the cross-attention KV cache [L, N, slot_dim], with a slot for each token of `source`."""
        rows = source.hidden_states
        kv_cache = self.allocate_kv_cache(self.layer_count, len(rows))
        workspace = Workspace(self.cross_kv_program, min(ROW_CHUNK_SIZE, len(rows)))
        workspace.bind_input(self.cross_attn_inputs.kv_cache, kv_cache)
        for start in range(0, len(rows), ROW_CHUNK_SIZE):
            workspace.bind_input(ATTENTION_METADATA, np.arange(start, start + ROW_CHUNK_SIZE)[None])  # only the slots
            workspace.run(rows[start : start + ROW_CHUNK_SIZE])
        return kv_cache

    def create_decoder_workspace(
        self, cross_kv_cache: np.ndarray, source_lengths: np.ndarray, capacity: int
    ) -> Workspace:
        """Like `create_workspace`, with cross-attention bound to the result of `compute_cross_kv`."""
        workspace = self.create_workspace(capacity, max(self.config.max_positions, source_lengths.max()))
        workspace.bind_input(self.cross_attn_inputs.kv_cache, cross_kv_cache)
        workspace.bind_input(self.cross_attn_inputs.slot_table, build_slot_table(source_lengths))
        workspace.bind_input(CROSS_ATTN_QUERIES, allocate_aligned(1, capacity, 0))
        return workspace


def _reserve_slots(kv_cache: np.ndarray, used_slots: np.ndarray, min_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `kv_cache` and its slots outside `used_slots`. It is grown if they are fewer than `min_count`."""
    layer_count, slot_count, slot_dim = kv_cache.shape
    is_used = np.zeros(slot_count, bool)
    is_used[used_slots] = True
    free_slots = np.flatnonzero(~is_used)
    if len(free_slots) >= min_count:
        return kv_cache, free_slots
    new_slot_count = slot_count * 5 // 4 + 2 * min_count
    new_cache = allocate_aligned(layer_count, new_slot_count, slot_dim, dtype=kv_cache.dtype.type)
    new_cache[:, :slot_count] = kv_cache
    return new_cache, np.append(free_slots, np.arange(slot_count, new_slot_count))


class CompiledDecoderState:
    """The paged KV cache of one batch. A step takes a slot for each live beam, and unreferenced slots are reused."""

    def __init__(self, compiled_stack: CompiledStack, source: PackedRows | np.ndarray, beam_size: int) -> None:
        """`source` is the encoder's output or, for a language model, the unpadded token ids [B, T] to start from."""
        self.compiled_stack = compiled_stack
        self.max_positions = compiled_stack.config.max_positions
        self.positions = np.empty(0, np.int64)  # [live beams]: those of the current step
        if isinstance(source, np.ndarray):
            batch_size, prompt_length = source.shape
            self.source_lengths = np.zeros(batch_size, np.int64)
            capacity = max(batch_size * beam_size, min(source.size, ROW_CHUNK_SIZE))
            self.workspace = compiled_stack.create_workspace(capacity, self.max_positions)
            expected_length = prompt_length + EXPECTED_CONTINUATION_LENGTH
        else:
            self.source_lengths = source.lengths
            batch_size = len(self.source_lengths)
            self.cross_kv_cache = compiled_stack.compute_cross_kv(source)
            self.source_slots = build_slot_table(self.source_lengths)
            self._create_decoder_workspace(batch_size * beam_size)
            expected_length = int(self.source_lengths.max())  # a translation is about as long as its source
        slot_count = batch_size * (expected_length + PREALLOCATED_STEPS * beam_size)  # beams share most of their tokens
        self._set_kv_cache(compiled_stack.allocate_kv_cache(compiled_stack.layer_count, slot_count))
        self.free_slots = np.arange(slot_count)
        # [live beams, position], right-padded with any valid slots
        self.slot_table = np.empty((batch_size, 0), np.int64)
        self.lengths = np.zeros(batch_size, np.int64)  # [B]: the number of cached tokens
        self.source_indices = np.arange(batch_size)  # [B]: each sequence's index in `source`
        self.beam_to_row = self.source_indices[:, None]  # [B, K]: each beam's row in `slot_table`
        if isinstance(source, np.ndarray) and source.size:
            self._prefill_prompts(source)

    def _create_decoder_workspace(self, capacity: int) -> None:
        self.capacity = capacity
        self.workspace = self.compiled_stack.create_decoder_workspace(
            self.cross_kv_cache, self.source_lengths, capacity
        )

    def _prefill_prompts(self, prompts: np.ndarray) -> None:
        """Fills the empty cache with the keys and values of `prompts` [B, T], ROW_CHUNK_SIZE tokens at a time."""
        self.compiled_stack.require_position(prompts.shape[1] - 1)
        lengths = np.full(len(prompts), prompts.shape[1])
        metadata = build_prefill_metadata(lengths, causal=True)
        rows = self.compiled_stack.embed_inputs(prompts.flatten(), metadata.positions)
        self.lengths = lengths
        self.slot_table = build_slot_table(lengths)
        self.free_slots = self.free_slots[len(rows) :]
        self.workspace.bind_input(self.compiled_stack.self_attn_inputs.slot_table, self.slot_table)
        for start in range(0, len(rows), ROW_CHUNK_SIZE):
            chunk = slice(start, start + ROW_CHUNK_SIZE)
            self.workspace.bind_input(ATTENTION_METADATA, np.array([values[chunk] for values in metadata]))
            self.workspace.run(rows[chunk])

    def _set_kv_cache(self, kv_cache: np.ndarray) -> None:
        self.kv_cache = kv_cache
        self.workspace.bind_input(self.compiled_stack.self_attn_inputs.kv_cache, kv_cache)

    def decode_live_beams(self, tokens: np.ndarray, live_beams: tuple[np.ndarray, ...]) -> np.ndarray:
        """Runs one step on `tokens` [B, K], for the (sequence indices, beam indices) in `live_beams`.

        Returns their hidden states [N, D], as a view that the next step overwrites.
        """
        positions = self.positions = self.lengths[live_beams[0]]
        max_position = int(positions.max())
        self.compiled_stack.require_position(max_position)
        self.lengths = self.lengths + 1
        prefix_slots = self.slot_table[self.beam_to_row[live_beams], :max_position]
        slots = self._take_slots(len(positions), prefix_slots)
        rows = np.arange(len(positions))
        self.slot_table = np.concatenate([prefix_slots, slots[:, None]], axis=1)
        self.slot_table[rows, positions] = slots
        self.beam_to_row = np.zeros(tokens.shape, np.int64)
        self.beam_to_row[live_beams] = rows

        sources = self.source_indices[live_beams[0]]
        metadata = np.array([slots, positions, rows, positions + 1, sources, self.source_lengths[sources]])
        self.workspace.bind_input(self.compiled_stack.self_attn_inputs.slot_table, self.slot_table)
        self.workspace.bind_input(ATTENTION_METADATA, metadata)
        return self.compiled_stack.decode_step(tokens[live_beams], self)

    def _take_slots(self, count: int, used_slots: np.ndarray) -> np.ndarray:
        """Returns `count` free slots. If too few are left, it first frees those outside `used_slots`."""
        if len(self.free_slots) < count:
            kv_cache, self.free_slots = _reserve_slots(self.kv_cache, used_slots, 2 * count)
            self._set_kv_cache(kv_cache)
        slots, self.free_slots = self.free_slots[:count], self.free_slots[count:]
        return slots

    def reorder_beams(self, parents: np.ndarray) -> None:
        self.beam_to_row = self.beam_to_row[np.arange(len(parents))[:, None], parents]

    def select_sequences(self, order: np.ndarray) -> None:
        self.source_indices = self.source_indices[order]
        self.lengths = self.lengths[order]
        self.beam_to_row = self.beam_to_row[order]

    def merge(self, other: CompiledDecoderState, beam_size: int) -> None:
        """Appends the sequences of a translator's state `other`, which must not have been reordered."""
        self._merge_sources(other)
        slots = self._take_slots(other.slot_table.size, self.slot_table).reshape(other.slot_table.shape)
        self.kv_cache[:, slots] = other.kv_cache[:, other.slot_table]
        rows = self.beam_to_row, other.beam_to_row + len(self.slot_table)
        self.beam_to_row = np.concatenate([np.broadcast_to(part, (len(part), beam_size)) for part in rows])
        self.slot_table = concatenate_padded(self.slot_table, slots, 0)
        self.lengths = np.concatenate([self.lengths, other.lengths])

        stack = self.compiled_stack
        if self.beam_to_row.size > self.capacity or other.source_lengths.max() > self.max_positions:
            self._create_decoder_workspace(2 * self.beam_to_row.size)
            self._set_kv_cache(self.kv_cache)
        self.workspace.bind_input(stack.cross_attn_inputs.kv_cache, self.cross_kv_cache)
        self.workspace.bind_input(stack.cross_attn_inputs.slot_table, self.source_slots)

    def _merge_sources(self, other: CompiledDecoderState) -> None:
        """Copies the cross-attention cache of `other` to slots that no remaining sequence uses."""
        lengths = self.source_lengths[self.source_indices]
        slot_table = self.source_slots[self.source_indices, : lengths.max()]
        used_slots = slot_table[np.arange(lengths.max()) < lengths[:, None]]
        slot_count = other.cross_kv_cache.shape[1]
        self.cross_kv_cache, free_slots = _reserve_slots(self.cross_kv_cache, used_slots, slot_count)
        self.cross_kv_cache[:, free_slots[:slot_count]] = other.cross_kv_cache
        self.source_slots = concatenate_padded(slot_table, free_slots.take(other.source_slots, mode="clip"), 0)
        self.source_lengths = np.concatenate([lengths, other.source_lengths])
        self.source_indices = np.arange(len(self.source_lengths))
