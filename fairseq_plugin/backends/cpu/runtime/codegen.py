"""Compiles kernels to C functions with Numba. It is imported only if the object cache lacks one."""

import zlib
from collections.abc import Callable, Sequence

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from fairseq_plugin.backends.cpu.runtime import panel_codegen  # noqa: F401  # it registers its intrinsics
from fairseq_plugin.backends.cpu.runtime.abi import MAX_NDIM, SHARD_TYPE_SIGNATURE, call_c_function, fetch_and_increment
from fairseq_plugin.backends.cpu.runtime.object_cache import CompiledFunction
from fairseq_plugin.utils.kernels import register_pending_kernels
from fairseq_plugin.utils.simd_codegen import IntrinsicDefinition, implement_intrinsic

_INT64 = ir.IntType(64)
_POINTER = types.CPointer(types.int64)


def _parse_type_signature(type_signature: str) -> types.Type:
    if type_signature == SHARD_TYPE_SIGNATURE:
        return types.UniTuple(types.int64, 2)
    dtype_name, ndim = type_signature.split("x")
    dtype = numba.from_dtype(np.dtype(dtype_name))
    return types.Array(dtype, int(ndim), "C") if int(ndim) else dtype


@implement_intrinsic(call_c_function)
def _define_call(typing_context: Context, address: types.Type, arguments: types.BaseTuple) -> IntrinsicDefinition:
    def emit_ir(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        values = [builder.extract_value(args[1], index) for index in range(len(arguments))]
        function_type = ir.FunctionType(_INT64, [_INT64] * len(values))
        return builder.call(builder.inttoptr(args[0], function_type.as_pointer()), values)

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), emit_ir


def _emit_argument(
    context: BaseContext, builder: ir.IRBuilder, argument_type: types.Type, descriptor: ir.Value
) -> ir.Value:
    """Loads an integer, or builds an array view that owns no memory, from a row of the argument table."""
    address_or_value = builder.load(descriptor)
    if not isinstance(argument_type, types.Array):
        return address_or_value
    shape = [builder.load(builder.gep(descriptor, [_INT64(1 + axis)])) for axis in range(argument_type.ndim)]
    itemsize = _INT64(context.get_abi_sizeof(context.get_data_type(argument_type.dtype)))
    strides = [itemsize]
    for size in reversed(shape[1:]):
        strides.insert(0, builder.mul(size, strides[0]))
    array = context.make_array(argument_type)(context, builder)
    data = builder.inttoptr(address_or_value, array.data.type)
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=None)
    return array._getvalue()


@intrinsic(prefer_literal=True)
def _unpack_arguments(
    typing_context: Context,
    argument_table: types.Type,
    argument_indices: types.Type,
    shard: types.Type,
    type_signatures: types.Literal,
) -> IntrinsicDefinition:
    """Returns a step's arguments, as a tuple of arrays, integers and its `shard`."""
    tuple_type = types.Tuple([_parse_type_signature(text) for text in type_signatures.literal_value.split()])

    def emit_ir(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        arguments = []
        for position, argument_type in enumerate(tuple_type):
            argument_index = builder.load(builder.gep(args[1], [_INT64(position)]))
            descriptor = builder.gep(args[0], [builder.mul(argument_index, _INT64(1 + MAX_NDIM))])
            is_shard = argument_type == shard
            arguments.append(args[2] if is_shard else _emit_argument(context, builder, argument_type, descriptor))
        return context.make_tuple(builder, tuple_type, arguments)

    return tuple_type(argument_table, argument_indices, shard, type_signatures), emit_ir


@implement_intrinsic(fetch_and_increment)
def _define_increment(typing_context: Context, pointer: types.Type, index: types.Type) -> IntrinsicDefinition:
    def emit_ir(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.atomic_rmw("add", builder.gep(args[0], [args[1]]), _INT64(1), "monotonic")

    return types.int64(pointer, types.int64), emit_ir


def _compile_c_function(function: Callable[..., object], signature: Signature) -> CompiledFunction:
    register_pending_kernels()
    c_function = numba.cfunc(signature, error_model="numpy")(function)
    library = c_function._library
    module = llvm.parse_assembly(library.get_llvm_str())
    declarations = (value.name for value in (*module.functions, *module.global_variables) if value.is_declaration)
    object_code = library._get_compiled_object()
    # A declaration that optimization left unused is absent from the symbol table.
    external_symbols = [name for name in declarations if name.encode() + b"\0" in object_code]
    return CompiledFunction(c_function.address, c_function, c_function.native_name, external_symbols, object_code)


def compile_kernel(kernel: Callable[..., None], type_signatures: str) -> CompiledFunction:
    """Compiles a C function that unpacks the arguments of `kernel` from the argument table, and calls it."""

    def call_kernel(
        argument_table: types.CPointer, argument_indices: types.CPointer, shard_index: int, shard_count: int
    ) -> int:
        kernel(*_unpack_arguments(argument_table, argument_indices, (shard_index, shard_count), type_signatures))
        return 0

    call_kernel.__qualname__ = f"{kernel.__name__}_{zlib.crc32(type_signatures.encode()):x}"  # its symbol's name
    return _compile_c_function(call_kernel, types.int64(_POINTER, _POINTER, types.int64, types.int64))


def compile_worker(worker: Callable[..., None]) -> CompiledFunction:
    """Compiles `worker`, which takes one pointer, as a function that OpenMP can run on its threads."""
    return _compile_c_function(worker, types.void(_POINTER))
