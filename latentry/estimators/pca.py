"""Principal component analysis."""

from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd

from latentry.core import Array, DataWarning, IdentificationWarning, listing, warn
from latentry.data.limits import require_memory
from latentry.data.summary import Summary
from latentry.data.tables import Table, as_table
from latentry.data.threads import single_threaded
from latentry.estimators.base import check_choice, check_count, check_number
from latentry.estimators.rotated import Rotated
from latentry.methods import principal
from latentry.methods.rotation import Rotation

# Up to this size, a square matrix of products is quicker than passes over the data.
SQUARE = 1000
# Up to this many columns, ``partial_fit`` keeps the whole scatter matrix and is exact.
STREAM_COLUMNS = 4000
# A component with less than this share of the largest variance has none.
NO_VARIANCE = 1e-24


class PCA(Rotated):
    """Principal component analysis. For data with missing cells, use `PPCA`.

    Parameters
    ----------
    n_components : int, float, "mle" or None
        A count; a fraction of the variance to explain; Minka's choice; or all of them.
    whiten : bool
        Give the scores unit variance.
    scale : bool
        Give each column unit variance first.
    rotation : str or Rotation, optional
        Turns ``loadings_`` and the scores, which then have unit variance. ``components_`` and the
        explained variances remain those of the principal axes.
    svd_solver : {"auto", "full", "covariance_eigh", "arpack", "randomized"}
        "auto" picks by shape. The last two both mean block Krylov iteration.
    tol : float
        The residual at which Krylov iteration stops, relative to each variance; 0 is 1e-6.
    iterated_power : int or "auto"
        A cap on Krylov's passes over the data.
    copy : bool
        Has no effect: the input is never changed.
    random_state : int, Generator or None

    Examples
    --------
    >>> import latentry as lt
    >>> from sklearn.datasets import load_iris
    >>> lt.PCA(0.95).fit(load_iris().data).explained_variance_ratio_.round(3)
    array([0.925, 0.053])
    """

    _component_prefix = "PC"
    _for_missing = "PPCA"

    def __init__(
        self,
        n_components: Any = None,
        *,
        whiten: bool = False,
        scale: bool = False,
        rotation: str | Rotation | None = None,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        copy: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.scale = scale
        self.rotation = rotation
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.copy = copy
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the principal axes. ``y`` is ignored."""
        table = as_table(X)
        n_rows, n_columns = table.rows.n_rows, table.n_columns
        k = self._wanted(min(n_rows, n_columns))
        route, rng = self._route(table, k), np.random.default_rng(self.random_state)
        side = {"scatter": n_columns, "wide": n_rows}.get(route, 0)
        job = f"finding {k:,} axes of {n_rows:,} rows and {n_columns:,} columns"
        require_memory(4 * side**2 + 3 * k * n_columns, job, "ask for fewer components")
        with single_threaded():
            summary = self._summary(table, scatter=route == "scatter")
            if n_rows < 2:
                raise ValueError("cannot fit 1 sample: PCA needs at least 2 rows")
            unit = self._unit(summary)
            if route == "scatter":
                found = principal.from_scatter(summary.scatter / unit / unit[:, None], k, rng)
            elif route == "wide":
                found = principal.from_wide(table.values, summary.mean, unit, k, rng)
            elif route == "krylov":
                passes = None if self.iterated_power == "auto" else int(self.iterated_power) + 1
                found = principal.by_krylov(
                    table.rows, summary, unit, k, rng, self.tol or 1e-6, passes
                )
            else:
                found = principal.by_svd((self._dense(table) - summary.mean) / unit, k)
        self._keep(table, summary, *found)
        self._warn_of_no_variance()
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Take in more rows. Up to 4,000 columns, the result is that of one fit to all of them."""
        going = self.__sklearn_is_fitted__()
        table = self._new_rows(X) if going else as_table(X)
        exact = self.summary_.scatter is not None if going else table.n_columns <= STREAM_COLUMNS
        k, rng = self._wanted(table.n_columns), np.random.default_rng(self.random_state)
        with single_threaded():
            batch = self._summary(table, scatter=exact)
            summary = self.summary_ + batch if going else batch
            unit = self._unit(summary)
            if exact:
                found = principal.from_scatter(summary.scatter / unit / unit[:, None], k, rng)
            else:  # the earlier rows are stood in for by their leading axes
                stack = [self._dense(table) - batch.mean]
                if going:
                    weight = np.sqrt(self.n_samples_ * batch.n_rows / summary.n_rows)
                    stack += [self.sketch_, weight * (batch.mean - self.mean_)]
                stack.append(
                    np.zeros(
                        (max(k - batch.n_rows, 0) if k < table.n_columns else 0, table.n_columns)
                    )
                )
                found = principal.by_svd(np.vstack(stack) / unit, 2 * k + 20)
        self._keep(table, summary, *found, note_columns=not going)
        return self

    def transform(self, X: Any) -> Array:
        """The rows' scores."""
        table, spread = self._new_rows(X), np.sqrt(self.summary_.variance)
        return table.project(self.mean_, spread, self._score_weights(), self._missing_message())

    def inverse_transform(self, Z: Any) -> Array:
        """The rows that scores ``Z`` stand for."""
        return self._scores_in(Z) @ self._patterns() + self.mean_

    def score_samples(self, X: Any) -> Array:
        """Each row's log-likelihood under the PPCA model with these axes."""
        table, (lead, rest) = self._new_rows(X), self._model_variances()
        n_columns, k = self.n_features_in_, self.n_components_
        constant = (
            np.log(lead).sum() + (n_columns - k) * np.log(rest) + n_columns * np.log(2 * np.pi)
        )

        def density(raw: Array) -> Array:
            scaled = (raw - self.mean_) / self.scale_
            scores = scaled @ self.components_.T
            scaled -= scores @ self.components_
            outside = np.einsum("nd,nd->n", scaled, scaled) * (k < n_columns)
            return (
                -(scores**2 @ (1 / lead) + outside / rest + constant) / 2
                - np.log(self.scale_).sum()
            )

        return table.map(density, missing=self._missing_message())

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`."""
        return float(self.score_samples(X).mean())

    def get_covariance(self) -> Array:
        """The (D, D) covariance under the PPCA model with these axes."""
        return self._model_matrix(1)

    def get_precision(self) -> Array:
        """The inverse of `get_covariance`."""
        return self._model_matrix(-1)

    @property
    def loadings_(self) -> pd.DataFrame:
        """Each column's weights on the unit-variance components, in the data's units."""
        return self._table_of(self._turned(self._loadings()))

    def _unrotated(self) -> tuple[Array, Array]:
        sd = np.sqrt(self.summary_.squares / max(self.n_samples_ - 1, 1))
        return self._loadings() / np.where(sd > 0, sd, np.inf)[:, None], np.flatnonzero(sd)

    def _loadings(self) -> Array:
        return self.components_.T * np.sqrt(self.explained_variance_) * self.scale_[:, None]

    def _score_weights(self) -> Array:
        """(D, K), from centred rows to scores."""
        weights = self.components_.T / self.scale_[:, None]
        if not self.whiten and self._rotation is None:
            return weights
        sd = np.where(self._empty(), np.inf, np.sqrt(self.explained_variance_))
        return self._turned_scores(weights / sd)

    def _patterns(self) -> Array:
        """(K, D), from scores to centred rows."""
        if not self.whiten and self._rotation is None:
            return self.components_ * self.scale_
        return self._turned(self._loadings()).T

    def _wanted(self, most: int) -> int:
        """The number of axes to compute: all, where the count depends on the spectrum."""
        check_choice(
            "svd_solver",
            self.svd_solver,
            ("auto", "full", "covariance_eigh", "arpack", "randomized"),
        )
        check_number("tol", self.tol)
        self._check_rotation()
        if self.iterated_power != "auto":
            check_count("iterated_power", self.iterated_power, least=0)
        if isinstance(self.n_components, Integral):
            check_count("n_components", self.n_components)
            if int(self.n_components) > most:
                raise ValueError(
                    f"n_components={self.n_components} exceeds min(n_samples, n_features)={most}"
                )
            return int(self.n_components)
        if self.n_components not in (None, "mle"):
            check_number(
                "n_components, as a fraction of the variance,", self.n_components, 1e-12, 1
            )
        return most

    def _route(self, table: Table, k: int) -> str:
        n_rows, n_columns = table.rows.n_rows, table.n_columns
        short = min(n_rows, n_columns)
        if self.svd_solver != "auto":
            return {"full": "svd", "covariance_eigh": "scatter"}.get(self.svd_solver, "krylov")
        if short > SQUARE and k < short / 40:
            return "krylov"
        if n_columns <= max(n_rows, 100):
            return "scatter"
        return "krylov" if table.values is None else "wide"

    def _summary(self, table: Table, scatter: bool) -> Summary:
        if scatter and table.values is not None and table.n_columns > 512:
            # Adding D x D matrices would cost as much as making them from short blocks.
            table = as_table(table.source, table.names, cells=2 * table.n_columns**2)
        summary = table.summary(scatter)
        if not summary.complete:
            self._refuse_missing(table)
        return summary

    def _unit(self, summary: Summary) -> Array:
        sd = np.sqrt(summary.squares / max(summary.n_rows - 1, 1))
        return np.where(sd > 0, sd, 1) if self.scale else np.ones(len(sd))

    def _keep(
        self, table: Table, summary: Summary, squares: Array, axes: Array, note_columns: bool = True
    ) -> None:
        n_rows, unit = summary.n_rows, self._unit(summary)
        spreads, freedom = summary.squares / unit**2, max(n_rows - 1, 1)
        total, k = spreads.sum(), self._count(squares, spreads.sum(), summary)
        self.sketch_ = (
            None if summary.scatter is not None else np.sqrt(squares)[:, None] * axes * unit
        )
        squares, axes = squares[:k], axes[:k]
        sums = axes @ np.where(spreads > 0, spreads, np.inf) ** -0.5
        self.components_ = axes * np.where(sums < 0, -1, 1)[:, None]
        self.explained_variance_, self.singular_values_ = squares / freedom, np.sqrt(squares)
        self.explained_variance_ratio_ = squares / (total or 1)
        others = min(n_rows, len(unit)) - k
        self.noise_variance_ = (
            max(total - squares.sum(), 0) / freedom / others if others > 0 else 0.0
        )
        self.summary_, self.mean_, self.scale_ = summary, summary.mean, unit
        self.n_components_, self.n_samples_, self.n_samples_seen_ = len(squares), n_rows, n_rows
        if note_columns:
            self._note_columns(table)
        self._solve_rotation()

    def _count(self, squares: Array, total: float, summary: Summary) -> int:
        if isinstance(self.n_components, Integral):
            return int(self.n_components)
        if self.n_components is None:
            return min(summary.n_rows, len(squares))
        if self.n_components == "mle":
            if summary.n_rows < len(summary.mean):
                raise ValueError("n_components='mle' needs at least as many rows as columns")
            return principal.minka_rank(squares / (summary.n_rows - 1), summary.n_rows)
        enough = np.searchsorted(np.cumsum(squares), self.n_components * total * (1 - 1e-12))
        return min(int(enough) + 1, len(squares))

    def _empty(self) -> Array:
        return self.explained_variance_ <= NO_VARIANCE * self.explained_variance_[0]

    def _warn_of_no_variance(self) -> None:
        if len(constant := np.flatnonzero(self.summary_.squares == 0)):
            names = listing(self._labels[d] for d in constant)
            warn(f"column {names} is constant, so it has no part in any component", DataWarning)
        if self._empty().any():
            rank = f"the data have rank {(~self._empty()).sum()}"
            warn(
                f"{rank}, so the last {self._empty().sum()} components have no variance",
                IdentificationWarning,
            )

    def _model_variances(self) -> tuple[Array, float]:
        """Along the axes and off them, kept above zero so that densities are finite."""
        least = 1e-15 * (self.explained_variance_[0] or 1)
        rest = max(self.noise_variance_, least)
        return np.maximum(self.explained_variance_, rest), rest

    def _model_matrix(self, power: int) -> Array:
        self._check_fitted()
        way_out = "use components_, explained_variance_ and noise_variance_"
        require_memory(3 * self.n_features_in_**2, "a matrix of all columns", way_out)
        lead, rest = self._model_variances()
        off = rest**power if self.n_components_ < self.n_features_in_ else 0
        matrix = (self.components_.T * (lead**power - off)) @ self.components_ + off * np.eye(
            len(self.mean_)
        )
        return matrix * np.outer(self.scale_, self.scale_) ** power
