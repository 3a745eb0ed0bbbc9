"""Token alignment between a translation and its source, derived from the model's cross-attention."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fairseq_plugin.backends.batching import BatchOptions, map_batches, pad_for_backend
from fairseq_plugin.pipelines.translation.full_width import TO_ASCII_MARKS
from fairseq_plugin.text.vocabulary import Vocabulary
from fairseq_plugin.utils.arrays import Array, convert_to_numpy
from fairseq_plugin.utils.symbols import SpecialTokenIds

if TYPE_CHECKING:
    from fairseq_plugin.backends.base import Backend
    from fairseq_plugin.nn.translator import Translator

MAX_TOKEN_SEARCH_DISTANCE = 40  # characters between the end of a token and the start of the next
NORMALIZATION_EPSILON = 0.01  # weights whose sum is below this value remain small after normalization


def compute_alignments(
    backend: Backend[Translator],
    special_ids: SpecialTokenIds,
    pairs: Sequence[tuple[list[int], list[int]]],
    batch_options: BatchOptions,
    use_upper_layers: bool = False,
) -> list[np.ndarray]:
    """Returns a [target tokens, source tokens] weight matrix for each (source ids, target ids) pair, both without </s>.

    The weights are the mean of the squared attention weights of all heads, so that sharp heads outweigh diffuse ones.
    `use_upper_layers` restricts the mean to the upper half of the layers. That is more accurate for single words,
    since lower layers often attend to the previous word.
    """
    if not backend.network.decoder.get_cross_attentions():
        return [_build_diagonal_alignment(len(target), len(source)) for source, target in pairs]

    def align_batch(source_batch: Array, targets: list[list[int]]) -> list[np.ndarray]:
        decoder_input = pad_for_backend([[*special_ids.decoder_prefix, *target] for target in targets], backend)
        layer_weights = backend.compute_cross_attention(source_batch, decoder_input)
        if use_upper_layers:
            layer_weights = layer_weights[len(layer_weights) // 2 :]
        mean_weights = np.mean(list(map(_average_squared_heads, layer_weights)), 0)
        target_start = len(special_ids.decoder_prefix) - 1
        source_start = len(special_ids.source_prefix)
        return list(mean_weights[:, target_start:, source_start:])

    sources = [special_ids.add_special_tokens(source) for source, _ in pairs]
    targets = [target for _, target in pairs]
    padded_weights = map_batches(align_batch, sources, backend, batch_options, per_sequence_args=targets)
    return [
        _normalize_weights(weights[: len(target), : len(source)])
        for weights, (source, target) in zip(padded_weights, pairs, strict=True)
    ]


def _average_squared_heads(weights: Array) -> np.ndarray:
    """Reduces `weights` [B, H, T, S] on their device."""
    weights = weights if isinstance(weights, np.ndarray) else weights.float()
    return convert_to_numpy((weights * weights).mean(1))


def _normalize_weights(weights: np.ndarray) -> np.ndarray:
    """Normalizes columns, then rows. The column step stops an article from aligning to the noun that it attends to."""
    weights = weights / (weights.sum(0) + NORMALIZATION_EPSILON)
    return weights / (weights.sum(1, keepdims=True) + NORMALIZATION_EPSILON)


def _build_diagonal_alignment(target_length: int, source_length: int) -> np.ndarray:
    """Returns a monotonic alignment, for a model without attention."""
    target_positions = (np.arange(target_length) + 0.5) / max(target_length, 1)
    source_positions = (np.arange(source_length) + 0.5) / max(source_length, 1)
    return np.exp(-(((target_positions[:, None] - source_positions) * source_length) ** 2))


def find_token_offsets(ids: Sequence[int], vocabulary: Vocabulary, text: str) -> np.ndarray:
    """Returns the start offset of each of `ids` in `text`, which is their tokenizer input or their detokenized form.

    The offsets come from a search for each token's text, because a tokenizer reports no offsets for generated tokens,
    and Moses BPE reports none at all. A token that does not occur in `text`, such as a byte piece, gets the offset of
    the next character.
    """
    text = text.translate(TO_ASCII_MARKS)  # the tokenizer may have only the ASCII forms
    offsets = []
    cursor = 0
    for id_ in ids:
        surface_form = (
            vocabulary.symbols[id_].lstrip("▁Ġ").removeprefix("##").removesuffix("@@").translate(TO_ASCII_MARKS)
        )
        if text.startswith(" ", cursor):
            cursor += 1
        search_end = cursor + len(surface_form) + MAX_TOKEN_SEARCH_DISTANCE
        offset = text.find(surface_form, cursor, search_end) if surface_form else -1
        if offset < 0:
            offsets.append(cursor)
        else:
            offsets.append(offset)
            cursor = offset + len(surface_form)
    return np.array(offsets, dtype=np.int64)
