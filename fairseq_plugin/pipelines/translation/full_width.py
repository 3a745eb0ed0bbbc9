"""Restores the full-width punctuation of Chinese and Japanese, which a tokenizer's NFKC normalization makes ASCII."""

import re
from functools import cached_property

from fairseq_plugin.text.vocabulary import Vocabulary

FULL_WIDTH_MARKS = {",": "，", "?": "？", "!": "！", ":": "：", ";": "；"}
TO_ASCII_MARKS = str.maketrans({full_width: mark for mark, full_width in FULL_WIDTH_MARKS.items()})
CJK_CHARACTER = "[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]"  # punctuation included; not Hangul


class FullWidthRestorer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    @cached_property
    def _pattern(self) -> re.Pattern[str] | None:
        """Matches a run of marks beside a CJK character, among the marks that the model cannot write in full width."""
        encode = self.vocabulary.encode
        marks = "".join(mark for mark, full_width in FULL_WIDTH_MARKS.items() if encode([mark]) == encode([full_width]))
        return re.compile(f"(?<={CJK_CHARACTER}|”)[{marks}]+|[{marks}]+(?=“?{CJK_CHARACTER})") if marks else None

    def restore(self, text: str) -> str:
        """Returns `text` with the same length, since each mark becomes one character."""
        if text.isascii() or not re.search(CJK_CHARACTER, text) or self._pattern is None:
            return text
        return self._pattern.sub(lambda match: "".join(FULL_WIDTH_MARKS[mark] for mark in match[0]), text)
