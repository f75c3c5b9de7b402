"""Test an imputer on the user's own table, by hiding cells whose values are known."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from latentry.core import Array
from latentry.data.tables import as_table
from latentry.estimators.base import check_count, check_number

# Rounds of hiding go on until a column has had about this many cells hidden.
ENOUGH_CELLS, MOST_ROUNDS = 200, 10


@dataclass(frozen=True)
class Diagnosis:
    """How well hidden cells were recovered.

    ``table`` has a row for each column: the share ``missing``; the number ``hidden``; their
    ``rmse``; ``relative_rmse``, which is that over the error of filling with the column's mean;
    and the ``coverage`` and mean ``width`` of the intervals. ``cells`` lists every hidden cell.
    """

    table: pd.DataFrame
    cells: pd.DataFrame
    level: float

    @property
    def relative_rmse(self) -> float:
        """Over all hidden cells: 0 is perfect, and 1 is no better than the mean."""
        known = self.table.dropna(subset="relative_rmse")
        return float(
            np.sqrt((known.relative_rmse**2 * known.hidden).sum() / max(known.hidden.sum(), 1))
        )

    @property
    def coverage(self) -> float:
        return float(self.cells.covered.mean())

    def plot(self, ax: Any = None) -> Any:
        """Each column's error and coverage."""
        from latentry.analysis.plot.missing import imputation_errors

        return imputation_errors(self, ax=ax)

    def __repr__(self) -> str:
        return (
            f"{self.table.to_string(float_format='{:.3g}'.format)}\n"
            f"On {len(self.cells):,} hidden cells the error is {self.relative_rmse:.2f} of the "
            f"mean's, and {self.level:.0%} intervals cover {self.coverage:.1%}."
        )


def diagnose(
    estimator: Any,
    X: Any,
    *,
    hide: float = 0.1,
    level: float = 0.9,
    rounds: int | None = None,
    random_state: Any = 0,
) -> Diagnosis:
    """Hide observed cells, refit a copy of ``estimator`` without them, and compare.

    Parameters
    ----------
    estimator : an `Imputer`, or any model with ``impute`` and ``impute_interval``
        Fitted or not; it is not changed.
    X : array or frame
    hide : float
        The share of each column's observed cells that a round hides.
    level : float
        Of the intervals.
    rounds : int, optional
        Each hides other cells. By default there are more for a short table.
    random_state : int, Generator or None

    Examples
    --------
    >>> import latentry as lt
    >>> from sklearn.datasets import load_iris
    >>> diagnose(lt.Imputer(), load_iris().data, rounds=2).relative_rmse < 0.6
    True
    """
    if not hasattr(estimator, "impute_interval"):
        raise TypeError(f"diagnose takes an estimator that imputes, not {type(estimator).__name__}")
    check_number("hide", hide, 1e-6, 0.5)
    check_count("rounds", rounds, optional=True)
    table = as_table(X)
    summary = table.summary()
    values = np.array(table.rows.sample(summary.n_rows), np.float64)
    if rounds is None:
        needed = ENOUGH_CELLS / max(hide * np.median(summary.counts), 1)
        rounds = int(np.clip(np.ceil(needed), 1, min(MOST_ROUNDS, 1 / hide)))
    # Each column's observed cells get a random order, and a round takes the next few.
    keys = np.where(values == values, np.random.default_rng(random_state).random(values.shape), 2)
    ranks, each = keys.argsort(axis=0).argsort(axis=0), np.ceil(hide * summary.counts)
    eligible = (values == values) & (summary.counts > 2)
    if not eligible.any():
        raise ValueError("no column has the 3 observed cells that it takes to hide one")
    found = []
    for turn in range(rounds):
        hidden = eligible & ((ranks - turn * each) % np.maximum(summary.counts, 1) < each)
        with warnings.catch_warnings():
            if turn:  # the first round has given them
                warnings.simplefilter("ignore", UserWarning)
            found.append(_round(clone(estimator), values, table.names, hidden, level))
    cells = pd.concat(found, ignore_index=True)
    by_column = _by_column(cells, table.n_columns)
    by_column.insert(0, "missing", 1 - summary.counts / summary.n_rows)
    cells["column"] = table.labels[cells.column]
    return Diagnosis(by_column.set_axis(table.labels.tolist()), cells.drop(columns="mean"), level)


def _round(model: Any, values: Array, names: Any, hidden: Array, level: float) -> pd.DataFrame:
    shown = np.where(hidden, np.nan, values)
    given = shown if names is None else pd.DataFrame(shown, columns=names)
    model.fit(given)
    answers = (model.impute(given), *model.impute_interval(given, level))
    imputed, lower, upper = (np.asarray(answer)[hidden] for answer in answers)
    (rows, columns), truth = np.nonzero(hidden), values[hidden]
    cells = {"row": rows, "column": columns, "truth": truth, "imputed": imputed}
    cells |= {"lower": lower, "upper": upper, "covered": (lower <= truth) & (truth <= upper)}
    return pd.DataFrame(cells | {"mean": np.nanmean(shown, axis=0)[columns]})


def _by_column(cells: pd.DataFrame, n_columns: int) -> pd.DataFrame:
    def mean(values: pd.Series) -> pd.Series:
        return values.groupby(cells.column).mean().reindex(range(n_columns))

    rmse, baseline = (mean((cells[name] - cells.truth) ** 2) ** 0.5 for name in ("imputed", "mean"))
    varies = cells.truth.groupby(cells.column).nunique().reindex(range(n_columns)) > 1
    return pd.DataFrame(
        {
            "hidden": np.bincount(cells.column, minlength=n_columns),
            "rmse": rmse,
            "relative_rmse": rmse / baseline.where(varies),
            "coverage": mean(cells.covered),
            "width": mean(cells.upper - cells.lower),
        }
    )
