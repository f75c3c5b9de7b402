"""Gibbs draws for binary features with an independent prior, whose rates are uniform."""

from dataclasses import replace

import numpy as np
from scipy.special import logit

from latentry.core import Array, Block
from latentry.data.features import Binary, states
from latentry.inference.closed_form import linear, moves
from latentry.inference.closed_form.binary.energy import Energy, normalized
from latentry.inference.closed_form.binary.families import Certain
from latentry.inference.closed_form.binary.form import BinaryForm
from latentry.inference.gibbs import Sampler
from latentry.priors import Priors

Chain = tuple[Binary, Array]  # parameters, and (K, n) features


class BinarySampler(Sampler):
    """Features with like effects are drawn together, as one alone could seldom move."""

    longest_stride = 4

    def __init__(self, form: BinaryForm, start: Binary, data: Block, priors: Priors) -> None:
        self.form, self.fitted, self.data, self.priors = form, start, data, priors
        self.mask, self.marks = linear.mask_of(data), form.marks(start, data)
        self.ties = form.prior.ties(start)

    def start(self, chains: int, rng: np.random.Generator) -> list[Chain]:
        fitted, q = self.fitted, self.form.infer(self.fitted, self.data)
        spread = 4 * np.sqrt(fitted.noise[:, None] / (len(self.data.values) + 10))
        jitters = spread * rng.standard_normal((chains, *fitted.loadings.shape))
        return [(replace(fitted, loadings=fitted.loadings + j), q.draw(rng)) for j in jitters]

    def sweep(self, state: list[Chain], rng: np.random.Generator) -> list[Chain]:
        features = [self._features(params, z, rng) for params, z in state]
        return [(self._params(p, z, rng), z) for (p, _), z in zip(state, features, strict=True)]

    def draws(self, state: list[Chain]) -> dict[str, Array]:
        names = ("loadings", "mean", "noise", "logits")
        return {name: np.array([getattr(params, name) for params, _ in state]) for name in names}

    def _features(self, params: Binary, z: Array, rng: np.random.Generator) -> Array:
        evidence = linear.evidence(params, self.data, self.mask)
        energy, z = Energy.of(*evidence, self.marks.logits(params), params.coupling), z.copy()
        for group in params.groups:
            table = normalized(energy.given(group, z).table())[0]
            passed = np.tri(len(table) - 1, len(table)) @ table < rng.random(z.shape[1])
            z[list(group)] = states(len(group)).T.take(passed.sum(axis=0), axis=1)
        return z

    def _params(self, params: Binary, z: Array, rng: np.random.Generator) -> Binary:
        statistics = self.form.statistics(params, self.data, self.mask, self.marks, Certain(z))
        moments, groups = statistics.moments, self.priors.groups
        loadings, mean = self._weights(params, moments, rng)
        sums = np.bincount(groups, moments.residuals(loadings, mean).clip(min=0))
        last = np.bincount(groups, params.noise) / np.bincount(groups)
        counts = np.bincount(groups, moments.counts)
        noise = moves.noise_step(last[None], sums[None], counts, self.priors, 0.0, rng)[0][
            0, groups
        ]
        on, seen = statistics.tally.tied(self.ties)
        free = logit(rng.beta(1 + on, 1 + seen - on))
        logits = self.ties.logits(np.where(self.ties.learned, free, self.ties.low))
        return replace(params, loadings=loadings, mean=mean, noise=noise, logits=logits)

    def _weights(
        self, params: Binary, moments: linear.Moments, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Each column's regression on ``[z; 1]``."""
        priors, k = self.priors, self.form.n_components
        shape = moves.loading_shape(params.loadings[None], priors, rng)
        before = np.diag(np.append(np.full(k, priors.loading_scale), priors.mean_scale) ** -2.0)
        if shape is not None:
            before[:k, :k] = shape[0].T @ shape[0] / priors.loading_scale**2
        before = before / priors.scale[:, None, None] ** 2
        precision = moments.grams / params.noise[:, None, None] + before
        pull = moments.cross.T / params.noise[:, None] + before[:, -1] * priors.center[:, None]
        pull += np.vecdot(np.linalg.cholesky(precision), rng.standard_normal((len(pull), 1, k + 1)))
        weights = np.linalg.solve(precision, pull[..., None])[..., 0]
        return weights[:, :-1], weights[:, -1]
