"""Moves that keep the Gaussian sampler's posterior and free it where plain Gibbs sticks.

Arrays have the chain first. ``shape`` is None under the normal prior. Under shrinkage it is a
(C, K, K) root ``G`` of the loadings' precision ``G' G``, in the prior's units.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from latentry.core import NOISE_FLOOR, Array
from latentry.priors import Priors

TRIES = 8


@cache
def identity(k: int) -> Array:
    return np.eye(k)


@cache
def _bartlett(degrees: int, k: int) -> tuple[Array, Array]:
    left = np.maximum(degrees - np.arange(k), 0)
    return np.triu(np.ones((k, k)), 1) * (left > 0)[:, None], left / 2


def wishart_root(degrees: int, n: int, k: int, rng: np.random.Generator) -> Array:
    """``n`` triangles ``T`` whose ``T' T`` is the Gram matrix of ``degrees`` normal rows."""
    above, halves = _bartlett(degrees, k)
    root = rng.standard_normal((n, k, k)) * above
    root.reshape(n, -1)[:, :: k + 1] = np.sqrt(2 * rng.standard_gamma(halves, (n, k)))
    return root


def inverse_root(matrices: Array) -> Array:
    """``R`` with ``R' R`` the inverse of each matrix."""
    return np.linalg.inv(np.linalg.cholesky(matrices))


def whitened_means(weights: Array, precision: Array, rows: Array) -> tuple[Array, Array]:
    """``u`` and ``R``, where the latents of ``rows`` are ``(u + standard normal) @ R``."""
    loadings = weights[..., :-1]
    weighted = loadings * precision[..., None]
    sums = weights.mT @ weighted
    root = inverse_root(sums[:, :-1] + identity(loadings.shape[2]))
    return rows @ (np.concatenate([weighted, -sums[:, -1:]], axis=1) @ root.mT), root


def loading_shape(loadings: Array, priors: Priors, rng: np.random.Generator) -> Array | None:
    if not priors.shrinkage:
        return None
    chains, d, k = loadings.shape
    spread = _unit_gram(loadings, priors) + identity(k)
    return wishart_root(d + k, chains, k, rng) @ inverse_root(spread)


def rescaled(
    loadings: Array,
    gram: Array,
    n_rows: int,
    shape: Array | None,
    priors: Priors,
    rng: np.random.Generator,
) -> Array:
    """The loadings after ``Z -> Z A, W -> W inv(A')``, which leaves the likelihood as it is.

    With the Jacobian and both priors, ``A A'`` is Wishart under shrinkage, where the shape moves
    too. Otherwise it is a matrix generalised inverse Gaussian, which the step
    ``X -> Wishart + inv(inv(X) + Wishart)`` keeps, with no rejection.
    """
    chains, d, k = loadings.shape
    if shape is not None:
        root = wishart_root(n_rows + k, chains, k, rng) @ inverse_root(gram + shape.mT @ shape)
        return loadings @ np.linalg.inv(root)
    if k > min(d, n_rows):
        return loadings
    sides = [gram, _unit_gram(loadings, priors)][:: 1 if n_rows > d else -1]
    roots = wishart_root(abs(n_rows - d), 2 * chains, k, rng) @ inverse_root(np.concatenate(sides))
    wisharts = roots.mT @ roots
    square = wisharts[:chains] + np.linalg.inv(wisharts[chains:] + identity(k))
    return loadings @ (inverse_root(square).mT if n_rows > d else np.linalg.cholesky(square))


def recentered(
    mean: Array,
    loadings: Array,
    noise: Array,
    average: Array,
    n_rows: int,
    priors: Priors,
    rng: np.random.Generator,
) -> Array:
    """The mean with ``z`` integrated out: drawn from the likelihood, and judged by the prior."""
    chains, d, k = loadings.shape
    normal = rng.standard_normal((chains, d + k)) / n_rows**0.5
    new = average + normal[:, :d] * np.sqrt(noise) + np.vecdot(loadings, normal[:, None, d:])
    cost = (new * new - mean * mean) @ (0.5 / (priors.mean_scale * priors.scale) ** 2)
    return np.where((cost < rng.standard_exponential(chains))[:, None], new, mean)


