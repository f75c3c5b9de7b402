"""Robust PCA around the pursuit solver: its settings, dense noise, and scores for new rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from latentry.core import Array
from latentry.data.threads import in_parallel
from latentry.methods.pursuit import ROUNDING, TINY, LowRank, column_medians, pursue, typical_size

MEDIAN_TO_SD = 1.4826


@dataclass(frozen=True)
class Split:
    """``X = low_rank + sparse`` where observed, but for dense noise of deviation ``noise``."""

    factors: LowRank
    low_rank: Array
    sparse: Array
    noise: float = 0.0


def default_lam(X: Array) -> float:
    """``1 / sqrt(max(N, D) p)``, where ``p`` is the share of cells that are observed."""
    return float(1 / np.sqrt(max(X.shape) * (1 - np.count_nonzero(np.isnan(X)) / X.size)))


def large_offset(X: Array) -> Array:
    """The medians of the columns that lie far from zero for their spread; zero for the others.

    Such an offset would take one more component, and with it most of the digits of accuracy.
    """
    sample = X[:: max(len(X) // 50, 1)]
    medians = column_medians(sample)
    far = np.abs(medians) > 100 * column_medians(np.abs(sample - medians))
    offset = np.zeros(X.shape[1])
    offset[far] = column_medians(X[:, far])
    return offset


def with_empty_rows_at_mean(split: Split, X: Array) -> Split:
    """Put a row with nothing observed at the others' mean. Pursuit leaves it at zero."""
    empty = np.flatnonzero(np.isnan(X[:, 0]))
    if not (empty := empty[np.isnan(X[empty]).all(axis=1)]).size:
        return split
    scores = split.factors.scores.copy()
    scores[empty] = np.delete(scores, empty, axis=0).mean(axis=0)
    factors = replace(split.factors, scores=scores)
    return replace(split, factors=factors, low_rank=factors.dense())


def decompose(
    X: Array,
    lam: float | None,
    noise: float | None,
    rng: np.random.Generator,
    tol: float,
    max_iter: int,
) -> Split:
    """Split ``X``. ``noise`` is the deviation of dense noise, or None to estimate it."""
    if len(X) < X.shape[1]:
        return _transposed(decompose(X.T, lam, noise, rng, tol, max_iter))
    X = np.ascontiguousarray(X)
    weight = lam or default_lam(X)
    solve = partial(pursue, lam=weight, rng=rng, tol=tol, max_iter=max_iter)
    if noise is None:
        noise = _noise_level(X, weight, partial(solve, tol=1e-3, max_iter=50))
    if noise:  # there is no use in settling far below the noise
        enough = max(tol, 1e-3 * min(noise / typical_size(X), 1))
        return _with_noise(X, noise, weight, partial(solve, tol=enough))
    convex = _exactly(X, solve(X), tol)
    return convex if lam else _sparser(X, convex, solve, tol)


def is_dense(X: Array, split: Split) -> bool:
    """Whether an exact split needed errors in most cells, which then are no gross errors."""
    return bool(_unexplained(X, split, axis=1).mean() > 0.5)


def _transposed(split: Split) -> Split:
    low, values = split.factors, split.factors.singular_values
    factors = replace(low, scores=low.basis * values, basis=low.scores / (values + TINY))
    return Split(factors, split.low_rank.T, split.sparse.T, split.noise)


