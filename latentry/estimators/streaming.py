"""``partial_fit``, for rows that arrive in batches and are not kept."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from latentry.core import Array, Run, listing
from latentry.data.summary import Summary
from latentry.data.tables import Table, as_table
from latentry.data.threads import single_threaded
from latentry.estimators.fitting import Fitted
from latentry.inference import online

# Until a stream has this many rows, or cells, they are held and fitted together. A few rows
# would fix the columns' scales, and which of them are constant, badly and for good.
FIRST_ROWS = 2000
FIRST_CELLS = 10**7
KEPT_HISTORY = 1000


class Streaming(Fitted):
    _held: Array | None

    def partial_fit(self, X: Any, y: Any = None, **side: Any) -> Self:
        """Update the fit with more rows, by one step of stochastic EM.

        ``history_`` and ``log_likelihood_`` are then running estimates for all rows seen.
        """
        if self.engine != "em" or self.checkpoint is not None:
            raise ValueError(
                "partial_fit needs engine='em' and no checkpoint; save the model instead"
            )
        if not self.__sklearn_is_fitted__():
            return self._fit_held(as_table(X), [], side)
        if (held := vars(self).get("_held")) is not None and not side:
            return self._fit_held(self._new_rows(X), [held], side)
        table = self._table(X, **side)
        with single_threaded(), self._all_or_nothing():
            batch = table.summary()
            self._check_set_aside(table, batch)
            stream, statistics, elbo = online.update(
                self._form(), self.stream_, self._blocks(table)
            )
            earlier, steps, self.n_samples_ = (
                self.terms_[-KEPT_HISTORY:],
                self.n_iter_,
                stream.n_rows,
            )
            unseen = replace(table, values=None)  # these rows are not all that the fit has seen
            run = Run(stream.params, [elbo], True, statistics)
            self._keep(
                run,
                unseen,
                replace(batch, n_rows=stream.n_rows, counts=self.counts_ + batch.counts),
            )
            self.terms_, self.n_iter_ = np.vstack([earlier, self.terms_]), steps + 1
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_held"}

    def _keep(self, run: Run, table: Table, summary: Summary) -> None:
        super()._keep(run, table, summary)
        self.counts_, self._held = summary.counts, None
        if run.statistics is not None:
            self.stream_ = online.Stream.of(run.params, run.statistics, summary.n_rows)

    def _fit_held(self, table: Table, earlier: list[Any], side: dict[str, Any]) -> Self:
        if side or table.values is None:
            return self.fit(table.source, **side)
        rows = np.vstack([*earlier, table.values])
        names = self.columns_ if earlier else table.names
        self.fit(rows if names is None else pd.DataFrame(rows, columns=names, copy=False))
        self._held = rows if len(rows) < FIRST_ROWS and rows.size < FIRST_CELLS else None
        return self

    def _check_set_aside(self, table: Table, batch: Summary) -> None:
        scaling = self.scaling_
        varies = (batch.counts > 0) & ((batch.squares > 0) | (batch.mean != scaling.center))
        changed = list(scaling.constants[varies[scaling.constants]])
        if len(copies := scaling.copies):
            changed += list(copies[table.rows.sweep(scaling.departures) > 0])
        if changed:
            raise ValueError(
                f"column {listing(table.labels[changed])} was constant or a copy at first, "
                "and no longer is; start the stream with rows in which it varies"
            )
