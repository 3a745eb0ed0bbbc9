"""Applies a batch function to lines of text, in order, and attaches the line number to each input error."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, overload

from fairseq_plugin.backends.batching import BatchOptions
from fairseq_plugin.text.line_reader import PathLike, get_display_name, read_line_batches
from fairseq_plugin.text.normalization import normalize_text
from fairseq_plugin.utils.errors import InputError, LineError

if TYPE_CHECKING:
    from tqdm import tqdm

type TextInput = str | Iterable[str]
type BatchFunction[Result] = Callable[[list[str], BatchOptions], list[Result]]
type Progress = bool | tqdm  # True for a new progress bar, or an existing bar to advance
type RankedWords = list[tuple[str, float]]  # words and their scores, best first

# Enough lines to sort into batches of similar length. A stream never holds more in memory.
LINE_CHUNK_SIZE = 4096
MAX_TOP_K = 1000


@overload
def process_lines[Result](  # type: ignore[overload-overlap]
    text: str, batch_fn: BatchFunction[Result], batch_size: int | None = None, progress: Progress = False
) -> Result: ...
@overload
def process_lines[Result](
    text: Iterable[str], batch_fn: BatchFunction[Result], batch_size: int | None = None, progress: Progress = False
) -> list[Result]: ...
def process_lines[Result](
    text: TextInput, batch_fn: BatchFunction[Result], batch_size: int | None = None, progress: Progress = False
) -> Result | list[Result]:
    """Returns the result of `batch_fn` for one string, or its list of results for an iterable of strings.

    A LineError gets the results of the preceding lines as its `answers`.
    """
    is_single_line = isinstance(text, str | bytes) or not isinstance(text, Iterable)
    items = [text] if is_single_line else list(text)
    lines: list[str] = []
    try:
        for line_number, item in enumerate(items, 1):
            lines.append(_validate_line(item, line_number))
        with track_progress(len(lines), batch_size, progress) as batch_options:
            results = batch_fn(lines, batch_options)
    except LineError as error:
        error.answers = process_lines(lines[: error.line - 1], batch_fn, batch_size)
        raise
    return results[0] if is_single_line else results


def open_progress_bar(progress: Progress, **options: Any) -> AbstractContextManager[Progress]:
    """Creates a tqdm bar with `options` if `progress` is True. Yields an existing bar unchanged, or else False."""
    if progress is not True:  # tqdm takes 20 ms to import
        return nullcontext(progress if hasattr(progress, "update") else False)
    from tqdm import tqdm

    return tqdm(**options)


def extend_progress_bar(progress: Progress, count: int, unit: str = " lines") -> None:
    """Sets the total of an existing bar to `count` units beyond its position."""
    if not isinstance(progress, bool):
        progress.total, progress.unit = progress.n + count, unit


def clear_progress_bar(progress: Progress) -> None:
    """Erases an existing bar, so that results can be printed to the same terminal."""
    if not isinstance(progress, bool):
        progress.clear()


@contextmanager
def track_progress(line_count: int, batch_size: int | None, progress: Progress) -> Iterator[BatchOptions]:
    """Yields the BatchOptions for a job of `line_count` lines, with a callback that advances the progress bar."""
    completed_count = 0.0

    def advance_progress(fraction: float) -> None:
        nonlocal completed_count
        reported_count = round(completed_count)
        completed_count += fraction * line_count
        if not isinstance(progress_bar, bool):
            progress_bar.update(round(completed_count) - reported_count)

    with open_progress_bar(progress, total=line_count, unit=" lines") as progress_bar:
        yield BatchOptions(batch_size, advance_progress)


def _validate_line(line: object, line_number: int) -> str:
    if isinstance(line, bytes):
        raise LineError(line_number, "expected str, got bytes; decode them first")
    if not isinstance(line, str):
        raise LineError(line_number, f"expected str, got {line!r:.40}; pass an empty string for a missing line")
    try:
        line.encode()
    except UnicodeError:
        raise LineError(line_number, "the string has a lone surrogate; decode it with the correct encoding") from None
    return line


def process_stream[Result](
    path: PathLike | None, encoding: str, process_chunk: Callable[[list[str]], list[Result]], chunk_size: int = 0
) -> Iterator[list[Result]]:
    """Yields the results of `process_chunk` for the file `path`, or for standard input if it is None.

    A chunk has up to `chunk_size` lines; 0 means LINE_CHUNK_SIZE. At an invalid line, the results of the preceding
    lines are yielded before InputError is raised.
    """
    line_offset = 0
    for lines in read_line_batches(path, encoding, chunk_size or LINE_CHUNK_SIZE):
        try:
            yield process_chunk(lines)
        except LineError as error:
            yield error.answers
            raise InputError(f"{get_display_name(path)}, line {line_offset + error.line}: {error.reason}") from None
        line_offset += len(lines)


def map_nonblank_lines[Result](lines: Sequence[str], line_fn: Callable[[str], Result]) -> dict[int, Result]:
    """Returns the result of `line_fn` for each non-blank line by its index. An InputError becomes a LineError."""
    results = {}
    for index, line in enumerate(lines):
        if normalize_text(line):
            try:
                results[index] = line_fn(line)
            except InputError as error:
                raise LineError(index + 1, str(error)) from None
    return results


def validate_top_k(top: int) -> None:
    if not 1 <= top <= MAX_TOP_K:
        raise InputError(f"--top must be in [1, {MAX_TOP_K}], got {top}")
