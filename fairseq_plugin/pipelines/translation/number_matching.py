"""Finds the numbers of a source in its translation, by value, and converts their separators between locales."""

import unicodedata
from collections.abc import Iterator
from decimal import Decimal

import regex

from fairseq_plugin.pipelines.translation.locales import get_number_format
from fairseq_plugin.pipelines.translation.parts import CharSpan, LanguagePair
from fairseq_plugin.utils.lazy_pattern import compile_lazily
from fairseq_plugin.utils.word_patterns import NUMBER_PATTERN

# A quantity has one component. A time, a date or a version has several.
NumberValue = tuple[Decimal, ...]

_DIGITS = compile_lazily(r"\d+")
_SPACED_TIME_OR_NUMBER = compile_lazily(rf"\d\d? (?:h|heures?|Uhr) \d\d(?!\d)|{NUMBER_PATTERN}")  # 21 h 30
_PM_INDICATOR = compile_lazily(r"(?i)\bp\.?m\b|\dp\.?m\b|afternoon|evening|tonight|[下晚]午|晚上|午後")
_TIME = compile_lazily(r"\d\d?[:h.]\d\d")
_RANGE_START = compile_lazily(r"(?<!\d)(\d\d)\d\d ?[-–/] ?$")  # the first year of 1950-53
# The target language may spell these out: an ordinal such as 1er, or a month such as 3月.
_ORDINAL_OR_MONTH = compile_lazily(r"\d\d?(?:er|re|e|ème|st|nd|rd|th|[ºª°月])(?![a-z])")
_EXPONENT_BY_MULTIPLIER = {"千": 3, "万": 4, "萬": 4, "亿": 8, "億": 8}


def _to_ascii(number: str) -> str:
    return "".join(
        " " if character.isspace() else str(unicodedata.decimal(character, character)) for character in number
    )


def parse_quantity(number: str, language: str) -> Decimal | None:
    """Returns the value of `number`, or None if its separators are invalid in `language`. Spaces may group digits."""
    if number.isdecimal():
        return Decimal(number)
    if (number_format := get_number_format(language)) is None:
        return None
    integer, _, fraction = _to_ascii(number).partition(number_format.decimal_symbol)
    group_separator = f"[ {regex.escape(number_format.group_symbol)}]"
    if not regex.fullmatch(rf"\d+|[1-9]\d{{0,2}}(?:{group_separator}\d{{2,3}})*{group_separator}\d{{3}}", integer):
        return None
    if fraction and not fraction.isdecimal():
        return None
    return Decimal("".join(_DIGITS.findall(integer)) + (f".{fraction}" if fraction else ""))


def localize_number(number: str, languages: LanguagePair) -> str:
    """Returns the source's `number` with the target's separators, or unchanged if it is not a quantity."""
    if number.isdecimal() or parse_quantity(number, languages.source) is None:
        return number
    source_format, target_format = map(get_number_format, languages)
    if source_format is None or target_format is None or source_format == target_format:
        return number
    return regex.sub(
        r"\D",
        lambda match: (
            target_format.decimal_symbol if match[0] == source_format.decimal_symbol else target_format.group_symbol
        ),
        number,
    )


def _parse_components(number: str) -> NumberValue:
    return tuple(map(Decimal, _DIGITS.findall(number)))


def _parse_values(number: str, language: str) -> list[NumberValue]:
    """Returns the possible values of `number`. Where `language` does not decide, three digits continue a group."""
    if (quantity := parse_quantity(number, language)) is not None:
        return [(quantity,), _parse_components(number)] if _TIME.fullmatch(number) else [(quantity,)]
    ungrouped = regex.sub(r"\D(?=\d{3}(?!\d))", "", _to_ascii(number))
    if regex.fullmatch(r"\d+[.,]\d+", ungrouped):
        decimal_value = (Decimal(ungrouped.replace(",", ".")),)
        return [decimal_value, _parse_components(number)] if _TIME.fullmatch(number) else [decimal_value]
    return [_parse_components(ungrouped)]


def _generate_equivalent_values(source: str, span: CharSpan, language: str, is_pm: bool) -> Iterator[NumberValue]:
    """Yields the values that a correct translation of the number at `span` of `source` may have."""
    start, end = span
    number = source[start:end]
    values = _parse_values(number, language)
    yield from values
    first_component = values[0][0]
    if exponent := _EXPONENT_BY_MULTIPLIER.get(source[end : end + 1]):
        yield (first_component.scaleb(exponent),)
    if number.isdecimal():
        range_start = _RANGE_START.search(source[max(start - 8, 0) : start])
        is_decade = number.endswith("0") and source.startswith(("s", "'s"), end)
        if len(number) == 2 and (range_start or is_decade):
            yield (Decimal(range_start[1] if range_start else 19) * 100 + first_component,)
        elif len(number) == 4 and (range_start or is_decade):
            yield (first_component % 100,)
    if _TIME.fullmatch(number) or len(number) <= 2:
        hour, *minutes = _parse_components(number)
        for equivalent_hour in (hour, hour - 12 if hour > 12 else hour + 12) if is_pm and hour <= 24 else (hour,):
            yield (equivalent_hour, *minutes)
            if not any(minutes):
                yield (equivalent_hour,)
                yield (equivalent_hour, Decimal(0))


def match_numbers(
    source: str, spans: list[CharSpan], translation: str, languages: LanguagePair
) -> dict[int, CharSpan | None]:
    """Maps the index into `spans` of each number of `source` that `translation` preserves to its span there.

    The span is None for an ordinal that is presumably spelled out. A number that is copied with the source's separators
    counts as preserved, since `localize_number` corrects it.
    """
    is_pm = bool(_PM_INDICATOR.search(f"{source} {translation}"))
    matches: dict[int, CharSpan | None] = {}

    def match_candidates(candidates: list[CharSpan]) -> list[CharSpan]:
        """Adds to `matches`, and returns the `candidates` that remain unmatched."""
        values = {span: _parse_values(translation[slice(*span)], languages.target) for span in candidates}
        for index, span in enumerate(spans):
            if index in matches or not values:
                continue
            number = source[slice(*span)]
            copies = [candidate for candidate in values if translation[slice(*candidate)] == number]
            equivalents = (
                candidate
                for value in _generate_equivalent_values(source, span, languages.source, is_pm)
                for candidate in values
                if value in values[candidate]
            )
            if match := copies[0] if copies else next(equivalents, None):
                matches[index] = match
                del values[match]
        return list(values)

    unmatched = match_candidates([match.span() for match in _SPACED_TIME_OR_NUMBER.finditer(translation)])
    # What looks like one number may be several: "le 5 100 personnes", or a date such as 31.10.2013.
    components = [
        match.span()
        for start, end in unmatched
        if not regex.fullmatch(r"\d+[.,]\d+", translation[start:end])
        for match in _DIGITS.finditer(translation, start, end)
    ]
    match_candidates(components)
    if not unmatched:
        for index, (start, _) in enumerate(spans):
            if _ORDINAL_OR_MONTH.match(source, start):
                matches.setdefault(index, None)
    return matches
