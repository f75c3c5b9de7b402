"""Principal components in a kernel's feature space: exact, or through a finite feature map."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from latentry.core import Array, stored
from latentry.data.threads import in_parallel, single_threaded
from latentry.methods.eigen import leading_eigenpairs
from latentry.methods.kernels import Features, Kernel, whitener

# A tile stays in the cache for both its products, and is small enough that BLAS does not copy it.
TILE_ROWS, TILE_COLUMNS = 120, 480


@stored("kernel_projection")
@dataclass(frozen=True)
class Projection:
    """The map from rows to ``features(rows) @ weights - offset``."""

    features: Features
    weights: Array
    offset: Array

    def __call__(self, X: Array) -> Array:
        blocks = self.features.over_blocks(X, lambda block: block @ self.weights - self.offset)
        return np.vstack(list(blocks))


@dataclass(frozen=True)
class Components:
    """Eigenvalues of the centred kernel matrix, the training rows' scores, and the map to them."""

    values: Array
    scores: Array
    projection: Projection

    def resized(self, k: int) -> Components:
        """The first ``k`` components, with zeros for any that are lacking."""

        def fit(array: Array) -> Array:
            lacking = max(k - array.shape[-1], 0)
            return np.pad(array[..., :k], [(0, 0)] * (array.ndim - 1) + [(0, lacking)])

        old = self.projection
        projection = Projection(old.features, fit(old.weights), fit(old.offset))
        return Components(fit(self.values), fit(self.scores), projection)


