"""Compiles a torch TransformerStack. The stack's own code embeds the tokens, and a program replaces its layers."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.backends.cpu.compiled_stack import CompiledDecoderState, CompiledStack, PackedRows, StackSpec
from fairseq_plugin.backends.cpu.linear import Int8Linear, LinearBuilder, convert_linear_weights
from fairseq_plugin.backends.cpu.runtime.gemm import LinearOp, Permutation
from fairseq_plugin.backends.graph import Node, StackGraph, sort_nodes
from fairseq_plugin.backends.tracing import get_source_dim
from fairseq_plugin.nn.config import TransformerConfig
from fairseq_plugin.nn.layout import PackedLayout
from fairseq_plugin.nn.ops.rotary import apply_rotary_positions
from fairseq_plugin.nn.sequence_module import EncoderOutput
from fairseq_plugin.nn.transformer.stack import TransformerStack


def get_stack_spec(stack: TransformerStack) -> StackSpec:
    return StackSpec(stack.config, not stack.bidirectional, get_source_dim(stack))


def convert_encoder_output(output: EncoderOutput) -> PackedRows:
    layout = output.layout
    return PackedRows(output.hidden_states.numpy()[: layout.token_count], layout.non_padding_mask.numpy().sum(1))


def attach_rotary_tables(graph: StackGraph, config: TransformerConfig) -> None:
    """Sets the "rotary_table" of each node that rotates heads: [positions, d], with the cosines and then the sines.

    Rotating the pairs (1, 0) gives them exactly as the eager primitive computes them.
    """
    tables: dict[float, np.ndarray] = {}
    for node in sort_nodes([graph.output, *graph.cross_kvs]):
        if node.op == "transform_heads" and node.constants["rotated_head_count"]:
            if (base := node.constants["rotary_base"]) not in tables:
                pairs = torch.tensor([1.0, 0.0]).repeat_interleave(config.head_dim // 2)
                tables[base] = apply_rotary_positions(pairs, torch.arange(config.max_positions + 1), base)[:, 0].numpy()
            node.constants["rotary_table"] = tables[base]


class _StepCache:
    """The cache argument of the decoder's `decode_step`. The program has its own caches, and `state` its slots."""

    cross_kvs = ()

    def __init__(self, state: CompiledDecoderState) -> None:
        first, last = int(state.positions.min()), int(state.positions.max())
        self.position = first if first == last else torch.from_numpy(state.positions)
        self.workspace = state.workspace

    def begin_step(self, row_count: int) -> None:
        pass


class ModuleStack(CompiledStack):
    """The programs of `stack`, compiled from its traced `graph`."""

    def __init__(self, stack: TransformerStack, graph: StackGraph, int8: bool, build_linear: LinearBuilder) -> None:
        self.stack = stack
        self.int8_linears: dict[int, Int8Linear] = {}  # by the id of the fp32 weight

        def build_node_linear(node: Node, input_order: Permutation, output_order: np.ndarray | None) -> LinearOp:
            weight = node.constants["weight"]
            weights = convert_linear_weights(weight, node.constants["bias"], input_order, output_order)
            if not int8:
                return build_linear(weights)
            module = self.int8_linears[id(weight)] = Int8Linear(weights, build_linear)
            return module.op

        attach_rotary_tables(graph, stack.config)
        super().__init__(get_stack_spec(stack), graph, int8, build_node_linear)
        decoder: Any = copy.copy(stack)  # it shares the submodules
        decoder.run_layers = lambda x, cache, *context: torch.from_numpy(cache.workspace.run(x.numpy()))
        self._decoder = decoder

    def embed_inputs(self, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return self.stack.embed_inputs(torch.from_numpy(tokens), torch.from_numpy(positions)).numpy()

    def decode_step(self, tokens: np.ndarray, state: CompiledDecoderState) -> np.ndarray:
        return self._decoder.decode_step(torch.from_numpy(tokens), _StepCache(state)).numpy()

    def run_layers(self, x: Tensor, layout: PackedLayout) -> Tensor:
        """Runs a stack without cross-attention on packed hidden states `x` [N, D]. Padding rows are unchanged."""
        rows = x.numpy().copy()
        self.transform_sequences(PackedRows(rows, layout.non_padding_mask.numpy().sum(1)), layout.causal)
        return torch.from_numpy(rows)
