"""Gibbs draws for sparse coding. The codes' prior stays at its fitted value."""

from dataclasses import replace

import numpy as np

from latentry.core import Array, Block
from latentry.inference.closed_form import moves
from latentry.inference.closed_form.sources import Sources
from latentry.inference.closed_form.sparse import diagonal_moments
from latentry.inference.closed_form.spike_slab import Codes, Coding
from latentry.inference.gibbs import Sampler
from latentry.priors import Priors

# A chain's parameters and its (K, N) codes.
Chain = tuple[Sources, Array]
RESCALINGS = 4


class SparseSampler(Sampler):
    longest_stride = 4

    def __init__(self, fitted: Sources, q: Codes, data: Block, priors: Priors) -> None:
        if priors.shrinkage:
            raise ValueError("sparse coding takes no shrinkage prior: its rates switch atoms off")
        self.fitted, self.q, self.data, self.priors = fitted, q, data, priors
        units = np.append(np.full(priors.n_components, priors.loading_scale), priors.mean_scale)
        self.precision = (priors.scale[:, None] * units) ** -2.0  # (D, K + 1)

    def start(self, chains: int, rng: np.random.Generator) -> list[Chain]:
        shape = (chains, len(self.q.mean))
        factors = np.exp(rng.standard_normal(shape) * 2 / np.sqrt(self.q.active.sum(axis=1) + 4))
        return [_rescaled(self.fitted, self.q.draw(rng), factor) for factor in factors]

    def sweep(self, state: list[Chain], rng: np.random.Generator) -> list[Chain]:
        return [self._advance(*chain, rng) for chain in state]

    def draws(self, state: list[Chain]) -> dict[str, Array]:
        names = ("loadings", "mean", "noise")
        return {name: np.stack([getattr(params, name) for params, _ in state]) for name in names}

    def _advance(self, params: Sources, z: Array, rng: np.random.Generator) -> Chain:
        z = Coding.of(params, params.prior, self.data).sweep(z, rng=rng)[1]
        moments, noise = diagonal_moments(self.data, z, 0 * z), params.noise[:, None]
        precision = moments.grams / noise[..., None] + self.precision[..., None] * np.eye(
            len(z) + 1
        )
        linear = moments.cross.T / noise
        linear[:, -1] += self.precision[:, -1] * self.priors.center
        linear += np.einsum(
            "dab,db->da", np.linalg.cholesky(precision), rng.standard_normal(linear.shape)
        )
        weights = np.linalg.solve(precision, linear[..., None])[..., 0]
        loadings, mean = weights[:, :-1], weights[:, -1]
        residuals = np.maximum(moments.residuals(loadings, mean), 0)[None]
        noise = moves.noise_step(
            params.noise[None], residuals, moments.counts, self.priors, 0.0, rng
        )[0]
        params = Sources(loadings, mean, noise[0], params.prior)
        return _rescaled(params, z, self._factors(params, z, rng))

    def _factors(self, params: Sources, z: Array, rng: np.random.Generator) -> Array:
        """Metropolis steps on each atom's scale, which the draws above hardly move at low noise."""
        prior, counts = params.prior, np.count_nonzero(z, axis=1)
        first, second = z.sum(axis=1) * prior.means, np.vecdot(z, z)
        length = (params.loadings**2 * self.precision[:, :-1]).sum(axis=0)

        def log_density(log: Array) -> Array:
            factor = np.exp(log)
            by_codes = factor * (first - factor * second / 2) / prior.variances
            return by_codes - length / factor**2 / 2 + (counts - len(params.mean)) * log

        log, step = np.zeros(len(z)), 1.7 / np.sqrt(counts + len(params.mean))
        for _ in range(RESCALINGS):
            other = log + step * rng.standard_normal(len(z))
            taken = log_density(other) - log_density(log) > -rng.exponential(size=len(z))
            log = np.where(taken, other, log)
        return np.exp(log)


def _rescaled(params: Sources, z: Array, factors: Array) -> Chain:
    return replace(params, loadings=params.loadings / factors), z * factors[:, None]
