"""Conversion between padded batches [B, T, D] and packed batches [N, D], which have one row per non-padding token.

The layers run on packed rows, and so spend no work on padding. Only attention needs the padded form.
"""

from functools import cached_property
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_plugin.nn.ops import AutogradContext
from fairseq_plugin.utils.hardware import ROW_MULTIPLE, SEQUENCE_LENGTH_MULTIPLE
from fairseq_plugin.utils.symbols import PAD

# Low enough that its softmax is exactly 0. Unlike -inf, it is finite in fp16 and gives no NaN in all-padding rows.
MASK_VALUE = -30000.0


def pad_to_multiple(tokens: Tensor) -> Tensor:
    """Right-pads `tokens` [B, T] to a multiple of SEQUENCE_LENGTH_MULTIPLE, so that tensor shapes recur."""
    return F.pad(tokens, (0, -tokens.shape[1] % SEQUENCE_LENGTH_MULTIPLE), value=PAD)


def convert_to_right_padding(tokens: Tensor) -> Tensor:
    """Moves the padding in each row of `tokens` [B, T] to its end."""
    return tokens.gather(1, (tokens == PAD).argsort(dim=1, stable=True))


def reverse_sequences(padded: Tensor, lengths: Tensor) -> Tensor:
    """Reverses each sequence of the right-padded `padded` [B, T, ...], given `lengths` [B]. Padding does not move."""
    indices = torch.arange(padded.shape[0] * padded.shape[1], device=padded.device).view(padded.shape[:2])
    positions = indices[0]
    lengths = lengths[:, None]
    reversed_indices = (indices + (positions < lengths) * (lengths - 1 - 2 * positions)).flatten()
    return _GatherRows.apply(padded.flatten(0, 1), reversed_indices, reversed_indices, None).view(padded.shape)


def compute_positions(non_padding_mask: Tensor) -> Tensor:
    """Numbers the True entries along the last dimension from 0. Padding repeats the position before it, or gets 0."""
    return (non_padding_mask.cumsum(-1) - 1).clamp_(min=0)


def build_attention_mask(non_padding_mask: Tensor, causal: bool, query_indices: Tensor) -> Tensor:
    """Returns the additive mask [B, 1, Q or 1, T] of the queries at `query_indices` [Q] of `non_padding_mask`."""
    is_visible = non_padding_mask[:, None, None, :]
    if causal:
        key_indices = torch.arange(non_padding_mask.shape[1], device=non_padding_mask.device)
        is_visible = is_visible & (key_indices <= query_indices[:, None])
    return torch.where(is_visible, 0.0, MASK_VALUE)


class BatchLayout(Protocol):
    """What attention needs to know about a batch: how its rows form sequences, and its self-attention mask."""

    @property
    def mask(self) -> Tensor | None:
        """The additive mask, broadcastable to [B, H, T, S], or None if every key is visible."""

    @property
    def positions(self) -> Tensor:
        """[N]: each row's position in its sequence."""

    def compute_attention_positions(self) -> tuple[Tensor, Tensor]:
        """Returns the positions of self-attention's queries [B, T] and keys [B, S]."""

    def split_heads(self, rows: Tensor, num_heads: int, head_dim: int, /) -> Tensor:
        """[N, blocks·H·d] -> [blocks, B, H, T, d], where the blocks are stacked projections such as Q, K and V."""

    def merge_heads(self, heads: Tensor, /) -> Tensor:
        """[B, H, T, d] -> [N, H·d]."""


class PositionalLayout(BatchLayout, Protocol):
    """A BatchLayout from which a stack can compute a relative position bias."""

    def compute_relative_positions(self) -> Tensor:
        """Returns [B, T, S]: each key's position minus each query's position."""


class MaskOverrideLayout:
    """A BatchLayout with the rows of `layout` and a different `mask`."""

    def __init__(self, layout: BatchLayout, mask: Tensor | None) -> None:
        self.layout = layout
        self.mask = mask

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layout, name)


class _GatherRows(torch.autograd.Function):
    """x[indices], whose gradient is grad[inverse_indices] with `unused_rows` zeroed: a copy, not a scatter-add."""

    @staticmethod
    def forward(
        ctx: AutogradContext, x: Tensor, indices: Tensor, inverse_indices: Tensor, unused_rows: Tensor | None
    ) -> Tensor:
        ctx.inverse_indices = inverse_indices
        ctx.unused_rows = unused_rows
        return x.index_select(0, indices)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.index_select(0, ctx.inverse_indices)
        if ctx.unused_rows is not None:
            grad.index_fill_(0, ctx.unused_rows, 0)
        return grad, None, None, None


