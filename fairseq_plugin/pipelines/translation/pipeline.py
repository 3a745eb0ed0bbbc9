"""The translation pipeline: preprocessing, search with retries, and postprocessing.

A line is split into segments, and each segment into sentences. The first attempt changes a sentence as little as the
vocabulary allows, and its output stands if it preserves all markup and numbers. Otherwise the sentence is retried with
surrogates for its protected spans, and without its inline tags. Postprocessing then restores the spans, the letter
case and the tags.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from fairseq_plugin.backends.batching import DEFAULT_BATCH_OPTIONS, BatchOptions
from fairseq_plugin.checkpoint.inference_config import DEFAULT_LENGTH_STATS, InferenceConfig
from fairseq_plugin.pipelines.base import Pipeline
from fairseq_plugin.pipelines.translation.attempt import (
    CORRUPT_MARKUP_PENALTY,
    MAX_RETRIES,
    AttemptPlan,
    TranslationAttempt,
    build_attempt,
)
from fairseq_plugin.pipelines.translation.full_width import CJK_CHARACTER, FullWidthRestorer
from fairseq_plugin.pipelines.translation.line_preprocessor import LineParts, LinePreprocessor, collect_attempts
from fairseq_plugin.pipelines.translation.markers import MARKER, DocumentLine
from fairseq_plugin.pipelines.translation.parts import LanguagePair
from fairseq_plugin.pipelines.translation.postprocessing.aligned_translation import AlignedTranslation
from fairseq_plugin.pipelines.translation.postprocessing.postprocess import needs_alignment, postprocess_sentence
from fairseq_plugin.pipelines.translation.postprocessing.token_alignment import compute_alignments, find_token_offsets
from fairseq_plugin.pipelines.translation.preprocessing.glossary import Glossary
from fairseq_plugin.pipelines.translation.preprocessing.preprocess import PreprocessedSentence
from fairseq_plugin.pipelines.translation.preprocessing.segmentation import SentenceSeparator
from fairseq_plugin.pipelines.translation.preprocessing.surrogates import SurrogateSelector
from fairseq_plugin.pipelines.translation.unknown_tokens import REPLACEMENT_CHARACTER, UnknownTokenRestorer
from fairseq_plugin.pipelines.translation.vocabulary_stats import VocabularyStats
from fairseq_plugin.search.beam import EMPTY_HYPOTHESIS, Hypothesis
from fairseq_plugin.search.options import SoftConstraints
from fairseq_plugin.text.languages import is_text_to_text
from fairseq_plugin.text.vocabulary import Vocabularies
from fairseq_plugin.utils.errors import InputError, LineError, emit_warning
from fairseq_plugin.utils.symbols import UNK, SpecialTokenIds

if TYPE_CHECKING:
    from fairseq_plugin.backends.base import Backend
    from fairseq_plugin.nn.translator import Translator

# A translation below this fraction of its expected length causes a warning, unless that length is below the minimum.
MIN_LENGTH_FRACTION = 0.45
MIN_EXPECTED_LENGTH = 12
# A small batch costs about as much as a slightly larger one, so up to this many sentences run all retries at once.
MAX_SPECULATIVE_RETRY_SENTENCES = 8
# The lower layers of a decoder this deep attend to the next source word, which would shift tags by one word.
MIN_DEEP_DECODER_LAYERS = 6
_CJK_CHARACTER = re.compile(CJK_CHARACTER)  # no space separates sentences after one


class SearchFunction(Protocol):
    """A batched search: `TranslationSearch`, or an adapter for fairseq's generator."""

    @property
    def special_ids(self) -> SpecialTokenIds: ...

    def __call__(
        self,
        sentences: Sequence[Sequence[int]],
        soft_constraints: Sequence[SoftConstraints] | None,
        batch_options: BatchOptions,
        /,
    ) -> list[list[Hypothesis]]: ...


class PostprocessedSentence(NamedTuple):
    """One final translation of a sentence."""

    text: str
    aligned_translation: AlignedTranslation | None = None  # None if the model output needed no postprocessing


class Translation(NamedTuple):
    """The result for one line."""

    texts: list[str]  # best first; the k-th joins the k-th translation of each sentence
    attempts: list[TranslationAttempt]  # the selected attempt of each sentence
    line_parts: LineParts
    sentences: list[list[PostprocessedSentence]]  # the translations of each sentence, best first


