"""PPCA and factor analysis: a standard normal ``z``, whose posterior is exact."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

from latentry.core import NOISE_FLOOR, Additive, Array, Block, Elbo, Linear, Rows, Run, Scatter
from latentry.inference.closed_form import packed, starts
from latentry.inference.closed_form.form import ClosedForm
from latentry.inference.closed_form.linear import (
    LOG_2PI,
    Moments,
    Normal,
    evidence,
    mask_of,
    pooled,
)

# A fit may have stalled when it takes this many iterations, or when one column nearly fixes a
# direction of z by itself.
SLOW = 18
HIGH_LEVERAGE = 0.7


@dataclass(frozen=True)
class Statistics(Additive):
    moments: Moments
    entropy: Any


@dataclass(frozen=True)
class Gaussian(ClosedForm):
    """Columns with one number in ``groups`` share their noise; with None, none do.

    ``textbook`` is plain EM from a random start, with no parameter expansion.
    """

    n_components: int
    groups: Array | None = None
    textbook: bool = False

    def initialize(self, rows: Rows, rng: np.random.Generator) -> Linear:
        if self.textbook:
            return self.random_start(rows, rng)
        return starts.spectral(rows, self.n_components, self.groups, rng)

    def random_start(self, rows: Rows, rng: np.random.Generator) -> Linear:
        return starts.at_random(starts.width_of(rows), self.n_components, self.groups, rng)

    def infer(self, params: Linear, block: Block) -> Normal:
        return Normal.solve(*evidence(params, block, mask_of(block)))

    def e_step(self, params: Linear, block: Block | Scatter, q: None) -> tuple[None, Statistics]:
        if isinstance(block, Scatter):
            return None, _scatter_statistics(params, block)
        mask, n_rows = mask_of(block), len(block.values)
        normal = Normal.solve(*evidence(params, block, mask))
        moments = Moments.of(block, mask, normal.mean, normal.covariance)
        entropy = normal.entropy.sum() * (n_rows / normal.root.shape[2])
        return None, Statistics(moments, entropy)

    def terms(self, params: Linear, statistics: Statistics) -> Elbo:
        moments, k = statistics.moments, self.n_components
        t2 = -(moments.n_rows * k * LOG_2PI + float(moments.latent[:k, :k].trace())) / 2
        return Elbo.of(moments.t1(params), t2, float(statistics.entropy))

    def m_step(self, params: Linear, statistics: Statistics) -> Linear:
        moments = statistics.moments
        loadings, mean = moments.regress()
        noise = pooled(moments.residuals(loadings, mean), moments.counts, self.groups)
        if self.textbook:
            return Linear(loadings, mean, noise)
        return expanded(Linear(loadings, mean, noise), moments)

    def absorb(self, params: Linear, statistics: Statistics) -> tuple[Linear, Statistics]:
        moments = statistics.moments
        if self.textbook:
            return super().absorb(params, statistics)
        change = np.linalg.inv(_expansion(moments))
        entropy = statistics.entropy + moments.n_rows * np.log(change.diagonal()).sum()
        return self.m_step(params, statistics), Statistics(moments.turned(change), entropy)

    def latent_terms(self, params: Linear, block: Block, q: Normal) -> tuple[Array, Array]:
        squares = (q.mean**2).sum(axis=0) + packed.diagonal(q.covariance).sum(axis=0)
        return -(self.n_components * LOG_2PI + squares) / 2, q.entropy

    def draw_latents(self, params: Linear, n_rows: int, rng: np.random.Generator) -> Array:
        return rng.standard_normal((n_rows, self.n_components))

    def pack(self, params: Linear) -> Array:
        return np.concatenate([params.loadings.T.ravel(), params.mean, params.noise])

    def unpack(self, vector: Array, like: Linear) -> Linear:
        parts = vector.reshape(self.n_components + 2, -1)
        noise = pooled(parts[-1], np.ones_like(like.noise), self.groups)
        return Linear(parts[:-2].T, parts[-2], noise)

    def slope(self, params: Linear, statistics: Statistics) -> tuple[Array, Array, Array]:
        moments, noise = statistics.moments, params.noise
        counts = moments.counts
        error, residuals = moments.misfit(params.loadings, params.mean)
        by_noise = (residuals / noise - counts) / noise / 2
        precision = np.maximum(1 - leverage(params), 1e-9) / noise  # of x_d given the others
        noise_curvature = counts * precision**2 / 2
        if self.groups is not None:
            sizes = np.bincount(self.groups)
            by_noise = np.bincount(self.groups, by_noise)[self.groups] / sizes[self.groups]
            noise_curvature = (
                np.bincount(self.groups, noise_curvature)[self.groups] / sizes[self.groups]
            )
        gradient = np.concatenate([(error / noise).ravel(), by_noise])
        curvature = np.concatenate([np.tile(counts * precision, len(error)), noise_curvature])
        lower = np.concatenate([np.full(error.size, -np.inf), np.full(len(noise), NOISE_FLOOR)])
        return gradient, curvature, lower

    def troubled(self, run: Run) -> bool:
        return self.groups is None or self.stalled(run)

    def stalled(self, run: Run) -> bool:
        if len(run.history) >= SLOW:
            return True
        return self.groups is None and leverage(run.params).max() > HIGH_LEVERAGE

    def restarts(self, run: Run, rows: Rows, rng: np.random.Generator) -> Iterable[Linear]:
        return starts.rivals(run, self.stalled(run), rows, self.groups, rng)


def unit_responses(params: Linear) -> Normal:
    """The ``q`` of D complete rows, each one unit from the mean in its own column."""
    weighted = params.loadings.T / params.noise
    precision = weighted @ params.loadings
    precision.flat[:: len(precision) + 1] += 1
    root = dtrtri(dpotrf(precision, lower=True)[0], lower=True)[0]  # NumPy's wrappers cost more
    return Normal(root.T @ (root @ weighted), root[:, :, None])


def leverage(params: Linear) -> Array:
    """``w' C w / noise`` for a complete row: near one where a column alone fixes part of ``z``."""
    return np.einsum("dk,kd->d", params.loadings, unit_responses(params).mean)


