"""Unicode normalization of visually identical text, for the tokenizers trained here and their exported copies."""

import re
import unicodedata

# The soft hyphen, zero-width space, word joiner, byte-order mark and bidirectional controls. The joiners U+200C and
# U+200D are excluded, because they are significant in Persian, Sinhala and emoji.
INVISIBLE_CHARACTERS = (
    "\u00ad\u200b\u2060\ufeff\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
)
CONFUSABLE_REPLACEMENTS = {
    **dict.fromkeys("\u2019\u02bc", "'"),
    **dict.fromkeys("\u2010\u2011", "-"),
    **{ligature: unicodedata.normalize("NFKC", ligature) for ligature in "ﬀﬁﬂﬃﬄﬅﬆ"},
}
_INVISIBLE_PATTERN = re.compile(f"[{INVISIBLE_CHARACTERS}]")
_CONFUSABLE_PATTERN = re.compile(f"[{''.join(CONFUSABLE_REPLACEMENTS)}]")


def remove_invisible_characters(text: str) -> str:
    return text if text.isascii() else _INVISIBLE_PATTERN.sub("", text)


def normalize_unicode(text: str) -> str:
    """Applies NFC, and replaces typographic apostrophes, hyphens and ligatures with ASCII."""
    if text.isascii():
        return text
    return _CONFUSABLE_PATTERN.sub(lambda match: CONFUSABLE_REPLACEMENTS[match[0]], unicodedata.normalize("NFC", text))


def normalize_text(text: str) -> str:
    """Removes invisible characters, applies `normalize_unicode`, and collapses and strips whitespace."""
    return " ".join(normalize_unicode(remove_invisible_characters(text)).split())
