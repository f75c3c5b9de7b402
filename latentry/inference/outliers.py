"""How far a row's observed cells lie from a Gaussian factor model, and which cells put it there."""

import numpy as np
from scipy import special

from latentry.core import NOISE_FLOOR, Array, Block, Linear
from latentry.inference.closed_form import linear, packed

MOST_BLAMED = 10


def as_factors(mean: Array, covariance: Array) -> Linear:
    """Any covariance as a factor model, with its least eigenvalue for the noise."""
    spectrum, axes = np.linalg.eigh(covariance)
    noise = max(spectrum[0], NOISE_FLOOR)
    loadings = axes * np.sqrt(np.maximum(spectrum - noise, 0))
    return Linear(loadings, mean, np.full(len(mean), noise))


def distances(params: Linear, rows: Array) -> tuple[Array, Array]:
    """Each row's squared Mahalanobis distance, and each cell's z-score given the row's others."""
    block = Block(np.nan_to_num(rows), rows == rows)
    q = linear.Normal.solve(*linear.evidence(params, block, linear.mask_of(block)))
    residuals = rows - linear.predicted_mean(params, q)
    squares = np.nansum(residuals**2 / params.noise, axis=1) + (q.mean**2).sum(axis=0)
    unexplained = params.noise - packed.quadratic_forms(params.loadings, q.covariance)
    return squares, residuals / np.sqrt(np.maximum(unexplained, params.noise * 1e-12))


def tail(squares: Array, counts: Array) -> Array:
    """The chance of a greater distance in so many cells; one where there are none."""
    return np.where(counts > 0, special.chdtrc(np.maximum(counts, 1), squares), 1.0)


def blame(params: Linear, rows: Array, level: float) -> list[list[int]]:
    """For each row, the cells to take out, worst first, until its tail reaches ``level``."""
    rows, blamed = rows.copy(), [list[int]() for _ in rows]
    left = np.arange(len(rows))
    for _ in range(MOST_BLAMED):
        if not len(left):
            break
        squares, scores = distances(params, rows[left])
        odd = tail(squares, (scores == scores).sum(axis=1)) < level
        odd |= np.array([not blamed[i] for i in left]) & (scores == scores).any(axis=1)
        left, worst = left[odd], np.nan_to_num(np.abs(scores[odd]), nan=-1).argmax(axis=1)
        rows[left, worst] = np.nan
        for i, column in zip(left, worst, strict=True):
            blamed[i].append(int(column))
    return blamed


def recalibrated(tails: Array, simulated: Array) -> Array:
    """Tails under a model that is not Gaussian, given the Gaussian tails of rows drawn from it.

    Past the last few draws, the log of the true tail is taken to be linear in the root of the log
    of the Gaussian one, as it is for exponential tails.
    """
    depth, drawn = (np.sqrt(-np.log(np.maximum(p, 1e-300))) for p in (tails, simulated))
    drawn = np.sort(drawn)
    logs = np.log1p(-(np.arange(len(drawn)) + 1) / (len(drawn) + 1))
    edge = drawn[-40]
    decay = (drawn[-39:] - edge).mean() + 1e-12
    inside = np.interp(depth, np.append(0, drawn), np.append(0, logs))
    return np.exp(np.where(depth > edge, logs[-40] - (depth - edge) / decay, inside))
