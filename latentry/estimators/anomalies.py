"""Anomaly scores, for any estimator that can say what its rows' means and covariances are."""

from abc import abstractmethod
from typing import Any

import numpy as np
import pandas as pd

from latentry.core import Array, Linear
from latentry.data.rows import ArrayRows, block_rows
from latentry.data.scaling import Scaling
from latentry.data.tables import Table
from latentry.data.threads import single_threaded
from latentry.estimators.base import Estimator, check_number
from latentry.inference import outliers


class Anomalies(Estimator):
    scaling_: Scaling

    @abstractmethod
    def _as_gaussian(self) -> Linear:
        """The model's first two moments, as a factor model with a standard normal ``z``."""

    @abstractmethod
    def _modelled(self, raw: Array) -> Array:
        """Raw rows on the scale of `_as_gaussian`, with NaN in their gaps."""

    def _typical_rows(self, like: Array) -> Array | None:
        """Rows from the model with the gaps of ``like``; None if the model is Gaussian."""
        return None

    def anomalies(self, X: Any, level: float = 0.01) -> pd.DataFrame:
        """How unusual each row is, judged on its observed cells alone.

        Returns
        -------
        DataFrame
            ``p_value``: the chance that a row from the model, with the same gaps, lies farther
            out. ``distance``: the squared Mahalanobis distance. ``n_observed``. ``cells``: where
            ``p_value < level``, the columns that put the row there, worst first.
        """
        check_number("level", level, 0, 1)
        table = self._new_rows(X)
        params, rows = self._as_gaussian(), self._modelled(self._dense(table))
        squares, counts = _distances(params, rows)[:, 0], (rows == rows).sum(axis=1)
        tails = outliers.tail(squares, counts)
        if counts.any() and (typical := self._typical_rows(rows[counts > 0])) is not None:
            drawn = outliers.tail(_distances(params, typical)[:, 0], (typical == typical).sum(1))
            tails = outliers.recalibrated(tails, drawn)
        names = [self._labels[j] for j in self.scaling_.kept]
        cells: list[tuple[Any, ...]] = [()] * len(rows)
        flagged = np.flatnonzero(tails < level)
        with single_threaded():
            for part in np.array_split(flagged, len(flagged) // _block_rows(params) + 1):
                for i, columns in zip(part, outliers.blame(params, rows[part], level), strict=True):
                    cells[i] = tuple(names[j] for j in columns)
        found = {"p_value": tails, "distance": squares, "n_observed": counts, "cells": cells}
        return pd.DataFrame(found, _index_of(table))

    def cell_scores(self, X: Any) -> Any:
        """Each observed cell's distance from what the rest of its row predicts, as a z-score."""
        table = self._new_rows(X)
        raw = self._dense(table)
        scores = _distances(self._as_gaussian(), self._modelled(raw))[:, 1:]
        scores = np.nan_to_num(scores[:, self.scaling_.source]) * np.sign(self.scaling_.scale)
        return table.like_source(np.where(raw == raw, scores, np.nan))


def _block_rows(params: Linear) -> int:
    return block_rows(max(params.loadings.shape[1] ** 2 // 2, len(params.mean)))


def _distances(params: Linear, rows: Array) -> Array:
    """A row's distance, then its cells' scores."""
    blocks = ArrayRows.of(rows, _block_rows(params))
    width = 1 + rows.shape[1]
    return blocks.map(lambda block: np.column_stack(outliers.distances(params, block)), width)


def _index_of(table: Table) -> Any:
    return table.source.index if isinstance(table.source, pd.DataFrame) else None
