"""softmax(QKᵀ/√d)·V on variable-length sequences that are packed end to end, with no padding and no mask.

This is FlashAttention (Dao et al., 2022), with tiles as small as a sentence. `cu_seqlens` [B + 1] holds the first row
of each sequence, and the end of the last. In the kernels, `tile` is (rows, head_dim, head_dim padded to a power of 2).
"""

# mypy: disable-error-code="no-untyped-def"
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairseq_plugin.backends.cuda.kernels.launch import build_register_options, round_up_to_power_of_two

TILE_ROWS = 16
FORWARD_MAX_REGISTERS = 128
BACKWARD_MAX_REGISTERS = 168


@triton.jit
def _compute_tile_pointers(base, stride, start, end, tile: tl.constexpr):
    """The pointers to one head's values in the tile of rows from `start`, and the mask of those before `end`."""
    rows = tl.arange(0, tile[0])[:, None]
    columns = tl.arange(0, tile[2])[None, :]
    pointers = base + tl.cast(start, tl.int64) * stride + (rows * stride + columns)
    return pointers, (rows < end - start) & (columns < tile[1])


@triton.jit
def _load_tile(base, stride, start, end, tile: tl.constexpr):
    pointers, mask = _compute_tile_pointers(base, stride, start, end, tile)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def _store_tile(values, base, stride, start, end, tile: tl.constexpr):
    pointers, mask = _compute_tile_pointers(base, stride, start, end, tile)
    tl.store(pointers, values, mask)


@triton.jit
def _compute_scores(query, key, query_row, key_row, key_end, causal, tile: tl.constexpr):
    query_rows = query_row + tl.arange(0, tile[0])[:, None]
    key_rows = key_row + tl.arange(0, tile[0])[None, :]
    is_visible = (key_rows < key_end) & ((key_rows <= query_rows) | (causal == 0))
    return tl.where(is_visible, tl.dot(query, tl.trans(key)) * tile[1] ** -0.5, -float("inf"))


@triton.jit
def _load_sequence_bounds(cu_seqlens, num_heads):
    """Each program has one head of one sequence. In the forward pass, several programs split a long sequence."""
    sequence_index = tl.program_id(0) // num_heads
    return tl.load(cu_seqlens + sequence_index), tl.load(cu_seqlens + sequence_index + 1)


@triton.jit(do_not_specialize=["num_heads", "causal"])
def _forward_kernel(
    q, k, v, out, logsumexp,
    cu_seqlens_q, cu_seqlens_k, q_stride, k_stride, out_stride, num_heads, causal, tile: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) % num_heads
    offset = head * tile[1]
    q, k, v, out = q + offset, k + offset, v + offset, out + offset
    q_start, q_end = _load_sequence_bounds(cu_seqlens_q, num_heads)
    k_start, k_end = _load_sequence_bounds(cu_seqlens_k, num_heads)
    for q_row in range(q_start + tl.program_id(1) * tile[0], q_end, tl.num_programs(1) * tile[0]):
        query = _load_tile(q, q_stride, q_row, q_end, tile)
        row_max = tl.full([tile[0]], -1e30, tl.float32)
        row_sum = tl.zeros([tile[0]], tl.float32)
        accumulator = tl.zeros([tile[0], tile[2]], tl.float32)
        for k_row in range(k_start, tl.where(causal != 0, q_row + 1, k_end), tile[0]):
            key = _load_tile(k, k_stride, k_row, k_end, tile)
            scores = _compute_scores(query, key, q_row, k_row, k_end, causal, tile)
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights = tl.exp(scores - new_max[:, None])
            rescale = tl.exp(row_max - new_max)
            value = _load_tile(v, k_stride, k_row, k_end, tile)
            accumulator = tl.dot(weights.to(query.dtype), value, accumulator * rescale[:, None])
            row_max = new_max
            row_sum = row_sum * rescale + tl.sum(weights, 1)
        row_sum = tl.maximum(row_sum, 1.0)  # it is 0 for a sequence with no keys, and otherwise at least 1
        _store_tile(accumulator / row_sum[:, None], out, out_stride, q_row, q_end, tile)
        rows = q_row + tl.arange(0, tile[0])
        tl.store(logsumexp + rows * num_heads + head, row_max + tl.log(row_sum), rows < q_end)