def noise_step(
    noise: Array,
    residuals: Array,
    counts: Array,
    priors: Priors,
    lean: float,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Each group's noise given its residual sum of squares, and the share of steps accepted.

    The precision is nearly gamma, so its cube root is nearly normal, and is proposed as one.
    """
    half, rate = residuals / 2, priors.noise_rate
    power = counts / 2 - priors.noise_shape
    reach = np.sqrt(power * power + 4 * rate * half)  # the curvature in the log, at the mode
    mode = np.where(power > 0, 2 * half / (reach + np.abs(power)), (reach - power) / (2 * rate))
    mode, width = np.maximum(mode, NOISE_FLOOR), 1 / (3 * np.sqrt(reach))
    old = (np.cbrt(mode / noise) - 1) / width
    new = lean * old + (1 - lean**2) ** 0.5 * rng.standard_normal(noise.shape)
    both = np.array([old, new])
    roots = np.maximum(1 + width * both, 1e-9)
    values = mode / (roots * roots * roots)
    log_weights = (1.5 * counts - 4) * np.log(roots) - half / values + both * both / 2
    log_weights += _log_noise_prior(values, priors.noise_shape, rate)
    accept = log_weights[0] - log_weights[1] < rng.standard_exponential(noise.shape)
    accept &= values[1] > NOISE_FLOOR
    return np.where(accept, values[1], noise), accept.sum(axis=1) / accept.shape[1]


def collapsed(
    column: int,
    weights: Array,
    noise: Array,
    rows: Array,
    n_rows: int,
    shape: Array | None,
    priors: Priors,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """One column's loadings and noise, with ``z`` integrated out.

    Given the other columns, it is a regression on their posterior mean of ``z``, with the error
    variance ``noise + w' C w``. Draws from that regression compete with the current value.
    """
    chains, k = len(noise), priors.n_components
    precision = 1 / noise
    precision[:, column] = 0
    white, root = whitened_means(weights, precision, rows)
    target = rows[..., column] - weights[:, column, -1:] * rows[..., -1]
    design = np.concatenate([white @ root, target[..., None]], axis=-1)
    sums = design.mT @ design
    prior = identity(k) if shape is None else shape.mT @ shape
    prior = prior / (priors.loading_scale * priors.scale[column]) ** 2
    usual = sums[:, -1:, -1] / (2 * n_rows)  # any variance that the current value has no part in
    spread = inverse_root(sums[:, :-1, :-1] + usual[..., None] * prior)
    fit = sums[:, -1:, :-1] @ spread.mT
    left = np.maximum(sums[:, -1:, -1] - np.vecdot(fit, fit), 1e-300)

    variance = left / (2 * rng.standard_gamma((n_rows - k) / 2, (chains, TRIES)))
    loadings = (
        fit + np.sqrt(variance)[..., None] * rng.standard_normal((chains, TRIES, k))
    ) @ spread
    loadings[:, 0] = weights[:, column, :-1]
    unexplained = loadings @ root.mT
    unexplained = np.vecdot(unexplained, unexplained)
    variance[:, 0] = noise[:, column] + unexplained[:, 0]
    noises = variance - unexplained
    noises[:, 0] = noise[:, column]

    rate = priors.noise_rate[priors.groups[column]]
    log_weights = np.log(variance) + _log_noise_prior(noises, priors.noise_shape, rate)
    log_weights -= np.vecdot(loadings @ prior, loadings) * (1 - usual / variance) / 2
    log_weights[noises <= NOISE_FLOOR] = -np.inf
    chosen = np.arange(chains), (log_weights + rng.gumbel(size=(chains, TRIES))).argmax(axis=1)
    weights, noise = weights.copy(), noise.copy()
    weights[:, column, :-1], noise[:, column] = loadings[chosen], noises[chosen]
    return weights, noise


def _log_noise_prior(noise: Array, shape: float, rate: Array) -> Array:
    if shape == 1:
        return -rate * noise
    return (shape - 1) * np.log(np.maximum(noise - NOISE_FLOOR, 1e-300)) - rate * noise


def _unit_gram(loadings: Array, priors: Priors) -> Array:
    unit = loadings / (priors.loading_scale * priors.scale)[:, None]
    return unit.mT @ unit
