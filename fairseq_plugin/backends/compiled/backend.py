"""Opens a compiled model, and runs it through the same interface as the CPU runtime backend of a checkpoint."""

import json
import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fairseq_plugin.backends.compiled.network import StoredNetwork, load_linear
from fairseq_plugin.backends.compiled.storage import MappedFile, read_document
from fairseq_plugin.backends.compiled.validation import Record, read_linear, require, require_array
from fairseq_plugin.backends.cpu.attention_weights import compute_compiled_cross_attention
from fairseq_plugin.backends.cpu.compiled_stack import CompiledDecoderState
from fairseq_plugin.backends.cpu.decoding import CpuRuntimeBeamDecoder
from fairseq_plugin.backends.cpu.output_layer import CompiledOutputLayer, build_rescored_projection
from fairseq_plugin.backends.graph import UnsupportedNetworkError
from fairseq_plugin.checkpoint.metadata import METADATA_KEY, ModelMetadata
from fairseq_plugin.search.options import SearchOptions
from fairseq_plugin.text.vocabulary import Vocabularies
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import PAD, SPECIAL_SYMBOLS, SpecialTokenIds

ANY_DIRECTION = "*"  # the key of an output layer that serves every translation direction


def format_direction_key(special_ids: SpecialTokenIds) -> str:
    """Returns the key of the low-rank output layer that was fitted for `special_ids`."""
    return json.dumps([special_ids.source_prefix, special_ids.source_suffix, special_ids.decoder_prefix])


class CompiledModelBackend:
    """Has the members of `backends.base.Backend`, with numpy arrays in place of tensors."""

    name = "compiled model"
    uses_torch = False
    is_single_threaded = True
    is_search_multithreaded = False

    def __init__(self, document: Record, arrays: MappedFile) -> None:
        self.is_int8 = bool(document["fast"])
        self.network = StoredNetwork(document, self.is_int8, arrays)
        self.input_module = self.network.encoder
        self.search_lock = nullcontext()
        self._arrays = arrays
        self._directions = ", ".join(document["directions"])
        self._lock = threading.Lock()
        self._output_builders = {key: self._read_output(record) for key, record in document["outputs"].items()}
        self._output_layers: dict[str, CompiledOutputLayer] = {}

    @property
    def max_target_positions(self) -> int:
        return self.network.decoder.config.max_positions

    def _read_output(self, record: Record) -> Callable[[], CompiledOutputLayer]:
        """Validates an output layer, and returns a function that loads it."""
        decoder = self.network.decoder
        vocabulary_size, embed_dim = decoder.output_size, decoder.config.embed_dim
        load = partial(load_linear, arrays=self._arrays)
        if "down" in record:
            down = read_linear(record["down"], embed_dim, None, int8=True)
            up = read_linear(record["up"], down.column_count, vocabulary_size, int8=True)
            exact_parameters = (
                require_array("the output weight", record["weight"], np.uint16, vocabulary_size, embed_dim),
                require_array("mean_weight", record["mean_weight"], np.float32, 1, embed_dim),
                require_array("the output bias", record["bias"], np.float32, vocabulary_size),
            )
            return lambda: CompiledOutputLayer(
                embed_dim, build_rescored_projection(load(down), load(up), *exact_parameters), vocabulary_size
            )
        token_ids = require_array("token_ids", record["token_ids"], np.int64, None)
        has_special_symbols = token_ids[: len(SPECIAL_SYMBOLS)].tolist() == list(range(len(SPECIAL_SYMBOLS)))
        is_in_range = token_ids.min() >= 0 and token_ids.max() < vocabulary_size
        require(has_special_symbols and is_in_range, "token_ids must start with the special symbols, and be in range")
        linear = read_linear(record["linear"], embed_dim, len(token_ids), self.is_int8)
        return lambda: CompiledOutputLayer(embed_dim, load(linear), vocabulary_size, token_ids)

    def get_output_layer(self, special_ids: SpecialTokenIds) -> CompiledOutputLayer:
        key = ANY_DIRECTION if ANY_DIRECTION in self._output_builders else format_direction_key(special_ids)
        if key not in self._output_builders:
            raise InputError(
                f"this model was compiled only for {self._directions}; choose one of them with --source-lang and "
                "--target-lang, or export it again with other --directions"
            )
        with self._lock:
            if key not in self._output_layers:
                self._output_layers[key] = self._output_builders[key]()
            return self._output_layers[key]

    def start_decoding(
        self, source: np.ndarray, special_ids: SpecialTokenIds, beam_size: int, options: SearchOptions
    ) -> CpuRuntimeBeamDecoder:
        output_layer = self.get_output_layer(special_ids)
        state = CompiledDecoderState(self.network.decoder, self.network.encoder.encode(source), beam_size)
        return CpuRuntimeBeamDecoder(state, output_layer, len(source) * beam_size, options.temperature)

    def compute_cross_attention(self, source: np.ndarray, target: np.ndarray) -> list[np.ndarray]:
        network = self.network
        return compute_compiled_cross_attention(network.decoder, target, network.encoder.encode(source), source != PAD)


class CompiledModel:
    """The contents of the directory `path`. Raises InputError if they are incomplete, modified or inconsistent."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        try:
            document, arrays = read_document(Path(path))
            self.metadata = ModelMetadata.from_weights({METADATA_KEY: document["metadata"]}, self.name)
            self.vocabularies = Vocabularies.from_state(self.metadata.vocabularies)
            self.summary: dict[str, Any] = dict(document["summary"])
            self.backend = CompiledModelBackend(document, arrays)
            self._validate_vocabularies()
        except InputError:
            raise
        except (FileNotFoundError, ValueError, UnsupportedNetworkError) as error:
            raise InputError(f"{path} is not a valid compiled model: {error}; export it again") from error
        except (LookupError, TypeError, AttributeError, OverflowError, RuntimeError) as error:
            raise InputError(f"{path} is not a valid compiled model: {error!r}; export it again") from error
        self.summary["file_bytes"] = sum(file.stat().st_size for file in Path(path).iterdir() if file.is_file())

    def _validate_vocabularies(self) -> None:
        network, vocabularies = self.backend.network, self.vocabularies
        family = self.metadata.family
        require(family == ("translator" if network.decoder else "bert"), f"its stacks do not form a {family}")
        sizes = [len(vocabulary) for vocabulary in (vocabularies.source, vocabularies.target) if vocabulary]
        row_counts = [stack.output_size for stack in (network.encoder, network.decoder) if stack]
        require(sizes == row_counts, f"its vocabularies have {sizes} symbols, and its embeddings {row_counts} rows")
        class_counts = [head.class_count for head in network.classification_heads.values()]
        label_count = len(vocabularies.labels)
        require(
            class_counts == [label_count][:label_count], f"{label_count} labels, but heads of {class_counts} classes"
        )
