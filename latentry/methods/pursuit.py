"""Principal component pursuit: minimise ``|L|_* + lam |S|_1`` with ``L + S = X`` where observed.

The solver is the inexact augmented Lagrangian method. ``L`` is held as factors and ``S`` is
implied by the multiplier, so an iteration is one pass over blocks of rows that fit in the cache.
The same pass takes a power step from the last singular subspace, in place of a full SVD.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from latentry.core import Array
from latentry.data.threads import in_parallel, single_threaded

BLOCK_CELLS = 40_000
ROUNDING = 10 * np.finfo(float).eps
TINY = 1e-150


@dataclass(frozen=True)
class LowRank:
    """The matrix ``scores @ basis.T``: orthogonal columns, largest first, and orthonormal ones."""

    scores: Array  # (N, r)
    basis: Array  # (D, r)
    n_iter: int = 0
    converged: bool = True

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    @property
    def singular_values(self) -> Array:
        return np.linalg.norm(self.scores, axis=0)

    def dense(self) -> Array:
        return self.scores @ self.basis.T

    def leading(self, rank: int) -> LowRank:
        return replace(self, scores=self.scores[:, :rank], basis=self.basis[:, :rank])

    def spread(self) -> float:
        """The Frobenius norm about the column means, which an offset does not inflate."""
        return float(np.linalg.norm(self.scores - self.scores.mean(axis=0)))

    def accuracy(self, tol: float) -> float:
        """The Frobenius distance that ``tol`` stands for."""
        return tol * self.spread() + ROUNDING * float(np.linalg.norm(self.scores))

    def about_mean(self, tol: float) -> tuple[Array, LowRank]:
        """The column means, and the SVD of the rest, each basis vector's largest entry positive."""
        mean = self.scores.mean(axis=0)
        left, values, right = np.linalg.svd(self.scores - mean, full_matrices=False)
        basis = self.basis @ right.T
        signs = np.where(basis.max(axis=0) >= -basis.min(axis=0), 1, -1)
        centred = replace(self, scores=left * values * signs, basis=basis * signs)
        return self.basis @ mean, centred.leading(int(np.sum(values > 10 * self.accuracy(tol))))

    def distance(self, other: LowRank) -> float:
        overlap = self.basis.T @ other.basis
        inside = np.linalg.norm(other.scores - self.scores @ overlap)
        outside = np.linalg.norm((self.basis - other.basis @ overlap.T) * self.singular_values)
        return float(np.hypot(inside, outside))


