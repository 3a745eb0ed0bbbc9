"""Combines the texts of concurrent requests into batches, and runs the batches on worker threads."""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from fairseq_plugin.server.privacy import collect_warnings
from fairseq_plugin.server.workers import WorkerPool

MAX_MEAN_TEXT_LENGTH = 256  # in characters; a batch of longer texts has fewer of them
# After a batch, its clients may send their next requests. The wait for them is at most this fraction of its duration.
MAX_DELAY_FRACTION = 0.1
MAX_DELAY_SECONDS = 0.02
QUOTED_TEXT_LENGTH = 60  # a model's warning identifies a text by the repr of this many characters


class Operation(NamedTuple):
    """`function(inputs, *arguments)` returns a result for each input. Only equal operations share a batch."""

    function: Callable[..., Sequence[Any]]
    arguments: tuple[Hashable, ...] = ()
    is_batchable: bool = True
    is_continuous: bool = False  # its search joins a running one, so it does not wait for a free worker


class Outcome(NamedTuple):
    results: list[Any]
    warnings: list[str]


@dataclass(eq=False)
class _Job:
    """The inputs of one request."""

    operation: Operation
    inputs: Sequence[str | bytes]
    future: asyncio.Future[Outcome]
    outcome: Outcome
    started_count: int = 0
    finished_count: int = 0


@dataclass
class _Slice:
    """The consecutive inputs of one job that are in one batch. A worker thread sets the last three fields."""

    job: _Job
    start: int
    inputs: list[str | bytes] = field(default_factory=list)
    results: Sequence[Any] = ()
    warnings: list[str] = field(default_factory=list)
    error: Exception | None = None


