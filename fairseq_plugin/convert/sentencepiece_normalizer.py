"""text/normalization.py as SentencePiece normalization rules, so that an exported tokenizer needs no plugin code."""

import functools
import sys
import tempfile
import unicodedata
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path

import sentencepiece

from fairseq_plugin.text.normalization import CONFUSABLE_REPLACEMENTS, INVISIBLE_CHARACTERS, normalize_unicode
from fairseq_plugin.text.tokenizers import Tokenizer


def _iterate_decompositions(character: str) -> Iterator[str]:
    """Yields `character`, then its full and partial decompositions with the combining marks in every order."""
    yield character
    base, *combining_marks = list(unicodedata.normalize("NFD", character))
    for marks in permutations(combining_marks):
        for composed_count in range(len(marks)):
            yield unicodedata.normalize("NFC", base + "".join(marks[:composed_count])) + "".join(marks[composed_count:])


def _build_rules() -> dict[str, str]:
    rules = {**dict.fromkeys(INVISIBLE_CHARACTERS, ""), **CONFUSABLE_REPLACEMENTS}
    for character in map(chr, range(1, sys.maxunicode + 1)):
        if character.isspace():
            rules[character] = " "
        elif not unicodedata.is_normalized("NFD", character):
            rules.update((text, normalize_unicode(text)) for text in _iterate_decompositions(character))
    return {text: replacement for text, replacement in rules.items() if text != replacement}


def _format_code_points(text: str) -> str:
    return " ".join(f"{ord(character):X}" for character in text)


@functools.cache
def _build_normalizer_proto() -> bytes:
    lines = (
        f"{_format_code_points(text)}\t{_format_code_points(replacement)}\n"
        for text, replacement in _build_rules().items()
    )
    with tempfile.TemporaryDirectory() as directory:
        rules_path = Path(directory, "rules.tsv")
        rules_path.write_text("".join(lines))
        sentencepiece.set_min_log_level(2)
        normalizer = sentencepiece.SentencePieceNormalizer(
            rule_tsv=str(rules_path), add_dummy_prefix=True, escape_whitespaces=True, remove_extra_whitespaces=True
        )
    return normalizer.serialized_model_proto()


def serialize_with_normalizer(tokenizer: Tokenizer) -> bytes:
    """Returns the SentencePiece model of `tokenizer`, with the plugin's Unicode normalization built in."""
    # Concatenated protocol buffers parse as one message, in which later fields override earlier ones.
    return (tokenizer.model or b"") + _build_normalizer_proto()
