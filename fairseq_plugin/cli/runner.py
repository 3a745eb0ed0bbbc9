"""Loads the model of a subcommand, and prints its results."""

import gc
import inspect
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, cast

import fairseq_plugin
from fairseq_plugin.utils.allocator import reuse_freed_memory
from fairseq_plugin.utils.errors import InputError

if TYPE_CHECKING:
    from fairseq_plugin.api import LoadedModel, Model
    from fairseq_plugin.api.model_cache import RequestedDirection
    from fairseq_plugin.pipelines.lines import Progress

DEFAULT_DIRECTION = None, None


def print_lines(lines: Iterable[str]) -> None:
    """Writes `lines` to standard output as UTF-8, whatever the locale, and flushes it."""
    sys.stdout.buffer.writelines(f"{line}\n".encode() for line in lines)
    sys.stdout.buffer.flush()


def collect_method_options(
    model: Model, method: Callable[..., object], args: Namespace, names: Iterable[str]
) -> dict[str, Any]:
    """Returns the flags among `names` that the user set. One that `method` does not accept raises InputError."""
    options = {name: value for name in names if (value := getattr(args, name)) is not None and value is not False}
    for name in options:
        if name not in inspect.signature(method).parameters:
            flag = "--" + name.replace("_", "-")
            raise InputError(f"{args.checkpoint} is a {model.description}, which does not accept {flag}; remove it")
    return options


def load_model(args: Namespace, cached_direction: RequestedDirection | None = None) -> LoadedModel:
    """A subcommand that a compiled model supports passes a `cached_direction`, to let --fast use the model cache."""
    fast = getattr(args, "fast", False)
    gc.disable()  # importing torch creates many objects and no garbage, and each collection would traverse them all
    try:
        model = None
        # A user's package, or a caller that has imported torch, may have modified the network's classes.
        is_unmodified = args.user_dir is None and "torch" not in sys.modules
        if cached_direction and fast and args.backend == "auto" and is_unmodified:
            from fairseq_plugin.api.model_cache import open_cached_model

            model = open_cached_model(args.checkpoint, args.device, cached_direction)
        model = model or fairseq_plugin.load(args.checkpoint, args.device, fast, args.backend)
    finally:
        gc.freeze()
        gc.enable()
    reuse_freed_memory()
    args.loaded_model = model  # lets `main` decide whether it is freed
    return cast("LoadedModel", model)


def open_terminal_progress_bar(is_enabled: bool = True) -> AbstractContextManager[Progress]:
    """Yields a progress bar if `is_enabled` and standard error is a terminal, and otherwise False."""
    if not (is_enabled and sys.stderr.isatty()):
        return nullcontext(False)
    from tqdm import tqdm

    # tqdm's default lock is for several processes, and creating it starts another Python process to track it.
    tqdm.set_lock(threading.RLock())
    return tqdm(unit=" lines", leave=False)


def print_results(
    args: Namespace,
    method: Callable[..., Any],
    format_result: Callable[..., str] = str,
    chunk_size: int = 0,
    **options: object,
) -> None:
    """Calls a model's `method` with `options` on the input, and prints one formatted result for each line, in order.

    `chunk_size` is the maximum number of lines per call; 0 selects the default.
    """
    from fairseq_plugin.pipelines.lines import clear_progress_bar, extend_progress_bar, process_stream

    is_interactive = args.batch_size == 1 or (args.input is None and sys.stdin.isatty())
    if args.batch_size == 1:
        chunk_size = 1
    with open_terminal_progress_bar(not is_interactive) as progress_bar:

        def process_chunk(lines: list[str]) -> list[object]:
            extend_progress_bar(progress_bar, len(lines))
            return method(lines, batch_size=args.batch_size, progress=progress_bar, **options)

        for results in process_stream(args.input, args.encoding, process_chunk, chunk_size):
            clear_progress_bar(progress_bar)
            print_lines(map(format_result, results))
