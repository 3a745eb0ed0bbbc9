"""Serializes an ONNX model of one matmul node. Field numbers are those of onnx.proto.

The onnx package could do this, but its import takes longer than translating a thousand short sentences.
"""

import numpy as np

# A serialized message, in chunks, so that the weights are copied only by the final join.
type Chunks = list[bytes | memoryview]

ELEMENT_TYPES = {"float32": 1, "uint8": 2, "int8": 3, "int32": 6}
IR_VERSION = 8
OPSET_VERSION = 17
_LENGTH_DELIMITED = 2  # a protobuf wire type; that of a varint is 0


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encode_varint(value >> 7)


def _encode_int_field(field_number: int, value: int) -> Chunks:
    return [_encode_varint(field_number << 3), _encode_varint(value)]


def _encode_field(field_number: int, *contents: bytes | memoryview | Chunks) -> Chunks:
    """Encodes a string, or a nested message whose fields are `contents`."""
    chunks = [chunk for content in contents for chunk in (content if isinstance(content, list) else [content])]
    return [_encode_varint(field_number << 3 | _LENGTH_DELIMITED), _encode_varint(sum(map(len, chunks))), *chunks]


def _encode_initializer(name: bytes, array: np.ndarray) -> Chunks:
    return _encode_field(
        5,  # GraphProto.initializer
        *(_encode_int_field(1, size) for size in array.shape),  # TensorProto.dims
        _encode_int_field(2, ELEMENT_TYPES[array.dtype.name]),  # data_type
        _encode_field(8, name),
        _encode_field(9, np.ascontiguousarray(array).data.cast("B")),  # raw_data
    )


def _encode_value_info(field_number: int, name: bytes, dtype_name: str) -> Chunks:
    tensor_type = _encode_field(1, _encode_int_field(1, ELEMENT_TYPES[dtype_name]))
    return _encode_field(field_number, _encode_field(1, name), _encode_field(2, tensor_type))


def get_matmul_dtypes(matrix: np.ndarray) -> tuple[str, str]:
    """Returns the dtype names of x and y in y = x·matrix."""
    return ("uint8", "int32") if matrix.dtype == np.int8 else ("float32", "float32")


def build_matmul_graph(matrix: np.ndarray, bias: np.ndarray | None) -> bytes:
    """Returns the serialized model of y = x·matrix + bias. For an int8 `matrix`, `bias` must be None."""
    input_dtype, output_dtype = get_matmul_dtypes(matrix)
    initializers = {b"matrix": matrix} if bias is None else {b"matrix": matrix, b"bias": bias}
    node = _encode_field(
        1,  # GraphProto.node
        *(_encode_field(1, name) for name in (b"x", *initializers)),  # NodeProto.input
        _encode_field(2, b"y"),  # output
        _encode_field(4, b"MatMulInteger" if matrix.dtype == np.int8 else b"Gemm"),  # op_type
    )
    graph = _encode_field(
        7,  # ModelProto.graph
        node,
        _encode_field(2, b"matmul"),  # GraphProto.name
        _encode_value_info(11, b"x", input_dtype),  # input
        _encode_value_info(12, b"y", output_dtype),  # output
        *(_encode_initializer(name, array) for name, array in initializers.items()),
    )
    opset_import = _encode_field(8, _encode_int_field(2, OPSET_VERSION))
    return b"".join([*_encode_int_field(1, IR_VERSION), *opset_import, *graph])
