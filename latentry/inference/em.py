"""The EM engine. It knows a model only as a `ClosedForm`, and data only as `Rows`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from latentry.core import Elbo, Rows, Run, Settings
from latentry.data.devices import beside, is_tensor, to_host
from latentry.data.threads import single_threaded
from latentry.inference.acceleration import Anderson, quasi_newton
from latentry.inference.closed_form.form import ClosedForm, Form

# Iterations after which a form that has a gradient gets a round of the quasi-Newton method.
PATIENCE = 20
# A fall smaller than this share of the terms' size is rounding.
ROUNDING = 1e-9


class Point(NamedTuple):
    """Parameters and their E-step. ``height`` is the ELBO plus any penalty."""

    params: Any
    states: Any
    statistics: Any
    elbo: Elbo
    height: float


def fit(
    form: ClosedForm,
    rows: Rows,
    settings: Settings,
    rng: np.random.Generator,
    start: Any = None,
    past: Sequence[Elbo] = (),
) -> Run:
    """The best of a first run and its restarts. The history follows the best point so far.

    ``past`` is the history that led to ``start``, in a fit that is being resumed.
    """
    with single_threaded():
        # The restarts draw the same numbers whether or not there was a start to draw.
        first, rng = rng, np.random.default_rng(rng.integers(2**63))
        start = form.initialize(rows, first) if start is None else start
        best = climb(form, rows, start, settings, past=past)
        for rival in _other_starts(form, best, rows, settings, rng):
            quiet = replace(settings, report=lambda _, lead=best: settings.report(lead))  # type: ignore[misc]
            run = climb(form, rows, rival, quiet)
            margin = settings.tol * rows.n_rows
            if (
                run.elbo + form.log_prior(run.params)
                > best.elbo + form.log_prior(best.params) + margin
            ):
                above = [elbo for elbo in run.history[:-1] if elbo.total > best.elbo]
                best = replace(run, history=[*best.history, *above, run.history[-1]])
    return best


def climb(
    form: Form,
    rows: Rows,
    start: Any,
    settings: Settings,
    states: Any = None,
    past: Sequence[Elbo] = (),
) -> Run:
    """One run from ``start``, and from the ``states`` of an earlier run if they are given."""
    here = evaluate(form, rows, start, states)
    if not np.isfinite(here.height):
        raise ValueError("the likelihood is not finite at the start of the fit")
    history = list(past)
    if len(history) >= settings.max_iter:
        return Run(start, history, False, here.statistics, here.states, start)
    enough, gains = settings.tol * rows.n_rows, []
    anderson = Anderson() if settings.accelerate else None

    def record(point: Point, converged: bool = False) -> Run:
        history.append(point.elbo)
        run = Run(point.params, history, converged, point.statistics, point.states, start)
        settings.report(run)
        return run

    while True:
        there, plain = _advance(form, rows, here, anderson)
        gain = there.height - here.height
        if not history or not -ROUNDING * sum(map(abs, here.elbo[:3])) < gain < 0:
            here = there
        gains.append(gain)
        settled = _settled(gains, enough, plain)
        run = record(here, settled)
        if len(history) >= settings.max_iter:
            return run
        crawling = len(gains) == PATIENCE or (settled and len(history) > 1 and form.stalled(run))
        if anderson and crawling and enough > 0 and form.slope(here.params, here.statistics):
            budget = settings.max_iter - len(history)
            move = partial(evaluate, form, rows, states=here.states)
            before, here = here.height, quasi_newton(form, move, here, enough, budget, record)
            settled = here.height - before < 10 * enough and len(history) < settings.max_iter
            run = Run(here.params, history, settled, here.statistics, here.states, start)
            gains, anderson = [], Anderson()
        if settled or len(history) >= settings.max_iter:
            return run


def evaluate(form: Form, rows: Rows, params: Any, states: Any = None) -> Point:
    """One E-step over all rows."""
    states, statistics = rows.carry(partial(_e_step, form, params), states)
    elbo = form.terms(params, statistics)
    return Point(params, states, statistics, elbo, elbo.total + form.log_prior(params))


def _settled(gains: list[float], enough: float, plain: bool) -> bool:
    """Whether less than ``enough`` is still to be gained, to judge by the last three gains."""
    before, last, gain = [0.0, np.inf, *gains][-3:]
    if 0 <= 100 * gain < last < before / 100 < np.inf and gain < 20 * enough:
        return True  # each gain is a hundredth of the last, so the next is not worth a pass
    # Gains that shrink by a steady ratio leave gain / (1 - ratio) in all. An extrapolation can
    # gain little by overshooting, so it counts only after another small gain.
    ratio = max(gain, 0) / last if last > 0 else 0
    return abs(gain) < enough * max(1 - ratio, 1e-3) and (plain or last < 1e3 * enough)


def _e_step(form: Form, params: Any, block: Any, q: Any) -> tuple[Any, Any]:
    q, statistics = beside(form.e_step, params, block, q)
    return q, to_host(statistics) if is_tensor(getattr(block, "values", None)) else statistics


def _advance(form: Form, rows: Rows, here: Point, anderson: Anderson | None) -> tuple[Point, bool]:
    """The next point, and whether a plain M-step led to it: it does whenever a leap falls."""
    if anderson is not None:
        step = form.leap(here.params, here.statistics)
        vector = anderson.extrapolate(form.pack(here.params), form.pack(step))
        there = evaluate(
            form, rows, step if vector is None else form.unpack(vector, step), here.states
        )
        if there.height >= here.height:
            return there, vector is None
        anderson.forget()
        for shorter in form.retreats(here.params, here.statistics):
            there = evaluate(form, rows, shorter, here.states)
            if there.height >= here.height:
                return there, True
    there = evaluate(form, rows, form.m_step(here.params, here.statistics), here.states)
    if not np.isfinite(there.height):
        raise ValueError("the likelihood stopped being finite during the fit")
    return there, True


def _other_starts(
    form: ClosedForm, first: Run, rows: Rows, settings: Settings, rng: np.random.Generator
) -> Iterator[Any]:
    if settings.n_init is not None:
        for _ in range(settings.n_init - 1):
            yield form.random_start(rows, rng)
    elif settings.accelerate and first.converged and form.troubled(first):
        yield from form.restarts(first, rows, rng)
