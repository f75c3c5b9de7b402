"""Priors on independent sources, and their expectations under a Gaussian ``q``.

To add one, subclass `SourcePrior` with a ``log_density`` and a ``standard_draws``, list it in
`PRIORS`, and give its torch distribution in `latentry.models.sources`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cache
from math import lgamma, log, pi, sqrt
from typing import ClassVar, NamedTuple, Self

import numpy as np
from scipy.special import erf, roots_hermitenorm

from latentry.core import Array, stored
from latentry.data.devices import is_tensor, namespace

# Gauss-Hermite rules: the number of nodes, and the widest q that each serves, in `bend_width`s.
RULES = ((3, 0.2), (6, 0.5), (10, 0.9), (20, np.inf))


class Expected(NamedTuple):
    """``E log p(z)`` under ``N(mean, variance)``, for each of the (K, n) cells."""

    value: Array
    slope: Array  # its derivative in the mean
    bend: Array  # minus twice its derivative in the variance: the precision that it lends q
    sums: Array  # (S, K, n), for a prior that learns its shape


@dataclass(frozen=True)
class SourcePrior(ABC):
    """Source k is ``scale[k]`` times a variable with zero mean and unit variance."""

    name: ClassVar[str]
    # A prior that learns its own location and scale can also fit flat and skewed sources.
    learns: ClassVar[bool] = False

    scale: Array = field(default_factory=lambda: np.ones(1))

    @abstractmethod
    def log_density(self, z: Array) -> tuple[Array, Array]:
        """At unit scale, with its derivative. ``z`` may be an array or a tensor."""

    @abstractmethod
    def standard_draws(self, shape: tuple[int, int], rng: np.random.Generator) -> Array: ...

    def draw(self, n_rows: int, rng: np.random.Generator) -> Array:
        """(n, K)"""
        return self.standard_draws((n_rows, len(self.scale)), rng) * self.scale

    def expect(self, mean: Array, sd: Array) -> Expected:
        """By quadrature, with as few nodes as each row's widest source allows."""
        xp = namespace(mean)
        widest = xp.max(sd / self.bend_width[:, None], axis=0)
        kinds = sum(xp.astype(widest > limit, xp.int64) for _, limit in RULES)
        usual = int(xp.argmax(xp.bincount(kinds)))
        result = self.integrate(mean, sd, hermite(RULES[usual][0], mean))
        for kind, (n_nodes, _) in enumerate(RULES):
            if kind != usual and len(rows := xp.nonzero(kinds == kind)[0]):
                other = self.integrate(mean[:, rows], sd[:, rows], hermite(n_nodes, mean))
                for whole, part in zip(result, other, strict=True):
                    whole[..., rows] = part
        return result

    def integrate(self, mean: Array, sd: Array, rule: Rule) -> Expected:
        xp, scale = namespace(mean), self.scale[:, None]
        value, score = self.log_density((mean + sd * rule.nodes[:, None, None]) / scale)
        slope, by_sd = mix(rule.moments[:2], score) / scale
        value = mix(rule.moments[0], value) - xp.log(scale)
        return Expected(value, slope, -by_sd / sd, mean[None][:0])

    @property
    def bend_width(self) -> Array:
        """(K,) the distance over which the log-density's curvature changes."""
        return self.scale

    def likeliest_part(self, precision: Array, linear: Array) -> tuple[Array, ...] | None:
        """A second start for ``q``, where a row can have several optima.

        Given what a row says of each source, as a (K, n) precision and linear term, those of a
        Gaussian that stands in for the prior, and a measure of the doubt in that choice.
        """
        return None

    def started(self, sources: Array) -> Self:
        """This prior for (K, n) standardised estimates of the sources."""
        return replace(self, scale=np.ones(len(sources)))

    def updated(self, sums: Array) -> Self:
        """The M-step, from the (S, K) totals of `Expected.sums`."""
        return self

    @property
    def center(self) -> Array:
        """(K,) the sources' means."""
        return np.zeros_like(self.scale)

    @property
    def n_parameters(self) -> int:
        """Those of the shapes, beyond location and scale."""
        return 0

    def moved(self, order: Array, shift: Array, factor: Array) -> Self:
        """The prior of ``(z - shift)[order] * factor``."""
        return replace(self, scale=self.scale[order] * np.abs(factor))

    def pack(self) -> Array:
        return np.empty(0)

    def unpack(self, vector: Array) -> Self:
        return self


