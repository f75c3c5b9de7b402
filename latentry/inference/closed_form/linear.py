"""What all families share: the Gaussian likelihood of ``x = W z + b + noise``.

A family adds its prior to `evidence` to get ``q``, and passes the mean and covariance of ``q``
to `Moments.of`. Latent arrays have the row index last, and covariances are `packed`.
"""

from dataclasses import dataclass
from functools import cached_property
from math import log, pi
from typing import Any

import numpy as np

from latentry.core import NOISE_FLOOR, Additive, Array, Block, Linear
from latentry.data.devices import namespace
from latentry.inference.closed_form import packed

LOG_2PI = log(2 * pi)


def mask_of(block: Block) -> Array | None:
    """The observed cells as ones, ready for matrix products."""
    xp = namespace(block.values)
    return None if block.observed is None else xp.astype(block.observed, block.values.dtype)


def evidence(params: Linear, block: Block, mask: Array | None) -> tuple[Array, Array]:
    """What each row says of ``z``: a packed precision and a (K, n) linear term."""
    xp = namespace(block.values)
    weighted = params.loadings.T / params.noise
    linear = weighted @ block.values.T
    if mask is None:
        linear -= (weighted @ params.mean)[:, None]
        return packed.pack(weighted @ params.loadings)[:, None], linear
    per_column = packed.outer(params.loadings.T / xp.sqrt(params.noise))
    sums = xp.concat([per_column, weighted * params.mean]) @ mask.T
    linear -= sums[len(per_column) :]
    return sums[: len(per_column)], linear


@dataclass(frozen=True)
class Normal:
    """A Gaussian ``q`` for each row, with the covariance ``root' root``."""

    mean: Array  # (K, n)
    root: Array  # (K, K, n), or (K, K, 1) where the rows share it

    @classmethod
    def solve(cls, precision: Array, linear: Array, prior_precision: Any = 1.0) -> Normal:
        """From `evidence` and the prior's diagonal precision, a number or (K, n)."""
        xp = namespace(linear)
        width = max(precision.shape[1], getattr(prior_precision, "shape", (1,))[-1])
        total = xp.empty((len(precision), width), dtype=linear.dtype, device=linear.device)
        total[:] = precision
        total[packed.layout(len(linear)).diagonal] += prior_precision
        root = packed.inverse_root(total)
        # Going through the root keeps the digits that a tiny noise would cost the covariance.
        return cls(packed.times(root, packed.times(root, linear), transposed=True), root)

    @cached_property
    def covariance(self) -> Array:
        return packed.gram(self.root)

    @property
    def entropy(self) -> Array:
        """T3 for each row: (n,), or (1,) where they share it."""
        xp, k = namespace(self.root), len(self.root)
        return xp.log(xp.einsum("kkn->kn", self.root)).sum(axis=0) + k * (LOG_2PI + 1) / 2

    def draw(self, rng: np.random.Generator) -> Array:
        return self.mean + packed.times(self.root, rng.standard_normal(self.mean.shape), True)


