"""A register-tiled matrix multiplication in fp32 or int8, fused with the bias, a ReLU and a residual addition.

The weights are stored in the order in which they are read: in panels of output columns, which threads can divide. A row
of a panel has a 32-bit word for each column, which holds one float32 or four consecutive int8 weights. In bfloat16, a
word holds the weights of the columns i and i + LANES.
"""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from fairseq_plugin.backends.cpu.runtime.elementwise import quantize
from fairseq_plugin.backends.cpu.runtime.executor import Shard
from fairseq_plugin.backends.cpu.runtime.panel_tile import PANEL_WIDTH, get_tile_row_count, multiply_tile
from fairseq_plugin.backends.cpu.runtime.program import CACHE_LINE_BYTES, Sharding, SymbolicTensor, allocate_aligned
from fairseq_plugin.backends.cpu.runtime.target import get_target_features
from fairseq_plugin.utils.kernels import jit_kernel
from fairseq_plugin.utils.simd import LANES

INT8_WORD_SIZE = 4
ROW_BLOCK_BYTES = 192 << 10  # the rows of x that stay in the L2 cache while every panel is read
MIN_BLOCK_ROWS = 96  # amortizes reading the weights
_NO_ROWS = np.empty((0, 0), np.float32)


@functools.cache
def is_panel_kernel_preferred(dtype: DTypeLike) -> bool:
    """Whether `multiply_panels` is faster than ONNX Runtime on this CPU. In int8 it requires AVX-512 VNNI."""
    features = get_target_features()
    if dtype == np.int8:
        return "avx512vnni" in features and "amx-int8" not in features  # ONNX Runtime has an AMX kernel
    return "avx512f" in features


def compute_panel_shape(input_dim: int, column_count: int, dtype: DTypeLike) -> tuple[int, int, int]:
    """Returns the shape of the panels of a matrix, in elements of `dtype`."""
    word_size = INT8_WORD_SIZE if dtype == np.int8 else 1
    return -(-column_count // PANEL_WIDTH), input_dim // word_size, PANEL_WIDTH * word_size


def allocate_panels(input_dim: int, column_count: int, dtype: type[np.generic]) -> np.ndarray:
    return allocate_aligned(*compute_panel_shape(input_dim, column_count, dtype), dtype=dtype)


def write_panels(panels: np.ndarray, start_column: int, weight_rows: np.ndarray) -> None:
    """Writes `weight_rows` [columns, input_dim] from `start_column`, a multiple of PANEL_WIDTH, and pads with zeros.

    `weight_rows` is int8 for int8 panels, and otherwise float32. For bfloat16 panels it is truncated.
    """
    if padding := -len(weight_rows) % PANEL_WIDTH:
        weight_rows = np.pad(weight_rows, ((0, padding), (0, 0)))
    words: np.ndarray = np.ascontiguousarray(weight_rows).view(np.uint32)
    if panels.dtype == np.uint16:
        pairs = words.reshape(-1, 2, LANES, words.shape[1])
        words = pairs[:, 0] >> 16 | pairs[:, 1] & 0xFFFF0000
    panel_words = panels.view(np.uint32)[start_column // PANEL_WIDTH :][: len(weight_rows) // PANEL_WIDTH]
    panel_words[:] = words.reshape(panel_words.mT.shape).mT


def unpack_panels(panels: np.ndarray, column_count: int) -> np.ndarray:
    """Returns the matrix [input_dim, column_count] of float32 or int8 `panels`."""
    words = panels.reshape(*panels.shape[:2], PANEL_WIDTH, -1)
    return words.transpose(1, 3, 0, 2).reshape(-1, len(panels) * PANEL_WIDTH)[:, :column_count]


@jit_kernel
def multiply_panels(
    x: np.ndarray,
    quant_params: np.ndarray,
    panels: np.ndarray,
    channel_params: np.ndarray,
    has_relu: int,
    residual: np.ndarray,
    shard: Shard,
    y: np.ndarray,
) -> None:
    """Computes the shard's columns of y = x·Wᵀ + b, then applies ReLU if `has_relu`, and adds a nonempty `residual`.

    For int8 `panels`, `x` and `quant_params` come from `quantize`, and `channel_params` is that of `dequantize`.
    Otherwise `quant_params` is unused, and `channel_params` is the bias [1, column_count].
    """
    shard_index, shard_count = shard
    tile_rows = get_tile_row_count()
    tile_count = (len(x) + tile_rows - 1) // tile_rows
    block_count = min(x.size * x.itemsize // ROW_BLOCK_BYTES, len(x) // MIN_BLOCK_ROWS) + 1 if len(x) else 0
    end_panel = len(panels) * (shard_index + 1) // shard_count
    for block in range(block_count):
        first_tile, end_tile = tile_count * block // block_count, tile_count * (block + 1) // block_count
        for panel in range(len(panels) * shard_index // shard_count, end_panel):
            # Each tile prefetches its share of the next panel, so that memory is read at a constant rate.
            has_next = panel + 1 < end_panel
            address = np.int64(panels.ctypes.data) + (panel + has_next) * panels.strides[0]
            prefetch_stride = (CACHE_LINE_BYTES - 1) // (end_tile - first_tile) + 1 if has_next else 0
            for row in range(first_tile * tile_rows, end_tile * tile_rows, tile_rows):
                row_count = min(tile_rows, len(x) - row)
                multiply_tile(
                    x, quant_params, panels, channel_params, residual, y,
                    has_relu, panel, row, row_count, address, prefetch_stride,
                )  # fmt: skip
                address += prefetch_stride * panels.shape[1]


def emit_quantization(x: SymbolicTensor) -> tuple[SymbolicTensor, SymbolicTensor]:
    """Returns the two results of `quantize`."""
    quantized = SymbolicTensor(x.program, x.column_count, np.uint8)
    quant_params = SymbolicTensor(x.program, 2)
    x.program.emit_call(quantize, x, quantized, quant_params)
    return quantized, quant_params


@dataclass(frozen=True, eq=False)
class PanelLinear:
    """The op of a linear layer. It reads `panels` in place, on up to `max_shard_count` threads."""

    panels: np.ndarray
    channel_params: np.ndarray
    max_shard_count: int = 1

    def __call__(
        self, x: SymbolicTensor, has_relu: bool = False, residual: SymbolicTensor | None = None
    ) -> SymbolicTensor:
        assert self.panels.shape == compute_panel_shape(x.column_count, self.channel_params.shape[1], self.panels.dtype)
        x, quant_params = emit_quantization(x) if self.panels.dtype == np.int8 else (x, _NO_ROWS)
        arguments = quant_params, self.panels, self.channel_params, int(has_relu), residual or _NO_ROWS
        sharding = Sharding(self.max_shard_count)
        return x.emit_op(multiply_panels, *arguments, sharding, column_count=self.channel_params.shape[1])
