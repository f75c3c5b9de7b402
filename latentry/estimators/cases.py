"""A fit and its rows, as the cross-check questions them. Terms are in the data's units."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from latentry.core import Array, Block, Run, Settings
from latentry.data.devices import to_host
from latentry.inference import latents, svi
from latentry.inference.terms import trace_terms

if TYPE_CHECKING:
    from latentry.models.program import Program

Show = Callable[[str], None]
GRADIENT_STEPS = 15
# Evaluations of a Monte Carlo ELBO that are averaged to tell its noise from its value.
REPEATS = 8


class Terms(NamedTuple):
    """T1, T2, T3 and their sum, with Monte Carlo errors. NaN stands for a term that is unknown."""

    values: Array
    errors: Array = np.zeros(4)


class SviEnd(NamedTuple):
    """The terms that a run reported, and its ELBO without noise: as it is, and at the best q."""

    terms: Terms
    total: float
    at_best_q: float


class Case(ABC):
    """An estimator's ``_case(X, **side)`` gives one. Its methods run inside `isolated`."""

    n_rows: int
    history: Array  # the ELBO that the fit recorded after each iteration
    by_em: bool = True  # if so, the history must never fall
    exact_q: bool = False  # if not, the difference from NUTS is a gap and no failure
    # In nats a row: the most that gradient steps may add, and that SVI may differ by.
    gain_allowed: float = 1e-5
    svi_allowed: float = 0.01
    # Where a row's q has several optima, the fit's last q may differ by this from a fresh one.
    record_allowed: float = 0.0

    @abstractmethod
    def own(self) -> Terms:
        """As the estimator gives them."""

    @abstractmethod
    def pyro(self) -> Terms:
        """From Pyro's traces, at the same parameters and ``q``."""

    @abstractmethod
    def gain(self) -> float | None:
        """What a few gradient steps on Pyro's ELBO add a row; None if the fit is no optimum."""

    @abstractmethod
    def svi(self, rng: np.random.Generator, show: Show) -> SviEnd | None:
        """One run from a random start; None if the model has no such run."""

    @abstractmethod
    def nuts(self, rng: np.random.Generator, show: Show) -> Terms | None:
        """T1 and T2 under the exact posterior of ``z``; the other two values are ignored.

        The third error, if it is not zero, is that of their sum.
        """

    def evidence(self) -> float | None:
        """The exact log-likelihood at the fitted parameters, where it is known."""
        return float(self.pyro().values[3]) if self.exact_q else None

    def free_of_rotation(self, rng: np.random.Generator, show: Show) -> tuple[Array, Array] | None:
        """Quantities that no symmetry changes: (Q,) at the fit, and (S, Q) in the posterior."""
        return None


@dataclass
class PairCase(Case):
    """For any `Program`."""

    program: Program
    free: dict[str, Any]  # at the fit
    data: Block  # tensors
    log_volume: float  # what standardising added to the log-density of all cells
    history: Array
    by_em: bool = True

    def __post_init__(self) -> None:
        self.n_rows, self.exact_q = len(self.data.values), self.program.exact_guide

    def pyro(self) -> Terms:
        return self._at_fit

    def nuts(self, rng: np.random.Generator, show: Show) -> Terms | None:
        params = self.program.bind(self.free)
        values, errors = latents.sampled_terms(self.program, params, self.data, rng, show)
        return Terms(self._in_data_units([*values[:2], np.nan, np.nan]), np.append(errors, 0))

    def traced(self, free: dict[str, Any]) -> Terms:
        values, errors = trace_terms(self.program, self.program.bind(free), self.data)
        return Terms(self._in_data_units(values), np.array(errors))

    @cached_property
    def _at_fit(self) -> Terms:
        return self.traced(self.free)

    def _in_data_units(self, terms: Any) -> Array:
        return np.array(terms) - self.log_volume * np.array([1, 0, 0, 1])


class LinearCase(PairCase):
    """For a `LinearModel`."""

    def __init__(self, fit: Any, X: Any, **side: Any) -> None:
        self.fit, self.X, self.side, self.table = fit, X, side, fit._table(X, **side)
        program, data = fit._program(), fit._tensors(self.table)
        if data.observed is None:
            log_volume = len(data.values) * fit.scaling_.log_volume(None)
        else:
            log_volume = fit.scaling_.log_volume(to_host(data.observed.sum(0)))
        history, by_em = fit.history_["elbo"].to_numpy(), fit.engine == "em"
        free = fit._free(program, fit.params_, data)
        super().__init__(program, free, data, log_volume, history, by_em)

    def own(self) -> Terms:
        return Terms(np.array(self.fit.elbo(self.X, **self.side)))

    def gain(self) -> float | None:
        nearby = svi.ascend(self.program, self.free, self.data, GRADIENT_STEPS, 0)[0]
        after, before = (
            svi.value_and_gradient(self.program, point, self.data)[0]
            for point in (nearby, self.free)
        )
        return max(after - before, 0)

    def svi(self, rng: np.random.Generator, show: Show) -> SviEnd:
        settings = Settings(tol=1e-5, report=lambda run: show(f"SVI stage {len(run.history)}"))
        run = self._svi_run(settings, rng)
        terms = Terms(self._in_data_units(run.history[-1]), self.traced(run.states).errors)
        repeats = REPEATS if terms.errors.any() else 1
        best = run.states if self.exact_q else self.fit._free(self.program, run.params, self.data)
        total, at_best_q = (
            float(np.mean([self.traced(free).values[3] for _ in range(repeats)]))
            for free in (run.states, best)
        )
        return SviEnd(terms, total, at_best_q)

    def _svi_run(self, settings: Settings, rng: np.random.Generator) -> Run:
        return self.fit._svi(self.table, settings, rng, None)

    def free_of_rotation(self, rng: np.random.Generator, show: Show) -> tuple[Array, Array] | None:
        return self.fit._free_of_rotation(to_host(self.data), rng, show)
