"""The sparse prior, and the ``q`` that goes with it: each code is zero, or else Gaussian.

Densities are with respect to a unit mass at zero plus length. ``q`` is a product over the codes,
so a sweep costs K^2 a row, and each of its K steps is the exact optimum of one factor.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from latentry.core import Array, Block, Linear, stored
from latentry.data.devices import namespace
from latentry.inference.closed_form.linear import LOG_2PI, mask_of

LEAST_RATE = 1e-6
# Log-odds beyond this change no digit of a sum, and their exponentials are slow.
SURE = 60.0


@stored("spike_and_slab")
@dataclass(frozen=True)
class SpikeAndSlab:
    """Code k is ``N(means[k], variances[k])`` with probability ``rates[k]``, and else zero."""

    rates: Array
    means: Array
    variances: Array

    name = "spike_and_slab"

    @property
    def center(self) -> Array:
        """Where the codes are reported from: zero, so that they stay sparse."""
        return np.zeros_like(self.rates)

    @property
    def n_parameters(self) -> int:
        return 2 * len(self.rates)

    def draw(self, n_rows: int, rng: np.random.Generator) -> Array:
        shape = (n_rows, len(self.rates))
        return rng.normal(self.means, np.sqrt(self.variances), shape) * (
            rng.random(shape) < self.rates
        )

    def moved(self, order: Array, shift: Array, factor: Array) -> Self:
        return type(self)(
            self.rates[order], self.means[order] * factor, self.variances[order] * factor**2
        )

    def expected(self, counts: Array, first: Array, second: Array, n_rows: float) -> Array:
        """T2 for each code, from (K, ...) sums of ``z != 0``, ``z`` and ``z^2`` over ``n_rows``."""
        xp = namespace(counts)
        rates, means, variances = (a[:, None] for a in (self.rates, self.means, self.variances))
        on = xp.log(rates) - (LOG_2PI + xp.log(variances) + means**2 / variances) / 2
        spread = (2 * means * first - second) / (2 * variances)
        return counts * on + (n_rows - counts) * xp.log1p(-rates) + spread


@dataclass(frozen=True)
class Codes:
    """``q`` for each of the (K, n) codes."""

    logit: Array  # of not being zero
    slab_mean: Array
    slab_variance: Array  # (K, 1) where the rows share it

    @cached_property
    def active(self) -> Array:
        return 1 / (1 + namespace(self.logit).exp(-self.logit))

    @cached_property
    def mean(self) -> Array:
        return self.active * self.slab_mean

    @cached_property
    def variance(self) -> Array:
        return self.active * self.slab_variance + self.mean * (self.slab_mean - self.mean)

    @property
    def entropy(self) -> Array:
        xp = namespace(self.logit)
        slab = (LOG_2PI + 1 + xp.log(self.slab_variance)) / 2
        return ((1 - self.active) * self.logit - xp.log(self.active) + self.active * slab).sum(
            axis=0
        )

    def t2(self, prior: SpikeAndSlab) -> Array:
        return prior.expected(self.active, self.mean, self.variance + self.mean**2, 1).sum(axis=0)

    def draw(self, rng: np.random.Generator) -> Array:
        slab = rng.normal(self.slab_mean, np.sqrt(self.slab_variance))
        return slab * (rng.random(np.shape(slab)) < self.active)


@dataclass(frozen=True)
class Coding:
    """Rows to be coded, in units of the noise, with the row index last."""

    prior: SpikeAndSlab
    atoms: Array  # (K, D)
    values: Array  # (D, n), centred, and zero where missing
    mask: Array | None

    @classmethod
    def of(cls, params: Linear, prior: SpikeAndSlab, block: Block) -> Coding:
        unit, mask = params.noise**-0.5, mask_of(block)
        values = (block.values - params.mean) * unit
        if mask is None:
            return cls(prior, params.loadings.T * unit, values.T, None)
        return cls(prior, params.loadings.T * unit, row_last(values * mask), row_last(mask))

    def rows(self, chosen: Array) -> Coding:
        mask = None if self.mask is None else row_last(self.mask.T[chosen])
        return Coding(self.prior, self.atoms, row_last(self.values.T[chosen]), mask)

    @cached_property
    def strength(self) -> Array:
        """The precision that a row gives each code, were the others known."""
        squares = self.atoms**2
        return squares.sum(axis=1, keepdims=True) if self.mask is None else squares @ self.mask

    @cached_property
    def n_cells(self) -> Array:
        """Observed in each row, but at least one."""
        if self.mask is None:
            return len(self.values)
        return namespace(self.mask).clip(self.mask.sum(axis=0), min=1)

    @cached_property
    def _complete(self) -> tuple[Array, Array]:
        gram = self.atoms @ self.atoms.T
        gram *= 1 - namespace(gram).eye(len(gram), dtype=gram.dtype, device=gram.device)
        return self.atoms @ self.values, gram

    def residual(self, mean: Array) -> Array:
        residual = self.values - self.atoms.T @ mean
        return residual if self.mask is None else residual * self.mask

    def height(self, q: Codes) -> Array:
        """Each row's ELBO, but for a constant."""
        misfit = (self.residual(q.mean) ** 2).sum(axis=0) + (self.strength * q.variance).sum(axis=0)
        return q.t2(self.prior) + q.entropy - misfit / 2

    def sweep(
        self, mean: Array, heat: Array | float = 1.0, rng: np.random.Generator | None = None
    ) -> tuple[Codes, Array]:
        """Update each code in turn, from the means of an earlier ``q``; give ``q`` and its means.

        ``heat`` multiplies each row's noise variance. With ``rng``, draws take the means' place,
        which makes this a Gibbs sweep.
        """
        xp, prior = namespace(mean), self.prior
        own, pull = 1 / prior.variances[:, None], (prior.means / prior.variances)[:, None]
        variance = 1 / (self.strength / heat + own)
        odds = xp.log(prior.rates / (1 - prior.rates))[:, None]
        odds = odds + (xp.log(variance * own) - pull * pull / own) / 2
        mean, logit, slab = xp.asarray(mean, copy=True), xp.empty_like(mean), xp.empty_like(mean)
        residual = None if self.mask is None else self.residual(mean)
        for k, atom in enumerate(self.atoms):
            if residual is None:
                field = self._complete[0][k] - self._complete[1][k] @ mean
            else:
                field = atom @ residual + self.strength[k] * mean[k]
            field = field / heat + pull[k]
            slab[k] = field * variance[k]
            logit[k] = xp.clip(odds[k] + field * slab[k] / 2, -SURE, SURE)
            if rng is None:
                new = slab[k] / (1 + xp.exp(-logit[k]))
            else:
                new = rng.normal(slab[k], variance[k] ** 0.5) * (
                    rng.logistic(size=len(field)) < logit[k]
                )
            if residual is not None:
                residual -= self.mask * (new - mean[k]) * atom[:, None]
            mean[k] = new
        return Codes(logit, slab, variance), mean


def row_last(values: Array) -> Array:
    """(n, D) as a contiguous (D, n)."""
    return values.T.reshape(-1).reshape(values.shape[1], len(values))
