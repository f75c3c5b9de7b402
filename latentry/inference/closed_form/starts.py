"""Where EM starts for a Gaussian model, and where else it looks when a fit shows trouble."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from latentry.core import NOISE_FLOOR, Additive, Array, Block, Linear, Rows, Run, Scatter
from latentry.data.devices import beside, namespace, to_host
from latentry.inference.closed_form import profile
from latentry.inference.closed_form.linear import pooled
from latentry.methods.eigen import leading_eigenpairs

# Up to this many columns, a dense eigendecomposition is cheap enough to search with.
DENSE_COLUMNS = 100


def width_of(rows: Rows) -> int:
    block = rows.sample(1)
    return len(block.matrix) if isinstance(block, Scatter) else block.values.shape[1]


def at_random(n_columns: int, k: int, groups: Array | None, rng: np.random.Generator) -> Linear:
    loadings = rng.standard_normal((n_columns, k)) * (0.5 / np.sqrt(k))
    noise = pooled(rng.uniform(0.2, 0.8, n_columns), np.ones(n_columns), groups)
    return Linear(loadings, np.zeros(n_columns), noise)


@dataclass(frozen=True)
class Spectral(Linear):
    """A start that also says how the next eigenvalue compares with the last one taken."""

    runner_up: float = 0.0


def spectral(rows: Rows, k: int, groups: Array | None, rng: np.random.Generator) -> Linear:
    """A start from the leading eigenvectors. For PPCA on complete rows it is the answer."""
    n_columns, one_noise = width_of(rows), groups is not None and not groups.any()
    if n_columns <= DENSE_COLUMNS:
        matrix, complete = covariance(rows, definite=groups is None)
        variances = matrix.diagonal()
        if groups is None:
            noise = profile.first_noise(matrix, k)
            return _awake(profile.loadings_for(matrix, noise, k), noise, rng)
        values, vectors = np.linalg.eigh(matrix)
        values, vectors = values[::-1], vectors[:, ::-1]
    else:
        margins = rows.sweep(_Margins.of)
        complete, variances = margins.counts.min() == rows.n_rows, margins.squares / margins.counts
        times = partial(_covariance_times, rows, margins.counts / rows.n_rows, variances)
        wanted, products = (k, None) if complete and one_noise else (k + 1, 2)
        values, vectors = leading_eigenpairs(
            times, n_columns, min(wanted, n_columns), rng, 1e-5, products
        )
    runner_up = values[k] / values[k - 1] if len(values) > k and values[k] > 0 else 0.0
    values, vectors = values[:k], vectors[:, :k]
    rest = max((variances.sum() - values.sum()) / max(n_columns - k, 1), NOISE_FLOOR)
    if not complete:  # gaps blur the covariance, and EM leaves a tiny noise slowly
        rest = max(rest, 1e-3)
    loadings = np.zeros((n_columns, k))
    loadings[:, : len(values)] = vectors * np.sqrt(np.maximum(values - rest, 0))
    noise = np.full(n_columns, rest)
    if complete and one_noise:
        return Linear(loadings, np.zeros(n_columns), noise)
    if not one_noise:
        left = np.maximum(variances - np.einsum("dk,dk->d", loadings, loadings), 0.1 * rest)
        noise = pooled(left, np.ones(n_columns), groups)
    return Spectral(_awake(loadings, noise, rng).loadings, np.zeros(n_columns), noise, runner_up)


def rivals(
    run: Run, stalled: bool, rows: Rows, groups: Array | None, rng: np.random.Generator
) -> Iterator[Linear]:
    """Starts that may lead above ``run``."""
    n_columns, k = run.params.loadings.shape
    complete, current = run.statistics.moments.complete, run.params.noise
    if groups is None and n_columns <= DENSE_COLUMNS:
        matrix = covariance(rows)[0]
        if not stalled and profile.is_clear_cut(matrix, rows.n_rows, current, k):
            return
        # With gaps the matrix is only an estimate, so its best optimum may not be the rows' best.
        optima = profile.search(matrix, current, k, rng)[: 1 if complete else 4]
        for noise in optima if complete or stalled or len(optima) > 1 else ():
            noise = noise if complete else np.maximum(noise, 1e-3)
            yield _awake(profile.loadings_for(matrix, noise, k), noise, rng)
        return
    contested = stalled or getattr(run.start, "runner_up", 1) > 0.2
    if groups is None and contested and k + 2 < n_columns:
        yield from _swaps(run, rows, rng)
    if stalled and (groups is None or groups.any() or not complete):
        yield at_random(n_columns, k, groups, rng)


def _swaps(run: Run, rows: Rows, rng: np.random.Generator) -> Iterator[Linear]:
    """Where a factor left out is nearly as strong as the weakest one kept, try it in its place."""
    params, moments = run.params, run.statistics.moments
    (n_columns, k), sd = params.loadings.shape, np.sqrt(params.noise)[:, None]
    seen, variances = moments.counts / rows.n_rows, moments.squares / moments.counts

    def times(vectors: Array) -> Array:
        return _covariance_times(rows, seen, variances, vectors / sd) / sd

    values, vectors = leading_eigenpairs(times, n_columns, k + 2, rng, 0, 2, params.loadings / sd)
    loadings = sd * vectors * np.sqrt(np.maximum(values - 1, 0))
    for out, into in [(k - 1, k), (k - 1, k + 1), (k - 2, k)]:
        if out >= 0 and values[into] > 0.4 * values[out]:
            chosen = loadings[:, [*range(out), *range(out + 1, k), into]]
            yield _awake(
                chosen, np.maximum(variances - (chosen**2).sum(axis=1), params.noise / 2), rng
            )


def covariance(rows: Rows, definite: bool = True) -> tuple[Array, bool]:
    """The covariance matrix, pair by pair where there are gaps, and whether there are none."""
    sums = rows.sweep(_Products.of)
    if isinstance(sums.pairs, float):
        return sums.products / sums.n_complete, True
    pairs = sums.pairs + sums.n_complete
    matrix = sums.products / np.maximum(pairs, 1)
    if not definite:
        return matrix, False
    values, vectors = np.linalg.eigh(matrix)
    matrix = (vectors * np.maximum(values, 1e-3)) @ vectors.T
    scale = np.sqrt(sums.products.diagonal() / pairs.diagonal() / matrix.diagonal())
    return matrix * scale * scale[:, None], False


def _awake(loadings: Array, noise: Array, rng: np.random.Generator) -> Linear:
    """Give a little length to any factor without loadings, which EM would leave at zero."""
    asleep = ~loadings.any(axis=0)
    if asleep.any():
        nudge = rng.standard_normal(loadings.shape) * np.sqrt(noise / len(noise))[:, None]
        loadings = loadings + 0.1 * asleep * nudge
    return Linear(loadings, np.zeros(len(noise)), noise)


@dataclass(frozen=True)
class _Products(Additive):
    products: Array
    pairs: Any  # rows that observe both columns, in blocks with gaps; 0.0 if there are none
    n_complete: int  # rows in the other blocks

    @classmethod
    def of(cls, block: Block | Scatter) -> _Products:
        if isinstance(block, Scatter):
            return cls(block.matrix, 0.0, block.n_rows)
        products, xp = to_host(block.values.T @ block.values), namespace(block.values)
        if block.observed is None:
            return cls(products, 0.0, len(block.values))
        mask = xp.astype(block.observed, xp.float32)  # exact for counts, at twice the speed
        return cls(products, to_host(mask.T @ mask), 0)


@dataclass(frozen=True)
class _Margins(Additive):
    squares: Array
    counts: Array

    @classmethod
    def of(cls, block: Block | Scatter) -> _Margins:
        if isinstance(block, Scatter):
            return cls(block.matrix.diagonal(), np.full(len(block.matrix), block.n_rows))
        squares = to_host(block.squares)
        if block.observed is None:
            return cls(squares, np.full(len(squares), len(block.values)))
        return cls(squares, to_host(block.observed.sum(axis=0)))


def _covariance_times(rows: Rows, seen: Array, variances: Array, vectors: Array) -> Array:
    """The covariance times a block, taking each column's gaps to be scattered at random."""
    product = rows.sweep(partial(beside, _scatter_times, vectors.T / seen))
    return (product / (rows.n_rows * seen) - variances * (1 / seen - 1) * vectors.T).T


def _scatter_times(vectors: Array, block: Block | Scatter) -> Array:
    if isinstance(block, Scatter):
        return vectors @ block.matrix
    return to_host((vectors @ block.values.T) @ block.values)
