"""The base classes of all encoders and decoders, and the values that an encoder passes to a decoder."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from fairseq_plugin.nn.config import ModelConfig
from fairseq_plugin.nn.layout import PackedLayout

DEFAULT_HEAD = "sentence_classification_head"  # fairseq's default name for a classification head
TAGGING_HEAD = "tagging_head"


class EncoderOutput(NamedTuple):
    """The packed hidden states of a batch, with the layout that maps them to [B, T]."""

    hidden_states: Tensor  # [N, D]
    layout: PackedLayout
    # Set after a search has repeated or dropped sentences: the index of each hypothesis's source sentence.
    sentence_indices: Tensor | None = None


class CrossAttentionKV(NamedTuple):
    """The encoder's output, projected to the keys and values of one cross-attention."""

    key: Tensor  # [B, H, S, d]
    value: Tensor  # [B, H, S, d]
    mask: Tensor | None  # [B, 1, 1, S], or None if the source has no padding


def create_random_embeddings(row_count: int, embed_dim: int) -> Tensor:
    """Returns [row_count, embed_dim] with rows of about unit norm. On the "meta" device it draws no random numbers."""
    weight = torch.empty(row_count, embed_dim)
    return weight if weight.is_meta else weight.normal_(std=embed_dim**-0.5)


def build_embedding(vocabulary_size: int, embed_dim: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(create_random_embeddings(vocabulary_size, embed_dim), freeze=False)


class SequenceModule(nn.Module):
    """A token embedding followed by layers: the base class of every encoder and decoder."""

    config_class: ClassVar[type[ModelConfig]]
    config: ModelConfig
    embed_tokens: nn.Embedding
    layers: nn.ModuleList


class SequenceEncoder(SequenceModule):
    """The encoder of a translator. Subclasses are constructed as `cls(config, embed_tokens)`."""

    @property
    def output_dim(self) -> int:
        """The feature dimension of the hidden states that `encode` returns."""
        raise NotImplementedError

    def encode(self, tokens: Tensor) -> EncoderOutput:
        """Encodes `tokens` [B, T], which may be padded on either side."""
        raise NotImplementedError
