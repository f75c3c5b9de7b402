"""Fill the gaps of a table, with no settings to choose."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import ndtri

from latentry.core import Array, ConvergenceWarning, Linear, listing, warn
from latentry.data.domains import Domains
from latentry.data.limits import require_memory
from latentry.data.scaling import Scaling
from latentry.data.tables import Table, as_table
from latentry.data.threads import in_parallel, single_threaded
from latentry.estimators.anomalies import Anomalies
from latentry.estimators.base import Transformer, check_count, check_number
from latentry.estimators.fitting import _warn_of_set_aside
from latentry.estimators.progress import progress_line
from latentry.inference.imputation import blending, bootstrap, ensemble

# Standardised values of new rows stop here, so that their squares stay finite.
FARTHEST = 1e12


class Imputer(Anomalies, Transformer):
    """Fill missing cells from a blend of factor models that it chooses and weighs itself.

    It hides some observed cells, fits factor models and mixtures of them to the raw and to the
    log-warped columns, and weighs them, column by column, by their errors on the hidden cells.
    Those errors also set the width of its intervals.

    Parameters
    ----------
    bounds : pair, or dict of pairs by column, optional
        ``(low, high)`` for the filled values, with None for an open end. A column not named keeps
        the bounds that its values suggest: none below zero if it has no negative value, and
        within its range if it is a rating scale.
    max_iter : int
        The most EM iterations for any one model.
    progress : bool, optional
        Whether to show progress; by default, for a long fit on a terminal.
    random_state : int, Generator or None

    Attributes
    ----------
    bounds_ : DataFrame
        ``lower`` and ``upper`` for each column.
    levels_ : dict
        The values of each column that was taken for a rating scale.
    weights_ : DataFrame
        Columns by models: each model's weight in the blend.
    converged_ : bool
    n_iter_ : int

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> wine = load_wine(as_frame=True).data
    >>> wine.loc[:9, "alcohol"] = None
    >>> imputer = Imputer().fit(wine)
    >>> int(imputer.impute(wine).isna().sum().sum())
    0
    >>> lower, upper = imputer.impute_interval(wine, level=0.9)
    >>> len(imputer.impute_multiple(wine, m=5))
    5
    """

    def __init__(
        self,
        *,
        bounds: Any = None,
        max_iter: int = 300,
        progress: bool | None = None,
        random_state: Any = 0,
    ) -> None:
        self.bounds = bounds
        self.max_iter = max_iter
        self.progress = progress
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to rows in which NaN marks a missing cell. ``y`` is ignored."""
        check_count("max_iter", self.max_iter)
        table = as_table(X)
        with single_threaded(), progress_line("Imputer", self.progress) as show:
            scaling, raw = _scaling(table), self._dense(table)
            domains = Domains.of(raw).within(self.bounds, table.labels.tolist())
            rows, rng = _standardised(scaling, raw), bootstrap.streams(1, self.random_state)[0]
            self.ensemble_ = ensemble.fit(rows, self.max_iter, rng, show)
        self.scaling_, self.domains_, self.n_samples_ = scaling, domains, len(raw)
        self.converged_, self.n_iter_ = self.ensemble_.converged, self.ensemble_.n_iter
        self._note_columns(table)
        if not self.converged_:
            message = f"Imputer had not converged after {self.max_iter} iterations"
            warn(f"{message}; raise max_iter", ConvergenceWarning)
        return self

    def transform(self, X: Any) -> Array:
        """``X`` as an array with each missing cell at its expected value."""
        return self._expected(self._new_rows(X))

    def impute(self, X: Any) -> Any:
        """The same, as the kind of table that ``X`` is."""
        table = self._new_rows(X)
        return table.like_source(self._expected(table))

    def impute_interval(self, X: Any, level: float = 0.9) -> tuple[Any, Any]:
        """Copies of ``X`` with each missing cell at its lower and at its upper limit."""
        check_number("level", level, 1e-9, 1 - 1e-12)
        table, score = self._new_rows(X), float(ndtri((1 + level) / 2))
        low, high = (blending.quantile_at(self.ensemble_.quantiles, s) for s in (-score, score))
        # An interval holds the expected value, however skewed the errors.
        reaches = [np.minimum(low, 0), np.maximum(high, 0)]
        both = table.map(partial(self._at, reaches), 2 * table.n_columns)
        lower, upper = both[:, : table.n_columns], both[:, table.n_columns :]
        return table.like_source(lower), table.like_source(upper)

    def impute_multiple(self, X: Any, m: int = 20, random_state: Any = None) -> list[Any]:
        """``m`` copies of ``X`` with their gaps drawn at random, for `latentry.pool`.

        Each copy has its own parameters, so the copies differ by all that is not known. Draws of
        a rating scale are among its levels. The seed defaults to the estimator's.
        """
        check_count("m", m)
        table = self._new_rows(X)
        raw = self._dense(table)
        require_memory(m * raw.size, f"{m} copies of the table", "make them in turn with samplers")
        rows = _standardised(self.scaling_, raw)
        draws = list(self._draws(rows, m, random_state))
        with single_threaded():
            copies = list(in_parallel(partial(self._drawn, raw, rows), draws))
        return [table.like_source(copy) for copy in copies]

    def samplers(self, X: Any, m: int = 20, random_state: Any = None) -> Iterator[Callable]:
        """A function for each of those copies, for tables or copies that do not fit in memory.

        Each keeps its own parameters, and fills whatever block of rows it is given. ``X`` is the
        table of the fit.
        """

        def fill(draw: ensemble.Draw, block: Any) -> Any:
            table = self._new_rows(block)
            raw = self._dense(table)
            return table.like_source(self._drawn(raw, _standardised(self.scaling_, raw), draw))

        raw = self._dense(self._new_rows(X))
        draws = self._draws(_standardised(self.scaling_, raw), m, random_state)
        return (partial(fill, draw) for draw in draws)

    @property
    def bounds_(self) -> pd.DataFrame:
        ends = {"lower": self.domains_.lower, "upper": self.domains_.upper}
        return pd.DataFrame(ends, index=self._labels)

    @property
    def levels_(self) -> dict[Any, Array]:
        return {self._labels[j]: levels for j, levels in self.domains_.levels.items()}

    @property
    def weights_(self) -> pd.DataFrame:
        names = [member.name for member in self.ensemble_.members]
        weights = pd.DataFrame(self.ensemble_.weights[:, self.scaling_.source], names, self._labels)
        return weights.groupby(level=0, sort=False).sum().T

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """The columns' own names."""
        names = super().get_feature_names_out(input_features)
        return names if input_features is None else np.array(input_features, dtype=object)

    def _component_names(self) -> list[Any]:
        return list(getattr(self, "feature_names_in_", [f"x{j}" for j in range(len(self._labels))]))

    def _draws(self, rows: Array, m: int, random_state: Any) -> Iterator[ensemble.Draw]:
        check_count("m", m)
        streams = bootstrap.streams(m, random_state, self.random_state)
        return self.ensemble_.draws(rows, self.n_samples_, streams)

    def _drawn(self, raw: Array, rows: Array, draw: ensemble.Draw) -> Array:
        return self._restore(raw, rows, draw(rows), self.domains_.snap)

    def _expected(self, table: Table) -> Array:
        return table.map(partial(self._at, [np.zeros(len(self.scaling_.kept))]), table.n_columns)

    def _at(self, reaches: list[Array], raw: Array) -> Array:
        """Side by side, the rows with their gaps so many standard deviations from their means."""
        rows = _standardised(self.scaling_, raw)
        mean, variance = self.ensemble_.moments(rows)
        columns = ensemble.gap_columns(rows)
        fills = [mean + reach[columns] * np.sqrt(variance) for reach in reaches]
        filled = [self._restore(raw, rows, fill, self.domains_.clip) for fill in fills]
        if len(filled) == 2:  # a copy with the opposite sign has its twin's limits swapped
            filled = [np.minimum(*filled), np.maximum(*filled)]
        return np.hstack(filled)

    def _as_gaussian(self) -> Linear:
        return self.ensemble_.members[self.ensemble_.warp is not None].models[0].as_factors()

    def _modelled(self, raw: Array) -> Array:
        rows, warp = _standardised(self.scaling_, raw), self.ensemble_.warp
        return rows if warp is None else warp.apply(rows)

    def _restore(
        self, raw: Array, rows: Array, values: Array, confine: Callable[[Array, Array], Array]
    ) -> Array:
        """``raw`` with its gaps filled, given ``values`` for those of its standardised rows."""
        scaling, rows, filled = self.scaling_, rows.copy(), np.array(raw, np.float64, order="C")
        rows.put(np.flatnonzero(rows != rows), values)
        places, columns = np.divmod(np.flatnonzero(filled != filled), filled.shape[1])
        guesses = rows[places, scaling.source[columns]] * scaling.scale[columns]
        filled[places, columns] = confine(guesses + scaling.center[columns], columns)
        return filled


def _scaling(table: Table) -> Scaling:
    summary = table.summary()
    if summary.n_rows < 2:
        raise ValueError("cannot fit 1 sample: a model needs at least 2 rows")
    if not summary.counts.all():
        empty = listing(table.labels[summary.counts == 0])
        raise ValueError(f"nothing is observed in column {empty}")
    if not summary.squares.any():
        raise ValueError("every column is constant, so there is nothing to model")
    scaling = Scaling.of(summary).merging_copies(summary, table.rows)
    _warn_of_set_aside(scaling, table.labels)
    return scaling


def _standardised(scaling: Scaling, raw: Array) -> Array:
    return np.ascontiguousarray(np.clip(bootstrap.standardised(scaling, raw), -FARTHEST, FARTHEST))
