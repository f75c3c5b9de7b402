"""What the estimators of a union of subspaces share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy.special import logsumexp
from sklearn.base import ClusterMixin

from latentry.core import Array, IdentificationWarning, warn
from latentry.data.tables import as_table
from latentry.data.threads import single_threaded
from latentry.estimators.base import Transformer, check_count
from latentry.methods.union import Union, fit_union


class SubspaceModel(ClusterMixin, Transformer):
    """A subclass finds the labels. The subspaces, their order and the verbs are here."""

    _component_prefix = "subspace"
    _for_missing = "Imputer first"

    n_clusters: Any
    n_dims: int | Sequence[int] | None
    affine: bool
    random_state: Any

    @abstractmethod
    def _cluster(self, values: Array, dims: list[int] | None, rng: np.random.Generator) -> Array:
        """Labels for rows, which are centred if the subspaces are affine."""

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the subspaces and each row's place among them. ``y`` is ignored."""
        table = as_table(X)
        values = self._dense(table)
        dims = self._dims(values.shape[1])
        needed = max(self.n_clusters or len(dims or ()), 2)
        if len(values) < needed:
            raise ValueError(
                f"n_samples={len(values)} is too few: at least {needed} rows are needed"
            )
        origin = values.mean(axis=0) if self.affine else np.zeros(values.shape[1])
        values = values - origin
        with single_threaded():
            labels = self._cluster(values, dims, np.random.default_rng(self.random_state))
            _, first, labels = np.unique(labels, return_index=True, return_inverse=True)
            self.labels_ = np.argsort(np.argsort(first))[labels]  # numbered as they first appear
            self.union_: Union = fit_union(values, self.labels_, self.affine, dims)
        self.origin_, self.n_clusters_, self.n_components_ = origin, len(first), len(first)
        self.log_likelihood_ = float(logsumexp(self.union_.log_joint(values), axis=1).sum())
        self._note_columns(table)
        if self.n_clusters_ < (self.n_clusters or 0):
            message = (
                f"the rows fall into only {self.n_clusters_} of the {self.n_clusters} clusters"
            )
            warn(message, IdentificationWarning)
        return self

    @property
    def bases_(self) -> list[Array]:
        """For each cluster, a (D, d) array whose orthonormal columns span its subspace."""
        return self.union_.bases

    @property
    def dims_(self) -> Array:
        return np.array([basis.shape[1] for basis in self.bases_])

    @property
    def offsets_(self) -> Array:
        """(n_clusters, D): a point on each subspace. It is zero unless they are affine."""
        return self.union_.centres + self.origin_

    @property
    def noise_variance_(self) -> float:
        """The variance of the rows in each direction that leaves their subspace."""
        return self.union_.noise

    @property
    def n_parameters_(self) -> int:
        """Of the mixture: each subspace's share, covariance and offset, and the one noise."""
        dims, n_columns = self.dims_, self.n_features_in_
        return int(np.sum(1 + dims * n_columns - dims * (dims - 1) // 2 + self.affine * n_columns))

    def score_samples(self, X: Any) -> Array:
        """Each row's log-likelihood, with a Gaussian on each subspace and the noise around it."""
        values = self._dense(self._new_rows(X))
        return logsumexp(self.union_.log_joint(values - self.origin_), axis=1)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`."""
        return float(self.score_samples(X).mean())

    def predict(self, X: Any) -> Array:
        """The most probable subspace of each row."""
        values = self._dense(self._new_rows(X))
        return self.union_.assign(values - self.origin_)

    def transform(self, X: Any) -> Array:
        """Each row's distance from each subspace."""
        values = self._dense(self._new_rows(X))
        return np.sqrt(self.union_.squared_distances(values - self.origin_))

    def _dims(self, n_columns: int) -> list[int] | None:
        """A dimension for each subspace, or one for all."""
        if self.n_dims is None:
            return None
        dims = np.ravel(np.array(self.n_dims, dtype=object)).tolist()
        for dim in dims or [self.n_dims]:
            check_count("n_dims", dim)
            if dim >= n_columns:
                raise ValueError(f"n_dims must be below n_features={n_columns}, not {dim}")
        if np.ndim(self.n_dims) and self.n_clusters not in (None, len(dims)):
            raise ValueError(f"n_dims has {len(dims)} entries for {self.n_clusters} clusters")
        return dims
