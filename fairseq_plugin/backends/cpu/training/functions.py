"""The training kernels as autograd functions, divided among torch's threads."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fairseq_plugin.backends.cpu.training import attention_kernels, norm_kernels
from fairseq_plugin.nn.ops import AutogradContext
from fairseq_plugin.utils.simd import LANES
from fairseq_plugin.utils.threads import map_on_torch_threads


def _map_ranges[Result](function: Callable[[int, int], Result], count: int) -> list[Result]:
    """Calls `function(start, end)` for one part of range(count) on each thread."""
    step = max(-(-count // torch.get_num_threads()), 1)
    return map_on_torch_threads(lambda start: function(start, min(start + step, count)), range(0, count, step))


def _to_arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().numpy() for tensor in tensors]


class AttentionShape(NamedTuple):
    query_starts: np.ndarray  # [B + 1]: each sequence's first row, and the end of the last
    key_starts: np.ndarray
    bias_indices: np.ndarray  # [N]: each query's index in its padded sequence
    is_causal: bool
    num_heads: int
    num_kv_heads: int
    head_dim: int

    def view_heads(self, rows: Tensor) -> np.ndarray:
        return rows.detach().numpy().reshape(len(rows), -1, self.head_dim)

    def view_bias(self, bias: Tensor | None) -> np.ndarray:
        return np.empty((0, 0, 0, 0), np.float32) if bias is None else bias.detach().contiguous().numpy()

    def split_projections(self, projected: Tensor, source: Tensor | None) -> tuple[np.ndarray, ...]:
        """Returns Q, K and V as views. K and V are the last columns of `source`, or if it is None of `projected`."""
        key_and_value = self.view_heads(projected if source is None else source)[:, -2 * self.num_kv_heads :]
        query = self.view_heads(projected)[:, : self.num_heads]
        return query, key_and_value[:, : self.num_kv_heads], key_and_value[:, self.num_kv_heads :]


def _allocate_rows(like: Tensor, column_count: int, starts: np.ndarray) -> Tensor:
    """The kernels write only the rows of tokens, so the padding rows after them are zeroed."""
    rows = like.new_empty(len(like), column_count)
    rows.numpy()[starts[-1] :] = 0
    return rows


class RaggedAttention(torch.autograd.Function):
    """Maps contiguous projections, as `AttentionShape.split_projections` reads them, to the merged heads [N, H·d].

    Self-attention may have a `bias` [B, H, T, T], which is added to the scores.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext, projected: Tensor, source: Tensor | None, bias: Tensor | None, shape: AttentionShape
    ) -> Tensor:
        query_starts, key_starts, bias_indices, is_causal, num_heads, _, head_dim = ctx.shape = shape
        ctx.bias_shape = None if bias is None else bias.shape
        bias_array = shape.view_bias(bias)
        max_key_count = int(np.diff(key_starts).max())
        weights = projected.new_empty(len(projected), num_heads, max_key_count + -max_key_count % LANES)
        out = _allocate_rows(projected, num_heads * head_dim, query_starts)
        arrays = *shape.split_projections(projected, source), weights.numpy(), shape.view_heads(out)
        _map_ranges(
            lambda start, end: attention_kernels.compute_forward(
                query_starts[start : end + 1],
                key_starts[start : end + 1],
                is_causal,
                bias_array[start:end],
                bias_indices,
                *arrays,
            ),
            len(query_starts) - 1,
        )
        ctx.save_for_backward(projected, source, weights)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        projected, source, weights = ctx.saved_tensors
        shape = ctx.shape
        grad_projected = _allocate_rows(projected, projected.shape[1], shape.query_starts)
        grad_source = None if source is None else _allocate_rows(source, source.shape[1], shape.key_starts)
        arrays = *shape.split_projections(projected, source), weights.numpy(), shape.view_heads(grad.contiguous())
        grad_bias = grad.new_zeros(ctx.bias_shape) if ctx.needs_input_grad[2] else None
        grad_bias_array = shape.view_bias(grad_bias)
        arrays += shape.split_projections(grad_projected, grad_source)
        _map_ranges(
            lambda start, end: attention_kernels.compute_backward(
                shape.query_starts[start : end + 1],
                shape.key_starts[start : end + 1],
                grad_bias_array[start:end],
                shape.bias_indices,
                *arrays,
            ),
            len(shape.query_starts) - 1,
        )
        return grad_projected, grad_source, grad_bias, None


