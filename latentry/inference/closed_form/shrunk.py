"""Factor analysis that learns how far to shrink each factor, and so how many it needs.

The loadings are random, ``w_dk ~ N(0, tau_k)``, with a factorised Gaussian posterior (variational
Bayes). Each ``tau_k`` is fitted, and goes to zero for a factor that the data do not support.
"""

from dataclasses import dataclass, replace

import numpy as np

from latentry.core import NOISE_FLOOR, Array, Block, Elbo, Linear, Rows, stored
from latentry.inference.closed_form.gaussian import Gaussian, Statistics
from latentry.inference.closed_form.linear import Moments, Normal, evidence, mask_of

# The priors of a column's noise and of its mean are worth this many rows.
NOISE_PRIOR = 2.0
MEAN_PRIOR = 0.1
LEAST_DOUBT = 1e-12


@stored("shrunk")
@dataclass(frozen=True)
class Shrunk(Linear):
    doubt: Array  # (D, K), the posterior variances of the loadings

    @property
    def relevance(self) -> Array:
        """The best ``tau`` for this posterior."""
        return (self.loadings**2 + self.doubt).mean(axis=0)

    @property
    def typical_noise(self) -> float:
        """The best centre for the noises' prior."""
        return 1 / float(np.mean(1 / self.noise))


@dataclass(frozen=True)
class ShrunkGaussian(Gaussian):
    def initialize(self, rows: Rows, rng: np.random.Generator) -> Shrunk:
        start = super().initialize(rows, rng)
        return Shrunk(start.loadings, start.mean, start.noise, np.full_like(start.loadings, 1e-6))

    def infer(self, params: Shrunk, block: Block) -> Normal:  # type: ignore[override]
        mask, doubt = mask_of(block), params.doubt.T / params.noise
        extra = doubt.sum(axis=1, keepdims=True) if mask is None else doubt @ mask.T
        return Normal.solve(*evidence(params, block, mask), 1 + extra)

    def e_step(self, params: Shrunk, block: Block, q: None) -> tuple[None, Statistics]:  # type: ignore[override]
        normal = self.infer(params, block)
        moments = Moments.of(block, mask_of(block), normal.mean, normal.covariance)
        entropy = np.broadcast_to(normal.entropy, len(block.values)).sum()
        return None, Statistics(moments, entropy)

    def terms(self, params: Shrunk, statistics: Statistics) -> Elbo:  # type: ignore[override]
        t1, t2, t3, _ = super().terms(params, statistics)
        blur = (params.doubt * _energies(statistics.moments)).sum(axis=1) / params.noise
        return Elbo.of(t1 - blur.sum() / 2, t2, t3)

    def log_prior(self, params: Shrunk) -> float:
        """Less the loadings' divergence from their prior, plus the other priors."""
        loadings = np.log(params.doubt / params.relevance).sum()
        noise = NOISE_PRIOR * np.log(params.typical_noise / params.noise).sum()
        return float(loadings + noise - MEAN_PRIOR * params.mean @ params.mean) / 2

    def m_step(self, params: Shrunk, statistics: Statistics) -> Shrunk:  # type: ignore[override]
        moments, energies = statistics.moments, _energies(statistics.moments)
        ridge = params.noise[:, None] * np.append(1 / params.relevance, MEAN_PRIOR)
        loadings, mean = moments.regress(ridge)
        doubt = np.maximum(params.noise[:, None] / (energies + ridge[:, :-1]), LEAST_DOUBT)
        squares = moments.residuals(loadings, mean) + (doubt * energies).sum(axis=1)
        noise = (squares + NOISE_PRIOR * params.typical_noise) / (moments.counts + NOISE_PRIOR)
        return Shrunk(loadings, mean, np.maximum(noise, NOISE_FLOOR), doubt)

    def leap(self, params: Shrunk, statistics: Statistics) -> Shrunk:
        """The M-step, then the change of basis that whitens ``z`` and parts the loadings."""
        step, moments = self.m_step(params, statistics), statistics.moments
        second = moments.latent / moments.n_rows
        center = second[:-1, -1]
        root = np.linalg.cholesky(second[:-1, :-1] - center[:, None] * center)
        gram = step.loadings.T @ step.loadings + np.diag(step.doubt.sum(axis=0))
        turn = root @ np.linalg.eigh(root.T @ gram @ root)[1][:, ::-1]
        turn *= np.where(turn.diagonal() < 0, -1, 1)
        mean = step.mean + step.loadings @ center
        return replace(step, loadings=step.loadings @ turn, mean=mean, doubt=step.doubt @ turn**2)

    def unpack(self, vector: Array, like: Shrunk) -> Shrunk:  # type: ignore[override]
        plain = super().unpack(vector, like)
        noise = np.maximum(plain.noise, like.noise / 2)
        return Shrunk(plain.loadings, plain.mean, noise, like.doubt)

    def slope(self, params: Linear, statistics: Statistics) -> None:  # type: ignore[override]
        return None


def _energies(moments: Moments) -> Array:
    """Each factor's sum of ``E[z^2]`` over the rows that observe each column."""
    return np.einsum("...kk->...k", moments.grams)[..., :-1]
