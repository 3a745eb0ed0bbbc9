"""Implements `panel_tile` as LLVM IR. Importing this module registers it with Numba."""

from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature

from fairseq_plugin.backends.cpu.runtime import panel_tile
from fairseq_plugin.backends.cpu.runtime.elementwise import BIAS_ROW, WEIGHT_SCALE_ROW, WEIGHT_SUM_ROW
from fairseq_plugin.backends.cpu.runtime.target import get_target_features
from fairseq_plugin.utils.simd import LANES
from fairseq_plugin.utils.simd_codegen import (
    FLOAT32_VECTOR,
    FMA_FLAGS,
    INT32_VECTOR,
    IntrinsicDefinition,
    cast_to_vector,
    emit_prefetch,
    implement_intrinsic,
)

_INT64 = ir.IntType(64)
_VECTOR_BYTES = 4 * LANES  # one cache line
_PANEL_VECTOR_COUNT = panel_tile.PANEL_WIDTH // LANES


def _get_tile_shape() -> tuple[int, int]:
    """Returns the number of rows, and of vectors in each, whose accumulators fit in the registers."""
    return (6, _PANEL_VECTOR_COUNT) if "avx512f" in get_target_features() else (3, _PANEL_VECTOR_COUNT // 2)


class _TileEmitter:
    """Emits one call of `multiply_tile`, whose arguments are `args`."""

    def __init__(
        self, context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        self.context = context
        self.builder = builder
        self.x, self.quant_params, self.panels, self.channel_params, self.residual, self.y = (
            context.make_array(signature.args[index])(context, builder, args[index]) for index in range(6)
        )
        self.has_relu, self.panel, self.row, self.row_count, self.prefetch_address, self.prefetch_stride = args[6:]
        self.dtype = signature.args[2].dtype

    def _get_pointer(self, array: cgutils.Structure, row: ir.Value, offset: ir.Value, value_type: ir.Type) -> ir.Value:
        """The address of the `offset`-th element of `value_type` in array[row]."""
        builder = self.builder
        row_offset = builder.mul(row, builder.extract_value(array.strides, 0))
        row_start = builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [row_offset])
        return builder.gep(builder.bitcast(row_start, value_type.as_pointer()), [offset])

    def _get_vector_pointer(self, array: cgutils.Structure, row: ir.Value, column: ir.Value) -> ir.Value:
        return self.builder.bitcast(self._get_pointer(array, row, column, ir.FloatType()), FLOAT32_VECTOR.as_pointer())

    def _load_vector(self, array: cgutils.Structure, row: ir.Value, column: ir.Value) -> ir.Value:
        return self.builder.load(self._get_vector_pointer(array, row, column), align=1)

    def _load_broadcast(self, array: cgutils.Structure, row: ir.Value, column: ir.Value) -> ir.Value:
        """Loads the `column`-th 32-bit word of array[row] into every lane."""
        word = self.builder.load(self._get_pointer(array, row, column, ir.FloatType()), align=1)
        return cast_to_vector(self.context, self.builder, types.float32, word)

    def _load_weights(self, index: ir.Value, vector_indices: range) -> list[ir.Value]:
        """Loads the vectors `vector_indices` of the row `index` of the panel."""
        builder = self.builder
        is_bf16 = self.dtype == types.uint16
        vectors_per_line = 2 if is_bf16 else 1
        first_line = builder.mul(index, _INT64(_PANEL_VECTOR_COUNT // vectors_per_line))
        first_stream_address = builder.add(self.prefetch_address, builder.mul(index, self.prefetch_stride))
        stream_bytes = builder.mul(builder.extract_value(self.panels.shape, 1), _INT64(_VECTOR_BYTES))
        vectors: list[ir.Value] = []
        for vector_index in vector_indices[::vectors_per_line]:
            line = _INT64(vector_index // vectors_per_line)
            line_index = builder.add(first_line, line)
            address = builder.add(first_stream_address, builder.mul(line, stream_bytes))
            emit_prefetch(builder, builder.inttoptr(address, cgutils.voidptr_t))
            words = builder.load(self._get_pointer(self.panels, self.panel, line_index, INT32_VECTOR), align=1)
            if is_bf16:
                vectors += builder.shl(words, INT32_VECTOR(16)), builder.and_(words, INT32_VECTOR(-1 << 16))
            else:
                vectors.append(words)
        return [builder.bitcast(vector, FLOAT32_VECTOR) for vector in vectors]

    def _multiply_add(self, left: ir.Value, right: ir.Value, addend: ir.Value) -> ir.Value:
        return self.builder.fadd(self.builder.fmul(left, right, flags=FMA_FLAGS), addend, flags=FMA_FLAGS)

    def _accumulate(self, sums: ir.Value, inputs: ir.Value, weights: ir.Value) -> ir.Value:
        """In int8, each lane adds the dot product of four uint8 `inputs` and four int8 `weights` to an int32."""
        builder = self.builder
        if self.dtype != types.int8:
            return self._multiply_add(inputs, weights, sums)
        function_type = ir.FunctionType(INT32_VECTOR, [INT32_VECTOR] * 3)
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.avx512.vpdpbusd.512")
        return builder.call(function, [sums, *(builder.bitcast(vector, INT32_VECTOR) for vector in (inputs, weights))])

    def _emit_products(self, rows: list[ir.Value], vector_indices: range) -> list[list[ir.Value]]:
        """Returns the sums of products of each of `rows`, for each of the panel's `vector_indices`."""
        builder = self.builder
        zeros = INT32_VECTOR(0) if self.dtype == types.int8 else FLOAT32_VECTOR(0.0)
        accumulators = [[cgutils.alloca_once_value(builder, zeros) for _ in vector_indices] for _ in rows]
        with cgutils.for_range(builder, builder.extract_value(self.panels.shape, 1)) as loop:
            weights = self._load_weights(loop.index, vector_indices)
            for row, row_accumulators in zip(rows, accumulators, strict=True):
                inputs = self._load_broadcast(self.x, row, loop.index)
                for accumulator, weight in zip(row_accumulators, weights, strict=True):
                    builder.store(self._accumulate(builder.load(accumulator), inputs, weight), accumulator)
        return [list(map(builder.load, row_accumulators)) for row_accumulators in accumulators]

    def _add_biases(self, rows: list[ir.Value], column: ir.Value, sums: list[ir.Value]) -> list[ir.Value]:
        """Converts the `sums` of `rows` to x·Wᵀ + b. The int8 formula is that of `dequantize`."""
        builder = self.builder
        if self.dtype != types.int8:
            biases = self._load_vector(self.channel_params, _INT64(0), column)
            return [builder.fadd(row_sums, biases) for row_sums in sums]
        weight_scales, weight_sums, biases = (
            self._load_vector(self.channel_params, _INT64(row), column)
            for row in (WEIGHT_SCALE_ROW, WEIGHT_SUM_ROW, BIAS_ROW)
        )
        results = []
        for row, row_sums in zip(rows, sums, strict=True):
            offset, scale = (self._load_broadcast(self.quant_params, row, _INT64(index)) for index in range(2))
            products = self._multiply_add(
                builder.sitofp(row_sums, FLOAT32_VECTOR), scale, builder.fmul(weight_sums, offset)
            )
            results.append(self._multiply_add(products, weight_scales, biases))
        return results

    def emit_tile(self, row_count: int, vector_indices: range) -> None:
        builder = self.builder
        rows = [builder.add(self.row, _INT64(index)) for index in range(row_count)]
        first_column = builder.mul(self.panel, _INT64(panel_tile.PANEL_WIDTH))
        columns = [builder.add(first_column, _INT64(index * LANES)) for index in vector_indices]
        for row in rows:
            for column in columns:
                emit_prefetch(builder, self._get_vector_pointer(self.y, row, column))
        sums = self._emit_products(rows, vector_indices)
        has_relu = builder.icmp_signed("!=", self.has_relu, _INT64(0))
        floor = builder.select(has_relu, FLOAT32_VECTOR(0.0), FLOAT32_VECTOR(float("-inf")))
        has_residual = builder.icmp_signed("!=", self.residual.nitems, _INT64(0))
        for index, column in enumerate(columns):
            # The last panel may have unused columns.
            with builder.if_then(builder.icmp_signed("<", column, builder.extract_value(self.y.shape, 1)), True):
                results = self._add_biases(rows, column, [row_sums[index] for row_sums in sums])
                results = [builder.select(builder.fcmp_ordered(">", floor, value), floor, value) for value in results]
                with builder.if_else(has_residual) as branches:
                    for branch, adds_residual in zip(branches, (True, False), strict=True):
                        with branch:
                            for row, value in zip(rows, results, strict=True):
                                if adds_residual:
                                    value = builder.fadd(value, self._load_vector(self.residual, row, column))
                                builder.store(value, self._get_vector_pointer(self.y, row, column), align=1)


@implement_intrinsic(panel_tile.get_tile_row_count)
def _define_tile_row_count(typing_context: Context) -> IntrinsicDefinition:
    return types.int64(), lambda *_: _INT64(_get_tile_shape()[0])


@implement_intrinsic(panel_tile.multiply_tile)
def _define_tile(
    typing_context: Context,
    x: types.Array,
    quant_params: types.Array,
    panels: types.Array,
    channel_params: types.Array,
    residual: types.Array,
    y: types.Array,
    has_relu: types.Type,
    panel: types.Type,
    row: types.Type,
    row_count: types.Type,
    prefetch_address: types.Type,
    prefetch_stride: types.Type,
) -> IntrinsicDefinition:
    def emit_ir(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        emitter = _TileEmitter(context, builder, signature, args)
        max_row_count, vector_count = _get_tile_shape()
        for count in range(1, max_row_count + 1):
            with builder.if_then(builder.icmp_signed("==", emitter.row_count, _INT64(count))):
                for start in range(0, _PANEL_VECTOR_COUNT, vector_count):
                    emitter.emit_tile(count, range(start, start + vector_count))

    return types.void(x, quant_params, panels, channel_params, residual, y, *[types.int64] * 6), emit_ir
