"""The embeddings and the layer stack, which the encoder, the decoder and BERT have in common."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from fairseq_plugin.nn.config import TransformerConfig
from fairseq_plugin.nn.layout import BatchLayout, MaskOverrideLayout, PackedLayout, PaddedLayout, PositionalLayout
from fairseq_plugin.nn.ops.dropout import dropout
from fairseq_plugin.nn.sequence_module import CrossAttentionKV, SequenceModule
from fairseq_plugin.nn.transformer.attention import KVCacheUpdate, is_capturing_attention
from fairseq_plugin.nn.transformer.layers import LAYER_TYPES, TransformerLayer
from fairseq_plugin.nn.transformer.norms import build_norm
from fairseq_plugin.nn.transformer.positions import PositionalEmbedding, RelativePositionBias
from fairseq_plugin.utils.hardware import ROW_MULTIPLE, get_compute_dtype

# A GPU is bound by kernel launches, not arithmetic. If more than this fraction of a batch is non-padding tokens,
# computing the padding costs less there than packing and unpacking in every attention.
MAX_PACKED_TOKEN_FRACTION = 0.6


class TransformerStack(SequenceModule):
    """Embeddings and `config.layers` TransformerLayers, which have cross-attention if `source_dim` is given.

    These submodules are None unless the config enables them: `embed_positions` (absolute positions),
    `embed_distances` (T5's relative_attention_bias), `embed_segments` (BERT's token_type_embeddings), `embed_norm`
    (fairseq's layernorm_embedding) and `final_norm` (the norm after the last pre-norm layer).
    """

    config_class = TransformerConfig
    config: TransformerConfig
    bidirectional = False
    row_multiple = ROW_MULTIPLE  # of its PackedLayout

    def __init__(self, config: TransformerConfig, embed_tokens: nn.Embedding, source_dim: int | None = None) -> None:
        super().__init__()
        self.config = config
        self.embed_scale = 1.0 if config.no_scale_embedding else config.embed_dim**0.5
        self.embed_tokens = embed_tokens
        self.embed_positions = PositionalEmbedding(config) if config.has_absolute_positions else None
        self.embed_distances = RelativePositionBias(config, self.bidirectional) if config.relative_positions else None
        self.embed_segments = nn.Parameter(torch.zeros(config.segments, config.embed_dim)) if config.segments else None
        self.embed_norm = build_norm(config) if config.layernorm_embedding else None
        self.layers = nn.ModuleList(
            LAYER_TYPES.build_module(TransformerLayer, config, source_dim) for _ in range(config.layers)
        )
        self.final_norm = build_norm(config) if config.normalize_before else None

    def embed_inputs(self, tokens: Tensor, positions: Tensor | int, segment_ids: Tensor | None = None) -> Tensor:
        """Returns √D·E[token] + PE(position) as [N, D], for packed `tokens`, `positions` and `segment_ids` [N].

        In a decoding step, `positions` is one int for all rows.
        """
        x = self.embed_tokens(tokens)
        if self.embed_positions is None:
            x = x * self.embed_scale
        else:
            x = torch.add(self.embed_positions(positions), x, alpha=self.embed_scale)  # PE + √D·E
        if self.embed_segments is not None and segment_ids is not None:
            x = x + F.embedding(segment_ids, self.embed_segments)  # index_select's GPU gradient is nondeterministic
        if self.embed_norm is not None:
            x = self.embed_norm(x)
        if x.is_cpu and torch.is_autocast_enabled("cpu"):
            x = x.to(torch.get_autocast_dtype("cpu"))  # cast once here, not before every matrix multiplication
        return dropout(x, self.config.dropout if self.training else 0.0)

    def run_layers(
        self,
        x: Tensor,
        layout: PositionalLayout,
        cross_kvs: Sequence[CrossAttentionKV] | None = None,
        kv_cache_updates: Sequence[KVCacheUpdate] | None = None,
        selected_rows: Tensor | None = None,
    ) -> Tensor:
        """Applies the layers and the final norm to the embedded tokens `x` [N, D], and returns [N, D].

        `cross_kvs` and `kv_cache_updates` have one entry per layer. With `selected_rows` [M], the last layer returns
        only those rows, and the result is [M, D].
        """
        mask = layout.mask
        if self.embed_distances is not None:  # the relative position bias is added through the mask
            position_bias = self.embed_distances(layout.compute_relative_positions())  # [B, H, T, S]
            mask = (position_bias if mask is None else mask + position_bias).contiguous()

        attention_layout: BatchLayout = layout if mask is layout.mask else MaskOverrideLayout(layout, mask)
        if isinstance(layout, PackedLayout) and _is_faster_padded(x, layout):
            x = layout.unpack(x).flatten(0, 1)  # [B·T, D], which the last layer packs again through `selected_rows`
            selected_rows = layout.unpad_indices if selected_rows is None else layout.unpad_indices[selected_rows]
            mask = None if mask is None else mask.to(get_compute_dtype(x))
            attention_layout = PaddedLayout(layout.non_padding_mask, mask)

        for index, (layer, is_dropped) in enumerate(zip(self.layers, self.sample_dropped_layers(), strict=True)):
            rows = selected_rows if index == self.config.layers - 1 else None
            if is_dropped:
                x = x if rows is None else x.index_select(0, rows)
                continue
            cross_kv = cross_kvs[index] if cross_kvs else None
            update_kv_cache = kv_cache_updates[index] if kv_cache_updates else None
            x = self.run_layer(layer, x, attention_layout, cross_kv, update_kv_cache, rows)
        return x if self.final_norm is None else self.final_norm(x)

    def sample_dropped_layers(self) -> list[bool]:
        """LayerDrop (Fan et al., 2019): returns whether this pass skips each layer. Only a training pass does."""
        if not (self.config.layerdrop and self.training and torch.is_grad_enabled()):
            return [False] * len(self.layers)
        return (torch.rand(len(self.layers), device="cpu") <= self.config.layerdrop).tolist()

    def run_layer(self, layer: nn.Module, x: Tensor, *args: object) -> Tensor:
        """Returns `layer(x, *args)`. With activation checkpointing, the backward pass runs the layer again."""
        use_checkpointing = self.training and (self.config.checkpoint_activations or self.config.offload_activations)
        if not use_checkpointing or is_capturing_attention():  # the second run would not compute the captured weights
            return layer(x, *args)
        with save_on_cpu(pin_memory=x.is_cuda) if self.config.offload_activations else nullcontext():
            return checkpoint(layer, x, *args, use_reentrant=False)


def _is_faster_padded(x: Tensor, layout: PackedLayout) -> bool:
    return not x.is_cpu and layout.token_count > MAX_PACKED_TOKEN_FRACTION * layout.non_padding_mask.numel()
