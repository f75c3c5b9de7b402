"""The cross-check: a fit's closed forms against its Pyro pair, which is written apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from latentry.core import Array
from latentry.estimators.base import check_choice
from latentry.estimators.cases import Case, Show, SviEnd, Terms
from latentry.estimators.progress import progress_line
from latentry.inference.isolation import isolated

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

ENGINES = ("svi", "nuts")
TERMS = ["t1", "t2", "t3", "total"]
CAUSES = ["parameters", "guide", "monte_carlo", "total"]
# Rounding, as a share of the sum of the terms' sizes.
EXACT = 1e-8
# Monte Carlo errors that a difference may reach. The errors are themselves estimates.
ERRORS = 4.0
# The share of the posterior that the simultaneous intervals hold.
LEVEL = 0.99
SVI_STARTS = 4

# A value and its tolerance, by the name of the check.
Checks = dict[str, tuple[float, float]]


@dataclass(frozen=True, repr=False)
class CrossCheck:
    """The result of `crosscheck`. All terms are in nats, summed over rows.

    Attributes
    ----------
    terms : DataFrame
        A row for each engine. NUTS has no entropy, so its T3 is derived from the evidence.
    checks : DataFrame
        The value, tolerance and outcome of each comparison.
    shortfall : Series or None
        How far SVI ended below the fit, by cause.
    gaps : Series or None
        The exact posterior's terms less the fit's, where ``q`` is approximate.
    seconds : dict
        The time behind each row of ``terms`` but the first.
    """

    terms: pd.DataFrame
    checks: pd.DataFrame
    shortfall: pd.Series | None
    gaps: pd.Series | None
    seconds: dict[str, float]

    @property
    def passed(self) -> bool:
        return bool(self.checks["passed"].all())

    def plot(self, ax: Axes | None = None) -> Figure:
        """Each engine's terms less the fit's, with Monte Carlo errors."""
        from latentry.analysis.plot.engines import crosscheck

        return crosscheck(self, ax)

    def __repr__(self) -> str:
        terms = self.terms.loc[:, self.terms.any() | self.terms.columns.isin(TERMS)]
        notes = []
        if "nuts" in terms.index and pd.notna(terms.loc["nuts", "t3"]):
            notes.append("In the nuts row, t3 is derived: the evidence less t1 and t2.")
        if self.shortfall is not None:
            notes.append(f"SVI's shortfall in nats: {_in_words(self.shortfall)}.")
        if self.gaps is not None:
            notes.append(f"The exact posterior less q, in nats: {_in_words(self.gaps)}.")
        parts = [
            terms.to_string(float_format="{:.4f}".format, na_rep="-"),
            "\n".join(notes),
            self.checks.to_string(float_format="{:.2g}".format),
            f"cross-check {'passed' if self.passed else 'FAILED'}",
        ]
        return "\n\n".join(filter(None, parts))


def crosscheck(
    fit: Any, X: Any, engines: Sequence[str] = ENGINES, random_state: Any = 0, **side: Any
) -> CrossCheck:
    """Check a fit against its Pyro pair, on the rows that it was fitted to.

    Parameters
    ----------
    fit : a fitted probabilistic estimator
    X : array or frame
    engines : sequence of "svi" and "nuts"
        ``()`` runs only the exact checks. An engine that cannot run the model is left out.
    random_state : int or Generator
    **side
        What else the fit was given, such as ``labels=``.

    Examples
    --------
    >>> import latentry as lt
    >>> from sklearn.datasets import load_iris
    >>> X = load_iris().data
    >>> lt.crosscheck(lt.PPCA(1).fit(X), X, engines=()).passed
    True
    """
    if not hasattr(fit, "_case"):
        raise TypeError(f"{type(fit).__name__} has no Pyro pair to be checked against")
    engines, rng = chosen_engines(engines), np.random.default_rng(random_state)
    with isolated(rng), progress_line("cross-check", getattr(fit, "progress", None)) as show:
        return _examine(fit._case(X, **side), engines, rng, show)


def chosen_engines(engines: Sequence[str]) -> list[str]:
    engines = [engines] if isinstance(engines, str) else list(engines)
    for engine in engines:
        check_choice("engine", engine, ENGINES)
    return engines


def _examine(
    case: Case, engines: Sequence[str], rng: np.random.Generator, show: Show
) -> CrossCheck:
    seconds: dict[str, float] = {}

    def timed[T](name: str, function: Callable[..., T], *arguments: Any) -> T:
        start = perf_counter()
        result = function(*arguments)
        seconds[name] = perf_counter() - start
        return result

    own, pyro = case.own(), timed("pyro", case.pyro)
    rows, checks = {"em": own, "pyro": pyro}, _exact_checks(case, own, pyro)
    shortfall = gaps = None
    if "svi" in engines and (end := timed("svi", _best_svi, case, pyro, rng, show)) is not None:
        rows["svi"] = end.terms
        levels = np.array([pyro.values[3], end.at_best_q, end.total, end.terms.values[3]])
        shortfall = pd.Series([*(levels[:-1] - levels[1:]), levels[0] - levels[3]], CAUSES)
        allowed = case.svi_allowed + _noise(pyro, end.terms)[3] / case.n_rows
        checks["SVI reaches EM"] = (abs(pyro.values[3] - end.total) / case.n_rows, allowed)
    if "nuts" in engines:
        if (sampled := timed("nuts", case.nuts, rng, show)) is not None:
            rows["nuts"] = exact = _with_entropy(sampled, case.evidence())
            checks |= _posterior_checks(case, own, exact)
            gaps = None if case.exact_q else pd.Series(exact.values - own.values, TERMS)
        if (quantities := case.free_of_rotation(rng, show)) is not None:
            checks["EM lies inside the posterior"] = _farthest(*quantities)

    columns = [*TERMS, *(f"{term}_se" for term in TERMS)]
    terms = pd.DataFrame([np.concatenate(row) for row in rows.values()], list(rows), columns)
    outcomes = pd.DataFrame(list(checks.values()), list(checks), ["value", "tolerance"])
    outcomes["passed"] = outcomes["value"] <= outcomes["tolerance"]
    return CrossCheck(terms, outcomes, shortfall, gaps, seconds)


def _exact_checks(case: Case, own: Terms, pyro: Terms) -> Checks:
    size = _size(own)
    allowed = EXACT + _noise(own, pyro) / size
    checks = {
        "terms equal Pyro's": (np.abs(own.values - pyro.values).max() / size, allowed.max()),
        "fit's own ELBO equals Pyro's": (
            abs(case.history[-1] - pyro.values[3]) / size,
            allowed[3] + case.record_allowed * case.n_rows / size,
        ),
    }
    if (gain := case.gain()) is not None:
        checks["zero gradient"] = (gain, case.gain_allowed)
    if case.by_em:
        checks["ELBO never falls"] = (np.max(-np.diff(case.history), initial=0) / size, EXACT)
    return checks


def _best_svi(case: Case, pyro: Terms, rng: np.random.Generator, show: Show) -> SviEnd | None:
    """A random start may end at a local optimum, so one that falls short is tried again."""
    ends: list[SviEnd] = []
    while len(ends) < SVI_STARTS and (end := case.svi(rng, show)) is not None:
        ends.append(end)
        if pyro.values[3] - end.total < case.svi_allowed * case.n_rows:
            break
    return max(ends, key=lambda end: end.total, default=None)


def _with_entropy(sampled: Terms, evidence: float | None) -> Terms:
    (t1, t2), errors = sampled.values[:2], sampled.errors
    if evidence is None:
        return Terms(np.array([t1, t2, np.nan, np.nan]), np.append(errors[:2], [np.nan, np.nan]))
    of_sum = errors[2] or np.hypot(*errors[:2])
    return Terms(np.array([t1, t2, evidence - t1 - t2, evidence]), np.r_[errors[:2], of_sum, 0])


def _posterior_checks(case: Case, own: Terms, exact: Terms) -> Checks:
    size = _size(own)
    allowed = EXACT * size + _noise(own, exact)
    if case.exact_q:
        shares = np.abs(exact.values - own.values)[:2] / allowed[:2]
        return {"NUTS gives T1 and T2": (ERRORS * shares.max(), ERRORS)}
    if np.isnan(exact.values[3]):
        return {}
    excess = max(own.values[3] - exact.values[3], 0)
    return {"ELBO is below the evidence": (excess / size, allowed[3] / size)}


def _farthest(estimate: Array, draws: Array) -> tuple[float, float]:
    """In standard deviations: the estimate's farthest entry, and a bound on a draw's farthest."""
    center, spread = draws.mean(axis=0), draws.std(axis=0)
    own, drawn = (np.abs((part - center) / spread).max(axis=-1) for part in (estimate, draws))
    return float(own), float(np.quantile(drawn, LEVEL))


def _noise(one: Terms, other: Terms) -> Array:
    return ERRORS * np.hypot(one.errors, other.errors)


def _size(terms: Terms) -> float:
    return float(np.abs(terms.values[:3]).sum())


def _in_words(parts: pd.Series) -> str:
    return ", ".join(f"{name} {value:.3g}" for name, value in parts.dropna().items())
