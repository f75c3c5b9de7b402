"""Factor analysis's likelihood as a function of the noise alone, searched from many starts.

Given the noise, the best loadings are an eigendecomposition away. Scoring steps on what is left
reach a zero uniqueness in a few iterations, and all the starts move as one batch.
"""

import numpy as np

from latentry.core import NOISE_FLOOR, Array

MOST_STEPS = 40
MOST_ROUNDS = 4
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


def is_clear_cut(matrix: Array, n_rows: int, noise: Array, k: int) -> bool:
    """Whether the optimum at ``noise`` leaves too little unexplained for another to beat it.

    A rival would give up one of its factors for something in the residuals.
    """
    spare = len(matrix) - k
    freedom = spare * (spare + 1) / 2 - len(matrix)
    if spare < 1 or freedom < 8:
        return False
    values = np.maximum(np.linalg.eigvalsh(matrix / np.sqrt(noise * noise[:, None])), 1e-12)
    worth = values - np.log(values) - 1
    misfit = worth[:spare].sum() - 1.5 * freedom / n_rows  # less what sampling alone would leave
    return bool(misfit < 1 and worth[spare] > 3 * worth[:spare].max())


def search(matrix: Array, current: Array, k: int, rng: np.random.Generator) -> Array:
    """The noise at each distinct optimum found, best first.

    Optima mostly differ in which columns carry a factor by themselves, so the starts do too.
    Where there are several, later rounds vary the best, until one finds nothing better.
    """
    n_columns, k = len(matrix), min(k, len(matrix))
    n_starts = int(np.clip(40_000 / n_columns**2, 12, min(3 * n_columns + 12, 32)))
    usual, variances = first_noise(matrix, k), matrix.diagonal()
    noise, costs = current[None], np.array([np.inf])
    for round_ in range(MOST_ROUNDS):
        starts = _carried_by_columns(matrix, k, n_starts, rng)
        shape = starts[::4].shape
        starts[::4] = np.where(
            rng.random(shape) < 0.3, 0.6 * variances, noise[0] if round_ else usual
        )
        starts[0] = noise[0]
        found, found_costs = _descend(matrix, np.maximum(starts, NOISE_FLOOR), k)
        gain = costs[0] - found_costs.min()
        noise, costs = np.vstack([noise, found]), np.concatenate([costs, found_costs])
        order = np.argsort(costs)[: -1 if round_ == 0 else None]
        order = order[np.diff(costs[order], prepend=-np.inf) > DISTINCT]
        noise, costs = noise[order], costs[order]
        if len(costs) == 1 or gain < DISTINCT:
            break
    return noise


def _carried_by_columns(matrix: Array, k: int, n_starts: int, rng: np.random.Generator) -> Array:
    """Starts in which up to ``k`` columns are the factors, and the noise is what they leave.

    The first column is drawn at random. Each next one is the best to add, or else the first's
    closest partner, which finds a total and its parts.
    """
    size, each = len(matrix), np.arange(n_starts)
    matrix = matrix + NOISE_FLOOR * np.eye(size)
    precision = np.linalg.inv(matrix)
    column = np.resize(rng.permutation(size), n_starts)
    column[1::4] = np.resize(
        np.argsort(-precision.diagonal() * rng.uniform(0.1, 1, size)), len(each[1::4])
    )
    partners = np.abs(precision[column]) / np.sqrt(precision.diagonal())
    left, taken = np.tile(matrix, (n_starts, 1, 1)), np.zeros((n_starts, size), bool)
    counts = np.where(each % 2, k, rng.integers(1, k + 1, n_starts))
    n_partners = rng.integers(0, k, n_starts) + k // 2 * (each % 4 == 1)
    for step in range(k):
        pivot = left[each, column] * (step < counts)[:, None]
        left -= (
            pivot[:, :, None] * pivot[:, None] / (left[each, column, column] + 1e-12)[:, None, None]
        )
        taken[each, column] = True
        variances = np.maximum(np.einsum("bdd->bd", left), 0) + NOISE_FLOOR
        worth = -np.log1p(
            -np.minimum(left**2 / variances[:, :, None] / variances[:, None], 1 - 1e-9)
        )
        worth = worth.sum(axis=2) - np.einsum("bdd->bd", worth)
        appeal = np.where(
            (step < n_partners)[:, None], partners, worth * rng.uniform(0.5, 1, worth.shape)
        )
        column = np.where(taken, -1, appeal).argmax(axis=1)
    return variances + 10 ** rng.uniform(-4, -1.5, (n_starts, 1)) * matrix.diagonal()


def _descend(matrix: Array, noise: Array, k: int) -> tuple[Array, Array]:
    """Damped scoring steps from each row of ``noise``, until it settles or is out of the race."""
    costs, gradients, curvatures = _profile(matrix, noise, k)
    damping = np.full(len(noise), 0.1)
    moving, identity = np.arange(len(noise)), np.eye(len(matrix))
    for _ in range(MOST_STEPS):
        here, gradient, curvature = noise[moving], gradients[moving], curvatures[moving]
        free = (here > NOISE_FLOOR) | (gradient < 0)
        scale = free / np.sqrt(np.einsum("bdd->bd", curvature) + 1e-30)
        system = curvature * scale[:, :, None] * scale[:, None]
        system += damping[moving, None, None] * identity
        step = -scale * np.linalg.solve(system, (gradient * scale)[:, :, None])[:, :, 0]
        there = np.clip(here * np.maximum(1 + step, 0.02), NOISE_FLOOR, matrix.diagonal())
        cost, new_gradient, new_curvature = _profile(matrix, there, k)
        gain = costs[moving] - cost
        better = gain > 0
        won = moving[better]
        noise[won], costs[won] = there[better], cost[better]
        gradients[won], curvatures[won] = new_gradient[better], new_curvature[better]
        damping[moving] = np.where(better, damping[moving] / 4, 8 * damping[moving] + 0.1)
        behind = costs[moving] - costs.min()
        moving = moving[np.abs(gain) > np.maximum(SETTLED, 1e-4 * behind)]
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
