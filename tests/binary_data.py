"""The binary model's densities, by plain enumeration."""

from itertools import product

import numpy as np
from scipy.stats import norm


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
