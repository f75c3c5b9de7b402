"""Keeps glibc from handing each block's memory back to the system.

Every temporary array would then be faulted in page by page, which makes a sweep two or three
times slower. See mallopt(3) for the two thresholds that decide it.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
FIRST_MMAP_BYTES = 128 << 10
REUSED_BYTES = 30 << 20


@cache
def raise_thresholds() -> None:
    """glibc raises them by itself, to fit the largest array under 32 MB that has been freed."""
    np.empty(REUSED_BYTES, np.uint8)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Dask fixes the thresholds of its workers, so lift them for a while and put them back."""
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not trim.isdecimal() or platform.libc_ver()[0] != "glibc":
        yield
        return
    _set_thresholds(2 * REUSED_BYTES, REUSED_BYTES)
    try:
        yield
    finally:
        _set_thresholds(int(trim), int(os.environ.get("MALLOC_MMAP_THRESHOLD_", FIRST_MMAP_BYTES)))


def _set_thresholds(trim: int, mmap: int) -> None:
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_TRIM_THRESHOLD, trim)
    mallopt(M_MMAP_THRESHOLD, mmap)
