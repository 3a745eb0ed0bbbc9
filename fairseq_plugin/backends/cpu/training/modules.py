"""Subclasses that compute attention, norms and residual connections in fused kernels while gradients are on.

`fuse_modules` gives them only to built-in modules that are verified to compute the standard Transformer.
"""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from fairseq_plugin.backends.cpu.training.functions import (
    AttentionShape,
    DropoutAdd,
    DropoutAddNorm,
    RaggedAttention,
    RmsNorm,
)
from fairseq_plugin.backends.equivalence import require_standard_transformer
from fairseq_plugin.backends.graph import UnsupportedNetworkError
from fairseq_plugin.backends.probe import build_probe_tokens, require_close
from fairseq_plugin.backends.support import (
    ARCHITECTURE_CONFIG_FIELDS,
    INFERENCE_CONFIG_FIELDS,
    open_evaluation_mode,
    require_unmodified_modules,
)
from fairseq_plugin.nn.config import DEFAULT_MODULE_TYPE, MODULE_TYPE_FIELDS
from fairseq_plugin.nn.layout import BatchLayout, MaskOverrideLayout, PackedLayout
from fairseq_plugin.nn.sequence_module import CrossAttentionKV, build_embedding
from fairseq_plugin.nn.transformer.attention import KVCacheUpdate, MultiheadAttention, is_capturing_attention
from fairseq_plugin.nn.transformer.decoder import TransformerDecoder
from fairseq_plugin.nn.transformer.layers import TransformerLayer
from fairseq_plugin.nn.transformer.norms import RMSNorm
from fairseq_plugin.nn.transformer.registry import find_registered_modules
from fairseq_plugin.nn.transformer.stack import TransformerStack
from fairseq_plugin.nn.translator import Translator
from fairseq_plugin.utils.hardware import is_intel_cpu
from fairseq_plugin.utils.simd import LANES

MAX_KEY_COUNT = 128  # torch's blocked kernel is faster on longer sequences


class _PackedCrossKV(NamedTuple):
    rows: Tensor  # [M, 2·G·d]
    layout: PackedLayout


def _is_kernel_input(x: Tensor) -> bool:
    is_training_pass = torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    return is_training_pass and x.is_cpu and x.dtype == torch.float32


def _compute_starts(layout: PackedLayout) -> np.ndarray:
    return np.append(0, layout.non_padding_mask.numpy().sum(1).cumsum())


def _split_bias(layout: BatchLayout) -> tuple[BatchLayout, Tensor | None]:
    """Returns the layout without a relative position bias, and the mask [B, H, T, T] that has the bias, if any."""
    return (layout.layout, layout.mask) if type(layout) is MaskOverrideLayout else (layout, None)


class _FusedAttention(MultiheadAttention):
    def _can_use_kernel(self, x: Tensor, key_layout: BatchLayout) -> bool:
        return (
            _is_kernel_input(x)
            and type(key_layout) is PackedLayout
            and key_layout.non_padding_mask.shape[1] <= MAX_KEY_COUNT
            and self.head_dim % LANES == 0
            and not (self.dropout_p or is_capturing_attention())
        )

    def compute_cross_kv(self, source: Tensor, layout: PackedLayout) -> CrossAttentionKV | _PackedCrossKV:  # type: ignore[override]
        if not self._can_use_kernel(source, layout):
            return super().compute_cross_kv(source, layout)
        return _PackedCrossKV(self._transform_heads(self.key_value(source), layout, 0, self.num_kv_heads), layout)

    def forward(
        self,
        x: Tensor,
        layout: BatchLayout,
        cross_kv: CrossAttentionKV | _PackedCrossKV | None = None,
        update_kv_cache: KVCacheUpdate | None = None,
    ) -> Tensor:
        query_layout, bias = cast(tuple[PackedLayout, Tensor | None], _split_bias(layout))
        if isinstance(cross_kv, _PackedCrossKV):
            projected = self._transform_heads(self.query(x), layout, self.num_heads, 0)
            (source, key_layout), bias = cross_kv, None
        elif cross_kv is None and self._can_use_kernel(x, query_layout):
            projected = self._transform_heads(self.qkv(x), layout, self.num_heads, self.num_kv_heads)
            source, key_layout = None, query_layout
        else:
            return super().forward(x, layout, cross_kv, update_kv_cache)
        starts = _compute_starts(query_layout), _compute_starts(key_layout)
        bias_indices = query_layout.unpad_indices.numpy() % query_layout.non_padding_mask.shape[1]
        shape = AttentionShape(
            *starts, bias_indices, key_layout.causal, self.num_heads, self.num_kv_heads, self.head_dim
        )
        return self.out(RaggedAttention.apply(projected.contiguous(), source, bias, shape))


