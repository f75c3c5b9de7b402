"""One pass over raw rows: counts, means, spreads and, if wanted, the scatter matrix."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from latentry.core import Array, stored


class CellError(ValueError):
    """A block holds a value that cannot be modelled. A `Table` turns this into its place."""


@stored("summary")
@dataclass(frozen=True)
class Summary:
    """Column statistics that add across blocks without losing digits to a large offset."""

    n_rows: int
    counts: Array
    mean: Array
    squares: Array  # about the mean; exactly zero for a constant column
    probe: Array  # (2, D): a random weighting of the centred values, and of the observed cells
    scatter: Array | None = None  # about the mean; only for complete rows

    @classmethod
    def of(cls, raw: Array, scatter: bool = False) -> Summary:
        n_rows, n_columns = raw.shape
        weights = _weights(n_rows)
        with np.errstate(invalid="ignore", over="ignore"):
            shift = _shift(raw)
            values = raw if shift is None else raw - shift
            sums = weights @ values
            if complete := bool(np.isfinite(sums[0]).all()):
                totals = np.repeat(weights.sum(axis=1)[:, None], n_columns, axis=1)
            else:
                observed = raw == raw
                values = raw.copy() if shift is None else values
                sums = weights @ zero_gaps(values, observed)
                totals = weights @ observed.astype(np.float64)
            products = values.T @ values if scatter and complete else None
            squares = (
                np.einsum("nd,nd->d", values, values) if products is None else products.diagonal()
            )
        if not np.isfinite(squares).all():
            raise CellError("the data hold infinity, or a value too large to square")
        offset = sums[0] / np.maximum(totals[0], 1)
        squares = np.maximum(squares - offset * sums[0], 0)
        if products is not None:
            products -= np.outer(offset, sums[0])
        probe = np.stack([sums[1] - offset * totals[1], totals[1]])
        return cls(
            n_rows, totals[0], offset if shift is None else shift + offset, squares, probe, products
        )

    def __add__(self, other: Summary) -> Summary:
        counts = self.counts + other.counts
        share = other.counts / np.maximum(counts, 1)
        gap = other.mean - self.mean
        weighted = gap * share * self.counts
        probe = self.probe + other.probe
        probe[0] += gap * (1 - share) * other.probe[1] - gap * share * self.probe[1]
        scatter = None
        if self.scatter is not None and other.scatter is not None:
            scatter = np.outer(gap, weighted)
            scatter += self.scatter
            scatter += other.scatter
        squares = self.squares + other.squares + gap * weighted
        n_rows = self.n_rows + other.n_rows
        return Summary(n_rows, counts, self.mean + gap * share, squares, probe, scatter)

    @property
    def variance(self) -> Array:
        return self.squares / np.maximum(self.counts, 1)

    @property
    def complete(self) -> bool:
        return bool(self.counts.min() == self.n_rows)


def _shift(raw: Array) -> Array | None:
    """An observed value of each column to measure from; None where zero is near enough."""
    head = raw[:12].astype(np.float64)
    if raw.dtype == np.float64 and (np.abs(head[0]) <= 16 * np.ptp(head, axis=0)).all():
        return None
    shift = np.fmax.reduce(head, axis=0)
    if (gaps := np.isnan(shift)).any():
        late = raw[:, gaps]
        shift[gaps] = np.nan_to_num(late[np.isnan(late).argmin(axis=0), np.arange(late.shape[1])])
    return shift


def zero_gaps(values: Array, observed: Array) -> Array:
    """Zero the unobserved cells of a float64 array, in place.

    Multiplying the bits by 0 or 1 has no branch to mispredict, as a masked copy has.
    """
    bits = values.view(np.int64)
    np.multiply(bits, observed, out=bits)
    return values


@lru_cache(maxsize=8)
def _weights(n_rows: int) -> Array:
    return np.stack([np.ones(n_rows), np.random.default_rng(n_rows).standard_normal(n_rows)])
