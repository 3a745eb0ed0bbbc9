"""The BeamDecoder of the CPU runtime, which computes nothing for pruned or finished beams."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from fairseq_plugin.backends.cpu.compiled_stack import CompiledDecoderState
from fairseq_plugin.backends.cpu.output_layer import CompiledOutputLayer
from fairseq_plugin.backends.cpu.runtime.executor import BoundKernel
from fairseq_plugin.backends.cpu.runtime.logits import select_topk_candidates
from fairseq_plugin.backends.cpu.runtime.program import Workspace, get_thread_team
from fairseq_plugin.search.beam_decoder import LogitBias
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import EOS

type LogitChunks = Iterator[tuple[slice, np.ndarray]]  # rows of the live beams, and their logits
# Maps logits [B, K, columns], cumulative log-probabilities, a bias and a count to the top scores and their indices.
type TopCandidateFinder = Callable[[np.ndarray, np.ndarray, LogitBias, int], tuple[np.ndarray, np.ndarray]]

LOGIT_CHUNK_SIZE = 1 << 18  # in elements; a chunk fits in the CPU cache
MAX_FUSED_CANDIDATE_COUNT = 256  # the fused top-k is an insertion sort, and sampling may ask for every token


class DecoderState(Protocol):
    """A CompiledDecoderState, or the state of an eager decoder."""

    def decode_live_beams(self, tokens: np.ndarray, live_beams: tuple[np.ndarray, ...]) -> np.ndarray: ...

    def reorder_beams(self, parents: np.ndarray) -> None: ...

    def select_sequences(self, order: np.ndarray) -> None: ...


class CpuRuntimeBeamDecoder:
    """Decodes with `state` and a compiled `output_layer`, for at most `max_row_count` beams in total.

    `find_top_candidates` replaces the fused top-k for more than MAX_FUSED_CANDIDATE_COUNT candidates.
    """

    def __init__(
        self,
        state: DecoderState,
        output_layer: CompiledOutputLayer,
        max_row_count: int,
        temperature: float,
        find_top_candidates: TopCandidateFinder | None = None,
    ) -> None:
        self.state = state
        self.output_layer = output_layer
        self.temperature = temperature
        self.find_top_candidates = find_top_candidates
        self.max_chunk_rows = max(LOGIT_CHUNK_SIZE // output_layer.column_count, output_layer.min_chunk_rows)
        self._allocate_workspace(max_row_count)

    def _allocate_workspace(self, row_count: int) -> None:
        self.chunk_rows = min(self.max_chunk_rows, row_count)
        self.workspace = Workspace(self.output_layer.program, self.chunk_rows, get_thread_team())

    def merge(self, other: CpuRuntimeBeamDecoder, beam_size: int) -> None:
        assert isinstance(self.state, CompiledDecoderState) and isinstance(other.state, CompiledDecoderState)
        self.state.merge(other.state, beam_size)
        if self.chunk_rows < self.max_chunk_rows:
            self._allocate_workspace(self.max_chunk_rows)

    def prefill(self, tokens: np.ndarray) -> None:
        self.state.decode_live_beams(tokens, np.ones_like(tokens).nonzero())

    def step_topk(
        self, tokens: np.ndarray, cumulative_log_probs: np.ndarray, logit_bias: LogitBias, candidate_count: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        live_beams = (cumulative_log_probs > -np.inf).nonzero()
        hidden_states = self.state.decode_live_beams(tokens, live_beams)
        token_to_column = self.output_layer.token_to_column
        logit_chunks = self._iterate_logit_chunks(hidden_states, token_to_column[logit_bias.masked_token_ids])
        column_bias = logit_bias._replace(
            shared_token_ids=token_to_column[logit_bias.shared_token_ids],
            per_beam_token_ids=token_to_column[logit_bias.per_beam_token_ids],
            masked_token_ids=logit_bias.masked_token_ids[:0],
        )
        is_fused = candidate_count <= MAX_FUSED_CANDIDATE_COUNT or self.find_top_candidates is None
        select = self._select_fused if is_fused else self._select_unfused
        top_scores, top_indices = select(logit_chunks, live_beams, cumulative_log_probs, column_bias, candidate_count)
        parents, columns = np.divmod(top_indices, self.output_layer.column_count)
        return top_scores, parents, self.output_layer.column_to_token[columns]

    def _iterate_logit_chunks(self, hidden_states: np.ndarray, masked_columns: np.ndarray) -> LogitChunks:
        for start in range(0, len(hidden_states), self.chunk_rows):
            chunk = slice(start, start + self.chunk_rows)
            logits = self.workspace.run(hidden_states[chunk])
            if np.isnan(logits[:, EOS]).any():  # the top-k kernel would skip such a row
                raise InputError("log-probabilities contain NaN; check the network's weights for NaN or overflow")
            if self.temperature != 1:
                logits /= self.temperature
            if len(masked_columns):
                logits[:, masked_columns] = -np.inf
            yield chunk, logits

    def _select_fused(
        self,
        logit_chunks: LogitChunks,
        live_beams: tuple[np.ndarray, ...],
        cumulative_log_probs: np.ndarray,
        column_bias: LogitBias,
        candidate_count: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        sequence_indices, beam_indices = map(np.ascontiguousarray, live_beams)
        bias_arrays = (
            column_bias.shared_token_ids,
            column_bias.shared_biases,
            column_bias.per_beam_token_ids,
            column_bias.per_beam_biases,
            column_bias.force_eos,
        )
        inputs = list(map(np.ascontiguousarray, (cumulative_log_probs, *bias_arrays)))
        top_scores = np.full((len(cumulative_log_probs), candidate_count), -np.inf, np.float32)
        top_indices = np.zeros(top_scores.shape, np.int64)
        for chunk, logits in logit_chunks:
            beams = sequence_indices[chunk], beam_indices[chunk]
            BoundKernel(select_topk_candidates, logits, *beams, *inputs, top_scores, top_indices)()
        return top_scores, top_indices

    def _select_unfused(
        self,
        logit_chunks: LogitChunks,
        live_beams: tuple[np.ndarray, ...],
        cumulative_log_probs: np.ndarray,
        column_bias: LogitBias,
        candidate_count: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        all_logits = np.zeros((*cumulative_log_probs.shape, self.output_layer.column_count), np.float32)
        for chunk, logits in logit_chunks:
            all_logits[live_beams[0][chunk], live_beams[1][chunk]] = logits
        assert self.find_top_candidates is not None
        return self.find_top_candidates(all_logits, cumulative_log_probs, column_bias, candidate_count)

    def reorder_beams(self, parents: np.ndarray) -> None:
        self.state.reorder_beams(parents)

    def select_sequences(self, order: np.ndarray) -> None:
        self.state.select_sequences(order)
