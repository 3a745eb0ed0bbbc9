"""Identifies the language of a column of text with py3langid, to verify the languages that a command declares."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from fairseq_plugin.text.languages import get_base_language

if TYPE_CHECKING:
    from py3langid.langid import LanguageIdentifier

MAX_SAMPLE_TEXTS = 200
MAX_TEXT_CHARACTERS = 300
# The probability mass, summed over texts, that identifies a language. One typical sentence has 0.3 to 0.9.
MIN_PROBABILITY_MASS = 0.8
MIN_MEAN_PROBABILITY = 0.1
# How many times more probable a language must be in one column than in the other, to be assigned to that column.
MIN_PROBABILITY_RATIO = 5
# A language is absent from a column only if another one is at least this probable, and this many times more so.
MIN_OTHER_LANGUAGE_PROBABILITY = 0.5
MIN_OTHER_LANGUAGE_RATIO = 200
MIN_OTHER_LANGUAGE_TEXTS = 5
NON_LINGUISTIC_CODE = "zxx"


class LanguageProfile(NamedTuple):
    """The languages of a sample of texts."""

    probabilities: dict[str, float]  # the mean over the texts, for each language that py3langid supports
    text_count: int

    def get_probability(self, code: str) -> float:
        return self.probabilities.get(get_base_language(code), 0)

    def guess_language(self) -> str | None:
        """Returns the most probable language, or None if the texts do not resemble any."""
        language = max(self.probabilities, key=self.probabilities.__getitem__, default=NON_LINGUISTIC_CODE)
        is_probable = language != NON_LINGUISTIC_CODE and self.probabilities[language] >= MIN_MEAN_PROBABILITY
        return language if is_probable else None

    def has_language(self, code: str, other_column: LanguageProfile) -> bool:
        """Whether the language `code` is in this column, and not in `other_column`.

        The comparison makes this reliable for closely related languages, which py3langid confuses with each other.
        """
        return (
            self.guess_language() == get_base_language(code)
            and self.get_probability(code) * self.text_count >= MIN_PROBABILITY_MASS
            and self.get_probability(code) > MIN_PROBABILITY_RATIO * other_column.get_probability(code)
        )

    def lacks_language(self, code: str) -> bool:
        """Whether py3langid supports the language `code`, and the texts are clearly in an unrelated one."""
        if get_base_language(code) not in self.probabilities or self.text_count < MIN_OTHER_LANGUAGE_TEXTS:
            return False
        threshold = max(MIN_OTHER_LANGUAGE_PROBABILITY, MIN_OTHER_LANGUAGE_RATIO * self.get_probability(code))
        return self.get_probability(self.guess_language() or "") >= threshold


@functools.cache
def _load_identifier() -> LanguageIdentifier:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier  # loading the model takes 0.7 s

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def build_language_profile(texts: Sequence[str]) -> LanguageProfile:
    """Returns the profile of up to MAX_SAMPLE_TEXTS evenly spaced, distinct `texts` that contain a letter."""
    candidates = [text for text in dict.fromkeys(texts) if any(map(str.isalpha, text))]
    sample = candidates[:: len(candidates) // MAX_SAMPLE_TEXTS + 1]
    probabilities: dict[str, float] = {}
    for text in sample:
        for language, probability in _load_identifier().rank(text[:MAX_TEXT_CHARACTERS]):
            probabilities[language] = probabilities.get(language, 0) + probability / len(sample)
    return LanguageProfile(probabilities, len(sample))


def count_order_evidence(profiles: Sequence[LanguageProfile], languages: Sequence[str]) -> int:
    """Returns how many of two `languages` are in their own of two columns, minus how many are in the other column."""
    first, second = profiles
    return (
        first.has_language(languages[0], second)
        + second.has_language(languages[1], first)
        - first.has_language(languages[1], second)
        - second.has_language(languages[0], first)
    )
