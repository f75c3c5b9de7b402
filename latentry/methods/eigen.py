"""The leading eigenpairs of a symmetric matrix that is known only by its products."""

from collections.abc import Callable

import numpy as np

from latentry.core import Array, ConvergenceWarning, warn

MOST_PRODUCTS = 500


def leading_eigenpairs(
    times: Callable[[Array], Array],
    size: int,
    k: int,
    rng: np.random.Generator,
    tol: float = 1e-7,
    products: int | None = None,
    start: Array | None = None,
) -> tuple[Array, Array]:
    """The ``k`` largest eigenvalues and their (size, k) vectors, by block Krylov iteration.

    ``times`` multiplies a (size, b) block. It stops when each residual is below ``tol`` times
    its eigenvalue, or after ``products`` calls where a rough answer will do.
    """
    width = min(size, 8 * (k // 8 + 1))  # BLAS works on multiples of 8, and spare columns help
    room = min(size, max(12 * width, 160), (products or MOST_PRODUCTS) * width)
    # Vectors are rows here, so that the part in use is contiguous.
    basis, images = np.empty((2, room, size))
    projected = np.zeros((room, room))
    fresh = rng.random((width, size)) - 0.5
    if start is not None:
        fresh[: start.shape[1]] = start.T
    used = 0
    for left in reversed(range(products or MOST_PRODUCTS)):
        fresh = _orthonormal(fresh, basis[:used])[: size - used]
        if len(fresh) == 0:
            break
        new = slice(used, used + len(fresh))
        basis[new], images[new], used = fresh, times(fresh.T).T, new.stop
        projected[new, :used] = images[new] @ basis[:used].T
        values, mixing = np.linalg.eigh(projected[:used, :used])
        values, mixing = values[::-1], np.ascontiguousarray(mixing.T[::-1])
        vectors = mixing[:width] @ basis[:used]
        fresh = mixing[:width] @ images[:used] - values[:width, None] * vectors
        errors = np.sqrt(np.einsum("ij,ij->i", fresh, fresh))
        allowed = tol * np.abs(values[:width]) + 1e-13 * np.abs(values).max()
        if used == size or (errors <= allowed)[:k].all():
            break
        if left and used + width > room and room < size:
            keep = room // 2
            basis[:keep], images[:keep] = (
                mixing[:keep] @ basis[:used],
                mixing[:keep] @ images[:used],
            )
            projected[:keep, :keep], used = np.diag(values[:keep]), keep
    else:
        if products is not None:  # the last product holds one more step of power iteration
            stepped, upper = np.linalg.qr((values[:k, None] * vectors[:k] + fresh[:k]).T)
            return values[:k], stepped * np.where(upper.diagonal() < 0, -1, 1)
        warn(f"the eigenvectors had not settled after {MOST_PRODUCTS} passes", ConvergenceWarning)
    return values[:k], vectors[:k].T


def _orthonormal(rows: Array, basis: Array) -> Array:
    """Orthonormal rows for the part of ``rows`` outside ``basis``. Twice is enough for rounding."""
    rows = rows / np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), 1e-300)[:, None]
    for least in (1e-12, 0.25):
        if len(basis):
            rows = rows - (rows @ basis.T) @ basis
        lengths, directions = np.linalg.eigh(rows @ rows.T)
        kept = lengths > least
        rows = (directions[:, kept] / np.sqrt(lengths[kept])).T @ rows
    return rows
