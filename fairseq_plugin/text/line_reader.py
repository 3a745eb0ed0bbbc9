"""Reads lines from text files, compressed files and standard input. All text input goes through this module."""

import codecs
import io
import os
import select
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol, cast

import webencodings

from fairseq_plugin.utils.errors import InputError

PathLike = str | os.PathLike[str]
MAX_LINE_CHARACTERS = 1_000_000
READ_BLOCK_BYTES = 1 << 16
# After a read of this many bytes from a pipe, the writer is probably buffering, so the next block gets a timeout.
BUFFERED_WRITE_BYTES = 4096
BUFFERED_WRITE_TIMEOUT_SECONDS = 0.05


class EncodingError(InputError):
    """The bytes at `location` (a file name and line number) are not valid in `encoding`."""

    def __init__(self, location: str, encoding: str) -> None:
        super().__init__(location, encoding)
        self.location = location
        self.encoding = encoding

    def __str__(self) -> str:
        return f"{self.location}: not {self.encoding} text. Specify the file's encoding with --encoding, such as cp1252"


class CarriageReturnError(InputError):
    """The file has CR line endings, so several lines were read as one."""


class _IncrementalDecoder(Protocol):
    def decode(self, data: bytes, /, final: bool = False) -> str: ...


def get_display_name(path: PathLike | None) -> str:
    """Returns the name of an input for messages. None denotes standard input."""
    return "standard input" if path is None else str(path)


def open_bytes(path: PathLike | None) -> AbstractContextManager[io.BufferedReader]:
    """Opens a file for binary reading, decompressing it if necessary. None denotes standard input."""
    if path is None:
        return nullcontext(cast("io.BufferedReader", sys.stdin.buffer))
    from xopen import xopen  # it takes 20 ms to import

    return cast("AbstractContextManager[io.BufferedReader]", xopen(path, "rb", threads=0))


@contextmanager
def convert_read_errors(name: str) -> Iterator[None]:
    """Converts an exception from reading the file `name` to InputError."""
    try:
        yield
    except InputError, UnicodeError:
        raise
    except Exception as error:  # each decompressor raises a different exception type for a corrupt file
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def lookup_encoding(encoding: str) -> webencodings.Encoding:
    """`encoding` is a WHATWG label or a Python codec name."""
    web_encoding = webencodings.lookup(encoding)
    if web_encoding is None:
        try:
            "".encode(encoding)  # unlike codecs.lookup, also rejects binary codecs such as base64
        except LookupError:
            raise InputError(f"--encoding {encoding} is not a known encoding; try utf-8, cp1252 or gbk") from None
        web_encoding = webencodings.Encoding(encoding, codecs.lookup(encoding))
    return web_encoding


def _create_decoder(encoding: str) -> _IncrementalDecoder:
    """A byte-order mark overrides `encoding`."""
    web_encoding = lookup_encoding(encoding)
    if web_encoding.codec_info.name.startswith("utf-32"):  # its byte-order mark starts with that of UTF-16
        return web_encoding.codec_info.incrementaldecoder()
    return webencodings.IncrementalDecoder(web_encoding, errors="strict")


def _would_block(file: io.BufferedReader, last_block_size: int) -> bool:
    """Whether `file` is a pipe or terminal with no data available."""
    if file.seekable():
        return False
    timeout = BUFFERED_WRITE_TIMEOUT_SECONDS if last_block_size >= BUFFERED_WRITE_BYTES else 0
    return os.name != "posix" or not select.select([file], [], [], timeout)[0]


def _iter_lines(path: PathLike | None, encoding: str) -> Iterator[str | None]:
    """Yields each line, and None whenever the next read would block."""
    name = get_display_name(path)
    decoder = _create_decoder(encoding)
    line_number = 1
    partial_line = ""
    # A file has CR line endings if its only non-blank line contains a CR, so counting stops at 2.
    non_blank_count = 0
    has_inner_cr = False
    try:
        with convert_read_errors(name), open_bytes(path) as file:
            while True:
                block = file.read1(READ_BLOCK_BYTES)
                # Decoding line by line gives a UnicodeError its line number. An empty chunk marks the end of the file.
                for chunk in io.BytesIO(block) if block else [b""]:
                    # The decoder would buffer a first line that is shorter than a byte-order mark.
                    is_short_first_line = (
                        line_number == 1 and not partial_line and len(block) < 3 and chunk.endswith(b"\n")
                    )
                    text = decoder.decode(chunk, final=not chunk or is_short_first_line)
                    if "\0" in text:  # binary data, or UTF-16 without a byte-order mark
                        raise UnicodeError
                    text = partial_line + text
                    if not chunk and text:
                        text += "\n"
                    *lines, partial_line = text.split("\n")
                    for line in lines:
                        if non_blank_count < 2 and line.strip():
                            non_blank_count += 1
                            has_inner_cr = "\r" in line.strip()
                        yield line.rstrip("\r")
                        line_number += 1
                is_too_long = len(partial_line) > MAX_LINE_CHARACTERS
                if is_too_long and "\r" not in partial_line:
                    raise InputError(
                        f"{name}, line {line_number}: longer than {MAX_LINE_CHARACTERS:,} characters; split the line"
                    )
                if is_too_long or (not block and non_blank_count == 1 and has_inner_cr):
                    raise CarriageReturnError(f"{name}: lines end in CR alone. Save it with LF or CRLF line endings")
                if not block:
                    return
                if _would_block(file, len(block)):
                    yield None
    except UnicodeError:
        raise EncodingError(f"{name}, line {line_number}", encoding) from None


def read_text_blocks(path: PathLike, encoding: str) -> Iterator[str]:
    """Yields the text of a file in consecutive blocks, for formats such as XML whose lines have no length limit."""
    decoder = _create_decoder(encoding)
    line_number = 1
    try:
        with convert_read_errors(str(path)), open_bytes(path) as file:
            while block := file.read(READ_BLOCK_BYTES):
                text = decoder.decode(block)
                yield text
                line_number += text.count("\n")
            yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line_number += error.object[: error.start].decode(error.encoding, "replace").count("\n")
        raise EncodingError(f"{path}, line {line_number}", encoding) from None


def read_lines(path: PathLike | None, encoding: str = "utf-8") -> Iterator[str]:
    """Yields the lines of a file, or of standard input if `path` is None, without line endings.

    Only LF and CRLF end a line, so that an embedded CR or U+2028 cannot misalign parallel files.
    """
    return (line for line in _iter_lines(path, encoding) if line is not None)


def read_line_batches(path: PathLike | None, encoding: str, max_batch_size: int) -> Iterator[list[str]]:
    """Yields the lines of `read_lines` in batches of up to `max_batch_size`.

    A batch ends early when the next read would block, and before a line that raises InputError.
    """
    batch: list[str] = []
    try:
        for line in _iter_lines(path, encoding):
            if line is not None:
                batch.append(line)
            if batch and (line is None or len(batch) == max_batch_size):
                yield batch
                batch = []
    except InputError as error:
        if batch and not isinstance(error, CarriageReturnError):
            yield batch
        raise
    if batch:
        yield batch
