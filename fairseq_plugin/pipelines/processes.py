"""Distributes a long list of lines over forked processes. Many threads would contend for the GIL instead."""

import gc
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, pairwise
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import numpy as np

from fairseq_plugin.backends.batching import BatchOptions
from fairseq_plugin.pipelines.lines import LINE_CHUNK_SIZE, BatchFunction
from fairseq_plugin.utils.errors import LineError, emit_warning
from fairseq_plugin.utils.threads import get_thread_count, open_thread_pool

MAX_WORKER_COUNT = 16  # each worker uses memory, and a container may report far more cores than it can use
MIN_LINES_PER_WORKER = 64
LINES_PER_SHARD = 1024


def _get_worker_count() -> int:
    return min(get_thread_count(), MAX_WORKER_COUNT)


def get_parallel_chunk_size() -> int:
    """Returns the number of lines to read at a time, so that the cost of forking is amortized."""
    return max(LINES_PER_SHARD * _get_worker_count(), LINE_CHUNK_SIZE)


class _Call(NamedTuple):
    function_index: int
    arguments: tuple[object, ...]
    keywords: dict[str, object]


class ParentCalls:
    """The functions that only the parent may run, such as those that use a GPU."""

    def __init__(self) -> None:
        self.functions: list[Callable[..., object]] = []
        self.pipe: Connection | None = None  # in a worker, to its parent

    def create_proxy(self, function: Callable[..., object]) -> Callable[..., Any]:
        """Returns a function that runs `function` in the parent. An exception is raised there, and ends the job."""
        function_index = len(self.functions)
        self.functions.append(function)

        def call_in_parent(*arguments: object, **keywords: object) -> object:
            if self.pipe is None:
                return function(*arguments, **keywords)
            self.pipe.send(_Call(function_index, arguments, keywords))
            return self.pipe.recv()

        return call_in_parent


