"""Corrects the separators of numbers, and the currency of amounts, in a translation."""

from fairseq_plugin.pipelines.translation.attempt import TranslationAttempt
from fairseq_plugin.pipelines.translation.locales import get_currency_symbols_by_word, get_scale_words
from fairseq_plugin.pipelines.translation.number_matching import localize_number
from fairseq_plugin.pipelines.translation.parts import InlineTag, ProtectedSpan, SentencePart, get_source_text
from fairseq_plugin.pipelines.translation.postprocessing.aligned_translation import AlignedTranslation, TargetWord
from fairseq_plugin.utils.lazy_pattern import compile_lazily

MAX_LINKING_WORD_LENGTH = 2  # of the word between a scale word and a currency, as in "millions de dollars"
_CURRENCY_SYMBOL = compile_lazily(r"\p{Sc}")
_UNIT = compile_lazily(r"\p{Sc}|[%‰°]|°[CF]|[kcm]?[mgl]|[kMGT][BW]|mph|miles|per|percent")
_DOTTED_NUMBER = compile_lazily(r"\d+\.\d+")
_LABEL = compile_lazily(r"\p{Lu}\w*|(?i:v|version|section|chapter|figure|table|at)")  # Python 3.15, at 9.30


def _get_neighbors(parts: list[SentencePart], span: ProtectedSpan) -> tuple[SentencePart, SentencePart]:
    """Returns the nearest part on each side of `span` that is not a space, or "" at an edge of the sentence."""
    index = parts.index(span)
    left, right = (
        next((part for part in side if part != " "), "") for side in (reversed(parts[:index]), parts[index + 1 :])
    )
    return left, right


def localize_numbers(attempt: TranslationAttempt, number_words: dict[ProtectedSpan, TargetWord]) -> None:
    """Gives the target's separators to each of `number_words` that has the source's.

    A number such as 3.15 may be a version or a time. If the model copied it, it changes only beside a unit.
    """
    for span, word in number_words.items():
        if word.text != span.text or span.text.isdecimal():
            continue
        if _DOTTED_NUMBER.fullmatch(span.text):
            left, right = map(get_source_text, _get_neighbors(attempt.sentence.parts, span))
            has_unit = (
                _CURRENCY_SYMBOL.fullmatch(left)
                or _UNIT.fullmatch(right)
                or right.casefold() in get_scale_words(attempt.languages.source)
            )
            if not has_unit and (not word.is_protected or _LABEL.fullmatch(left)):
                continue
        word.text = localize_number(span.text, attempt.languages)


def restore_currencies(
    attempt: TranslationAttempt, number_words: dict[ProtectedSpan, TargetWord], translation: AlignedTranslation
) -> list[InlineTag]:
    """Replaces a currency that the model invented for an amount with the source's symbol.

    Returns the tags that need no projection, because the translation now has their currency.
    """
    restored_tags = []
    if not any(_CURRENCY_SYMBOL.fullmatch(get_source_text(part)) for part in attempt.sentence.parts):
        return []
    symbols_by_word = get_currency_symbols_by_word(attempt.languages.target)
    claimed_words: list[TargetWord] = []
    for span, number_word in number_words.items():
        neighbors = _get_neighbors(attempt.sentence.parts, span)
        part = next((part for part in neighbors if _CURRENCY_SYMBOL.fullmatch(get_source_text(part))), None)
        if part is None or part in restored_tags or number_word not in translation.words:
            continue
        symbol = get_source_text(part)
        currency_words = _find_currency_words(number_word, translation.words, attempt.languages.target)
        if not currency_words or currency_words[0] in claimed_words:
            continue
        claimed_words += currency_words
        first_word, *other_words = currency_words
        if symbols_by_word[first_word.text.casefold()] != symbol:
            first_word.text = symbol
            for word in other_words:
                translation.remove_word(word)
        if isinstance(part, InlineTag):
            restored_tags.append(part)
    return restored_tags


def _find_currency_words(number_word: TargetWord, words: list[TargetWord], language: str) -> list[TargetWord]:
    """Returns the words that name the currency of `number_word`: a symbol before it, or a symbol or name after it."""
    symbols_by_word = get_currency_symbols_by_word(language)
    index = words.index(number_word)
    if index and words[index - 1].text in symbols_by_word.values():
        return [words[index - 1]]
    following_words = words[index + 1 :]
    texts = [word.text.casefold() for word in following_words]
    start = 0
    if texts and texts[0] in get_scale_words(language):
        start = 1
        while start < min(len(texts), 3) and len(texts[start]) <= MAX_LINKING_WORD_LENGTH:
            if texts[start] in symbols_by_word:
                break
            start += 1
    end = start + 2 if texts[start : start + 2] == ["us", "-"] else start
    name_start = end
    while end < len(texts) and texts[end] in symbols_by_word:
        end += 1
    if end == name_start:
        return []
    return following_words[name_start:end] + following_words[start:name_start]
