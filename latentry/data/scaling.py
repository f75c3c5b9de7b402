"""Between the user's columns and the standardised ones that every model is fitted on."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from latentry.core import Array, Block, Linear, Rows, Scatter, stored
from latentry.data.summary import Summary, zero_gaps

# Standardised values this close, in every row, belong to copies of one column.
COPY_TOLERANCE = 1e-9


@stored("scaling")
@dataclass(frozen=True)
class Scaling:
    """Column ``d`` is ``center[d] + scale[d] * modelled[source[d]]``.

    A constant column has a scale of zero, and a copy has its twin's source. Neither is modelled,
    as either would make the likelihood infinite.
    """

    center: Array  # (D,)
    scale: Array  # (D,)
    source: Array  # (D,) positions among the modelled columns
    kept: Array  # the user's column behind each modelled one

    @classmethod
    def of(cls, summary: Summary, groups: Array | None = None) -> Scaling:
        """Unit variance for each column, or on average within each of the numbered ``groups``."""
        varies = summary.squares > 0
        variance = summary.variance
        if groups is not None:
            sizes = np.maximum(np.bincount(groups, varies), 1)
            variance = varies * (np.bincount(groups, variance) / sizes)[groups]
        source = np.maximum(np.cumsum(varies) - 1, 0)
        return cls(summary.mean, np.sqrt(variance), source, np.flatnonzero(varies))

    @property
    def constants(self) -> Array:
        return np.flatnonzero(self.scale == 0)

    @property
    def copies(self) -> Array:
        return np.flatnonzero(
            (self.scale != 0) & (self.kept[self.source] != np.arange(len(self.scale)))
        )

    def merging_copies(self, summary: Summary, rows: Rows) -> Scaling:
        """Also set aside each column that repeats an earlier one, in any units."""
        probes = summary.probe[0, self.kept] / self.scale[self.kept]
        order = np.argsort(np.abs(probes), kind="stable")
        apart = np.diff(np.abs(probes[order])) > COPY_TOLERANCE * np.sqrt(summary.n_rows)
        if apart.all():
            return self
        runs = np.concatenate([[0], np.cumsum(apart)])
        first = np.minimum.reduceat(order, np.flatnonzero(np.concatenate([[True], apart])))[runs]
        copy, twin = order[first != order], first[first != order]
        sign = np.where(probes[copy] * probes[twin] < 0, -1.0, 1.0)
        same = rows.sweep(partial(self._mismatches, self.kept[copy], self.kept[twin], sign)) == 0
        owner, scale = np.arange(len(self.kept)), self.scale.copy()
        owner[copy[same]] = twin[same]
        scale[self.kept[copy[same]]] *= sign[same]
        kept, source = np.unique(owner, return_inverse=True)
        return replace(self, scale=scale, source=source[self.source], kept=self.kept[kept])

    def departures(self, raw: Array) -> Array:
        """For each of the `copies`, the rows in which it and its twin are observed and differ."""
        twins = self.kept[self.source[self.copies]]
        gaps = np.abs(self._standard(raw, self.copies) - self._standard(raw, twins))
        return (gaps > COPY_TOLERANCE).sum(axis=0)

    def _mismatches(self, copy: Array, twin: Array, sign: Array, raw: Array) -> Array:
        mine, theirs = self._standard(raw, copy) * sign, self._standard(raw, twin)
        return (~np.isclose(mine, theirs, rtol=0, atol=COPY_TOLERANCE, equal_nan=True)).sum(axis=0)

    def _standard(self, raw: Array, columns: Array | slice) -> Array:
        values = raw[:, columns] - self.center[columns]
        values *= 1 / self.scale[columns]
        return values

    def block(self, raw: Array) -> Block:
        """Standardise raw rows. Any columns past the table's own are side columns."""
        n_columns = len(self.scale)
        if len(self.kept) == n_columns:
            values = self._standard(raw, slice(n_columns))
        else:
            values = self._standard(raw, self.kept)
            for copy in self.copies:  # a copy may be observed where its twin is not
                twin = values[:, self.source[copy]]
                np.copyto(twin, self._standard(raw, copy), where=np.isnan(twin))
        extra = raw[:, n_columns:].astype(np.float64) if raw.shape[1] > n_columns else None
        observed = values == values
        if observed.all():
            return Block(values, None, extra)
        return Block(zero_gaps(values, observed), observed, extra)

    def scatter(self, summary: Summary) -> Scatter:
        assert summary.scatter is not None
        scale = self.scale[self.kept]
        matrix = summary.scatter[self.kept][:, self.kept] / scale / scale[:, None]
        return Scatter(summary.n_rows, matrix)

    def spread(self, values: Array, power: int = 1) -> Array:
        """Like `restore`, for deviations, or at ``power=2`` for variances."""
        if len(self.kept) < len(self.scale):
            values = values[..., self.source]
        return values * self.scale**power

    def restore(self, values: Array) -> Array:
        """Standardised values in the user's columns and units, along the last axis."""
        return self.spread(values) + self.center

    def in_data_units(self, params: Linear) -> Linear:
        loadings = self.spread(params.loadings.T).T
        noise = self.spread(params.noise, 2)
        return replace(params, loadings=loadings, mean=self.restore(params.mean), noise=noise)

    def log_volume(self, counts: Array | None) -> Array:
        """What standardising adds to the log-density of ``counts`` cells of each column."""
        logs = np.log(np.abs(self.scale[self.kept]))
        return logs.sum() if counts is None else counts @ logs
