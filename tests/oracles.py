"""Planted data, and the Gaussian model's answers by dense formulas."""

import numpy as np
from scipy.stats import multivariate_normal


def planted(n_rows=200, n_columns=8, k=2, missing=0.0, seed=0):
    rng = np.random.default_rng(seed)
    loadings = rng.standard_normal((k, n_columns))
    loadings *= rng.uniform(1, 1.5, n_columns) / np.linalg.norm(loadings, axis=0)  # none dominates
    X = rng.standard_normal((n_rows, k)) @ loadings
    X += rng.standard_normal(X.shape) * rng.uniform(0.8, 1.3, n_columns) + rng.normal(
        size=n_columns
    )
    X[rng.random(X.shape) < missing] = np.nan
    return X


def covariance_of(fit):
    return fit.components_.T @ fit.components_ + np.diag(fit.noise_variance_)


def dense_log_likelihood(fit, X):
    """For each row, from the marginal normal of its observed cells."""
    covariance, scores = covariance_of(fit), []
    for row in np.asarray(X, dtype=float):
        seen = ~np.isnan(row)
        normal = seen.any() and multivariate_normal(fit.mean_[seen], covariance[seen][:, seen])
        scores.append(normal.logpdf(row[seen]) if normal else 0.0)
    return np.array(scores)


def dense_conditional(fit, row):
    """The mean and standard deviation of each cell, given the observed ones."""
    covariance, seen = covariance_of(fit), ~np.isnan(row)
    gain = np.linalg.solve(covariance[seen][:, seen], covariance[seen]).T
    variance = (covariance - gain @ covariance[seen]).diagonal()
    return fit.mean_ + gain @ (row - fit.mean_)[seen], np.sqrt(np.where(seen, 0, variance))