def _split(X: Array, low: LowRank, threshold: float, noise: float = 0.0) -> Split:
    low_rank = low.dense()
    sparse = X - low_rank
    for rows in np.array_split(sparse, -(-sparse.size // 50_000)):
        rows[:] = np.where(np.abs(rows) > threshold, rows, 0.0)
    return Split(low, low_rank, sparse, noise)


def _exactly(X: Array, low: LowRank, tol: float) -> Split:
    """The split in which residuals within the solver's own error are exact zeros."""
    return _split(X, low, 100 * low.accuracy(tol) / np.sqrt(X.size))


def _unexplained(X: Array, split: Split, axis: int) -> Array:
    """Which rows (``axis=1``) or columns are matched in too few cells to count as recovered."""
    wrong = np.sum(split.sparse != 0, axis, np.int32)
    return 2 * wrong >= X.shape[axis] - np.isnan(X).sum(axis, np.int32) - split.factors.rank


def _sparser(X: Array, convex: Split, solve: Callable[..., LowRank], tol: float) -> Split:
    """A split with no higher rank and fewer errors than the convex one, if one is in reach.

    On small or narrow matrices the nuclear norm's shrinkage can cost exact recovery. Refitting
    without it, at the ranks where the spectrum drops, gets it back.
    """
    recovered = not any(_unexplained(X, convex, axis).any() for axis in (0, 1))
    if recovered or not convex.factors.converged:
        return convex
    values = convex.factors.singular_values
    drops = values / np.append(values[1:], TINY)
    for rank in np.flatnonzero(drops[: X.shape[1] // 5] > 3)[:3] + 1:
        low = solve(X, start=convex.factors.leading(rank), max_iter=100)
        low = replace(low, n_iter=low.n_iter + convex.factors.n_iter, converged=True)
        failed = _unexplained(X, _exactly(X, low, tol), axis=1)
        if failed.mean() > 0.25:
            continue
        low.scores[failed] = robust_scores(X[failed], low.basis, 0.0, 0.0)
        left, values, right = np.linalg.svd(low.scores, full_matrices=False)
        refit = _exactly(X, replace(low, scores=left * values, basis=low.basis @ right.T), tol)
        if np.count_nonzero(refit.sparse) < np.count_nonzero(convex.sparse):
            return refit
    return convex


def _with_noise(X: Array, noise: float, lam: float, solve: Callable[..., LowRank]) -> Split:
    """Find the rank by stable pursuit; then refit, unshrunk, without the gross errors."""
    # The largest singular value of the noise alone.
    edge = noise * np.sqrt(np.mean(~np.isnan(X))) * np.sqrt(X.shape).sum()
    low = solve(X, ridge=edge)
    low = low.leading(int(np.sum(low.singular_values > edge / 4)))
    n_iter, converged = low.n_iter, low.converged
    largest_noise = noise * np.sqrt(2 * np.log(max(X.size, 100)))
    if low.rank:
        low = solve(X, ridge=1.5 * noise / lam, start=low)
        clean = np.where(np.abs(X - low.dense()) > largest_noise, np.nan, X)
        n_iter += low.n_iter
        low = solve(clean, ridge=2.5 * noise / lam, start=low)
        low = replace(low, n_iter=n_iter + low.n_iter, converged=converged and low.converged)
    return _split(X, low, largest_noise, noise)


def _noise_level(X: Array, lam: float, solve: Callable[..., LowRank]) -> float:
    """Descend from the data's own scale until the residuals agree with the level assumed."""
    noise = start = MEDIAN_TO_SD * typical_size(X - column_medians(X))
    for _ in range(30):
        split = _with_noise(X, noise, lam, solve)
        residuals = np.abs(X - split.low_rank)[(split.sparse == 0) & ~np.isnan(X)]
        rank = split.factors.rank
        free = 1 - rank * (sum(X.shape) - rank) / max(residuals.size, 1)
        if free < 0.25:
            break
        before, noise = noise, MEDIAN_TO_SD * float(np.median(residuals)) / np.sqrt(free)
        if noise < 1e-4 * start:
            return 0.0
        if noise > 0.97 * before:
            break
    return noise


def held_out_errors(
    X: Array, lams: Array, noise: float | None, rng: np.random.Generator, max_iter: int
) -> Array:
    """For each ``lam``, the median absolute error on a tenth of the cells, hidden from the fit."""
    observed = np.flatnonzero(~np.isnan(X))
    hidden = rng.choice(observed, max(len(observed) // 10, 1), replace=False)
    shown = X.copy()
    shown.flat[hidden] = np.nan
    errors = []
    for lam in lams * default_lam(shown) / default_lam(X):
        split = decompose(shown, lam, noise, rng, 1e-6, max_iter)
        noise = split.noise
        errors.append(np.median(np.abs(split.low_rank.flat[hidden] - X.flat[hidden])))
    return np.array(errors)


def usual_residual(X: Array, split: Split) -> float:
    """The dense noise, or what the split leaves of most cells: zero if its errors are sparse."""
    rows = slice(None, None, max(len(X) // 200, 1))
    errors = np.abs(split.sparse[rows][~np.isnan(X[rows])])
    return float(split.noise or (np.median(errors) if errors.size else 0))


def robust_scores(deviations: Array, basis: Array, noise: float, ridge: Array) -> Array:
    """Regress each row on ``basis``, ignoring its missing and grossly wrong cells.

    ``ridge`` is each score's prior precision times the noise variance.
    """
    if not basis.size or not deviations.size:
        return np.zeros((len(deviations), basis.shape[1]))
    step = max(1_000_000 // basis.size, 1)
    blocks = [deviations[start : start + step] for start in range(0, len(deviations), step)]
    return np.vstack(list(in_parallel(partial(_reweighted, basis, noise, ridge), blocks)))


def _reweighted(basis: Array, noise: float, ridge: Array, rows: Array) -> Array:
    """Reweighted least squares: least absolute deviations to start, then Cauchy weights."""
    rank = basis.shape[1]
    observed = ~np.isnan(rows)
    values = np.where(observed, rows, 0.0)
    # Any `rank` cells can be matched exactly, so the scale is the median of the others.
    middle = np.minimum((observed.sum(axis=1) + rank) // 2, observed.sum(axis=1) - 1).clip(0)
    scores = np.zeros((len(rows), rank))
    active = np.arange(len(rows))
    for n_iter in range(100):
        residuals = values[active] - scores[active] @ basis.T
        sizes = np.where(observed[active], np.abs(residuals), np.inf)
        scale = np.sort(sizes, axis=1)[np.arange(len(active)), middle[active], None]
        reach = np.linalg.norm(scores[active], axis=1, keepdims=True)
        ratios = sizes / np.maximum(np.nan_to_num(scale, posinf=1), noise + ROUNDING * reach + TINY)
        weights = 1 / np.maximum(ratios, 0.5) if n_iter < 5 else np.hypot(1, ratios / 2) ** -2
        weighted = weights[:, None, :] * basis.T
        normal = weighted @ basis + (1e-10 + ridge) * np.eye(rank)
        pull = weighted @ residuals[..., None] - (ridge * scores[active])[..., None]
        step = np.linalg.solve(normal, pull)[..., 0]
        scores[active] += step
        active = active[np.linalg.norm(step, axis=1) > 1e-9 * reach[:, 0]]
        if not active.size:
            break
    return scores
