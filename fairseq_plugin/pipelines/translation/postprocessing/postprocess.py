"""Converts a model output to the final sentence, by restoring protected spans, letter case and inline tags."""

from collections import defaultdict

import numpy as np

from fairseq_plugin.pipelines.translation.attempt import TranslationAttempt
from fairseq_plugin.pipelines.translation.casing import CaseStyle, lowercase_first_word
from fairseq_plugin.pipelines.translation.parts import (
    AllCapsWord,
    CharSpan,
    InlineTag,
    ProtectedSpan,
    SurrogateType,
    has_alphanumeric,
)
from fairseq_plugin.pipelines.translation.postprocessing.aligned_translation import AlignedTranslation, TargetWord
from fairseq_plugin.pipelines.translation.postprocessing.amounts import localize_numbers, restore_currencies
from fairseq_plugin.pipelines.translation.postprocessing.rendering import render_sentence
from fairseq_plugin.pipelines.translation.postprocessing.tag_projection import project_tags
from fairseq_plugin.pipelines.translation.preprocessing.mnemonics import Mnemonic
from fairseq_plugin.pipelines.translation.preprocessing.surrogates import find_surrogate_forms
from fairseq_plugin.pipelines.translation.vocabulary_stats import VocabularyStats
from fairseq_plugin.text.languages import get_base_language
from fairseq_plugin.utils.symbols import FULL_STOPS

MIN_SPAN_ATTENTION = 0.5  # a word translates a protected span if more than this fraction of its attention is on it
MAX_INFLECTION_LENGTH = 3  # a longer affix of a surrogate is part of a compound
TITLE_CASE_LANGUAGES = "en", ""  # other languages write titles in sentence case; "" is an unknown language


def needs_alignment(attempt: TranslationAttempt, output_text: str) -> bool:
    """Returns whether postprocessing the model output `output_text` requires alignment weights."""
    surrogates = attempt.surrogates.values()
    return (
        any(isinstance(part, AllCapsWord) for part in attempt.sentence.parts)
        or (not attempt.is_verbatim and any(isinstance(part, InlineTag) for part in attempt.sentence.parts))
        or len(set(surrogates)) < len(surrogates)
        or attempt.count_violations(output_text) > 0
    )


def postprocess_sentence(
    attempt: TranslationAttempt,
    output_text: str,
    translation: AlignedTranslation,
    target_vocab_stats: VocabularyStats,
) -> str:
    """Returns the final sentence for the model output `output_text`. Edits its words, `translation`, in place."""
    sentence = attempt.sentence
    words = translation.words
    target_language = get_base_language(attempt.languages.target)
    _protect_markup_copies(attempt, output_text, translation)
    while sentence.added_terminal_punctuation and words and words[-1].text in FULL_STOPS:
        words.pop()
    number_words = _restore_protected_spans(attempt, output_text, translation)
    localize_numbers(attempt, number_words)
    restored_tags = restore_currencies(attempt, number_words, translation)
    for part, input_span in zip(sentence.parts, attempt.input_spans, strict=True):
        if isinstance(part, AllCapsWord) and words:
            word = words[int(translation.sum_attention(input_span).argmax())]
            if not word.is_protected:
                word.text = word.text.upper()
    if sentence.case_style is not CaseStyle.TITLE or target_language in TITLE_CASE_LANGUAGES:
        _apply_case_style(words, sentence.case_style, target_vocab_stats)
    tags = [] if attempt.is_verbatim else project_tags(attempt, translation)
    for word in words:
        if word.text in sentence.escaped_quotes and not word.is_protected:
            word.text = f"\\{word.text}"
    if sentence.mnemonic:
        _insert_mnemonic(translation, sentence.mnemonic)
    return render_sentence(words, [(index, tag) for index, tag in tags if tag not in restored_tags], target_language)


def _protect_markup_copies(attempt: TranslationAttempt, output_text: str, translation: AlignedTranslation) -> None:
    """Makes one protected word of each copy of markup in the output of a verbatim attempt."""
    if copies := attempt.find_markup_copies(output_text):
        input_spans = dict(zip(attempt.sentence.parts, attempt.input_spans, strict=True))
        for part, output_span in copies.items():
            translation.merge_words(output_span, output_text).protected_source_span = input_spans[part]


def _restore_protected_spans(
    attempt: TranslationAttempt, output_text: str, translation: AlignedTranslation
) -> dict[ProtectedSpan, TargetWord]:
    """Restores the spans that have a surrogate or that the model lost. Returns the word of each number."""
    input_spans = attempt.get_protected_spans()
    number_words = {
        span: word
        for span, output_span in attempt.match_numbers(output_text).items()
        if output_span and (word := translation.find_word(output_span))
    }
    missing_spans = attempt.find_missing_spans(output_text) + _replace_surrogates(attempt, input_spans, translation)
    # The texts of the spans that the model generated correctly without a surrogate.
    intact_spans = input_spans.keys() - missing_spans - attempt.surrogates.keys()
    intact_texts = {span.text for span in intact_spans} | {word.text for word in number_words.values()}
    for span in missing_spans:
        word = _find_or_insert_word(attempt.text, input_spans[span], translation, intact_texts)
        _replace_word(word, span, input_spans[span], translation)
    restored_words = {word.protected_source_span: word for word in translation.words}
    for span, input_span in input_spans.items():
        if span.surrogate_type is SurrogateType.NUMBER and span not in intact_spans:
            _remove_spurious_numbers(input_span, translation, intact_texts)
            if span.is_number:
                number_words[span] = restored_words[input_span]
    return number_words


