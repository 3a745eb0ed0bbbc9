"""Continuous batching: the searches of concurrent calls join one that is already running.

A decoding step reads all the weights, however few rows it has. Separate small batches would each spend their last
steps on one long sentence.
"""

import threading
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from fairseq_plugin.search.beam import BeamSearch, Hypothesis
from fairseq_plugin.utils.arrays import open_inference_mode
from fairseq_plugin.utils.threads import limit_threads

if TYPE_CHECKING:
    from fairseq_plugin.backends.base import Backend

MIN_EMBED_DIM = 512  # the weights of a smaller model are read faster than a sentence is encoded alone and merged


def supports_continuous_batching(backend: Backend) -> bool:
    """Whether `backend` is a large model on the int8 CPU runtime, whose results do not depend on the batch."""
    return backend.is_int8 and backend.is_single_threaded and backend.input_module.config.embed_dim >= MIN_EMBED_DIM


class _Request(NamedTuple):
    search: BeamSearch
    future: Future[list[list[Hypothesis]]]


@dataclass(eq=False)
class _Worker:
    """The state of a thread that runs one merged search. The pool's lock guards it."""

    waiting_requests: list[_Request] = field(default_factory=list)
    sequence_count: int = 0  # of its waiting and running requests


class SearchPool:
    """Runs searches on up to `worker_count` threads for each key. A thread exits when it has no search left."""

    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count
        self._lock = threading.Lock()
        self._workers: dict[Hashable, list[_Worker]] = {}

    def run_search(self, key: Hashable, search: BeamSearch) -> list[list[Hypothesis]]:
        """Returns `search.run()`. Searches with equal keys must satisfy the conditions of `BeamSearch.merge`."""
        future: Future[list[list[Hypothesis]]] = Future()
        with self._lock:
            workers = self._workers.setdefault(key, [])
            if len(workers) < self.worker_count:
                worker = _Worker()
                threading.Thread(target=self._run_worker, args=(key, worker), name="search", daemon=True).start()
                workers.append(worker)
            worker = min(workers, key=lambda worker: worker.sequence_count)
            worker.sequence_count += len(search.sequence_ids)
            worker.waiting_requests.append(_Request(search, future))
        return future.result()

    def _take_requests(self, key: Hashable, worker: _Worker, running_count: int) -> list[_Request]:
        """Returns the waiting requests. If there are none, and `running_count` is 0, the worker leaves the pool."""
        with self._lock:
            requests, worker.waiting_requests = worker.waiting_requests, []
            worker.sequence_count = running_count + sum(len(request.search.sequence_ids) for request in requests)
            if not worker.sequence_count:
                self._workers[key].remove(worker)
                if not self._workers[key]:
                    del self._workers[key]
        return requests

    def _run_worker(self, key: Hashable, worker: _Worker) -> None:
        sequence_ids: dict[Future[list[list[Hypothesis]]], list[int]] = {}  # of each running request, in `search`
        active_ids: set[int] = set()
        while (requests := self._take_requests(key, worker, len(active_ids))) or sequence_ids:
            futures = [*sequence_ids, *(request.future for request in requests)]
            try:
                with limit_threads(1), open_inference_mode():
                    if not sequence_ids:
                        search, future = requests.pop()
                        sequence_ids[future] = search.sequence_ids.tolist()
                    while requests:
                        request = requests.pop()
                        sequence_ids[request.future] = search.merge(request.search)
                    search.run_step()
                active_ids = set(search.sequence_ids[search.is_active].tolist())
                for future in futures:
                    if active_ids.isdisjoint(sequence_ids[future]):
                        future.set_result(search.pop_hypotheses(sequence_ids.pop(future)))
            except BaseException as error:  # the callers would otherwise wait forever
                for future in futures:
                    if not future.done():
                        future.set_exception(error)
                sequence_ids, active_ids = {}, set()
