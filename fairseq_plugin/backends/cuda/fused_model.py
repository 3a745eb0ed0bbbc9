"""A copy of a Transformer translator for training on a GPU, which reads ragged batches and calls the fused kernels.

Its classes reimplement the modules' `forward`, so `backend.require_fusable_network` must accept the network first.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_plugin.backends.cuda.kernels.attention import compute_ragged_cross_attention, compute_ragged_self_attention
from fairseq_plugin.backends.cuda.kernels.feed_forward import feed_forward_with_residual
from fairseq_plugin.backends.cuda.kernels.linear_residual import linear_with_residual
from fairseq_plugin.backends.cuda.kernels.norm import apply_dropout_add_layer_norm
from fairseq_plugin.backends.cuda.kernels.softmax import softmax_in_place
from fairseq_plugin.backends.cuda.ragged import RaggedBatch, unpack_pairs
from fairseq_plugin.nn.config import TransformerConfig
from fairseq_plugin.nn.ops.linear import Linear
from fairseq_plugin.nn.ops.loss import LossOutput
from fairseq_plugin.nn.transformer.attention import MultiheadAttention
from fairseq_plugin.nn.transformer.layers import TransformerLayer
from fairseq_plugin.nn.transformer.model import Transformer

type RaggedCrossKV = tuple[Tensor, Tensor]  # the source's keys and values [M, 2·D], and its cu_seqlens


class _RaggedAttention(MultiheadAttention):
    def forward(  # type: ignore[override]
        self, x: Tensor, layout: RaggedBatch, cross_kv: RaggedCrossKV | None = None, update_kv_cache: None = None
    ) -> Tensor:
        if cross_kv is None:
            heads = compute_ragged_self_attention(self.qkv(x), layout.cu_seqlens, self.num_heads, layout.causal)
        else:
            heads = compute_ragged_cross_attention(self.query(x), layout.cu_seqlens, *cross_kv, self.num_heads)
        return self.out(heads)


class _IdentityLinear(Linear):
    """Holds the parameters of a GEMM that _FusedLayer runs."""

    def forward(self, x: Tensor) -> Tensor:
        return x


def _get_outer_linears(sublayer: nn.Module) -> list[Linear]:
    """The input projection and the output projection of an attention or a feed-forward network."""
    return [module for name, module in sublayer.named_children() if isinstance(module, Linear) and name != "key_value"]


def _is_plain_relu(config: TransformerConfig) -> bool:
    return config.activation_fn == "relu" and not (config.gated_feed_forward or config.activation_dropout)


class _FusedLayer(TransformerLayer):
    """A post-norm layer that fuses each sublayer's outer GEMMs with the residual connection and the norm."""

    def apply_sublayer(self, sublayer: nn.Module, norm: nn.Module, x: Tensor, *context: object) -> Tensor:
        input_linear, output_linear = _get_outer_linears(sublayer)
        assert isinstance(norm, nn.LayerNorm) and input_linear.bias is not None and output_linear.bias is not None
        if sublayer is self.feed_forward and _is_plain_relu(self.config):
            x, output = feed_forward_with_residual(x, input_linear.weight, input_linear.bias, output_linear.weight)
        else:
            x, projected = linear_with_residual(x, input_linear.weight, input_linear.bias)
            output = F.linear(sublayer(projected, *context), output_linear.weight)
        dropout_p = self.config.dropout if self.training else 0.0
        return apply_dropout_add_layer_norm(x, output, output_linear.bias, norm, dropout_p)


def build_fused_model(network: Transformer, dtype: torch.dtype) -> Transformer:
    """Returns a copy of `network` in `dtype`, for `compute_ragged_loss`."""
    compute_model = copy.deepcopy(network).to(dtype)
    for layer in [module for module in compute_model.modules() if isinstance(module, TransformerLayer)]:
        config = layer.config
        attentions = [module for module in layer.children() if isinstance(module, MultiheadAttention)]
        for attention in attentions:
            attention.__class__ = _RaggedAttention
        if not (config.normalize_before or config.rms_norm or config.no_bias or config.literal_formulas):
            layer.__class__ = _FusedLayer
            for sublayer in (*attentions, layer.feed_forward):
                for linear in _get_outer_linears(sublayer):
                    linear.__class__ = _IdentityLinear
    return compute_model


def _compute_cross_kvs(compute_model: Transformer, hidden_states: Tensor, cu_seqlens: Tensor) -> list[RaggedCrossKV]:
    """Chains the layers' projections of the source, so that their backward GEMMs accumulate its gradient."""
    cross_kvs = []
    for attention in compute_model.decoder.get_cross_attentions():
        linear = attention.key_value
        if linear.bias is None:
            projected = linear(hidden_states)
        else:
            hidden_states, projected = linear_with_residual(hidden_states, linear.weight, linear.bias)
        cross_kvs.append((projected, cu_seqlens))
    return cross_kvs


def compute_ragged_loss(
    compute_model: Transformer, packed_batch: tuple[Tensor, ...], smoothing: float, consistency: float
) -> LossOutput:
    """Computes `Translator.compute_loss` on a fused model, for the output of `pack_pairs` as tensors."""
    source, decoder_input, targets = unpack_pairs(packed_batch)
    if consistency:
        source = source.duplicate_batch()
        decoder_input = decoder_input.duplicate_batch()
        targets = targets.repeat(2)
    # The stacks pass a RaggedBatch through to _RaggedAttention, where they expect a Layout.
    encoder: Any = compute_model.encoder
    decoder: Any = compute_model.decoder
    encoder_output = encoder.run_layers(encoder.embed_inputs(source.tokens, source.positions), source)
    cross_kvs = _compute_cross_kvs(compute_model, encoder_output, source.cu_seqlens)
    embedded = decoder.embed_inputs(decoder_input.tokens, decoder_input.positions)
    hidden_states = decoder.run_layers(embedded, decoder_input, cross_kvs)
    return compute_model.compute_loss_from_hidden_states(
        hidden_states, targets, len(hidden_states), smoothing, consistency, softmax=softmax_in_place
    )
