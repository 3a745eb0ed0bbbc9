"""LayerNorm(x + dropout(y + y_bias)) in one kernel, and its gradients in another.

In the kernels, `tile` is (rows, embed_dim, embed_dim padded to a power of 2).
"""

# mypy: disable-error-code="no-untyped-def"
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from fairseq_plugin.backends.cuda.kernels.column_sum import reduce_partial_sums
from fairseq_plugin.backends.cuda.kernels.launch import ceil_div, round_up_to_power_of_two

MAX_WARP_COUNT = 16
BACKWARD_PROGRAM_COUNT = 1584  # each writes partial sums of the gradients of the three vectors


@triton.jit
def _draw_uniform(offsets, seed):
    """A number in [0, 1) for each offset, by MurmurHash3's finalizer. Triton's generator is slower than the loads."""
    bits = offsets.to(tl.uint32) * 0x9E3779B1 + tl.load(seed).to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return (bits >> 8).to(tl.float32) * 2.0**-24


@triton.jit
def _load_vector(base, tile: tl.constexpr):
    columns = tl.arange(0, tile[2])[None, :]
    return tl.load(base + columns, columns < tile[1], other=0.0).to(tl.float32)


@triton.jit
def _normalize_tile(x, y, y_bias, seed, start, row_count, dropout_p, eps, tile: tl.constexpr):
    """A tile's offsets and mask, its dropout factors, its normalized values, and 1 / standard deviation."""
    rows = start + tl.arange(0, tile[0])[:, None]
    columns = tl.arange(0, tile[2])[None, :]
    offsets = rows.to(tl.int64) * tile[1] + columns
    mask = (rows < row_count) & (columns < tile[1])
    dropout_factors = tl.where(_draw_uniform(offsets, seed) >= dropout_p, 1 / (1 - dropout_p), 0.0)
    residual = tl.load(x + offsets, mask, other=0.0)
    summed = residual + dropout_factors * (tl.load(y + offsets, mask, other=0.0) + _load_vector(y_bias, tile))
    centered = tl.where(mask, summed - tl.sum(summed, 1)[:, None] / tile[1], 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1)[:, None] / tile[1] + eps)
    return offsets, mask, dropout_factors, centered * inverse_std, inverse_std


@triton.jit(do_not_specialize=["row_count"])
def _forward_kernel(x, y, y_bias, gamma, beta, seed, out, row_count, dropout_p, eps, tile: tl.constexpr):
    start = tl.program_id(0) * tile[0]
    offsets, mask, _, normalized, _ = _normalize_tile(x, y, y_bias, seed, start, row_count, dropout_p, eps, tile)
    tl.store(out + offsets, normalized * _load_vector(gamma, tile) + _load_vector(beta, tile), mask)


@triton.jit(do_not_specialize=["row_count"])
def _backward_kernel(
    x, y, y_bias, gamma, seed, grad_out, grad_x, grad_y, partial_sums, row_count, dropout_p, eps, tile: tl.constexpr
):
    grad_y_bias = tl.zeros([tile[0], tile[2]], tl.float32)
    grad_gamma = grad_y_bias
    grad_beta = grad_y_bias
    for start in range(tl.program_id(0) * tile[0], row_count, tl.num_programs(0) * tile[0]):
        offsets, mask, dropout_factors, normalized, inverse_std = _normalize_tile(
            x, y, y_bias, seed, start, row_count, dropout_p, eps, tile
        )
        grad = tl.load(grad_out + offsets, mask, other=0.0).to(tl.float32)
        grad_normalized = grad * _load_vector(gamma, tile)
        projection = tl.sum(grad_normalized, 1)[:, None] + normalized * tl.sum(grad_normalized * normalized, 1)[:, None]
        grad_sum = (grad_normalized - projection / tile[1]) * inverse_std
        tl.store(grad_x + offsets, grad_sum, mask)
        tl.store(grad_y + offsets, grad_sum * dropout_factors, mask)
        grad_y_bias += grad_sum * dropout_factors
        grad_gamma += grad * normalized
        grad_beta += grad
    columns = tl.arange(0, tile[2])
    partial_sums += tl.program_id(0) * 3 * tile[1] + columns
    tl.store(partial_sums, tl.sum(grad_y_bias, 0), columns < tile[1])
    tl.store(partial_sums + tile[1], tl.sum(grad_gamma, 0), columns < tile[1])
    tl.store(partial_sums + 2 * tile[1], tl.sum(grad_beta, 0), columns < tile[1])


class _Tiling(NamedTuple):
    tile_count: int
    tile: tuple[tl.constexpr, ...]
    warp_count: int


def _plan_tiling(x: Tensor, elements_per_tile: int, elements_per_warp: int) -> _Tiling:
    row_count, embed_dim = x.shape
    padded_dim = round_up_to_power_of_two(embed_dim)
    tile_rows = max(elements_per_tile // padded_dim, 1)
    tile = tuple(map(tl.constexpr, (tile_rows, embed_dim, padded_dim)))
    warp_count = min(tile_rows * padded_dim // elements_per_warp, MAX_WARP_COUNT)
    return _Tiling(ceil_div(row_count, tile_rows), tile, warp_count)


class _DropoutAddLayerNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, y_bias: Tensor, gamma: Tensor, beta: Tensor, dropout_p: float, eps: float
    ) -> Tensor:
        out = torch.empty_like(x)
        seed = torch.randint(1 << 32, (), device=x.device)
        tile_count, tile, warp_count = _plan_tiling(x, elements_per_tile=2048, elements_per_warp=256)
        tensors = x, y, y_bias, gamma, beta, seed, out
        _forward_kernel[tile_count,](*tensors, len(x), dropout_p, eps, tile, num_warps=warp_count)
        ctx.dropout_p = dropout_p
        ctx.eps = eps
        ctx.save_for_backward(x, y, y_bias, gamma, seed)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tile_count, tile, warp_count = _plan_tiling(grad, elements_per_tile=512, elements_per_warp=512)
        program_count = min(tile_count, BACKWARD_PROGRAM_COUNT)
        grad_x = grad.new_empty(grad.shape)
        grad_y = grad.new_empty(grad.shape)
        partial_sums = grad.new_empty(program_count, 3, grad.shape[1], dtype=torch.float32)
        tensors = *ctx.saved_tensors, grad.contiguous(), grad_x, grad_y, partial_sums
        _backward_kernel[program_count,](*tensors, len(grad), ctx.dropout_p, ctx.eps, tile, num_warps=warp_count)
        return grad_x, grad_y, *reduce_partial_sums(partial_sums.flatten(1), grad.dtype).chunk(3), None, None


def apply_dropout_add_layer_norm(x: Tensor, y: Tensor, y_bias: Tensor, norm: nn.LayerNorm, dropout_p: float) -> Tensor:
    """Returns norm(x + dropout(y + y_bias, dropout_p)), for contiguous `x` and `y` [N, D]."""
    return _DropoutAddLayerNormFunction.apply(x, y, y_bias, norm.weight, norm.bias, float(dropout_p), norm.eps)