class TranslationPipeline(Pipeline):
    def __init__(
        self, backend: Backend[Translator], vocabularies: Vocabularies, inference_config: InferenceConfig
    ) -> None:
        super().__init__(backend, vocabularies, inference_config)
        assert vocabularies.target is not None
        self.target_vocabulary = vocabularies.target
        self.compute_alignments: Callable[..., list[np.ndarray]] = partial(compute_alignments, backend)
        self.is_text_to_text = is_text_to_text(vocabularies.languages)
        self.vocab_stats = VocabularyStats(vocabularies.source)
        self.target_vocab_stats = VocabularyStats(vocabularies.target)
        self.surrogate_selector = SurrogateSelector(self.vocab_stats, self.target_vocab_stats)
        self.unknown_token_restorer = UnknownTokenRestorer(self.target_vocab_stats, inference_config.added_letters)
        self.full_width_restorer = FullWidthRestorer(vocabularies.target)
        # Half of the position limit is reserved for surrogates, and for a translation that is longer than its source.
        network = backend.network
        max_length = max(min(network.encoder.config.max_positions, network.decoder.config.max_positions) // 2, 1)
        length_stats = inference_config.length_stats or DEFAULT_LENGTH_STATS
        self.length_stats = length_stats._replace(
            mean_source_length=min(length_stats.mean_source_length, max_length),
            max_source_length=min(length_stats.max_source_length, max_length),
        )
        self.preprocessor = LinePreprocessor(self.vocab_stats, self.surrogate_selector, self.length_stats)

    def translate(
        self,
        lines: Sequence[str],
        search: SearchFunction,
        batch_options: BatchOptions = DEFAULT_BATCH_OPTIONS,
        direction: Sequence[str] = (),
        as_is: bool = False,
        glossary: Glossary | None = None,
        nbest: int = 1,
    ) -> list[Translation]:
        """Translates each of `lines` with `search`, and postprocesses up to `nbest` hypotheses of each sentence.

        `direction` is the source and the target language, and defaults to those of the vocabularies. With `as_is`, each
        line is passed to the model whole, with no pre- or postprocessing, as it always is for a text-to-text model.
        """
        languages = LanguagePair(*(direction or self.vocabularies.languages))
        if self.is_text_to_text:
            if glossary:
                raise InputError("--glossary requires a translator, but this is a text-to-text model; remove it")
            as_is = True
        if as_is and glossary:
            raise InputError("--as-is and --glossary are mutually exclusive, since --as-is disables preprocessing")
        if self.vocab_stats.is_pretokenized:
            self._validate_pretokenized(lines)
        if as_is:
            parts_by_line = self._encode_whole_lines(lines, search.special_ids)
        else:
            parts_by_line = self.preprocessor.preprocess_lines(lines, languages, glossary)
        attempts = self._search_with_retries(collect_attempts(parts_by_line), search, batch_options)
        sentences = self._postprocess_attempts(attempts, search.special_ids, nbest, batch_options.without_progress())

        remaining_attempts = iter(attempts)
        remaining_sentences = iter(sentences)
        translations = []
        for line, line_parts in zip(lines, parts_by_line, strict=True):
            line_attempts = [next(remaining_attempts) for part in line_parts if isinstance(part, TranslationAttempt)]
            line_sentences = list(islice(remaining_sentences, len(line_attempts)))
            sentences_by_rank = list(zip(*line_sentences, strict=False)) or [()]
            texts = ["".join(render_line_parts(line_parts, same_rank)) for same_rank in sentences_by_rank]
            is_constrained = glossary and glossary.may_match(line)
            if isinstance(line, DocumentLine) and not is_constrained and all(map(self._is_copy, line_attempts)):
                texts[0] = line  # postprocessing would only normalize it
            translations.append(Translation(texts, line_attempts, line_parts, line_sentences))
            self._warn_if_incomplete(line, line_attempts)
            self._warn_if_unknown_tokens(line, line_attempts, texts[0])
        return translations

    def decode_hypothesis(self, attempt: TranslationAttempt, hypothesis: Hypothesis) -> str:
        ids = hypothesis.tokens.tolist()
        if attempt.is_as_is:
            return self.target_vocabulary.decode(ids)
        return self.full_width_restorer.restore(self.unknown_token_restorer.decode(ids, attempt.languages.target))

    def _is_copy(self, attempt: TranslationAttempt) -> bool:
        """Whether the model's best output for `attempt` is its input."""
        output = self.target_vocabulary.decode(attempt.hypotheses[0].tokens.tolist())
        return output == self.vocabularies.source.decode(attempt.ids)

    def _validate_pretokenized(self, lines: Sequence[str]) -> None:
        """Checks the input of a model that has a subword vocabulary but no tokenizer."""
        error_hint = (
            "the model has no tokenizer, so it needs text that is split into its subword pieces. "
            "Tokenize the input, or import the model with its tokenizer files"
        )
        for line_number, (line, ids) in enumerate(zip(lines, self.vocabularies.source.encode(lines), strict=True), 1):
            if "▁" in self.vocab_stats.seen_characters and "▁" not in line and any(map(str.isalpha, line)):
                raise LineError(line_number, f"this is raw text, but {error_hint}")
            if UNK in ids:
                emit_warning(f"{ids.count(UNK)} of the words in {line[:60]!r} are unknown: {error_hint}")

    def _encode_whole_lines(self, lines: Sequence[str], special_ids: SpecialTokenIds) -> list[LineParts]:
        max_positions = self.input_module.config.max_positions
        parts_by_line: list[LineParts] = []
        for line_number, (line, ids) in enumerate(zip(lines, self.vocabularies.source.encode(lines), strict=True), 1):
            token_count = len(special_ids.add_special_tokens(ids))
            if token_count > max_positions:
                advice = "shorten the line" if self.is_text_to_text else "split the line, or remove --as-is"
                raise LineError(
                    line_number,
                    f"{token_count} tokens, but the model's maximum input length is {max_positions}; {advice}",
                )
            parts_by_line.append(
                [TranslationAttempt(PreprocessedSentence(), line, is_as_is=True, ids=ids)] if ids else []
            )
        return parts_by_line

    def _search_with_retries(
        self, first_attempts: list[TranslationAttempt], search: SearchFunction, batch_options: BatchOptions
    ) -> list[TranslationAttempt]:
        """Returns, for each sentence, its first attempt with no violations, or else the one with the fewest."""
        best_attempts = list(first_attempts)
        best_violation_counts = [math.inf] * len(first_attempts)
        pending = list(enumerate(first_attempts))  # each attempt with the index of its sentence
        retry_plans: dict[int, list[AttemptPlan]] = {}  # the remaining retries, by sentence index
        while pending:
            sources = [attempt.ids for _, attempt in pending]
            soft_constraints = [attempt.soft_constraints for _, attempt in pending]
            results = search(sources, soft_constraints, batch_options)
            for (index, attempt), hypotheses in zip(pending, results, strict=True):
                attempt.hypotheses = hypotheses or [EMPTY_HYPOTHESIS]
                violation_count = self.count_violations(attempt, attempt.hypotheses[0])
                if violation_count < best_violation_counts[index]:
                    best_attempts[index] = attempt
                    best_violation_counts[index] = violation_count
                if violation_count and index not in retry_plans:
                    retry_plans[index] = attempt.plan_retries(self.decode_hypothesis(attempt, attempt.hypotheses[0]))

            failed_attempts = {index: first_attempts[index] for index in retry_plans if best_violation_counts[index]}
            retry_count = MAX_RETRIES if len(failed_attempts) <= MAX_SPECULATIVE_RETRY_SENTENCES else 1
            retries = [
                (index, build_attempt(attempt.sentence, attempt.languages, self.surrogate_selector, plan))
                for index, attempt in failed_attempts.items()
                for plan in retry_plans[index][:retry_count]
            ]
            retry_plans = {index: retry_plans[index][retry_count:] for index in failed_attempts}
            self.preprocessor.encode_attempts([attempt for _, attempt in retries])
            max_length = 2 * self.length_stats.max_source_length
            pending = [(index, attempt) for index, attempt in retries if len(attempt.ids) < max_length]
            batch_options = batch_options.without_progress()
        for attempt in best_attempts:
            if attempt.is_verbatim:
                attempt.hypotheses[1:] = [
                    hypothesis
                    for hypothesis in attempt.hypotheses[1:]
                    if self.count_violations(attempt, hypothesis) < CORRUPT_MARKUP_PENALTY
                ]
        return best_attempts

    def count_violations(self, attempt: TranslationAttempt, hypothesis: Hypothesis) -> float:
        """Returns `attempt.count_violations` for `hypothesis`, which is not decoded if the line has no parts."""
        return attempt.count_violations(self.decode_hypothesis(attempt, hypothesis)) if attempt.sentence.parts else 0

    def _postprocess_attempts(
        self,
        attempts: list[TranslationAttempt],
        special_ids: SpecialTokenIds,
        nbest: int,
        batch_options: BatchOptions,
    ) -> list[list[PostprocessedSentence]]:
        """Returns the final translations of the `nbest` best hypotheses of each attempt."""
        sentences = [
            [
                PostprocessedSentence(self.decode_hypothesis(attempt, hypothesis))
                for hypothesis in attempt.hypotheses[:nbest]
            ]
            for attempt in attempts
        ]
        # The source ids and target ids of each hypothesis to postprocess, by attempt index and rank.
        id_pairs = {
            (index, rank): (attempt.ids, hypothesis.tokens[:-1].tolist())
            for index, attempt in enumerate(attempts)
            if attempt.sentence.needs_postprocessing()
            for rank, hypothesis in enumerate(attempt.hypotheses[:nbest])
        }
        keys_to_align = [
            (index, rank) for index, rank in id_pairs if needs_alignment(attempts[index], sentences[index][rank].text)
        ]
        is_deep = len(self.backend.network.decoder.get_cross_attentions()) >= MIN_DEEP_DECODER_LAYERS
        alignments = self.compute_alignments(
            special_ids, [id_pairs[key] for key in keys_to_align], batch_options, use_upper_layers=is_deep
        )
        alignments_by_key = dict(zip(keys_to_align, alignments, strict=True))
        for (index, rank), (source_ids, target_ids) in id_pairs.items():
            attempt = attempts[index]
            text = sentences[index][rank].text
            aligned_translation = AlignedTranslation(
                text,
                self.target_vocab_stats.is_pretokenized,
                weights=alignments_by_key.get((index, rank), np.zeros((len(target_ids), len(source_ids)))),
                target_offsets=find_token_offsets(target_ids, self.target_vocabulary, text),
                source_offsets=find_token_offsets(source_ids, self.vocabularies.source, attempt.text),
            )
            text = postprocess_sentence(attempt, text, aligned_translation, self.target_vocab_stats)
            sentences[index][rank] = PostprocessedSentence(text, aligned_translation)
        return sentences

    def _warn_if_unknown_tokens(self, line: str, attempts: list[TranslationAttempt], text: str) -> None:
        if not self.unknown_token_restorer.drops_unknown_tokens:
            return
        if attempts and attempts[0].is_as_is:
            if UNK in attempts[0].hypotheses[0].tokens.tolist():
                emit_warning(
                    f"the translation of {_quote_line(line)} omits characters that the model generated as <unk>; "
                    "remove --as-is to restore them"
                )
        elif text.count(REPLACEMENT_CHARACTER) > line.count(REPLACEMENT_CHARACTER):
            emit_warning(
                f"the translation of {_quote_line(line)} has U+FFFD where the model generated <unk>, "
                "because its vocabulary lacks a character"
            )

    def _warn_if_incomplete(self, line: str, attempts: list[TranslationAttempt]) -> None:
        for attempt in attempts:
            hypothesis = attempt.hypotheses[0]
            length = len(hypothesis.tokens)
            expected_length = self.length_stats.length_ratio * len(attempt.ids)
            if hypothesis.reached_max_length:
                emit_warning(
                    f"the translation of {_quote_line(line)} was truncated "
                    f"at the maximum output length of {length} tokens"
                )
                return
            is_short = expected_length >= MIN_EXPECTED_LENGTH and length < MIN_LENGTH_FRACTION * expected_length
            if is_short and not self.is_text_to_text:
                emit_warning(
                    f"the translation of {_quote_line(line)} is far shorter than its source ({length} tokens, expected "
                    f"about {expected_length:.0f}), so it may be incomplete"
                )
                return


def _quote_line(line: str) -> str:
    """Returns the start of `line` for a message, without a document's markers."""
    return repr(MARKER.sub("", line)[:60])


def render_line_parts(line_parts: LineParts, sentences: Iterable[PostprocessedSentence]) -> list[str]:
    """Returns the output text of each of `line_parts`. `sentences` has one translation for each attempt among them."""
    texts: list[str] = []
    remaining_sentences = iter(sentences)
    for part in line_parts:
        if isinstance(part, SentenceSeparator) and len(part) <= 1:
            texts.append("" if _CJK_CHARACTER.match(MARKER.sub("", texts[-1])[-1:]) else " ")
        else:
            texts.append(part if isinstance(part, str) else next(remaining_sentences).text)
    return texts
