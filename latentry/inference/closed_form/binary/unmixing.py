"""Guesses at yes/no features in rows that no model explains yet."""

import numpy as np

from latentry.core import Array
from latentry.data.rows import OneBlock
from latentry.methods.eigen import leading_eigenpairs
from latentry.methods.fastica import FixedPoint

DENSE_COLUMNS = 200


def white_scores(centred: Array, most: int, rng: np.random.Generator) -> Array:
    """(n, m) principal components with unit variance: at most ``most``, and none that is empty."""
    n_rows, n_columns = centred.shape
    if n_columns <= DENSE_COLUMNS:
        values, vectors = np.linalg.eigh(centred.T @ centred)
        values, vectors = values[::-1][:most], vectors[:, ::-1][:, :most]
    else:
        times = lambda block: centred.T @ (centred @ block)  # noqa: E731
        values, vectors = leading_eigenpairs(
            times, n_columns, min(most, n_columns), rng, products=4
        )
    kept = values > 1e-10 * max(values[0], n_rows)
    return centred @ (vectors[:, kept] * np.sqrt(n_rows / values[kept]))


def unmix(residuals: Array, n_features: int, rng: np.random.Generator) -> Array:
    """(n_features, n) zeros and ones: independent components, each cut in two."""
    white = white_scores(residuals - residuals.mean(axis=0), n_features, rng).astype(np.float32)
    sources, found = rng.standard_normal((n_features, len(white))), white.shape[1]
    if found:
        solver = FixedPoint(_skew_and_kurtosis, max_iter=60, tol=1e-3)
        start = rng.standard_normal((found, found))
        turn = solver.separate(OneBlock(white, len(white)), np.eye(found), start).rotation
        sources[:found] = turn @ white.T
    return halves(sources)


def halves(sources: Array) -> Array:
    """Each row cut where its two sides lie furthest apart, as two-means would cut it."""
    n_rows = sources.shape[1]
    ordered = np.sort(sources, axis=1)
    below = np.arange(1, n_rows)
    sums = (ordered - ordered.mean(axis=1, keepdims=True)).cumsum(axis=1)[:, :-1]
    cuts = (sums**2 / (below * (n_rows - below))).argmax(axis=1)
    return (sources > ordered[np.arange(len(sources)), cuts, None]).astype(np.float64)


def _skew_and_kurtosis(y: Array) -> tuple[Array, Array]:
    """The slope of the Jarque-Bera statistic.

    A coin has no skew at a rate of 0.5 and no excess kurtosis at 0.21, so neither serves alone.
    """
    squares, n_rows = y * y, y.shape[1]
    skew, kurtosis = np.vecdot(squares, y) / n_rows, np.vecdot(squares, squares) / n_rows - 3
    size = np.sqrt(skew**2 + kurtosis**2 / 3) + 1e-6
    skew, kurtosis = skew / size, kurtosis / size
    return squares * (skew[:, None] + kurtosis[:, None] / 3 * y), kurtosis
