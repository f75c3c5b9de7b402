"""A logarithm for skewed columns that is defined everywhere and can be undone in closed form."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from latentry.core import Array, stored

LEAST_SKEW = 0.3
# The logarithm's pole stays this many standard deviations clear of the data.
CLEARANCE = 0.1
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
        """The origin is that of a log-normal with the column's skew. None if no column has any."""
        counts, values = (rows == rows).sum(axis=0), np.nan_to_num(rows)
        skew = np.einsum("nd,nd,nd->d", values, values, values) / counts
        skewed = np.abs(skew) > np.maximum(LEAST_SKEW, np.sqrt(6 / counts))
        if not skewed.any():
            return None
        reach = np.where(
            skewed, 0.5 / np.sinh(np.arcsinh(np.maximum(np.abs(skew), 0.1) / 2) / 3), 1e3
        )
        ends = np.stack([np.fmin.reduce(rows), np.fmax.reduce(rows)])
        edge = np.where(skew < 0, ends[1], -ends[0])
        clearance = np.maximum(reach - edge, np.maximum(CLEARANCE, reach / 10))
        origin, width = np.where(skew < 0, 1, -1) * (edge + clearance), clearance / 2
        warped = np.arcsinh((rows - origin) / width)
        center, scale = np.nanmean(warped, axis=0), np.nanstd(warped, axis=0)
        return cls(
            origin, width, center, scale, (np.arcsinh((ends - origin) / width) - center) / scale
        )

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
