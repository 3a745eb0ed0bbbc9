"""Positions the line breaks and cue breaks of a segment in its translation, which was made without them."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np

from fairseq_plugin.documents.base import Markup
from fairseq_plugin.pipelines.translation.markers import MARKER, MarkerKind, get_marker_kind
from fairseq_plugin.pipelines.translation.parts import CharSpan
from fairseq_plugin.utils.lazy_pattern import compile_lazily
from fairseq_plugin.utils.symbols import SENTENCE_TERMINATORS
from fairseq_plugin.utils.word_patterns import UNSPACED_SCRIPTS

CANDIDATE_WINDOW = 8  # the number of candidates to score on each side of a break's proportional offset
PUNCTUATION_BONUS = 12  # characters; for a candidate after punctuation, if the source's break follows punctuation
OTHER_PAIR_PENALTY = 1000  # for an element such as <br> that would leave or enter a tag pair
_UNSPACED_CHARACTER = rf"[{UNSPACED_SCRIPTS}\u3000-\u303f\uff00-\uffef]"
_UNSPACED_PAIR = compile_lazily(f"{_UNSPACED_CHARACTER}{{2}}")
# A space, unless French typography attaches it to punctuation, or the position before a letter of an unspaced script.
_CANDIDATE = compile_lazily(
    rf"(?<![« ]) ++(?![!?:;»%])|(?<={_UNSPACED_CHARACTER})(?<!\p{{Ps}})(?=\p{{L}})(?={_UNSPACED_CHARACTER})"
)
_SENTENCE_END = compile_lazily(rf"[{SENTENCE_TERMINATORS}][\"”’»)\p{{Co}}]*+(?= +\P{{Ll}})|[。！？](?=.)")
_TRAILING_PUNCTUATION = compile_lazily(r"\p{P}\p{Co}*$")


def needs_space(left: str, right: str) -> bool:
    """Whether a line break between the texts `left` and `right` separates two words."""
    return not _UNSPACED_PAIR.match(left[-1:] + right[:1])


def restore_breaks(source: str, breaks: Sequence[tuple[int, Markup]], translation: str) -> Iterator[str | Markup]:
    """Yields the pieces of `translation` and the `breaks` between them. Each break has its offset in `source`.

    The two strings have the same boundary markers, which no break crosses.
    """
    if not breaks:
        yield translation
        return
    offsets = [offset for offset, _ in breaks]
    source_pairs = _PairIndex(source)
    target_pairs = _PairIndex(translation)
    cursor = 0
    for source_span, target_span in zip(_find_chunks(source), _find_chunks(translation), strict=True):
        chunk_breaks = breaks[bisect_left(offsets, source_span[0]) : bisect_left(offsets, source_span[1] + 1)]
        if not chunk_breaks:
            continue
        candidates = [match.span() for match in _CANDIDATE.finditer(translation, *target_span)]
        expected_offsets = _map_offsets(
            [offset for offset, _ in chunk_breaks], source, source_span, translation, target_span
        )
        first_index = 0
        for break_index, ((offset, markup), expected) in enumerate(zip(chunk_breaks, expected_offsets, strict=True)):
            # Each later break needs a candidate too.
            last_index = min(max(len(candidates) - len(chunk_breaks) + break_index, first_index), len(candidates) - 1)
            nearest_index = min(max(bisect_left(candidates, (expected, 0)), first_index), last_index)
            costs = {}
            for index in range(
                max(first_index, nearest_index - CANDIDATE_WINDOW),
                min(last_index, nearest_index + CANDIDATE_WINDOW) + 1,
            ):
                start = candidates[index][0]
                is_after_punctuation = _follows_punctuation(source, offset) and (
                    _follows_punctuation(translation, start)
                )
                changes_pair = markup.source.strip() and source_pairs.get_pair(offset) != target_pairs.get_pair(start)
                costs[index] = (
                    abs(start - expected)
                    - PUNCTUATION_BONUS * is_after_punctuation
                    + OTHER_PAIR_PENALTY * bool(changes_pair)
                )
            best_index = min(costs, key=costs.__getitem__, default=None)
            start, end = (target_span[1],) * 2 if best_index is None else candidates[best_index]
            yield translation[cursor:start]
            yield markup
            cursor = end
            first_index = len(candidates) if best_index is None else best_index + 1
    yield translation[cursor:]


class _PairIndex:
    """Finds the innermost tag pair around an offset of `line`."""

    def __init__(self, line: str) -> None:
        self.offsets: list[int] = []
        self.pairs = [""]  # before the first marker, and after each one
        stack = [""]
        for match in MARKER.finditer(line):
            kind = get_marker_kind(match[0])
            if kind is MarkerKind.OPENING:
                stack.append(match[0])
            elif kind is MarkerKind.CLOSING:
                stack.pop()
            self.offsets.append(match.start())
            self.pairs.append(stack[-1])

    def get_pair(self, offset: int) -> str:
        return self.pairs[bisect_left(self.offsets, offset)]


def _find_chunks(line: str) -> Iterator[CharSpan]:
    """Yields the spans between the boundary markers of `line`."""
    start = 0
    for match in MARKER.finditer(line):
        if get_marker_kind(match[0]) is MarkerKind.BOUNDARY:
            yield start, match.start()
            start = match.end()
    yield start, len(line)


def _map_offsets(
    offsets: list[int], source: str, source_span: CharSpan, translation: str, target_span: CharSpan
) -> list[float]:
    """Interpolates `offsets` within each sentence or, if the numbers of sentences differ, within the whole span."""
    source_ends = [match.end() for match in _SENTENCE_END.finditer(source, *source_span)]
    target_ends = [match.end() for match in _SENTENCE_END.finditer(translation, *target_span)]
    if len(source_ends) != len(target_ends):
        source_ends = target_ends = []
    source_points = [source_span[0], *source_ends, source_span[1]]
    return np.interp(offsets, source_points, [target_span[0], *target_ends, target_span[1]]).tolist()


def _follows_punctuation(line: str, offset: int) -> bool:
    return bool(_TRAILING_PUNCTUATION.search(line, max(offset - 4, 0), offset))
