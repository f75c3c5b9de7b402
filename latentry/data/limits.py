"""A job that cannot fit in memory is refused before it starts."""

import os
from functools import cache
from math import inf
from pathlib import Path

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@cache
def memory_bytes() -> float:
    """The machine's memory, or its container's. Unknown, and so unlimited, on Windows."""
    if not hasattr(os, "sysconf"):
        return inf
    stated = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(text) for text in stated if text.isdigit())])


def require_memory(numbers: float, job: str, way_out: str) -> None:
    """Refuse a job that holds this many float64 ``numbers`` at once."""
    if 8 * numbers > memory_bytes():
        sizes = f"about {8 * numbers / 1e9:,.1f} GB, and there is {memory_bytes() / 1e9:,.1f} GB"
        raise ValueError(f"{job} needs {sizes} of memory; {way_out}")
