"""Converts the records of a compiled model to graphs and weights, and checks every size that a kernel relies on.

Kernels have no bounds checks. A record that would make one read or write outside its arrays raises ValueError.
"""

from typing import Any

import numpy as np

from fairseq_plugin.backends.cpu.compiled_stack import StackSpec
from fairseq_plugin.backends.cpu.compiler import ATTENTION_OPS, has_aligned_dimensions
from fairseq_plugin.backends.cpu.runtime.elementwise import ACTIVATIONS
from fairseq_plugin.backends.cpu.runtime.gemm import PackedLinear
from fairseq_plugin.backends.cpu.runtime.panel_matmul import compute_panel_shape
from fairseq_plugin.backends.graph import Node, StackGraph, sort_nodes
from fairseq_plugin.nn.config import TransformerConfig
from fairseq_plugin.utils.simd import LANES

type Record = dict[str, Any]

# The fields of TransformerConfig that the runtime reads.
CONFIG_FIELDS = "layers embed_dim ffn_embed_dim attention_heads attention_kv_heads attention_head_dim max_positions"
MAX_DIMENSION = 1 << 22


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def require_integer(name: str, value: Any, minimum: int = 1, maximum: int = MAX_DIMENSION) -> int:
    require(
        type(value) is int and minimum <= value <= maximum, f"{name} must be in [{minimum}, {maximum}], got {value}"
    )
    return value


def require_array(name: str, value: Any, dtype: type[np.generic], *shape: int | None) -> np.ndarray:
    """A None in `shape` accepts any positive size."""
    require(isinstance(value, np.ndarray), f"{name} must be an array")
    is_valid = value.dtype == dtype and value.ndim == len(shape) and value.size
    require(
        is_valid and all(expected in (None, size) for expected, size in zip(shape, value.shape, strict=True)),
        f"{name} must be {np.dtype(dtype)} of shape {shape}, got {value.dtype} of shape {value.shape}",
    )
    return value


def read_linear(record: Record, input_dim: int, output_dim: int | None, int8: bool) -> PackedLinear:
    """Returns the weights of a layer from `input_dim` to `output_dim` features, or to any number if that is None."""
    column_count = output_dim and output_dim + -output_dim % LANES
    params = require_array("channel_params", record["channel_params"], np.float32, 3 if int8 else 1, column_count)
    matrix_shape = input_dim, params.shape[1]
    require(not any(size % LANES for size in matrix_shape), f"the matrix shape {matrix_shape} is not aligned")
    dtype = np.int8 if int8 else np.float32
    panels = require_array(
        "a linear layer's panels", record["panels"], dtype, *compute_panel_shape(*matrix_shape, dtype)
    )
    return PackedLinear(panels, params)


def read_stack_spec(record: Record, source_dim: int | None) -> StackSpec:
    """A stack with a `source_dim` is a decoder."""
    config_values: Record = {name: require_integer(name, record["config"][name]) for name in CONFIG_FIELDS.split()}
    config = TransformerConfig(**config_values)
    require(not config.attention_heads % config.kv_heads, "attention_kv_heads must divide attention_heads")
    require_integer("the attention dimension", config.attention_heads * config.head_dim)
    require(has_aligned_dimensions(config, source_dim), f"the dimensions of a stack must be multiples of {LANES}")
    return StackSpec(config, source_dim is not None, source_dim)


