"""Lowers a traced stack to programs of the CPU runtime."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fairseq_plugin.backends.cpu.runtime import elementwise, head_transforms, paged_attention
from fairseq_plugin.backends.cpu.runtime.executor import Kernel
from fairseq_plugin.backends.cpu.runtime.gemm import (
    IDENTITY_PERMUTATION,
    LinearOp,
    Permutation,
    compute_shard_count,
)
from fairseq_plugin.backends.cpu.runtime.panel_matmul import PanelLinear
from fairseq_plugin.backends.cpu.runtime.program import (
    InputSpec,
    KernelArgument,
    Sharding,
    SymbolicTensor,
    allocate_aligned,
)
from fairseq_plugin.backends.graph import Node, UnsupportedNetworkError, sort_nodes
from fairseq_plugin.nn.config import TransformerConfig
from fairseq_plugin.utils.arrays import Array, convert_to_numpy
from fairseq_plugin.utils.simd import LANES

# Returns the op of a linear node, given the permutations of its input and of its output.
type NodeLinearBuilder = Callable[[Node, Permutation, np.ndarray | None], LinearOp]

ATTENTION_METADATA = InputSpec("attention_metadata", np.int64, 2)
SCORE_BUFFER = InputSpec("scores", np.float32, 3)
# Receives each layer's cross-attention queries, [L, N, H·d]. An array with no columns discards them.
CROSS_ATTN_QUERIES = InputSpec("cross_attn_queries", np.float32, 3)
ATTENTION_OPS = "self_attention", "cross_attention"


class AttentionInputs(NamedTuple):
    """The arguments of `compute_paged_attention` that differ between self-attention and cross-attention."""

    metadata_row: int
    kv_cache: InputSpec
    slot_table: InputSpec


def build_attention_inputs(int8: bool) -> tuple[AttentionInputs, AttentionInputs]:
    """Returns the inputs of self-attention and of cross-attention. With `int8`, the KV caches hold bfloat16."""

    def build_inputs(name: str, metadata_row: int) -> AttentionInputs:
        kv_cache = InputSpec(f"{name}_kv_cache", np.uint16 if int8 else np.float32, 3)
        return AttentionInputs(metadata_row, kv_cache, InputSpec(f"{name}_slot_table", np.int64, 2))

    return (
        build_inputs("self_attn", paged_attention.SELF_ATTN_METADATA_ROW),
        build_inputs("cross_attn", paged_attention.CROSS_ATTN_METADATA_ROW),
    )


def allocate_score_buffer(max_key_count: int, thread_count: int) -> np.ndarray:
    """Returns the SCORE_BUFFER for queries that attend to at most `max_key_count` keys."""
    return allocate_aligned(thread_count, max_key_count + paged_attention.KEY_CHUNK_SIZE, LANES)


def has_aligned_dimensions(config: TransformerConfig, source_dim: int | None) -> bool:
    """Whether every dimension that a kernel loops over is a multiple of LANES."""
    head_group_dim = paged_attention.compute_head_group_size(config.kv_heads) * config.head_dim
    dimensions = config.embed_dim, config.ffn_embed_dim, head_group_dim, source_dim or 0
    return not any(dimension % LANES for dimension in dimensions)


def _find_fusable_linears(nodes: Sequence[Node], use_counts: Counter[Node]) -> dict[Node, Node]:
    """Maps each "relu" and "add" node to a linear node that nothing else reads, if it has such an input."""
    return {
        node: input_node
        for node in nodes
        if node.op in ("relu", "add")
        for input_node in node.inputs
        if input_node.op == "linear" and use_counts[input_node] == 1
    }


class GraphCompiler:
    """Emits the kernel calls for the nodes of a graph, for a stack with this `config`.

    The attention kernel needs its heads interleaved. That permutation is folded into the weights of the linear
    operations before and after it, so an attention node must lie between two of them, apart from "transform_heads".
    """

    def __init__(
        self, config: TransformerConfig, int8: bool, build_linear: NodeLinearBuilder, is_sharded: bool = False
    ) -> None:
        self.config = config
        self.build_linear = build_linear
        # Attention is divided among as many threads as a matrix [D, D] in int8.
        self.attention_sharding = Sharding(compute_shard_count(config.embed_dim**2) if is_sharded else 1)
        self.self_attn_inputs, self.cross_attn_inputs = build_attention_inputs(int8)
        self.group_size = paged_attention.compute_head_group_size(config.kv_heads)
        self.query_order = self._build_projection_order(config.attention_heads)
        self._bias_tables: dict[bytes, np.ndarray] = {}  # by the values of the traced bias, which layers often share

    def _build_projection_order(self, *head_counts: int) -> np.ndarray:
        """Returns the column permutation of a projection that stacks blocks of `head_counts` heads."""
        kv_heads, head_dim = self.config.kv_heads, self.config.head_dim
        orders = (paged_attention.build_interleaved_order(count, kv_heads, head_dim) for count in head_counts)
        starts = np.cumsum([0, *head_counts[:-1]]) * head_dim
        return np.concatenate([start + order for start, order in zip(starts, orders, strict=True)])

    def emit_layers(self, output: Node, x: SymbolicTensor) -> SymbolicTensor:
        """Emits the graph of `output`, whose input is `x`."""
        (result,) = self._emit_graph([output], x, {})
        if output.op in ATTENTION_OPS:
            raise UnsupportedNetworkError("attention without an output projection is not supported")
        return result

    def emit_cross_kvs(self, cross_kvs: Sequence[Node], source: SymbolicTensor) -> SymbolicTensor:
        """Emits each layer's projection of `source`, and its write to the cross-attention cache."""
        kv_cache = self.cross_attn_inputs.kv_cache
        order = self._build_projection_order(self.config.kv_heads, self.config.kv_heads)
        for cache_index, node in enumerate(cross_kvs):
            (projected,) = self._emit_graph([node], source, {node: order})
            source.program.emit_call(
                paged_attention.write_kv_cache, projected, kv_cache, cache_index, ATTENTION_METADATA
            )
            del projected  # frees its buffer
        return source

    def _emit_graph(
        self, outputs: Sequence[Node], x: SymbolicTensor, orders: dict[Node, np.ndarray]
    ) -> list[SymbolicTensor]:
        """`orders` gives the column permutation of any of the `outputs` that is a projection for attention."""
        nodes = sort_nodes(outputs)
        use_counts = Counter([*outputs, *(input_node for node in nodes for input_node in node.inputs)])
        qkv_order = self._build_projection_order(
            self.config.attention_heads, self.config.kv_heads, self.config.kv_heads
        )
        for node in reversed(nodes):
            if node.op in ATTENTION_OPS:
                orders[node.inputs[0]] = qkv_order if node.op == "self_attention" else self.query_order
            elif node.op == "transform_heads" and node in orders:
                orders[node.inputs[0]] = orders[node]
            reads_attention = any(input_node.op in ATTENTION_OPS for input_node in node.inputs)
            if (reads_attention and node.op != "linear") or (
                node in orders and (node.op not in ("linear", "transform_heads") or use_counts[node] > 1)
            ):
                raise UnsupportedNetworkError(f"{node.op} between attention and its projections is not supported")
            if node.feature_count % LANES:
                raise UnsupportedNetworkError(
                    f"the {node.op} output dimension {node.feature_count} is not a multiple of {LANES}"
                )

        values: dict[Node, SymbolicTensor] = {}
        fused_linears = _find_fusable_linears(nodes, use_counts)
        skipped_nodes = set(fused_linears.values())
        for node in nodes:
            if node in skipped_nodes:
                continue
            linear = fused_linears.get(node)
            input_nodes = [*linear.inputs, *(n for n in node.inputs if n is not linear)] if linear else node.inputs
            inputs = [values[input_node] for input_node in input_nodes]
            if linear:
                values[node] = self._emit_fused_linear(linear, *inputs)
            else:
                values[node] = self._emit_node(node, inputs, orders.get(node)) if inputs else x
            for input_node in input_nodes:
                use_counts[input_node] -= 1
                if not use_counts[input_node]:
                    del values[input_node]  # frees its buffer
        return [values[node] for node in outputs]

    def _emit_node(self, node: Node, inputs: list[SymbolicTensor], order: np.ndarray | None) -> SymbolicTensor:
        x = inputs[0]
        constants = node.constants
        match node.op:
            case "linear":
                return self._build_linear_op(node, order)(x)
            case "transform_heads" if order is not None:
                return self._emit_head_transforms(node, x, order)
            case "self_attention" | "cross_attention":
                return self._emit_attention(node, x)
            case "layer_norm" | "rms_norm":
                weight, bias = convert_to_numpy(constants["weight"]), constants["bias"]
                weight_and_bias = np.stack([weight, np.zeros_like(weight) if bias is None else convert_to_numpy(bias)])
                eps = np.array([constants["eps"]], np.float32)
                return x.emit_op(elementwise.layer_norm, weight_and_bias, eps, int(node.op == "layer_norm"))
            case "add":
                return x.emit_op(elementwise.add, inputs[1])
            case "multiply":
                return x.emit_op(elementwise.multiply, inputs[1])
            case "slice":
                return x.emit_op(elementwise.slice_columns, constants["start"], column_count=node.feature_count)
            case op if op in elementwise.ACTIVATIONS:
                return x.emit_op(elementwise.ACTIVATIONS[op])
        raise UnsupportedNetworkError(f"{node.op} is not supported by the CPU runtime")

    def _build_linear_op(self, node: Node, output_order: np.ndarray | None) -> LinearOp:
        input_order = self.query_order if node.inputs[0].op in ATTENTION_OPS else IDENTITY_PERMUTATION
        return self.build_linear(node, input_order, output_order)

    def _emit_fused_linear(
        self, node: Node, x: SymbolicTensor, residual: SymbolicTensor | None = None
    ) -> SymbolicTensor:
        """Emits the linear `node` and then the addition of `residual` or, without one, a ReLU."""
        op = self._build_linear_op(node, None)
        if isinstance(op, PanelLinear):
            return op(x, residual is None, residual)
        return op(x).emit_op(elementwise.relu) if residual is None else op(x).emit_op(elementwise.add, residual)

    def _emit_head_transforms(self, node: Node, x: SymbolicTensor, order: np.ndarray) -> SymbolicTensor:
        """Works in place on the projection `x`, whose columns are permuted by `order`."""
        head_dim = self.config.head_dim
        weight, rotated_head_count = node.constants["norm_weight"], node.constants["rotated_head_count"]
        for column_count in (0 if weight is None else len(weight), rotated_head_count * head_dim):
            is_aligned = not column_count % (self.group_size * head_dim) and (order[:column_count] < column_count).all()
            if not is_aligned or node.constants["head_dim"] != head_dim:
                raise UnsupportedNetworkError("transforming only some of the query or key heads is not supported")
        if weight is not None:
            permuted_weight = convert_to_numpy(weight)[None, order[: len(weight)]]
            eps = np.array([node.constants["eps"]], np.float32)
            x.program.emit_call(head_transforms.normalize_heads, permuted_weight, eps, head_dim, self.group_size, x)
        if rotated_head_count:
            table = node.constants["rotary_table"]
            arguments = table, ATTENTION_METADATA, rotated_head_count, self.group_size, x
            x.program.emit_call(head_transforms.rotate_heads, *arguments)
        return x

    def _emit_attention(self, node: Node, projected: SymbolicTensor) -> SymbolicTensor:
        is_cross = node.op == "cross_attention"
        inputs = self.cross_attn_inputs if is_cross else self.self_attn_inputs
        cache_index = node.constants["cache_index"] or 0  # without a KV cache, the layers reuse one set of slots
        projected.program.emit_call(
            paged_attention.write_kv_cache,
            projected,
            CROSS_ATTN_QUERIES if is_cross else inputs.kv_cache,
            cache_index,
            ATTENTION_METADATA,
        )
        head_dim, bias = self.config.head_dim, node.constants["bias"]
        arguments: list[KernelArgument] = [inputs.kv_cache, cache_index, inputs.slot_table]
        arguments += ATTENTION_METADATA, inputs.metadata_row
        kernel: Kernel
        if self.group_size == 1 and bias is None and not head_dim % paged_attention.VALUE_BLOCK_SIZE:
            kernel = paged_attention.compute_ungrouped_attention
            arguments.append(head_dim)
        else:
            kernel = paged_attention.compute_paged_attention
            arguments += self._get_bias_table(bias), head_dim, self.group_size
        arguments += SCORE_BUFFER, self.attention_sharding
        return projected.emit_op(kernel, *arguments, column_count=node.feature_count)

    def _get_bias_table(self, bias: Array | None) -> np.ndarray:
        head_count = self.config.attention_heads
        table = np.zeros((1, head_count), np.float32) if bias is None else convert_to_numpy(bias)[0, :, 0].T
        if (key := table.tobytes()) not in self._bias_tables:
            self._bias_tables[key] = paged_attention.tile_biases_by_lane(table, self.config.kv_heads)
        return self._bias_tables[key]
