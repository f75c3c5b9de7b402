"""The values that each column can take, judged from those that it has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from latentry.core import Array, listing, stored

MOST_LEVELS = 12
# A column ends where this share of its cells, and more than lie at the next value, pile up.
PILE = 0.02


@stored("domains")
@dataclass(frozen=True)
class Domains:
    lower: Array
    upper: Array
    whole: Array  # whether a column holds whole numbers only
    levels: dict[int, Array]  # of the rating scales, by column

    @classmethod
    def of(cls, values: Array) -> Domains:
        """From an (N, D) array in which NaN marks a gap and no column is empty."""
        n_columns = values.shape[1]
        ends, whole, levels = np.empty((2, n_columns)), np.empty(n_columns, bool), {}
        for j in range(n_columns):
            column = values[:, j]
            seen, counts = np.unique(column[column == column], return_counts=True)
            whole[j] = (seen == np.round(seen)).all() and len(seen) > 1
            if _is_scale(seen, int(counts.sum()), whole[j]):
                ends[:, j], levels[j] = seen[[0, -1]], seen
            else:
                ends[:, j] = _ends(seen, counts)
        return cls(ends[0], ends[1], whole, levels)

    def within(self, bounds: Any, labels: Sequence[Any]) -> Domains:
        """With the caller's bounds: a pair for every column, or a mapping from columns to pairs."""
        if bounds is None:
            return self
        if not isinstance(bounds, Mapping):
            bounds = dict.fromkeys(labels, bounds)
        position = {label: j for j, label in enumerate(labels)}
        if unknown := [label for label in bounds if label not in position]:
            raise ValueError(f"bounds names {listing(unknown)}, which is not among the columns")
        lower, upper, levels = self.lower.copy(), self.upper.copy(), dict(self.levels)
        whole = self.whole.copy()
        for label, pair in bounds.items():
            j = position[label]
            lower[j], upper[j] = _checked_pair(pair, label)
            whole[j] &= np.ceil(lower[j]) <= np.floor(upper[j])
            seen = levels.pop(j, np.empty(0))
            allowed = seen[(seen >= lower[j]) & (seen <= upper[j])]
            if len(allowed) and lower[j] >= seen[0] and upper[j] <= seen[-1]:
                levels[j] = allowed
        return replace(self, lower=lower, upper=upper, whole=whole, levels=levels)

    def clip(self, values: Array, columns: Array) -> Array:
        return np.clip(values, self.lower[columns], self.upper[columns])

    def snap(self, values: Array, columns: Array) -> Array:
        """The nearest values that the columns could hold."""
        ends = np.ceil(self.lower)[columns], np.floor(self.upper)[columns]
        snapped = np.where(
            self.whole[columns], np.clip(np.round(values), *ends) + 0.0, self.clip(values, columns)
        )
        for j, levels in self.levels.items():
            if not (self.whole[j] and levels[-1] - levels[0] == len(levels) - 1):
                mine = columns == j
                snapped[mine] = levels[
                    np.searchsorted((levels[1:] + levels[:-1]) / 2, values[mine])
                ]
        return snapped


def _is_scale(seen: Array, n_cells: int, whole: bool) -> bool:
    """A few values that repeat, or small whole numbers."""
    small = whole and seen[0] >= -5 and seen[-1] <= 10
    return len(seen) <= MOST_LEVELS and (small or n_cells >= 3 * len(seen))


def _ends(seen: Array, counts: Array) -> tuple[float, float]:
    lower = 0.0 if seen[0] >= 0 else -np.inf
    upper = 0.0 if seen[-1] <= 0 else np.inf
    for full in (1.0, 100.0):  # proportions and percentages that span most of their range
        if 0 <= seen[0] <= full / 3 and 0.95 * full <= seen[-1] <= full:
            upper = full
    pile = max(PILE * counts.sum(), 3)
    if len(seen) > 1 and counts[0] >= max(pile, counts[1]):
        lower = seen[0]
    if len(seen) > 1 and counts[-1] >= max(pile, counts[-2]):
        upper = seen[-1]
    return lower, upper


def _checked_pair(pair: Any, label: Any) -> tuple[float, float]:
    try:
        low, high = pair
        low, high = -np.inf if low is None else float(low), np.inf if high is None else float(high)
    except TypeError, ValueError:
        raise TypeError(f"bounds of {label!r} must be a pair (low, high), not {pair!r}") from None
    if not (low <= high and low < np.inf and high > -np.inf):
        raise ValueError(f"bounds of {label!r} must have low <= high, not {pair!r}")
    return low, high
