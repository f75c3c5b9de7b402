"""How a probabilistic linear model is fitted: check, standardise, call an engine, keep the end."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from latentry.core import (
    Array,
    Block,
    ConvergenceWarning,
    DataWarning,
    Rows,
    Run,
    Settings,
    listing,
    warn,
)
from latentry.data.devices import block_cells, check_device, device_of, to_device
from latentry.data.limits import require_memory
from latentry.data.rows import OneBlock
from latentry.data.scaling import Scaling
from latentry.data.summary import Summary
from latentry.data.tables import SMALL_BYTES, Table, as_table
from latentry.data.threads import single_threaded
from latentry.estimators.base import Transformer, check_choice, check_count, check_number
from latentry.estimators.checkpoint import Checkpoint
from latentry.estimators.history import History
from latentry.estimators.progress import progress_line
from latentry.inference import em, online
from latentry.inference.closed_form.form import ClosedForm

if TYPE_CHECKING:
    from latentry.models.program import Program


class Fitted(History, Transformer):
    """The fitted state is ``scaling_`` and ``params_``, which is in standardised units.

    A subclass names its closed form and its pair, and may replace the hooks that follow them.
    """

    n_components: int
    engine: str
    max_iter: int
    tol: float
    n_init: int | None
    accelerate: bool
    batch_size: int | None
    progress: bool | None
    random_state: Any
    device: Any = None
    checkpoint: Any = None

    @abstractmethod
    def _form(self) -> ClosedForm: ...

    @abstractmethod
    def _program(self) -> Program:
        """Import the pair inside this method, so that an EM fit needs no torch."""

    def _side_columns(self, X: Any, fitting: bool) -> Array | None:
        """What goes to ``Block.extra``. Take keywords here, and every method accepts them."""
        return None

    def _component_count(self) -> int:
        check_count("n_components", self.n_components)
        return int(self.n_components)

    def _summary(self, table: Table) -> Summary:
        return table.summary()

    def _scaling(self, summary: Summary, table: Table) -> Scaling:
        return Scaling.of(summary)

    def _training_rows(self, table: Table, summary: Summary) -> Rows:
        # With gaps, each column has sums of its own. Where they rival the rows in size, there is
        # no room for a standardised copy as well.
        short = not summary.complete and summary.n_rows < 40 * self.n_components_**2
        large = 8 * summary.n_rows * table.n_columns > SMALL_BYTES
        return self._blocks(table, keep=not (short and large))

    def _finish(self, run: Run, table: Table) -> Any:
        """The parameters to keep: put signs and order in a fixed form, and give any warnings."""
        return run.params

    def fit(self, X: Any, y: Any = None, **side: Any) -> Self:
        """Fit to rows in which NaN marks a missing cell. ``y`` is ignored."""
        self._check_arguments()
        line = progress_line(type(self).__name__, self.progress)
        with single_threaded(), self._all_or_nothing(), line as show:
            table, summary = self._prepare(X, side)
            settings = Settings(
                self.max_iter,
                self.tol,
                self.n_init,
                self.accelerate,
                lambda run: show(f"iteration {len(run.history)}"),
            )
            self._keep(self._run(table, summary, settings), table, summary)
        return self

    def fit_transform(self, X: Any, y: Any = None, **side: Any) -> Any:
        """Fit, and give the rows' scores."""
        return self.fit(X, **side).transform(X, **side)

    def _check_arguments(self) -> None:
        check_choice("engine", self.engine, ("em", "svi"))
        check_count("max_iter", self.max_iter)
        check_number("tol", self.tol)
        check_count("n_init", self.n_init, optional=True)
        check_count("batch_size", self.batch_size, optional=True)
        if self.engine != "em" and (self.checkpoint is not None or self.device is not None):
            raise ValueError("checkpoint= and device= need engine='em'")
        if self.device is not None:
            check_device(self.device)

    def _prepare(self, X: Any, side: dict[str, Any]) -> tuple[Table, Summary]:
        extra = self._side_columns(X, True, **side)
        self.n_components_ = self._component_count()
        table = as_table(
            X, extra=extra, width=self._width, cells=block_cells(device_of(X, self.device))
        )
        k, n_columns = self.n_components_, table.n_columns
        job = f"a fit of {k:,} components to {n_columns:,} columns"
        require_memory(20 * k * (n_columns + k), job, "use fewer components")
        summary = self._summary(table)
        if not summary.complete:
            require_memory(4 * k**2 * (n_columns + 64), f"{job} with gaps", "use fewer components")
        if summary.n_rows < 2:
            raise ValueError("cannot fit 1 sample: a model needs at least 2 rows")
        if not summary.counts.all():
            raise ValueError(
                f"nothing is observed in column {listing(table.labels[summary.counts == 0])}"
            )
        if not summary.squares.any():
            raise ValueError("every column is constant, so there is nothing to model")
        self._note_columns(table)
        self.scaling_, self.n_samples_ = self._scaling(summary, table), summary.n_rows
        if len(self.scaling_.kept) < table.n_columns:
            _warn_of_set_aside(self.scaling_, table.labels)
        return table, summary

    def _run(self, table: Table, summary: Summary, settings: Settings) -> Run:
        rng = np.random.default_rng(self.random_state)
        if self.engine == "em":
            return self._em(table, summary, settings, rng)
        runs = [self._svi(table, settings, rng, self.batch_size) for _ in range(self.n_init or 1)]
        return max(runs, key=lambda run: run.elbo)

    def _em(
        self, table: Table, summary: Summary, settings: Settings, rng: np.random.Generator
    ) -> Run:
        form, start, past = self._form(), None, []
        store = None if self.checkpoint is None else Checkpoint(self.checkpoint, self, summary)
        rows, show = self._training_rows(table, summary), settings.report
        if store and store.resumed:
            start, past = store.resumed.params, store.resumed.history
        elif self.batch_size and self.batch_size < rows.n_rows and not isinstance(rows, OneBlock):
            start = online.warm_up(form, rows, form.initialize(rows, rng), self.batch_size, rng)
        if store is None:
            return em.fit(form, rows, settings, rng, start)

        def report(run: Run) -> None:
            store.note(run)
            show(run)

        run = em.fit(form, rows, replace(settings, report=report), rng, start, past)
        store.note(run, last=True)
        return run

    def _svi(
        self, table: Table, settings: Settings, rng: np.random.Generator, batch_size: int | None
    ) -> Run:
        from latentry.inference import svi

        rows = table.rows.apply(self.scaling_.block)
        program, data = self._program(), self._tensors(table)
        free = program.free(to_device(self._svi_start(rows, rng), "cpu"), data)
        return svi.fit(program, free, data, settings, rng, batch_size)

    def _svi_start(self, rows: Rows, rng: np.random.Generator) -> Any:
        return self._form().random_start(rows, rng)

    def _keep(self, run: Run, table: Table, summary: Summary) -> None:
        self.terms_ = np.array(run.history, dtype=np.float64)
        self.terms_[:, ::3] -= self.scaling_.log_volume(summary.counts[self.scaling_.kept])
        self.converged_, self.n_iter_ = bool(run.converged), len(run.history)
        self.params_ = self._finish(run, table)
        if not run.converged:
            message = f"{type(self).__name__} had not converged after {self.n_iter_} iterations"
            warn(f"{message}; raise max_iter", ConvergenceWarning)

    @property
    def _width(self) -> int:
        """The widest array of an E-step, in numbers a row."""
        return self.n_components_**2 // 2

    def _table(self, X: Any, **side: Any) -> Table:
        self._check_fitted()
        extra, cells = self._side_columns(X, False, **side), block_cells(device_of(X, self.device))
        return self._new_rows(X, extra=extra, width=self._width, cells=cells)

    def _blocks(self, table: Table, keep: bool = False) -> Rows:
        """The standardised rows, on the device that is to work on them."""
        device, scaling = device_of(table.source, self.device), self.scaling_
        if device is None:
            return table.rows.apply(scaling.block, keep)
        return table.rows.apply(lambda raw: to_device(scaling.block(raw), device), keep)

    def _tensors(self, table: Table) -> Block:
        """All rows, standardised, as the pair takes them."""
        way_out = (
            "EM works a block at a time; for SVI, NUTS or a cross-check take a sample of the rows"
        )
        require_memory(
            3 * table.rows.n_rows * table.n_columns, "holding all rows for Pyro", way_out
        )
        table.summary()  # refuses infinity
        return to_device(self.scaling_.block(table.rows.sample(table.rows.n_rows)), "cpu")


def _warn_of_set_aside(scaling: Scaling, labels: Array) -> None:
    left_out = "and the likelihood leaves it out"
    if len(scaling.constants):
        names = listing(labels[scaling.constants])
        warn(f"column {names} is constant: it has no loadings or noise, {left_out}", DataWarning)
    if len(copies := scaling.copies):
        names = listing(labels[copies])
        twins = listing(labels[scaling.kept[scaling.source[copies]]])
        warn(
            f"column {names} is a copy of {twins}: it shares its loadings, {left_out}", DataWarning
        )
