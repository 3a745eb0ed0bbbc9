"""Linear layers, x·Wᵀ + b, as steps of a program: in fp32, or with dynamic int8 quantization."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fairseq_plugin.backends.cpu.runtime.elementwise import BIAS_ROW, WEIGHT_SCALE_ROW, WEIGHT_SUM_ROW, dequantize
from fairseq_plugin.backends.cpu.runtime.executor import Shard
from fairseq_plugin.backends.cpu.runtime.hadamard import build_rotation_factors, rotate_rows
from fairseq_plugin.backends.cpu.runtime.onnx_runtime import SCRATCH_BUFFER_SIZE, create_matmul_session, run_matmul
from fairseq_plugin.backends.cpu.runtime.panel_matmul import (
    INT8_WORD_SIZE,
    PanelLinear,
    allocate_panels,
    emit_quantization,
    is_panel_kernel_preferred,
    unpack_panels,
    write_panels,
)
from fairseq_plugin.backends.cpu.runtime.program import SCRATCH_BUFFER, Program, Sharding, SymbolicTensor, Workspace
from fairseq_plugin.utils.kernels import jit_kernel
from fairseq_plugin.utils.simd import LANES

type LinearOp = Callable[[SymbolicTensor], SymbolicTensor]
type Permutation = np.ndarray | slice

IDENTITY_PERMUTATION = slice(None)
INT8_MAX = 127
OUTPUT_CHUNK_SIZE = 128
MIN_SHARD_BYTES = 1 << 17  # a thread reads fewer weights in about the time that it takes to start
MAX_SHARD_COUNT = 8
SMOOTHING_RIDGE = 0.25  # regularizes the columns whose variance a small sample underestimates


class LinearWeights(NamedTuple):
    """The float32 parameters of x·Wᵀ + b, and the permutations to fold into them."""

    weight: np.ndarray  # [output_dim, input_dim]
    bias: np.ndarray | None = None
    input_order: Permutation = IDENTITY_PERMUTATION  # the op reads x[:, input_order]
    output_order: np.ndarray | None = None  # the op writes y[:, output_order]
    on_copied: Callable[[], object] = lambda: None  # called once `weight` is read, so that its pages can be released

    def get_padded_bias(self) -> np.ndarray:
        """Returns the bias in output order, padded with −∞ to a multiple of LANES."""
        bias = np.zeros(len(self.weight), np.float32) if self.bias is None else self.bias
        if self.output_order is not None:
            bias = bias[self.output_order]
        return np.pad(bias, (0, -len(bias) % LANES), constant_values=-np.inf)

    def iter_output_chunks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yields (output columns, their rows of `weight` in input order), in chunks, to keep temporaries small."""
        for start in range(0, len(self.weight), OUTPUT_CHUNK_SIZE):
            columns = slice(start, min(start + OUTPUT_CHUNK_SIZE, len(self.weight)))
            rows = self.weight[columns if self.output_order is None else self.output_order[columns]]
            yield columns, rows[:, self.input_order]
        self.on_copied()


class PackedLinear(NamedTuple):
    """The weights of a linear layer as its op reads them: permuted, padded to a multiple of LANES, and in panels."""

    panels: np.ndarray  # in the layout of `panel_matmul`
    channel_params: np.ndarray  # for float32, the bias [1, column_count]; for int8, the argument of `dequantize`

    @property
    def column_count(self) -> int:
        return self.channel_params.shape[1]


class InputStatistics(NamedTuple):
    """The mean and the standard deviation of each input column of a linear layer."""

    mean: np.ndarray
    std: np.ndarray


