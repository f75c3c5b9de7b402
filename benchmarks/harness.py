"""What every benchmark shares: a timer, a memory gauge, planted data and the command line."""

import sys
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


def timed(function, budget=1.0, most=15, rest=0.15):
    """The best time in seconds, and the result. Repeats while ``budget`` seconds allow."""
    times = []
    while len(times) < most and sum(times) < budget:
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    time.sleep(rest)  # a peer's BLAS threads spin for a while, and would slow the next timing
    return min(times), result


def extra_memory(function):
    """The peak of the bytes that Python and NumPy allocate during a call."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def planted(n_rows, n_columns, k, missing=0.0, equal_noise=False, seed=0):
    """Rows from a factor model with standard normal loadings."""
    rng = np.random.default_rng(seed)
    noise = 1.0 if equal_noise else rng.uniform(0.5, 2.0, n_columns)
    X = rng.standard_normal((n_rows, n_columns))
    X *= noise
    X += rng.standard_normal((n_rows, k)) @ rng.standard_normal((k, n_columns))
    if missing:
        X[rng.random(X.shape, dtype=np.float32) < missing] = np.nan
    return X


def run(*jobs):
    """Print a table for each job named on the command line, or for all. A job yields dicts."""
    by_name = {job.__name__: job for job in jobs}
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or by_name:
        if name not in by_name:
            sys.exit(f"unknown job {name!r}; choose from {', '.join(by_name)}")
        print(f"\n{name}: {by_name[name].__doc__}")
        table = pd.DataFrame(list(by_name[name]()))
        print(table.to_string(index=False, float_format="{:.4g}".format), flush=True)
