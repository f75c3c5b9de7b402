"""Directions in which sparse residuals hold more than noise."""

from functools import partial

import numpy as np
from scipy import sparse

from latentry.core import Array, Rows
from latentry.methods.eigen import leading_eigenpairs

# Residuals are shrunk as if each row and column had this many more, all zero.
DAMPING = 20
PRODUCTS = 6


def standing_out(
    residuals: Rows, counts: Array, width: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """The leading (width, columns) directions, and each one's eigenvalue over what noise gives.

    The blocks are sparse matrices. Noise is the same residuals with random signs.
    """
    weight = (counts[:, None] + DAMPING) ** -0.5
    scaled = residuals.apply(_scaled, keep=True)
    # The diagonal of R'R tells only who has many ratings, and would drown the rest.
    diagonal = scaled.sweep(lambda block: block.power(2).sum(axis=0))[:, None]

    def spectrum(blocks: Rows, k: int) -> tuple[Array, Array]:
        def times(basis: Array) -> Array:
            basis = np.ascontiguousarray(basis * weight)
            return (blocks.sweep(partial(_gram_times, basis)) - diagonal * basis) * weight

        return leading_eigenpairs(times, len(counts), k, rng, tol=1e-2, products=PRODUCTS)

    values, basis = spectrum(scaled, min(width, len(counts)))
    seed = int(rng.integers(2**63))
    chance = spectrum(scaled.apply(partial(_random_signs, seed), keep=True), 1)[0]
    return (basis * weight).T, values / max(chance[0], 1e-100)


def _scaled(block: sparse.csr_array) -> sparse.csr_array:
    counts = np.diff(block.indptr)
    return _times(block, np.repeat((counts + DAMPING) ** -0.5, counts))


def _random_signs(seed: int, block: sparse.csr_array) -> sparse.csr_array:
    rng = np.random.default_rng([seed, block.nnz, block.indices.sum()])
    return _times(block, 2 * rng.integers(2, size=block.nnz, dtype=np.int8) - 1)


def _times(block: sparse.csr_array, factors: Array) -> sparse.csr_array:
    return sparse.csr_array((block.data * factors, block.indices, block.indptr), block.shape)


def _gram_times(basis: Array, block: sparse.csr_array) -> Array:
    return block.T @ (block @ basis)
