"""Keeping the layers' large arrays in temporary files, since only a few are in use at a time.

A calibration is four times as large as its model. Mapped from a file, it reads like any array.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
import threading
import weakref
from contextlib import suppress
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

A = TypeVar("A", bound=NDArray[Any])

SMALLEST_PAGED = 1 << 20  # bytes
FILE_BYTES = 128 << 20  # arrays share files, as a process may keep only so many open


class _File(mmap.mmap):
    """It lasts for as long as any of its arrays."""

    descriptor: int
    used = 0


_files, _lock = weakref.WeakSet[_File](), threading.Lock()


def paged(array: A) -> A:
    """Return a read-only copy in a file. A small array, or any on a full disk, is not moved."""
    if array.nbytes >= SMALLEST_PAGED:
        axes = np.argsort(np.negative(array.strides), kind="stable")  # as they lie in memory
        laid = np.ascontiguousarray(array.transpose(axes))
        with suppress(OSError):
            file, offset = _room(array.nbytes)
            if os.pwrite(file.descriptor, laid.data, offset) == array.nbytes:
                mapped = np.ndarray(laid.shape, laid.dtype, file, offset)
                return cast(A, mapped.transpose(np.argsort(axes)))
    return array


def page_out() -> None:
    """Give back the memory of the arrays that have been read. Reading them again refills it."""
    with _lock:
        for file in _files:
            file.madvise(mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """Give back what has been freed. glibc keeps it for each thread, where others cannot use it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _room(size: int) -> tuple[_File, int]:
    size += -size % mmap.PAGESIZE
    with _lock:
        file = next((each for each in _files if each.used + size <= len(each)), None)
        if file is None:
            with tempfile.TemporaryFile() as empty:
                empty.truncate(max(size, FILE_BYTES))
                file = _File(empty.fileno(), 0, access=mmap.ACCESS_READ)
                file.descriptor = os.dup(empty.fileno())
            weakref.finalize(file, os.close, file.descriptor)
            _files.add(file)
        file.used += size
        return file, file.used - size
