"""Moves that keep a Gaussian model's posterior, and free its sampler where plain Gibbs sticks.

Arrays are laid out as in `moves`. ``rows`` ends in the column of ones.
"""

import numpy as np

from latentry.core import NOISE_FLOOR, Array
from latentry.inference.closed_form.moves import (
    identity,
    inverse_root,
    log_noise_prior,
    unit_gram,
    wishart_root,
)
from latentry.priors import Priors

TRIES = 8
# Beyond these odds of its leverage, a column is chosen no more often.
MOST_ODDS = 6.0


def whitened_means(weights: Array, precision: Array, rows: Array) -> tuple[Array, Array]:
    """``u`` and ``R``, where the latents of ``rows`` are ``(u + standard normal) @ R``."""
    weighted = weights[..., :-1] * precision[..., None]
    sums = weights.mT @ weighted
    root = inverse_root(sums[:, :-1] + identity(sums.shape[2]))
    return rows @ (np.concatenate([weighted, -sums[:, -1:]], axis=1) @ root.mT), root


def stretch(
    loadings: Array,
    gram: Array,
    n_rows: int,
    shape: Array | None,
    priors: Priors,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """``A`` and its inverse, for the move ``Z -> Z A, W -> W inv(A')``, which keeps ``Z W'``.

    With the Jacobian and both priors, ``A A'`` is Wishart under shrinkage, where the shape moves
    too. Otherwise it is a matrix generalised inverse Gaussian, which the step
    ``X -> Wishart + inv(inv(X) + Wishart)`` keeps, with no rejection.
    """
    chains, d, k = loadings.shape
    if shape is not None:
        root = wishart_root(n_rows + k, chains, k, rng) @ inverse_root(gram + shape.mT @ shape)
        return root.mT, np.linalg.inv(root).mT
    if k > min(d, n_rows):
        return identity(k), identity(k)
    sides = [gram, unit_gram(loadings, priors)][:: 1 if n_rows > d else -1]
    roots = wishart_root(abs(n_rows - d), 2 * chains, k, rng) @ inverse_root(np.concatenate(sides))
    wisharts = roots.mT @ roots
    root = np.linalg.cholesky(wisharts[:chains] + np.linalg.inv(wisharts[chains:] + identity(k)))
    return (root, np.linalg.inv(root)) if n_rows > d else (np.linalg.inv(root).mT, root.mT)


def shift(
    weights: Array, average: Array, n_rows: int, priors: Priors, rng: np.random.Generator
) -> tuple[Array, Array]:
    """(C, 1, K) ``c`` and the new mean, for the move ``z -> z + c, b -> b - W c``.

    ``c`` is drawn by the prior of ``z``, whose mean is ``average``, and judged by that of ``b``.
    """
    old = weights[..., -1]
    step = rng.standard_normal(average.shape) / n_rows**0.5 - average
    new = old - np.vecdot(weights[..., :-1], step)
    cost = (new * new - old * old) @ (priors.scale**-2 / (2 * priors.mean_scale**2))
    accept = (cost < rng.standard_exponential(len(old)))[:, None]
    return step * accept[..., None], np.where(accept, new, old)


def collapsed(
    weights: Array,
    noise: Array,
    rows: Array,
    n_rows: int,
    unknown: Array,
    shape: Array | None,
    priors: Priors,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """One column's loadings and noise in each chain, with ``z`` integrated out.

    Given the other columns, it is a regression on their posterior mean of ``z``, with the error
    variance ``noise + w' C w``. Draws from that regression compete with the current value.

    A column pins ``z``, and so itself, when its noise is small beside ``unknown``, a fixed guess
    at ``w' C w``. Such columns are chosen most often, and the weights allow for that.
    """
    chain, k = np.arange(len(noise)), priors.n_components
    needs = _need(unknown, noise)
    column = (needs / rng.standard_exponential(needs.shape)).argmax(axis=1)
    own = chain, column
    precision = 1 / noise
    precision[own] = needs[own] = 0
    white, root = whitened_means(weights, precision, rows)
    target = rows[chain % len(rows), :, column] - weights[own][:, -1:] * rows[..., -1]
    design = np.concatenate([white @ root, target[..., None]], axis=-1)
    sums = design.mT @ design
    prior = identity(k) if shape is None else shape.mT @ shape
    prior = prior / (priors.loading_scale * priors.scale[column, None, None]) ** 2
    usual = sums[:, -1:, -1] / (2 * n_rows)  # any variance that the current value has no part in
    spread = inverse_root(sums[:, :-1, :-1] + usual[..., None] * prior)
    fit = sums[:, -1:, :-1] @ spread.mT
    left = np.maximum(sums[:, -1:, -1] - np.vecdot(fit, fit), NOISE_FLOOR**2)

    variance = left / (2 * rng.standard_gamma((n_rows - k) / 2, (len(chain), TRIES)))
    errors = np.sqrt(variance)[..., None] * rng.standard_normal((len(chain), TRIES, k))
    loadings = (fit + errors) @ spread
    loadings[:, 0] = weights[own][:, :-1]
    unexplained = np.square(loadings @ root.mT).sum(axis=2)
    noises = np.maximum(variance - unexplained, NOISE_FLOOR)
    noises[:, 0] = noise[own]
    variance = noises + unexplained

    need = _need(unknown[column, None], noises)
    log_weights = np.log(variance * need / (need + needs.sum(axis=1, keepdims=True)))
    rate = priors.noise_rate[priors.groups[column], None]
    log_weights += log_noise_prior(noises, priors.noise_shape, rate)
    log_weights -= np.vecdot(loadings @ prior, loadings) * (1 - usual / variance) / 2
    log_weights[noises <= NOISE_FLOOR] = -np.inf
    chosen = chain, (log_weights + rng.gumbel(size=noises.shape)).argmax(axis=1)
    weights, noise = weights.copy(), noise.copy()
    weights[chain, column, :-1], noise[own] = loadings[chosen], noises[chosen]
    return weights, noise


def _need(unknown: Array, noise: Array) -> Array:
    return np.minimum(unknown / noise, MOST_ODDS) ** 2