@triton.jit(do_not_specialize=["num_heads", "causal"])
def _backward_kernel(
    q, k, v, out, grad_q, grad_k, grad_v, grad_out, logsumexp,
    cu_seqlens_q, cu_seqlens_k, q_stride, k_stride, out_stride, num_heads, causal, tile: tl.constexpr,
):  # fmt: skip
    """One program has a whole head of a sequence, so no atomic addition is needed and the result is deterministic."""
    head = tl.program_id(0) % num_heads
    offset = head * tile[1]
    q, k, v, out, grad_out = q + offset, k + offset, v + offset, out + offset, grad_out + offset
    logsumexp = logsumexp + head
    q_start, q_end = _load_sequence_bounds(cu_seqlens_q, num_heads)
    k_start, k_end = _load_sequence_bounds(cu_seqlens_k, num_heads)
    # Queries without any key still need their gradient of zero.
    for k_row in range(k_start, tl.where(q_end > q_start, tl.maximum(k_end, k_start + 1), k_end), tile[0]):
        key = _load_tile(k, k_stride, k_row, k_end, tile)
        value = _load_tile(v, k_stride, k_row, k_end, tile)
        grad_key = tl.zeros([tile[0], tile[2]], tl.float32)
        grad_value = tl.zeros([tile[0], tile[2]], tl.float32)
        for q_row in range(tl.where(causal != 0, k_row, q_start), q_end, tile[0]):
            query = _load_tile(q, q_stride, q_row, q_end, tile)
            grad = _load_tile(grad_out, out_stride, q_row, q_end, tile)
            rows = q_row + tl.arange(0, tile[0])
            row_logsumexp = tl.load(logsumexp + rows * num_heads, rows < q_end, other=0.0)[:, None]
            weights = tl.exp(_compute_scores(query, key, q_row, k_row, k_end, causal, tile) - row_logsumexp)
            grad_weights = tl.dot(grad, tl.trans(value))
            if k_end - k_start <= tile[0]:
                delta = tl.sum(weights * grad_weights, 1)
            else:  # the same weighted mean of grad_weights, over the keys of all tiles
                delta = tl.sum(grad.to(tl.float32) * _load_tile(out, out_stride, q_row, q_end, tile).to(tl.float32), 1)
            grad_scores = (weights * (grad_weights - delta[:, None]) * tile[1] ** -0.5).to(grad.dtype)
            grad_query = tl.dot(grad_scores, key)
            if k_row > k_start:
                tl.debug_barrier()  # other threads may have stored the partial sums
                grad_query += _load_tile(grad_q + offset, q_stride, q_row, q_end, tile)
            _store_tile(grad_query, grad_q + offset, q_stride, q_row, q_end, tile)
            grad_key = tl.dot(tl.trans(grad_scores), query, grad_key)
            grad_value = tl.dot(tl.trans(weights.to(grad.dtype)), grad, grad_value)
        _store_tile(grad_key, grad_k + offset, k_stride, k_row, k_end, tile)
        _store_tile(grad_value, grad_v + offset, k_stride, k_row, k_end, tile)


class _AttentionLayout(NamedTuple):
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    num_heads: int
    causal: bool


def _split_qkv(projected: Tensor, cross_kv: Tensor | None) -> tuple[Tensor, ...]:
    return projected.chunk(3, 1) if cross_kv is None else (projected, *cross_kv.chunk(2, 1))


def _launch_kernel(kernel: triton.JITFunction, tensors: tuple[Tensor, ...], layout: _AttentionLayout) -> None:
    query, key, *_ = tensors
    row_count, inner_dim = query.shape
    batch_size = len(layout.cu_seqlens_q) - 1
    head_dim = inner_dim // layout.num_heads
    is_forward = kernel is _forward_kernel
    programs_per_head = max(row_count // (batch_size * TILE_ROWS), 1) if is_forward else 1
    kernel[batch_size * layout.num_heads, programs_per_head](
        *tensors,
        layout.cu_seqlens_q,
        layout.cu_seqlens_k,
        query.stride(0),
        key.stride(0),
        inner_dim,
        layout.num_heads,
        int(layout.causal),
        tuple(map(tl.constexpr, (TILE_ROWS, head_dim, round_up_to_power_of_two(head_dim, 16)))),
        num_warps=1,
        num_stages=1,
        **build_register_options(FORWARD_MAX_REGISTERS if is_forward else BACKWARD_MAX_REGISTERS),
    )


class _RaggedAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, cross_kv: Tensor | None, layout: _AttentionLayout) -> Tensor:
        query, key, value = _split_qkv(projected, cross_kv)
        out = query.new_empty(query.shape)
        logsumexp = query.new_empty(len(query), layout.num_heads, dtype=torch.float32)
        _launch_kernel(_forward_kernel, (query, key, value, out, logsumexp), layout)
        ctx.layout = layout
        ctx.save_for_backward(projected, cross_kv, out, logsumexp)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        projected, cross_kv, out, logsumexp = ctx.saved_tensors
        grads = torch.empty_like(projected), None if cross_kv is None else torch.empty_like(cross_kv)
        tensors = *_split_qkv(projected, cross_kv), out, *_split_qkv(*grads), grad.contiguous(), logsumexp
        _launch_kernel(_backward_kernel, tensors, ctx.layout)
        return *grads, None


def compute_ragged_self_attention(qkv: Tensor, cu_seqlens: Tensor, num_heads: int, causal: bool) -> Tensor:
    """Returns [N, D], from the concatenated queries, keys and values `qkv` [N, 3·D]."""
    return _RaggedAttentionFunction.apply(qkv, None, _AttentionLayout(cu_seqlens, cu_seqlens, num_heads, causal))


def compute_ragged_cross_attention(
    query: Tensor, cu_seqlens: Tensor, cross_kv: Tensor, source_cu_seqlens: Tensor, num_heads: int
) -> Tensor:
    """Returns [N, D], from `query` [N, D] and the source's concatenated keys and values `cross_kv` [M, 2·D]."""
    layout = _AttentionLayout(cu_seqlens, source_cu_seqlens, num_heads, causal=False)
    return _RaggedAttentionFunction.apply(query, cross_kv, layout)
