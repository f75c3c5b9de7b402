"""Predictions of binary features: from labels alone, or from labels and some cells."""

from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from latentry.core import Array, Block, Linear
from latentry.data.devices import map_arrays
from latentry.data.labels import as_labels
from latentry.data.tables import Table
from latentry.estimators.base import check_number
from latentry.estimators.linear import LinearModel
from latentry.inference.closed_form import linear
from latentry.inference.closed_form.binary.families import Posterior

# Draws that fall beyond each limit of an interval, at least; and the widest level that allows.
TAIL_DRAWS = 50
WIDEST = 0.999
TABLE_CELLS = 2**19


class BinaryPrediction(LinearModel):
    """A cell is a mixture of normals, with a peak for each ``z``. Intervals are its quantiles."""

    def predict(self, X: Any = None, *, labels: Any = None) -> Any:
        """Each cell's expected value, given the labels and whichever cells of ``X`` are there.

        Unlike `impute`, it also replaces the observed cells. With no ``X`` there is a row for each
        row of ``labels``; a dict or a list of answers stands for one row.
        """
        table = self._predicted_table(X, labels)
        return table.like_source(self._map(table, self._expected, table.n_columns))

    def predict_interval(
        self, X: Any = None, level: float = 0.9, *, labels: Any = None
    ) -> tuple[Any, Any]:
        """The lower and the upper limit of a new measurement of each cell that `predict` gives."""
        return self._limits(self._predicted_table(X, labels), level, keep=False)

    def impute_interval(self, X: Any, level: float = 0.9, **side: Any) -> tuple[Any, Any]:
        """Copies of ``X`` with each missing cell at its lower and at its upper limit."""
        return self._limits(self._table(X, **side), level, keep=True)

    def _predicted_table(self, X: Any, labels: Any) -> Table:
        self._check_fitted()
        if X is None:
            if labels is None:
                raise ValueError("predict needs rows, labels or both")
            labels = self._one_row_or_many(labels)
            X = np.full((len(as_labels(labels)[0]), self.n_features_in_), np.nan)
            if self.columns_ is not None:
                index = labels.index if isinstance(labels, pd.DataFrame | pd.Series) else None
                X = pd.DataFrame(X, index, self.columns_)
        return self._table(X, labels=labels)

    def _one_row_or_many(self, labels: Any) -> Any:
        if getattr(self, "n_labels_", 0) <= 1 or np.ndim(labels) != 1:
            return labels
        if not isinstance(labels, pd.Series):
            return [labels]
        return labels if labels.name in self._component_names() else labels.to_frame().T

    def _expected(self, raw: Array, block: Block, q: Posterior) -> Array:
        return self.scaling_.restore(linear.predicted_mean(self.params_, q))

    def _limits(self, table: Table, level: float, keep: bool) -> tuple[Any, Any]:
        check_number("level", level, 1e-9, WIDEST)
        both = self._map(table, partial(self._ends, (1 - level) / 2, keep), 2 * table.n_columns)
        return table.like_source(both[:, : table.n_columns]), table.like_source(
            both[:, table.n_columns :]
        )

    def _ends(self, tail: float, keep: bool, raw: Array, block: Block, q: Posterior) -> Array:
        raw = raw[:, : self.n_features_in_]
        ends = np.zeros((2, *block.values.shape))
        rows = np.flatnonzero(np.isnan(raw).any(axis=1) | (not keep))
        ends[:, rows] = quantiles(self.params_, q, rows, tail)
        if keep:  # a copy is known wherever its twin is
            ends = np.where(True if block.observed is None else block.observed, block.values, ends)
        ends = np.sort(self.scaling_.restore(ends), axis=0)  # a copy's scale may be negative
        return np.hstack([*(np.where(np.isnan(raw), ends, raw) if keep else ends)])


def quantiles(params: Linear, q: Posterior, rows: Array, tail: float) -> Array:
    """(2, len(rows), D) limits. Every row uses one evenly spread set of draws, so they repeat."""
    n_columns, n_features = params.loadings.shape
    size = 2 ** max(10, int(np.ceil(np.log2(TAIL_DRAWS / tail))))
    uniforms = _spread_evenly(size, n_features + 2)
    noise = (np.sqrt(params.noise)[:, None] * ndtri(uniforms[:, 0])).astype(np.float32)
    loadings, position = params.loadings.astype(np.float32), tail * size - 0.5
    below, share = int(position), position % 1
    ends, step = np.empty((2, len(rows), n_columns)), max(1, TABLE_CELLS // noise.size)
    for start in range(0, len(rows), step):
        some = map_arrays(lambda array, chosen=rows[start : start + step]: array[..., chosen], q)  # type: ignore[misc]
        cells = loadings @ np.ascontiguousarray(some.at(uniforms[:, 1:, None]).T, np.float32)
        cells += noise
        cells.sort()
        for end, ordered in zip(ends, (cells, cells[..., ::-1]), strict=True):
            end[start : start + step] = ordered[..., below : below + 2] @ [1 - share, share]
    return ends + params.mean


@cache
def _spread_evenly(size: int, width: int) -> Array:
    """Sobol points, each at the middle of its one of ``size`` intervals."""
    from scipy.stats import qmc

    points = qmc.Sobol(width, seed=0).random(size)
    return (np.floor(points * size) + 0.5) / size
