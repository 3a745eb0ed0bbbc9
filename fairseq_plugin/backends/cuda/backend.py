"""The CUDA graph backend: each decoding step of a Transformer translator is captured once, and then replayed."""

import functools
import logging

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.backends.base import Backend
from fairseq_plugin.backends.cuda.decoding import CudaGraphBeamDecoder, StaticCachePool
from fairseq_plugin.backends.cuda.graphs import CUDA_GRAPH_LOCK
from fairseq_plugin.backends.eager.backend import EagerBackend
from fairseq_plugin.backends.eager.decoding import EagerDecoderState
from fairseq_plugin.backends.equivalence import require_standard_transformer
from fairseq_plugin.backends.graph import UnsupportedNetworkError
from fairseq_plugin.backends.probe import PROBE_STEP_COUNT, build_probe_tokens, require_close
from fairseq_plugin.backends.support import (
    ARCHITECTURE_CONFIG_FIELDS,
    BASIC_CONFIG_FIELDS,
    INFERENCE_CONFIG_FIELDS,
    require_supported_config,
)
from fairseq_plugin.backends.tracing import trace_stack
from fairseq_plugin.nn.transformer.model import Transformer
from fairseq_plugin.search.beam_decoder import BeamDecoder, LogitBias
from fairseq_plugin.search.options import SearchOptions
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import SpecialTokenIds

logger = logging.getLogger(__name__)

PROBE_TOLERANCE = 0.02
MAX_FUSED_HEAD_DIM = 128
FUSED_TRAINING_CONFIG_FIELDS = BASIC_CONFIG_FIELDS | set(
    "normalize_before learned_pos layernorm_embedding layer_norm_eps literal_formulas fairseq_positions "
    "relative_max_distance rms_norm no_bias gated_feed_forward attention_head_dim".split()
)


def require_fusable_network(network: Transformer) -> None:
    """Raises UnsupportedNetworkError unless the fused training kernels compute what the modules of `network` do."""
    require_standard_transformer(network, FUSED_TRAINING_CONFIG_FIELDS)
    for stack in (network.encoder, network.decoder):
        if stack.config.head_dim > MAX_FUSED_HEAD_DIM:
            raise UnsupportedNetworkError(f"head dimension {stack.config.head_dim} exceeds {MAX_FUSED_HEAD_DIM}")


class CudaGraphBackend(Backend[Transformer]):
    """Captures the decoder's own `forward`. The encoder, and every pass over whole sequences, runs eagerly.

    Raises UnsupportedNetworkError if a graph might not compute what the decoder does.
    """

    name = "CUDA graph"

    def __init__(self, network: Transformer) -> None:
        super().__init__(network)
        self.search_lock = CUDA_GRAPH_LOCK
        self.cache_pool = StaticCachePool()
        require_supported_config(
            network.decoder.config, INFERENCE_CONFIG_FIELDS | ARCHITECTURE_CONFIG_FIELDS, "decoder"
        )
        trace_stack(network.decoder)  # a graph would freeze any branch on a shape or a value, and a trace rejects them
        self._compare_with_eager()
        self.cache_pool = StaticCachePool(_log_capture_error)  # from here on, a failed capture is not fatal

    def start_decoding(
        self, source: Tensor, special_ids: SpecialTokenIds, beam_size: int, options: SearchOptions
    ) -> BeamDecoder:
        state = EagerDecoderState(self.network.decoder, self.network.encoder.encode(source), len(source), beam_size)
        return CudaGraphBeamDecoder(state, self.cache_pool, options)

    @torch.inference_mode()
    def _compare_with_eager(self) -> None:
        try:
            expected = _compute_probe_scores(EagerBackend(self.network))
        except InputError:
            return  # the weights overflow on either backend, which the search reports
        try:
            with self.search_lock:
                actual = _compute_probe_scores(self)
        except (RuntimeError, InputError) as error:
            raise UnsupportedNetworkError(f"the decoding step cannot be captured: {error}") from error
        require_close("the captured decoding step", actual, expected, PROBE_TOLERANCE)


def _log_capture_error(error: RuntimeError) -> None:
    _warn_once("running a decoding step eagerly, since it cannot be captured: " + str(error).partition("\n")[0])


_warn_once = functools.cache(logger.warning)


def _compute_probe_scores(backend: Backend[Transformer]) -> Tensor:
    """[steps, B, 2]: the best log-probabilities after each of a few fixed target tokens."""
    source = build_probe_tokens(backend.network.encoder)
    target = build_probe_tokens(backend.network.decoder).cpu().numpy()[:, :PROBE_STEP_COUNT]
    decoder = backend.start_decoding(source, SpecialTokenIds(), 1, SearchOptions(beam=1))
    log_probs = np.zeros((len(source), 1), np.float32)
    no_bias = LogitBias(
        np.zeros(1, np.int64),
        np.zeros(1, np.float32),
        np.zeros((len(source), 1, 0), np.int64),
        np.zeros((len(source), 1, 0), np.float32),
        np.zeros(len(source), bool),
    )
    return torch.tensor(
        np.array([decoder.step_topk(tokens[:, None].copy(), log_probs, no_bias, 2)[0] for tokens in target.T])
    )
