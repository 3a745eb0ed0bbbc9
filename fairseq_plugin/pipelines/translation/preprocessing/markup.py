"""Splits a line into translatable segments, and parses the markup inside them. No step depends on the model."""

import functools
import html
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import regex

from fairseq_plugin.pipelines.translation.markers import MARKER, DocumentLine, parse_marker
from fairseq_plugin.pipelines.translation.parts import InlineTag, ProtectedSpan, SurrogateType
from fairseq_plugin.pipelines.translation.preprocessing import markup_patterns
from fairseq_plugin.pipelines.translation.preprocessing.glossary import Glossary
from fairseq_plugin.pipelines.translation.preprocessing.mnemonics import Mnemonic
from fairseq_plugin.pipelines.translation.preprocessing.offset_map import (
    OffsetMap,
    apply_replacements,
    normalize_with_offsets,
    remove_invisible_with_offsets,
)
from fairseq_plugin.pipelines.translation.preprocessing.segment import INLINE_TAG_CHAR, PROTECTED_SPAN_CHAR, Segment
from fairseq_plugin.text.normalization import normalize_text, normalize_unicode
from fairseq_plugin.utils.lazy_pattern import compile_lazily

_MARKUP_PREFILTER = compile_lazily(markup_patterns.MARKUP_PREFILTER_PATTERN)
_LIST_MARKERS = compile_lazily(markup_patterns.LIST_MARKERS_PATTERN)
_NUMERIC_PLACEHOLDER = compile_lazily(markup_patterns.NUMERIC_PLACEHOLDER_PATTERN)
_SHELL_CONTEXT = compile_lazily(markup_patterns.SHELL_CONTEXT_PATTERN)
_XML_TAG = compile_lazily(r"<[^<>]*+>")
_LETTER = compile_lazily(r"\p{L}")
_VOID_TAG_NAMES = {"img", "input", "wbr"}
_ANSI_STYLE_NAME = "\x1b"  # the pair name of all ANSI style sequences
_ANSI_RESET_CODES = "", "0", "00", "22", "39", "49"


class _Markup(NamedTuple):
    """Parsed inline markup, and its offsets in the line. A `str` value is a decoded HTML entity."""

    value: str | ProtectedSpan | InlineTag
    start: int
    end: int


@functools.cache
def _compile_markup_pattern() -> regex.Pattern[str]:
    """Compilation takes about 0.1 s, so it is deferred until a line passes the prefilter."""
    return regex.compile(markup_patterns.MARKUP_PATTERN, regex.V1)


def split_segments(
    line: str, glossary: Glossary | None = None, mnemonic: Mnemonic | None = None
) -> Iterator[str | Segment]:
    """Yields, in order, the translatable segments of `line` and the strings between them, which are output verbatim.

    The terms of `glossary` become protected spans, and the marker of `mnemonic` is removed.
    """
    if not _LETTER.search(line):
        yield line if "\n" in line or normalize_text(line) else ""
        return
    document_line = line if isinstance(line, DocumentLine) else None
    line, offsets = remove_invisible_with_offsets(line)
    if mnemonic:
        start = offsets.starts.index(mnemonic.offset)
        line, offsets = apply_replacements(line, offsets, [((start, start + len(mnemonic.marker)), "")])
    markup: list[_Markup] = []
    segment_start = 0
    for value, start, end in _find_markup(line, document_line):
        if value is None:
            yield from _extract_segment(line, offsets, segment_start, start, markup, glossary)
            yield line[start:end]
            markup = []
            segment_start = end
        else:
            markup.append(_Markup(value, start, end))
    yield from _extract_segment(line, offsets, segment_start, len(line), markup, glossary)


def _find_markup(
    line: str, document_line: DocumentLine | None
) -> Iterator[tuple[str | ProtectedSpan | InlineTag | None, int, int]]:
    """Yields the value and offsets of each piece of markup, in order. The value of a segment delimiter is None."""
    start = 0
    for marker in [*(MARKER.finditer(line) if document_line else ()), None]:
        end = marker.start() if marker else len(line)
        if _MARKUP_PREFILTER.search(line, start, end):
            for match in _compile_markup_pattern().finditer(line, start, end):
                if not match["parameter"] or _is_positional_parameter(match[0], line):
                    yield None if match["delimiter"] else _parse_markup(match), match.start(), match.end()
        if marker and document_line:
            yield parse_marker(marker[0], document_line), marker.start(), marker.end()
            start = marker.end()


def _is_positional_parameter(text: str, line: str) -> bool:
    """Distinguishes $2 as a placeholder from an amount. Placeholders are numbered from 1, with no gaps."""
    return all(f"${number}" in line for number in range(1, int(text[1]))) or bool(_SHELL_CONTEXT.search(line))


