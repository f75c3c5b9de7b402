"""Batches of small symmetric matrices, with the batch index last.

A K x K matrix is its lower triangle, row by row, so a batch is (K (K + 1) / 2, n). Work on a
whole batch is then a few long vector operations, where LAPACK would make n tiny calls.
A batch of one stands for a matrix that every row shares.
"""

from dataclasses import dataclass
from functools import cache
from math import isqrt

import numpy as np

from latentry.core import Array
from latentry.data.devices import namespace


@dataclass(frozen=True)
class Layout:
    first: Array  # the row of each packed entry
    second: Array  # and its column
    diagonal: Array  # (K,) packed positions
    square: Array  # (K, K) packed positions


@cache
def layout(k: int) -> Layout:
    first, second = np.tril_indices(k)
    square = np.empty((k, k), dtype=np.intp)
    square[first, second] = square[second, first] = np.arange(len(first))
    return Layout(first, second, square.diagonal().copy(), square)


def order(packed: Array) -> int:
    return isqrt(2 * packed.shape[0])


def pack(matrix: Array) -> Array:
    """(K, K, ...) to packed."""
    places = layout(matrix.shape[0])
    return matrix[places.first, places.second]


def unpack(packed: Array) -> Array:
    """Packed to (K, K, ...)."""
    return packed[layout(order(packed)).square]


def diagonal(packed: Array) -> Array:
    return packed[layout(order(packed)).diagonal]


def outer(vectors: Array) -> Array:
    """The outer product of each column of a (K, n) array with itself."""
    xp, (k, n) = namespace(vectors), vectors.shape
    products = xp.empty((k * (k + 1) // 2, n), dtype=vectors.dtype, device=vectors.device)
    for j in range(k):
        products[_row(j)] = vectors[: j + 1] * vectors[j]
    return products


def quadratic_forms(vectors: Array, packed: Array) -> Array:
    """``v' M v`` for each matrix and each row of the (D, K) ``vectors``, as (n, D)."""
    if packed.shape[1] == 1:
        return ((vectors @ unpack(packed[:, 0])) * vectors).sum(axis=1)[None]
    weights = 2 * outer(vectors.T)
    weights[layout(vectors.shape[1]).diagonal] /= 2
    return packed.T @ weights


def inverse_root(packed: Array) -> Array:
    """The lower triangular (K, K, n) ``R`` with ``R' R`` the inverse of each matrix."""
    xp, k, n = namespace(packed), order(packed), packed.shape[1]
    if n < 4 * k:  # too few to pay for K rounds of calls
        inverse = xp.linalg.inv(xp.linalg.cholesky(xp.moveaxis(unpack(packed), 2, 0)))
        return xp.moveaxis(xp.tril(inverse), 0, 2)
    return bordered_root(packed)


def bordered_root(packed: Array) -> Array:
    """`inverse_root`, a row at a time. A matrix that is not positive definite gives NaN."""
    xp, k, n = namespace(packed), order(packed), packed.shape[1]
    root = xp.zeros((k, k, n), dtype=packed.dtype, device=packed.device)
    root[0, 0] = 1 / xp.sqrt(packed[0])
    for j in range(1, k):
        row = packed[_row(j)]
        border = xp.einsum("abn,bn->an", root[:j, :j], row[:j])
        root[j, j] = 1 / xp.sqrt(row[j] - xp.einsum("an,an->n", border, border))
        border *= -root[j, j]
        root[j, :j] = xp.einsum("an,abn->bn", border, root[:j, :j])
    return root


def gram(root: Array) -> Array:
    """``R' R``, packed, for lower triangular (K, K, n) matrices."""
    xp, (k, _, n) = namespace(root), root.shape
    if n == 1:
        return pack(root[:, :, 0].T @ root[:, :, 0])[:, None]
    products = xp.empty((k * (k + 1) // 2, n), dtype=root.dtype, device=root.device)
    for j in range(k):
        products[_row(j)] = xp.einsum("an,abn->bn", root[j:, j], root[j:, : j + 1])
    return products


def times(matrices: Array, vectors: Array, transposed: bool = False) -> Array:
    """Each (K, K, n) matrix, or its transpose, times its column of (K, n) ``vectors``."""
    if matrices.shape[2] == 1:
        return (matrices[:, :, 0].T if transposed else matrices[:, :, 0]) @ vectors
    return namespace(vectors).einsum(
        "ban,bn->an" if transposed else "abn,bn->an", matrices, vectors
    )


def _row(j: int) -> slice:
    return slice(j * (j + 1) // 2, (j + 1) * (j + 2) // 2)
