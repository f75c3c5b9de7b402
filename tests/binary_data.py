"""Planted yes/no features, and the model's densities by plain enumeration."""

from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.stats import norm


class Planted(NamedTuple):
    X: np.ndarray
    z: np.ndarray
    effects: np.ndarray  # (K, D)
    labels: np.ndarray


def features(n=400, d=10, k=3, noise=1.0, wrong=0.15, missing=0.0, rates=(0.2, 0.6), seed=0):
    rng = np.random.default_rng(seed)
    z = rng.random((n, k)) < rng.uniform(*rates, k)
    effects = rng.standard_normal((k, d))
    X = z @ effects + noise * rng.standard_normal((n, d))
    labels = (z ^ (rng.random(z.shape) < wrong)).astype(float)
    X[rng.random(X.shape) < missing] = np.nan
    return Planted(X, z, effects, labels)


def bars(n=1000, seed=0):
    """Five rows and five columns of a grid, which add where they cross."""
    rng = np.random.default_rng(seed)
    effects = np.vstack([np.kron(np.eye(5), np.ones(5)), np.kron(np.ones(5), np.eye(5))])
    z = rng.random((n, 10)) < 0.2
    return Planted(z @ effects + 0.3 * rng.standard_normal((n, 25)), z, effects, z * 1.0)


def worst_cosine(found, effects):
    """Of the planted features with those found, up to order and flip."""
    unit = [rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (found, effects)]
    cosines = np.abs(unit[0] @ unit[1].T)
    return cosines[linear_sum_assignment(cosines, maximize=True)].min()


def every_state(k):
    return np.array(list(product((0.0, 1.0), repeat=k)))


def log_likelihoods(fit, X):
    """(N, 2^K): the observed cells' density at every state, from the public attributes."""
    means = fit.offset_ + every_state(fit.n_components_) @ fit.components_
    return np.nansum(norm.logpdf(X[:, None], means, np.sqrt(fit.noise_variance_)), axis=2)


def log_bernoullis(chances):
    """(N, 2^K) from (N, K)."""
    on = every_state(chances.shape[1])
    chosen = np.where(on == 1, chances[:, None], 1 - chances[:, None])
    return np.log(np.maximum(chosen, 1e-300)).sum(axis=2)


def prior_chances(fit, labels):
    """(N, K) under an independent prior."""
    chances = np.tile(fit.prior_.to_numpy(), (len(labels), 1))
    no, yes = fit.label_rates_.to_numpy().T
    told = chances[:, : labels.shape[1]]
    told[:] = np.where(labels == 1, yes, np.where(labels == 0, no, told))
    return chances
