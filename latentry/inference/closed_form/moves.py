"""The M-step as draws: a linear model's parameters given ``z``, for any family's sampler.

Arrays have the chain first. ``weights`` is (C, D, K + 1): the loadings, and the mean less the
prior's center. A negative ``lean`` overrelaxes: the new draw leans away from the old one.
``shape`` is None under the normal prior. Under shrinkage it is a (C, K, K) root ``G`` of the
loadings' precision ``G' G``, in the prior's units.
"""

from functools import cache

import numpy as np

from latentry.core import NOISE_FLOOR, Array
from latentry.priors import Priors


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


def loading_shape(loadings: Array, priors: Priors, rng: np.random.Generator) -> Array | None:
    if not priors.shrinkage:
        return None
    chains, d, k = loadings.shape
    spread = unit_gram(loadings, priors) + identity(k)
    return wishart_root(d + k, chains, k, rng) @ inverse_root(spread)


def given_latents(
    weights: Array,
    noise: Array,
    sums: tuple[Array, Array, Array],
    n_rows: int,
    shape: Array | None,
    priors: Priors,
    lean: float,
    rng: np.random.Generator,
) -> tuple[Array, Array, Array]:
    """New weights and (C, D) noises, and the share of the noises' steps that were accepted.

    With ``u = [z 1]`` and complete rows ``x`` less the prior's center, ``sums`` holds those of
    ``u u'`` (C, K + 1, K + 1), of ``x u'`` (C, D, K + 1) and of ``x^2`` (C, D).
    """
    (gram, cross, squares), groups = sums, priors.groups
    root = np.zeros(gram.shape)
    root[:, :-1, :-1] = priors.loading_scale * (
        identity(priors.n_components) if shape is None else np.linalg.inv(shape)
    )
    root[:, -1, -1] = priors.mean_scale
    # In this basis every column's precision is diagonal.
    values, vectors = np.linalg.eigh(root.mT @ gram @ root)
    basis, by_column = root @ vectors, noise[..., None]
    variance = 1 / (np.abs(values[:, None]) / by_column + priors.scale[:, None] ** -2)
    fresh = (cross @ basis) * (variance * ((1 - lean) / by_column))
    fresh += rng.standard_normal(fresh.shape) * np.sqrt(variance * (1 - lean**2))
    weights = fresh @ basis.mT + lean * weights

    residuals = np.maximum(squares + np.vecdot(weights, weights @ gram - 2 * cross), 0)
    if len(priors.noise_rate) == len(groups):
        return weights, *noise_step(noise, residuals, n_rows, priors, lean, rng)
    members = identity(len(priors.noise_rate))[groups]
    shared, counts = noise[:, members.argmax(axis=0)], n_rows * members.sum(axis=0)
    shared, accepted = noise_step(shared, residuals @ members, counts, priors, lean, rng)
    return weights, shared[:, groups], accepted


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
    log_weights += log_noise_prior(values, priors.noise_shape, rate)
    accept = log_weights[0] - log_weights[1] < rng.standard_exponential(noise.shape)
    accept &= values[1] > NOISE_FLOOR
    return np.where(accept, values[1], noise), accept.sum(axis=1) / accept.shape[1]


def log_noise_prior(noise: Array, shape: float, rate: Array) -> Array:
    if shape == 1:
        return -rate * noise
    return (shape - 1) * np.log(np.maximum(noise - NOISE_FLOOR, 1e-300)) - rate * noise


def unit_gram(loadings: Array, priors: Priors) -> Array:
    unit = loadings / (priors.loading_scale * priors.scale)[:, None]
    return unit.mT @ unit
