"""The families of ``q``. Each contains the factorized one and starts from it, so is no lower.

Every array has the row index last. A family's ``state`` is what the next E-step starts from.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from latentry.core import Array
from latentry.data.devices import namespace
from latentry.data.features import Groups, states
from latentry.inference.closed_form import packed
from latentry.inference.closed_form.binary.energy import (
    Energy,
    entropy,
    like,
    normalized,
    settle,
    sigmoid,
    state_products,
    swap,
    sweep,
)
from latentry.inference.closed_form.linear import Normal


class Effort(NamedTuple):
    """How far `settle` goes, and whether entries at 0 or 1 are skipped."""

    tol: float
    sweeps: int
    skip: bool

    def ascend(self, energy: Energy, mean: Array) -> Array:
        return settle(partial(sweep, skip=self.skip), energy, mean, self.tol, self.sweeps)


STEP = Effort(1e-2, 3, True)
ROUGH = Effort(1e-2, 30, False)
FULL = Effort(1e-9, 500, False)
SWAPS = 4


def first_guess(precision: Array, linear: Array, logits: Array) -> Array:
    """Each feature's probability if the others were Gaussian, with their prior's moments."""
    xp = namespace(linear)
    spread = 0.2  # one variance for all rows lets complete rows share a matrix
    prior = sigmoid(logits)
    normal = Normal.solve(precision, linear + prior / spread, 1 / spread)
    tightness = 1 / xp.einsum("akn,akn->kn", normal.root, normal.root)
    return sigmoid(logits + (normal.mean - 0.5) * tightness - (prior - 0.5) / spread)


def search(energy: Energy, guess: Array) -> Array:
    """A factorized optimum for each row, which no change of one or two features improves."""

    def swap_and_ascend(part: Energy, mean: Array) -> Array:
        swapped = swap(part, mean)
        rows = namespace(mean).nonzero((swapped != mean).any(axis=0))[0]
        if len(rows):
            swapped[:, rows] = ROUGH.ascend(part.take(rows), swapped[:, rows])
        return swapped

    return settle(swap_and_ascend, energy, ROUGH.ascend(energy, guess), 0.0, SWAPS)


class Posterior(ABC):
    mean: Array  # (K, n)

    @property
    @abstractmethod
    def covariance(self) -> Array:
        """Packed, for each row."""

    @property
    @abstractmethod
    def entropy(self) -> Array:
        """T3 for each row."""

    @abstractmethod
    def at(self, uniforms: Array) -> Array:
        """(S, K, n) draws from (S, K + 1, n or 1) uniform numbers."""

    @property
    def state(self) -> Any:
        return self.mean

    def totals(self) -> tuple[Array, Array]:
        """The covariance's mean over the rows, as a batch of one, and the entropy's sum."""
        return self.covariance.mean(axis=1)[:, None], self.entropy.sum()

    def draw(self, rng: np.random.Generator) -> Array:
        return self.at(rng.random((1, len(self.mean) + 1, self.mean.shape[1])))[0]


@dataclass(frozen=True)
class Factorized(Posterior):
    mean: Array

    @cached_property
    def variance(self) -> Array:
        return self.mean * (1 - self.mean)

    @property
    def covariance(self) -> Array:
        return _diagonal(self.variance)

    @property
    def entropy(self) -> Array:
        return entropy(self.mean).sum(axis=0)

    def totals(self) -> tuple[Array, Array]:
        unsettled = self.mean[self.variance > 0]
        return _diagonal(self.variance.mean(axis=1)[:, None]), entropy(unsettled).sum()

    def at(self, uniforms: Array) -> Array:
        return (uniforms[:, :-1] < self.mean).astype(np.float64)


class Certain(Factorized):
    """Features taken at face value: even a half, which stands for a gap, adds no variance."""

    @cached_property
    def variance(self) -> Array:
        return np.zeros_like(self.mean)


@dataclass(frozen=True)
class Blocks(Posterior):
    """Independent groups, each with a probability for every one of its states."""

    mean: Array
    groups: Groups
    tables: tuple[Array, ...]  # (2^size, n) each

    @classmethod
    def swept(cls, groups: Groups, energy: Energy, mean: Array) -> Blocks:
        mean, tables = mean * 1, []
        for group in groups:
            tables.append(normalized(energy.given(group, mean).table())[0])
            mean[list(group)] = (like(states(len(group)), mean).T @ tables[-1]).clip(max=1)
        return cls(mean, groups, tuple(tables))

    @classmethod
    def fit(cls, groups: Groups, energy: Energy, mean: Array, effort: Effort) -> Blocks:
        if len(groups) > 1:
            step = lambda part, start: cls.swept(groups, part, start).mean  # noqa: E731
            mean = settle(step, energy, mean, effort.tol, effort.sweeps - 1)
        return cls.swept(groups, energy, mean)

    @cached_property
    def covariance(self) -> Array:
        covariance = _diagonal(self.mean * 0)
        for group, table in zip(self.groups, self.tables, strict=True):
            places = packed.pack(packed.layout(len(self.mean)).square[np.ix_(group, group)])
            second = like(state_products(len(group)), table).T @ table
            covariance[places] = second - packed.outer(self.mean[list(group)])
        return covariance

    @property
    def entropy(self) -> Array:
        xp = namespace(self.mean)
        return -sum((table * xp.log(table)).sum(axis=0) for table in self.tables)

    def bound(self, energy: Energy) -> Array:
        """Each row's ELBO, less the constant."""
        total = energy.expected(self.mean) + self.entropy
        for group, table in zip(self.groups, self.tables, strict=True):
            within = state_products(len(group)).T @ table - packed.outer(self.mean[list(group)])
            total -= (within * packed.pack(energy.coupling[np.ix_(group, group)])).sum(axis=0)
        return total

    def at(self, uniforms: Array) -> Array:
        z = np.empty((len(uniforms), *self.mean.shape))
        for group, table in zip(self.groups, self.tables, strict=True):
            chosen = _choose(table, uniforms[:, group[0]])
            z[:, list(group)] = np.moveaxis(states(len(group))[chosen], 2, 1)
        return z


