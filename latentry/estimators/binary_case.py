"""Binary features under the cross-check, where a sum over ``z`` stands in for sampling it."""

from copy import copy

import numpy as np

from latentry.data.features import MOST_NUTS, MOST_SUMMED
from latentry.estimators.cases import LinearCase, Show, Terms
from latentry.inference.terms import trace_terms


class BinaryCase(LinearCase):
    # EM's q and a fresh one can end at different local optima in a few rows.
    record_allowed = 0.01

    def nuts(self, rng: np.random.Generator, show: Show) -> Terms | None:
        """NUTS cannot move ``z``, so T1 and T2 come from Pyro's traces at every state."""
        if self.fit.n_components_ > MOST_NUTS:
            return None
        program = copy(self.fit).set_params(family="exact")._program()
        free = program.free(self.program.fitted(self.program.bind(self.free)), self.data)
        return Terms(self._in_data_units(trace_terms(program, program.bind(free), self.data)[0]))

    def evidence(self) -> float | None:
        if self.fit.n_components_ > MOST_SUMMED:
            return None
        return self.fit.log_evidence(self.X, **self.side)