def expanded(params: Linear, moments: Moments) -> Linear:
    """Also fit the mean and covariance of ``z``, then fold them into the other parameters.

    The step is still an EM step, and it removes the slowest directions of plain EM.
    """
    weights = params.loadings @ _expansion(moments)[:-1]
    return Linear(weights[:, :-1], params.mean + weights[:, -1], params.noise)


def _expansion(moments: Moments) -> Array:
    """The matrix from ``[z; 1]`` with a standard normal ``z`` to one with these moments."""
    matrix = moments.latent / moments.n_rows
    center = matrix[:-1, -1]
    matrix[:-1, :-1] = np.linalg.cholesky(matrix[:-1, :-1] - center[:, None] * center)
    matrix[-1, :-1] = 0
    return matrix


def principal_axes(params: Linear) -> Linear:
    """The same model with ``W' Psi^-1 W`` diagonal, and its largest entry first."""
    scaled = params.loadings / np.sqrt(params.noise)[:, None]
    turn = np.linalg.eigh(scaled.T @ scaled)[1][:, ::-1]
    return Linear(params.loadings @ turn, params.mean, params.noise)


def _scatter_statistics(params: Linear, block: Scatter) -> Statistics:
    """The sums of `Gaussian.e_step`, at a cost that is free of the number of rows."""
    n, k = block.n_rows, params.loadings.shape[1]
    unit = unit_responses(params)
    gain, root = unit.mean, unit.root[:, :, 0]  # the posterior mean is gain @ (x - b)
    cross = np.zeros((k + 1, len(block.matrix)))
    cross[:k] = gain @ block.matrix
    center = np.ones(k + 1)
    center[:k] = -gain @ params.mean
    latent = n * center[:, None] * center
    latent[:k, :k] += cross[:k] @ gain.T + n * (root.T @ root)
    entropy = n * (k * (LOG_2PI + 1) / 2 + np.log(root.diagonal()).sum())
    return Statistics(Moments(block.matrix.diagonal(), cross, latent, latent, 0.0), entropy)
