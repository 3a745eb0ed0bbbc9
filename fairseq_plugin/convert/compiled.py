"""Exports a checkpoint as a compiled model: the graphs and the packed weights that its CPU runtime backend runs."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from fairseq_plugin.backends.base import copy_modules
from fairseq_plugin.backends.compiled.backend import ANY_DIRECTION, CompiledModel, format_direction_key
from fairseq_plugin.backends.compiled.storage import write_document
from fairseq_plugin.backends.compiled.validation import CONFIG_FIELDS, Record
from fairseq_plugin.backends.cpu.backend import FP32_PROBE_TOLERANCE, CpuRuntimeBackend
from fairseq_plugin.backends.cpu.compiled_stack import CompiledDecoderState
from fairseq_plugin.backends.cpu.compiler import GraphCompiler
from fairseq_plugin.backends.cpu.linear import convert_linear_weights
from fairseq_plugin.backends.cpu.module_stack import attach_rotary_tables, convert_encoder_output, get_stack_spec
from fairseq_plugin.backends.cpu.output_cache import LowRankOutputCache, select_shortlist_rows
from fairseq_plugin.backends.cpu.runtime.gemm import LinearOp, Permutation, pack_float_linear, pack_int8_linear
from fairseq_plugin.backends.cpu.runtime.program import Program, SymbolicTensor
from fairseq_plugin.backends.graph import Node, StackGraph, UnsupportedNetworkError, sort_nodes
from fairseq_plugin.backends.probe import build_probe_tokens, require_close
from fairseq_plugin.backends.support import find_user_modules, require_unmodified_modules
from fairseq_plugin.backends.tracing import trace_function, trace_stack
from fairseq_plugin.checkpoint.files import Checkpoint, read_validated_checkpoint
from fairseq_plugin.checkpoint.inference_config import InferenceConfig
from fairseq_plugin.checkpoint.networks import load_network
from fairseq_plugin.checkpoint.summary import summarize_checkpoint
from fairseq_plugin.nn.transformer.bert import ClassificationHead
from fairseq_plugin.nn.transformer.stack import TransformerStack
from fairseq_plugin.pipelines.special_tokens import build_special_token_ids, resolve_direction
from fairseq_plugin.text.vocabulary import Vocabularies
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import EOS
from fairseq_plugin.utils.threads import open_thread_pool

MAX_DEFAULT_DIRECTION_COUNT = 16  # each direction stores its own low-rank output layer
INT8_TOLERANCE = 0.05  # both sides run the same int8 kernels, which magnify a difference in rounding


def export_compiled_model(
    path: str | os.PathLike[str], output_directory: Path, fast: bool = False, directions: Sequence[str] = ()
) -> None:
    """Writes the checkpoint at `path` to `output_directory`, and checks that the result computes the same.

    `fast` selects int8. `directions`, such as "en-fr", are those for which a low-rank output layer is fitted.
    """
    checkpoint, vocabularies = _read_supported_checkpoint(path)
    if directions and vocabularies.target is None:
        raise InputError(f"{path} is not a translator, so --directions does not apply; remove it")
    inference_config = checkpoint.metadata.inference_config
    requested_directions = [_parse_direction(name, inference_config, vocabularies) for name in directions]
    _compile_checkpoint(checkpoint, vocabularies, output_directory, fast, requested_directions)


def compile_for_direction(
    path: str | os.PathLike[str], output_directory: Path, source_lang: str | None, target_lang: str | None
) -> CompiledModel:
    """Like `export_compiled_model` in int8, for one direction of a translator. A BERT ignores the languages."""
    checkpoint, vocabularies = _read_supported_checkpoint(path)
    directions = []
    if vocabularies.target is not None:
        directions.append(
            resolve_direction(checkpoint.metadata.inference_config, vocabularies, source_lang, target_lang)
        )
    return _compile_checkpoint(checkpoint, vocabularies, output_directory, True, directions)


def _read_supported_checkpoint(path: str | os.PathLike[str]) -> tuple[Checkpoint, Vocabularies]:
    checkpoint = read_validated_checkpoint(path)
    metadata = checkpoint.metadata
    if metadata.family not in ("translator", "bert"):
        raise InputError(f"{path} is a {metadata.arch}; --format compiled requires a Transformer translator or a BERT")
    return checkpoint, Vocabularies.from_state(metadata.vocabularies)


def _compile_checkpoint(
    checkpoint: Checkpoint,
    vocabularies: Vocabularies,
    output_directory: Path,
    fast: bool,
    requested_directions: list[list[str]],
) -> CompiledModel:
    path, metadata = checkpoint.name, checkpoint.metadata
    network: Any = load_network(checkpoint)
    try:
        # With one thread, even a large fp32 model is compiled, and the fitted factors are reproducible.
        with open_thread_pool(1, 1), torch.no_grad():
            backend = _build_backend(network, fast, vocabularies)
            outputs, fitted_directions = {}, []
            if isinstance(cache := backend.get_output_layer, LowRankOutputCache):
                fitted_directions = requested_directions or _list_directions(metadata.inference_config, vocabularies)
                for direction in fitted_directions:
                    special_ids = build_special_token_ids(metadata.inference_config, vocabularies, direction)
                    factors = cache.fit_factors(backend.network, special_ids)
                    projections = {"down": factors.down._asdict(), "up": factors.up._asdict()}
                    outputs[format_direction_key(special_ids)] = factors._asdict() | projections
            elif vocabularies.target is not None:
                outputs[ANY_DIRECTION] = _serialize_output(network.decoder.output, vocabularies.target.counts, fast)
            heads = getattr(network, "classification_heads", {}) if vocabularies.labels else {}
            direction_names = ["-".join(direction) for direction in fitted_directions]
            summary = summarize_checkpoint(path)[1]
            if requested_directions and fitted_directions:  # `info` and the server list only these
                summary["directions"] = direction_names
            document = {
                "metadata": replace(metadata, import_source=None, custom_modules=[]).to_state(),
                "summary": summary,
                "fast": fast,
                "encoder": _serialize_stack(network.encoder, fast),
                "decoder": vocabularies.target and _serialize_stack(network.decoder, fast),
                "heads": {name: _serialize_head(head, fast) for name, head in heads.items()},
                "outputs": outputs,
                "directions": direction_names,
            }
            write_document(document, output_directory)
            model = CompiledModel(output_directory)
            _compare_with_backend(model, backend)
            return model
    except UnsupportedNetworkError as error:
        raise InputError(f"{path} cannot be compiled: {error}; deploy the checkpoint itself") from error


def _build_backend(network: nn.Module, fast: bool, vocabularies: Vocabularies) -> CpuRuntimeBackend[Any]:
    def raise_error(error: UnsupportedNetworkError) -> NoReturn:
        raise error

    require_unmodified_modules(network, find_user_modules(network))
    backend = CpuRuntimeBackend(copy_modules(network), fast, vocabularies, raise_error)
    for name, module in network.named_children():
        if isinstance(module, TransformerStack) and not backend.get_compiled_stack(name):
            raise UnsupportedNetworkError(f"the dimensions of its {name} are not multiples of 16")
    return backend


def _parse_direction(name: str, inference_config: InferenceConfig, vocabularies: Vocabularies) -> list[str]:
    match name.split("-"):
        case [source, target] if source and target:
            return resolve_direction(inference_config, vocabularies, source, target)
    raise InputError(f"--directions takes pairs of language codes, such as en-fr, got {name!r}")


def _list_directions(inference_config: InferenceConfig, vocabularies: Vocabularies) -> list[list[str]]:
    """Returns every direction that the model supports."""
    default_source, default_target = vocabularies.languages or ["", ""]
    sources = inference_config.source_languages or [default_source]
    targets = inference_config.target_languages or [default_target]
    directions = []
    for source, target in product(sources, targets):
        with suppress(InputError):  # the model was not trained for this pair
            directions.append(resolve_direction(inference_config, vocabularies, source, target))
        if len(directions) > MAX_DEFAULT_DIRECTION_COUNT:
            raise InputError(
                f"this model has more than {MAX_DEFAULT_DIRECTION_COUNT} directions, and --fast stores an output layer "
                f"for each; select some, as in --directions {'-'.join(directions[1])}"
            )
    return directions


def _pack_linear(weight: Tensor, bias: Tensor | None, int8: bool, *orders: Any) -> Record:
    weights = convert_linear_weights(weight, bias, *orders)
    return (pack_int8_linear(weights) if int8 else pack_float_linear(weights))._asdict()


def _convert_constant(value: object) -> object:
    return value.detach().numpy() if isinstance(value, Tensor) else value


def _serialize_graph(graph: StackGraph, stack: TransformerStack, int8: bool) -> Record:
    """The compiler determines the permutations of each linear node, so it runs once with ops that compute nothing."""
    attach_rotary_tables(graph, stack.config)
    packed_linears: dict[Node, Record] = {}

    def record_linear(node: Node, input_order: Permutation, output_order: np.ndarray | None) -> LinearOp:
        weight, bias = node.constants["weight"], node.constants["bias"]
        packed_linears[node] = _pack_linear(weight, bias, int8, input_order, output_order)
        return lambda x: SymbolicTensor(x.program, node.feature_count)

    compiler = GraphCompiler(stack.config, int8, record_linear)
    Program(stack.config.embed_dim, lambda x: compiler.emit_layers(graph.output, x))
    if graph.cross_kvs:
        Program(get_stack_spec(stack).source_dim or 0, lambda x: compiler.emit_cross_kvs(graph.cross_kvs, x))
    indices = {node: index for index, node in enumerate(sort_nodes([graph.output, *graph.cross_kvs]))}
    nodes = [
        {
            "op": node.op,
            "feature_count": node.feature_count,
            "inputs": [indices[input_node] for input_node in node.inputs],
            "constants": packed_linears.get(node) or {key: _convert_constant(v) for key, v in node.constants.items()},
        }
        for node in indices
    ]
    return {"nodes": nodes, "output": indices[graph.output], "cross_kvs": [indices[node] for node in graph.cross_kvs]}


def _serialize_stack(stack: TransformerStack, int8: bool) -> Record:
    config = replace(stack.config, attention_kv_heads=stack.config.kv_heads, attention_head_dim=stack.config.head_dim)
    weight = stack.embed_tokens.weight.detach()
    norm = stack.embed_norm
    norm_graph = None if norm is None else StackGraph(trace_function(norm, norm, config.embed_dim), [])
    return {
        "config": {name: getattr(config, name) for name in CONFIG_FIELDS.split()},
        "embed_tokens": (weight.bfloat16().view(torch.uint16) if int8 else weight).numpy(),
        "embed_scale": stack.embed_scale,
        "embed_positions": _convert_constant(getattr(stack.embed_positions, "weight", None)),
        "embed_segments": _convert_constant(stack.embed_segments),
        "embed_norm": norm_graph and _serialize_graph(norm_graph, stack, int8),
        "layers": _serialize_graph(trace_stack(stack), stack, int8),
    }


def _serialize_output(output: Any, token_counts: list[int], fast: bool) -> Record:
    weight, bias, token_ids = output.weight.detach(), output.bias, np.arange(len(output.weight))
    if fast:
        bias = weight.new_zeros(len(weight)) if bias is None else bias.detach()
        weight, bias, token_ids = select_shortlist_rows(weight, bias, token_counts)
    return {"linear": _pack_linear(weight, bias, fast), "token_ids": token_ids}


def _serialize_head(head: Any, int8: bool) -> Record:
    has_pooler = isinstance(head, ClassificationHead)
    return {
        "class_count": len(head.output.weight),
        "output": _pack_linear(head.output.weight, head.output.bias, int8),
        "dense": _pack_linear(head.dense.weight, head.dense.bias, int8) if has_pooler else None,
        "activation": head.activation.__name__ if has_pooler else None,
    }


def _compare_with_backend(model: CompiledModel, backend: CpuRuntimeBackend[Any]) -> None:
    """The embeddings and the heads are not traced, so an edit to their code is detected by its results."""
    stored, network = model.backend.network, backend.network
    tolerance = INT8_TOLERANCE if backend.is_int8 else FP32_PROBE_TOLERANCE

    def compare(name: str, actual: np.ndarray, expected: Tensor, tolerance: float = tolerance) -> None:
        require_close(f"the exported {name}", torch.tensor(actual), expected[: len(actual)], tolerance)

    for name in ("encoder", "decoder") if stored.decoder else ("encoder",):
        stack = getattr(network, name)
        positions = torch.arange(stack.config.max_positions)
        token_ids = positions * 7919 % len(stack.embed_tokens.weight)
        actual = getattr(stored, name).embed_inputs(token_ids.numpy(), positions.numpy())
        compare(f"{name} embedding", actual, stack.embed_inputs(token_ids, positions), FP32_PROBE_TOLERANCE)
    tokens = build_probe_tokens(network.encoder)
    tokens[:, 1:2] = EOS  # it starts a second segment
    source, expected_source = stored.encoder.encode(tokens.numpy()), network.encoder.encode(tokens)
    compare("encoder", source.hidden_states, expected_source.hidden_states)
    for name in stored.classification_heads:
        if model.vocabularies.is_tagger:
            compare(name, stored.compute_tag_logits(tokens.numpy()), network.compute_tag_logits(tokens))
        else:
            compare(name, stored.compute_class_logits(tokens.numpy(), name), network.compute_class_logits(tokens, name))
    if compiled_decoder := backend.get_compiled_stack("decoder"):
        state = CompiledDecoderState(stored.decoder, source, 1)
        expected_state = CompiledDecoderState(compiled_decoder, convert_encoder_output(expected_source), 1)
        for step_tokens in build_probe_tokens(network.decoder).numpy().T[:, :, None]:
            live_beams = np.ones_like(step_tokens).nonzero()
            expected = torch.tensor(expected_state.decode_live_beams(step_tokens, live_beams))
            compare("decoder", state.decode_live_beams(step_tokens, live_beams), expected)
