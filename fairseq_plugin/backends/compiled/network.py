"""The network of a compiled model: its stacks and heads as programs, with the methods that pipelines call."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

import numpy as np

from fairseq_plugin.backends.compiled.storage import MappedFile
from fairseq_plugin.backends.compiled.validation import (
    Record,
    read_graph,
    read_linear,
    read_stack_spec,
    require,
    require_array,
    require_integer,
)
from fairseq_plugin.backends.cpu.compiled_stack import CompiledStack, PackedRows, StackSpec, build_prefill_metadata
from fairseq_plugin.backends.cpu.compiler import GraphCompiler
from fairseq_plugin.backends.cpu.runtime.gemm import LinearOp, PackedLinear, adapt_int8_weights, build_packed_linear
from fairseq_plugin.backends.cpu.runtime.panel_matmul import PanelLinear, is_panel_kernel_preferred
from fairseq_plugin.backends.cpu.runtime.program import Program, run_program
from fairseq_plugin.backends.graph import Node, sort_nodes
from fairseq_plugin.utils.arrays import widen_bfloat16
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import EOS, PAD
from fairseq_plugin.utils.threads import get_thread_count, open_thread_pool

MAX_LOADING_THREAD_COUNT = 4
HEAD_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {"tanh": np.tanh, "relu": lambda x: np.maximum(x, 0)}


def load_linear(packed: PackedLinear, arrays: MappedFile) -> LinearOp:
    """Returns the op of weights in `arrays`. If it copies them, their pages are released."""
    op = build_packed_linear(adapt_int8_weights(packed))
    if not isinstance(op, PanelLinear):
        arrays.release_pages()
    return op


class StoredStack(CompiledStack):
    """An encoder or, with a `source_dim`, a decoder."""

    def __init__(self, record: Record, source_dim: int | None, int8: bool, arrays: MappedFile) -> None:
        spec = read_stack_spec(record, source_dim)
        embed_dim = spec.config.embed_dim
        dtype = np.uint16 if int8 else np.float32
        self.embed_tokens = require_array("embed_tokens", record["embed_tokens"], dtype, None, embed_dim)
        self.embed_scale = np.float32(float(record["embed_scale"]))
        self.embed_positions = record["embed_positions"]
        self.embed_segments = record["embed_segments"]
        if self.embed_positions is not None:
            require_array("embed_positions", self.embed_positions, np.float32, spec.config.max_positions, embed_dim)
        if self.embed_segments is not None:
            require_array("embed_segments", self.embed_segments, np.float32, None, embed_dim)

        graph = read_graph(record["layers"], spec, int8)
        norm_spec = StackSpec(spec.config, False, None)
        norm_outputs = (
            [] if record["embed_norm"] is None else [read_graph(record["embed_norm"], norm_spec, int8).output]
        )
        require(all(node.op != "self_attention" for node in sort_nodes(norm_outputs)), "embed_norm has attention")
        nodes = [node for node in sort_nodes([graph.output, *graph.cross_kvs, *norm_outputs]) if node.op == "linear"]
        # ONNX Runtime repacks each matrix without the GIL.
        uses_panel_kernel = is_panel_kernel_preferred(np.int8 if int8 else np.float32)
        thread_count = 1 if uses_panel_kernel else min(get_thread_count(), MAX_LOADING_THREAD_COUNT)
        with open_thread_pool(thread_count, 1) as map_in_order:
            ops = list(map_in_order(partial(load_linear, arrays=arrays), [node.constants["packed"] for node in nodes]))
        op_by_node = dict(zip(nodes, ops, strict=True))

        def build_linear(node: Node, *orders: object) -> LinearOp:
            return op_by_node[node]  # the permutations are folded into the weights

        self.embed_norm = None
        for output in norm_outputs:
            compiler = GraphCompiler(spec.config, int8, build_linear)
            self.embed_norm = Program(embed_dim, partial(compiler.emit_layers, output))
        super().__init__(spec, graph, int8, build_linear)

    @property
    def output_size(self) -> int:
        return len(self.embed_tokens)

    def get_cross_attentions(self) -> range:
        """Returns the indices of the layers with cross-attention."""
        return range(0 if self.source_dim is None else self.layer_count)

    def embed_inputs(
        self, tokens: np.ndarray, positions: np.ndarray | int, segment_ids: np.ndarray | None = None
    ) -> np.ndarray:
        """`export` checks that this equals TransformerStack.embed_inputs."""
        x = widen_bfloat16(self.embed_tokens[tokens])
        if self.embed_positions is None:
            x *= self.embed_scale
        else:  # float64 rounds the result once, as torch's fused multiply-add does
            x = (x * np.float64(self.embed_scale) + self.embed_positions[positions]).astype(np.float32)
        if segment_ids is not None:
            x += self.embed_segments[segment_ids]
        return x if self.embed_norm is None else run_program(self.embed_norm, x)

    def encode(self, tokens: np.ndarray) -> PackedRows:
        """Encodes the padded `tokens` [B, T]."""
        is_token = tokens != PAD
        lengths = is_token.sum(1)
        if not 0 < lengths.min() <= lengths.max() <= self.config.max_positions:
            raise InputError(
                f"an input must have 1 to {self.config.max_positions} tokens, got {lengths.min()} to {lengths.max()}"
            )
        segment_ids = None
        if self.embed_segments is not None:  # the second sentence of a pair starts after the first </s>
            is_eos = tokens == EOS
            segment_ids = np.minimum(is_eos.cumsum(1) - is_eos, len(self.embed_segments) - 1)[is_token]
        positions = build_prefill_metadata(lengths, causal=False).positions
        sequences = PackedRows(self.embed_inputs(tokens[is_token], positions, segment_ids), lengths)
        self.transform_sequences(sequences, causal=False)
        return sequences


class StoredHead:
    """A classification or tagging head: an optional pooler with its activation, and then the output layer."""

    def __init__(self, record: Record, embed_dim: int, int8: bool, arrays: MappedFile) -> None:
        self.class_count = require_integer("class_count", record["class_count"])
        output = read_linear(record["output"], embed_dim, self.class_count, int8)
        self.output = Program(embed_dim, load_linear(output, arrays))
        self.dense = None
        if record["dense"] is not None:
            self.activation = HEAD_ACTIVATIONS[record["activation"]]
            dense = read_linear(record["dense"], embed_dim, embed_dim, int8)
            self.dense = Program(embed_dim, load_linear(dense, arrays))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if self.dense is not None:
            x = self.activation(run_program(self.dense, x))
        return run_program(self.output, x)[:, : self.class_count]


class StoredNetwork:
    """Has the members of Translator and of Bert that inference uses, with numpy arrays in place of tensors."""

    def __init__(self, document: Record, int8: bool, arrays: MappedFile) -> None:
        self.encoder = StoredStack(document["encoder"], None, int8, arrays)
        embed_dim = self.encoder.config.embed_dim
        self.decoder = document["decoder"] and StoredStack(document["decoder"], embed_dim, int8, arrays)
        self.classification_heads = {
            name: StoredHead(record, embed_dim, int8, arrays) for name, record in document["heads"].items()
        }

    @property
    def lm_head(self) -> NoReturn:
        raise InputError("a compiled model has no masked language modeling head; use the checkpoint instead")

    def extract_features(self, tokens: np.ndarray) -> PackedRows:
        return self.encoder.encode(tokens)

    def compute_class_logits(self, tokens: np.ndarray, head: str) -> np.ndarray:
        hidden_states, lengths = self.encoder.encode(tokens)
        return self.classification_heads[head](hidden_states[lengths.cumsum() - lengths])

    def compute_tag_logits(self, tokens: np.ndarray) -> np.ndarray:
        (head,) = self.classification_heads.values()
        return head(self.encoder.encode(tokens).hidden_states)
