"""Gibbs draws for PPCA and factor analysis. Every array has the chain as its first axis.

Rotating the rows of ``[X 1]`` leaves the model as it is, so complete rows are replaced by D + 1
with the same sums of products. The latents of the rows that vanish are a Wishart draw, which K
further rows hold. A sweep over complete data is then free of N.
"""

from typing import NamedTuple

import numpy as np

from latentry.core import NOISE_FLOOR, Array, Block, Linear
from latentry.inference.closed_form import moves, packed
from latentry.inference.closed_form.gaussian import leverage
from latentry.inference.closed_form.gaussian_moves import collapsed, shift, stretch, whitened_means
from latentry.inference.closed_form.linear import Normal
from latentry.inference.gibbs import Sampler
from latentry.priors import Priors

# A draw leans away from the last one by this much, which undoes most of the chain's stickiness.
OVERRELAXATION = -0.75
# With few rows or a high leverage a noise may near zero, so every sweep has a collapsed move.
FEW_ROWS = 500
HIGH_LEVERAGE = 0.6
# Otherwise one in this many has.
COLLAPSE_EVERY = 10


class State(NamedTuple):
    weights: Array  # (C, D, K + 1): the loadings, and the mean less the prior's center
    noise: Array  # (C, D)
    rows: Array  # (C or 1, R, D + 1), with the gaps filled
    latents: Array  # (C, ., K), of the rows that stand for the complete ones
    accepted: Array  # (C,) share of the last noise proposals
    sweeps: int


class GaussianSampler(Sampler):
    longest_stride = 16

    def __init__(self, start: Linear, data: Block, priors: Priors) -> None:
        self.fitted, self.priors, self.k = start, priors, priors.n_components
        self.n_rows, d = data.values.shape
        rows = np.column_stack([data.values - priors.center, np.ones(self.n_rows)])
        complete, gapped, observed = rows, rows[:0], np.ones((0, d), bool)
        if data.observed is not None:
            whole = data.observed.all(axis=1)
            complete, gapped, observed = rows[whole], rows[~whole], data.observed[~whole]
        reduced = _reduced(complete)
        self.vanished = len(complete) - len(reduced)
        self.rows = np.vstack([gapped, reduced, np.zeros((self.k, d + 1))])
        self.reduced = slice(len(gapped), -self.k)
        self.mask = observed.T.astype(np.float64)  # (D, gapped rows)
        self.seen = gapped[:, :-1].T * self.mask
        self.gaps = np.nonzero(~observed)

        # Only a column with a noise of its own has the collapsed move.
        alone = (np.bincount(priors.groups)[priors.groups] == 1) & (self.n_rows > self.k + 2)
        pull = np.clip(leverage(start), 0.02, 1 - 1e-9) * alone
        self.unknown = start.noise * pull / (1 - pull)
        often = self.n_rows < FEW_ROWS or pull.max() > HIGH_LEVERAGE
        self.collapse_every = 0 if not alone.any() else 1 if often else COLLAPSE_EVERY

    def start(self, chains: int, rng: np.random.Generator) -> State:
        fitted, priors = self.fitted, self.priors
        spread = 2 / np.sqrt(self.n_rows + 10)
        weights = np.column_stack([fitted.loadings, fitted.mean - priors.center])
        jitter = rng.standard_normal((chains, *weights.shape)) * np.sqrt(fitted.noise)[:, None]
        factors = np.exp(2 * spread * rng.standard_normal((chains, len(priors.noise_rate))))
        noise = NOISE_FLOOR + fitted.noise * factors[:, priors.groups]
        rows = np.repeat(self.rows[None], chains if self.mask.size else 1, axis=0)
        return State(weights + spread * jitter, noise, rows, None, np.ones(chains), 0)

    def sweep(self, state: State, rng: np.random.Generator) -> State:
        """Each step treats all rotations alike, so the orientation may drift as it likes."""
        weights, noise, rows, last = state[:4]
        priors, n_rows = self.priors, self.n_rows
        # Far from the posterior, leaning away from the last draw would only swing to and fro.
        lean = OVERRELAXATION if state.sweeps >= self.warmup // 2 else 0.0
        if self.mask.size:
            self._fill(rows, weights, noise, rng)
        shape = moves.loading_shape(weights[..., :-1], priors, rng)
        if self.collapse_every and state.sweeps % self.collapse_every == 0:
            last = None  # the move integrates the latents out
            weights, noise = collapsed(
                weights, noise, rows, n_rows, self.unknown, shape, priors, rng
            )
        u = self._latents(rows, weights, noise, last, lean, rng)
        gram, x = u.mT @ u, rows[..., :-1]
        sums = gram, x.mT @ u, np.einsum("crd,crd->cd", x, x)
        weights, noise, accepted = moves.given_latents(
            weights, noise, sums, n_rows, shape, priors, lean, rng
        )
        loadings = weights[..., :-1]
        matrix, inverse = stretch(loadings, gram[:, :-1, :-1], n_rows, shape, priors, rng)
        loadings[:] = loadings @ inverse.mT
        average = gram[:, -1:, :-1] @ matrix / n_rows
        step, weights[..., -1] = shift(weights, average, n_rows, priors, rng)
        u = u[:, self.reduced]
        latents = u[..., :-1] @ matrix + u[..., -1:] * step
        return State(weights, noise, rows, latents, accepted, state.sweeps + 1)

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
        self,
        rows: Array,
        weights: Array,
        noise: Array,
        last: Array | None,
        lean: float,
        rng: np.random.Generator,
    ) -> Array:
        """(C, R, K + 1): ``z`` beside the column of ones. Complete rows lean from ``last``."""
        k, chains, reduced = self.k, len(noise), self.reduced
        white, root = whitened_means(weights, 1 / noise, rows)
        errors = rng.standard_normal(white.shape)
        errors[:, -k:] = moves.wishart_root(self.vanished, chains, k, rng)
        if last is not None:
            white[:, reduced] *= 1 - lean
            errors[:, reduced] *= (1 - lean**2) ** 0.5
        u = np.empty((chains, rows.shape[1], k + 1))
        u[..., :-1], u[..., -1] = (white + errors) @ root, rows[..., -1]
        if last is not None:
            u[:, reduced, :-1] += lean * last
        return u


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
