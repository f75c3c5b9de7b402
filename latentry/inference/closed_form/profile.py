"""Factor analysis's likelihood as a function of the noise alone, searched from many starts.

Given the noise, the best loadings are an eigendecomposition away. Scoring steps on what is left
reach a zero uniqueness in a few iterations, and all the starts move as one batch.
"""

from __future__ import annotations

import numpy as np

from latentry.core import NOISE_FLOOR, Array

MOST_STEPS = 40
# In units of twice the nats a row.
SETTLED = 1e-7
DISTINCT = 1e-5


def first_noise(matrix: Array, k: int) -> Array:
    """A share of what the other columns leave unexplained, which bounds each noise from above."""
    unexplained = 1 / np.linalg.inv(matrix + 1e-3 * np.eye(len(matrix))).diagonal()
    return unexplained * max(1 - k / (2 * len(matrix)), 0.5)


def loadings_for(matrix: Array, noise: Array, k: int) -> Array:
    sd = np.sqrt(noise)[:, None]
    values, vectors = np.linalg.eigh(matrix / sd / sd.T)
    loadings = np.zeros((len(noise), k))
    loadings[:, : len(noise)] = (sd * vectors * np.sqrt(np.maximum(values - 1, 0)))[:, ::-1][:, :k]
    return loadings


def search(matrix: Array, current: Array, k: int, rng: np.random.Generator) -> Array:
    """The noise at each distinct optimum found, best first, but for the one ``current`` is in."""
    n_columns = len(matrix)
    n_starts = int(np.clip(40_000 / n_columns**2, 8, 48))
    noise = first_noise(matrix, k) * rng.uniform(0.5, 1.5, (n_starts, n_columns))
    # Each start lets up to K columns carry a factor each, as local optima mostly differ in that.
    ranks = rng.permuted(np.tile(np.arange(n_columns), (n_starts, 1)), axis=1)
    noise[ranks < rng.integers(1, k + 1, (n_starts, 1))] *= 0.02
    noise[1::4] = matrix.diagonal() * rng.uniform(0.05, 0.95, noise[1::4].shape)
    noise[0] = current
    noise, costs = _descend(matrix, np.maximum(noise, NOISE_FLOOR), min(k, n_columns))
    order = np.argsort(costs)
    new = np.diff(costs[order], prepend=-np.inf) > DISTINCT
    return noise[order[new & (np.abs(costs[order] - costs[0]) > DISTINCT)]]


def _descend(matrix: Array, noise: Array, k: int) -> tuple[Array, Array]:
    """Damped scoring steps from each row of ``noise``, until each has settled."""
    costs, gradients, curvatures = _profile(matrix, noise, k)
    damping = np.full(len(noise), 0.1)
    moving, identity = np.arange(len(noise)), np.eye(len(matrix))
    for _ in range(MOST_STEPS):
        here, gradient, curvature = noise[moving], gradients[moving], curvatures[moving]
        free = (here > NOISE_FLOOR) | (gradient < 0)
        scale = free / np.sqrt(np.einsum("bdd->bd", curvature) + 1e-30)
        system = (
            curvature * scale[:, :, None] * scale[:, None] + damping[moving, None, None] * identity
        )
        step = -scale * np.linalg.solve(system, (gradient * scale)[:, :, None])[:, :, 0]
        there = np.clip(here * np.maximum(1 + step, 0.02), NOISE_FLOOR, matrix.diagonal())
        cost, new_gradient, new_curvature = _profile(matrix, there, k)
        gain = costs[moving] - cost
        better = gain > 0
        won = moving[better]
        noise[won], costs[won] = there[better], cost[better]
        gradients[won], curvatures[won] = new_gradient[better], new_curvature[better]
        damping[moving] = np.where(better, damping[moving] / 4, 8 * damping[moving] + 0.1)
        moving = moving[np.abs(gain) > SETTLED]
        if len(moving) == 0:
            break
    return noise, costs


def _profile(matrix: Array, noise: Array, k: int) -> tuple[Array, Array, Array]:
    """The cost for each row of ``noise``, with its gradient and information in the log noise."""
    weights = noise**-0.5
    values, vectors = np.linalg.eigh(matrix * weights[:, :, None] * weights[:, None])
    fitted = np.ones_like(values)
    fitted[:, -k:] = np.maximum(values[:, -k:], 1)
    costs = (np.log(noise * fitted) + values / fitted).sum(axis=1)
    rest = vectors * (fitted == 1)[:, None]
    gradients = np.einsum("bdj,bdj,bj->bd", rest, rest, 1 - values)
    return costs, gradients, (rest @ rest.mT) ** 2
