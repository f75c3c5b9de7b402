"""One estimator fitted at many sizes, and what is compared between them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils import _safe_indexing

from latentry.core import Array, Scatter
from latentry.data.tables import as_table
from latentry.estimators.covariance import CovarianceTable
from latentry.estimators.factor_model import FactorModel
from latentry.estimators.pca import PCA
from latentry.inference import statistics

# Up to this many columns, the fits of a Gaussian model share one scatter matrix.
SHARED_COLUMNS = 2000


@dataclass
class Candidates:
    """Fits are made on demand and kept. Their warnings are held back until one is chosen."""

    estimator: Any
    X: Any
    side: dict[str, Any]
    fits: dict[int, tuple[Any, list[warnings.WarningMessage]]] = field(default_factory=dict)
    scatter: Scatter | None = None  # standardised, where it stands for the rows
    log_volume: float = 0.0  # what standardising adds to the log-likelihood

    def __post_init__(self) -> None:
        self.kind = type(self.estimator).__name__
        arguments = self.estimator.get_params(deep=False)
        self.size = "n_clusters" if "n_clusters" in arguments else "n_components"
        if self.size not in arguments:
            raise TypeError(f"{self.kind} has no number of components to select")
        # A rotation changes no likelihood, so only the chosen fit is rotated.
        self.rotation = arguments.get("rotation")
        self.template = clone(self.estimator)
        if self.rotation is not None:
            self.template._check_rotation()
            self.template.rotation = None
        self.table = None if self.kind == "MatrixFactorization" else as_table(self.X)

    @property
    def most(self) -> float:
        """The largest size that the data can identify."""
        if self.table is None or self.kind in ("SparseCoding", "BinaryFeatures"):
            return np.inf
        n_rows, d = self.table.rows.n_rows, self.table.n_columns
        if self.size == "n_clusters" or self.kind == "KernelPCA":
            return max(n_rows // 3, 1)
        by_columns = d if self.kind in ("ICA", "FastICA", "VAE") else d - 1
        if self.kind == "FactorAnalysis":  # Ledermann's bound
            by_columns = int((2 * d + 1 - np.sqrt(8 * d + 1)) / 2)
        return max(min(by_columns, n_rows - 2), 1)

    def share_scatter(self) -> None:
        """Read complete rows once for all sizes, after which nothing depends on the rows."""
        table, model = self.table, self.template
        if table is None or not isinstance(model, FactorModel) or self.side:
            return
        plain = model.engine == "em" and model.accelerate and model.device is None
        if not plain or table.n_columns > min(SHARED_COLUMNS, max(table.rows.n_rows, 100)):
            return
        summary = table.summary(scatter=True)
        if summary.scatter is None or not summary.squares.any():
            return
        scaling = model._scaling(summary, table)
        if not len(scaling.copies):
            self.X = CovarianceTable(
                table.source, table.rows, table.n_columns, table.names, known=summary
            )
            self.scatter = scaling.scatter(summary)
            self.log_volume = summary.n_rows * scaling.log_volume(None)

    def at(self, k: int) -> Any:
        if k not in self.fits:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                self.fits[k] = self._sized(self.template, k).fit(self.X, **self.side), caught
        return self.fits[k][0]

    def chosen(self, k: int) -> Any:
        """The fit as the caller asked for it, with its warnings."""
        fit = self.at(k)
        for caught in self.fits[k][1]:
            warnings.warn_explicit(caught.message, caught.category, caught.filename, caught.lineno)
        return fit if self.rotation is None else fit.rotate(self.rotation)

    def criteria(self, k: int) -> dict[str, Any]:
        """The likelihood at a size, with its parameters, AIC and BIC."""
        if self.kind in ("PCA", "FastICA"):
            fit = self.at(k) if self.kind == "PCA" else self._quietly(PCA(k), self.X, {})
            d, n_rows = fit.n_features_in_, fit.n_samples_
            total = fit.score(self.X) * n_rows
            count = min(statistics.n_covariance_parameters(d, k, True), d * (d + 1) // 2)
        else:
            fit = self.at(k)
            if not hasattr(fit, "log_likelihood_"):
                raise ValueError(f"{self.kind} has no likelihood; select with by='parallel'")
            n_rows = fit.n_samples_ if self.table is None else self.table.rows.n_rows
            total = fit.log_likelihood_
            count = fit._counted_parameters if isinstance(fit, FactorModel) else fit.n_parameters_
        criteria = statistics.information_criteria(total, count, n_rows)
        return {"log_likelihood": total, "npar": count, **criteria}

    def held_out(
        self,
        sizes: Sequence[int],
        folds: Sequence[tuple[Array, Array]],
        show: Callable[[str], None],
    ) -> Array:
        """(sizes, rows): each row's score under the fits that did not see it."""
        # FastICA keeps the leading principal axes, and its sources are a rotation of them.
        model = PCA() if self.kind == "FastICA" else self.template
        if self.table is not None and not hasattr(model, "score_samples"):
            raise ValueError(f"{self.kind} has no likelihood; select with by='parallel'")
        scores = []
        for train, test in folds:
            show(f"fold {len(scores) + 1}")
            seen, unseen = self._part(train), self._part(test)
            fits = (self._quietly(self._sized(model, k), *seen) for k in sizes)
            scores.append([self._row_scores(fit, *unseen) for fit in fits])
        return np.hstack(scores)

    def kernel_spectrum(self, k: int, values: Array) -> Array:
        return self._quietly(self._sized(self.template, k), values, {}).eigenvalues_

    def rows(self) -> Any:
        """The data in memory, as a frame or an array that rows can be picked from."""
        if self.table is None:
            if isinstance(self.X, pd.DataFrame):
                return self.X
            raise TypeError("to cross-validate ratings, pass them as a pandas frame")
        if self.table.values is None:
            raise TypeError("this criterion takes rows that are in memory; use by='bic'")
        return pd.DataFrame(self.table.values, columns=self.table.names, copy=False)

    def _part(self, rows: Array) -> tuple[Any, dict[str, Any]]:
        side = {
            name: _safe_indexing(value, rows) if np.ndim(value) else value
            for name, value in self.side.items()
        }
        part = self.rows().iloc[rows]
        return part.set_axis(self.X.index[rows]) if isinstance(self.X, pd.DataFrame) else part, side

    def _row_scores(self, fit: Any, rows: Any, side: dict[str, Any]) -> Array:
        if self.table is not None:
            return np.asarray(fit.score_samples(rows, **side))
        users, items, ratings = (rows[side.get(role, role)] for role in ("user", "item", "rating"))
        return -((np.asarray(fit.predict(users, items)) - ratings.to_numpy()) ** 2)

    def _sized(self, model: Any, k: int) -> Any:
        sized = clone(model)
        setattr(sized, self.size, k)
        return sized

    @staticmethod
    def _quietly(model: Any, X: Any, side: dict[str, Any]) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return model.fit(X, **side)
