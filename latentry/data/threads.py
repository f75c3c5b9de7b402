"""Parallel work is a pool over blocks, with BLAS on one thread inside.

Threaded BLAS stalls on small matrices whenever another process is busy; a pool does not.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that the controller finds it)
from threadpoolctl import OpenBLASController, ThreadpoolController

from latentry.data.allocator import raise_thresholds

_lock = threading.Lock()
_local = threading.local()
_holders = 0
_caller_threads: list[int] = []


@cache
def _blas() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def single_threaded() -> Iterator[int]:
    """Hold BLAS at one thread, and give the number of threads that the caller had allowed.

    The setting is global, so it is restored when the last of any concurrent holders leaves.
    """
    global _holders, _caller_threads
    with _lock:
        if _holders == 0:
            _caller_threads = [library.num_threads for library in _blas()]
            _set_threads([1] * len(_caller_threads))
        _holders += 1
    try:
        yield min(_caller_threads or [os.process_cpu_count() or 1])
    finally:
        with _lock:
            _holders -= 1
            if _holders == 0:
                _set_threads(_caller_threads)


def _set_threads(counts: list[int]) -> None:
    # threadpoolctl heeds only the first thread to set a limit, until that claim is cleared.
    OpenBLASController.clear_controlling_thread(force=True)
    for library, count, allowed in zip(_blas(), counts, _caller_threads, strict=True):
        if allowed > 1:
            library.set_num_threads(count)
    OpenBLASController.clear_controlling_thread()


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """One pool per process, as a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(threads, initializer=lambda: setattr(_local, "in_pool", True))


@contextmanager
def serially() -> Iterator[None]:
    """Keep this thread's work off the pool, where a scheduler already fills the cores."""
    outer, _local.in_pool = getattr(_local, "in_pool", False), True
    try:
        yield
    finally:
        _local.in_pool = outer


def in_parallel[T](function: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
    """``map`` on the pool, in order, with only a few results held at a time."""
    raise_thresholds()
    with single_threaded() as threads:
        if threads == 1 or len(items) == 1 or getattr(_local, "in_pool", False):
            yield from map(function, items)
            return
        pending: deque[Future[T]] = deque()
        for item in items:
            pending.append(_pool(threads, os.getpid()).submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
