"""Generalized PCA."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from latentry.core import Array, IdentificationWarning, warn
from latentry.estimators.base import check_count
from latentry.estimators.subspaces import SubspaceModel
from latentry.methods import vanishing
from latentry.methods.union import directions, polish


class GeneralizedPCA(SubspaceModel):
    """A union of subspaces, found by fitting and differentiating the polynomials that vanish on it.

    The subspaces may intersect, and may be as large as hyperplanes. For ``n`` of them with up to
    ``d`` dimensions there are ``comb(n + d, n)`` monomials (``d + 1`` for ``d`` if affine). The
    limit is 1,000, and there should be more rows than that number. `SubspaceClustering` takes
    more subspaces, and larger ones.

    Parameters
    ----------
    n_clusters : int or None
        None takes the number, up to ``max_clusters``, that describes the rows most briefly.
    n_dims : int, sequence of int or None
        The dimension of every subspace, or of each in any order; None estimates them.
    affine : bool
        Whether the subspaces may miss the origin.
    max_clusters : int
    random_state : int, Generator or None

    Attributes
    ----------
    labels_, n_clusters_, bases_, dims_, offsets_, noise_variance_

    Examples
    --------
    >>> import latentry as lt, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> X = np.vstack([rng.normal(size=(50, d)) @ rng.normal(size=(d, 3)) for d in (1, 2, 2)])
    >>> lt.GeneralizedPCA().fit(X).dims_.tolist()
    [1, 2, 2]
    """

    def __init__(
        self,
        n_clusters: int | None = None,
        *,
        n_dims: int | Sequence[int] | None = None,
        affine: bool = False,
        max_clusters: int = 6,
        random_state: Any = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.n_dims = n_dims
        self.affine = affine
        self.max_clusters = max_clusters
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the subspaces and each row's place among them. ``y`` is ignored."""
        check_count("n_clusters", self.n_clusters, optional=True)
        check_count("max_clusters", self.max_clusters)
        return super().fit(X)

    def _cluster(self, values: Array, dims: list[int] | None, rng: np.random.Generator) -> Array:
        given = self.n_clusters or (len(dims) if dims and np.iterable(self.n_dims) else None)
        counts = [given] if given else range(1, min(self.max_clusters, len(values)) + 1)
        points = directions(values, self.affine)
        width = min(max(dims or [2]) + 1 + self.affine, points.shape[1])
        _check_size(width, given or min(self.max_clusters, 2))
        answers = [
            polish(values, labels, self.affine, dims)
            for count in counts
            if vanishing.n_monomials(width, count) <= vanishing.MAX_MONOMIALS
            for labels in vanishing.segmentations(points, count, width if dims else 2, rng)
        ]
        labels, union = min(answers, key=lambda a: (len(a[1].bases) < (given or 0), a[1].length))
        largest = max(basis.shape[1] for basis in union.bases) + self.affine
        widest = vanishing.widest_projection(points, len(union.bases))
        loose = union.noise > 0.1 * np.mean(values**2)
        if len(union.bases) > 1 and widest < points.shape[1] and (loose or widest <= largest):
            warn(
                f"the monomials may not outnumber the rows or {vanishing.MAX_MONOMIALS:,}, which "
                f"allows only {widest} dimensions for all {len(union.bases)} subspaces. They seem "
                "to need more, so the clusters may be wrong; try SubspaceClustering",
                IdentificationWarning,
            )
        return labels


def _check_size(width: int, n_clusters: int) -> None:
    needed = vanishing.n_monomials(max(width, 2), n_clusters)
    if needed > vanishing.MAX_MONOMIALS:
        raise ValueError(
            f"{n_clusters} subspaces need at least {needed:,} monomials, over the limit of "
            f"{vanishing.MAX_MONOMIALS:,}: use SubspaceClustering"
        )
