"""Copying tensors out of a mapped file without holding both the file and the copies in memory."""

import ctypes
import mmap

from torch import Tensor


def copy_and_release(mapped: Tensor) -> Tensor:
    """No other tensor may share its memory. A file's pages otherwise stay until its last tensor has gone."""
    copy = mapped.clone()
    start = -(-mapped.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (mapped.data_ptr() + mapped.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0 and mapped.is_cpu and mapped.is_contiguous():
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
    return copy
