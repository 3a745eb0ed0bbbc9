"""Absolute positions, which are added to the token embeddings, and relative ones, added to the attention scores."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_plugin.nn.config import TransformerConfig
from fairseq_plugin.nn.sequence_module import create_random_embeddings


def build_sinusoidal_table(length: int, embed_dim: int, literal_formulas: bool = False) -> Tensor:
    """Returns [length, D], with PE(pos, 2i) = sin(pos / 10000^(2i/D)) and PE(pos, 2i+1) = cos(pos / 10000^(2i/D)).

    `literal_formulas` builds the version in notes.txt: base 1000, and the exponent (2i+1)/D in the cosine.
    """
    positions = torch.arange(length, dtype=torch.float64)[:, None]
    dims = torch.arange(embed_dim, dtype=torch.float64)
    base = 1000.0 if literal_formulas else 10000.0
    exponents = (dims if literal_formulas else dims - dims % 2) / embed_dim
    angles = positions / base**exponents
    return torch.where(dims % 2 == 0, angles.sin(), angles.cos()).float()


def build_fairseq_table(length: int, embed_dim: int) -> Tensor:
    """Returns upstream fairseq's table [length, D]: all sines, then all cosines, with positions counted from 2."""
    half_dim = embed_dim // 2
    frequencies = 10000.0 ** -(torch.arange(half_dim, dtype=torch.float64) / (half_dim - 1))
    angles = torch.arange(2, length + 2, dtype=torch.float64)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos(), angles.new_zeros(length, embed_dim % 2)], dim=1).float()


def get_marian_dimension_order(embed_dim: int) -> Tensor:
    """Returns the column permutation that turns the interleaved table into Marian's: all sines, then all cosines."""
    return torch.cat([torch.arange(0, embed_dim, 2), torch.arange(1, embed_dim, 2)])


def build_position_table(config: TransformerConfig) -> Tensor:
    """Returns the sinusoidal table [max_positions, D] that `config` selects."""
    if config.fairseq_positions:
        return build_fairseq_table(config.max_positions, config.embed_dim)
    table = build_sinusoidal_table(config.max_positions, config.embed_dim, config.literal_formulas)
    return table[:, get_marian_dimension_order(config.embed_dim)] if config.marian_positions else table


class PositionalEmbedding(nn.Module):
    """Absolute positions. `weight` [max_positions, D] is a sinusoidal table, or a parameter with `learned_pos`."""

    weight: Tensor

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        if config.learned_pos:
            self.weight = nn.Parameter(create_random_embeddings(config.max_positions, config.embed_dim))
        else:
            with torch.device("cpu"):  # checkpoints omit the table, so compute it even under the "meta" device
                table = build_position_table(config)
            self.register_buffer("weight", table, persistent=False)

    def forward(self, positions: Tensor | int) -> Tensor:
        """Maps `positions` [N] to [N, D], or a single position to [D]."""
        return self.weight[positions] if isinstance(positions, int) else F.embedding(positions, self.weight)


def compute_relative_position_buckets(bucket_count: int, max_distance: int, bidirectional: bool) -> Tensor:
    """Returns T5's bucket for each relative position from −`max_distance` to `max_distance`.

    Short distances have one bucket each, and longer ones share buckets of logarithmically growing size. If
    `bidirectional`, the keys after the query use the upper half of the buckets.
    """
    relative_positions = torch.arange(-max_distance, max_distance + 1)
    if bidirectional:
        bucket_count //= 2
        distances = relative_positions.abs()
    else:
        distances = (-relative_positions).clamp(min=0)
    exact_count = bucket_count // 2
    log_fractions = (distances.clamp(min=exact_count) / exact_count).log() / math.log(max_distance / exact_count)
    log_buckets = (exact_count + (log_fractions * (bucket_count - exact_count)).long()).clamp(max=bucket_count - 1)
    buckets = torch.where(distances < exact_count, distances, log_buckets)
    return torch.where(relative_positions > 0, buckets + bucket_count, buckets) if bidirectional else buckets


class RelativePositionBias(nn.Module):
    """T5's relative_attention_bias: score[h, i, j] += weight[bucket(j − i), h], for head h, query i and key j."""

    buckets: Tensor

    def __init__(self, config: TransformerConfig, bidirectional: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(config.relative_positions, config.attention_heads))
        self.max_distance = config.relative_max_distance
        with torch.device("cpu"):  # checkpoints omit the buckets, so compute them even under the "meta" device
            buckets = compute_relative_position_buckets(config.relative_positions, self.max_distance, bidirectional)
        self.register_buffer("buckets", buckets, persistent=False)

    def forward(self, relative_positions: Tensor) -> Tensor:
        """Maps `relative_positions` [B, T, S], each key's position minus each query's, to a bias [B, H, T, S]."""
        indices = relative_positions.clamp(-self.max_distance, self.max_distance) + self.max_distance
        return F.embedding(indices, self.weight[self.buckets]).movedim(3, 1)