@dataclass(frozen=True)
class Moments(Additive):
    """Expected sums for regressing each column on ``u = [z; 1]``, over the rows that observe it."""

    squares: Array  # (D,) of x
    cross: Array  # (K + 1, D) of u x
    latent: Array  # (K + 1, K + 1) of u u', over all rows
    whole: Array  # the same over complete blocks, which count for every column
    gapped: Any  # packed (., D), of u u' by column over the other blocks; 0.0 if there are none

    @classmethod
    def of(cls, block: Block, mask: Array | None, mean: Array, covariance: Array) -> Moments:
        xp, (k, n) = namespace(mean), mean.shape
        u = xp.concat([mean, xp.ones_like(mean[:1])])
        cross = u @ block.values
        if mask is None:
            latent = u @ u.T
            latent[:k, :k] += packed.unpack(covariance.sum(axis=1) * (n / covariance.shape[1]))
            return cls(block.squares, cross, latent, latent, 0.0)
        second = packed.outer(u)
        second[: len(covariance)] += covariance
        return cls(block.squares, cross, packed.unpack(second.sum(axis=1)), 0.0, second @ mask)

    @property
    def n_rows(self) -> float:
        return float(self.latent[-1, -1])

    @property
    def complete(self) -> bool:
        return isinstance(self.gapped, float)

    @cached_property
    def grams(self) -> Array:
        """The sums of ``u u'``: one matrix if the rows are complete, else (D, K + 1, K + 1)."""
        if self.complete:
            return self.whole
        return np.moveaxis(packed.unpack(self.gapped), 2, 0) + self.whole

    @property
    def counts(self) -> Array:
        """The observed cells of each column."""
        return np.full(len(self.squares), self.n_rows) if self.complete else self.grams[:, -1, -1]

    def turned(self, change: Array) -> Moments:
        """The moments of ``change @ u``."""
        latent, grams = change @ self.latent @ change.T, change @ self.grams @ change.T
        parts = (grams, 0.0) if self.complete else (0.0, packed.pack(np.moveaxis(grams, 0, 2)))
        return Moments(self.squares, change @ self.cross, latent, *parts)

    def regress(self, ridge: Array | None = None) -> tuple[Array, Array]:
        """The best loadings and mean. ``ridge`` adds to the diagonal: (K + 1,) or (D, K + 1)."""
        grams = self.grams
        if ridge is not None:
            grams = grams + ridge[..., None] * np.eye(len(self.latent))
        if grams.ndim == 2:
            weights = (np.linalg.inv(grams) @ self.cross).T
        else:
            weights = np.linalg.solve(grams, self.cross.T[:, :, None])[:, :, 0]
        return weights[:, :-1], weights[:, -1]

    def misfit(self, loadings: Array, mean: Array) -> tuple[Array, Array]:
        """By column, the expected sums of the residual times ``u`` (K + 1, D) and times itself."""
        weights = np.concatenate([loadings.T, mean[None]])
        if self.complete:
            error = self.cross - self.whole @ weights
        else:
            error = self.cross - np.einsum("dab,bd->ad", self.grams, weights)
        return error, self.squares - np.einsum("ad,ad->d", weights, self.cross + error)

    def residuals(self, loadings: Array, mean: Array) -> Array:
        return self.misfit(loadings, mean)[1]

    def t1(self, params: Linear) -> float:
        scaled = self.residuals(params.loadings, params.mean) / params.noise
        return -float(self.counts @ (np.log(params.noise) + LOG_2PI) + scaled.sum()) / 2


def pooled(sums: Array, counts: Array, groups: Array | None) -> Array:
    """Noise variances from sums of squares, shared within each numbered group of columns."""
    if groups is not None:
        sums, counts = np.bincount(groups, sums)[groups], np.bincount(groups, counts)[groups]
    return np.maximum(sums / counts, NOISE_FLOOR)


def predicted_mean(params: Linear, q: Any) -> Array:
    """(n, D)"""
    xp = namespace(q.mean)  # one product is quicker than a product and a sum
    u = xp.concat([q.mean, xp.ones_like(q.mean[:1])])
    return u.T @ xp.concat([params.loadings.T, params.mean[None]])


def predicted_variance(params: Linear, q: Any) -> Array:
    """Of an unobserved cell, noise included: (n, D), or (1, D) where the rows share it."""
    return _signal_variance(params, q) + params.noise


def _signal_variance(params: Linear, q: Any) -> Array:
    if hasattr(q, "variance"):  # a factorized q, whose (K, n) diagonal is all there is
        return q.variance.T @ params.loadings.T**2
    return packed.quadratic_forms(params.loadings, q.covariance)


def row_t1(params: Linear, block: Block, q: Any) -> Array:
    xp, mask = namespace(block.values), mask_of(block)
    cells = predicted_mean(params, q)
    cells -= block.values
    cells *= cells
    constants, signal = xp.log(params.noise) + LOG_2PI, _signal_variance(params, q)
    if mask is None:
        return -(cells @ (1 / params.noise) + signal @ (1 / params.noise) + constants.sum()) / 2
    cells += signal
    cells *= mask
    return -(cells @ (1 / params.noise) + mask @ constants) / 2
