"""Whether a table is worth factoring."""

import warnings
from typing import Any, NamedTuple

import pandas as pd

from latentry.core import IdentificationWarning
from latentry.estimators.factor_analysis import FactorAnalysis
from latentry.inference import statistics


class Adequacy(NamedTuple):
    overall: float
    per_column: pd.Series


def kmo(X: Any) -> Adequacy:
    """The Kaiser-Meyer-Olkin measure of sampling adequacy, overall and for each column.

    With missing cells it uses the maximum-likelihood correlations. A constant column or a copy
    is left out with a warning, and shows as NaN.

    Examples
    --------
    >>> import latentry as lt
    >>> from sklearn.datasets import load_wine
    >>> round(lt.kmo(load_wine().data).overall, 2)
    0.78
    """
    fit, sample = _unrestricted(X)
    overall, each = statistics.sampling_adequacy(sample.correlation)
    per_column = pd.Series(each, fit.scaling_.kept, name="kmo").reindex(range(fit.n_features_in_))
    return Adequacy(float(overall), per_column.set_axis(fit._labels))


def bartlett(X: Any) -> pd.Series:
    """Bartlett's test that the columns are uncorrelated: ``chisq``, ``df`` and ``pvalue``."""
    return pd.Series(statistics.sphericity(_unrestricted(X)[1]), name="bartlett")


def _unrestricted(X: Any) -> tuple[FactorAnalysis, statistics.SampleMoments]:
    """A one-factor fit checks the input and gives the unrestricted model its start."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", IdentificationWarning)
        fit = FactorAnalysis(1, n_init=1, tol=1e-3).fit(X)
    return fit, fit._sample(X)
