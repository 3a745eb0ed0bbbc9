"""Vectorized collation of sentence pairs. fairseq copies one row at a time, which can take longer than a GPU update."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from fairseq.data import ConcatDataset, FairseqDataset, LanguagePairDataset
from fairseq.data.indexed_dataset import MMapIndexedDataset

from fairseq_plugin.utils.symbols import EOS, PAD

PairBatchItems = np.ndarray | list[dict[str, Any]]  # example ids, or the dataset's items


def _gather_tokens(dataset: FairseqDataset, ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Returns [batch, length], in which row i is `dataset[ids[i]][positions[i]]`."""
    if type(dataset) is MMapIndexedDataset:
        flat_tokens = np.frombuffer(dataset._bin_buffer, dataset._index.dtype)
        offsets = dataset._index._pointers[ids] // flat_tokens.itemsize
        return flat_tokens[offsets[:, None] + positions]
    tokens = np.empty_like(positions)
    if type(dataset) is ConcatDataset:
        start_ids = np.array([0, *dataset.cumulative_sizes])
        child_indices = start_ids.searchsorted(ids, "right") - 1
        for child_index in np.unique(child_indices):
            child_dataset = dataset.datasets[child_index]
            row_mask = child_indices == child_index
            child_ids = (ids[row_mask] - start_ids[child_index]) % len(child_dataset)  # an upsampled child repeats
            tokens[row_mask] = _gather_tokens(child_dataset, child_ids, positions[row_mask])
    else:
        for row_index, example_id in enumerate(ids.tolist()):
            tokens[row_index] = dataset[example_id].numpy()[positions[row_index]]
    return tokens


def _read_padded_batch(
    dataset: FairseqDataset, ids: np.ndarray, lengths: np.ndarray, left_pad: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tokens and the padding mask, both [batch, length]."""
    max_length = lengths.max()
    lengths = lengths[:, None]
    left_padding = max_length - lengths if left_pad else np.zeros_like(lengths)
    positions = np.arange(max_length) - left_padding
    padding_mask = (positions < 0) | (positions >= lengths)
    tokens = _gather_tokens(dataset, ids, np.where(padding_mask, 0, positions))
    return np.where(padding_mask, np.int64(PAD), tokens), padding_mask


def collate_pairs(dataset: LanguagePairDataset, items: PairBatchItems) -> dict[str, Any]:
    """Returns the same batch as `LanguagePairDataset.collater`, sorted by descending source length."""
    if not len(items):
        return {}
    ids = items if isinstance(items, np.ndarray) else np.array([item["id"] for item in items])
    source_lengths, sort_order = torch.from_numpy(dataset.src_sizes[ids]).long().sort(descending=True)
    ids = ids[sort_order.numpy()]
    source, _ = _read_padded_batch(dataset.src, ids, source_lengths.numpy(), dataset.left_pad_source)
    target, padding_mask = _read_padded_batch(dataset.tgt, ids, dataset.tgt_sizes[ids], dataset.left_pad_target)
    # Teacher forcing: each </s> moves from the end of its sentence to the start.
    decoder_input = np.roll(target, 1, axis=1)
    decoder_input[padding_mask] = PAD
    decoder_input[np.arange(len(ids)), padding_mask.argmin(1)] = EOS
    return {
        "id": torch.from_numpy(ids),
        "nsentences": len(ids),
        "ntokens": int(dataset.tgt_sizes[ids].sum()),
        "net_input": {
            "src_tokens": torch.from_numpy(source),
            "src_lengths": source_lengths,
            "prev_output_tokens": torch.from_numpy(decoder_input),
        },
        "target": torch.from_numpy(target),
    }


def to_id_array(ids: Sequence[int]) -> np.ndarray:
    """A `__getitems__` for torch's data loader that returns only the ids, since `collate_pairs` reads the tokens."""
    return np.asarray(ids, np.int64)


def install_fast_collater(dataset: LanguagePairDataset) -> None:
    """Makes `dataset` use `collate_pairs`, unless it lacks targets or has alignments, buckets or constraints."""
    unsupported_features = dataset.align_dataset, dataset.buckets, dataset.constraints
    is_supported = dataset.pad_to_multiple == 1 and all(feature is None for feature in unsupported_features)
    if dataset.tgt is not None and is_supported:
        dataset.collater = partial(collate_pairs, dataset)
        dataset.__getitems__ = to_id_array