def _replace_surrogates(
    attempt: TranslationAttempt, input_spans: dict[ProtectedSpan, CharSpan], translation: AlignedTranslation
) -> list[ProtectedSpan]:
    """Replaces each form of a surrogate with its span, and removes extra ones. Returns the spans that had none."""
    spans_by_surrogate = defaultdict(list)
    for span, surrogate in attempt.surrogates.items():
        spans_by_surrogate[surrogate].append(span)
    missing_spans = []
    for surrogate, spans in spans_by_surrogate.items():
        copies = [
            word for word in translation.words if not word.is_protected and find_surrogate_forms(surrogate, word.text)
        ]
        for span in spans:
            if not copies:
                missing_spans.append(span)
                continue
            attention_by_word = dict(zip(translation.words, translation.sum_attention(input_spans[span]), strict=True))
            best_copy = max(copies, key=lambda word: (word.text == surrogate, attention_by_word[word]))
            copies.remove(best_copy)
            prefix, suffix = _get_affixes(best_copy.text, surrogate, span)
            _replace_word(best_copy, span, input_spans[span], translation)
            best_copy.text = prefix + best_copy.text + suffix
        for extra_copy in copies:
            translation.remove_word(extra_copy)
    return missing_spans


def _get_affixes(form: str, surrogate: str, span: ProtectedSpan) -> tuple[str, str]:
    """Returns the text to keep before and after `span`, which replaces the inflected or compound `form`."""
    start, end = find_surrogate_forms(surrogate, form)[0].span("stem")
    prefix = f"{form[:start]}-" if start > MAX_INFLECTION_LENGTH else ""
    suffix = form[end:]
    if len(suffix) > MAX_INFLECTION_LENGTH:
        return prefix, f"-{suffix}" if span.source_text else f" {suffix}"
    # A genitive s would become part of a span that has no closing delimiter, such as $USER or a URL.
    return prefix, suffix if suffix == "s" and span.text.endswith("}") else ""


def _find_or_insert_word(
    source: str, input_span: CharSpan, translation: AlignedTranslation, intact_texts: set[str]
) -> TargetWord:
    """Returns the word that the model generated for `input_span` of `source`, or else a newly inserted word."""
    is_replaceable = np.array(
        [not (word.is_protected or word.is_punctuation or word.text in intact_texts) for word in translation.words],
        bool,
    )
    is_aligned = translation.compute_attention_fraction(input_span) > MIN_SPAN_ATTENTION
    attention = np.where(is_replaceable & is_aligned, translation.sum_attention(input_span), 0)
    if attention.any():
        return translation.words[int(attention.argmax())]
    if not has_alphanumeric(source[input_span[1] :]):
        return translation.insert_word(translation.find_trailing_punctuation(), input_span)
    return translation.insert_word(translation.find_target_boundary(input_span[0]), input_span)


def _replace_word(word: TargetWord, span: ProtectedSpan, input_span: CharSpan, translation: AlignedTranslation) -> None:
    should_capitalize = word is translation.words[0] and span.source_text[:1].isupper() and span.text.islower()
    word.text = span.text[0].upper() + span.text[1:] if should_capitalize else span.text
    word.protected_source_span = input_span
    word.weights = translation.get_source_mask(input_span).astype(np.float32)


def _remove_spurious_numbers(input_span: CharSpan, translation: AlignedTranslation, intact_texts: set[str]) -> None:
    """Removes the additional numbers that the model generated from the restored number at `input_span`."""
    fractions = translation.compute_attention_fraction(input_span)
    for word, fraction in zip(list(translation.words), fractions, strict=True):
        is_unexpected_number = word.text[:1].isdecimal() and not word.is_protected and word.text not in intact_texts
        if is_unexpected_number and fraction > MIN_SPAN_ATTENTION:
            translation.remove_word(word)


def _insert_mnemonic(translation: AlignedTranslation, mnemonic: Mnemonic) -> None:
    """Marks the source's letter if the translation has it, preferably as an initial, and otherwise the first letter."""
    letters = [
        (word, index)
        for word in translation.words
        if not word.is_protected
        for index, character in enumerate(word.text)
        if character.isascii() and character.isalpha()
    ]
    matches = [(word, index) for word, index in letters if word.text[index].lower() == mnemonic.letter.lower()]
    if letters:
        word, index = min(matches, key=lambda match: match[1] > 0, default=letters[0])
        word.text = word.text[:index] + mnemonic.marker + word.text[index:]
    else:  # the convention of Chinese and Japanese menus
        word = translation.insert_word(translation.find_trailing_punctuation(), (0, 0))
        word.text = f"({mnemonic.marker}{mnemonic.letter.upper()})"


def _apply_case_style(words: list[TargetWord], case_style: CaseStyle, vocab_stats: VocabularyStats) -> None:
    first_word = next((word for word in words if not word.is_punctuation), None)
    for word in words:
        if word.is_protected:
            continue
        if case_style is CaseStyle.UPPER:
            word.text = word.text.upper()
        elif case_style is CaseStyle.TITLE and (word.leading_space or word is first_word):
            word.text = word.text[0].title() + word.text[1:]
        elif case_style is CaseStyle.LOWER and word is first_word:
            word.text = lowercase_first_word(word.text, vocab_stats)
