"""How the cross-check treats the models with independent sources."""

from dataclasses import replace

import numpy as np

from latentry.core import Array, Run, Settings
from latentry.estimators.cases import LinearCase, Show
from latentry.inference import svi
from latentry.inference.align import signed_order
from latentry.models.sources import HeldShapes

SEPARATED = 1e-4  # nats a row a stage


class IndependentCase(LinearCase):
    # Gradient steps also fit each row's guide to the quadrature's random shift.
    gain_allowed = 2e-3
    record_allowed = 0.01

    def free_of_rotation(self, rng: np.random.Generator, show: Show) -> tuple[Array, Array] | None:
        """None: NUTS over the parameters and all sources is too slow for a check."""
        return None

    def _svi_run(self, settings: Settings, rng: np.random.Generator) -> Run:
        """SVI separates the sources with shapes of its own, and then goes on under the fit's.

        Learned shapes also fit chance bumps, which are worth some nats and differ from run to run.
        """
        fitted = self.fit.params_
        if not fitted.prior.learns:
            return super()._svi_run(settings, rng)
        own = super()._svi_run(replace(settings, tol=SEPARATED), rng).params
        loadings = own.loadings * own.prior.draw(10_000, rng).std(axis=0)
        sd = np.sqrt(fitted.noise)[:, None]
        loadings = loadings @ signed_order((loadings / sd)[None], fitted.loadings / sd)[0]
        mean = own.mean + own.loadings @ own.prior.center
        start = replace(fitted, loadings=loadings, mean=mean, noise=own.noise)
        held = HeldShapes(fitted, self.fit._noise_groups())
        return svi.fit(held, self.fit._free(held, start, self.data), self.data, settings, rng)


class SparseCase(LinearCase):
    gain_allowed = 0.05
    record_allowed = 0.25
    svi_allowed = 0.25

    def nuts(self, rng: np.random.Generator, show: Show) -> None:
        """NUTS cannot move a code to or from exactly zero."""

    def free_of_rotation(self, rng: np.random.Generator, show: Show) -> tuple[Array, Array] | None:
        return None
