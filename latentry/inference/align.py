"""Draws of loadings mean nothing until they share an orientation.

With the (S, K, K) matrices ``M`` from here, ``draws @ M`` is aligned, and so is ``z @ M``.
"""

import numpy as np
from scipy.optimize import linear_sum_assignment

from latentry.core import Array


def procrustes(draws: Array, reference: Array) -> Array:
    """The rotations that bring (S, D, K) draws closest to a (D, K) reference."""
    left, _, right = np.linalg.svd(draws.mT @ reference)
    return left @ right


def signed_order(draws: Array, reference: Array) -> Array:
    """The changes of order and sign that bring the draws closest to the reference."""
    overlaps = draws.mT @ reference
    matrices = np.zeros_like(overlaps)
    for matrix, overlap in zip(matrices, overlaps, strict=True):
        pairs = linear_sum_assignment(np.abs(overlap), maximize=True)
        matrix[pairs] = np.where(overlap[pairs] < 0, -1, 1)
    return matrices


def principal_axes(draws: Array) -> Array:
    """A (D, K) reference that owes nothing to a fit, with its strongest column first."""
    reference = draws[-1]
    for _ in range(3):
        reference = (draws @ procrustes(draws, reference)).mean(axis=0)
    return reference @ np.linalg.eigh(reference.T @ reference)[1][:, ::-1]
