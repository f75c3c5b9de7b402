"""One estimator fitted at many sizes, and what is compared between them."""

import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import _safe_indexing

from latentry.core import Array
from latentry.data.scaling import Scaling
from latentry.data.summary import Summary
from latentry.data.tables import Table, as_table
from latentry.estimators.covariance import CovarianceTable
from latentry.estimators.factor_model import KEPT_CELLS, FactorModel
from latentry.estimators.ppca import PPCA
from latentry.inference import statistics
from latentry.inference.screening import screen
from latentry.methods.rotation import Rotation

# Up to this many columns, the fits of a Gaussian model share one scatter matrix.
SHARED_COLUMNS = 2000
# The tolerance, in nats a row, of a fit that only has to rule a size out.
ROUGH = 1e-3
# These keep the leading principal axes, so PPCA's likelihood tells how many there are.
LIKE_PPCA = ("PCA", "FastICA", "RobustPCA")


class Candidates:
    """Fits are made on demand and kept. Their warnings are held back until one is chosen."""

    def __init__(self, estimator: Any, X: Any, side: dict[str, Any]) -> None:
        self.kind, self.X, self.side = type(estimator).__name__, X, side
        self.model, self.arguments = type(estimator), estimator.get_params(deep=False)
        self.size = "n_clusters" if "n_clusters" in self.arguments else "n_components"
        if self.size not in self.arguments:
            raise TypeError(f"{self.kind} has no number of components to select")
        self.asked = self.model, self.arguments, X
        self.fits: dict[int, tuple[Any, list[warnings.WarningMessage]]] = {}
        self._read: tuple[Summary, Scaling] | None = None
        # A rotation changes no likelihood, so only the chosen fit is rotated.
        if (rotation := self.arguments.get("rotation")) is not None:
            Rotation.of(rotation)
            self.arguments = {**self.arguments, "rotation": None}
        if self.arguments.get("checkpoint") is not None:
            raise ValueError("a checkpoint holds one fit, so select cannot use it")
        self.table = None if self.kind == "MatrixFactorization" else as_table(X)
        if self.kind == "RobustPCA" and self.table is not None:
            errors = np.asarray(_quietly(self.sized(None), X, side).sparse_)
            self.X = pd.DataFrame(self.table.values - errors, columns=self.table.names)
            self.table = as_table(self.X)
        if self.kind in LIKE_PPCA:
            self.model, self.arguments = PPCA, {"scale": self.arguments.get("scale", False)}
        self.n_columns = 0 if self.table is None else self.table.n_columns  # that are modelled
        if self.table is not None and issubclass(self.model, FactorModel):
            self._read_once(self.table)

    @property
    def most(self) -> float:
        """The largest size that the data can identify."""
        if self.table is None or self.kind in ("SparseCoding", "BinaryFeatures"):
            return np.inf
        n_rows, d = self.table.rows.n_rows, self.n_columns
        if self.size == "n_clusters" or self.kind == "KernelPCA":
            return max(n_rows // 3, 1)
        by_columns = d if self.kind in ("ICA", "FastICA", "VAE") else d - 1
        if self.kind == "FactorAnalysis" and not self.arguments["views"]:  # Ledermann's bound
            by_columns = int((2 * d + 1 - np.sqrt(8 * d + 1)) / 2)
        return max(min(by_columns, n_rows - 2), 1)

    def sized(self, k: int | None, **changes: Any) -> Any:
        return self.model(**deepcopy(self.arguments) | {self.size: k} | changes)

    def floors(self, sizes: list[int], by: str) -> Array:
        """For each size, a value that the criterion is unlikely to go below, found cheaply.

        A size that is ruled out may be fitted much later, so this also frees the fits from the
        caller's rows, which could change by then. Where it cannot, it rules out nothing.
        """
        table, ks, d = self.table, np.array(sizes), self.n_columns
        if table is None or self._read is None or sizes[-1] >= d:
            return np.full(len(sizes), -np.inf)
        (summary, scaling), n = self._read, table.rows.n_rows
        if summary.scatter is not None and not len(scaling.copies):
            shared = self.model is PPCA
            self.X = CovarianceTable(
                table.source, table.rows, table.n_columns, table.names, known=summary
            )
            heights = screen(scaling.scatter(summary), ks, shared)[1] - n * scaling.log_volume(None)
            counts = statistics.n_covariance_parameters(d, ks, 1 if shared else d)
        elif table.values is not None and table.values.size <= KEPT_CELLS:
            self.X = pd.DataFrame(table.values, columns=table.names, copy=True)
            self.X = self.X.to_numpy() if table.names is None else self.X
            rough = [_quietly(self.sized(k, n_init=1, tol=ROUGH), self.X, {}) for k in sizes]
            heights = np.array([fit.log_likelihood_ + ROUGH * n for fit in rough])
            counts = np.array([fit._counted_parameters for fit in rough])
        else:
            return np.full(len(sizes), -np.inf)
        ceilings = heights + d + 0.01 * n  # for a better optimum elsewhere
        return statistics.information_criteria(ceilings, counts, n)[by]

    def _read_once(self, table: Table) -> None:
        """For a Gaussian model fitted by EM, the pass over the rows that all sizes share."""
        model, d = self.sized(1), table.n_columns
        plain = model.engine == "em" and model.accelerate and model.device is None
        plain = plain and not self.side and not self.arguments.get("views")
        summary = table.summary(
            scatter=plain and d <= min(SHARED_COLUMNS, max(table.rows.n_rows, 100))
        )
        self.n_columns = int(np.count_nonzero(summary.squares))
        if plain and self.n_columns:
            scaling = model._scaling(summary, table)
            self._read, self.n_columns = (summary, scaling), len(scaling.kept)

    def at(self, k: int) -> Any:
        if k not in self.fits:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                self.fits[k] = self.sized(k).fit(self.X, **self.side), caught
        return self.fits[k][0]

    def chosen(self, k: int) -> Any:
        """The fit as the caller asked for it, with its warnings."""
        model, arguments, X = self.asked
        if model is not self.model:
            return model(**deepcopy(arguments) | {self.size: k}).fit(X, **self.side)
        fit, rotation = self.at(k), arguments.get("rotation")
        for caught in self.fits[k][1]:
            warnings.warn_explicit(caught.message, caught.category, caught.filename, caught.lineno)
        return fit if rotation is None else fit.rotate(rotation)

    def criteria(self, k: int) -> dict[str, Any]:
        """The likelihood at a size, with its parameters, AIC and BIC."""
        fit = self.at(k)
        self._require(fit, "log_likelihood_")
        n_rows = fit.n_samples_ if self.table is None else self.table.rows.n_rows
        count = fit._counted_parameters if isinstance(fit, FactorModel) else fit.n_parameters_
        criteria = statistics.information_criteria(fit.log_likelihood_, count, n_rows)
        return {"log_likelihood": fit.log_likelihood_, "npar": count, **criteria}

    def held_out(
        self,
        sizes: Sequence[int],
        folds: Sequence[tuple[Array, Array]],
        show: Callable[[str], None],
    ) -> Array:
        """(sizes, rows): each row's score under the fits that did not see it."""
        self._require(self.model, "predict" if self.table is None else "score_samples")
        scores: list[Any] = []
        # Restarts mostly find better ways to overfit, which held-out rows do not reward.
        quick = {"n_init": self.arguments.get("n_init") or 1} if self._read else {}
        for train, test in folds:
            show(f"fold {len(scores) + 1}")
            seen, unseen = self._part(train), self._part(test)
            scores.append(
                [self._row_scores(_quietly(self.sized(k, **quick), *seen), *unseen) for k in sizes]
            )
        return np.hstack(scores)

    def kernel_spectrum(self, k: int, values: Array) -> Array:
        return _quietly(self.sized(k), values, {}).eigenvalues_

    def rows(self) -> pd.DataFrame:
        """The data as a frame that rows can be picked from."""
        if isinstance(self.X, pd.DataFrame):
            return self.X
        if self.table is None or self.table.values is None:
            raise TypeError("cross-validation takes rows in memory, and ratings as a pandas frame")
        return pd.DataFrame(self.table.values, columns=self.table.names, copy=False)

    def _require(self, model: Any, attribute: str) -> None:
        if not hasattr(model, attribute):
            raise ValueError(f"{self.kind} has no likelihood; select with by='parallel'")

    def _part(self, rows: Array) -> tuple[Any, dict[str, Any]]:
        side = {
            name: _safe_indexing(value, rows) if np.ndim(value) else value
            for name, value in self.side.items()
        }
        part = self.rows().iloc[rows]
        return part if isinstance(self.X, pd.DataFrame) else part.to_numpy(), side

    def _row_scores(self, fit: Any, rows: Any, side: dict[str, Any]) -> Array:
        if self.table is not None:
            return np.asarray(fit.score_samples(rows, **side))
        users, items, ratings = (rows[side.get(role, role)] for role in ("user", "item", "rating"))
        return -((np.asarray(fit.predict(users, items)) - ratings.to_numpy()) ** 2)


def _quietly(model: Any, X: Any, side: dict[str, Any]) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return model.fit(X, **side)
