"""Truecasing. The model input is in sentence case, and the translation is recased to the source's case style."""

from collections.abc import Sequence
from enum import Enum

from fairseq_plugin.pipelines.translation.vocabulary_stats import VocabularyStats

MAX_ACRONYM_LENGTH = 4
MIN_TITLE_WORD_COUNT = 3
MIN_UPPER_WORD_COUNT = 3
MAX_LOWER_LETTER_FRACTION = 0.15  # in an upper-case sentence, which may have words such as DVDs and iPHONE


class CaseStyle(Enum):
    SENTENCE = "Two dogs run"
    LOWER = "two dogs run"
    TITLE = "Two Dogs Run"
    UPPER = "TWO DOGS RUN"


def detect_case_style(words: Sequence[str], vocab_stats: VocabularyStats) -> CaseStyle:
    """Returns the case style of the sentence that consists of `words`."""
    cased_words = [word for word in words if word.lower() != word.upper()]
    if not cased_words or len(cased_words) < len(words) / 2:
        return CaseStyle.SENTENCE
    if all(map(str.isupper, cased_words)) and (len(cased_words) > 1 or is_all_caps(cased_words[0], vocab_stats)):
        return CaseStyle.UPPER
    letters = "".join(cased_words)
    is_mostly_upper = sum(map(str.islower, letters)) <= MAX_LOWER_LETTER_FRACTION * len(letters)
    if is_mostly_upper and sum(map(str.isupper, cased_words)) >= MIN_UPPER_WORD_COUNT:
        return CaseStyle.UPPER
    if cased_words[0] == words[0] and cased_words[0].islower():
        return CaseStyle.LOWER
    if vocab_stats.supports_any_case:  # the model translates a title better than its truecased form
        return CaseStyle.SENTENCE
    long_words = [word for word in cased_words if len(word) > 2]  # "l'" and "de" may be lower case in a title
    if len(cased_words) < MIN_TITLE_WORD_COUNT or len(long_words) < 2:
        return CaseStyle.SENTENCE
    if not all(word[0].isupper() for word in long_words):
        return CaseStyle.SENTENCE
    common_word_count = sum(truecase_word(word, vocab_stats).islower() for word in cased_words[1:] if word[0].isupper())
    return CaseStyle.TITLE if common_word_count > 1 else CaseStyle.SENTENCE


def truecase_word(word: str, vocab_stats: VocabularyStats) -> str:
    """Returns the most probable mid-sentence casing of `word`. It is a name only if its lower-case form is rare."""
    if vocab_stats.is_common_word(word):
        return word.lower()
    return max((word.lower(), word.capitalize(), word), key=vocab_stats.compute_unigram_log_prob)


def is_all_caps(word: str, vocab_stats: VocabularyStats) -> bool:
    """Returns whether `word` is in upper case for emphasis, rather than as an acronym."""
    if len(word) < 3 or not word.isupper() or vocab_stats.get_word_count(word):
        return False
    if vocab_stats.supports_any_case:  # the model copies acronyms and names, so only a common word needs truecasing
        return len(word) > 3 and bool(vocab_stats.get_word_count(word.lower()))
    return len(word) > MAX_ACRONYM_LENGTH or bool(
        vocab_stats.get_word_count(word.lower()) or vocab_stats.get_word_count(word.capitalize())
    )


def capitalize_first_word(word: str, vocab_stats: VocabularyStats) -> str:
    """Capitalizes `word`, unless the vocabulary lacks the capitalized form, as that of an uncased model does."""
    capitalized = word[0].title() + word[1:]
    if not vocab_stats.splits_words:
        return capitalized if vocab_stats.is_in_vocabulary(capitalized) else word
    return capitalized if capitalized[0] in vocab_stats.seen_characters else word


def lowercase_first_word(word: str, vocab_stats: VocabularyStats) -> str:
    """Lowercases a capitalized `word`, unless it is a name."""
    return word.lower() if word.istitle() and vocab_stats.is_common_word(word) else word
