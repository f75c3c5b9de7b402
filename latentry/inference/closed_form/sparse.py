"""Sparse coding: sources that are mostly zero, and may outnumber the columns."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from latentry.core import Additive, Array, Block, Elbo, Rows, Settings
from latentry.data.devices import namespace, to_host
from latentry.data.rows import OneBlock
from latentry.inference import em
from latentry.inference.closed_form import encoding, packed
from latentry.inference.closed_form.form import ClosedForm
from latentry.inference.closed_form.linear import Moments, mask_of, pooled
from latentry.inference.closed_form.sources import START_ROWS, Sources
from latentry.inference.closed_form.spike_slab import LEAST_RATE, Codes, Coding, SpikeAndSlab
from latentry.methods import dictionary

SWEEPS = 2
# The first fit: its sample, its length and its search for codes.
FEWEST_ROWS, ROWS_PER_ATOM = 1000, 30
ROUGH = Settings(max_iter=40, tol=0.05, accelerate=False)
QUICK = encoding.Attempt(threshold=0.1, lasso_steps=30, caution=2.0, sweeps=4)


@dataclass(frozen=True)
class Statistics(Additive):
    moments: Moments
    counts: Array  # of the rows that use each atom
    t3: Any


@dataclass(frozen=True)
class Sparse(ClosedForm):
    """Unless ``thorough``, the first E-step makes only a quick search for the codes."""

    n_components: int
    thorough: bool = True

    def initialize(self, rows: Rows, rng: np.random.Generator) -> Sources:
        """A rough fit to a sample. The codes are best searched for once the atoms are known."""
        sample = to_host(rows.sample(max(FEWEST_ROWS, ROWS_PER_ATOM * self.n_components)))
        if sample.observed is not None and not sample.observed.any(axis=0).all():
            return self.random_start(rows, rng)
        rough, few = replace(self, thorough=False), OneBlock(sample, len(sample.values))
        return em.climb(rough, few, self.random_start(rows, rng), ROUGH).params

    def random_start(self, rows: Rows, rng: np.random.Generator) -> Sources:
        """A lasso dictionary from random atoms, with the noise and prior that its codes suggest."""
        block = to_host(rows.sample(START_ROWS))
        atoms, offset = dictionary.learn(block.values, mask_of(block), self.n_components, rng)
        block = to_host(rows.sample(1000))
        values, mask = block.values - offset, mask_of(block)
        codes = dictionary.lasso(atoms, values, mask, dictionary.THRESHOLD, 30)
        cells = np.ones_like(values) if mask is None else mask
        noise = ((values - codes @ atoms) ** 2 * cells).sum() / cells.sum()
        counts = (np.abs(codes) > dictionary.THRESHOLD / 2).sum(axis=0) + 1
        prior = SpikeAndSlab(
            counts / (len(codes) + 2), 0.0 * counts, ((codes**2).sum(axis=0) + 1) / counts
        )
        return Sources(atoms.T, offset, np.full(len(offset), max(noise, 1e-3)), prior)

    def infer(self, params: Sources, block: Block) -> Codes:
        return encoding.encode(Coding.of(params, params.prior, block))

    def e_step(self, params: Sources, block: Block, q: Array | None) -> tuple[Array, Statistics]:
        coding = Coding.of(params, params.prior, block)
        if q is None:
            q = encoding.encode(coding).mean if self.thorough else encoding.attempt(coding, QUICK)
        for _ in range(SWEEPS):
            codes, q = coding.sweep(q)
        counts, t3 = codes.active.sum(axis=1), codes.entropy.sum()
        return q, Statistics(diagonal_moments(block, q, codes.variance), counts, t3)

    def terms(self, params: Sources, statistics: Statistics) -> Elbo:
        sums = (part[:, None] for part in _sums(statistics))
        t2 = params.prior.expected(*sums, statistics.moments.n_rows).sum()
        return Elbo.of(statistics.moments.t1(params), float(t2), float(statistics.t3))

    def latent_terms(self, params: Sources, block: Block, q: Codes) -> tuple[Array, Array]:
        return q.t2(params.prior), q.entropy

    def m_step(self, params: Sources, statistics: Statistics) -> Sources:
        moments, (counts, first, second) = statistics.moments, _sums(statistics)
        loadings, mean = moments.regress()
        noise = pooled(moments.residuals(loadings, mean), moments.counts, None)
        rates = np.clip(counts / moments.n_rows, LEAST_RATE, 1 - LEAST_RATE)
        variances = np.maximum(
            second / counts - (first / counts) ** 2, 1e-9 * params.prior.variances
        )
        return Sources(loadings, mean, noise, SpikeAndSlab(rates, first / counts, variances))

    def draw_latents(self, params: Sources, n_rows: int, rng: np.random.Generator) -> Array:
        return params.prior.draw(n_rows, rng)

    def pack(self, params: Sources) -> Array:
        """Nothing: gains come from rows that change atoms, which extrapolation cannot foresee."""
        return np.empty(0)

    def unpack(self, vector: Array, like: Sources) -> Sources:
        return like


def _sums(statistics: Statistics) -> tuple[Array, Array, Array]:
    latent = statistics.moments.latent
    return statistics.counts, latent[:-1, -1], latent.diagonal()[:-1]


def diagonal_moments(block: Block, mean: Array, variance: Array) -> Moments:
    """`Moments.of` for a diagonal covariance, without its K^2 numbers a row."""
    xp, k = namespace(mean), len(mean)
    u, places = xp.concat([mean, xp.ones_like(mean[:1])]), packed.layout(k).diagonal
    total = packed.pack(u @ u.T)
    total[places] += variance.sum(axis=1)
    latent = packed.unpack(total)
    if block.observed is None:
        return Moments(block.squares, u @ block.values, latent, latent, 0.0)
    seen = (u.T[column] for column in block.observed.T)
    gapped = xp.stack([packed.pack(part.T @ part) for part in seen], axis=1)
    gapped[places] += variance @ mask_of(block)
    return Moments(block.squares, u @ block.values, latent, 0.0, gapped)