class _FusedLayer(TransformerLayer):
    def apply_sublayer(self, sublayer: nn.Module, norm: nn.Module, x: Tensor, *args: object) -> Tensor:
        config = self.config
        dropout_p = float(config.dropout) if self.training else 0.0
        has_kernel = dropout_p > 0 if config.normalize_before else type(norm) is nn.LayerNorm and norm.bias is not None
        if not has_kernel or config.embed_dim % LANES or not _is_kernel_input(x):
            return super().apply_sublayer(sublayer, norm, x, *args)
        output = sublayer(norm(x) if config.normalize_before else x, *args)
        output = output.to(x.dtype).expand_as(x)  # the kernels do not broadcast
        if config.normalize_before:
            return DropoutAdd.apply(x, output, dropout_p)
        return DropoutAddNorm.apply(x, output, norm.weight, norm.bias, norm.eps, dropout_p)


class _FusedRMSNorm(RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if self.eps is None or x.shape[-1] % LANES or not _is_kernel_input(x):
            return super().forward(x)
        return RmsNorm.apply(x.flatten(0, -2), self.weight, self.eps).view(x.shape)


FUSED_CLASSES = {MultiheadAttention: _FusedAttention, TransformerLayer: _FusedLayer, RMSNorm: _FusedRMSNorm}


def _compute_probe_states(network: nn.Module) -> Tensor:
    encoder, decoder = getattr(network, "encoder", None), getattr(network, "decoder", None)
    with open_evaluation_mode(network), torch.enable_grad():
        source = encoder and encoder.encode(build_probe_tokens(encoder))
        output = decoder.decode(build_probe_tokens(decoder), source) if decoder else source
    hidden_states, layout = output[:2]  # type: ignore[index]
    return hidden_states[: layout.token_count].detach()


def _require_standard_builtin_modules(network: nn.Module) -> None:
    """A registered class is not traced, so the built-in classes around it are checked in a stack without it."""
    supported_fields = INFERENCE_CONFIG_FIELDS | ARCHITECTURE_CONFIG_FIELDS
    if not (registered_modules := find_registered_modules(network)):
        return require_standard_transformer(network, supported_fields)
    require_unmodified_modules(network, {child for module in registered_modules for child in module.modules()})
    default_types = dict.fromkeys(MODULE_TYPE_FIELDS, DEFAULT_MODULE_TYPE)
    for stack in (module for module in network.modules() if isinstance(module, TransformerStack)):
        if stack.config.layer_type != DEFAULT_MODULE_TYPE:  # it may read the keys and values that it passes on
            raise UnsupportedNetworkError(f"--layer-type {stack.config.layer_type} is not supported")
        config = replace(stack.config, layers=1, module_flags=(), **default_types)  # type: ignore[arg-type]
        with torch.random.fork_rng(devices=[]):
            decoder = TransformerDecoder(config, build_embedding(LANES, config.embed_dim), config.embed_dim, False)
        require_standard_transformer(decoder, supported_fields)


def fuse_modules(network: nn.Module) -> None:
    """Changes the classes of the built-in attentions, layers and norms of `network`, but not its parameters.

    Raises UnsupportedNetworkError, and changes nothing, unless the kernels compute what its modules do.
    """
    _require_standard_builtin_modules(network)
    expected = _compute_probe_states(network)
    original_classes = {module: type(module) for module in network.modules() if type(module) in FUSED_CLASSES}
    for module, module_class in original_classes.items():
        module.__class__ = FUSED_CLASSES[module_class]
    try:
        require_close("the output of the fused kernels", _compute_probe_states(network), expected, 1e-3)
    except UnsupportedNetworkError:
        for module, module_class in original_classes.items():
            module.__class__ = module_class
        raise
    if isinstance(network, Translator) and is_intel_cpu():  # MKL takes any shape, so padding would only add work
        network.pads_batches = False
        for stack in (network.encoder, network.decoder):
            cast(TransformerStack, stack).row_multiple = 1