class Triangle:
    """A kernel matrix held as ``T + T.T``, where ``T`` has tiles up to the diagonal only."""

    def __init__(self, kernel: Kernel, X: Array) -> None:
        spans = []
        for top in range(0, len(X), TILE_ROWS):
            bottom = min(top + TILE_ROWS, len(X))
            for end in range(bottom, 0, -TILE_COLUMNS):
                spans.append((slice(top, bottom), slice(max(end - TILE_COLUMNS, 0), end)))
        shapes = np.array([[span.stop - span.start for span in pair] for pair in spans])
        # One allocation gets huge pages, and fills several times faster than many small ones.
        ends = np.cumsum(shapes.prod(axis=1))
        cells = np.split(np.empty(ends[-1]), ends[:-1])
        tiles = [(*pair, c.reshape(s)) for pair, c, s in zip(spans, cells, shapes, strict=True)]
        n_tasks = min(2 * (len(tiles) // 150 + 1), 16)
        self.tasks = [tiles[first::n_tasks] for first in range(n_tasks)]
        left, right = kernel.lifted(X, 0), kernel.lifted(X, 1)

        def fill(task: list) -> None:
            for rows, columns, tile in task:
                kernel.between(left[rows], right[columns], out=tile)
                if rows.stop == columns.stop:
                    tile[:, -len(tile) :] /= 2

        list(in_parallel(fill, self.tasks))

    def __matmul__(self, vectors: Array) -> Array:
        vectors = np.ascontiguousarray(vectors)

        def multiply(task: list) -> Array:
            product = np.zeros_like(vectors)
            for rows, columns, tile in task:
                product[rows] += tile @ vectors[columns]
                product[columns] += tile.T @ vectors[rows]
            return product

        return sum(in_parallel(multiply, self.tasks))


def centred(K: Array) -> Array:
    means = K.mean(axis=0)
    return K - means - means[:, None] + means.mean()


def _is_few(k: int, size: int) -> bool:
    return size > 200 and k < size / 12


def _leading(matrix: Array, k: int, rng: np.random.Generator) -> tuple[Array, Array]:
    if _is_few(k, len(matrix)):
        return leading_eigenpairs(matrix.__matmul__, len(matrix), k, rng)
    return _dense(matrix, k)


def _dense(matrix: Array, k: int) -> tuple[Array, Array]:
    values, vectors = np.linalg.eigh(matrix)
    return values[::-1][:k], vectors[:, ::-1][:, :k]


def _cleaned(values: Array, rounding: float) -> Array:
    """Eigenvalues with those that are only rounding error set to zero."""
    top = values.max(initial=0)
    if values.min(initial=0) < -1e-5 * top - rounding:
        raise ValueError(
            f"the kernel is not positive definite: only {np.sum(values > rounding)} of the "
            f"{len(values)} eigenvalues asked for are positive, and the least is {values[-1]:.3g}. "
            "Ask for fewer components, or choose another kernel"
        )
    return np.where(values > 1e-12 * top + rounding, values, 0.0)


def _reciprocal(values: Array) -> Array:
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)


def exact(
    features: Features,
    X: Array,
    k: int,
    rng: np.random.Generator,
    solve: Callable[..., tuple[Array, Array]] | None = leading_eigenpairs,
) -> Components:
    """From the whole kernel matrix, which is ``X`` itself for a precomputed kernel.

    ``solve`` finds a few eigenpairs from products; None asks for a dense decomposition.
    """
    n_rows = len(X)
    if features.kernel.metric != "precomputed":
        features = replace(features, landmarks=X - features.origin)
    if solve and _is_few(k, n_rows):
        K = X if features.landmarks is None else Triangle(features.kernel, features.landmarks)

        def times(vectors: Array) -> Array:
            product = K @ (vectors - vectors.mean(axis=0))
            return product - product.mean(axis=0)

        with single_threaded():
            values, vectors = solve(times, n_rows, k, rng)
    else:
        K = features(X)
        values, vectors = _dense(centred(K), k)
    vectors = vectors - vectors.mean(axis=0)
    images = K @ np.column_stack([np.full(n_rows, 1 / n_rows), vectors])
    means = images[:, 0]
    values = _cleaned(values, 1e-14 * n_rows * np.abs(means).max())
    scales = _reciprocal(np.sqrt(values))
    projection = Projection(features, vectors * scales, means @ vectors * scales)
    return _oriented(values, images[:, 1:] * scales - projection.offset, projection)


def approximate(features: Features, X: Array, k: int, rng: np.random.Generator) -> Components:
    """PCA of a finite feature map, in two passes. Landmarks give the Nystrom approximation."""
    mean, scatter = features.moments(X)
    whiten = None
    if features.landmarks is not None:
        whiten = whitener(features.kernel(features.landmarks, features.landmarks))
        scatter = whiten.T @ scatter @ whiten
    values, weights = _leading(scatter, k, rng)
    weights = weights if whiten is None else whiten @ weights
    values = _cleaned(values.clip(0), 1e-28 * len(X) * mean @ mean)
    weights = weights * (values > 0)
    projection = Projection(features, weights, mean @ weights)
    return _oriented(values, projection(X), projection)


def _oriented(values: Array, scores: Array, projection: Projection) -> Components:
    """Each component signed so that its largest score is positive, as in scikit-learn."""
    signs = np.where(scores.max(axis=0) >= -scores.min(axis=0), 1.0, -1.0)
    scores *= signs
    flipped = Projection(projection.features, projection.weights * signs, projection.offset * signs)
    return Components(values, scores, flipped)


def negative_share(K: Array) -> float:
    """How far below zero the centred matrix's eigenvalues go, as a share of the largest size."""
    values = np.linalg.eigvalsh(centred(K))
    return float(-values[0] / (np.abs(values).max() + 1e-9 * np.abs(K).sum(axis=0).max() + 1e-300))


def check_matrix(K: Array) -> None:
    """Refuse a precomputed kernel that is not square and symmetric."""
    if K.shape[0] != K.shape[1]:
        raise ValueError(f"a precomputed kernel must be a square matrix, not of shape {K.shape}")
    probe = np.cos(np.arange(len(K)) ** 2.0)
    if np.abs(K @ probe - probe @ K).max() > 1e-5 * np.sqrt(np.vdot(K, K) / len(K)):
        row, column = np.unravel_index(np.abs(K - K.T).argmax(), K.shape)
        raise ValueError(
            f"a precomputed kernel must be symmetric, but row {row}, column {column} holds "
            f"{K[row, column]:g} and its mirror holds {K[column, row]:g}"
        )
