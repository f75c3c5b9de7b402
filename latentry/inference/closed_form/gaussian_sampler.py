"""Gibbs draws for PPCA and factor analysis. Every array has the chain as its first axis.

Rotating the rows of ``[X 1]`` leaves the model as it is, so complete rows are replaced by D + 1
with the same sums of products. The latents of the rows that vanish are a Wishart draw, which K
further rows hold. A sweep over complete data is then free of N.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from latentry.core import NOISE_FLOOR, Array, Block, Linear
from latentry.inference.closed_form import moves, packed
from latentry.inference.closed_form.gaussian import leverage
from latentry.inference.closed_form.linear import Normal
from latentry.inference.gibbs import Sampler
from latentry.priors import Priors

# A draw leans away from the last one by this much, which undoes most of the chain's stickiness.
OVERRELAXATION = -0.8
# A column with more leverage than this pins z so tightly that it also moves with z integrated out.
HIGH_LEVERAGE = 0.5


class State(NamedTuple):
    weights: Array  # (C, D, K + 1): the loadings, and the mean less the prior's center
    noise: Array  # (C, D)
    rows: Array  # (C or 1, R, D + 1), with the gaps filled
    accepted: Array  # (C,) share of the last noise proposals
    sweeps: int


class GaussianSampler(Sampler):
    longest_stride = 16

    def __init__(self, start: Linear, data: Block, priors: Priors) -> None:
        self.fitted, self.priors, self.k = start, priors, priors.n_components
        self.n_rows, d = data.values.shape
        rows = np.column_stack([data.values - priors.center, np.ones(self.n_rows)])
        observed = np.ones((0, d), bool)
        complete, gapped = rows, rows[:0]
        if data.observed is not None:
            whole = data.observed.all(axis=1)
            complete, gapped, observed = rows[whole], rows[~whole], data.observed[~whole]
        reduced = _reduced(complete)
        self.vanished = len(complete) - len(reduced)
        self.rows = np.vstack([gapped, reduced, np.zeros((self.k, d + 1))])
        self.mask = observed.T.astype(np.float64)  # (D, gapped rows)
        self.seen = gapped[:, :-1].T * self.mask
        self.gaps = np.nonzero(~observed)
        self.sizes = np.bincount(priors.groups)
        self.members = np.eye(len(self.sizes))[priors.groups] if len(self.sizes) < d else None
        alone = self.sizes[priors.groups] == 1
        self.pinning = np.flatnonzero(alone & (leverage(start) > HIGH_LEVERAGE))
        if self.n_rows < self.k + 3:
            self.pinning = self.pinning[:0]

    def start(self, chains: int, rng: np.random.Generator) -> State:
        fitted, priors = self.fitted, self.priors
        spread = 2 / np.sqrt(self.n_rows + 10)
        weights = np.column_stack([fitted.loadings, fitted.mean - priors.center])
        jitter = rng.standard_normal((chains, *weights.shape)) * np.sqrt(fitted.noise)[:, None]
        factors = np.exp(2 * spread * rng.standard_normal((chains, len(self.sizes))))
        noise = NOISE_FLOOR + fitted.noise * factors[:, priors.groups]
        rows = np.repeat(self.rows[None], chains if self.mask.size else 1, axis=0)
        return State(weights + spread * jitter, noise, rows, np.ones(chains), 0)

    def sweep(self, state: State, rng: np.random.Generator) -> State:
        weights, noise, rows, priors = state.weights, state.noise, state.rows, self.priors
        # Far from the posterior, leaning away from the last draw would only swing to and fro.
        lean = OVERRELAXATION if state.sweeps >= self.warmup // 2 else 0.0
        if self.mask.size:
            self._fill(rows, weights, noise, rng)
        shape = moves.loading_shape(weights[..., :-1], priors, rng)
        if len(self.pinning):
            column = self.pinning[state.sweeps % len(self.pinning)]
            weights, noise = moves.collapsed(
                column, weights, noise, rows, self.n_rows, shape, priors, rng
            )
        latents = self._latents(rows, weights, noise, rng)
        gram, cross = latents.mT @ latents, rows[..., :-1].mT @ latents
        weights = self._regressed(weights, noise, gram, cross, shape, lean, rng)
        residuals = np.einsum("crd,crd->cd", rows, rows)[:, :-1]
        residuals = residuals + np.vecdot(weights, weights @ gram - 2 * cross)
        noise, accepted = self._noise(noise, np.maximum(residuals, 0), lean, rng)
        loadings = moves.rescaled(
            weights[..., :-1], gram[:, :-1, :-1], self.n_rows, shape, priors, rng
        )
        average = (rows[:, None, :, -1] @ rows[..., :-1])[:, 0] / self.n_rows
        mean = moves.recentered(
            weights[..., -1], loadings, noise, average, self.n_rows, priors, rng
        )
        weights = np.concatenate([loadings, mean[..., None]], axis=-1)
        return State(weights, noise, rows, accepted, state.sweeps + 1)

    def draws(self, state: State) -> dict[str, Array]:
        return {
            "loadings": state.weights[..., :-1],
            "mean": state.weights[..., -1] + self.priors.center,
            "noise": state.noise,
            "acceptance_rate": state.accepted,
        }

    def _fill(self, rows: Array, weights: Array, noise: Array, rng: np.random.Generator) -> None:
        """Draw the missing cells given the observed ones alone, in place."""
        chains, n = len(noise), self.mask.shape[1]
        parts = batch_evidence(weights[..., :-1], weights[..., -1], noise, self.seen, self.mask)
        z = Normal.solve(*parts).draw(rng).reshape(self.k, chains, n)
        row, column = self.gaps
        cells = (weights[..., :-1] @ z.swapaxes(0, 1)).reshape(chains, -1).take(column * n + row, 1)
        cells += weights[..., -1].take(column, 1)
        cells += rng.standard_normal(cells.shape) * np.sqrt(noise).take(column, 1)
        rows[:, row, column] = cells

    def _latents(
        self, rows: Array, weights: Array, noise: Array, rng: np.random.Generator
    ) -> Array:
        """(C, R, K + 1): ``z`` beside the column of ones."""
        k, chains = self.k, len(noise)
        white, root = moves.whitened_means(weights, 1 / noise, rows)
        white[:, :-k] += rng.standard_normal((chains, rows.shape[1] - k, k))
        white[:, -k:] = moves.wishart_root(self.vanished, chains, k, rng)
        latents = np.empty((chains, rows.shape[1], k + 1))
        latents[..., :-1], latents[..., -1] = white @ root, rows[..., -1]
        return latents

    def _regressed(
        self,
        weights: Array,
        noise: Array,
        gram: Array,
        cross: Array,
        shape: Array | None,
        lean: float,
        rng: np.random.Generator,
    ) -> Array:
        """Each column's weights given ``z``, in a basis where all their precisions are diagonal."""
        priors = self.priors
        root = np.zeros_like(gram)
        root[:, :-1, :-1] = priors.loading_scale * (
            moves.identity(self.k) if shape is None else np.linalg.inv(shape)
        )
        root[:, -1, -1] = priors.mean_scale
        values, vectors = np.linalg.eigh(root.mT @ gram @ root)
        basis, noise = root @ vectors, noise[..., None]
        variance = 1 / (np.abs(values[:, None]) / noise + priors.scale[:, None] ** -2)
        fresh = (cross @ basis) * (variance * ((1 - lean) / noise))
        fresh += rng.standard_normal(fresh.shape) * np.sqrt(variance * (1 - lean**2))
        return fresh @ basis.mT + lean * weights

    def _noise(
        self, noise: Array, residuals: Array, lean: float, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        if self.members is not None:
            noise, residuals = noise @ self.members / self.sizes, residuals @ self.members
        counts = self.sizes * self.n_rows
        noise, accepted = moves.noise_step(noise, residuals, counts, self.priors, lean, rng)
        return noise[:, self.priors.groups], accepted


def batch_evidence(
    loadings: Array, mean: Array, noise: Array, seen: Array, mask: Array
) -> tuple[Array, Array]:
    """`evidence` under S sets of parameters at once, with S n in the last axis.

    ``seen`` and ``mask`` are (D, n), and ``seen`` is zero at a gap.
    """
    d, k = loadings.shape[1:]
    by_component = np.moveaxis(loadings, 2, 0)
    weighted = by_component / noise
    products = packed.outer((by_component / np.sqrt(noise)).reshape(k, -1))
    linear = weighted.reshape(-1, d) @ seen
    linear -= (weighted * mean).reshape(-1, d) @ mask
    return (products.reshape(-1, d) @ mask).reshape(len(products), -1), linear.reshape(k, -1)


def _reduced(rows: Array) -> Array:
    """At most as many rows as there are columns, with the same sums of products."""
    if len(rows) <= rows.shape[1]:
        return rows
    values, vectors = np.linalg.eigh(rows.T @ rows)
    return (vectors * np.sqrt(np.maximum(values, 0))).T
