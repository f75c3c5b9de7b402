"""Measures of how far loadings are from simple structure.

Each takes a stack of loadings, ``(..., D, K)``, and gives the values and their gradients.
"""

import numpy as np

from latentry.core import Array


def _total(left: Array, right: Array) -> Array:
    return np.einsum("...dk,...dk->...", left, right)


def _others_in_row(squares: Array) -> Array:
    return squares @ (1 - np.eye(squares.shape[-1]))


def crawford_ferguson(loadings: Array, kappa: float) -> tuple[Array, Array]:
    """Complexity of rows and of columns, weighted ``1 - kappa`` to ``kappa``."""
    squares = loadings**2
    others_in_column = squares.sum(-2, keepdims=True) - squares
    others = (1 - kappa) * _others_in_row(squares) + kappa * others_in_column
    return _total(squares, others) / 4, loadings * others


def oblimin(loadings: Array, gamma: float) -> tuple[Array, Array]:
    """Products of squared loadings between factors; ``gamma=0`` is quartimin."""
    squares = loadings**2
    others = _others_in_row(squares)
    if gamma:
        others -= gamma * others.mean(-2, keepdims=True)
    return _total(squares, others) / 4, loadings * others


def geomin(loadings: Array, delta: float) -> tuple[Array, Array]:
    """The geometric mean of each row's squared loadings, each raised by ``delta``."""
    k = loadings.shape[-1]
    squares = loadings**2 + delta
    means = np.exp(np.log(squares) @ np.full((k, 1), 1 / k))
    return means.sum((-2, -1)), loadings / squares * (2 / k * means)


def bifactor(loadings: Array) -> tuple[Array, Array]:
    """Quartimin on all factors but the first, which is left free to be general."""
    return oblimin(loadings * (np.arange(loadings.shape[-1]) > 0), 0.0)


def distance(loadings: Array, target: Array) -> tuple[Array, Array]:
    """Squared distance from the target's cells that are not NaN."""
    gap = np.where(np.isnan(target), 0.0, loadings - target)
    return _total(gap, gap), 2 * gap
