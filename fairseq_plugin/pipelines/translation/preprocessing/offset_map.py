"""Text normalization that tracks the offsets of each character in the source line."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fairseq_plugin.pipelines.translation.parts import CharSpan
from fairseq_plugin.text.normalization import INVISIBLE_CHARACTERS, normalize_unicode
from fairseq_plugin.utils.lazy_pattern import compile_lazily

_INVISIBLE_RUN = re.compile(f"[{INVISIBLE_CHARACTERS}]+")
# Unicode normalization never crosses a grapheme cluster boundary, and never changes ASCII text.
_NON_ASCII_GRAPHEME = compile_lazily(r"(?=[\x00-\x7f]?[^\x00-\x7f])\X")


class OffsetMap(NamedTuple):
    """Maps a processed text to its source line: character `i` derives from `line[starts[i] : ends[i]]`."""

    starts: Sequence[int]
    ends: Sequence[int]

    @classmethod
    def from_range(cls, start: int, end: int) -> OffsetMap:
        """Returns the map of an unmodified copy of `line[start:end]`."""
        return cls(range(start, end), range(start + 1, end + 1))

    @classmethod
    def from_concatenation(cls, offset_maps: Iterable[OffsetMap]) -> OffsetMap:
        starts: list[int] = []
        ends: list[int] = []
        for offset_map in offset_maps:
            starts += offset_map.starts
            ends += offset_map.ends
        return cls(starts, ends)

    def get_slice(self, start: int, end: int) -> OffsetMap:
        return OffsetMap(self.starts[start:end], self.ends[start:end])

    def get_source_span(self, start: int, end: int) -> CharSpan:
        """Returns the span in the source line of the non-empty slice `text[start:end]`."""
        return self.starts[start], self.ends[end - 1]

    def map_replacement(self, start: int, end: int, length: int) -> OffsetMap:
        """Returns the map of `length` characters that replace the non-empty slice `text[start:end]` as a unit."""
        return OffsetMap([self.starts[start]] * length, [self.ends[end - 1]] * length)


def remove_invisible_with_offsets(line: str) -> tuple[str, OffsetMap]:
    """Returns `remove_invisible_characters(line)` and its offset map."""
    offsets = OffsetMap.from_range(0, len(line))
    if line.isascii() or not _INVISIBLE_RUN.search(line):
        return line, offsets
    return apply_replacements(line, offsets, [(match.span(), "") for match in _INVISIBLE_RUN.finditer(line)])


def normalize_with_offsets(text: str, offsets: OffsetMap) -> tuple[str, OffsetMap]:
    """Returns `normalize_unicode(text)` and its offset map, given the `offsets` of `text`."""
    normalized = normalize_unicode(text)
    if len(normalized) == len(text) and unicodedata.is_normalized("NFC", text):
        return normalized, offsets  # only single characters were substituted
    replacements = [
        (match.span(), replacement)
        for match in _NON_ASCII_GRAPHEME.finditer(text)
        if (replacement := normalize_unicode(match[0])) != match[0]
    ]
    return apply_replacements(text, offsets, replacements)


def apply_replacements(
    text: str, offsets: OffsetMap, replacements: Iterable[tuple[CharSpan, str]]
) -> tuple[str, OffsetMap]:
    """Replaces sorted, disjoint spans of `text`, and returns the new text and its offset map."""
    fragments: list[str] = []
    starts: list[int] = []
    ends: list[int] = []
    cursor = 0
    for (start, end), replacement in replacements:
        fragments += text[cursor:start], replacement
        starts += offsets.starts[cursor:start]
        starts += [offsets.starts[start]] * len(replacement)
        ends += offsets.ends[cursor:start]
        ends += [offsets.ends[end - 1]] * len(replacement)
        cursor = end
    fragments.append(text[cursor:])
    starts += offsets.starts[cursor:]
    ends += offsets.ends[cursor:]
    return "".join(fragments), OffsetMap(starts, ends)
