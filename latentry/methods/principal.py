"""Principal axes by the cheapest route for the data's shape.

Each route gives sums of squares, largest first, and the (k, D) axes.
"""

import operator
from functools import partial, reduce

import numpy as np
from scipy.special import gammaln

from latentry.core import Array, Rows
from latentry.data.rows import block_rows
from latentry.data.summary import Summary
from latentry.data.tables import LARGE_OFFSET
from latentry.data.threads import in_parallel
from latentry.methods.eigen import leading_eigenpairs

# Squaring the data has left too few digits of an eigenvalue this far below the largest.
BLURRED = 1e-8


def from_scatter(scatter: Array, k: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """For tall data, from the centred ``X'X``."""
    values, vectors = _leading(scatter, k, rng)
    if values[-1] > BLURRED * values[0]:
        return values, vectors.T
    # Columns in very different units: take a square root in common units, then its SVD.
    sd = np.sqrt(scatter.diagonal())
    unit = np.where(sd > 0, sd, 1)
    shares, axes = np.linalg.eigh(scatter / unit / unit[:, None])
    shares[shares < 1e-14 * shares[-1]] = 0
    return by_svd((axes * np.sqrt(shares)).T * sd, k)


def by_svd(centred: Array, k: int) -> tuple[Array, Array]:
    if len(centred) >= centred.shape[1]:
        _, singular, axes = np.linalg.svd(np.linalg.qr(centred, mode="r"))
        return singular[:k] ** 2, axes[:k]
    axes, singular, _ = np.linalg.svd(centred.T, full_matrices=False)  # LAPACK prefers tall
    return singular[:k] ** 2, axes.T[:k]


def from_wide(
    values: Array, mean: Array, unit: Array, k: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """For wide data, from ``X X'`` summed over blocks of columns."""
    step = max(block_rows(len(values)), min(len(values), 1024))
    parts = [slice(start, start + step) for start in range(0, values.shape[1], step)]
    scaled = bool((unit != 1).any())

    def centred(part: slice) -> Array:
        block = values[:, part] - mean[part]
        return np.divide(block, unit[part], out=block) if scaled else block

    def products(part: slice) -> Array:
        block = centred(part)
        return block @ block.T

    squares, scores = _leading(reduce(operator.iadd, in_parallel(products, parts)), k, rng)
    axes = np.hstack(list(in_parallel(lambda part: scores.T @ centred(part), parts)))
    if squares[-1] > BLURRED * squares[0]:
        return squares, axes / np.sqrt(np.einsum("kd,kd->k", axes, axes))[:, None]
    return by_svd(axes, k)


def by_krylov(
    rows: Rows,
    summary: Summary,
    unit: Array,
    k: int,
    rng: np.random.Generator,
    tol: float,
    products: int | None,
) -> tuple[Array, Array]:
    """For a few axes of a large table, by passes that never form a square matrix."""
    mean = summary.mean
    if (
        rows.sample(1).dtype != np.float64
        or mean @ mean > LARGE_OFFSET**2 * summary.variance.sum()
        or (unit != 1).any()
    ):
        rows, mean = rows.apply(lambda raw: (raw - summary.mean) / unit, keep=True), 0 * mean

    def times(vectors: Array) -> Array:
        sums = rows.sweep(partial(_centred_product, vectors, mean @ vectors))
        return (sums[:, :-1] - sums[:, -1:] * mean).T

    values, vectors = leading_eigenpairs(times, len(mean), k, rng, tol, products)
    return np.maximum(values, 0), vectors.T


def minka_rank(variances: Array, n_rows: int) -> int:
    """The number of components with the most evidence, by Minka's Laplace approximation."""
    size, evidence = len(variances), []
    for k in range(1, min(size, int((variances > 1e-15 * variances[0]).sum()) + 1)):
        lead, rest = variances[:k], max(variances[k:].mean(), 1e-15 * variances[0])
        fitted, halves = np.concatenate([lead, np.full(size - k, rest)]), (size - np.arange(k)) / 2
        gaps = ((lead[:, None] - variances) * (1 / fitted - 1 / lead[:, None]))[
            np.triu_indices(k, 1, size)
        ]
        prior = (gammaln(halves) - halves * np.log(np.pi) - np.log(2)).sum()
        volume = (len(gaps) + k) * np.log(2 * np.pi / n_rows) - np.log(
            np.maximum(gaps, 1e-300)
        ).sum()
        evidence.append(prior + (volume - n_rows * np.log(fitted).sum()) / 2)
    return int(np.argmax(evidence)) + 1 if evidence else 1


def _leading(matrix: Array, k: int, rng: np.random.Generator) -> tuple[Array, Array]:
    if len(matrix) > max(400, 30 * k):
        return leading_eigenpairs(lambda block: (block.T @ matrix).T, len(matrix), k, rng, 1e-9)
    values, vectors = np.linalg.eigh(matrix)
    return values[::-1][:k], vectors[:, ::-1][:, :k]


def _centred_product(vectors: Array, offset: Array, raw: Array) -> Array:
    """``S' X`` for the block's centred scores ``S``, with their sums as a last column."""
    scores = vectors.T @ raw.T - offset[:, None]
    return np.column_stack([scores @ raw, scores.sum(axis=1)])
