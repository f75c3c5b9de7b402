"""How the cross-check treats the models with independent sources."""

import numpy as np

from latentry.core import Array
from latentry.estimators.cases import LinearCase, Show


class IndependentCase(LinearCase):
    # Gradient steps also fit each row's guide to the quadrature's random shift.
    gain_allowed = 2e-3
    record_allowed = 0.01

    def free_of_rotation(self, rng: np.random.Generator, show: Show) -> tuple[Array, Array] | None:
        """None: NUTS over the parameters and all sources is too slow for a check."""
        return None


class SparseCase(LinearCase):
    gain_allowed = 0.05
    record_allowed = 0.25
    svi_allowed = 0.25

    def nuts(self, rng: np.random.Generator, show: Show) -> None:
        """NUTS cannot move a code to or from exactly zero."""

    def free_of_rotation(self, rng: np.random.Generator, show: Show) -> tuple[Array, Array] | None:
        return None
