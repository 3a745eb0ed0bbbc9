"""The CPU runtime backend: traced layers run as compiled programs, in fp32 or in int8."""

import copy
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from fairseq_plugin.backends.base import Backend
from fairseq_plugin.backends.cpu.attention_weights import compute_compiled_cross_attention
from fairseq_plugin.backends.cpu.calibration import calibrate_int8_builder
from fairseq_plugin.backends.cpu.compiled_stack import CompiledDecoderState
from fairseq_plugin.backends.cpu.compiler import has_aligned_dimensions
from fairseq_plugin.backends.cpu.decoding import CpuRuntimeBeamDecoder
from fairseq_plugin.backends.cpu.linear import LinearBuilder
from fairseq_plugin.backends.cpu.module_stack import ModuleStack, convert_encoder_output
from fairseq_plugin.backends.cpu.output_cache import FullOutputCache, OutputLayerGetter, build_fast_output
from fairseq_plugin.backends.cpu.quantization import quantize_modules
from fairseq_plugin.backends.cpu.runtime.gemm import build_float_linear, build_int8_linear, build_sharded_float_linear
from fairseq_plugin.backends.eager.decoding import (
    EagerBeamDecoder,
    EagerDecoderState,
    copy_candidates_to_host,
    find_biased_top_candidates,
    start_eager_decoder,
)
from fairseq_plugin.backends.eager.packed_linear import pack_linears
from fairseq_plugin.backends.graph import StackGraph, UnsupportedNetworkError
from fairseq_plugin.backends.probe import PROBE_STEP_COUNT, build_probe_tokens, require_close, require_standard_masks
from fairseq_plugin.backends.support import (
    ARCHITECTURE_CONFIG_FIELDS,
    INFERENCE_CONFIG_FIELDS,
    REGISTERED_MODULE_CONFIG_FIELDS,
    require_supported_config,
)
from fairseq_plugin.backends.tracing import get_source_dim, trace_function, trace_stack
from fairseq_plugin.nn.language_model import LanguageModel
from fairseq_plugin.nn.layout import PackedLayout, PositionalLayout
from fairseq_plugin.nn.ops.linear import Linear
from fairseq_plugin.nn.sequence_module import CrossAttentionKV
from fairseq_plugin.nn.transformer.attention import KVCacheUpdate, is_capturing_attention
from fairseq_plugin.nn.transformer.stack import TransformerStack
from fairseq_plugin.nn.translator import Translator
from fairseq_plugin.search.beam_decoder import BeamDecoder, LogitBias
from fairseq_plugin.search.options import SearchOptions
from fairseq_plugin.text.vocabulary import Vocabularies
from fairseq_plugin.utils.arrays import Array
from fairseq_plugin.utils.symbols import PAD, SpecialTokenIds

SUPPORTED_CONFIG_FIELDS = INFERENCE_CONFIG_FIELDS | ARCHITECTURE_CONFIG_FIELDS | REGISTERED_MODULE_CONFIG_FIELDS
# From this embedding dimension on, torch's multithreaded fp32 GEMM beats a program, which has one thread.
MIN_MULTITHREADED_EMBED_DIM = 512
FP32_PROBE_TOLERANCE = 1e-3
INT8_PROBE_TOLERANCE = 0.25  # requantizing each layer's input magnifies the rounding of the bf16 KV cache


