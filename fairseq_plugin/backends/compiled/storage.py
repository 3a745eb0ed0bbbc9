"""The files of a compiled model: a JSON document, a file of the arrays that it refers to, and a header with checksums.

They hold only data. The checksums detect corruption; `validation` rejects a document that is inconsistent.
"""

import json
import math
import mmap
import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from fairseq_plugin.utils.errors import InputError

FORMAT_VERSION = 2
HEADER_FILENAME = "compiled.json"
DOCUMENT_FILENAME = "model.json"
ARRAYS_FILENAME = "arrays.bin"
ALIGNMENT_BYTES = 64
CHECKSUM_CHUNK_BYTES = 1 << 22
# In little-endian byte order. uint16 holds bfloat16.
DTYPES = {"float32": "<f4", "int8": "i1", "uint16": "<u2", "int64": "<i8"}


def is_compiled_model(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is the directory of a compiled model, even an incomplete one."""
    return any(os.path.isfile(os.path.join(path, name)) for name in (HEADER_FILENAME, ARRAYS_FILENAME))


class _ArrayWriter:
    """Appends arrays and byte strings to `file`. Equal contents, such as tied embeddings, are stored once."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.offsets: dict[bytes, int] = {}

    def _write_bytes(self, data: bytes) -> int:
        if (key := xxhash.xxh3_128_digest(data)) not in self.offsets:
            self.file.write(bytes(-self.file.tell() % ALIGNMENT_BYTES))
            self.offsets[key] = self.file.tell()
            self.file.write(data)
        return self.offsets[key]

    def encode_value(self, value: object) -> dict[str, object]:
        if isinstance(value, bytes):
            return {"$bytes": len(value), "offset": self._write_bytes(value)}
        if not isinstance(value, np.ndarray):
            raise TypeError(f"a compiled model cannot store a {type(value).__name__}")
        data = value.astype(DTYPES[value.dtype.name], copy=False).tobytes()
        return {"$array": value.dtype.name, "shape": value.shape, "offset": self._write_bytes(data)}


def write_document(document: dict[str, Any], output_directory: Path) -> None:
    """Writes `document`, which holds JSON values, numpy arrays and byte strings."""
    with (output_directory / ARRAYS_FILENAME).open("wb") as file:
        text = json.dumps(document, default=_ArrayWriter(file).encode_value)
    (output_directory / DOCUMENT_FILENAME).write_text(text, encoding="ascii")
    checksums = {
        DOCUMENT_FILENAME: xxhash.xxh3_128_hexdigest(text.encode()),
        ARRAYS_FILENAME: MappedFile(output_directory / ARRAYS_FILENAME).compute_checksum(),
    }
    header = {"format_version": FORMAT_VERSION, "checksums": checksums}
    (output_directory / HEADER_FILENAME).write_text(json.dumps(header, indent=2) + "\n", encoding="ascii")


class MappedFile:
    """A read-only memory mapping, whose pages processes share."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self.mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def release_pages(self) -> None:
        """Removes the file from this process's resident memory. A later access maps a page again."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self.mapping.madvise(mmap.MADV_DONTNEED)

    def compute_checksum(self) -> str:
        checksum = xxhash.xxh3_128()
        for start in range(0, len(self.mapping), CHECKSUM_CHUNK_BYTES):
            checksum.update(memoryview(self.mapping)[start : start + CHECKSUM_CHUNK_BYTES])
            self.release_pages()
        return checksum.hexdigest()

    def _get_view(self, dtype: str, shape: list[int], offset: int) -> np.ndarray:
        if not all(type(value) is int and value >= 0 for value in (offset, *shape)) or offset % ALIGNMENT_BYTES:
            raise ValueError(f"an array has the invalid shape {shape} or offset {offset}")
        if offset + math.prod(shape) * np.dtype(dtype).itemsize > len(self.mapping):
            raise ValueError(f"the array of shape {shape} at offset {offset} exceeds {ARRAYS_FILENAME}")
        return np.frombuffer(self.mapping, dtype, math.prod(shape), offset).reshape(shape)

    def decode_object(self, value: dict[str, Any]) -> object:
        """Inverts `_ArrayWriter.encode_value`, and returns any other JSON object unchanged."""
        if "$array" in value:
            return self._get_view(DTYPES[value["$array"]], value["shape"], value["offset"])
        if "$bytes" in value:
            return self._get_view("u1", [value["$bytes"]], value["offset"]).tobytes()
        return value


def read_document(directory: Path) -> tuple[dict[str, Any], MappedFile]:
    """Returns the document, whose arrays are views of the mapped file. Raises ValueError if a file has changed."""
    header = json.loads((directory / HEADER_FILENAME).read_bytes())
    if (version := header["format_version"]) != FORMAT_VERSION:
        raise InputError(
            f"{directory} is a compiled model of format version {version}, and this fairseq-plugin reads version "
            f"{FORMAT_VERSION}; export it again, or install the release that exported it"
        )
    data = (directory / DOCUMENT_FILENAME).read_bytes()
    arrays = MappedFile(directory / ARRAYS_FILENAME)
    checksums = {DOCUMENT_FILENAME: xxhash.xxh3_128_hexdigest(data), ARRAYS_FILENAME: arrays.compute_checksum()}
    for name, checksum in checksums.items():
        if checksum != header["checksums"][name]:
            raise ValueError(f"{name} does not match its checksum, so it was truncated or edited")
    return json.loads(data, object_hook=arrays.decode_object), arrays
