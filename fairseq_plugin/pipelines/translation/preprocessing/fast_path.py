"""Detects lines that need no preprocessing. Most lines qualify, and are passed to the model unchanged."""

import re
from collections.abc import Iterable

from fairseq_plugin.pipelines.translation.vocabulary_stats import VocabularyStats

_NEVER_MATCH = "(?!)"


def _build_character_class(characters: Iterable[str]) -> str:
    escaped = re.escape("".join(characters))
    return f"[{escaped}]" if escaped else _NEVER_MATCH


def build_fast_path_pattern(vocab_stats: VocabularyStats) -> re.Pattern[str]:
    """Returns a pattern for one sentence in sentence case, of in-vocabulary letters and frequent punctuation only."""
    if not vocab_stats.splits_words:
        return re.compile(_NEVER_MATCH)

    def build_punctuation_class(candidates: str) -> str:
        return _build_character_class(filter(vocab_stats.is_frequent_symbol, candidates))

    if vocab_stats.supports_han:
        comma = build_punctuation_class("，、")
        terminator = build_punctuation_class("。？！")
        return re.compile(f"[\u4e00-\u9fff](?:{comma}?[\u4e00-\u9fff])*{terminator}")
    inner_punctuation = build_punctuation_class("'-,")
    terminator = build_punctuation_class(".?!")
    upper = _build_character_class(filter(str.isupper, vocab_stats.seen_characters))
    lower = _build_character_class(filter(str.islower, vocab_stats.seen_characters))
    not_title_case = f"(?=.* {lower}{{3}})"
    next_word = f"(?:{inner_punctuation}? |{inner_punctuation}){upper}?{lower}{{1,50}}"
    return re.compile(f"{upper}{lower}{{0,50}}{not_title_case}(?:{next_word}){{1,99}} ?{terminator}")
