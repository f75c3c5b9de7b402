"""Gradient projection (Jennrich's method) for any rotation criterion, on a batch of problems.

A solution is a matrix of ``axes`` whose columns have unit length, and are perpendicular unless
the rotation is oblique. The rotated loadings are ``loadings @ inv(axes).T``.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from latentry.core import Array

MAX_STEPS = 5000


def _inner(left: Array, right: Array) -> Array:
    return np.einsum("...ij,...ij->...", left, right)


@dataclass(frozen=True)
class Projection:
    """A criterion, and the set of axes over which it is minimised."""

    criterion: Callable[[Array], tuple[Array, Array]]
    oblique: bool

    def matrix(self, axes: Array) -> Array:
        """What the loadings are multiplied by."""
        return np.linalg.inv(axes).mT if self.oblique else axes

    def slope(self, loadings: Array, axes: Array) -> tuple[Array, Array]:
        """The criterion, and its gradient along the directions in which the axes may move."""
        matrix = self.matrix(axes)
        rotated = loadings @ matrix
        value, gradient = self.criterion(rotated)
        moments = rotated.mT @ gradient
        if not self.oblique:
            return value, axes @ (moments - moments.mT) / 2
        free = -matrix @ moments.mT
        return value, free - axes * (axes * free).sum(-2, keepdims=True)

    def move(self, axes: Array, step: Array) -> Array:
        """Take a step and return to the allowed set."""
        if self.oblique:
            moved = axes + step
            return moved / np.linalg.norm(moved, axis=-2, keepdims=True)
        turn = axes.mT @ step
        half, identity = (turn - turn.mT) / 4, np.eye(axes.shape[-1])
        return axes @ np.linalg.solve(identity - half, identity + half)

    def minimize(self, loadings: Array, starts: Array, tol: float) -> tuple[Array, Array, Array]:
        """Descend from each start; give the axes, the criterion and whether each settled.

        ``loadings`` is one matrix for all the starts, or a stack with one for each. Steps have
        Barzilai-Borwein lengths and need only beat a running mean of past values. A refused step
        is shortened in the next round, so that no problem waits for another's line search.
        """
        axes = np.array(starts, dtype=float)
        loadings = np.broadcast_to(loadings, (len(axes), *loadings.shape[-2:]))
        value, slope = self.slope(loadings, axes)
        size = np.einsum("sdk,sdk->sd", loadings, loadings)
        size = (size**2).sum(-1) + np.finfo(float).tiny
        bar, length, steepness = value.copy(), 1 / size, np.sqrt(_inner(slope, slope))
        for _ in range(MAX_STEPS):
            # A criterion with no minimum grows ever steeper as the axes close up.
            live = np.flatnonzero((steepness > tol * size) & (steepness < 1e15 * size))
            if not live.size:
                break
            length[live] = np.minimum(length[live], 0.5 / steepness[live])
            trial = self.move(axes[live], -length[live, None, None] * slope[live])
            new_value, new_slope = self.slope(loadings[live], trial)
            rounding = 1e-14 * (np.abs(bar[live]) + size[live])
            good = new_value <= bar[live] - 1e-4 * length[live] * steepness[live] ** 2 + rounding
            length[live[~good]] /= 4
            taken, new_slope = live[good], new_slope[good]
            step, change = trial[good] - axes[taken], new_slope - slope[taken]
            curvature = _inner(step, change)
            length[taken] = np.divide(
                curvature, _inner(change, change), out=4 * length[taken], where=curvature > 0
            )
            axes[taken], value[taken], slope[taken] = trial[good], new_value[good], new_slope
            steepness[taken] = np.sqrt(_inner(new_slope, new_slope))
            bar[taken] = 0.7 * bar[taken] + 0.3 * value[taken]
        return axes, value, steepness <= tol * size

    def tangent(self, loadings: Array, axes: Array) -> Callable[[Array], Array]:
        """From a solution, a function giving the axes for nearby loadings to first order."""
        k, nudge = len(axes), 1e-5
        basis = np.eye(k * k).reshape(-1, k, k)
        ahead, behind = (self.move(axes, sign * nudge * basis) for sign in (1, -1))
        change = self.slope(loadings, ahead)[1] - self.slope(loadings, behind)[1]
        # The directions that leave the allowed set have no effect, hence the pseudo-inverse.
        inverse = np.linalg.pinv(change.reshape(k * k, -1) / (2 * nudge), rcond=1e-7)

        def newton_step(nearby: Array) -> Array:
            slope = self.slope(nearby, axes)[1]
            return self.move(axes, -(slope.reshape(-1, k * k) @ inverse).reshape(slope.shape))

        return newton_step
