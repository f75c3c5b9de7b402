"""Noisy ICA: independent sources with any `SourcePrior`, and a full Gaussian ``q`` for each row."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from latentry.core import Additive, Array, Block, Elbo, Linear, Rows, Run, Settings, stored
from latentry.data.devices import namespace, to_host
from latentry.data.rows import ArrayRows
from latentry.inference import em
from latentry.inference.closed_form import packed, starts
from latentry.inference.closed_form.form import ClosedForm
from latentry.inference.closed_form.gaussian import Gaussian
from latentry.inference.closed_form.linear import Moments, Normal, evidence, mask_of, pooled
from latentry.inference.closed_form.mixture_prior import Mixture
from latentry.inference.closed_form.sites import Guess, RowProblem, Sites
from latentry.inference.closed_form.source_priors import Laplace, Logistic, SourcePrior, Student
from latentry.methods.fastica import FixedPoint

PRIORS: dict[str, type[SourcePrior]] = {
    prior.name: prior  # type: ignore[type-abstract]
    for prior in (Mixture, Student, Laplace, Logistic)
}

START_ROWS = 20_000
# What a row may have left to gain in nats, and the most steps: in an E-step, and for new rows.
E_STEP = (1e-6, 6)
SETTLED = (1e-11, 100)
# The least curvature that a turn of two sources is taken to have, and the longest turn.
LEAST_CURVATURE = 0.01
LONGEST_TURN = 0.5
SHARP = 0.2


@stored("sources")
@dataclass(frozen=True)
class Sources(Linear):
    prior: Any


@dataclass(frozen=True)
class Statistics(Additive):
    moments: Moments
    t2: Any
    t3: Any
    sums: Array  # for the prior's M-step
    # T2's derivatives in the map z -> z + A u, where u = [z; 1], as (K, K + 1) arrays. There are
    # two estimates of the curvature: from the prior's bend, and from its squared slope.
    gradient: Array
    curvatures: Array
    n_rows: Any  # that observe anything


@dataclass(frozen=True)
class Independent(ClosedForm):
    """Columns with one number in ``groups`` share their noise; with None, none do."""

    n_components: int
    prior: SourcePrior
    groups: Array | None = None

    def initialize(self, rows: Rows, rng: np.random.Generator) -> Sources:
        """Factor analysis, turned by FastICA on its scores."""
        gaussian, sample = (
            Gaussian(self.n_components, self.groups),
            to_host(rows.sample(START_ROWS)),
        )
        start = em.fit(gaussian, rows, Settings(60, 1e-4, n_init=1), rng).params
        scores = gaussian.infer(start, sample).mean
        scores = scores - scores.mean(axis=1, keepdims=True)
        values, axes = np.linalg.eigh(scores @ scores.T / scores.shape[1])
        if count := int((values > 0.01).sum()):  # any others are not in the data
            whitener = (axes[:, -count:] / np.sqrt(values[-count:])).T
            blocks, first = ArrayRows.of(scores.T, START_ROWS), rng.standard_normal((count, count))
            turn = FixedPoint(max_iter=100, tol=1e-5).separate(blocks, whitener, first).rotation
            axes[:, -count:] = axes[:, -count:] @ turn.T
        sources = axes.T @ scores
        sources /= sources.std(axis=1, keepdims=True) + 1e-12
        return Sources(start.loadings @ axes, start.mean, start.noise, self.prior.started(sources))

    def random_start(self, rows: Rows, rng: np.random.Generator) -> Sources:
        start = starts.at_random(starts.width_of(rows), self.n_components, self.groups, rng)
        prior = self.prior.started(rng.standard_normal((self.n_components, 100)))
        return Sources(start.loadings, start.mean, start.noise, prior)

    def infer(self, params: Sources, block: Block) -> Normal:
        return _settle(params, block, mask_of(block), None, SETTLED).normal

    def e_step(self, params: Sources, block: Block, q: Sites | None) -> tuple[Sites, Statistics]:
        xp, mask = namespace(block.values), mask_of(block)
        best = _settle(params, block, mask, q, E_STEP)
        sites, normal = Sites(best.precision, best.linear), best.normal
        moments = Moments.of(block, mask, normal.mean, normal.covariance)
        if (blank := blank_rows(block)) is not None:
            best = best.rows(~blank)
            normal = best.normal
        u = xp.concat([best.mean, xp.ones_like(best.mean[:1])])
        gradient = best.slope @ u.T
        gradient[:, :-1] -= xp.einsum("kn,kln->kl", best.bend, packed.unpack(normal.covariance))
        u *= u
        u[:-1] += best.variance
        curvatures = xp.stack([best.bend @ u.T, best.slope**2 @ u.T])
        terms = (best.value.sum(), normal.entropy.sum(), best.sums.sum(axis=2))
        return sites, Statistics(moments, *terms, gradient, curvatures, u.shape[1])

    def terms(self, params: Sources, statistics: Statistics) -> Elbo:
        return Elbo.of(statistics.moments.t1(params), float(statistics.t2), float(statistics.t3))

    def latent_terms(self, params: Sources, block: Block, q: Normal) -> tuple[Array, Array]:
        sd = namespace(q.mean).sqrt(packed.diagonal(q.covariance))
        seen = 1 if (blank := blank_rows(block)) is None else ~blank
        return params.prior.expect(q.mean, sd).value.sum(axis=0) * seen, q.entropy * seen

    def m_step(self, params: Sources, statistics: Statistics) -> Sources:
        moments = statistics.moments
        loadings, mean = moments.regress()
        noise = pooled(moments.residuals(loadings, mean), moments.counts, self.groups)
        return Sources(loadings, mean, noise, params.prior.updated(statistics.sums))

    def leap(self, params: Sources, statistics: Statistics, length: float = 1.0) -> Sources:
        """The M-step, and a Newton step on a linear map of ``z`` that the loadings then undo.

        At low noise the M-step hardly turns the sources, and this step does all of the work.
        """
        return _turned(self.m_step(params, statistics), length * _turn(statistics, params.prior))

    def retreats(self, params: Sources, statistics: Statistics) -> Iterator[Sources]:
        yield from (self.leap(params, statistics, length) for length in (0.6, 0.15, 0.02, 0))
        # Sites carried to new parameters can land a row on a lower optimum; in place they cannot.
        yield params

    def absorb(self, params: Sources, statistics: Statistics) -> tuple[Sources, Statistics]:
        k, n, turn = self.n_components, statistics.n_rows, _turn(statistics, params.prior)
        change = np.eye(k + 1) + np.pad(turn, ((0, 1), (0, 0)))
        volume = n * np.linalg.slogdet(change)[1]
        after = replace(
            statistics,
            moments=statistics.moments.turned(change),
            t2=statistics.t2
            - volume
            + np.vdot(statistics.gradient + n * np.eye(k, k + 1), turn) / 2,
            t3=statistics.t3 + volume,
            gradient=-n * np.eye(k, k + 1),  # the turn has used it up
        )
        return _turned(self.m_step(params, statistics), turn), after

    def troubled(self, run: Run) -> bool:
        """Under a sharp prior, rows can be left at optima that suited an earlier shape."""
        return bool(run.params.prior.bend_width.min() < SHARP)

    def restarts(self, run: Run, rows: Rows, rng: np.random.Generator) -> list[Sources]:
        return [run.params]  # with every row's q found afresh

    def draw_latents(self, params: Sources, n_rows: int, rng: np.random.Generator) -> Array:
        return params.prior.draw(n_rows, rng)

    def pack(self, params: Sources) -> Array:
        parts = (params.loadings.T.ravel(), params.mean, np.sqrt(params.noise), params.prior.pack())
        return np.concatenate(parts)

    def unpack(self, vector: Array, like: Sources) -> Sources:
        size = (self.n_components + 2) * len(like.mean)
        parts = vector[:size].reshape(self.n_components + 2, -1)
        noise = np.maximum(parts[-1], np.sqrt(like.noise) / 2) ** 2
        noise = pooled(noise, np.ones_like(noise), self.groups)
        return Sources(parts[:-2].T, parts[-2], noise, like.prior.unpack(vector[size:]))


def blank_rows(block: Block) -> Array | None:
    """The rows with nothing observed, if any. Their ``q`` is the prior, and T2 and T3 cancel."""
    if block.observed is None:
        return None
    blank = ~block.observed.any(axis=1)
    return blank if blank.any() else None


def _settle(
    params: Sources,
    block: Block,
    mask: Array | None,
    sites: Sites | None,
    effort: tuple[float, int],
) -> Guess:
    problem = RowProblem(params.prior, *evidence(params, block, mask))
    best = problem.solve(*effort) if sites is None else problem.settle(sites, *effort)
    if (blank := blank_rows(block)) is not None:
        best.put(blank, (rows := problem.rows(blank)).guess(rows.standard))
    return best


def _turned(params: Sources, turn: Array) -> Sources:
    """The same predictions from the sources ``z + turn @ [z; 1]``."""
    loadings = params.loadings @ np.linalg.inv(np.eye(len(turn)) + turn[:, :-1])
    return replace(params, loadings=loadings, mean=params.mean - loadings @ turn[:, -1])


def _turn(statistics: Statistics, prior: SourcePrior) -> Array:
    """Newton's step, where the Hessian couples only the two turns of each pair of sources."""
    k, n = len(statistics.gradient), statistics.n_rows
    gradient = statistics.gradient / n + np.eye(k, k + 1)
    curvature = statistics.curvatures.max(axis=0) / n + np.eye(k, k + 1)
    step = gradient / np.maximum(curvature, LEAST_CURVATURE) * (not prior.learns)
    own, pull = curvature[:, :k], gradient[:, :k]
    least = (own + own.T - np.hypot(own - own.T, 2)) / 2
    own = own + np.maximum(LEAST_CURVATURE - least, 0)
    pairs = (own.T * pull - pull.T) / (own * own.T - 1)
    np.copyto(step[:, :k], pairs, where=~np.eye(k, dtype=bool))
    return step * LONGEST_TURN / max(np.linalg.norm(step, 2), LONGEST_TURN)
