"""How PPCA and factor analysis take part in ``posterior``."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from latentry.core import Array, Block, Linear
from latentry.data.devices import to_device
from latentry.estimators.bayesian import Bayesian, Draws
from latentry.inference import align
from latentry.inference.closed_form import gaussian_rows
from latentry.inference.closed_form.gaussian_sampler import GaussianSampler
from latentry.methods.rotation import Rotation, factor_correlation, signs
from latentry.priors import Priors

if TYPE_CHECKING:
    from latentry.models.joint import Joint

# Under shrinkage, a factor is on when its mean squared loading is this many times an off one's.
SWITCHED_ON = 3.0


class GaussianPosterior(Bayesian):
    _posterior_engines: ClassVar[tuple[str, ...]] = ("gibbs", "nuts", "svi")
    _draw_dims: ClassVar[dict[str, tuple[str, ...]]] = {
        "factor_correlation": ("component", "other_component"),
        "strength": ("component",),
    }
    _rotation: Rotation | None = None
    rotation_matrix_: Array

    def _sampler(self, data: Block, priors: Priors) -> GaussianSampler:
        return GaussianSampler(self.params_, data, priors)

    def _joint(self, data: Block, priors: Priors) -> Joint:
        from latentry.models.gaussian_joint import GaussianJoint

        return GaussianJoint(to_device(self.params_, "cpu"), data, priors)

    def _log_likelihoods(self, draws: Draws, data: Block) -> Array:
        return gaussian_rows.log_likelihoods(_as_params(draws), data)

    def _draw_scores(self, draws: Draws, data: Block, rng: np.random.Generator) -> Array:
        return gaussian_rows.scores(_as_params(draws), data, rng)

    def _oriented(self, draws: Draws, priors: Priors) -> Draws:
        """By Procrustes on standardised loadings, and then by the fit's rotation."""
        loadings, k = draws["loadings"], self.n_components_
        standard, reference = _standardized(_as_params(draws)), _standardized(self.params_)
        extras, active = {}, k
        if priors.shrinkage:
            extras["strength"] = np.linalg.eigvalsh(standard.mT @ standard)[:, ::-1].clip(0)
            off = len(reference) * priors.loading_scale**2
            active = max(int((np.median(extras["strength"], axis=0) > SWITCHED_ON * off).sum()), 1)
            if active < k:  # the fit spread its factors over too many columns to be the guide
                reference = align.principal_axes(standard)
                reference *= signs(reference)
        matrices = align.procrustes(standard, reference)
        rotation, inverses = self._rotation, matrices
        if rotation is not None and (active == k or rotation.target is None):
            on = reference[:, :active]
            matrix = self.rotation_matrix_ if active == k else rotation.solve(on)
            turned = standard @ matrices[..., :active]
            matrices[..., :active] = matrices[..., :active] @ rotation.follow(turned, on, matrix)
            inverses = np.linalg.inv(matrices).mT
            if rotation.is_oblique:
                extras["factor_correlation"] = factor_correlation(matrices)
                extras["factor_correlation"][:, range(k), range(k)] = 1
        if "z" in draws:
            extras["z"] = draws["z"] @ inverses
        return draws | extras | {"loadings": loadings @ matrices}


def _as_params(draws: Draws) -> Linear:
    return Linear(draws["loadings"], draws["mean"], draws["noise"])


def _standardized(params: Linear) -> Array:
    variance = np.vecdot(params.loadings, params.loadings) + params.noise
    return params.loadings / np.sqrt(variance)[..., None]