def compute_shard_count(weight_bytes: int) -> int:
    """Returns the number of threads that are worth dividing a matrix of `weight_bytes` among."""
    return max(min(weight_bytes // MIN_SHARD_BYTES, os.process_cpu_count() or 1, MAX_SHARD_COUNT), 1)


def pack_float_linear(weights: LinearWeights, dtype: type[np.generic] = np.float32) -> PackedLinear:
    """A `dtype` of uint16 truncates the weights to bfloat16."""
    bias = weights.get_padded_bias()
    panels = allocate_panels(weights.weight.shape[1], len(bias), dtype)
    for columns, chunk in weights.iter_output_chunks():
        write_panels(panels, columns.start, chunk)
    return PackedLinear(panels, bias[None])


def build_float_linear(weights: LinearWeights) -> LinearOp:
    """Returns an op that emits the layer in fp32. Its output is padded with −∞ to a multiple of LANES columns."""
    return build_packed_linear(pack_float_linear(weights))


def build_sharded_float_linear(weights: LinearWeights) -> LinearOp:
    """Like `build_float_linear`, for a language model, whose decoding steps are bound by memory bandwidth.

    Threads can divide its columns. A matrix that is exact in bfloat16 is stored in 16 bits, which changes no result.
    """
    is_bf16 = not np.bitwise_or.reduce(weights.weight.view(np.uint32), axis=None) & 0xFFFF
    packed = pack_float_linear(weights, np.uint16 if is_bf16 else np.float32)
    return PanelLinear(*packed, compute_shard_count(packed.panels.nbytes))


def _quantize_weights(
    weights: LinearWeights, weight_max: int, transform: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> PackedLinear:
    """Quantizes transform(rows of W)."""
    bias = weights.get_padded_bias()
    channel_params = np.zeros((3, len(bias)), np.float32)
    channel_params[BIAS_ROW] = bias
    panels = allocate_panels(weights.weight.shape[1], len(bias), np.int8)
    for columns, chunk in weights.iter_output_chunks():
        chunk = transform(chunk)
        scales = np.abs(chunk).max(1).clip(min=1e-30) / weight_max
        quantized_chunk = np.rint(chunk / scales[:, None])
        write_panels(panels, columns.start, quantized_chunk.astype(np.int8))
        channel_params[WEIGHT_SCALE_ROW, columns] = scales
        channel_params[WEIGHT_SUM_ROW, columns] = quantized_chunk.sum(1)
    return PackedLinear(panels, channel_params)


def pack_int8_linear(weights: LinearWeights, weight_max: int = 0) -> PackedLinear:
    """Quantizes each output channel symmetrically to ±`weight_max`, which defaults to `detect_int8_weight_max()`."""
    return _quantize_weights(weights, weight_max or detect_int8_weight_max())


def adapt_int8_weights(packed: PackedLinear) -> PackedLinear:
    """Returns weights that this CPU's GEMM does not saturate on. Those of another CPU may need to be requantized."""
    panels = packed.panels
    if panels.dtype != np.int8 or (weight_max := detect_int8_weight_max()) == INT8_MAX:
        return packed
    if -weight_max <= panels.min() and panels.max() <= weight_max:
        return packed
    panels = (panels + (panels < 0)) >> 1  # halves toward zero, which equals rint(panels · 63 / 127)
    channel_params = packed.channel_params.copy()
    channel_params[WEIGHT_SCALE_ROW] *= INT8_MAX / weight_max
    channel_params[WEIGHT_SUM_ROW] = panels.sum(1, np.int32).reshape(-1, INT8_WORD_SIZE).sum(1)[: packed.column_count]
    return PackedLinear(panels, channel_params)


def build_int8_linear(weights: LinearWeights, weight_max: int = 0) -> LinearOp:
    """Like `build_float_linear`, in int8. The input is quantized asymmetrically for each row, at run time."""
    return build_packed_linear(pack_int8_linear(weights, weight_max))


def build_packed_linear(packed: PackedLinear) -> LinearOp:
    """Returns the op of `packed`: a PanelLinear, which reads it in place, or an ONNX Runtime session with a copy."""
    if is_panel_kernel_preferred(packed.panels.dtype):
        return PanelLinear(*packed)
    channel_params, column_count = packed.channel_params, packed.column_count
    matrix = unpack_panels(packed.panels, column_count)
    if matrix.dtype == np.float32:
        handles = create_matmul_session(matrix, channel_params[0] if channel_params.any() else None)
        return lambda x: x.emit_op(run_matmul, handles, SCRATCH_BUFFER, column_count=column_count)
    handles = create_matmul_session(matrix)

    def emit_linear(x: SymbolicTensor) -> SymbolicTensor:
        quantized, quant_params = emit_quantization(x)
        y = quantized.emit_op(run_matmul, handles, SCRATCH_BUFFER, column_count=column_count)
        x.program.emit_call(dequantize, y, quant_params, channel_params, 0, y)
        return y

    return emit_linear


@jit_kernel
def run_sharded_int8_matmul(
    quantized: np.ndarray,
    quant_params: np.ndarray,
    handles: np.ndarray,
    boundaries: np.ndarray,
    channel_params: np.ndarray,
    scratch: np.ndarray,
    buffer: np.ndarray,
    shard: Shard,
    y: np.ndarray,
) -> None:
    """Runs and dequantizes the shard's sessions. That of `handles[i]` has the columns from `boundaries[i]` to the next.

    `buffer` is scratch space with the shape of `y`.
    """
    shard_index, shard_count = shard
    row_count = len(y)
    for session in range(shard_index, len(handles), shard_count):
        start, end = boundaries[session], boundaries[session + 1]
        accumulators = buffer.reshape(buffer.size)[row_count * start : row_count * end].reshape(row_count, end - start)
        run_matmul(quantized, handles[session], scratch[shard_index * SCRATCH_BUFFER_SIZE :], accumulators)
        dequantize(accumulators, quant_params, channel_params, start, y)


def _compute_smoothing_scales(weight: np.ndarray, input_std: np.ndarray) -> np.ndarray:
    """Returns the s that minimizes ‖x ⊙ s‖·‖W / s‖, to which the error of a rotated product is proportional."""
    weight_energy, input_energy = (
        energy + SMOOTHING_RIDGE * np.median(energy) + 1e-6 * energy.mean() + 1e-12
        for energy in (np.einsum("ij,ij->j", weight, weight), input_std**2)
    )
    return (weight_energy / input_energy) ** 0.25


def build_rotated_int8_linear(weights: LinearWeights, statistics: InputStatistics | None = None) -> LinearOp:
    """Like `build_int8_linear`, for a language model: it tolerates outliers, and threads can divide its columns.

    The input is centered and scaled by its `statistics`, and rotated. The weights and the bias undo all three.
    """
    input_dim = weights.weight.shape[1]
    zeros = np.zeros(input_dim, np.float32)
    offsets, scales = zeros, zeros + 1
    if statistics is not None:
        offsets = statistics.mean[weights.input_order]
        scales = _compute_smoothing_scales(weights.weight, statistics.std)[weights.input_order]
        mean_output = np.einsum("ij,j->i", weights.weight, statistics.mean)
        weights = weights._replace(bias=mean_output if weights.bias is None else weights.bias + mean_output)
    factors = build_rotation_factors(input_dim)
    input_transform = np.stack([offsets, factors * scales])
    weight_transform = np.stack([zeros, factors / scales])
    rotation = Workspace(Program(input_dim, lambda x: x.emit_op(rotate_rows, weight_transform)), OUTPUT_CHUNK_SIZE)
    packed = _quantize_weights(weights, detect_int8_weight_max(), rotation.run)
    multiply = _build_sharded_int8_linear(packed)
    return lambda x: multiply(x.emit_op(rotate_rows, input_transform))


def _build_sharded_int8_linear(packed: PackedLinear) -> LinearOp:
    channel_params, column_count = packed.channel_params, packed.column_count
    shard_count = min(compute_shard_count(packed.panels.nbytes), column_count // LANES)
    if is_panel_kernel_preferred(packed.panels.dtype):
        return PanelLinear(*packed, shard_count)
    matrix = unpack_panels(packed.panels, column_count)
    boundaries = np.arange(shard_count + 1) * (column_count // LANES) // shard_count * LANES
    sessions = [create_matmul_session(matrix[:, start:end]) for start, end in itertools.pairwise(boundaries)]
    handles = np.stack(sessions)

    def emit_linear(x: SymbolicTensor) -> SymbolicTensor:
        for session in sessions:
            x.program.add_argument(session)  # keeps it alive, since `handles` is a copy
        quantized, quant_params = emit_quantization(x)
        buffer = SymbolicTensor(x.program, column_count)
        arguments = quant_params, handles, boundaries, channel_params, SCRATCH_BUFFER, buffer, Sharding(shard_count)
        return quantized.emit_op(run_sharded_int8_matmul, *arguments, column_count=column_count)

    return emit_linear


@functools.cache
def detect_int8_weight_max() -> int:
    """Returns 127, or 63 if this CPU's int8 GEMM saturates: without VNNI, x86 adds pairs of products in 16 bits."""
    if is_panel_kernel_preferred(np.int8):
        return INT8_MAX
    weights = LinearWeights(np.ones((LANES, LANES), np.float32))
    program = Program(LANES, build_int8_linear(weights, weight_max=INT8_MAX))
    sums = Workspace(program, LANES).run(1 - np.eye(LANES, dtype=np.float32))
    return INT8_MAX if np.allclose(sums, LANES - 1) else INT8_MAX // 2
