"""Word segmentation for taggers. Training data and raw input are segmented by the same rules."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import regex

from fairseq_plugin.text.normalization import normalize_text
from fairseq_plugin.text.vocabulary import Vocabulary
from fairseq_plugin.utils.symbols import UNK
from fairseq_plugin.utils.word_patterns import CJK_SCRIPTS

# A trained tagger depends on these rules, since they determine its input ids. They differ from WORD_PATTERN: a unit may
# contain digits and inner punctuation, and of the unspaced scripts only CJK is split into characters.
_CJK_CHARACTER = rf"[{CJK_SCRIPTS}]\p{{M}}*"
_ALPHANUMERIC_RUN = rf"[[\p{{L}}\p{{N}}]--[{CJK_SCRIPTS}]][[\p{{L}}\p{{N}}\p{{M}}\p{{Cf}}]--[{CJK_SCRIPTS}]]*"
_INITIALISM = r"(?:\p{L}\.){2,}+(?![\p{L}\p{N}])"  # U.S.
_POSSESSIVE = r"['’][sS]\b"
_CONNECTOR = rf"(?!{_POSSESSIVE})(?:[-.'’&/:_?=%+@]{{1,3}}|(?<=\d),(?=\d))"
_COMPOUND = rf"[@#]?{_ALPHANUMERIC_RUN}(?:{_CONNECTOR}{_ALPHANUMERIC_RUN})*"  # a word, number, hashtag or URL
_PUNCTUATION_RUN = rf"(?:(?!{_POSSESSIVE}|[@#]{_ALPHANUMERIC_RUN})[^\p{{L}}\p{{N}}])+"
_UNIT = regex.compile("|".join([_CJK_CHARACTER, _INITIALISM, _POSSESSIVE, _COMPOUND, _PUNCTUATION_RUN]), regex.V1)

# These do not affect the input ids.
_COMPOUND_PATTERN = regex.compile(_COMPOUND, regex.V1)
_ALPHANUMERIC_RUN_PATTERN = regex.compile(_ALPHANUMERIC_RUN, regex.V1)
_ADDRESS_PATTERN = regex.compile(r"://|^www\.|\w@|\.\w+/")
_EMOJI_PATTERN = regex.compile(r"[\p{Extended_Pictographic}\p{Emoji_Presentation}]")
MAX_COMPOUND_LENGTH = 200  # characters; `find_connectors` takes quadratic time


class Unit(NamedTuple):
    """Text that gets one tag."""

    start: int  # character offsets in the line
    end: int
    position: int  # the index of its first token in the line's ids


class SegmentedWord(NamedTuple):
    """A whitespace-delimited word, split into units. The units of `(Berlin's` are `(`, `Berlin` and `'s`."""

    units: list[tuple[int, int]]  # the start and end offsets of each unit in the line
    main_unit_index: int  # the first unit with a letter or a digit, whose tag is the tag of the word


def find_words(line: str) -> list[SegmentedWord]:
    """Splits `line` at whitespace, and each word into units. Invisible units are dropped if the word has others."""
    words = []
    for word in re.finditer(r"\S+", line):
        units = list(_UNIT.finditer(line, *word.span()))
        units = [unit for unit in units if normalize_text(unit[0])] or units
        main_unit_index = next((index for index, unit in enumerate(units) if any(map(str.isalnum, unit[0]))), 0)
        words.append(SegmentedWord([unit.span() for unit in units], main_unit_index))
    return words


def get_unit_texts(line: str, words: Sequence[SegmentedWord]) -> list[str]:
    return [line[start:end] for word in words for start, end in word.units]


class EncodedWords(NamedTuple):
    """The token ids of a line, in which each unit is encoded separately and has at least one token."""

    ids: list[int]
    words: list[SegmentedWord]
    unit_starts: list[list[int]]  # for each word, the index in `ids` of the first token of each unit

    @classmethod
    def from_line(cls, vocabulary: Vocabulary, line: str) -> EncodedWords:
        words = find_words(line)
        encoded_units = iter(vocabulary.encode_words([normalize_text(text) for text in get_unit_texts(line, words)]))
        ids: list[int] = []
        unit_starts: list[list[int]] = []
        for word in words:
            unit_starts.append([])
            for _ in word.units:
                unit_starts[-1].append(len(ids))
                ids.extend(next(encoded_units) or [UNK])
        return cls(ids, words, unit_starts)

    def get_main_unit_starts(self) -> list[int]:
        """Returns, for each word, the index in `ids` of the token that carries its tag."""
        return [starts[word.main_unit_index] for word, starts in zip(self.words, self.unit_starts, strict=True)]

    def get_units(self) -> list[Unit]:
        spans = (span for word in self.words for span in word.units)
        return [
            Unit(*span, position) for span, position in zip(spans, chain.from_iterable(self.unit_starts), strict=True)
        ]


def contains_emoji(text: str) -> bool:
    return not text.isascii() and bool(_EMOJI_PATTERN.search(text))


def find_connectors(vocabulary: Vocabulary, line: str, ids: list[int], unit: Unit) -> Iterator[tuple[Unit, Unit]]:
    """Yields each connector in `unit`, such as the `-` of `Paris-Berlin` or the `#` of `#Paris`, and the part after it.

    `ids` are those of the whole `line`. It skips URLs, email addresses, and connectors that share a token with a part.
    """
    text = line[unit.start : unit.end]
    if len(text) > MAX_COMPOUND_LENGTH or not _COMPOUND_PATTERN.fullmatch(text) or _ADDRESS_PATTERN.search(text):
        return

    def find_position(offset: int) -> int | None:
        """Returns the index of the token that starts at the character `offset`, or None if no token starts there."""
        if offset == unit.start:
            return unit.position
        prefix = (" " if unit.position else "") + normalize_text(line[unit.start : offset])
        prefix_ids = vocabulary.encode([prefix])[0]
        position = unit.position + len(prefix_ids)
        return position if prefix_ids and ids[unit.position : position] == prefix_ids and position < len(ids) else None

    connector_start = unit.start
    for part in _ALPHANUMERIC_RUN_PATTERN.finditer(line, unit.start, unit.end):
        if part.start() > connector_start:
            connector_position, part_position = find_position(connector_start), find_position(part.start())
            if connector_position is not None and part_position is not None and connector_position < part_position:
                connector = Unit(connector_start, part.start(), connector_position)
                yield connector, Unit(part.start(), part.end(), part_position)
        connector_start = part.end()
