"""The sum of each column, which is the gradient of a bias. torch's own reduction leaves most of a GPU idle."""

# mypy: disable-error-code="no-untyped-def"
import torch
import triton
import triton.language as tl
from torch import Tensor

from fairseq_plugin.backends.cuda.kernels.launch import ceil_div

# Tiles are (rows, columns).
PARTIAL_SUM_TILE = 32, 128
FINAL_SUM_TILE = 256, 16
PROGRAM_COUNT = 528


@triton.jit(do_not_specialize=["row_count"])
def _column_sum_kernel(values, sums, row_count, column_count, tile: tl.constexpr):
    """Writes one row of `sums` for each program along the grid's second axis."""
    columns = tl.program_id(0) * tile[1] + tl.arange(0, tile[1])
    accumulator = tl.zeros([tile[0], tile[1]], tl.float32)
    for start in range(tl.program_id(1) * tile[0], row_count, tl.num_programs(1) * tile[0]):
        rows = start + tl.arange(0, tile[0])[:, None]
        offsets = rows.to(tl.int64) * column_count + columns[None, :]
        accumulator += tl.load(values + offsets, (rows < row_count) & (columns[None, :] < column_count), other=0.0)
    tl.store(sums + tl.program_id(1) * column_count + columns, tl.sum(accumulator, 0), columns < column_count)


def reduce_partial_sums(partial_sums: Tensor, dtype: torch.dtype) -> Tensor:
    """Adds up the rows of `partial_sums` [programs, columns], which another kernel's programs wrote."""
    row_count, column_count = partial_sums.shape
    sums = partial_sums.new_empty(column_count, dtype=dtype)
    tile = tuple(map(tl.constexpr, FINAL_SUM_TILE))
    _column_sum_kernel[ceil_div(column_count, FINAL_SUM_TILE[1]), 1](partial_sums, sums, row_count, column_count, tile)
    return sums


def compute_bias_gradient(grad: Tensor) -> Tensor:
    """Returns the column sums of the contiguous `grad` [N, outputs]."""
    row_count, column_count = grad.shape
    column_programs = ceil_div(column_count, PARTIAL_SUM_TILE[1])
    row_programs = min(ceil_div(row_count, PARTIAL_SUM_TILE[0]), ceil_div(PROGRAM_COUNT, column_programs))
    partial_sums = grad.new_empty(row_programs, column_count, dtype=torch.float32)
    tile = tuple(map(tl.constexpr, PARTIAL_SUM_TILE))
    _column_sum_kernel[column_programs, row_programs](grad, partial_sums, row_count, column_count, tile)
    return reduce_partial_sums(partial_sums, grad.dtype)
