"""A logarithm for skewed columns that is defined everywhere and can be undone in closed form."""

from dataclasses import dataclass

import numpy as np

from latentry.core import Array, stored

LEAST_SKEW = 0.3
N_QUANTILES = 100
# How far outside the data the origin may lie, in standard deviations.
CLEARANCES, STRAIGHT = np.geomspace(0.1, 20, 18), 1e3
# The origin is this many widths away, where asinh is already a logarithm.
SHARPNESS = 4
# Going back is exponential, so it stops this far past the data, in warped standard deviations.
MEAN_MARGIN, DRAW_MARGIN = 0.3, 1.0


@stored("warp")
@dataclass(frozen=True)
class Warp:
    """``y = (asinh((x - origin) / width) - center) / scale``, for standardised ``x``.

    A column with no skew gets so distant an origin that its warp is straight.
    """

    origin: Array
    width: Array
    center: Array
    scale: Array
    ends: Array  # (2, D): the least and greatest ``y`` seen

    @classmethod
    def of(cls, rows: Array) -> Warp | None:
        """The warp that leaves each column least skewed. None if no column has much skew."""
        counts = (rows == rows).sum(axis=0)
        ranks = (np.arange(N_QUANTILES) + 0.5)[:, None] / N_QUANTILES * counts
        ordered = np.sort(rows.T).T  # the gaps go last
        sample = np.take_along_axis(ordered, ranks.astype(int), axis=0)
        ends = np.stack([ordered[0], ordered[counts - 1, np.arange(len(counts))]])
        skew = _skew(sample)
        skewed = np.abs(skew) > np.maximum(LEAST_SKEW, np.sqrt(6 / counts))
        if not skewed.any():
            return None
        side, edge = np.where(skew < 0, -1, 1), np.where(skew < 0, ends[1], ends[0])
        tried = np.arcsinh((side * (sample - edge) / CLEARANCES[:, None, None] + 1) * SHARPNESS)
        clearance = np.where(skewed, CLEARANCES[np.abs(_skew(tried)).argmin(axis=0)], STRAIGHT)
        origin, width = edge - side * clearance, clearance / SHARPNESS
        warped = np.arcsinh((rows - origin) / width)
        center, scale = np.nanmean(warped, axis=0), np.nanstd(warped, axis=0)
        ends = (np.arcsinh((ends - origin) / width) - center) / scale
        return cls(origin, width, center, scale, ends)

    def apply(self, values: Array, columns: Array | slice = slice(None)) -> Array:
        warped = np.arcsinh((values - self.origin[columns]) / self.width[columns])
        return (warped - self.center[columns]) / self.scale[columns]

    def log_slope(self, values: Array, columns: Array) -> Array:
        stretch = np.hypot(values - self.origin[columns], self.width[columns])
        return -np.log(stretch * self.scale[columns])

    def undo(self, values: Array, columns: Array) -> Array:
        angle = self._angle(values, columns, DRAW_MARGIN)
        return self.origin[columns] + self.width[columns] * np.sinh(angle)

    def undo_moments(self, mean: Array, variance: Array, columns: Array) -> tuple[Array, Array]:
        """The mean and variance of ``x`` where ``y`` is normal."""
        sinh = np.sinh(self._angle(mean, columns, MEAN_MARGIN))
        excess = np.expm1(np.minimum(variance, 1.5) * self.scale[columns] ** 2)
        width = self.width[columns]
        spread = width**2 * excess * ((1 + excess) * sinh**2 + 1 + excess / 2)
        return self.origin[columns] + width * sinh * np.sqrt(1 + excess), spread

    def _angle(self, values: Array, columns: Array, margin: float) -> Array:
        low, high = self.ends[0, columns] - margin, self.ends[1, columns] + margin
        return np.clip(values, low, high) * self.scale[columns] + self.center[columns]


def _skew(samples: Array) -> Array:
    """Along the last axis but one; zero where the values are all alike."""
    centred = samples - samples.mean(axis=-2, keepdims=True)
    squares = centred * centred
    return (squares * centred).mean(axis=-2) / (squares.mean(axis=-2) + 1e-18) ** 1.5