def map_across_processes[Result](
    batch_fn: BatchFunction[Result],
    lines: list[str],
    batch_options: BatchOptions,
    parent_calls: ParentCalls | None = None,
) -> list[Result]:
    """Returns `batch_fn(lines, batch_options)`. On Linux, a job that splits evenly runs in a process for each core.

    If `batch_fn` uses `parent_calls`, there is at most a worker for every LINES_PER_SHARD lines, so that the parent's
    batches stay large.
    """
    worker_count = min(_get_worker_count(), len(lines) // LINES_PER_SHARD) if parent_calls else _get_worker_count()
    parent_calls = parent_calls or ParentCalls()
    lengths = np.array([len(line.strip()) for line in lines])
    has_enough_lines = np.count_nonzero(lengths) >= worker_count * MIN_LINES_PER_WORKER
    is_divisible = has_enough_lines and lengths.max(initial=0) * worker_count <= lengths.sum()
    if not (is_divisible and worker_count > 1 and sys.platform == "linux"):
        return batch_fn(lines, batch_options)

    # The parent processes up to the first line with a letter, so that the workers inherit the lazily packed weights.
    warmup_count = next((number for number, line in enumerate(lines, 1) if any(map(str.isalpha, line))), 0)
    shards_per_worker = -(-len(lines) // (worker_count * LINES_PER_SHARD))
    if parent_calls.functions:
        shards_per_worker = len(lines) // (worker_count * LINES_PER_SHARD)
    shards = _split_into_shards(lengths, warmup_count, worker_count * shards_per_worker)
    worker_options = batch_options.without_progress()
    with open_thread_pool(1, 1), ExitStack() as workers:
        results = batch_fn(lines[:warmup_count], worker_options)
        batch_options.on_progress(warmup_count / len(lines))
        pipes: list[Connection] = []
        with _defer_sigint():
            for worker_index in range(worker_count):
                worker_shards = [lines[shard] for shard in shards[worker_index::worker_count]]
                worker = _fork_worker(batch_fn, worker_shards, worker_options, pipes, parent_calls)
                pipes.append(workers.enter_context(worker))
        receiver = _Receiver(pipes, shards_per_worker, parent_calls)
        for shard, pipe in zip(shards, cycle(pipes)):
            results += receiver.receive_shard(pipe, line_offset=shard.start)
            batch_options.on_progress((shard.stop - shard.start) / len(lines))
    return results


def _split_into_shards(lengths: np.ndarray, start: int, shard_count: int) -> list[slice]:
    """Splits the lines from `start` on into slices with about the same number of characters."""
    cumulative_lengths = lengths[start:].cumsum()
    boundaries = start + cumulative_lengths.searchsorted(
        lengths[start:].sum() * np.arange(1, shard_count) / shard_count
    )
    return [slice(*bounds) for bounds in pairwise([start, *boundaries.tolist(), len(lengths)])]


@contextmanager
def _defer_sigint() -> Iterator[None]:
    """Delivers SIGINT only after the block. A child that is forked in the block never receives it.

    Python prints and discards a KeyboardInterrupt in an at-fork hook, and a child that Ctrl-C ends looks like a crash.
    """
    received_signals: list[int] = []
    previous_handler = signal.getsignal(signal.SIGINT)
    # The mask covers only this thread, and Python runs the handler in the main thread whichever one gets the signal.
    replaces_handler = callable(previous_handler) and threading.current_thread() is threading.main_thread()
    if replaces_handler:
        signal.signal(signal.SIGINT, lambda signal_number, _: received_signals.append(signal_number))
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        if replaces_handler:
            signal.signal(signal.SIGINT, previous_handler)
        if received_signals:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def _fork_worker[Result](
    batch_fn: BatchFunction[Result],
    shards: list[list[str]],
    batch_options: BatchOptions,
    inherited_pipes: list[Connection],
    parent_calls: ParentCalls,
) -> Iterator[Connection]:
    """Yields a pipe that delivers each shard's result. multiprocessing's pools would outlive a killed parent."""
    parent_pipe, child_pipe = Pipe()
    child_pid = os.fork()
    if child_pid == 0:
        try:
            gc.freeze()  # collecting the parent's garbage could free GPU memory, which a forked process cannot do
            parent_calls.pipe = child_pipe
            for pipe in (parent_pipe, *inherited_pipes):  # so that sending fails once the parent has exited
                pipe.close()
            for lines in shards:
                child_pipe.send(_process_shard(batch_fn, lines, batch_options))
        finally:
            os._exit(0)
    try:
        child_pipe.close()
        yield parent_pipe
    finally:
        with suppress(ProcessLookupError, ChildProcessError):  # the caller may reap its children automatically
            os.kill(child_pid, signal.SIGKILL)
            os.waitpid(child_pid, 0)
        parent_pipe.close()


def _process_shard[Result](
    batch_fn: BatchFunction[Result], lines: list[str], batch_options: BatchOptions
) -> tuple[list[Result] | Exception, list[str]]:
    """Returns the results or the exception, and the messages of any warnings."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught_warnings:
        try:
            return batch_fn(lines, batch_options), [str(warning.message) for warning in caught_warnings]
        except Exception as error:
            return error, []


@contextmanager
def _report_killed_worker() -> Iterator[None]:
    try:
        yield
    except EOFError, OSError:  # OSError if the pipe ends within a message
        raise ChildProcessError(
            "a worker process was killed, possibly for lack of memory; lower OMP_NUM_THREADS to start fewer workers"
        ) from None


class _Receiver:
    """Reads the messages of the workers at `pipes`, each of which sends the results of `shards_per_worker` shards."""

    def __init__(self, pipes: list[Connection], shards_per_worker: int, parent_calls: ParentCalls) -> None:
        self.functions = parent_calls.functions
        self.remaining_counts = dict.fromkeys(pipes, shards_per_worker)
        self.received_shards: dict[Connection, deque[Any]] = {pipe: deque() for pipe in pipes}

    def _handle_message(self, pipe: Connection) -> None:
        with _report_killed_worker():
            message = pipe.recv()
        if isinstance(message, _Call):
            result = self.functions[message.function_index](*message.arguments, **message.keywords)
            with _report_killed_worker():
                pipe.send(result)
        else:
            self.received_shards[pipe].append(message)
            self.remaining_counts[pipe] -= 1

    def receive_shard(self, pipe: Connection, line_offset: int) -> list[Any]:
        """Returns the results of the next shard of `pipe`, and meanwhile runs the calls of every worker.

        It first re-emits the shard's warnings, or re-raises its exception.
        """
        while not self.received_shards[pipe]:
            open_pipes = [other for other, count in self.remaining_counts.items() if count]
            for ready_pipe in wait(open_pipes):
                assert isinstance(ready_pipe, Connection)
                self._handle_message(ready_pipe)
        results, warning_messages = self.received_shards[pipe].popleft()
        if isinstance(results, LineError):
            raise LineError(line_offset + results.line, results.reason)
        if isinstance(results, Exception):
            raise results
        for message in warning_messages:
            emit_warning(message)
        return results