class Rule(NamedTuple):
    nodes: Array  # (Q,)
    powers: Array  # (Q, 3): 1, x and x^2
    moments: Array  # (3, Q): the weights times those


def mix(weights: Array, stack: Array) -> Array:
    """Weighted sums over the first axis of ``stack``."""
    return (weights @ stack.reshape(len(stack), -1)).reshape(*weights.shape[:-1], *stack.shape[1:])


def hermite(n_nodes: int, like: Array) -> Rule:
    """Gauss-Hermite quadrature for a standard normal, where ``like`` lives."""
    rule = _hermite(n_nodes)
    return Rule(*map(like.new_tensor, rule)) if is_tensor(like) else rule


@cache
def _hermite(n_nodes: int) -> Rule:
    nodes, weights = roots_hermitenorm(n_nodes)
    powers = np.vander(nodes, 3, increasing=True)
    return Rule(nodes, powers, powers.T * weights / weights.sum())


@stored("student_prior")
@dataclass(frozen=True)
class Student(SourcePrior):
    """Student's t, whose tails are heavy enough for rare, large events."""

    name = "student"
    df: float = 4.0

    def __post_init__(self) -> None:
        if not 2 < self.df < np.inf:
            raise ValueError(f"df must be finite and above 2, not {self.df}")

    def log_density(self, z: Array) -> tuple[Array, Array]:
        df, spread = self.df, z * z + (self.df - 2)
        constant = lgamma((df + 1) / 2) - lgamma(df / 2) + (df * log(df - 2) - log(pi)) / 2
        return constant - (df + 1) / 2 * namespace(z).log(spread), -(df + 1) * z / spread

    def standard_draws(self, shape: tuple[int, int], rng: np.random.Generator) -> Array:
        return rng.standard_t(self.df, shape) * sqrt(1 - 2 / self.df)


@stored("logistic_prior")
@dataclass(frozen=True)
class Logistic(SourcePrior):
    """The prior of Infomax."""

    name = "logistic"
    rate: ClassVar[float] = pi / sqrt(3)

    def log_density(self, z: Array) -> tuple[Array, Array]:
        xp, size = namespace(z), self.rate * abs(z)
        value = log(self.rate) - size - 2 * xp.log1p(xp.exp(-size))
        return value, -self.rate * xp.tanh(self.rate / 2 * z)

    def standard_draws(self, shape: tuple[int, int], rng: np.random.Generator) -> Array:
        return rng.logistic(0, 1 / self.rate, shape)


@stored("laplace_prior")
@dataclass(frozen=True)
class Laplace(SourcePrior):
    """The prior of the lasso. Quadrature would stumble on its kink, but is not needed."""

    name = "laplace"

    def log_density(self, z: Array) -> tuple[Array, Array]:
        return -log(2) / 2 - sqrt(2) * abs(z), -sqrt(2) * namespace(z).sign(z)

    def standard_draws(self, shape: tuple[int, int], rng: np.random.Generator) -> Array:
        return rng.laplace(0, sqrt(0.5), shape)

    def expect(self, mean: Array, sd: Array) -> Expected:
        xp, rate, distance = namespace(mean), sqrt(2) / self.scale[:, None], mean / (sqrt(2) * sd)
        sign = distance.erf() if is_tensor(distance) else erf(distance)
        at_kink = sqrt(2 / pi) * xp.exp(-xp.clip(distance * distance, max=100))
        value = xp.log(rate / 2) - rate * (mean * sign + sd * at_kink)
        return Expected(value, -rate * sign, rate * at_kink / sd, mean[None][:0])
