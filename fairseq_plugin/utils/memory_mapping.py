"""Releases the pages of a memory-mapped checkpoint once they are copied, so that no weight is resident twice."""

import ctypes
import mmap
import sys
from collections.abc import Iterable

from torch import Tensor


def mark_as_mapped(tensors: Iterable[Tensor]) -> None:
    """Enables `release_pages` for `tensors`, which must be backed by a mapped file and must never be written to."""
    for tensor in tensors:
        tensor.untyped_storage().is_mapped = True  # type: ignore[attr-defined]


def release_pages(tensor: Tensor) -> None:
    """Evicts the whole pages of a `tensor` marked by `mark_as_mapped`. A later access reads them from its file again.

    Does nothing for an unmarked or non-contiguous tensor, or outside Linux.
    """
    if sys.platform == "linux" and getattr(tensor.untyped_storage(), "is_mapped", False) and tensor.is_contiguous():
        start_address = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        byte_count = (tensor.data_ptr() + tensor.nbytes - start_address) // mmap.PAGESIZE * mmap.PAGESIZE
        if byte_count > 0:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start_address), ctypes.c_size_t(byte_count), mmap.MADV_DONTNEED)
