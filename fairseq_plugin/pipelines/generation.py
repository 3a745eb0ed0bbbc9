"""Prompt in, text out, for a language model or an encoder-decoder, with no preprocessing or postprocessing."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, TypedDict

import numpy as np

from fairseq_plugin.backends.batching import BatchOptions, map_batches
from fairseq_plugin.pipelines.base import Pipeline
from fairseq_plugin.pipelines.lines import map_nonblank_lines
from fairseq_plugin.search.beam import Hypothesis
from fairseq_plugin.search.generation_options import DEFAULT_MAX_NEW_TOKENS, GenerationOptions
from fairseq_plugin.search.prompt_search import PromptSearch
from fairseq_plugin.search.sampling import RandomGenerator, Sampler
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import PAD, SpecialTokenIds

if TYPE_CHECKING:
    from torch import Tensor

# A batch of a language model takes an extra decoding step for each token by which its prompts differ in length.
PROMPT_LENGTH_BUCKET_SIZE = 32


class GenerationResult(TypedDict):
    """The result of `generate(json=True)` for one prompt."""

    text: str
    tokens: int  # the number of generated tokens, including a final </s>
    finish_reason: Literal["stop", "length"]


class _Request(NamedTuple):
    ids: list[int]  # the model's input, with special tokens
    max_length: int  # of the hypothesis, which starts at the decoder's second token
    generator: RandomGenerator


def _scale_progress(batch_options: BatchOptions, weight: float) -> BatchOptions:
    """Returns the options for a part of a job that has the fraction `weight` of its sequences."""
    return batch_options._replace(on_progress=lambda fraction: batch_options.on_progress(weight * fraction))


@dataclass
class PromptGeneration:
    """Runs the backend of `pipeline` on prompts. `encode_prompt` returns a line's ids, with the special tokens."""

    pipeline: Pipeline
    encode_prompt: Callable[[str], list[int]]
    special_ids: SpecialTokenIds
    options: GenerationOptions
    rng: RandomGenerator  # each line spawns a child generator
    prunes_beams: bool = False

    def __post_init__(self) -> None:
        self.backend = self.pipeline.backend
        self.has_encoder = self.pipeline.vocabularies.target is not None
        self.vocabulary = self.pipeline.vocabularies.target or self.pipeline.vocabularies.source
        prompting = self.pipeline.inference_config.prompting
        self.stop_ids = [self.vocabulary.get_id(symbol) for symbol in prompting.stop_symbols] if prompting else []

    def generate(self, lines: list[str], batch_options: BatchOptions) -> list[GenerationResult]:
        """Returns the output for each line. A blank line gives no text, and a line that is too long a LineError."""
        inputs = map_nonblank_lines(lines, self._encode_line)
        generators = self.rng.spawn(len(lines))
        groups: dict[int, dict[int, _Request]] = defaultdict(dict)
        for index, (ids, max_length) in inputs.items():
            groups[self._get_group_key(len(ids))][index] = _Request(ids, max_length, generators[index])

        results = [GenerationResult(text="", tokens=0, finish_reason="stop") for _ in lines]
        for group in groups.values():
            requests = list(group.values())
            group_options = _scale_progress(batch_options, len(group) / len(inputs))
            prompts = [request.ids for request in requests]
            hypotheses = map_batches(
                self._search_batch, prompts, self.backend, group_options, self.options.beam, requests
            )
            for index, prompt, hypothesis in zip(group, prompts, hypotheses, strict=True):
                results[index] = self._build_result(prompt, hypothesis)
        return results

    def _get_group_key(self, prompt_length: int) -> int:
        """Only prompts with the same key share a batch."""
        if self.has_encoder:
            return 0
        needs_equal_lengths = self.options.beam > 1 or self.options.min_new_tokens > 0
        return prompt_length if needs_equal_lengths else prompt_length // PROMPT_LENGTH_BUCKET_SIZE

    def _encode_line(self, line: str) -> tuple[list[int], int]:
        """Returns the `ids` and the `max_length` of a _Request."""
        options = self.options
        ids = self.pipeline.validate_length(self.encode_prompt(line))
        if not ids:
            raise InputError("the model's tokenizer has no token for any character of the prompt")
        prompt_length = len(self.special_ids.decoder_prefix if self.has_encoder else ids)
        max_new_tokens = options.max_new_tokens or DEFAULT_MAX_NEW_TOKENS
        if options.max_total_tokens and not options.max_new_tokens:
            max_new_tokens = options.max_total_tokens - prompt_length
            if max_new_tokens < 1:
                raise InputError(
                    f"the prompt has {prompt_length} tokens, but the model's generation config allows "
                    f"{options.max_total_tokens} with the output; pass --max-new-tokens"
                )
        uncounted_length = 0 if self.has_encoder else prompt_length - 1  # forced tokens count as new ones
        max_length = max(uncounted_length + max_new_tokens - options.forces_eos, prompt_length)
        return ids, min(max_length, self.backend.max_target_positions)

    def _search_batch(self, tokens: Tensor, requests: Sequence[_Request]) -> list[Hypothesis]:
        """Returns the best hypothesis for each row of `tokens` [B, T], the padded ids of `requests`."""
        special_ids = self.special_ids
        prompts = np.tile(special_ids.decoder_prefix, (len(requests), 1)) if self.has_encoder else tokens.cpu().numpy()
        common_length = int((prompts != PAD).sum(1).min())
        uncounted_length = 0 if self.has_encoder else common_length - 1
        max_lengths = np.array([request.max_length for request in requests])
        options = replace(
            self.options.to_search_options(),
            min_len=min(uncounted_length + self.options.min_new_tokens, int(max_lengths.min())),
            max_len_b=int(max_lengths.max()),
            length_offset=-uncounted_length,
        )
        beam_size = min(options.beam, len(self.vocabulary) - 1)
        if self.prunes_beams and beam_size > 1:
            options = options.with_pruning()

        with self.backend.search_lock:
            source = tokens if self.has_encoder else tokens[:, :uncounted_length]
            decoder = self.backend.start_decoding(source, special_ids, beam_size, options)
            for position in range(uncounted_length, common_length - 1):
                decoder.prefill(prompts[:, position, None].copy())
            search = PromptSearch(
                decoder, beam_size, max_lengths, options, PAD, special_ids.suppressed_ids, special_ids.masked_ids
            )
            search.set_prompts(prompts, common_length)
            search.set_stop_ids(self.stop_ids)
            search.counts_forced_eos = self.options.forces_eos
            if self.options.is_sampling:
                generators = [request.generator for request in requests]
                search.sampler = Sampler(self.options, generators, len(self.vocabulary))
            return [hypotheses[0] for hypotheses in search.run()]

    def _build_result(self, prompt: list[int], hypothesis: Hypothesis) -> GenerationResult:
        if self.has_encoder:
            ids = hypothesis.tokens[len(self.special_ids.decoder_prefix) - 1 :].tolist()
            text = self.vocabulary.decode_continuation([], ids)  # unlike `decode`, it keeps whitespace
        else:
            ids = hypothesis.tokens[len(prompt) - 1 :].tolist()
            text = self.vocabulary.decode_continuation(prompt, ids)
        return GenerationResult(
            text=text, tokens=len(ids), finish_reason="length" if hypothesis.reached_max_length else "stop"
        )
