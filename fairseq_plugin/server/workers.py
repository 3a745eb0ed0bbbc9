"""The worker threads that run batches, and the division of the CPU cores among them."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from threadpoolctl import ThreadpoolController

from fairseq_plugin.backends.search_pool import SearchPool
from fairseq_plugin.utils.threads import get_thread_count, limit_threads

MAX_DEFAULT_WORKER_COUNT = 8  # workers contend for the GIL
CONTINUOUS_BATCHES_PER_WORKER = 16  # each has a thread, which mostly waits for the `search_pool`


class WorkerPool:
    """Create it after the models, which load OpenMP. A `worker_count` of None is one for each core."""

    def __init__(self, worker_count: int | None) -> None:
        self._openmp = ThreadpoolController().select(user_api="openmp")
        thread_counts = [library["num_threads"] for library in self._openmp.info()]
        self._core_count = max(thread_counts, default=get_thread_count())
        self.worker_count = worker_count or min(self._core_count, MAX_DEFAULT_WORKER_COUNT)
        self._executor = ThreadPoolExecutor(self.worker_count, thread_name_prefix="batch")
        self.search_pool = SearchPool(self.worker_count)
        self._continuous_executor = ThreadPoolExecutor(self.get_max_batch_count(True), thread_name_prefix="request")

    def get_max_batch_count(self, is_continuous: bool) -> int:
        """Returns the number of batches that can run at once: of those that use `search_pool`, or of the others."""
        return self.worker_count * (CONTINUOUS_BATCHES_PER_WORKER if is_continuous else 1)

    def submit(self, function: Callable[[], None], uses_all_cores: bool, is_continuous: bool) -> Future[None]:
        """Runs `function` on one worker's share of the cores. Idle OpenMP threads spin, and would slow the others."""
        thread_count = self._core_count if uses_all_cores else max(self._core_count // self.worker_count, 1)

        def run_function() -> None:
            self._openmp.limit(limits=thread_count)  # for this thread only
            with limit_threads(thread_count):  # compiled models load no OpenMP
                function()

        return (self._continuous_executor if is_continuous else self._executor).submit(run_function)

    def close(self) -> None:
        self._executor.shutdown()
        self._continuous_executor.shutdown()