class RequestBatcher:
    """Schedules jobs on `workers`. Its methods must be called from the thread of the event loop.

    A free worker starts at once, so batches grow only under load. A batch takes inputs from the waiting jobs in turn,
    so a long job does not block short ones.
    """

    def __init__(self, workers: WorkerPool, max_batch_size: int, max_queue_size: int) -> None:
        self.workers = workers
        self.max_batch_size = max_batch_size
        self.max_queue_size = max_queue_size
        self._queue: deque[_Job] = deque()  # the jobs with inputs that have not started
        self._running_batch_counts: Counter[bool] = Counter()  # by `is_continuous`
        self._running_input_counts: Counter[bool] = Counter()
        self._expected_job_count = 0
        self._delay_timer: asyncio.TimerHandle | None = None

    @property
    def queue_size(self) -> int:
        return len(self._queue)

    async def submit(self, operation: Operation, inputs: Sequence[str | bytes]) -> Outcome:
        """Returns the results of `operation` for `inputs`. Cancellation drops the inputs that have not started."""
        outcome = Outcome([None] * len(inputs), [])
        if not inputs:
            return outcome
        if len(self._queue) >= self.max_queue_size:
            raise HTTPException(429, f"the queue is full (--max-queue-size is {self.max_queue_size}); retry later")
        job = _Job(operation, inputs, asyncio.get_running_loop().create_future(), outcome)
        self._queue.append(job)
        self._expected_job_count -= 1
        if self._expected_job_count <= 0 or operation.is_continuous:
            self._start_batches()
        try:
            return await job.future
        finally:
            if job.started_count < len(inputs):
                self._queue.remove(job)

    def _start_batches(self) -> None:
        self._cancel_delay()
        self._expected_job_count = 0
        while batch := self._take_batch():
            operation = batch[0].job.operation
            self._running_batch_counts[operation.is_continuous] += 1
            self._running_input_counts[operation.is_continuous] += sum(len(part.inputs) for part in batch)
            is_only_text = self._running_input_counts.total() == 1 and not self._queue and operation.is_batchable
            future = self.workers.submit(partial(_run_batch, batch), is_only_text, operation.is_continuous)
            asyncio.wrap_future(future).add_done_callback(partial(self._finish_batch, batch, time.monotonic()))

    def _get_capacity(self, is_continuous: bool) -> int:
        """Returns the number of inputs that another batch of this kind may have now."""
        if self._running_batch_counts[is_continuous] >= self.workers.get_max_batch_count(is_continuous):
            return 0
        max_input_count = self.max_batch_size * self.workers.worker_count
        return min(max_input_count - self._running_input_counts[is_continuous], self.max_batch_size)

    def _cancel_delay(self) -> None:
        if self._delay_timer:
            self._delay_timer.cancel()

    def _take_batch(self) -> list[_Slice]:
        """Takes inputs round-robin from the jobs that have the operation of the oldest job that can start."""
        capacities = {is_continuous: self._get_capacity(is_continuous) for is_continuous in (False, True)}
        waiting_jobs = [job for job in self._queue if capacities[job.operation.is_continuous] and not job.future.done()]
        if not waiting_jobs:
            return []
        operation = waiting_jobs[0].operation
        # Without this limit, one worker would take nearly all the clients, and the others would run tiny batches.
        input_count = sum(len(job.inputs) - job.started_count for job in waiting_jobs)
        input_count += self._running_input_counts[operation.is_continuous]
        batch_size = min(math.ceil(input_count / self.workers.worker_count), capacities[operation.is_continuous])
        remaining_length = self.max_batch_size * MAX_MEAN_TEXT_LENGTH
        candidates = deque(job for job in waiting_jobs if job.operation == operation)
        slices: dict[_Job, _Slice] = {}
        for _ in range(batch_size if operation.is_batchable else 1):
            if not candidates:
                break
            job = candidates.popleft()
            next_input = job.inputs[job.started_count]
            if slices and len(next_input) > remaining_length:
                continue
            remaining_length -= len(next_input)
            slices.setdefault(job, _Slice(job, job.started_count)).inputs.append(next_input)
            job.started_count += 1
            if job.started_count < len(job.inputs):
                candidates.append(job)
        for job in slices:
            self._queue.remove(job)
            if job.started_count < len(job.inputs):
                self._queue.append(job)
        return list(slices.values())

    def _finish_batch(self, batch: list[_Slice], start_time: float, batch_future: asyncio.Future[None]) -> None:
        is_continuous = batch[0].job.operation.is_continuous
        self._running_batch_counts[is_continuous] -= 1
        self._running_input_counts[is_continuous] -= sum(len(part.inputs) for part in batch)
        for part in batch:
            job = part.job
            if job.future.done():
                continue
            if error := batch_future.exception() or part.error:
                job.future.set_exception(error)
                continue
            job.outcome.results[part.start : part.start + len(part.inputs)] = part.results
            job.outcome.warnings.extend(part.warnings)
            job.finished_count += len(part.inputs)
            if job.finished_count == len(job.inputs):
                job.future.set_result(job.outcome)
                self._expected_job_count += 1
        if is_continuous or self._expected_job_count <= 0 or len(self._queue) >= self.max_batch_size:
            return self._start_batches()
        self._cancel_delay()
        delay = min(MAX_DELAY_FRACTION * (time.monotonic() - start_time), MAX_DELAY_SECONDS)
        self._delay_timer = asyncio.get_running_loop().call_later(delay, self._start_batches)


def _run_batch(batch: list[_Slice]) -> None:
    """Stores each slice's results or error. A batch that fails is bisected, so an error affects only its own job."""
    function, arguments, *_ = batch[0].job.operation
    inputs = [item for part in batch for item in part.inputs]
    try:
        with collect_warnings() as warnings:
            results = function(inputs, *arguments)
        if len(results) != len(inputs):
            raise RuntimeError(f"expected {len(inputs)} results, got {len(results)}")
    except Exception as error:
        if len(batch) == 1:
            batch[0].error = error
            return
    else:
        offset = 0
        for part in batch:
            part.results = results[offset : offset + len(part.inputs)]
            part.warnings = [warning for warning in warnings if len(batch) == 1 or _quotes_input(warning, part)]
            offset += len(part.inputs)
        return
    midpoint = len(batch) // 2
    _run_batch(batch[:midpoint])
    _run_batch(batch[midpoint:])


def _quotes_input(warning: str, part: _Slice) -> bool:
    """Compares the first quotation only: a match inside it would reveal another client's text."""
    quotation = warning[min((warning.find(quote) for quote in "'\"" if quote in warning), default=0) :]
    return any(quotation.startswith(repr(item[:QUOTED_TEXT_LENGTH])) for item in part.inputs)
