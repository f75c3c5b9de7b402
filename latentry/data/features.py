"""The parameters of binary features, which the closed form and the Pyro pair both take."""

from dataclasses import dataclass
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from latentry.core import Array, Linear, stored

# What a row's label says of a feature. Tables by label have their rows in this order.
NO, YES, UNLABELLED = 0, 1, 2

# The most features that are summed over: in the evidence, in the exact q, under NUTS, in a group.
MOST_SUMMED, MOST_EXACT, MOST_NUTS, LARGEST_GROUP = 20, 14, 12, 8
# In a posterior, the prior's standard deviation for the log odds ratio of two features.
COUPLING_SCALE = 2.0

type Groups = tuple[tuple[int, ...], ...]


@stored("binary")
@dataclass(frozen=True)
class Binary(Linear):
    """``p(z | labels)`` is proportional to ``exp(logits[label] @ z + z @ coupling @ z / 2)``.

    The labelled features come first. Under a regression prior, each label that is given adds its
    ``label_effects`` to the logits. The last four fields are settled before EM, which holds them.
    """

    logits: Array  # (3, K), by label
    coupling: Array  # (K, K); zero on the diagonal and between groups
    groups: Groups  # a partition of the features
    counts: Array  # (3, K) training rows with each label
    heeded: Array  # (K,) false where the labels say nothing of the data, or there are none
    label_effects: Array  # (2, L, K) of a no and of a yes; L is zero under any other prior


class Ties(NamedTuple):
    """The logits that a fit may have: ``signs * free[cells]``, with ``low <= free <= high``."""

    cells: Array  # (3, K)
    signs: Array  # (3, K)
    low: Array  # (3 K,)
    high: Array

    @classmethod
    def of(cls, counts: Array, heeded: Array, label_noise: str | float) -> Ties:
        """A rate seen in ``n`` rows stays as far from 0 and 1 as two more rows could keep it."""
        cells = np.arange(counts.size).reshape(counts.shape)
        signs = np.ones(counts.shape)
        if label_noise != "asymmetric":
            cells[NO], signs[NO, heeded] = cells[YES], -1
        cells[:, ~heeded] = cells[UNLABELLED, ~heeded]
        usual = np.full(counts.shape, 0.5)
        usual[UNLABELLED, heeded] = ((counts[YES] + 1) / (counts[NO] + counts[YES] + 2))[heeded]
        seen = np.bincount(cells.ravel(), counts.ravel(), counts.size).reshape(counts.shape)
        doubt = np.where(seen > 0, 2 / (seen + 2), 1e-9)
        low, high = logit(doubt * usual), -logit(doubt * (1 - usual))
        if not isinstance(label_noise, str):
            low[YES, heeded] = high[YES, heeded] = -logit(max(label_noise, 1e-100))
        return cls(cells, signs, low.ravel(), high.ravel())

    @property
    def learned(self) -> Array:
        return self.low < self.high

    def total(self, table: Array) -> Array:
        """The sum of a (3, K) table over the cells of each free value."""
        return np.bincount(self.cells.ravel(), table.ravel(), table.size)

    def free(self, logits: Array) -> Array:
        """The allowed free values that are nearest to ``logits``."""
        sizes = np.maximum(self.total(np.ones(logits.shape)), 1)
        return np.clip(self.total(self.signs * logits) / sizes, self.low, self.high)

    def logits(self, free: Array) -> Array:
        return self.signs * free[self.cells]


def coupling_limit(counts: Array) -> float:
    """The largest log odds ratio between two features that so many rows could show."""
    return 2 * float(np.log1p(counts[:, 0].sum()))


def check_summable(n_features: int, most: int, what: str) -> None:
    if n_features > most:
        raise ValueError(
            f"{what} sums over every state of its features, so it takes at most {most}, "
            f"not {n_features}"
        )


def pairs_within(groups: Groups) -> tuple[Array, Array]:
    """The first and the other feature of each pair that shares a group."""
    pairs = [pair for group in groups for pair in combinations(group, 2)]
    first, other = np.array(pairs, dtype=np.intp).reshape(-1, 2).T
    return first, other


def singletons(n_features: int) -> Groups:
    return tuple((k,) for k in range(n_features))


@cache
def states(n_features: int) -> Array:
    """All (2^K, K) values of ``z``. Feature ``k`` is bit ``k`` of the row's number."""
    return (np.arange(2**n_features)[:, None] >> np.arange(n_features) & 1).astype(np.float64)
