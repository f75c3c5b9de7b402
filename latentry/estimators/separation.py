"""What the estimators that separate sources share."""

from typing import Any

import numpy as np
import pandas as pd

from latentry.core import Array, IdentificationWarning, listing, warn
from latentry.estimators.base import Transformer
from latentry.methods import independence


class Separator(Transformer):
    _component_prefix = "IC"

    def mutual_information(self, X: Any) -> pd.DataFrame:
        """The dependence left between each pair of sources, in nats. Zero is independence.

        The estimate is from binned ranks, less what chance alone would give.
        """
        names, sources = self._component_names(), np.asarray(self.transform(X))
        return pd.DataFrame(independence.pairwise_information(sources), names, names)

    def _warn_of_gaussian_sources(self, scores: Array) -> None:
        """``scores`` are z-scores of how far each source's shape is from a Gaussian's."""
        if len(gaussian := independence.gaussian_sources(scores)):
            names = listing(np.array(self._component_names())[gaussian])
            warn(
                f"sources {names} are not identified: they look Gaussian, so any rotation of "
                "them fits as well",
                IdentificationWarning,
            )


def in_order(standardized: Array) -> tuple[Array, Array]:
    """The order of (D, K) loadings by the variance explained, and signs that make sums positive."""
    order = np.argsort(-(standardized**2).sum(axis=0), kind="stable")
    return order, np.where(standardized.sum(axis=0)[order] < 0, -1.0, 1.0)
