"""The thread count of numpy's BLAS library."""

import importlib
import os

_THREAD_COUNT_VARIABLE = "OPENBLAS_NUM_THREADS"


def import_single_threaded_numpy() -> None:
    """Imports numpy without OpenBLAS's thread pool, whose threads would busy-wait on every core during start-up.

    Inference passes it only small matrices. The setting is process-wide, so only commands call this.
    """
    if _THREAD_COUNT_VARIABLE not in os.environ:
        os.environ[_THREAD_COUNT_VARIABLE] = "1"
        try:
            importlib.import_module("numpy")
        finally:
            del os.environ[_THREAD_COUNT_VARIABLE]  # torch may bring its own OpenBLAS
