"""FastICA's fixed-point iteration: settled on growing samples, and finished on all the rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from latentry.core import Array, Rows
from latentry.data.rows import ArrayRows

# From (K, n) sources, which it may overwrite, to g(sources) and each source's mean of g'.
Contrast = Callable[[Array], tuple[Array, Array]]

# The first sample has this many rows a source, and each later one is this many times larger.
ROWS_PER_SOURCE = 100
FEWEST_ROWS = 2000
GROWTH = 5
SAMPLE_STEPS = 40


def logcosh(y: Array, alpha: float = 1.0) -> tuple[Array, Array]:
    if alpha != 1:
        y *= alpha
    g = np.tanh(y, out=y)
    return g, alpha * (1 - np.vecdot(g, g) / y.shape[1])


def exp(y: Array) -> tuple[Array, Array]:
    bell = y * y
    bell *= -0.5
    np.exp(np.maximum(bell, -40, out=bell), out=bell)  # subnormal numbers are slow
    total = bell.sum(axis=1)
    bell *= y
    return bell, (total - np.vecdot(bell, y)) / y.shape[1]


def cube(y: Array) -> tuple[Array, Array]:
    slope = 3 * np.vecdot(y, y) / y.shape[1]
    y *= y * y
    return y, slope


CONTRASTS: dict[str, Contrast] = {"logcosh": logcosh, "exp": exp, "cube": cube}


class Separation(NamedTuple):
    rotation: Array  # (K, K), from whitened rows to sources
    strength: Array  # each source's mean of y g(y) - g'(y), which is zero for a Gaussian
    n_iter: int  # on all the rows
    converged: bool


@dataclass(frozen=True)
class FixedPoint:
    """``tol`` bounds one minus the cosine between each direction and where it is heading."""

    contrast: Contrast = logcosh
    deflation: bool = False
    max_iter: int = 200
    tol: float = 1e-4

    @property
    def single(self) -> bool:
        """Whether rows in single precision can meet the tolerance."""
        return self.tol >= 1e-8

    def separate(self, rows: Rows, whitener: Array, start: Array, seed: int = 0) -> Separation:
        """Rotate from ``start``. The rows are centred, and the (K, D) ``whitener`` whitens them."""
        size = max(FEWEST_ROWS, ROWS_PER_SOURCE * len(start))
        while 3 * size <= rows.n_rows:
            sample = rows.sample(size, seed)
            white = sample @ whitener.T.astype(sample.dtype)
            values, vectors = np.linalg.eigh((white.T @ white / size).astype(np.float64))
            if values[0] > 0.1:  # or else the sample has missed some rare, large events
                part = ArrayRows.of(white, max(size // 2, 4 * FEWEST_ROWS // len(start) * 8))
                rough = max(self.tol, 0.5 * len(start) / size)  # the sample's own error
                steps = min(self.max_iter, SAMPLE_STEPS)
                again = (vectors / np.sqrt(values)) @ vectors.T
                start = self._solve(part, again, start, steps, rough).rotation
            size *= GROWTH
        return self._solve(rows, whitener, start, self.max_iter, self.tol)

    def _solve(
        self, rows: Rows, whitener: Array, start: Array, steps: int, tol: float
    ) -> Separation:
        if not self.deflation:
            return self._settle(rows, whitener, nearest_orthogonal(start), steps, tol)
        rest, found = np.linalg.qr(start.T)[0].T, []  # a basis of what is still to be searched
        while len(rest):
            one = self._settle(rows, rest @ whitener, np.eye(1, len(rest)), steps, tol)
            found.append(one._replace(rotation=one.rotation @ rest))
            rest = np.linalg.qr(one.rotation.T, "complete")[0].T[1:] @ rest
        rotation, strength, n_iter, converged = zip(*found, strict=True)
        return Separation(np.vstack(rotation), np.hstack(strength), max(n_iter), all(converged))

    def _settle(
        self, rows: Rows, whitener: Array, here: Array, steps: int, tol: float
    ) -> Separation:
        """Iterate on orthonormal directions, damping the steps if they swing to and fro."""
        damping, last_move, last_change = 0.0, np.zeros_like(here), 0.0
        for step in range(1, steps + 1):
            sums = rows.sweep(partial(_sums, self.contrast, here @ whitener)) / rows.n_rows
            if not np.isfinite(sums).all():
                raise ValueError("the contrast function gave a value that is not finite")
            target = sums[:, :-1] @ whitener.T - sums[:, -1:] * here
            strength = np.vecdot(target, here)
            target *= np.where(strength < 0, -1, 1)[:, None]
            there = nearest_orthogonal(target + (damping * np.abs(strength)[:, None] + 1e-9) * here)
            move = there - here
            change = np.vecdot(move, move).max() * (1 + damping) ** 2 / 2
            # Steps that shrink by a steady ratio have ratio / (1 - ratio) of one still to go,
            # and steps that do not shrink are leaving a saddle.
            ratio = np.sqrt(change / last_change) if change < last_change else 1.0
            if change * max(ratio, 1 - ratio) ** 2 < tol * (1 - ratio) ** 2 or change < 1e-4 * tol:
                return Separation(there, strength, step, True)
            swing = -np.vdot(move, last_move)
            if step > 5 and swing > 0.6 * np.vdot(last_move, last_move):
                damping = 2 * damping + 0.5
            elif swing < 0:
                damping *= 0.9
            here, last_move, last_change = there, move, change
        return Separation(here, strength, steps, False)


def nearest_orthogonal(matrix: Array) -> Array:
    if len(matrix) == 1:
        return matrix / np.linalg.norm(matrix)
    values, vectors = np.linalg.eigh(matrix @ matrix.T)
    if values[0] > 1e-6 * values[-1]:
        return (vectors / np.sqrt(values)) @ (vectors.T @ matrix)
    left, _, right = np.linalg.svd(matrix)  # twice the time, but squares no small number
    return left @ right


def _sums(contrast: Contrast, unmixing: Array, block: Array) -> Array:
    """The block's sums of g(y) x', with those of g'(y) as a last column."""
    g, slope = contrast(unmixing.astype(block.dtype) @ block.T)
    sums = np.empty((len(unmixing), block.shape[1] + 1))
    sums[:, :-1], sums[:, -1] = g @ block, slope * len(block)
    return sums