def _parse_markup(match: regex.Match[str]) -> str | ProtectedSpan | InlineTag:
    text = match[0]
    if match["protected"] or match["no_translate"] or (match["escaped"] and not _has_escaped_counterpart(match)):
        is_numeric = _NUMERIC_PLACEHOLDER.match(_XML_TAG.sub("", text) if text.startswith("<xliff") else text)
        return ProtectedSpan(text, SurrogateType.NUMBER if is_numeric else SurrogateType.NAME)
    if match["space"]:
        return InlineTag(text, is_space=True)
    if match["opening_bracket"]:
        return InlineTag(text, opening_name=text[-1])
    if text == "\\'":
        return "'"
    if text == '\\"':
        return InlineTag(text, opening_name=text, closing_name=text)
    if match["tag"] and not match["self_closing_slash"] and (name := match["tag_name"].lower()) not in _VOID_TAG_NAMES:
        return _build_paired_tag(text, name, is_closing=bool(match["closing_slash"]))
    if match["ansi_escape"] and text.endswith("m"):
        return _build_paired_tag(text, _ANSI_STYLE_NAME, is_closing=text[2:-1] in _ANSI_RESET_CODES)
    if match["link_target"]:
        return InlineTag(text, closing_name="[")
    if match["entity"]:
        return _parse_entity(text)
    return InlineTag(text)


def _has_escaped_counterpart(match: regex.Match[str]) -> bool:
    """Returns whether an escaped tag is one of a pair. A single one is usually mentioned as a word."""
    slash = "" if match["closing_slash"] else "/"
    return f"&lt;{slash}{match['tag_name']}" in match.string


def _build_paired_tag(text: str, name: str, is_closing: bool) -> InlineTag:
    if is_closing:
        return InlineTag(text, closing_name=name, is_markup=True)
    return InlineTag(text, opening_name=name, is_markup=True)


def _parse_entity(entity: str) -> str | InlineTag:
    character = normalize_unicode(html.unescape(entity))
    if character.isalpha() or character == "'":
        return character
    if character == '"':
        return InlineTag(entity, opening_name=entity, closing_name=entity)
    return InlineTag(entity, is_separator=character == "&")


def _extract_segment(
    line: str, offsets: OffsetMap, start: int, end: int, markup: list[_Markup], glossary: Glossary | None
) -> Iterator[str | Segment]:
    """Splits `line[start:end]` into its indentation and list markers, one segment, and its trailing whitespace."""
    if not _has_translatable_letter(line, start, end, markup):
        yield line[start:end]
        return
    first_text = line[start : markup[0].start if markup else end]
    indentation = len(first_text) - len(first_text.lstrip())
    text_start = start + _LIST_MARKERS.match(first_text, indentation).end()
    last_text_start = markup[-1].end if markup else text_start
    text_end = last_text_start + len(line[last_text_start:end].rstrip())

    builder = _SegmentBuilder(glossary)
    cursor = text_start
    for value, markup_start, markup_end in markup:
        if cursor < markup_start:
            builder.add_text(line[cursor:markup_start], offsets.get_slice(cursor, markup_start))
        if isinstance(value, str):
            builder.add_text(value, offsets.map_replacement(markup_start, markup_end, len(value)))
        else:
            builder.add_marker(value, offsets.map_replacement(markup_start, markup_end, 1))
        cursor = markup_end
    builder.add_text(line[cursor:text_end], offsets.get_slice(cursor, text_end))

    yield line[start:text_start]
    yield builder.build_segment()
    yield line[text_end:end]


def _has_translatable_letter(line: str, start: int, end: int, markup: Iterable[_Markup]) -> bool:
    """Returns whether `line[start:end]` has a letter outside its `markup`, or an entity that decodes to a letter."""
    for value, markup_start, markup_end in markup:
        if _LETTER.search(line, start, markup_start) or (isinstance(value, str) and _LETTER.search(value)):
            return True
        start = markup_end
    return bool(_LETTER.search(line, start, end))


class _SegmentBuilder:
    def __init__(self, glossary: Glossary | None) -> None:
        self.glossary = glossary
        self.fragments: list[str] = []
        self.fragment_offsets: list[OffsetMap] = []
        self.markers: dict[int, ProtectedSpan | InlineTag] = {}
        self.length = 0

    def add_text(self, text: str, offsets: OffsetMap) -> None:
        """Appends `text` after normalization, with a marker for each glossary term."""
        text, offsets = normalize_with_offsets(text, offsets)
        cursor = 0
        for (start, end), term in self.glossary.find_terms(text) if self.glossary else ():
            self._append_fragment(text[cursor:start], offsets.get_slice(cursor, start))
            self.add_marker(term, offsets.map_replacement(start, end, 1))
            cursor = end
        self._append_fragment(text[cursor:], offsets.get_slice(cursor, len(text)) if cursor else offsets)

    def add_marker(self, value: ProtectedSpan | InlineTag, offsets: OffsetMap) -> None:
        self.markers[self.length] = value
        self._append_fragment(PROTECTED_SPAN_CHAR if isinstance(value, ProtectedSpan) else INLINE_TAG_CHAR, offsets)

    def _append_fragment(self, text: str, offsets: OffsetMap) -> None:
        self.fragments.append(text)
        self.fragment_offsets.append(offsets)
        self.length += len(text)

    def build_segment(self) -> Segment:
        if len(self.fragments) == 1:
            return Segment(self.fragments[0], self.markers, self.fragment_offsets[0])
        return Segment("".join(self.fragments), self.markers, OffsetMap.from_concatenation(self.fragment_offsets))
