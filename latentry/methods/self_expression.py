"""Write each point as a combination of the others, and cluster the graph that this gives."""

from functools import partial

import numpy as np
from scipy import sparse

from latentry.core import Array
from latentry.data.threads import in_parallel
from latentry.methods.union import unit_rows

BLOCK_CELLS = 1_000_000


def _blocks(n_points: int) -> list[Array]:
    return np.array_split(
        np.arange(n_points), -(-n_points // min(BLOCK_CELLS // n_points + 1, 256))
    )


def _as_rows(columns: Array, values: Array, n_points: int) -> sparse.csr_array:
    starts = np.arange(len(values) + 1) * values.shape[1]
    rows = sparse.csr_array((values.ravel(), columns.ravel(), starts), (len(values), n_points))
    rows.eliminate_zeros()
    return rows


def sparse_coefficients(points: Array, alpha: float) -> sparse.csr_array:
    """Row ``i`` minimises ``|x_i - c @ points|^2 / 2 + lam_i |c|_1`` with ``c_i = 0``.

    ``lam_i`` is ``1 / alpha`` of the least penalty that would make ``c`` zero.
    """
    solve = partial(_lasso, points, np.ascontiguousarray(points.T), alpha)
    return sparse.vstack(list(in_parallel(solve, _blocks(len(points)))), format="csr")


def _lasso(points: Array, transposed: Array, alpha: float, own: Array) -> sparse.csr_array:
    """An exact active-set method, with the problems of a block of points in step.

    A problem that is optimal on its support takes in the point that most violates optimality.
    All then move towards the least-squares solution for their signs, and stop at the first
    coefficient that reaches zero. A slot with sign 0 is empty.
    """
    n = len(own)
    support, signs, coefficients = np.zeros((n, 0), int), np.zeros((n, 0)), np.zeros((n, 0))
    residuals, penalty = points[own], None
    optimal, live = np.ones(n, bool), np.ones(n, bool)
    for _ in range(50 * (points.shape[1] + 10)):
        rows = np.flatnonzero(live & optimal)
        each = np.arange(len(rows))
        pull = residuals[rows] @ transposed
        pull[each, own[rows]] = 0
        highest, lowest = pull.argmax(axis=1), pull.argmin(axis=1)
        entrant = np.where(pull[each, highest] >= -pull[each, lowest], highest, lowest)
        strongest = pull[each, entrant]
        penalty = np.abs(strongest) / alpha if penalty is None else penalty
        live[rows] = violated = np.abs(strongest) > penalty[rows] + 1e-8
        if not live.any():
            break
        rows = rows[violated]
        if signs[rows].all(axis=1).any():
            support, signs, coefficients = (
                np.pad(array, [(0, 0), (0, 1)]) for array in (support, signs, coefficients)
            )
        slot = np.abs(signs[rows]).argmin(axis=1)
        support[rows, slot], signs[rows, slot] = entrant[violated], np.sign(strongest[violated])

        rows = np.flatnonzero(live)
        atoms = points[support[rows]] * signs[rows, :, None]
        used, now = signs[rows] != 0, coefficients[rows]
        # The small ridge turns a dependent support into a long step that drops one of its points.
        gram = atoms @ atoms.transpose(0, 2, 1) + 1e-12 * np.eye(used.shape[1])
        slope = atoms @ residuals[rows, :, None] - (penalty[rows, None] * used)[..., None]
        step = np.linalg.solve(gram, slope)[..., 0]
        room = np.divide(now, -step, out=np.full_like(now, np.inf), where=step < 0)
        length = np.minimum(room.min(axis=1, keepdims=True), 1)
        coefficients[rows] = now = np.where(room <= length, 0, now + length * step)
        signs[rows] *= room > length
        optimal[rows] = length[:, 0] == 1
        residuals[rows] = points[own[rows]] - (now[:, None] @ atoms)[:, 0]
    return _as_rows(support, coefficients * signs, len(points))


def low_rank_factor(points: Array, alpha: float) -> Array:
    """``F`` such that ``Z = F @ F.T`` minimises ``|Z|_* + t/2 |points - Z @ points|^2``.

    The columns of ``points`` are orthogonal, largest first. Directions whose singular value is
    under ``1 / alpha`` of the largest count as noise, which sets ``t``.
    """
    values = np.linalg.norm(points, axis=0)
    kept = values > values[0] / alpha
    return points[:, kept] / values[kept] * np.sqrt(1 - (values[0] / alpha / values[kept]) ** 2)


def strongest_links(factor: Array, n_links: int) -> sparse.csr_array:
    """Each row's largest squared cosines with the other rows of ``factor``."""
    unit = unit_rows(factor)

    def block(own: Array) -> sparse.csr_array:
        links = np.square(unit[own] @ unit.T)
        links[np.arange(len(own)), own] = 0
        columns = np.argpartition(links, -n_links, axis=1)[:, -n_links:]
        return _as_rows(columns, np.take_along_axis(links, columns, axis=1), len(unit))

    return sparse.vstack(list(in_parallel(block, _blocks(len(unit)))), format="csr")


def spectral_embedding(affinity: sparse.csr_array, size: int, rng: np.random.Generator) -> Array:
    """The leading eigenvectors of the normalised affinity, by Chebyshev-filtered iteration.

    The work is bounded. Where many eigenvalues are too near 1 to be told apart in that time, any
    mix of their vectors is as smooth over the graph, and serves as well.
    """
    n_points = affinity.shape[0]
    degrees = affinity.sum(axis=1)
    scaling = sparse.diags_array(1 / np.sqrt(np.where(degrees > 0, degrees, 1)))
    walk = scaling @ affinity @ scaling
    if n_points <= max(300, 4 * size):
        return np.linalg.eigh(walk.toarray())[1][:, ::-1][:, :size]
    vectors, cut = rng.standard_normal((n_points, size + 5)), 0.7
    for _ in range(10):
        # Maps the unwanted eigenvalues, from -1 to cut, to [-1, 1], where the polynomial is small.
        twice = (walk - sparse.eye_array(n_points) * (cut - 1) / 2) * (4 / (cut + 1))
        before, vectors = vectors, twice @ vectors / 2
        for _ in range(int(min(5 / np.sqrt(1 - cut), 40))):
            before, vectors = vectors, twice @ vectors - before
        vectors = np.linalg.qr(vectors)[0]
        image = walk @ vectors
        values, turn = np.linalg.eigh(vectors.T @ image)
        vectors, cut = vectors @ turn, float(np.clip(values[0], 0, 0.9999))
        if np.linalg.norm(image @ turn - vectors * values, axis=0)[5:].max() < 1e-5:
            break
    return vectors[:, ::-1][:, :size]
