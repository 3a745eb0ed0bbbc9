"""Converts a tokenizer's pieces to display tokens, which have a label and are grouped into words."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import regex

from fairseq_plugin.utils.lazy_pattern import compile_lazily
from fairseq_plugin.utils.word_patterns import LETTER_OR_DIGIT_PATTERN

CONTINUATION_LABEL = "…"  # for a piece whose text is shown on an earlier piece
SPACE_LABEL = "␣"  # for a piece that is only a space
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
# Only these characters join two pieces into a word; punctuation and unspaced scripts do not.
_LETTER_OR_DIGIT = compile_lazily(LETTER_OR_DIGIT_PATTERN, regex.V1)


class DecodedPiece(NamedTuple):
    text: str
    is_attached: bool  # no space precedes the piece
    is_special: bool  # the piece is not from the input text, such as </s>


class DisplayToken(NamedTuple):
    label: str
    continues_word: bool = False
    is_special: bool = False
    surrogate: str = ""  # the word that the model has instead of `label`
    sentence_index: int = 0  # a translation model processes each sentence separately


def convert_pieces_to_tokens(pieces: Sequence[DecodedPiece]) -> list[DisplayToken]:
    """Returns one token for each piece. A character that is encoded as byte pieces is shown on its first byte."""
    tokens = []
    previous_label = ""  # the latest label that is input text
    for piece, label in zip(pieces, _decode_labels([piece.text for piece in pieces]), strict=True):
        if label is None:
            tokens.append(DisplayToken(CONTINUATION_LABEL, continues_word=True))
            continue
        continues_word = piece.is_attached and not piece.is_special and _is_same_word(previous_label, label)
        tokens.append(DisplayToken(label, continues_word, piece.is_special))
        previous_label = "" if piece.is_special else label
    return tokens


def _decode_labels(pieces: list[str]) -> Iterator[str | None]:
    """Yields the label of each piece, or None for a UTF-8 continuation byte."""
    for is_byte_run, run in groupby(pieces, lambda piece: bool(_BYTE_PIECE.fullmatch(piece))):
        if not is_byte_run:
            yield from (piece or SPACE_LABEL for piece in run)
            continue
        for character in bytes(int(piece[3:5], 16) for piece in run).decode(errors="surrogateescape"):
            if "\udc80" <= character <= "\udcff":  # an invalid byte
                yield "\ufffd"
            else:
                yield character
                yield from [None] * (len(character.encode()) - 1)


def _is_same_word(left_label: str, right_label: str) -> bool:
    if left_label == SPACE_LABEL:
        return True
    left_character = _strip_subword_markers(left_label)[-1:]
    return bool(_LETTER_OR_DIGIT.match(left_character) and _LETTER_OR_DIGIT.match(_strip_subword_markers(right_label)))


def _strip_subword_markers(label: str) -> str:
    return label.removeprefix("##").removesuffix("@@")


def relabel_surrogates(tokens: list[DisplayToken], texts_by_surrogate: Mapping[str, str]) -> list[DisplayToken]:
    """Returns `tokens` with each surrogate word labeled with the text of the protected span that it replaces."""
    relabeled_tokens: list[DisplayToken] = []
    for word_tokens in _group_into_words(tokens):
        word = "".join(_strip_subword_markers(token.label) for token in word_tokens if token.label != SPACE_LABEL)
        span_text = texts_by_surrogate.get(word, word)
        if span_text == word or word_tokens[0].is_special:
            relabeled_tokens += word_tokens
            continue
        for index, token in enumerate(word_tokens):
            relabeled_tokens.append(token._replace(label=CONTINUATION_LABEL if index else span_text, surrogate=word))
    return relabeled_tokens


def _group_into_words(tokens: list[DisplayToken]) -> list[list[DisplayToken]]:
    words: list[list[DisplayToken]] = []
    for token in tokens:
        if not words or not token.continues_word:
            words.append([])
        words[-1].append(token)
    return words
