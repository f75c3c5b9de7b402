"""Fit several models with some cells hidden, blend them by their errors there, and refit.

Rows are standardised, with NaN in the gaps. A result for the gaps is a flat array, in the order
of ``rows[isnan(rows)]``.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from latentry.core import Array, stored
from latentry.data.threads import in_parallel
from latentry.inference.imputation import blending, bootstrap
from latentry.inference.imputation.factors import Factors
from latentry.inference.imputation.mixture import Mixture
from latentry.inference.imputation.plan import Plan, hidden_cells, trial_rows
from latentry.inference.imputation.warping import Warp

# In sampling variances: how near its end a fit must be for means, and for a bootstrap's draw.
FIT_TOL, DRAW_TOL = 0.05, 0.003
FIT_ROWS = 2000  # means gain nothing from more precision than so many rows give
DRAW_STEPS, MIXTURE_DRAW_STEPS = 30, 2
DRAW_BATCH = 20
# A model with less than this mean weight is dropped.
LEAST_WEIGHT = 0.04


@stored("member")
@dataclass(frozen=True)
class Member:
    """One kind of model, fitted once for each set of hidden cells."""

    warped: bool
    models: list[Any]

    @property
    def is_mixture(self) -> bool:
        return len(getattr(self.models[0], "sizes", ())) > 1

    @property
    def name(self) -> str:
        model = self.models[0]
        if isinstance(model, Factors):
            kind = f"{model.params.loadings.shape[1]} factors"
        else:
            kind = f"mixture of {len(model.sizes)}" if self.is_mixture else "full rank"
        return kind + ", warped" * self.warped


class Trial(NamedTuple):
    """A model that was fitted without the hidden cells, and what it says of them."""

    warped: bool
    model: Any
    n_iter: int
    mean: Array
    variance: Array
    error: Array  # in its own standard deviations, on the scale that it models
    log_score: Array


class Draw(NamedTuple):
    """One draw of the parameters, which draws the gaps of any rows that it is called on."""

    model: Any
    warp: Warp | None
    spread: float
    rng: np.random.Generator

    def __call__(self, rows: Array) -> Array:
        if self.warp is None:
            return self.model.draw(rows, self.spread, self.rng)
        values = self.model.draw(self.warp.apply(rows), self.spread, self.rng)
        return self.warp.undo(values, gap_columns(rows))


@stored("ensemble")
@dataclass(frozen=True)
class Ensemble:
    members: list[Member]  # first the plain model, and then its warped twin if there is a warp
    warp: Warp | None
    weights: Array  # (members, D)
    quantiles: Array  # of the standardised errors, by column
    sampler: int  # the member that gives the draws
    spread: float  # by which its noise is widened
    n_iter: int
    converged: bool

    def moments(self, rows: Array) -> tuple[Array, Array]:
        views, columns = _views(rows, self.warp), gap_columns(rows)

        def predict(member: Member) -> tuple[Array, Array]:
            moments = [model.moments(views[member.warped]) for model in member.models]
            if self.warp is not None and member.warped:
                moments = [self.warp.undo_moments(mean, var, columns) for mean, var in moments]
            return blending.blend(1 / len(moments), *np.stack(moments, axis=1))

        weights = self.weights[:, columns]
        if (empty := np.isnan(rows).all(axis=1)).any():  # only the plain model has a say
            weights[:, empty[np.flatnonzero(rows != rows) // rows.shape[1]]] = np.eye(
                len(weights), 1
            )
        used = np.flatnonzero(self.weights.any(axis=1) | weights.any(axis=1))
        moments = list(in_parallel(predict, [self.members[j] for j in used]))
        return blending.blend(weights[used], *np.stack(moments, axis=1))

    def draws(self, rows: Array, n_samples: int, streams: list[Any]) -> Iterator[Draw]:
        """One for each generator: the sampler, refitted to a bootstrap sample of ``rows``."""
        member = self.members[self.sampler]
        steps = MIXTURE_DRAW_STEPS if member.is_mixture else DRAW_STEPS
        warp = self.warp if member.warped else None
        fitted = bootstrap.were_fitted(rows, n_samples)
        rows = rows if warp is None else warp.apply(rows)
        observed = rows == rows

        def refit(rng: np.random.Generator) -> Draw:
            model = member.models[rng.integers(len(member.models))]
            if fitted:
                sample = rows.take(bootstrap.resample(observed, rng), axis=0)
            else:
                sample = model.sample(min(n_samples, bootstrap.MOST_SIMULATED), rng)
            return Draw(model.refit(sample, steps, DRAW_TOL)[0], warp, self.spread, rng)

        for start in range(0, len(streams), DRAW_BATCH):  # no threads are held between batches
            yield from list(in_parallel(refit, streams[start : start + DRAW_BATCH]))


def fit(
    rows: Array, max_iter: int, rng: np.random.Generator, report: Callable[[str], None]
) -> Ensemble:
    plan, warp = Plan.of(rows), Warp.of(rows)
    views, tried = _views(rows, warp), trial_rows(rows, rng)
    trial_views = [view[tried] for view in views]
    folds = hidden_cells(trial_views[0], plan.n_folds, rng)
    report("trying models on hidden cells")

    def try_fold(job: tuple[Array, np.random.Generator]) -> list[Trial]:
        return _Fold(trial_views, warp, job[0], plan, max_iter).trials(job[1])

    trials = list(zip(*map(try_fold, zip(folds, rng.spawn(len(folds)), strict=True)), strict=True))
    cells = np.concatenate(folds)
    truth, columns, n_columns = trial_views[0].take(cells), cells % rows.shape[1], rows.shape[1]
    means, variances, errors, log_scores = (
        np.array([np.concatenate([getattr(trial, field) for trial in kind]) for kind in trials])
        for field in ("mean", "variance", "error", "log_score")
    )
    weights = blending.blend_weights(means - truth, columns, n_columns)
    useful = weights.mean(axis=1) >= LEAST_WEIGHT
    if not useful.all():
        weights[~useful] = 0
        weights[useful] = blending.blend_weights(means[useful] - truth, columns, n_columns)
    mean, variance = blending.blend(weights[:, columns], means, variances)
    quantiles = blending.error_quantiles((truth - mean) / np.sqrt(variance), columns, n_columns)
    # Draws come from the plainest model that will do for the columns that have gaps.
    n_gaps = np.isnan(rows).sum(axis=0)
    sampler = blending.clearly_best(log_scores, n_gaps[columns] + (not n_gaps.any()))
    useful[[*range(len(views)), sampler]] = True  # the plain models judge anomalies

    def finish(kind: tuple[Trial, ...]) -> tuple[Member, int, bool]:
        member = Member(kind[0].warped, [trial.model for trial in kind])
        models, most = (member.models, 1) if member.is_mixture else (member.models[:1], max_iter)
        fits = [model.refit(views[member.warped], most, FIT_TOL, FIT_ROWS) for model in models]
        refitted, counts, settled = zip(*fits, strict=True)
        return replace(member, models=list(refitted)), kind[0].n_iter + counts[0], all(settled)

    report("refitting on all cells")
    finished = in_parallel(finish, [trials[j] for j in np.flatnonzero(useful)])
    members, counts, settled = zip(*finished, strict=True)
    drawing = int(useful[:sampler].sum()), blending.widening(errors[sampler])
    return Ensemble(
        list(members), warp, weights[useful], quantiles, *drawing, max(counts), all(settled)
    )


def gap_columns(rows: Array) -> Array:
    return np.flatnonzero(rows != rows) % rows.shape[1]


def _views(rows: Array, warp: Warp | None) -> list[Array]:
    return [rows] if warp is None else [rows, warp.apply(rows)]


class _Fold:
    """The table with one set of cells hidden."""

    def __init__(
        self, views: list[Array], warp: Warp | None, cells: Array, plan: Plan, max_iter: int
    ) -> None:
        self.warp, self.plan, self.max_iter = warp, plan, max_iter
        self.truths = [view.take(cells) for view in views]
        self.views = [view.copy() for view in views]
        for view in self.views:
            view.put(cells, np.nan)
        self.gaps = np.isnan(self.views[0])
        n_columns = self.gaps.shape[1]
        self.columns = cells % n_columns
        self.judged, within = np.unique(cells // n_columns, return_inverse=True)
        gaps = np.flatnonzero(self.gaps[self.judged])
        self.places = np.searchsorted(gaps, within * n_columns + self.columns)

    def trials(self, rng: np.random.Generator) -> list[Trial]:
        """The simplest first."""
        sides = [False, True][: len(self.views)]
        trials: list[Trial] = []
        if self.plan.full_rank:
            trials, parents = map(list, zip(*in_parallel(self._single, sides), strict=True))
        jobs: list[Callable[[np.random.Generator], Trial]] = []
        if self.plan.n_factors:
            jobs += [partial(self._factors, side) for side in sides]
        for j, shape in enumerate(self.plan.mixtures):
            side = sides[j % len(sides)]
            jobs.append(partial(self._mixture, side, parents[side], shape))
        seeded = list(zip(jobs, rng.spawn(len(jobs)), strict=True))
        return [*trials, *in_parallel(lambda job: job[0](job[1]), seeded)]

    def _single(self, warped: bool) -> tuple[Trial, Callable[..., Mixture]]:
        rows = self.views[warped]
        model, n_iter, _ = Mixture.single(rows).refit(rows, self.max_iter, FIT_TOL, FIT_ROWS)
        mean, variance = model.moments(rows)
        filled = rows.copy()
        filled.put(np.flatnonzero(self.gaps), mean)
        noise = np.bincount(gap_columns(rows), variance, rows.shape[1]) / len(rows)
        trial = self._judge(warped, model, n_iter)
        return trial, partial(model.split, filled, noise)

    def _factors(self, warped: bool, rng: np.random.Generator) -> Trial:
        rows = self.views[warped]
        start = Factors.start(rows, self.plan.n_factors, rng)
        model, n_iter, _ = start.refit(rows, self.max_iter, FIT_TOL, FIT_ROWS)
        return self._judge(warped, model, n_iter)

    def _mixture(
        self,
        warped: bool,
        split: Callable[..., Mixture],
        shape: tuple[int, int],
        rng: np.random.Generator,
    ) -> Trial:
        rows = self.views[warped]
        model, n_iter, _ = split(shape, rng).refit(rows, self.plan.mixture_steps)
        return self._judge(warped, model, n_iter)

    def _judge(self, warped: bool, model: Any, n_iter: int) -> Trial:
        if not len(self.judged):  # a tiny table has no cell to spare
            return Trial(warped, model, n_iter, *np.empty((4, 0)))
        moments = model.moments(self.views[warped][self.judged])
        mean, variance = (moment[self.places] for moment in moments)
        error = self.truths[warped] - mean
        log_score, error = blending.log_scores(error, variance), error / np.sqrt(variance)
        if self.warp is not None and warped:
            log_score += self.warp.log_slope(self.truths[0], self.columns)
            mean, variance = self.warp.undo_moments(mean, variance, self.columns)
        return Trial(warped, model, n_iter, mean, variance, error, log_score)
