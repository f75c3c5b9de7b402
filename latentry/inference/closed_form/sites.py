"""The best Gaussian ``q`` for each row under a prior that is not Gaussian.

That ``q`` is the likelihood times one Gaussian factor, or site, for each source. Natural-gradient
steps move the sites, and a row keeps a step only if its own ELBO rises.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentry.core import Array
from latentry.data.devices import namespace
from latentry.inference.closed_form import packed
from latentry.inference.closed_form.linear import Normal
from latentry.inference.closed_form.source_priors import SourcePrior


class Sites(NamedTuple):
    """``exp(linear z - precision z^2 / 2)``, as (K, n) arrays. A precision may be negative."""

    precision: Array
    linear: Array


class Guess(NamedTuple):
    """Sites, their ``q`` and the prior's `Expected` under it. The row index is always last."""

    precision: Array
    linear: Array
    mean: Array
    root: Array
    variance: Array
    height: Array  # the ELBO, but for a constant and T1's part in the mean
    value: Array
    slope: Array
    bend: Array
    sums: Array

    @property
    def normal(self) -> Normal:
        return Normal(self.mean, self.root)

    @property
    def pull(self) -> Array:
        """T1's gradient in the mean. From the sites it keeps its digits at any noise."""
        return self.precision * self.mean - self.linear

    @property
    def promise(self) -> Array:
        """About what each row has left to gain."""
        by_mean, by_variance = self.pull + self.slope, self.bend - self.precision
        return (self.variance * (by_mean**2 + self.variance * by_variance**2 / 2)).sum(axis=0) / 2

    def gain_over(self, other: Guess) -> Array:
        by_mean = ((self.pull + other.pull) * (self.mean - other.mean)).sum(axis=0) / 2
        return by_mean + self.height - other.height

    def rows(self, chosen: Array) -> Guess:
        return Guess(*(part[..., chosen] for part in self))

    def put(self, chosen: Array, other: Guess) -> None:
        for mine, theirs in zip(self, other, strict=True):
            mine[..., chosen] = theirs


@dataclass(frozen=True)
class RowProblem:
    """A prior, and the packed precision and linear term of the rows' `evidence`."""

    prior: SourcePrior
    precision: Array
    linear: Array

    def solve(self, enough: float, rounds: int) -> Guess:
        """From nothing: the better end of a standard normal's sites and the prior's own choice."""
        xp, first = namespace(self.linear), self.guess(self.standard)
        part = self.prior.likeliest_part(*_without_standard(first.mean, first.variance))
        # Only a part that is about as narrow as q can make a second optimum.
        sharp = () if part is None else xp.nonzero((part[0] * first.variance > 0.25).any(axis=0))[0]
        if not len(sharp):
            return self._climb(first, enough, rounds)
        sites = _choose_parts(self.prior, first.rows(sharp).normal)
        rival, best = (
            self.rows(sharp).settle(sites, enough, rounds),
            self._climb(first, enough, rounds),
        )
        better = rival.gain_over(best.rows(sharp)) > 1e-6
        best.put(sharp[better], rival.rows(better))
        return best

    def settle(self, sites: Sites, enough: float, rounds: int) -> Guess:
        """From the sites that other parameters left."""
        xp, best = namespace(self.linear), self.guess(sites)
        if len(lost := xp.nonzero(~xp.isfinite(best.height))[0]):
            best.put(lost, (rows := self.rows(lost)).guess(rows.standard))
        return self._climb(best, enough, rounds)

    @property
    def standard(self) -> Sites:
        xp = namespace(self.linear)
        return Sites(xp.ones_like(self.linear), xp.zeros_like(self.linear))

    def _climb(self, best: Guess, enough: float, rounds: int) -> Guess:
        """Step each row, in place, until it has less than ``enough`` nats left to gain."""
        xp = namespace(self.linear)
        live = xp.nonzero(best.promise > enough)[0]
        here, length = best.rows(live), xp.ones_like(best.height[live])
        for _ in range(rounds):
            if not len(live):
                break
            step = length * (here.bend - here.precision)
            linear = here.linear + length * (here.pull + here.slope) + step * here.mean
            there = self.rows(live).guess(Sites(here.precision + step, linear))
            gain = there.gain_over(here)
            # A gain far below the promise is the mark of a step that overshot.
            full = gain > length * here.promise / 2
            length = xp.where(full, xp.clip(1.5 * length, max=1), length / 2)
            if len(fell := xp.nonzero(~(gain > 0))[0]):
                there.put(fell, here.rows(fell))
            best.put(live, there)
            going = xp.nonzero(length * there.promise > enough)[0]
            live, here, length = live[going], there.rows(going), length[going]
        return best

    def guess(self, sites: Sites) -> Guess:
        """NaN marks a row whose sites leave it no proper ``q``."""
        xp, (k, n) = namespace(self.linear), self.linear.shape
        total = xp.empty(
            (len(self.precision), n), dtype=self.linear.dtype, device=self.linear.device
        )
        total[:] = self.precision
        total[packed.layout(k).diagonal] += sites.precision
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            root = packed.bordered_root(total)
            mean = packed.times(root, packed.times(root, self.linear + sites.linear), True)
            variance = xp.einsum("akn,akn->kn", root, root)
            expected = self.prior.expect(mean, xp.sqrt(variance))
            height = (expected.value + sites.precision * variance / 2).sum(axis=0)
            height += Normal(mean, root).entropy
        precision, linear = (xp.asarray(part, copy=True) for part in sites)  # `put` writes to them
        return Guess(precision, linear, mean, root, variance, height, *expected)

    def rows(self, chosen: Array) -> RowProblem:
        precision = self.precision if self.precision.shape[1] == 1 else self.precision[:, chosen]
        return RowProblem(self.prior, precision, self.linear[:, chosen])


def _choose_parts(prior: SourcePrior, q: Normal) -> Sites:
    """Replace the standard sites of ``q`` by parts of the prior, the surest source first."""
    xp, mean, covariance = namespace(q.mean), q.mean, packed.unpack(q.covariance)
    sites, rows = Sites(0 * mean, 0 * mean), xp.arange(mean.shape[1], device=mean.device)
    for _ in mean:
        variance = xp.clip(xp.einsum("kkn->kn", covariance), min=1e-12)
        precision, linear, doubt = prior.likeliest_part(*_without_standard(mean, variance))  # type: ignore[misc]
        here = xp.argmin(xp.where(sites.precision > 0, xp.inf, doubt), axis=0), rows
        sites.precision[here], sites.linear[here] = precision[here], linear[here]
        extra, column = precision[here] - 1, covariance[:, here[0], rows]
        gain = column / xp.clip(1 + extra * variance[here], min=1e-12)
        mean = mean + gain * (linear[here] - extra * mean[here])
        covariance = covariance - (extra * gain)[:, None] * column
    return sites


def _without_standard(mean: Array, variance: Array) -> tuple[Array, Array]:
    """The precision and linear term of each source, once a standard normal site is taken out."""
    return namespace(mean).clip(1 / variance - 1, min=0), mean / variance
