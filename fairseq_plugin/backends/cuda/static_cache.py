"""A KV cache whose tensors keep their shapes and addresses from step to step, as a CUDA graph needs."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from fairseq_plugin.nn.layout import MASK_VALUE
from fairseq_plugin.nn.transformer.attention import KVCacheUpdate
from fairseq_plugin.nn.transformer.cache import KeyValueCache


class CacheCapacity(NamedTuple):
    batch_size: int
    beam_size: int
    source_length: int
    slot_count: int


class StaticKVCache(KeyValueCache):
    """A cache of fixed `capacity`, with the dtype and the dimensions of `example`. The masks hide its unused parts."""

    mask: Tensor

    def __init__(self, capacity: CacheCapacity, example: KeyValueCache) -> None:
        layer_count, _, _, num_heads, _, head_dim = example.slots.shape
        batch_size, beam_size, source_length, slot_count = capacity
        allocate = example.slots.new_empty
        self.capacity = capacity
        self.batch_size = batch_size
        self.dtype = example.dtype
        self.slots = allocate(layer_count, 2, batch_size, num_heads, slot_count, head_dim)
        self.mask = allocate(batch_size, 1, beam_size, slot_count)
        self.current_step_mask = allocate(beam_size, beam_size).fill_(MASK_VALUE).fill_diagonal_(0)
        cross_kv_buffer = allocate(layer_count, 2, batch_size, num_heads, source_length, head_dim)
        self._set_cross_kv(cross_kv_buffer, allocate(batch_size, 1, 1, source_length))

    def copy_from(self, other: KeyValueCache, batch_indices: Tensor, live_slots: Tensor | None) -> None:
        """Copies the sequences at `batch_indices` from `other`, which may be this cache.

        `live_slots` [B, 1, count] selects their slots, and is None before the first step.
        """
        if live_slots is None or other.mask is None:
            slots = self.slots[:0]
            mask = self.mask[:0]
        else:
            slots = other.slots[:, :, batch_indices].take_along_dim(live_slots[None, None, ..., None], 4)
            mask = other.mask[batch_indices].take_along_dim(live_slots[:, :, None], 3)
            mask = mask.expand(-1, -1, self.capacity.beam_size, -1)
        for destination, values, fill_value in [
            (self.cross_kv_buffer, other.cross_kv_buffer[:, :, batch_indices], 0.0),
            (self.source_mask, other.source_mask[batch_indices], MASK_VALUE),
            (self.slots, slots, 0.0),
            (self.mask, mask, MASK_VALUE),
        ]:
            destination.fill_(fill_value)[tuple(map(slice, values.shape))] = values

    def set_step_inputs(self, parents: Tensor, free_slots: Tensor, position: Tensor) -> None:
        """The next step continues the beams `parents` [B, K] at `position` [1], and writes to `free_slots` [K]."""
        self.parents = parents
        self.free_slots = free_slots
        self.position = position  # type: ignore[assignment]  # a graph would freeze an int

    def begin_step(self, row_count: int) -> list[KVCacheUpdate]:
        assert self.parents is not None
        self.mask.copy_(self.mask.gather(2, self.parents[:, None, :, None].expand_as(self.mask)))
        self.mask.index_copy_(3, self.free_slots, self.current_step_mask.expand(self.batch_size, 1, -1, -1))
        self.position = self.position + 1
        return [partial(self._write_slots, layer_slots) for layer_slots in self.slots]

    def _write_slots(self, layer_slots: Tensor, keys_and_values: Tensor) -> Sequence[Tensor]:
        return layer_slots.index_copy_(3, self.free_slots, keys_and_values.to(layer_slots.dtype)).unbind()
