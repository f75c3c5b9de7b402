"""Keeps a Dask worker from handing each block's memory back to the system.

Dask starts workers with glibc's ``MALLOC_TRIM_THRESHOLD_`` at 64 kB. Every temporary array is
then faulted in page by page, which makes a sweep three times slower.
"""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The options of mallopt(3), and the thresholds that glibc starts at and would itself rise to.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
FIRST_MMAP_BYTES, MOST_MMAP_BYTES = 128 << 10, 32 << 20


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Let freed memory be reused for a while, and then put the worker's settings back."""
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not trim.isdecimal() or platform.libc_ver()[0] != "glibc":
        yield
        return
    _set_thresholds(2 * MOST_MMAP_BYTES, MOST_MMAP_BYTES)
    try:
        yield
    finally:
        _set_thresholds(int(trim), int(os.environ.get("MALLOC_MMAP_THRESHOLD_", FIRST_MMAP_BYTES)))


def _set_thresholds(trim: int, mmap: int) -> None:
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_TRIM_THRESHOLD, trim)
    mallopt(M_MMAP_THRESHOLD, mmap)
