"""Plots. Each returns a Matplotlib figure, and draws on ``ax`` where one is given."""

from latentry.analysis.plot.curves import history, scree, selection
from latentry.analysis.plot.engines import crosscheck
from latentry.analysis.plot.factors import biplot, loadings
from latentry.analysis.plot.missing import imputation_errors, missing_pattern
from latentry.analysis.plot.rows import clusters, gross_errors, scores, sources

__all__ = [
    "biplot", "clusters", "crosscheck", "gross_errors", "history", "imputation_errors",
    "loadings", "missing_pattern", "scores", "scree", "selection", "sources",
]  # fmt: skip
