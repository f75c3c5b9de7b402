"""The record of an ELBO over the iterations of a fit."""

import pandas as pd

from latentry.core import Array


class History:
    terms_: Array  # (iterations, 4)
    _first_iteration = 1

    @property
    def history_(self) -> pd.DataFrame:
        """T1, T2, T3 and their sum after each iteration."""
        first = self._first_iteration
        steps = pd.RangeIndex(first, first + len(self.terms_), name="iteration")
        return pd.DataFrame(self.terms_, steps, ["t1", "t2", "t3", "elbo"])

    @property
    def log_likelihood_(self) -> float:
        """Of the training data, in nats; the ELBO where ``q`` is approximate."""
        return float(self.terms_[-1, -1])
