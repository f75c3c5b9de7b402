"""A mixture of Gaussians for each source, whose shape is learned with the mixing."""

from dataclasses import dataclass, field, replace
from math import pi
from typing import Self

import numpy as np

from latentry.core import Array, stored
from latentry.data.devices import namespace
from latentry.inference.closed_form.source_priors import Expected, Rule, SourcePrior, hermite, mix

# Weights, means and variances to start from: for a peaked source and for a flat one.
SHAPES = (
    ((0.4, 0.45, 0.15), (0.0, 0.0, 0.0), (0.15, 0.9, 3.5)),
    ((0.3, 0.4, 0.3), (-1.15, 0.0, 1.15), (0.15, 0.3, 0.15)),
)
START_QUANTILES = 200
START_STEPS = 15
# A component with this few rows keeps this share of its source's variance; with more, far less.
FEW_ROWS, NARROWEST = 25, 0.15


@stored("mixture_prior")
@dataclass(frozen=True)
class Mixture(SourcePrior):
    """``weights``, ``means`` and ``variances`` are (components, K), and ``scale`` is one."""

    name = "mixture"
    learns = True

    weights: Array = field(default_factory=lambda: np.ones((1, 1)))
    means: Array = field(default_factory=lambda: np.zeros((1, 1)))
    variances: Array = field(default_factory=lambda: np.ones((1, 1)))
    floors: Array = 0.0  # the least share of its source's variance that each may have

    def log_density(self, z: Array) -> tuple[Array, Array]:
        """``z`` is (K, n)."""
        return self.integrate(z, namespace(z).ones_like(z), hermite(1, z))[:2]

    def standard_draws(self, shape: tuple[int, int], rng: np.random.Generator) -> Array:
        chosen = (rng.random(shape)[:, None] > self.weights.cumsum(axis=0)[:-1]).sum(axis=1)
        place = (chosen, np.arange(shape[1]))
        return rng.normal(self.means[place], np.sqrt(self.variances[place]))

    def integrate(self, mean: Array, sd: Array, rule: Rule) -> Expected:
        xp, precision = namespace(mean), 1 / self.variances[:, :, None]
        offset = mean - self.means[:, :, None]  # (M, K, n)
        # A component's log-density is a quadratic in the node, so one product gives them all.
        pull = offset * precision
        peak = xp.log(self.weights / xp.sqrt(2 * pi * self.variances))[:, :, None]
        quadratics = xp.stack([peak - pull * offset / 2, pull * -sd, precision * (sd * sd / -2)])
        shares = mix(rule.powers, quadratics)  # (Q, M, K, n)
        top = xp.max(shares, axis=1, keepdims=True)
        shares -= top
        xp.exp(xp.clip(shares, min=-200, out=shares), out=shares)  # underflow is slow
        total = shares.sum(axis=1, keepdims=True)
        shares *= 1 / total
        value = mix(rule.moments[0], (top + xp.log(total))[:, 0])

        sums = mix(rule.moments, shares)  # each component's share of 1, x and x^2
        slope = -(pull * sums[0] + precision * sd * sums[1]).sum(axis=0)
        bend = (pull * sums[1] / sd + precision * sums[2]).sum(axis=0)
        sums[2] = sd * (mean * sums[1] + sd * sums[2])  # and now of 1, z and z^2
        sums[1] = mean * sums[0] + sd * sums[1]
        sums[2] += mean * sums[1]
        return Expected(value, slope, bend, xp.reshape(sums, (-1, *mean.shape)))

    @property
    def bend_width(self) -> Array:
        xp = namespace(self.variances)
        return xp.sqrt(xp.min(self.variances, axis=0))

    def likeliest_part(self, precision: Array, linear: Array) -> tuple[Array, Array, Array]:
        xp, own = namespace(linear), 1 / self.variances[:, :, None]
        pull, total = self.means[:, :, None] * own, own + precision
        fit = (pull + linear) ** 2 / total - pull * pull / own + xp.log(own / total)
        fit = fit / 2 + xp.log(self.weights)[:, :, None]
        best = xp.argmax(fit, axis=0)
        doubt = xp.exp(xp.clip(fit - xp.max(fit, axis=0), min=-30)).sum(axis=0)
        sources = xp.arange(len(linear), device=linear.device)[:, None]
        return own[best, sources, 0], pull[best, sources, 0], doubt

    def started(self, sources: Array) -> Self:
        """For each source, the better of two shapes after a short EM on its quantiles."""
        k, n = sources.shape
        count = min(n, START_QUANTILES)
        points = np.sort(sources, axis=1)[:, ((np.arange(count) + 0.5) * n / count).astype(int)]
        points = np.tile(points, (len(SHAPES), 1))
        blur = np.full_like(points, 0.05)
        both = type(self)(np.ones(len(points)), *np.repeat(np.stack(SHAPES, 2), k, axis=2))
        for _ in range(START_STEPS):
            expected = both.integrate(points, blur, hermite(2, points))
            both = both.updated(expected.sums.sum(axis=2) * (n / count))
        best = expected.value.sum(axis=1).reshape(-1, k).argmax(axis=0) * k + np.arange(k)
        return both.moved(best, np.zeros(len(points)), np.ones(k))

    def updated(self, sums: Array) -> Self:
        counts, first, second = sums.reshape(3, *self.weights.shape)
        counts = counts + 1e-12
        means = first / counts
        variances = np.maximum(second / counts - means**2, 0)
        ideal = type(self)(self.scale, counts / counts.sum(axis=0), means, variances)
        # A component with few rows could shrink onto them for an unbounded gain.
        floors = NARROWEST * np.minimum(FEW_ROWS / counts, 1) ** 8 + 1e-10
        floors = np.minimum(floors, self.variances / self.spread)
        if (variances >= floors * ideal.spread).all():
            return replace(ideal, floors=floors)
        (new, new_fit), (old, old_fit) = (
            p._scaled_to(ideal) for p in (ideal._floored(floors), self)
        )
        weights, means, variances = np.where(new_fit >= old_fit, new, old)
        return type(self)(self.scale, weights, means, variances, floors)

    def _floored(self, floors: Array) -> Self:
        """With each variance at least its share, ``floors``, of its source's."""
        low = self.variances < floors * self.spread
        rest = self.spread - (low * self.weights * self.variances).sum(axis=0)
        spread = rest / (1 - (low * self.weights * floors).sum(axis=0))
        return replace(self, variances=np.maximum(self.variances, floors * spread), floors=floors)

    def _scaled_to(self, ideal: Mixture) -> tuple[Array, Array]:
        """The weights, means and variances at the scale that best fits ``ideal``, and that fit."""
        mine, theirs = self.means - ideal.center, ideal.means - ideal.center
        square = (ideal.weights * (ideal.variances + theirs**2) / self.variances).sum(axis=0)
        cross = (ideal.weights * theirs * mine / self.variances).sum(axis=0)
        factor = 2 * square / (cross + np.sqrt(cross**2 + 4 * square))
        variances = self.variances * factor**2
        misfit = (ideal.variances + (theirs - factor * mine) ** 2) / variances + np.log(variances)
        fit = (ideal.weights * (np.log(self.weights) - misfit / 2)).sum(axis=0)
        return np.stack([self.weights, ideal.center + factor * mine, variances]), fit

    @property
    def spread(self) -> Array:
        """(K,) the sources' variances."""
        return (self.weights * (self.variances + (self.means - self.center) ** 2)).sum(axis=0)

    @property
    def center(self) -> Array:
        return (self.weights * self.means).sum(axis=0)

    @property
    def n_parameters(self) -> int:
        return 3 * self.weights[1:].size

    def moved(self, order: Array, shift: Array, factor: Array) -> Self:
        means, variances = (self.means - shift)[:, order], self.variances[:, order]
        return type(self)(
            np.ones(len(order)), self.weights[:, order], means * factor, variances * factor**2
        )

    def pack(self) -> Array:
        # Square roots put a step on the scale of the information that the rows hold about it.
        return np.stack([np.sqrt(self.weights), self.means, np.sqrt(self.variances)]).ravel()

    def unpack(self, vector: Array) -> Self:
        roots, means, sds = vector.reshape(3, *self.weights.shape)
        weights = np.maximum(roots, np.sqrt(self.weights) / 2) ** 2
        variances = np.maximum(sds, np.sqrt(self.variances) / 2) ** 2
        return type(self)(self.scale, weights / weights.sum(axis=0), means, variances)._floored(
            self.floors
        )
