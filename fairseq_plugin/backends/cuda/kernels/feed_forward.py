"""The feed-forward network, with its ReLU fused into a GEMM in both the forward and the backward pass."""

# mypy: disable-error-code="no-untyped-def"
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairseq_plugin.backends.cuda.kernels.column_sum import reduce_partial_sums
from fairseq_plugin.backends.cuda.kernels.launch import ceil_div

TILE = 128, 128, 64  # rows, columns, reduction dimension
WARP_COUNT = 4
STAGE_COUNT = 3


@triton.jit(do_not_specialize=["row_count"])
def _relu_backward_kernel(
    grad, weight, hidden, out, partial_sums,
    row_count, embed_dim: tl.constexpr, ffn_dim: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """Writes grad·weight where `hidden` is positive, and its column sums for each tile of rows."""
    column_tile_count = tl.cdiv(ffn_dim, tile[1])
    row_tile = tl.program_id(0) // column_tile_count
    columns = tl.program_id(0) % column_tile_count * tile[1] + tl.arange(0, tile[1])
    rows = (row_tile * tile[0] + tl.arange(0, tile[0])).to(tl.int64)[:, None]
    accumulator = tl.zeros([tile[0], tile[1]], tl.float32)
    for start in range(0, embed_dim, tile[2]):
        features = start + tl.arange(0, tile[2])
        grad_mask = (rows < row_count) & (features[None, :] < embed_dim)
        grad_tile = tl.load(grad + rows * embed_dim + features[None, :], grad_mask, other=0.0)
        weight_mask = (features[:, None] < embed_dim) & (columns[None, :] < ffn_dim)
        weight_tile = tl.load(weight + features[:, None] * ffn_dim + columns[None, :], weight_mask, other=0.0)
        accumulator = tl.dot(grad_tile, weight_tile, accumulator)
    offsets = rows * ffn_dim + columns[None, :]
    mask = (rows < row_count) & (columns[None, :] < ffn_dim)
    grad_hidden = tl.where(tl.load(hidden + offsets, mask, other=0.0) > 0, accumulator.to(out.dtype.element_ty), 0.0)
    tl.store(out + offsets, grad_hidden, mask)
    tl.store(partial_sums + row_tile * ffn_dim + columns, tl.sum(grad_hidden.to(tl.float32), 0), columns < ffn_dim)


def _compute_relu_input_gradient(grad: Tensor, fc2_weight: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradient of the ReLU's input, and partial sums of its columns."""
    row_count, ffn_dim = hidden.shape
    grad_hidden = torch.empty_like(hidden)
    partial_sums = hidden.new_empty(ceil_div(row_count, TILE[0]), ffn_dim, dtype=torch.float32)
    tensors = grad, fc2_weight, hidden, grad_hidden, partial_sums
    sizes = row_count, len(fc2_weight), ffn_dim, tuple(map(tl.constexpr, TILE))
    program_count = len(partial_sums) * ceil_div(ffn_dim, TILE[1])
    _relu_backward_kernel[program_count,](*tensors, *sizes, num_warps=WARP_COUNT, num_stages=STAGE_COUNT)
    return grad_hidden, partial_sums


class _FeedForwardFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, fc1_weight: Tensor, fc1_bias: Tensor, fc2_weight: Tensor) -> tuple[Tensor, Tensor]:
        hidden = torch._addmm_activation(fc1_bias, x, fc1_weight.t())
        ctx.save_for_backward(x, fc1_weight, fc2_weight, hidden)
        return x.view_as(x), hidden @ fc2_weight.t()

    @staticmethod
    def backward(ctx: Any, grad_residual: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
        x, fc1_weight, fc2_weight, hidden = ctx.saved_tensors
        grad_hidden, partial_sums = _compute_relu_input_gradient(grad.contiguous(), fc2_weight, hidden)
        parameter_grads = grad_hidden.t() @ x, reduce_partial_sums(partial_sums, grad.dtype), grad.t() @ hidden
        return grad_residual.addmm_(grad_hidden, fc1_weight), *parameter_grads


def feed_forward_with_residual(
    x: Tensor, fc1_weight: Tensor, fc1_bias: Tensor, fc2_weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the residual `x` [N, D], and ReLU(x·fc1_weightᵀ + fc1_bias)·fc2_weightᵀ.

    The backward pass overwrites the residual's gradient, so nothing else may hold that.
    """
    return _FeedForwardFunction.apply(x, fc1_weight, fc1_bias, fc2_weight)
