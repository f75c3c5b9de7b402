"""A union of subspaces: fitting one to labelled rows, polishing the labels, comparing answers.

Answers are compared by description length. A row costs a coordinate at the data's scale for each
dimension of its subspace, and one at the noise's scale for each other direction. Splitting a
subspace in two therefore gains nothing, however its rows are spread within it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import xlogy

from latentry.core import Array, stored

# The least noise variance, as a share of a row's mean square.
FLOOR = 1e-13


@stored("union")
@dataclass(frozen=True)
class Union:
    """Subspaces, each with a Gaussian spread inside it and a shared noise around it."""

    bases: list[Array]  # (D, d) each, orthonormal
    variances: list[Array]  # (d,) each
    centres: Array  # (k, D); zero for linear subspaces
    shares: Array  # (k,)
    noise: float
    length: float  # the description length of the rows it was fitted to, in nats

    def squared_distances(self, X: Array) -> Array:
        return np.column_stack([self._resolve(X, j)[1] for j in range(len(self.bases))])

    def assign(self, X: Array) -> Array:
        """The most probable subspace of each row."""
        return self.log_joint(X).argmax(axis=1)

    def log_joint(self, X: Array) -> Array:
        """The log-density of each row together with each subspace."""
        costs = np.empty((len(X), len(self.bases)))
        for j, variances in enumerate(self.variances):
            inside, outside = self._resolve(X, j)
            volume = np.log(variances / self.noise).sum() - 2 * np.log(self.shares[j])
            costs[:, j] = inside**2 @ (1 / variances) + outside / self.noise + volume
        return -(costs + X.shape[1] * np.log(2 * np.pi * self.noise)) / 2

    def _resolve(self, X: Array, j: int) -> tuple[Array, Array]:
        rows = X - self.centres[j]
        inside = rows @ self.bases[j]
        rows -= inside @ self.bases[j].T
        return inside, np.einsum("ij,ij->i", rows, rows)


def spectrum(rows: Array) -> tuple[Array, Array]:
    """The squared singular values, largest first, and the right singular vectors as columns."""
    if len(rows) < rows.shape[1]:
        _, values, vectors = np.linalg.svd(rows, full_matrices=False)
        return values**2, vectors.T
    squares, vectors = np.linalg.eigh(rows.T @ rows)
    return squares[::-1].clip(0), vectors[:, ::-1]


def fit_union(X: Array, labels: Array, affine: bool, dims: Sequence[int] | None) -> Union:
    """Fit a subspace to each of the groups 0, 1, ...; ``dims`` are matched to them by best fit."""
    n_columns = X.shape[1]
    counts = np.bincount(labels)
    groups = [X[labels == j] for j in range(len(counts))]
    centres = np.array([rows.mean(axis=0) if affine else np.zeros(n_columns) for rows in groups])
    spectra = [spectrum(rows - centre) for rows, centre in zip(groups, centres, strict=True)]
    squares = np.array([np.pad(values, (0, n_columns - len(values))) for values, _ in spectra])
    choices = _nested(squares / counts[:, None]) if dims is None else _matched(squares, dims)
    choices = np.minimum(choices, [len(values) for values, _ in spectra])

    scale = float(np.vdot(X, X)) / len(X) or 1.0
    tails = np.pad(np.cumsum(squares[:, ::-1], axis=1)[:, ::-1], [(0, 0), (0, 1)])
    residual = tails[np.arange(len(counts)), choices].sum(axis=1)
    left_over = (np.maximum(counts - affine - choices, 0) * (n_columns - choices)).sum(axis=1)
    noises = np.maximum(residual / np.maximum(left_over, 1), FLOOR * scale)
    lengths = left_over / 2 * np.log(noises / scale) - xlogy(counts, counts / len(X)).sum()
    best = lengths.argmin()
    kept = [(s[:d], v[:, :d]) for (s, v), d in zip(spectra, choices[best], strict=True)]
    return Union(
        bases=[vectors.copy() for _, vectors in kept],
        variances=[np.maximum(s / n, noises[best]) for (s, _), n in zip(kept, counts, strict=True)],
        centres=centres,
        shares=counts / len(X),
        noise=float(noises[best]),
        length=float(lengths[best]),
    )


def _nested(variances: Array) -> Array:
    """The dimensions that each threshold on the variances would give, a row per threshold."""
    n_columns = variances.shape[1]
    # In wide data, a nearly full subspace only records which columns a group never uses.
    most = max(min(n_columns - 1, 16), n_columns // 2, 1)
    thresholds = np.unique(variances[:, :most])
    return (variances[:, :most] >= thresholds[:, None, None]).sum(axis=2).clip(1)


def _matched(squares: Array, dims: Sequence[int]) -> Array:
    """Hand out the dimensions, largest first, each to the group that would lose most without it."""
    chosen = np.zeros(len(squares), int)
    for dim in sorted(np.resize(dims, len(squares)), reverse=True):
        chosen[np.argmax(np.where(chosen == 0, squares[:, dim - 1], -1))] = dim
    return chosen[None]


def polish(
    X: Array, labels: Array, affine: bool, dims: Sequence[int] | None, steps: int = 30
) -> tuple[Array, Union]:
    """Fit subspaces and reassign the rows in turn, for as long as no group empties."""
    labels = np.unique(labels, return_inverse=True)[1]
    union = fit_union(X, labels, affine, dims)
    for _ in range(steps):
        moved = union.assign(X)
        if np.array_equal(moved, labels) or len(np.unique(moved)) < len(union.bases):
            break
        labels, union = moved, fit_union(X, moved, affine, dims)
    return labels, union


def merge(points: Array, labels: Array, n_groups: int) -> Array:
    """Join groups, always the two that cost least to describe as one Gaussian about the origin."""
    counts = {j: int(np.sum(labels == j)) for j in np.unique(labels)}
    scatters = {j: points[labels == j].T @ points[labels == j] for j in counts}
    size = points.shape[1]
    blur = 1e-3 * np.vdot(points, points) / points.size * np.eye(size) + FLOOR * np.eye(size)
    floor = np.linalg.slogdet(blur)[1]

    def cost(*members: int) -> float:
        count = sum(counts[j] for j in members)
        scatter = sum(scatters[j] for j in members) / count
        return (count + size) * float(np.linalg.slogdet(scatter + blur)[1] - floor)

    alone = {j: cost(j) for j in counts}
    joint = {pair: cost(*pair) for pair in combinations(counts, 2)}
    labels = labels.copy()
    while len(counts) > n_groups:
        kept, gone = min(joint, key=lambda pair: joint[pair] - alone[pair[0]] - alone[pair[1]])
        labels[labels == gone] = kept
        counts[kept] += counts.pop(gone)
        scatters[kept] += scatters.pop(gone)
        alone[kept] = joint[kept, gone]
        joint = {p: cost(*p) if kept in p else c for p, c in joint.items() if gone not in p}
    return labels


def directions(X: Array, affine: bool) -> Array:
    """Unit vectors in the principal axes of ``X``, on which the subspaces are linear.

    Affine subspaces become linear with one more coordinate, which is constant.
    """
    if affine:
        X = np.column_stack([X, np.full(len(X), np.sqrt(np.vdot(X, X) / len(X)) or 1.0)])
    points = unit_rows(X)
    squares, axes = spectrum(points)
    return points @ axes[:, : max(np.sum(squares > FLOOR * squares[0]), 1)]


def unit_rows(X: Array) -> Array:
    norms = np.linalg.norm(X, axis=1, keepdims=True)
    return X / np.where(norms > 0, norms, 1)
