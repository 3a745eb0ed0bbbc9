"""Word alignment between a source line, as the user wrote it, and its final translation."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import regex

from fairseq_plugin.pipelines.translation.attempt import TranslationAttempt
from fairseq_plugin.pipelines.translation.parts import CharSpan, InlineTag, get_source_text, has_alphanumeric
from fairseq_plugin.pipelines.translation.pipeline import (
    PostprocessedSentence,
    Translation,
    TranslationPipeline,
    render_line_parts,
)
from fairseq_plugin.pipelines.translation.postprocessing.aligned_translation import find_words, get_piece_mask
from fairseq_plugin.pipelines.translation.postprocessing.token_alignment import find_token_offsets
from fairseq_plugin.utils.lazy_pattern import compile_lazily
from fairseq_plugin.utils.word_patterns import LETTER_PATTERN

MIN_LINK_ATTENTION = 0.25  # the fraction of a target word's attention that links it to an additional source word
_APOSTROPHE_OR_HYPHEN = r"['’ʼ‐‑-]|&(?:#39|#x27|apos|rsquo);"
_WORD_CONNECTOR = compile_lazily(rf"(?<={LETTER_PATTERN})(?:{_APOSTROPHE_OR_HYPHEN})(?={LETTER_PATTERN})", regex.V1)

AlignmentLink = tuple[CharSpan, CharSpan]  # a span in the source line, and a span in its translation


class AlignmentWord(NamedTuple):
    line_span: CharSpan  # in the source line, or in the final translation
    model_span: CharSpan  # in the model input or output; a protected span's is in the input, on both sides
    is_protected: bool = False


def align_words(
    pipeline: TranslationPipeline, line: str, translation: Translation, token_alignments: Iterator[np.ndarray]
) -> list[AlignmentLink]:
    """Returns the links between the words of `line` and of its best translation, in target order.

    Consumes one [target tokens, source tokens] array of `token_alignments` for each sentence.
    """
    best_sentences = [sentences[0] for sentences in translation.sentences]
    part_texts = render_line_parts(translation.line_parts, best_sentences)
    remaining_sentences = zip(translation.attempts, best_sentences, strict=True)
    links: list[AlignmentLink] = []
    target_offset = 0
    for part, part_text in zip(translation.line_parts, part_texts, strict=True):
        if isinstance(part, TranslationAttempt):
            attempt, sentence = next(remaining_sentences)
            source_words = _merge_connected_words(
                _find_source_words(attempt, pipeline.vocab_stats.is_pretokenized), line
            )
            target_words = _merge_connected_words(
                _find_target_words(sentence, target_offset, pipeline.target_vocab_stats.is_pretokenized),
                translation.texts[0],
            )
            weights = _compute_word_weights(pipeline, attempt, next(token_alignments), source_words, target_words)
            links += _select_links(weights, source_words, target_words)
        target_offset += len(part_text)
    return links


def _find_plain_words(text: str, line_offset: int, is_pretokenized: bool) -> Iterator[AlignmentWord]:
    """Yields the words of a model input or output `text` that the line contains unchanged, at `line_offset`."""
    for match in find_words(text, is_pretokenized):
        if has_alphanumeric(match["word"]):
            start, end = match.span("word")
            yield AlignmentWord((line_offset + start, line_offset + end), (start, end))


def _find_source_words(attempt: TranslationAttempt, is_pretokenized: bool) -> Iterator[AlignmentWord]:
    sentence = attempt.sentence
    if not sentence.parts:  # the model input is the whole line
        yield from _find_plain_words(attempt.text, 0, is_pretokenized)
        return
    for part, source_span, input_span in zip(sentence.parts, sentence.source_spans, attempt.input_spans, strict=True):
        has_surrogate = part in attempt.surrogates
        if has_surrogate or (not isinstance(part, InlineTag) and has_alphanumeric(get_source_text(part))):
            yield AlignmentWord(source_span, input_span, has_surrogate)


def _find_target_words(
    sentence: PostprocessedSentence, line_offset: int, is_pretokenized: bool
) -> Iterator[AlignmentWord]:
    if sentence.aligned_translation is None:
        yield from _find_plain_words(sentence.text, line_offset, is_pretokenized)
        return
    for word in sentence.aligned_translation.words:
        if not word.is_punctuation:
            start = line_offset + word.final_offset
            model_span = word.protected_source_span or word.output_span
            yield AlignmentWord((start, start + len(word.text)), model_span, word.is_protected)


def _merge_connected_words(words: Iterable[AlignmentWord], line: str) -> list[AlignmentWord]:
    """Merges words that an apostrophe or a hyphen connects, as in "don't" and "T-shirt". Drops the s of "{name}'s"."""
    merged_words: list[AlignmentWord] = []
    for word in words:
        start, end = word.line_span
        connector = _WORD_CONNECTOR.match(line, merged_words[-1].line_span[1]) if merged_words else None
        if not connector or connector.end() != start or word.is_protected:
            merged_words.append(word)
        elif not merged_words[-1].is_protected:
            previous = merged_words[-1]
            merged_words[-1] = AlignmentWord((previous.line_span[0], end), (previous.model_span[0], word.model_span[1]))
        elif end - start != 1:
            merged_words.append(word)
    return merged_words


def _compute_word_weights(
    pipeline: TranslationPipeline,
    attempt: TranslationAttempt,
    token_weights: np.ndarray,
    source_words: list[AlignmentWord],
    target_words: list[AlignmentWord],
) -> np.ndarray:
    """Pools `token_weights` to [target words, source words]: summed over source tokens, averaged over target tokens."""

    def build_word_masks(words: list[AlignmentWord], token_offsets: np.ndarray) -> np.ndarray:
        masks = [get_piece_mask(token_offsets, word.model_span) for word in words]
        return np.array(masks).reshape(len(words), len(token_offsets))

    hypothesis = attempt.hypotheses[0]
    target_text = pipeline.decode_hypothesis(attempt, hypothesis)
    target_offsets = find_token_offsets(hypothesis.tokens[:-1].tolist(), pipeline.target_vocabulary, target_text)
    source_offsets = find_token_offsets(attempt.ids, pipeline.vocabularies.source, attempt.text)
    target_masks = build_word_masks(target_words, target_offsets)
    source_masks = build_word_masks(source_words, source_offsets)
    return target_masks @ token_weights @ source_masks.T / np.maximum(target_masks.sum(1, keepdims=True), 1)


def _select_links(
    weights: np.ndarray, source_words: list[AlignmentWord], target_words: list[AlignmentWord]
) -> list[AlignmentLink]:
    """Links a protected span only to its copy, and each other target word to the source word with the largest weight.

    A source word that is still unlinked is linked to the target word with the largest weight on it, if that exceeds
    `MIN_LINK_ATTENTION`. This links both characters of 中国 to "China".
    """
    columns_by_span = {word.model_span: column for column, word in enumerate(source_words)}
    links = {
        (row, columns_by_span[word.model_span])
        for row, word in enumerate(target_words)
        if word.is_protected and word.model_span in columns_by_span
    }
    protected_columns = {column for _, column in links}
    rows = [row for row, word in enumerate(target_words) if not word.is_protected]
    columns = [column for column in range(len(source_words)) if column not in protected_columns]
    if rows and columns:
        unprotected_weights = weights[np.ix_(rows, columns)]
        best_indices = unprotected_weights.argmax(1)
        links.update((row, columns[index]) for row, index in zip(rows, best_indices, strict=True))
        for index in set(range(len(columns))) - set(best_indices):
            column_weights = unprotected_weights[:, index]
            if column_weights.max() > MIN_LINK_ATTENTION:
                links.add((rows[column_weights.argmax()], columns[index]))
    return [(source_words[column].line_span, target_words[row].line_span) for row, column in sorted(links)]
