"""Variational EM for ``x = W z + b + noise`` with a binary ``z``."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from latentry.core import Additive, Array, Block, Elbo, Rows, Run
from latentry.data.features import UNLABELLED, Binary, Groups, coupling_limit, singletons
from latentry.inference.closed_form import linear, packed
from latentry.inference.closed_form.binary import starts
from latentry.inference.closed_form.binary.energy import Energy, log_partition, sigmoid
from latentry.inference.closed_form.binary.families import (
    FULL,
    STEP,
    Blocks,
    Effort,
    Factorized,
    LowRank,
    Posterior,
    first_guess,
    search,
)
from latentry.inference.closed_form.binary.prior import (
    Grouped,
    Independent,
    Marks,
    Tally,
    log_normalizer,
)
from latentry.inference.closed_form.form import ClosedForm

# In rows. It holds a loading still where its feature never varies, and costs the M-step nothing
# elsewhere, as it pulls towards the last value.
RIDGE = 1e-7


@dataclass(frozen=True)
class Statistics(Additive):
    moments: linear.Moments
    tally: Tally
    entropy: Any

    @property
    def second(self) -> Array:
        return self.moments.latent[:-1, :-1]


class State(NamedTuple):
    marks: Marks
    q: Any


@dataclass(frozen=True)
class BinaryForm(ClosedForm):
    """Columns with one number in ``views`` share their noise.

    ``groups`` are discovered where they are None. ``textbook`` leaves out the search.
    """

    n_components: int
    views: Array
    family: str = "factorized"
    prior: Independent = Independent("asymmetric")  # noqa: RUF009
    groups: Groups | None = None
    group_size: int = 4
    rank: int = 2
    textbook: bool = False

    @property
    def plain(self) -> BinaryForm:
        """The same with independent features in ``q`` and in the prior."""
        return replace(self, family="factorized", prior=Independent(self.prior.label_noise))

    def initialize(self, rows: Rows, rng: np.random.Generator) -> Binary:
        return starts.find(self, rows, rng)

    def random_start(self, rows: Rows, rng: np.random.Generator) -> Binary:
        return starts.find(self, rows, rng)  # its search is random, and a blind start is hopeless

    def e_step(self, params: Binary, block: Block, q: State | None) -> tuple[State, Statistics]:
        marks, last = q or (self.marks(params, block), None)
        mask = linear.mask_of(block)
        posterior = self._posterior(params, block, mask, marks, last, STEP)
        return State(marks, posterior.state), self.statistics(params, block, mask, marks, posterior)

    def statistics(
        self, params: Binary, block: Block, mask: Array, marks: Marks, q: Posterior
    ) -> Statistics:
        covariance, entropy = q.totals() if mask is None else (q.covariance, q.entropy.sum())
        moments = linear.Moments.of(block, mask, q.mean, covariance)
        return Statistics(moments, self.prior.tally(params, marks, q.mean), entropy)

    def m_step(self, params: Binary, statistics: Statistics) -> Binary:
        moments = statistics.moments
        last = np.vstack([params.loadings.T, params.mean])
        held = replace(moments, cross=moments.cross + RIDGE * last)
        loadings, mean = held.regress(np.full(len(last), RIDGE))
        noise = linear.pooled(moments.residuals(loadings, mean), moments.counts, self.views)
        params = replace(params, loadings=loadings, mean=mean, noise=noise)
        return self.prior.m_step(params, statistics.tally, statistics.second)

    def terms(self, params: Binary, statistics: Statistics) -> Elbo:
        t2 = self.prior.t2(params, statistics.tally, statistics.second)
        return Elbo.of(statistics.moments.t1(params), t2, float(statistics.entropy))

    def infer(self, params: Binary, block: Block) -> Posterior:
        marks = Marks.of(block, self.n_components, None)
        return self._posterior(params, block, linear.mask_of(block), marks, None, FULL)

    def latent_terms(self, params: Binary, block: Block, q: Posterior) -> tuple[Array, Array]:
        logits = Marks.of(block, self.n_components, None).logits(params)
        t2 = (logits * q.mean).sum(axis=0) - log_normalizer(params, logits)
        if params.coupling.any():
            t2 += packed.pack(params.coupling) @ (q.covariance + packed.outer(q.mean))
        return t2, q.entropy

    def log_evidence(self, params: Binary, block: Block) -> Array:
        """Each row's exact ``log p(x | labels)``."""
        energy, constant = self._log_joint(params, block)
        return constant + log_partition(energy)

    def bound_from(self, params: Binary, block: Block, mean: Array) -> Array:
        """Each row's ELBO by blocks, a few sweeps from a ``mean`` that is nearly right."""
        energy, constant = self._log_joint(params, block)
        return constant + Blocks.fit(params.groups, energy, mean, STEP).bound(energy)

    def unlabelled(self, params: Binary) -> Posterior:
        """The prior of a row with no labels."""
        return self.before_data(params, params.logits[UNLABELLED, :, None])

    def before_data(self, params: Binary, logits: Array) -> Posterior:
        """The prior of rows with these (K, n) logits."""
        if not params.coupling.any():
            return Factorized(sigmoid(logits))
        return Blocks.swept(params.groups, Energy(logits, -params.coupling[..., None]), logits * 0)

    def draw_latents(self, params: Binary, n_rows: int, rng: np.random.Generator) -> Array:
        prior = self.unlabelled(params)
        return prior.at(rng.random((n_rows, self.n_components + 1, 1)))[..., 0]

    def pack(self, params: Binary) -> Array:
        parts = (params.loadings.T, params.mean, params.noise, sigmoid(params.logits))
        return np.concatenate([*map(np.ravel, parts), params.coupling.ravel() / 10])

    def unpack(self, vector: Array, like: Binary) -> Binary:
        k, ties = self.n_components, self.prior.ties(like)
        by_column, rates, coupling = np.split(vector, [-k * (k + 3), -k * k])
        by_column = by_column.reshape(k + 2, -1)
        noise = linear.pooled(by_column[-1], np.ones_like(like.noise), self.views)
        rates, limit = rates.reshape(3, k).clip(1e-15, 1 - 1e-15), coupling_limit(like.counts)
        return replace(
            like,
            loadings=by_column[:-2].T,
            mean=by_column[-2],
            noise=noise,
            logits=ties.logits(ties.free(np.log(rates / (1 - rates)))),
            coupling=(10 * coupling.reshape(k, k)).clip(-limit, limit),
        )

    def troubled(self, run: Run) -> bool:
        return len(run.history) > 3

    def restarts(self, run: Run, rows: Rows, rng: np.random.Generator) -> Iterable[Binary]:
        """From its own end with a fresh ``q``, which frees the rows that stuck on the way."""
        return [run.params]

    def marks(self, params: Binary, block: Block) -> Marks:
        groups = params.groups if isinstance(self.prior, Grouped) else None
        return Marks.of(block, self.n_components, groups)

    def _log_joint(self, params: Binary, block: Block) -> tuple[Energy, Array]:
        """The energy, and the constant that it leaves out."""
        logits = Marks.of(block, self.n_components, None).logits(params)
        evidence = linear.evidence(params, block, linear.mask_of(block))
        energy = Energy.of(*evidence, logits, params.coupling)
        # One row of features and loadings serves, as every feature is off.
        nothing = replace(params, loadings=params.loadings[:, :1])
        all_off = linear.row_t1(nothing, block, Factorized(np.zeros((1, len(block.values)))))
        return energy, all_off - log_normalizer(params, logits)

    def _posterior(
        self, params: Binary, block: Block, mask: Array, marks: Marks, last: Any, effort: Effort
    ) -> Posterior:
        evidence, logits = linear.evidence(params, block, mask), marks.logits(params)
        energy = Energy.of(*evidence, logits, params.coupling)
        if self.family == "exact":
            return Blocks.swept((sum(singletons(len(logits)), ()),), energy, energy.fields * 0)
        if last is None:
            last = search(energy, first_guess(*evidence, logits))
            if self.family != "factorized":
                last = effort.ascend(energy, last)
            if self.family == "lowrank":
                last = LowRank.split(self.rank, energy, last)
        if self.family == "lowrank":
            return LowRank.fit(energy, last, effort)
        if self.family == "blocks":
            return Blocks.fit(params.groups, energy, last, effort)
        return Factorized(effort.ascend(energy, last))
