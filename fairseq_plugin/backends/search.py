"""Runs the beam search on a backend, for a batch of sources or of prompts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fairseq_plugin.search.beam import BeamSearch, Hypothesis
from fairseq_plugin.search.options import SearchOptions, SoftConstraints
from fairseq_plugin.utils.arrays import Array, convert_to_numpy, open_inference_mode
from fairseq_plugin.utils.symbols import PAD, SpecialTokenIds

if TYPE_CHECKING:
    from torch import Tensor

    from fairseq_plugin.backends.base import Backend
    from fairseq_plugin.nn.autoregressive_decoder import AutoregressiveDecoder
    from fairseq_plugin.nn.language_model import LanguageModel
    from fairseq_plugin.nn.translator import Translator

DEFAULT_SPECIAL_TOKEN_IDS = SpecialTokenIds()


@open_inference_mode()
def run_beam_search(
    backend: Backend[Translator],
    source: Array,
    options: SearchOptions,
    special_ids: SpecialTokenIds = DEFAULT_SPECIAL_TOKEN_IDS,
    soft_constraints: Sequence[SoftConstraints] = (),
    run_search: Callable[[BeamSearch], list[list[Hypothesis]]] = BeamSearch.run,
) -> list[list[Hypothesis]]:
    """Returns the hypotheses for each row of the padded token ids `source` [B, S], best first.

    The decoder first reads `special_ids.decoder_prefix`, which the hypotheses exclude. `soft_constraints` is empty or
    has an entry for each row; the returned scores exclude its bonuses.
    """
    source_lengths = convert_to_numpy((source != PAD).sum(1))
    beam_size = _get_beam_size(backend.network.decoder, options)
    beam_decoder = backend.start_decoding(source, special_ids, beam_size, options)
    *prefill_tokens, start_token = special_ids.decoder_prefix
    for token in prefill_tokens:
        beam_decoder.prefill(np.full((len(source), 1), token))
    max_lengths = options.compute_max_lengths(source_lengths, backend.max_target_positions - len(prefill_tokens))
    search = BeamSearch(
        beam_decoder, beam_size, max_lengths, options, start_token, special_ids.suppressed_ids, special_ids.masked_ids
    )
    if not any(constraints.tokens for constraints in soft_constraints):
        return run_search(search)
    search.set_constraints(soft_constraints)
    return [
        [_subtract_bonus(hypothesis, constraints, options) for hypothesis in hypotheses]
        for hypotheses, constraints in zip(run_search(search), soft_constraints, strict=True)
    ]


def _get_beam_size(decoder: AutoregressiveDecoder, options: SearchOptions) -> int:
    return min(options.beam, decoder.output_size - 1)


def _subtract_bonus(hypothesis: Hypothesis, constraints: SoftConstraints, options: SearchOptions) -> Hypothesis:
    cumulative_bonuses = np.isin(hypothesis.tokens, constraints.tokens).cumsum(dtype=np.float32) * constraints.bonus
    cumulative_log_probs = hypothesis.cumulative_log_probs - cumulative_bonuses
    score = float(cumulative_log_probs[-1]) / options.compute_length_penalty(len(cumulative_log_probs))
    return hypothesis._replace(score=score, cumulative_log_probs=cumulative_log_probs)


@open_inference_mode()
def continue_prompts(
    backend: Backend[LanguageModel], prompts: Tensor, options: SearchOptions
) -> list[list[Hypothesis]]:
    """Returns the hypotheses for each row of `prompts` [B, T], best first. They include the prompt.

    `prompts` has no padding, and each row starts with the model's start token.
    `options.max_len_b` counts from the end of the prompt.
    """
    model = backend.network
    batch_size = len(prompts)
    prefix_length = prompts.shape[1] - 1
    options = replace(options, max_len_b=options.max_len_b + prefix_length)
    beam_size = _get_beam_size(model.decoder, options)
    beam_decoder = backend.start_decoding(prompts[:, :-1], DEFAULT_SPECIAL_TOKEN_IDS, beam_size, options)
    max_lengths = options.compute_max_lengths(
        np.full(batch_size, prefix_length + 1), model.decoder.config.max_positions
    )
    search = BeamSearch(beam_decoder, beam_size, max_lengths, options, int(prompts[0, 0]))
    if prefix_length:
        log_probs = model.compute_target_log_probs(prompts[:, :-1], prompts[:, 1:])
        search.set_prefix(prompts.cpu().numpy(), np.pad(convert_to_numpy(log_probs.cumsum(1)), ((0, 0), (1, 0))))
    return search.run()