class CpuRuntimeBackend[Network: nn.Module](Backend[Network]):
    """Compiles the Transformer stacks of `network`, which it takes over, and the output layer of its decoder.

    An LSTM, or a stack whose dimensions do not fill the SIMD lanes, runs eagerly. Raises UnsupportedNetworkError if a
    program might not compute what the modules do. A large fp32 model is compiled at its first single-threaded call,
    which may never come; if that fails, it stays eager and calls `on_fallback`.

    Without `compile_layers`, the layers run as torch modules, with int8 linear layers if `quantize`.
    """

    name = "CPU runtime"

    def __init__(
        self,
        network: Network,
        quantize: bool,
        vocabularies: Vocabularies | None,
        on_fallback: Callable[[UnsupportedNetworkError], None],
        compile_layers: bool = True,
    ) -> None:
        super().__init__(network)
        self._on_fallback = on_fallback
        self._lock = threading.Lock()
        stacks = _find_stacks(network)
        for name, stack in stacks.items():
            require_supported_config(stack.config, SUPPORTED_CONFIG_FIELDS, name)
        self._graphs = {name: _trace_supported_stack(stack) for name, stack in stacks.items() if compile_layers}
        self._compiled_stacks: dict[str, ModuleStack] = {}
        input_name, _ = next(network.named_children())
        is_language_model = isinstance(network, LanguageModel)
        self.is_single_threaded = input_name in self._graphs
        self.is_int8 = quantize and len(stacks) == (2 if isinstance(network, Translator) else 1)
        is_large = any(stack.config.embed_dim >= MIN_MULTITHREADED_EMBED_DIM for stack in stacks.values())
        self.is_search_multithreaded = is_large and is_language_model
        self._prefers_torch_threads = is_large and not (self.is_int8 or is_language_model)

        output_layer = _trace_output_layer(network) if isinstance(network, Translator | LanguageModel) else None
        self._build_linear = _select_linear_builder(network, self.is_int8)
        if self._is_preferred_over_eager():
            self._compile_stacks()
        bf16_embeddings: dict[int, Any] = {}
        self.get_output_layer: OutputLayerGetter = FullOutputCache(self._build_linear)
        if output_layer is not None and quantize and not is_language_model:
            assert vocabularies is not None
            counts = vocabularies.source.counts, (vocabularies.target or vocabularies.source).counts
            decoder = self._compiled_stacks.get("decoder")
            self.get_output_layer = build_fast_output(output_layer, self.is_int8, decoder, counts, bf16_embeddings)
        if self.is_int8:
            quantize_modules(network, self._compiled_stacks.values(), bf16_embeddings, self._build_linear)
        self._compare_with_eager()
        pack_linears(network)  # after the probe, which would make each layer pack a copy of its weights
        if self.is_single_threaded:
            self.network = _replace_child(network, input_name, self._attach_program(input_name, stacks[input_name]))

    def _is_preferred_over_eager(self) -> bool:
        return not self._prefers_torch_threads or torch.get_num_threads() == 1

    def _compile_stacks(self) -> None:
        graphs, self._graphs = self._graphs, {}  # a graph holds the fp32 weights
        stacks = _find_stacks(self.eager_network)
        self._compiled_stacks = {
            name: ModuleStack(stacks[name], graph, self.is_int8, self._build_linear) for name, graph in graphs.items()
        }

    def get_compiled_stack(self, name: str) -> ModuleStack | None:
        """The programs of the stack `name`, or None if this thread should run it eagerly."""
        if not self._is_preferred_over_eager():
            return None
        with self._lock:
            if self._graphs:
                try:
                    self._compile_stacks()
                    self._compare_with_eager()
                except UnsupportedNetworkError as error:
                    self._compiled_stacks = {}
                    self._on_fallback(error)
        return self._compiled_stacks.get(name)

    def _attach_program(self, name: str, stack: TransformerStack) -> nn.Module:
        """Returns a shallow copy of `stack` whose `run_layers` runs the program, so that its callers are unchanged."""

        def run_layers(
            x: Tensor,
            layout: PositionalLayout,
            cross_kvs: Sequence[CrossAttentionKV] | None = None,
            kv_cache_updates: Sequence[KVCacheUpdate] | None = None,
            selected_rows: Tensor | None = None,
        ) -> Tensor:
            needs_eager = cross_kvs or kv_cache_updates or is_capturing_attention() or torch.is_grad_enabled()
            # The tables of rotary positions and of attention biases end at max_positions.
            is_supported = (
                isinstance(layout, PackedLayout) and int(layout.positions.max()) <= stack.config.max_positions
            )
            if is_supported and not needs_eager and (compiled := self.get_compiled_stack(name)):
                x = compiled.run_layers(x, cast(PackedLayout, layout))
                return x if selected_rows is None else x[selected_rows]
            return stack.run_layers(x, layout, cross_kvs, kv_cache_updates, selected_rows)

        attached: Any = copy.copy(stack)
        attached.run_layers = run_layers
        return attached

    def start_decoding(
        self, source: Tensor, special_ids: SpecialTokenIds, beam_size: int, options: SearchOptions
    ) -> BeamDecoder:
        network = self.network
        state: CompiledDecoderState | EagerDecoderState
        if compiled := self.get_compiled_stack("decoder"):
            state = _start_compiled_decoder(network, compiled, source, beam_size)
        else:
            state = start_eager_decoder(network, source, beam_size)
            if not self._is_preferred_over_eager():
                return EagerBeamDecoder([state], options)
        output_layer = self.get_output_layer(network, special_ids)
        return CpuRuntimeBeamDecoder(
            state, output_layer, len(source) * beam_size, options.temperature, _find_top_candidates
        )

    def compute_cross_attention(self, source: Tensor, target: Tensor) -> list[Array]:
        """A program pads nothing. In the eager layers, int8 would magnify the rounding that padding causes."""
        if compiled := self.get_compiled_stack("decoder"):
            encoded = convert_encoder_output(self._get_translator().encoder.encode(source))
            return compute_compiled_cross_attention(compiled, target.numpy(), encoded, source.numpy() != PAD)
        return super().compute_cross_attention(source, target)

    @torch.inference_mode()
    def _compare_with_eager(self) -> None:
        tolerance = INT8_PROBE_TOLERANCE if self.is_int8 else FP32_PROBE_TOLERANCE
        for name, compiled in self._compiled_stacks.items():
            stack = compiled.stack
            tokens = build_probe_tokens(stack)
            if compiled.source_dim is None:
                for batch in (tokens, tokens[:1]):  # an encoder has no mask if there is no padding
                    layout = PackedLayout(batch != PAD, causal=not stack.bidirectional, row_multiple=8)
                    x = stack.embed_inputs(layout.pack_ids(batch), layout.positions)
                    actual = compiled.run_layers(x, layout)[: layout.token_count]
                    expected = stack.run_layers(x, layout)[: layout.token_count]
                    require_close(f"the compiled {name}", actual, expected, tolerance)
            if not stack.bidirectional:
                actual, expected = self._decode_probe(compiled, tokens[:, :PROBE_STEP_COUNT])
                require_close(f"the compiled {name}", actual, expected, tolerance)

    def _decode_probe(self, compiled: ModuleStack, target: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states of the compiled decoder and of the eager one, after each token of `target` [B, T]."""
        network = self.eager_network
        source = build_probe_tokens(network.encoder) if isinstance(network, Translator) else target[:, :0]
        states = _start_compiled_decoder(network, compiled, source, 1), start_eager_decoder(network, source, 1)
        steps = target.numpy().T[:, :, None]
        live_beams = np.ones_like(steps[0]).nonzero()
        actual, expected = (
            torch.cat([torch.tensor(state.decode_live_beams(tokens, live_beams)) for tokens in steps])
            for state in states
        )
        return actual, expected


def _select_linear_builder(network: nn.Module, int8: bool) -> LinearBuilder:
    """A language model often decodes a single row, and its activations have outliers; its kernels suit both."""
    if isinstance(network, LanguageModel):
        return calibrate_int8_builder(network) if int8 else build_sharded_float_linear
    return build_int8_linear if int8 else build_float_linear


def _start_compiled_decoder(
    network: nn.Module, compiled: ModuleStack, source: Tensor, beam_size: int
) -> CompiledDecoderState:
    context = (
        convert_encoder_output(network.encoder.encode(source)) if isinstance(network, Translator) else source.numpy()
    )
    return CompiledDecoderState(compiled, context, beam_size)


def _find_top_candidates(
    logits: np.ndarray, cumulative_log_probs: np.ndarray, column_bias: LogitBias, candidate_count: int
) -> tuple[np.ndarray, np.ndarray]:
    log_probs = torch.from_numpy(logits).log_softmax(2)
    inputs = map(torch.from_numpy, (cumulative_log_probs, *column_bias))
    return copy_candidates_to_host(*find_biased_top_candidates(log_probs, *inputs, candidate_count=candidate_count))


def _find_stacks(network: nn.Module) -> dict[str, TransformerStack]:
    return {
        name: stack
        for name, stack in network.named_children()
        if isinstance(stack, TransformerStack) and has_aligned_dimensions(stack.config, get_source_dim(stack))
    }


def _trace_supported_stack(stack: TransformerStack) -> StackGraph:
    require_standard_masks(stack.config.max_positions, is_causal=not stack.bidirectional)
    return trace_stack(stack)


def _trace_output_layer(network: Translator | LanguageModel) -> Linear:
    """Returns the decoder's output layer, once its trace has shown that it computes x·Wᵀ + b and nothing else."""
    output = network.decoder.output
    node = trace_function(output, output, output.weight.shape[1])
    is_plain = node.op == "linear" and node.inputs[0].op == "input"
    if not (is_plain and node.constants["weight"] is output.weight and node.constants["bias"] is output.bias):
        raise UnsupportedNetworkError("decoder.output is not a plain linear layer")
    return output


def _replace_child[Network: nn.Module](network: Network, name: str, child: nn.Module) -> Network:
    """Returns a shallow copy of `network` with another `child`."""
    replaced = copy.copy(network)
    replaced._modules = {**network._modules, name: child}
    return replaced
