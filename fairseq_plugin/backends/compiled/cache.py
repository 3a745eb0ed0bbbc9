"""A disk cache of compiled models, keyed by everything that determines them, with least recently used eviction."""

import importlib.util
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

import xxhash

from fairseq_plugin.backends.compiled.storage import MappedFile
from fairseq_plugin.backends.cpu.runtime.object_cache import describe_target
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.user_cache import get_user_cache_directory

SIZE_VARIABLE = "FAIRSEQ_PLUGIN_MODEL_CACHE_MB"
DEFAULT_SIZE_MB = 4096
_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_LIBRARY_NAMES = "torch", "numpy", "numba", "onnxruntime"  # their rounding affects the quantized weights


def _compute_source_checksum() -> str:
    """Covers every Python file of the plugin, since editing an installed copy does not change its version."""
    checksum = xxhash.xxh3_128()
    for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py"), key=str):
        checksum.update(path.read_bytes())
    return checksum.hexdigest()


def _describe_library(name: str) -> tuple[str, int] | None:
    """Identifies the installation of the package `name`, without importing it."""
    spec = importlib.util.find_spec(name)
    return (spec.origin, os.stat(spec.origin).st_mtime_ns) if spec and spec.origin else None


def compute_cache_key(checkpoint_path: str | os.PathLike[str], options: object) -> str:
    """Hashes the checkpoint's content, `repr(options)`, the plugin's source code, its libraries and the processor."""
    checksums = MappedFile(Path(checkpoint_path)).compute_checksum(), _compute_source_checksum()
    libraries = list(map(_describe_library, _LIBRARY_NAMES))
    return xxhash.xxh3_128_hexdigest(repr((checksums, options, libraries, describe_target())).encode())


class CompiledModelCache(NamedTuple):
    """Has a subdirectory for each key. Several processes may use it at once. Its methods may raise OSError."""

    directory: Path
    max_bytes: int

    @classmethod
    def from_environment(cls) -> Self | None:
        """Returns the user's cache, or None if it is disabled or the user has no cache directory."""
        size_mb = os.environ.get(SIZE_VARIABLE) or str(DEFAULT_SIZE_MB)
        if not size_mb.isdecimal():
            raise InputError(f"{SIZE_VARIABLE} must be an integer in megabytes, or 0 for no cache, got {size_mb!r}")
        directory = get_user_cache_directory()
        return cls(directory / "models", int(size_mb) << 20) if directory and int(size_mb) else None

    def find_entry(self, key: str) -> Path | None:
        """Returns the directory of `key` if it exists, and marks it as recently used."""
        entry = self.directory / key
        with suppress(OSError):  # the cache may be read-only
            os.utime(entry)
        return entry if entry.is_dir() else None

    def remove_entry(self, key: str) -> None:
        """A process that has mapped the entry's files is unaffected."""
        shutil.rmtree(self.directory / key, ignore_errors=True)

    @contextmanager
    def create_entry(self, key: str) -> Iterator[Path]:
        """Yields an empty directory, which atomically becomes the entry of `key` if the block succeeds."""
        self.directory.mkdir(0o700, parents=True, exist_ok=True)  # a checkpoint may be private
        with tempfile.TemporaryDirectory(dir=self.directory) as staging_directory:
            yield Path(staging_directory)
            with suppress(OSError):  # another process has stored the same key
                os.rename(staging_directory, self.directory / key)
        self._evict_entries()

    def _evict_entries(self) -> None:
        """Removes the entries beyond `max_bytes`. The staging directory of a killed process counts as an entry."""
        entries = []
        for entry in self.directory.iterdir():
            with suppress(OSError):  # another process has removed it
                byte_count = sum(file.stat().st_size for file in entry.iterdir())
                entries.append((entry.stat().st_mtime_ns, byte_count, entry.name))
        total_bytes = 0
        for _, byte_count, key in sorted(entries, reverse=True):
            total_bytes += byte_count
            if total_bytes > self.max_bytes:
                self.remove_entry(key)