def _validate_head_transforms(constants: Record, config: TransformerConfig, feature_count: int) -> None:
    head_dim = config.head_dim
    if constants["norm_weight"] is not None:
        weight = require_array("norm_weight", constants["norm_weight"], np.float32, None)
        require_integer("the length of norm_weight", len(weight), maximum=feature_count)
    if require_integer("rotated_head_count", constants["rotated_head_count"], 0, feature_count // head_dim):
        require_array("rotary_table", constants["rotary_table"], np.float32, config.max_positions + 1, head_dim)


def _validate_attention(node: Node, spec: StackSpec) -> None:
    config = spec.config
    require(spec.is_causal or node.op == "self_attention", "an encoder has no cross_attention")
    require(node.feature_count == config.attention_heads * config.head_dim, f"{node.op} has the wrong feature_count")
    if node.constants["cache_index"] is not None:
        require_integer("cache_index", node.constants["cache_index"], 0, config.layers - 1)
    if node.constants["bias"] is not None:
        shape = 1, config.attention_heads, 1, 2 * config.max_positions + 1
        require_array("an attention bias", node.constants["bias"], np.float32, *shape)


def _validate_node(node: Node, spec: StackSpec, int8: bool) -> None:
    """Checks the node's constants, and the number and the feature counts of its inputs."""
    constants, feature_count = node.constants, node.feature_count
    input_dims = [input_node.feature_count for input_node in node.inputs]
    expected_dims = [feature_count]
    match node.op:
        case "input" | "source":
            expected_dims = []
        case "linear":
            constants["packed"] = read_linear(constants, input_dims[0], feature_count, int8)
            expected_dims = input_dims[:1]
        case "layer_norm" | "rms_norm":
            require_array("a norm's weight", constants["weight"], np.float32, feature_count)
            if constants["bias"] is not None:
                require_array("a norm's bias", constants["bias"], np.float32, feature_count)
        case "add" | "multiply":
            expected_dims = [feature_count, feature_count]
        case "slice":
            require_integer("the start of a slice", constants["start"], 0, input_dims[0] - feature_count)
            expected_dims = input_dims[:1]
        case "transform_heads":
            _validate_head_transforms(constants, spec.config, feature_count)
        case "self_attention":
            _validate_attention(node, spec)
            expected_dims = [feature_count + 2 * spec.config.kv_heads * spec.config.head_dim]
        case "cross_attention":
            _validate_attention(node, spec)
        case op:
            require(op in ACTIVATIONS, f"the operation {op!r} is unknown")
    require(
        input_dims == expected_dims, f"the inputs of {node.op} must have {expected_dims} features, got {input_dims}"
    )
    if constants.get("eps") is not None or node.op.endswith("_norm") or constants.get("norm_weight") is not None:
        require(type(constants["eps"]) in (int, float), f"the eps of {node.op} must be a number")


def _require_single_input(output: Node, op: str, feature_count: int | None) -> None:
    """A program has one input buffer, which every node without inputs reads."""
    leaves = [(node.op, node.feature_count) for node in sort_nodes([output]) if not node.inputs]
    require(
        output.inputs and leaves == [(op, feature_count)], f"a graph must read one {op} of {feature_count} features"
    )


def read_graph(record: Record, spec: StackSpec, int8: bool) -> StackGraph:
    """Returns a graph that maps [N, D] to [N, D]. Its linear nodes hold a PackedLinear as the constant "packed"."""
    config = spec.config
    nodes: list[Node] = []

    def get_node(index: int) -> Node:
        return nodes[require_integer("a node index", index, 0, len(nodes) - 1)]

    for node_record in record["nodes"]:
        feature_count = require_integer("feature_count", node_record["feature_count"])
        require(not feature_count % LANES, f"feature_count must be a multiple of {LANES}, got {feature_count}")
        inputs = tuple(map(get_node, node_record["inputs"]))
        nodes.append(Node(node_record["op"], feature_count, inputs, dict(node_record["constants"])))
        _validate_node(nodes[-1], spec, int8)
    graph = StackGraph(get_node(record["output"]), list(map(get_node, record["cross_kvs"])))
    _require_single_input(graph.output, "input", config.embed_dim)
    require(graph.output.feature_count == config.embed_dim, "the output of a graph must have embed_dim features")
    require(len(graph.cross_kvs) == (config.layers if spec.is_causal else 0), "each decoder layer needs one cross_kv")
    for node in graph.cross_kvs:
        _require_single_input(node, "source", spec.source_dim)
        require(node.feature_count == 2 * config.kv_heads * config.head_dim, "a cross_kv has the wrong feature_count")
    # The program of the cross-attention cache binds no positions and no slot table.
    source_ops = {node.op for node in sort_nodes(graph.cross_kvs)}
    is_rotated = any(node.constants.get("rotated_head_count") for node in sort_nodes(graph.cross_kvs))
    require(source_ops.isdisjoint(ATTENTION_OPS) and not is_rotated, "a cross_kv cannot use attention or positions")
    return graph
