"""Rows on disk, on a cluster, and too wide for a square matrix."""

import multiprocessing
import pickle
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from sklearn import decomposition

import latentry as lt
from benchmarks.gaussian import compared, scored
from benchmarks.harness import extra_memory, planted, run, timed

COLUMNS, K, MISSING = 50, 5, 0.2


def rows_of_one_model(n_rows, seed):
    loadings = np.random.default_rng(0).standard_normal((K, COLUMNS))
    rng = np.random.default_rng(seed + 1)
    X = rng.standard_normal((n_rows, COLUMNS)) + rng.standard_normal((n_rows, K)) @ loadings
    X[rng.random(X.shape, dtype=np.float32) < MISSING] = np.nan
    return X


def write_rows(path, n_rows, step=100_000):
    out = np.lib.format.open_memmap(path, "w+", np.float64, (n_rows, COLUMNS))
    for start in range(0, n_rows, step):
        out[start : start + step] = rows_of_one_model(step, start)
    out.flush()


def private_peak(function):
    """The most memory that the whole process held during a call, besides the page cache."""
    process, done, sizes = psutil.Process(), threading.Event(), []

    def watch():
        while not done.wait(0.05):
            sizes.append((info := process.memory_info()).rss - info.shared)

    threading.Thread(target=watch).start()
    try:
        return function(), max(sizes)
    finally:
        done.set()


def fit_mapped(model, path):
    return private_peak(lambda: timed(lambda: model.fit(path))[0])


def npy():
    """a mapped file with 20% missing, against the same rows in memory"""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.npy"
        for n_rows in 1_000_000, 10_000_000:
            write_rows(path, n_rows)
            for model in lt.FactorAnalysis(K), lt.PPCA(K):
                # In a new process, as this one keeps some of the memory of its earlier fits.
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    mapped, peak = pool.submit(fit_mapped, model, path).result()
                held = timed(partial(model.fit, np.load(path)))[0]
                yield {
                    "model": type(model).__name__,
                    "file_gb": path.stat().st_size / 1e9,
                    "iterations": model.n_iter_,
                    "file_s": mapped,
                    "memory_s": held,
                    "speed": held / mapped,
                    "process_gb": peak / 1e9,
                }


def cluster():
    """FA of 4 million rows with 20% missing, on one-thread workers"""
    import dask.array as da
    from distributed import Client

    step, sweeps = 250_000, 6
    for workers in 1, 2:
        options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
        with Client(n_workers=workers, memory_limit=None, **options):
            X = da.map_blocks(
                lambda block_id: rows_of_one_model(step, block_id[0]),
                chunks=((step,) * 16, COLUMNS),
                meta=np.empty((0, 0)),
            ).persist()
            lt.FactorAnalysis(K).fit(X[:step])  # the workers import Latentry
            X.sum().compute()
            seconds, fit = timed(lambda: lt.FactorAnalysis(K).fit(X), 10, 3)
            tiny = da.from_array(rows_of_one_model(1600, 0), (100, COLUMNS)).persist()
            yield {
                "workers": workers,
                "fit_s": seconds,
                "iterations": fit.n_iter_,
                "sweep_s": sweep_time(X, sweeps),
                "ms_a_partition": 1e3 * sweep_time(tiny, sweeps) / 16,
                "parameter_bytes": len(pickle.dumps(fit.params_)),
                "statistic_bytes": len(pickle.dumps(fit.stream_.sums)),
            }


def sweep_time(X, sweeps):
    def seconds(iterations):
        start = time.perf_counter()
        lt.FactorAnalysis(K, accelerate=False, tol=0, max_iter=iterations).fit(X)
        return time.perf_counter() - start

    return (seconds(1 + sweeps) - seconds(1)) / sweeps


def wide():
    """FA at 1,000 x 100,000 and K=20, against scikit-learn"""
    X = planted(1000, 100_000, 20)
    ours, fit = timed(lambda: lt.FactorAnalysis(20).fit(X), 5, 2)
    extra = extra_memory(lambda: lt.FactorAnalysis(20).fit(X)) / X.nbytes
    theirs, peer = timed(lambda: decomposition.FactorAnalysis(20).fit(X))
    ahead = scored(X, fit) - scored(X, peer)
    yield compared("1000 x 100000", ours, theirs, nats_ahead=ahead, extra_memory=extra)


if __name__ == "__main__":
    run(npy, cluster, wide)