def _sample_seed() -> int:
    """Draws from torch's generator, whose state resuming and activation checkpointing restore."""
    return int(torch.randint(1 << 62, ()))


class DropoutAddNorm(torch.autograd.Function):
    """LayerNorm(residual + Dropout(x)), for `residual` and `x` [N, D]."""

    @staticmethod
    def forward(
        ctx: AutogradContext, residual: Tensor, x: Tensor, gain: Tensor, bias: Tensor, eps: float, dropout_p: float
    ) -> Tensor:
        seed = _sample_seed() if dropout_p else 0
        ctx.dropout_arguments = seed, dropout_p
        saved = torch.stack([gain, bias]), x.new_empty(x.shape), x.new_empty(len(x))
        out = x.new_empty(x.shape)
        arrays = _to_arrays(residual.contiguous(), x.contiguous(), *saved, out)
        _map_ranges(
            lambda start, end: norm_kernels.compute_add_norm_forward(start, end, seed, dropout_p, eps, *arrays), len(x)
        )
        ctx.save_for_backward(*saved)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = grad.new_empty(grad.shape), grad.new_empty(grad.shape)
        arguments = *ctx.dropout_arguments, *_to_arrays(grad.contiguous(), *ctx.saved_tensors, *gradients)
        parts = _map_ranges(
            lambda start, end: norm_kernels.compute_add_norm_backward(start, end, *arguments), len(grad)
        )
        grad_gain, grad_bias = map(torch.from_numpy, sum(parts, np.zeros((2, grad.shape[1]), np.float32)))
        return *gradients, grad_gain, grad_bias, None, None


def _apply_dropout(x: Tensor, residual: Tensor, seed: int, dropout_p: float) -> Tensor:
    out = x.new_empty(x.shape)
    arrays = _to_arrays(x.contiguous(), residual.contiguous(), out)
    _map_ranges(lambda start, end: norm_kernels.apply_dropout(start, end, seed, dropout_p, *arrays), len(x))
    return out


class DropoutAdd(torch.autograd.Function):
    """residual + Dropout(x), for `residual` and `x` [N, D]. It saves no tensor for the backward pass."""

    @staticmethod
    def forward(ctx: AutogradContext, residual: Tensor, x: Tensor, dropout_p: float) -> Tensor:
        ctx.dropout_arguments = _sample_seed(), dropout_p
        return _apply_dropout(x, residual, *ctx.dropout_arguments)

    @staticmethod
    @once_differentiable
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, _apply_dropout(grad, grad[:0], *ctx.dropout_arguments), None


class RmsNorm(torch.autograd.Function):
    """gain ⊙ x / √(mean(x²) + eps), for `x` [N, D]."""

    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        saved = x.contiguous(), gain.detach()[None], x.new_empty(len(x))
        out = x.new_empty(x.shape)
        arrays = _to_arrays(*saved, out)
        _map_ranges(lambda start, end: norm_kernels.compute_rms_norm_forward(start, end, eps, *arrays), len(x))
        ctx.save_for_backward(*saved)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = grad.new_empty(grad.shape)
        arrays = _to_arrays(grad.contiguous(), *ctx.saved_tensors, grad_x)
        parts = _map_ranges(lambda start, end: norm_kernels.compute_rms_norm_backward(start, end, *arrays), len(grad))
        return grad_x, torch.from_numpy(sum(parts, np.zeros((1, grad.shape[1]), np.float32))[0]), None
