"""Subspace clustering by self-expression."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans

from latentry.core import Array
from latentry.estimators.base import check_choice, check_count, check_number
from latentry.estimators.subspaces import SubspaceModel
from latentry.methods import self_expression
from latentry.methods.union import directions, merge, polish, unit_rows

MOST_ROWS = 200_000
# Pieces are joined on this many principal axes at most.
MERGING_AXES = 60


class SubspaceClustering(SubspaceModel):
    """Cluster rows that lie near a union of subspaces, by writing each in terms of the others.

    The coefficients make a graph, which is cut by its spectrum. Rows then move to their most
    probable subspace. Time grows as the square of the rows, of which 200,000 is the limit.

    Parameters
    ----------
    n_clusters : int
    method : {"ssc", "lrr"}
        Sparse coefficients (a lasso for each row), or a coefficient matrix of low rank.
    alpha : float
        Over 1; a larger one fits the rows more closely, which suits less noise. For ``"ssc"`` a
        row's penalty is ``1 / alpha`` of the least that would leave it no coefficients. For
        ``"lrr"``, singular values under ``1 / alpha`` of the largest are noise.
    n_dims : int, sequence of int or None
        The dimension of every subspace, or of each in any order; None estimates them.
    affine : bool
        Whether the subspaces may miss the origin.
    random_state : int, Generator or None

    Attributes
    ----------
    labels_, bases_, dims_, offsets_, noise_variance_
    affinity_matrix_ : sparse (N, N)
        The graph. A row that repeats an earlier one has no links of its own.

    Examples
    --------
    >>> import latentry as lt, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> X = np.vstack([rng.normal(size=(50, d)) @ rng.normal(size=(d, 10)) for d in (2, 2, 3)])
    >>> np.bincount(lt.SubspaceClustering(3).fit_predict(X)).tolist()
    [50, 50, 50]
    """

    def __init__(
        self,
        n_clusters: int = 2,
        *,
        method: str = "ssc",
        alpha: float = 20.0,
        n_dims: int | Sequence[int] | None = None,
        affine: bool = False,
        random_state: Any = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.method = method
        self.alpha = alpha
        self.n_dims = n_dims
        self.affine = affine
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the subspaces and each row's place among them. ``y`` is ignored."""
        check_count("n_clusters", self.n_clusters)
        check_choice("method", self.method, ("ssc", "lrr"))
        check_number("alpha", self.alpha, 1.001, 1e6)
        return super().fit(X)

    def _cluster(self, values: Array, dims: list[int] | None, rng: np.random.Generator) -> Array:
        if len(values) > MOST_ROWS:
            raise ValueError(
                f"SubspaceClustering takes at most {MOST_ROWS:,} rows, not {len(values):,}: "
                "fit a sample, and predict the rest"
            )
        # Copies would express each other and nothing else. Sorting also undoes the rows' order.
        distinct, first, copies = np.unique(values, return_index=True, return_inverse=True, axis=0)
        points = directions(distinct, self.affine)
        affinity = self._affinity(points)
        answers = [
            polish(values, labels[copies.ravel()], self.affine, dims)
            for labels in _cuts(affinity, points, min(self.n_clusters, len(points)), rng)
        ]
        links = affinity.tocoo()
        places = first[links.row], first[links.col]
        self.affinity_links_ = (links.data, *places)
        return min(answers, key=lambda a: (-len(a[1].bases), a[1].length))[0]

    @property
    def affinity_matrix_(self) -> sparse.csr_array:
        weights, rows, columns = self.affinity_links_
        return sparse.csr_array((weights, (rows, columns)), shape=(len(self.labels_),) * 2)

    def _affinity(self, points: Array) -> sparse.csr_array:
        if self.method == "ssc":
            links = abs(self_expression.sparse_coefficients(points, self.alpha))
            largest = links.max(axis=1).toarray().ravel()
            links = sparse.diags_array(1 / np.where(largest > 0, largest, 1)) @ links
        else:
            n_links = min(np.clip(len(points) // (8 * self.n_clusters), 5, 30), len(points))
            factor = self_expression.low_rank_factor(points, self.alpha)
            links = self_expression.strongest_links(factor, n_links)
        return links + links.T


def _cuts(
    affinity: sparse.csr_array, points: Array, n_clusters: int, rng: np.random.Generator
) -> Iterator[Array]:
    """Plain spectral cuts, and one into more pieces that are then joined by their geometry.

    The graph of a subspace with few dimensions is a thin ring, which the plain cut may break.
    """
    n_pieces = min(4 * n_clusters, n_clusters + 30, len(points))
    embedding = self_expression.spectral_embedding(affinity, n_pieces, rng)

    def cut(n_parts: int) -> Array:
        rows = unit_rows(embedding[:, :n_parts]).round(8)
        n_parts = min(n_parts, len(np.unique(rows, axis=0)))
        return KMeans(n_parts, n_init=1, random_state=rng.integers(2**31)).fit_predict(rows)

    # Starts that reach the same sizes have almost surely reached the same cut.
    plain = [cut(n_clusters) for _ in range(5)]
    yield from {tuple(sorted(np.bincount(labels))): labels for labels in plain}.values()
    yield merge(points[:, :MERGING_AXES], cut(n_pieces), n_clusters)
