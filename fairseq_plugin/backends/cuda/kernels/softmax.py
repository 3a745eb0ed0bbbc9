"""The softmax of the loss. A row is read from memory once, where torch's operations read it three times."""

# mypy: disable-error-code="no-untyped-def"
import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_SIZE = 8192
WARP_COUNT = 8


@triton.jit
def _softmax_kernel(logits, logsumexp, vocabulary_size: tl.constexpr, tile_size: tl.constexpr):
    row = logits + tl.program_id(0).to(tl.int64) * vocabulary_size
    row_max = -float("inf")
    row_sum = 0.0
    for start in range(0, vocabulary_size, tile_size):
        columns = start + tl.arange(0, tile_size)
        values = tl.load(row + columns, columns < vocabulary_size, other=-float("inf")).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(values))
        row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(values - new_max))
        row_max = new_max
    row_logsumexp = row_max + tl.log(row_sum)
    tl.store(logsumexp + tl.program_id(0), row_logsumexp)
    for start in range(0, vocabulary_size, tile_size):
        columns = start + tl.arange(0, tile_size)
        values = tl.load(row + columns, columns < vocabulary_size, other=0.0).to(tl.float32)
        tl.store(row + columns, tl.exp(values - row_logsumexp), columns < vocabulary_size)


def softmax_in_place(logits: Tensor) -> Tensor:
    """Replaces the contiguous `logits` [N, V] with their softmax, and returns their logsumexp [N, 1] in fp32."""
    logsumexp = logits.new_empty(len(logits), 1, dtype=torch.float32)
    _softmax_kernel[len(logits),](logits, logsumexp, logits.shape[1], TILE_SIZE, num_warps=WARP_COUNT)
    return logsumexp
