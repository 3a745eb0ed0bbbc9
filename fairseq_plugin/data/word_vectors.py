"""Word vector files: word2vec's text and binary formats, and GloVe's, which is the text format without the header."""

import io
import re
from collections.abc import Container, Sequence
from itertools import chain

import numpy as np

from fairseq_plugin.text.line_reader import EncodingError, PathLike, open_bytes, read_lines
from fairseq_plugin.text.normalization import normalize_unicode
from fairseq_plugin.utils.errors import InputError

FORMAT_DETECTION_BYTES = 1 << 12
_CONTROL_BYTE_PATTERN = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_SEPARATOR_PATTERN = re.compile(r"[ \t]+")  # str.split() would also split a word at a no-break space


def read_word_vectors(path: PathLike, selected_words: Container[str]) -> tuple[int, dict[str, np.ndarray]]:
    """Returns the embedding dimension, and the float32 vector of each of the `selected_words` that the file contains.

    The first vector of a duplicated word is used.
    """
    try:
        with open_bytes(path) as file:
            header = re.fullmatch(rb"(\d+) (\d+)\s*", file.readline(40))
            if header and _is_binary_format(file.peek(FORMAT_DETECTION_BYTES)[:FORMAT_DETECTION_BYTES]):
                vector_count, embed_dim = map(int, header.groups())
                return embed_dim, _read_binary_format(file, vector_count, embed_dim, selected_words, path)
    except (OSError, EOFError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    try:
        return _read_text_format(path, selected_words)
    except EncodingError as error:
        raise InputError(f"{error.location}: not UTF-8 text, nor word2vec's binary format. Save it as UTF-8") from None


def _is_binary_format(sample: bytes) -> bool:
    """`sample` follows the header. In the text format, it starts with a word and decimal numbers."""
    has_text_entry = re.match(rb"\s*[^\n]*?[ \t][-+.\deE \t]+\r?(\n|$)", sample)
    return not has_text_entry or bool(_CONTROL_BYTE_PATTERN.search(sample))


def _build_count_error(path: PathLike, actual_count: int, expected_count: int) -> InputError:
    return InputError(f"{path} contains {actual_count:,} vectors, but its header declares {expected_count:,}")


def _read_binary_format(
    file: io.BufferedReader, vector_count: int, embed_dim: int, selected_words: Container[str], path: PathLike
) -> dict[str, np.ndarray]:
    """Each entry is a word, a space and `embed_dim` float32 values."""
    vectors: dict[str, np.ndarray] = {}
    buffer = b""
    entry_offset = 0
    for index in range(vector_count):
        while (space_offset := buffer.find(b" ", entry_offset)) < 0 or space_offset + 4 * embed_dim >= len(buffer):
            if not (block := file.read(1 << 20)):
                raise _build_count_error(path, index, vector_count)
            buffer = buffer[entry_offset:] + block
            entry_offset = 0
        word = normalize_unicode(buffer[entry_offset:space_offset].lstrip(b"\n").decode(errors="replace"))
        if word in selected_words:
            vectors.setdefault(word, np.frombuffer(buffer, "<f4", embed_dim, space_offset + 1).copy())
            if not np.isfinite(vectors[word]).all():
                raise InputError(f"{path}: the vector of {word!r} is not finite")
        entry_offset = space_offset + 1 + 4 * embed_dim
    return vectors


def _read_text_format(path: PathLike, selected_words: Container[str]) -> tuple[int, dict[str, np.ndarray]]:
    lines = ((line_number, line.strip(" \t")) for line_number, line in enumerate(read_lines(path), 1) if line.strip())
    first_line = next(lines, None)
    if first_line is None:
        raise InputError(f"{path} contains no vectors")
    fields = _SEPARATOR_PATTERN.split(first_line[1])
    has_header = len(fields) == 2 and all(field.isdecimal() for field in fields)
    embed_dim = int(fields[1]) if has_header else len(fields) - 1
    vectors: dict[str, np.ndarray] = {}
    vector_count = 0
    for line_number, line in lines if has_header else chain([first_line], lines):
        vector_count += 1
        first_field = _SEPARATOR_PATTERN.split(line, 1)[0]
        # The first entry is always parsed, to validate the format.
        if normalize_unicode(first_field) in selected_words or vector_count == 1:
            word, vector = _parse_entry(line, embed_dim, f"{path}, line {line_number}")
            if word in selected_words:
                vectors.setdefault(word, vector)
    if has_header and vector_count != int(fields[0]):
        raise _build_count_error(path, vector_count, int(fields[0]))
    return embed_dim, vectors


def _parse_entry(line: str, embed_dim: int, location: str) -> tuple[str, np.ndarray]:
    fields = _SEPARATOR_PATTERN.split(line)
    values = fields[max(len(fields) - embed_dim, 1) :]  # from the right, because a few GloVe words contain spaces
    word = " ".join(fields[: len(fields) - len(values)])
    try:
        vector = np.array(values, dtype=np.float32)
    except ValueError:
        vector = np.empty(0, np.float32)
    has_extra_values = " " in word and word.split()[-1].lstrip("-").replace(".", "", 1).isdecimal()
    if not embed_dim or len(vector) != embed_dim or has_extra_values or not np.isfinite(vector).all():
        raise InputError(
            f"{location}: not a word followed by {embed_dim or 'its'} numbers; "
            "expected the word2vec or GloVe text format"
        )
    return normalize_unicode(word), vector


def write_word_vectors(path: PathLike, words: Sequence[str], vectors: np.ndarray) -> None:
    """Writes `vectors`, of shape [len(words), embed_dim], in word2vec's text format."""
    line_format = "%s" + " %.7g" * vectors.shape[1] + "\n"
    with open(path, "w", encoding="utf-8", newline="\n") as file:
        file.write(f"{len(words)} {vectors.shape[1]}\n")
        file.writelines(line_format % (word, *vector.tolist()) for word, vector in zip(words, vectors, strict=True))
