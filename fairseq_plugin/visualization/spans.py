"""Partitions a source line by how each span reached a translation model."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal, NamedTuple

from fairseq_plugin.utils.lazy_pattern import compile_lazily

# In the model input, replaced there by a surrogate, or bypassing the model. The values are also the page's CSS classes.
SpanKind = Literal["read", "replaced", "around"]
_VISIBLE_CHARACTER = compile_lazily(r"[^\s\p{Cf}]")


class DisplaySpan(NamedTuple):
    text: str
    kind: SpanKind = "read"


def split_line_into_spans(line: str, input_spans: Iterable[tuple[tuple[int, int], SpanKind]]) -> list[DisplaySpan]:
    """Partitions `line`, given the (start, end) offsets and the kind of each span that is in the model input.

    All other visible characters bypassed the model. Whitespace and format characters are "read", except inside a span
    of another kind.
    """
    character_kinds: list[SpanKind] = ["around"] * len(line)
    for (start, end), kind in input_spans:
        character_kinds[start:end] = [kind] * (end - start)

    spans = []
    cursor = 0
    visible_offsets = (match.start() for match in _VISIBLE_CHARACTER.finditer(line))
    for kind, group in groupby(visible_offsets, character_kinds.__getitem__):
        if kind != "read":
            offsets = list(group)
            start, end = offsets[0], offsets[-1] + 1
            spans += [DisplaySpan(line[cursor:start]), DisplaySpan(line[start:end], kind)]
            cursor = end
    spans.append(DisplaySpan(line[cursor:]))
    return [span for span in spans if span.text]