@dataclass(frozen=True)
class LowRank(Posterior):
    """A mixture of ``rank + 1`` factorized parts, whose covariance is diagonal plus low rank.

    Part ``m`` pins a row's first ``m`` pivot features at their likelier values, and the next
    at its other value. No state is in two parts, so the entropy is exact.
    """

    weights: Array  # (M, n)
    means: Array  # (M, K, n)
    pins: Array  # (M, K, n): 1 where a feature is pinned on, -1 off, and 0 where it is free

    @classmethod
    def split(cls, rank: int, energy: Energy, mean: Array) -> tuple[Array, Array]:
        """The state of a factorized ``q``, with pivots where it misses most dependence."""
        xp, (n_features, n_rows) = namespace(mean), mean.shape
        variance = 1 / (2 + 2 * xp.cosh(energy.drive(mean).clip(-300, 300)))
        missed = variance * packed.times(energy.coupling**2, variance)
        pivots, rows = xp.argsort(-missed, axis=0, stable=True), like(np.arange(n_rows), mean)
        rank = min(rank, n_features)
        pins = xp.zeros((rank + 1, *mean.shape), dtype=mean.dtype, device=mean.device)
        for m in range(rank):
            likelier = xp.astype(mean[pivots[m], rows] > 0.5, mean.dtype) * 2 - 1
            pins[m + 1 :, pivots[m], rows] = likelier
            pins[m, pivots[m], rows] = -likelier
        return xp.where(pins == 0, mean, (pins + 1) / 2), xp.astype(pins, xp.int8)

    @classmethod
    def fit(cls, energy: Energy, state: tuple[Array, Array], effort: Effort) -> LowRank:
        xp, pins, parts = namespace(energy.fields), state[1], []
        for start, pinned in zip(*state, strict=True):
            held = energy.fields + xp.astype(pinned, start.dtype) * 1e100
            parts.append(effort.ascend(Energy(held, energy.coupling), start))
        weights = normalized(
            xp.stack([energy.expected(p) + entropy(p).sum(axis=0) for p in parts])
        )[0]
        return cls(weights, xp.stack(parts), pins)

    @cached_property
    def mean(self) -> Array:  # type: ignore[override]
        return (self.weights[:, None] * self.means).sum(axis=0).clip(max=1)

    @property
    def state(self) -> tuple[Array, Array]:
        return self.means, self.pins

    @cached_property
    def covariance(self) -> Array:
        weights, means = self.weights[:, None], self.means
        apart = (means - self.mean) * weights**0.5
        return sum(map(packed.outer, apart), _diagonal((weights * means * (1 - means)).sum(axis=0)))

    @property
    def entropy(self) -> Array:
        within = entropy(self.means).sum(axis=1) - namespace(self.weights).log(self.weights)
        return (self.weights * within).sum(axis=0)

    def at(self, uniforms: Array) -> Array:
        chosen = _choose(self.weights, uniforms[:, -1])
        means = np.take_along_axis(self.means, chosen[:, None], axis=0)
        return (uniforms[:, :-1] < means).astype(np.float64)


def _diagonal(variance: Array) -> Array:
    """Packed matrices with these diagonals."""
    xp, (k, n) = namespace(variance), variance.shape
    matrices = xp.zeros((k * (k + 1) // 2, n), dtype=variance.dtype, device=variance.device)
    matrices[packed.layout(k).diagonal] = variance
    return matrices


def _choose(table: Array, uniforms: Array) -> Array:
    """(S, n) places in each column of probabilities, by one search through all of them."""
    size, rows = len(table), np.arange(table.shape[1])
    ends = (table.cumsum(axis=0).clip(max=1) + rows).T.ravel()
    return (np.searchsorted(ends, uniforms + rows) - rows * size).clip(0, size - 1)