class PaddedLayout:
    """A BatchLayout with one row for every position of `non_padding_mask` [B, T], padding included."""

    def __init__(self, non_padding_mask: Tensor, mask: Tensor | None) -> None:
        self.non_padding_mask = non_padding_mask
        self.shape = non_padding_mask.shape
        self.mask = mask

    @cached_property
    def positions(self) -> Tensor:
        return compute_positions(self.non_padding_mask).flatten()

    def compute_attention_positions(self) -> tuple[Tensor, Tensor]:
        return self.positions.view(self.shape), self.positions.view(self.shape)

    def split_heads(self, rows: Tensor, num_heads: int, head_dim: int) -> Tensor:
        return rows.view(*self.shape, -1, num_heads, head_dim).permute(2, 0, 3, 1, 4)

    def merge_heads(self, heads: Tensor) -> Tensor:
        return heads.transpose(1, 2).reshape(self.shape.numel(), -1)


class PackedLayout:
    """A BatchLayout whose first `token_count` rows are the non-padding tokens, in row-major order.

    A few padding rows may follow, to round N up to a multiple of `row_multiple`, so that tensor shapes recur.
    """

    def __init__(self, non_padding_mask: Tensor, causal: bool = False, row_multiple: int = ROW_MULTIPLE) -> None:
        """`non_padding_mask` [B, T] is False at padding, on either side. `causal` masks each query's later keys."""
        self.non_padding_mask = non_padding_mask
        self.causal = causal
        self.token_count = int(non_padding_mask.sum())
        self.is_dense = self.token_count == non_padding_mask.numel()
        row_count = min(self.token_count + -self.token_count % row_multiple, non_padding_mask.numel())
        device = non_padding_mask.device

        # Indices into the flattened batch [B·T], tokens first.
        sorted_indices = (~non_padding_mask).flatten().argsort(stable=True)
        self.unpad_indices = sorted_indices[:row_count]  # [N]: row -> padded index
        self.dropped_indices = sorted_indices[row_count:]  # the padding that has no row
        # [B·T]: padded index -> row. Dropped padding reads row 0, but is masked as a key and discarded as a query.
        self.pad_indices = torch.zeros_like(sorted_indices)
        self.pad_indices[self.unpad_indices] = torch.arange(row_count, device=device)
        self.positions = self.pack_ids(compute_positions(non_padding_mask))  # [N]

        query_indices = torch.arange(non_padding_mask.shape[1], device=device)
        needs_mask = causal or not self.is_dense
        self.mask = build_attention_mask(non_padding_mask, causal, query_indices) if needs_mask else None

    def pack_ids(self, ids: Tensor) -> Tensor:
        """[B, T] -> [N], for token ids and other per-token integers."""
        return ids.flatten()[self.unpad_indices]

    def pack(self, padded: Tensor) -> Tensor:
        """[B, T, ...] -> [N, D], flattening the trailing dimensions."""
        rows = padded.reshape(self.non_padding_mask.numel(), -1)
        if self.is_dense:
            return rows
        return _GatherRows.apply(rows, self.unpad_indices, self.pad_indices, self.dropped_indices)

    def unpack(self, rows: Tensor) -> Tensor:
        """[N, D] -> [B, T, D]. Padding positions hold arbitrary values, and must not receive a gradient."""
        if not self.is_dense:
            rows = _GatherRows.apply(rows, self.pad_indices, self.unpad_indices, None)
        return rows.view(*self.non_padding_mask.shape, -1)

    def unpack_with_zeros(self, rows: Tensor) -> Tensor:
        """[N, D] -> [B, T, D], with zeros at padding positions."""
        return self.unpack(rows).masked_fill(~self.non_padding_mask[..., None], 0)

    def split_heads(self, rows: Tensor, num_heads: int, head_dim: int) -> Tensor:
        return self.unpack(rows).unflatten(2, (-1, num_heads, head_dim)).permute(2, 0, 3, 1, 4)

    def merge_heads(self, heads: Tensor) -> Tensor:
        return self.pack(heads.transpose(1, 2))

    def compute_attention_positions(self) -> tuple[Tensor, Tensor]:
        positions = compute_positions(self.non_padding_mask)
        return positions, positions

    def compute_relative_positions(self) -> Tensor:
        """Returns [B, T, T]: each key's position minus each query's position."""
        positions = self.non_padding_mask.cumsum(1)
        return positions[:, None, :] - positions[:, :, None]

    def get_row_indices(self, selection_mask: Tensor) -> Tensor:
        """Returns the row of each position where `selection_mask` [B, T] is True."""
        return self.pad_indices[selection_mask.flatten()]
