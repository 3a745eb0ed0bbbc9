"""Number formats and currency names from the CLDR, through Babel, which is imported on first use."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import regex

from fairseq_plugin.text.languages import get_base_language, normalize_language_code

if TYPE_CHECKING:
    from babel import Locale

# The currencies that a model is likely to write out, or to substitute for a symbol that it does not know.
CURRENCY_CODES_BY_SYMBOL = {"$": "USD", "€": "EUR", "£": "GBP"}


class NumberFormat(NamedTuple):
    decimal_symbol: str
    group_symbol: str


@functools.cache
def _load_locale(language: str) -> Locale | None:
    from babel import Locale, UnknownLocaleError

    for code in (normalize_language_code(language), get_base_language(language)):
        try:
            return Locale.parse(code)
        except ValueError, UnknownLocaleError:
            continue
    return None


@functools.cache
def get_number_format(language: str) -> NumberFormat | None:
    """Returns the separators of `language`, or None if it has no locale. Any kind of space is returned as U+0020."""
    if (locale := _load_locale(language)) is None:
        return None
    symbols = locale.number_symbols["latn"]
    return NumberFormat(symbols["decimal"], " " if symbols["group"].isspace() else symbols["group"].replace("’", "'"))


@functools.cache
def get_scale_words(language: str) -> frozenset[str]:
    """Returns the case-folded words and abbreviations for large numbers in `language`, such as million and Mio."""
    if (locale := _load_locale(language)) is None:
        return frozenset()
    patterns = (
        pattern.pattern
        for patterns_by_plural in locale.compact_decimal_formats.values()
        for patterns_by_magnitude in patterns_by_plural.values()
        for pattern in patterns_by_magnitude.values()
    )
    return frozenset(regex.findall(r"\p{L}{2,}", " ".join(patterns).casefold()))


@functools.cache
def get_currency_symbols_by_word(language: str) -> dict[str, str]:
    """Maps each case-folded word, code and symbol that denotes a major currency in `language` to its symbol."""
    from babel.numbers import get_currency_name

    locale = _load_locale(language)
    symbols_by_word: dict[str, str] = {}
    for symbol, code in CURRENCY_CODES_BY_SYMBOL.items():
        names = " ".join(get_currency_name(code, count, locale) for count in (1, 2)) if locale else ""
        words = regex.findall(r"\p{L}{4,}", names)  # shorter words are articles and abbreviations
        symbols_by_word |= {word.casefold(): symbol for word in (symbol, code, *words)}
    return symbols_by_word
