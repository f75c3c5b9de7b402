"""FastICA, ICA and sparse coding beside their peers, on planted sources."""

import time
from contextlib import suppress
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from sklearn import decomposition

import latentry as lt
from benchmarks.harness import run, timed
from latentry.core import Settings
from latentry.methods.independence import amari_error, matched

SEEDS = range(100, 120)
SVI_SECONDS = 20


def sources(n_rows, k, shape, rng):
    """Of unit variance: "peaked" (Laplace), "flat" (uniform), or "both" in turn."""
    peaked, flat = rng.laplace(0, 0.5**0.5, (n_rows, k)), rng.uniform(-1, 1, (n_rows, k)) * 3**0.5
    return np.where({"peaked": True, "flat": False, "both": np.arange(k) % 2}[shape], peaked, flat)


def mixed(n_rows, n_columns, k, shape="peaked", noise=0.0, missing=0.0, seed=100):
    """The rows, their sources and the mixing matrix, which is standard normal."""
    rng = np.random.default_rng(seed)
    truth, mixing = sources(n_rows, k, shape, rng), rng.standard_normal((n_columns, k))
    X = truth @ mixing.T + rng.standard_normal((n_rows, n_columns)) * noise
    X[rng.random(X.shape) < missing] = np.nan
    return X, truth, mixing


unequal_noise = partial(mixed, 4000, 20, 4, noise=np.geomspace(0.1, 3, 20))


def source_error(found, truth):
    """One minus the mean correlation of each source with its match."""
    k = truth.shape[1]
    return 1 - matched(np.corrcoef(truth.T, found.T)[:k, k:]).mean()


def fastica():
    """Laplace sources, as many as columns; scikit-learn at the fastest of its settings"""
    from picard import Picard

    for n_rows, k in (5000, 8), (100_000, 32), (200_000, 64):
        X, _, mixing = mixed(n_rows, k, k)
        single, peer = X.astype(np.float32), partial(decomposition.FastICA, random_state=0)
        ours, _ = timed(lambda: lt.FastICA().fit(X))
        for name, model, rows in (
            ("Latentry", lt.FastICA(), X),
            ("Latentry, float32", lt.FastICA(), single),
            ("scikit-learn", peer(), X),
            ("scikit-learn, eigh", peer(whiten_solver="eigh"), X),
            ("scikit-learn, eigh, float32", peer(whiten_solver="eigh"), single),
            ("picard", Picard(random_state=0), X),
        ):
            seconds, fit = timed(lambda: model.fit(rows))
            yield {
                "size": f"{n_rows} x {k}",
                "model": name,
                "ms": 1e3 * seconds,
                "ratio": seconds / ours,
                "amari": amari_error(fit.components_ @ mixing),
            }


def noisy():
    """4,000 x 20, K=4, noise from 0.1 to 3: medians of 20 seeds. The peer gets column means"""
    for missing in 0, 0.2:
        rows = []
        for seed in SEEDS:
            X, truth, _ = unequal_noise(missing=missing, seed=seed)
            filled = np.where(np.isnan(X), np.nanmean(X, axis=0), X)
            peer = decomposition.FastICA(4, random_state=0).fit_transform(filled)
            ours = lt.ICA(4).fit_transform(X)
            rows.append({"ours": source_error(ours, truth), "peer": source_error(peer, truth)})
        medians = pd.DataFrame(rows).median()
        yield {"missing": missing, **medians, "share": medians["ours"] / medians["peer"]}


def clean():
    """4,000 rows with noise 0.001: the median Amari error of 20 seeds"""
    for (n_columns, k), shape in product([(4, 4), (20, 4)], ["peaked", "flat", "both"]):
        errors = []
        for seed in SEEDS:
            X, _, mixing = mixed(4000, n_columns, k, shape, 1e-3, seed=seed)
            fits = lt.ICA(k).fit(X), decomposition.FastICA(k, random_state=0).fit(X)
            errors.append([amari_error(np.linalg.pinv(fit.mixing_) @ mixing) for fit in fits])
        ours, peer = np.median(errors, axis=0)
        yield {"D": n_columns, "sources": shape, "ours": ours, "peer": peer, "share": ours / peer}


def _svi_to_reach(fit, X, batch_size):
    """The seconds that SVI runs until it is 0.01 nats a row from ``fit``, and how far it got."""
    table, start, short = fit._table(X), time.perf_counter(), [np.inf]
    target = fit.log_likelihood_ + fit.scaling_.log_volume((~np.isnan(X)).sum(axis=0))

    def watch(run):
        short.append((target - run.elbo) / len(X))
        if short[-1] < 0.01 or time.perf_counter() - start > SVI_SECONDS:
            raise TimeoutError

    with suppress(TimeoutError):
        fit._svi(table, Settings(tol=0, report=watch), np.random.default_rng(0), batch_size)
    return time.perf_counter() - start, min(short)


def em_and_svi():
    """EM to its end, and SVI from a random start; a ratio is a lower bound if SVI is still short"""
    X = unequal_noise()[0]
    lt.ICA(2, engine="svi", max_iter=1, batch_size=50).fit(X[:100])  # pays for the imports
    for prior, batch_size in product(["mixture", "student"], [None, 500]):
        seconds, fit = timed(lambda: lt.ICA(4, prior=prior).fit(X))
        slow, short = _svi_to_reach(fit, X, batch_size)
        yield {
            "prior": prior,
            "batch": batch_size or len(X),
            "em_s": seconds,
            "svi_s": slow,
            "ratio": slow / seconds,
            "svi_short": short,
        }


def coded(n_rows, n_columns, n_used, noise, seed=100):
    """Rows that each use ``n_used`` of twice as many atoms as columns, and the unit atoms."""
    rng, k = np.random.default_rng(seed), 2 * n_columns
    atoms = rng.standard_normal((k, n_columns))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    codes = rng.standard_normal((n_rows, k)) * (rng.random((n_rows, k)).argsort() < n_used)
    return codes @ atoms + noise * rng.standard_normal((n_rows, n_columns)), atoms


def sparse():
    """A twice-overcomplete dictionary. An atom is found if its match has a cosine above 0.99"""
    for n_rows, n_columns, n_used in (2000, 16, 3), (5000, 32, 4):
        X, atoms = coded(n_rows, n_columns, n_used, 0.05)
        k, tuned = len(atoms), {"alpha": 0.2, "fit_algorithm": "cd", "random_state": 0}
        for model in (
            lt.SparseCoding(k),
            decomposition.MiniBatchDictionaryLearning(k, random_state=0),
            decomposition.MiniBatchDictionaryLearning(k, **tuned),
            decomposition.DictionaryLearning(k, max_iter=30, **tuned),
        ):
            seconds, fit = timed(lambda: model.fit(X))
            cosines = matched(atoms @ fit.components_.T / np.linalg.norm(fit.components_, axis=1))
            yield {
                "size": f"{n_rows} x {n_columns}",
                "model": " ".join(repr(model).split()),
                "seconds": seconds,
                "found": np.mean(cosines > 0.99),
                "cosine": cosines.mean(),
            }


if __name__ == "__main__":
    run(fastica, noisy, clean, em_and_svi, sparse)
