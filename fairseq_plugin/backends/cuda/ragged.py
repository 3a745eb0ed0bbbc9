"""Ragged batches: sequences packed end to end. Only the totals are rounded up, so a few shapes serve all batches."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.backends.cuda.kernels.launch import ceil_div, round_up_to_power_of_two
from fairseq_plugin.utils.symbols import PAD

BUCKETS_PER_DOUBLING = 8
MIN_ROW_COUNT = 512
PADDING_SEQUENCE_LENGTH = 16


class RaggedBatch(NamedTuple):
    """The source or the target side of a batch. It also serves as the layout of its rows."""

    tokens: Tensor  # [N]
    positions: Tensor  # [N]
    cu_seqlens: Tensor  # [B + 1]: each sequence's first row, and the end of the last
    causal: bool = False
    mask: None = None

    def duplicate_batch(self) -> RaggedBatch:
        cu_seqlens = torch.cat([self.cu_seqlens[:-1], self.cu_seqlens + len(self.tokens)])
        return RaggedBatch(self.tokens.repeat(2), self.positions.repeat(2), cu_seqlens, self.causal)


def _round_up_to_bucket(row_count: int) -> int:
    step = round_up_to_power_of_two(row_count, MIN_ROW_COUNT) // (2 * BUCKETS_PER_DOUBLING)
    return max(row_count + -row_count % step, MIN_ROW_COUNT)


def _pack_side(
    padded_arrays: list[np.ndarray], non_padding_mask: np.ndarray, row_count: int, sequence_count: int
) -> list[np.ndarray]:
    """Returns each of `padded_arrays` packed, then the positions and cu_seqlens.

    The spare rows become short sequences of PAD, and the spare sequences are empty.
    """
    batch_size = len(non_padding_mask)
    lengths = np.full(sequence_count + 1, PADDING_SEQUENCE_LENGTH)
    lengths[0] = 0
    lengths[1 : batch_size + 1] = non_padding_mask.sum(1)
    cu_seqlens = lengths.cumsum().clip(max=row_count)
    token_count = cu_seqlens[batch_size]
    packed_arrays = np.full((len(padded_arrays), row_count), PAD)
    for packed, padded in zip(packed_arrays, padded_arrays, strict=True):
        packed[:token_count] = padded[non_padding_mask]
    positions = np.zeros(row_count, np.int64)
    positions[:token_count] = np.arange(token_count) - cu_seqlens[:batch_size].repeat(lengths[1 : batch_size + 1])
    return [*packed_arrays, positions, cu_seqlens.astype(np.int32)]


def pack_pairs(source: np.ndarray, decoder_input: np.ndarray, target: np.ndarray) -> list[np.ndarray]:
    """Packs padded token ids [B, T] into the arrays that `unpack_pairs` takes as tensors."""
    source_mask = source != PAD
    target_mask = decoder_input != PAD
    token_counts = [int(np.count_nonzero(mask)) for mask in (source_mask, target_mask)]
    source_rows, target_rows = map(_round_up_to_bucket, token_counts)
    spare_rows = max(source_rows - token_counts[0], target_rows - token_counts[1])
    sequence_count = round_up_to_power_of_two(len(source) + ceil_div(spare_rows, PADDING_SEQUENCE_LENGTH))
    return [
        *_pack_side([source], source_mask, source_rows, sequence_count),
        *_pack_side([target, decoder_input], target_mask, target_rows, sequence_count),
    ]


def unpack_pairs(tensors: tuple[Tensor, ...]) -> tuple[RaggedBatch, RaggedBatch, Tensor]:
    """Returns the source, the decoder's input and the target ids [N], from the output of `pack_pairs`."""
    source, source_positions, source_cu_seqlens, target, decoder_input, positions, cu_seqlens = tensors
    return (
        RaggedBatch(source, source_positions, source_cu_seqlens),
        RaggedBatch(decoder_input, positions, cu_seqlens, causal=True),
        target,
    )