def column_medians(X: Array) -> Array:
    """The upper median of each column's observed cells, or zero if it has none."""
    ordered = np.sort(X, axis=0)  # NaN goes last
    return np.nan_to_num(ordered[np.sum(ordered == ordered, axis=0) // 2, np.arange(X.shape[1])])


def typical_size(X: Array) -> float:
    """A cell's size, unmoved by gross errors: the root mean square of the columns' medians."""
    size = np.sqrt(np.mean(column_medians(np.abs(X[:: max(len(X) // 50, 1)])) ** 2))
    return float(size or np.nansum(np.abs(X)) / X.size or 1.0)


class _Lagrangian:
    """The data and the multiplier of the constraint ``L + S = X``."""

    def __init__(self, X: Array, lam: float, ridge: float) -> None:
        missing = np.isnan(X)
        self.observed = ~missing if missing.any() else None
        self.values = X if self.observed is None else np.where(missing, 0.0, X)
        self.multiplier = np.zeros(X.shape)
        self.lam, self.ridge = lam, ridge
        step = max(BLOCK_CELLS // X.shape[1], 64)
        blocks = [slice(start, start + step) for start in range(0, len(X), step)]
        # A task takes several blocks, as handing one to a thread costs about as much as doing it.
        size = max(-(-len(blocks) // 8), 3)
        self.tasks = [blocks[start : start + size] for start in range(0, len(blocks), size)]

    def step(self, low: LowRank, probe: Array, mu: float, next_mu: float) -> tuple:
        """Update the multiplier. Gives how far it moved, ``M @ probe`` and ``M.T @ M @ probe``.

        ``M`` is the matrix whose singular values are to be shrunk to give the next ``L``.
        """
        image = np.empty((len(self.values), probe.shape[1]))
        visit = partial(self._visit, low, probe, image, mu, next_mu)
        moves, backs = zip(*in_parallel(visit, self.tasks), strict=True)
        return np.sqrt(sum(moves)), image, sum(backs)

    def _visit(
        self, low: LowRank, probe: Array, image: Array, mu: float, next_mu: float, blocks: list
    ) -> tuple[float, Array]:
        moved, back = 0.0, np.zeros(probe.shape)
        for rows in blocks:
            target = low.scores[rows] @ low.basis.T
            old = self.multiplier[rows]  # held divided by mu
            new = self.values[rows] - target
            new += old
            if self.ridge:
                new /= 1 + mu * self.ridge
            new.clip(-self.lam / mu, self.lam / mu, out=new)
            if self.observed is not None:
                new *= self.observed[rows]
            np.subtract(new, old, out=old)
            moved += float(np.vdot(old, old))
            target += old
            np.multiply(new, mu / next_mu, out=old)
            target += old
            back += target.T @ np.matmul(target, probe, out=image[rows])
        return moved, back


def _ritz(image: Array, back: Array) -> tuple[Array, Array, Array]:
    """The SVD ``(image @ turn) diag(values) right.T`` of ``M`` projected on ``image``'s span."""
    gram = image.T @ image
    # The columns are nearly orthogonal, so once scaled their Gram matrix loses no accuracy.
    sizes = np.sqrt(np.diag(gram)) + TINY
    scaled = gram / sizes / sizes[:, None] + 1e-13 * np.eye(len(gram))
    whiten = np.linalg.inv(np.linalg.cholesky(scaled)).T / sizes[:, None]
    projected = back @ whiten
    squares, turn = np.linalg.eigh(projected.T @ projected)
    if squares[0] > 1e-7 * squares[-1]:
        values, turn = np.sqrt(squares[::-1]), turn[:, ::-1].copy()
        return whiten @ turn, values, projected @ (turn / values)
    right, values, turn = np.linalg.svd(projected, full_matrices=False)
    return whiten @ turn.T, values, right


def _resized(basis: Array, width: int, rng: np.random.Generator) -> Array:
    size, present = basis.shape
    if min(width, size) <= present:
        return np.ascontiguousarray(basis[:, :width])
    fresh = rng.standard_normal((size, min(width, size) - present))
    return np.linalg.qr(np.hstack([basis, fresh]))[0]


def pursue(
    X: Array,
    lam: float,
    rng: np.random.Generator,
    tol: float,
    max_iter: int,
    ridge: float = 0.0,
    start: LowRank | None = None,
) -> LowRank:
    """The low-rank part of ``X``, a C-ordered matrix with no more columns than rows.

    With ``ridge``, the constraint gives way to the penalty ``|X - L - S|^2 / (2 ridge)``.
    With ``start``, its rank is kept as a constraint in place of the nuclear norm, whose
    shrinkage is then gone.
    """
    n_rows, n_columns = X.shape
    problem = _Lagrangian(X, lam, ridge)
    low = start or LowRank(np.zeros((n_rows, 0)), np.zeros((n_columns, 0)))
    mu = next_mu = min((1.0 if start else 0.3) * lam / typical_size(X), 1 / (ridge + TINY))
    probe = _resized(low.basis, low.rank + 2 if start else n_columns // 20 + 8, rng)
    closing = False
    with single_threaded():
        for n_iter in range(1, max_iter + 1):
            gap, image, back = problem.step(low, probe, mu, next_mu)
            turn, values, probe = _ritz(image, back)
            kept = values[: start.rank] if start else values[values > 1 / next_mu] - 1 / next_mu
            rank = len(kept)
            new = LowRank(image @ (turn[:, :rank] * kept), probe[:, :rank].copy(), n_iter)
            change, low = low.distance(new), new
            cramped = rank == len(values) < n_columns
            if max(gap, change) <= low.accuracy(tol) and not cramped:
                return low.leading(int(np.sum(kept > 10 * low.accuracy(tol))))
            # Raising mu fast reaches L + S = X, but freezes L wherever it is. So the two
            # residuals are kept in balance until both are small.
            settled = next_mu * max(gap, change) < tol**0.22 * np.sqrt(max(rank, 1))
            closing = change <= low.accuracy(tol**0.35) and (closing or settled)
            # A mu that could always fall might cycle, and one that could always rest might crawl.
            least = np.interp(n_iter, [10, 20, 50, 100], [0.6, 1.0, 1.0, 1.1])
            balance = np.clip(np.sqrt(1.5 * gap / (change + TINY)), least, 2.0)
            growth = 1.0 if cramped else (1.5 if start else 2.0) if closing else balance
            mu, next_mu = next_mu, min(next_mu * growth, 1 / TINY)
            spare = rank if cramped else 2 if start else max(5, rank // 10)
            probe = _resized(probe, rank + spare, rng)
    return replace(low, converged=False)
