"""A run of translatable text, with its markup replaced by marker characters."""

from typing import NamedTuple

from fairseq_plugin.pipelines.translation.parts import InlineTag, ProtectedSpan
from fairseq_plugin.pipelines.translation.preprocessing.offset_map import OffsetMap

# The private-use characters that represent a ProtectedSpan and an InlineTag in `Segment.text`.
PROTECTED_SPAN_CHAR = "\ue000"
INLINE_TAG_CHAR = "\ue001"


class Segment(NamedTuple):
    text: str
    markers: dict[int, ProtectedSpan | InlineTag]  # the value of each marker character, by its index in `text`
    offsets: OffsetMap  # from `text` to the source line

    @classmethod
    def from_line(cls, line: str) -> Segment:
        """Returns `line` as one segment, with surrounding whitespace stripped and no other processing."""
        text = line.strip()
        start = len(line) - len(line.lstrip())
        return cls(text, {}, OffsetMap.from_range(start, start + len(text)))

    def get_slice(self, start: int, end: int) -> Segment:
        indices = range(start, end) if self.markers else ()
        markers = {index - start: self.markers[index] for index in indices if index in self.markers}
        return Segment(self.text[start:end], markers, self.offsets.get_slice(start, end))

    def to_verbatim_text(self) -> str:
        """Returns the output for a segment that bypasses the model: `text` with each marker expanded."""
        return "".join(
            self.markers[index].text if index in self.markers else character
            for index, character in enumerate(self.text)
        )
