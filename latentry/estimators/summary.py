"""The printed account of a factor model."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from latentry.estimators.display import Display, probability
from latentry.inference import statistics


@dataclass(frozen=True, repr=False)
class FitSummary(Display):
    """Tables for a paper. A part that cannot be computed is None, and ``notes`` says why."""

    title: str
    loadings: pd.DataFrame  # standardised
    loadings_se: pd.DataFrame | None
    communalities: pd.Series
    variance: pd.DataFrame
    factor_correlation: pd.DataFrame | None  # None unless the rotation is oblique
    statistics: pd.Series | None  # `fit_statistics`, with KMO and Bartlett's test
    notes: tuple[str, ...]

    @property
    def table(self) -> pd.DataFrame:
        """The loadings as text, such as ``0.61 (0.04)``, beside the communalities."""
        cells = self.loadings.map("{:z.2f}".format)
        if self.loadings_se is not None:
            cells = cells + self.loadings_se.map(" ({:.2f})".format)
        shares = {"communality": self.communalities, "uniqueness": 1 - self.communalities}
        return cells.assign(**{name: share.map("{:z.2f}".format) for name, share in shares.items()})

    def _parts(self) -> list[str | pd.DataFrame]:
        return [self.title, *self._loading_parts(), *self._fit_parts(), *self.notes]

    def _loading_parts(self) -> list[str | pd.DataFrame]:
        errors = "" if self.loadings_se is None else " (standard errors)"
        parts = [f"Standardised loadings{errors}:", self.table, self.variance]
        if self.factor_correlation is not None:
            parts += ["Factor correlations:", self.factor_correlation]
        return parts

    def _fit_parts(self) -> list[str | pd.DataFrame]:
        if (s := self.statistics) is None:
            return []
        test = f"Chi-square {s.chisq:.2f} on {s.df:.0f} df"
        if s.df > 0:
            test += (
                f", {probability(s.pvalue)}. RMSEA {s.rmsea:.3f} (90% interval "
                f"{s.rmsea_ci_lower:.3f} to {s.rmsea_ci_upper:.3f}), "
                f"CFI {s.cfi:.3f}, TLI {s.tli:.3f}"
            )
        else:
            test += ", which leaves nothing to test"
        return [
            f"{test}, SRMR {s.srmr:.3f}.",
            f"Log-likelihood {s.log_likelihood:.2f}, AIC {s.aic:.2f}, BIC {s.bic:.2f}.",
            f"KMO {s.kmo:.3f}. Bartlett's test of sphericity: chi-square {s.bartlett_chisq:.2f} "
            f"on {s.bartlett_df:.0f} df, {probability(s.bartlett_pvalue)}.",
        ]


def summarize(fit: Any, X: Any) -> FitSummary:
    """Gather a `FactorModel`'s results. Those that the data cannot give become notes."""
    rotation, k = fit._rotation, fit.n_components_
    notes = [] if fit.converged_ else ["The fit had not converged."]
    errors = table = None
    try:
        errors = fit.loadings_se(X, standardized=True)
    except ValueError as error:
        notes.append(f"No standard errors: {error}.")
    try:
        sample = fit._sample(X)
    except ValueError as error:
        notes.append(f"No tests of fit: {error}.")
    else:
        tests = {f"bartlett_{name}": value for name, value in statistics.sphericity(sample).items()}
        kmo = statistics.sampling_adequacy(sample.correlation)[0]
        table = pd.Series({**fit._statistics(sample), "kmo": kmo, **tests})

    oblique = rotation is not None and rotation.is_oblique
    turned = "unrotated"
    if rotation is not None:
        turned = f"{rotation.method} rotation ({'oblique' if oblique else 'orthogonal'})"
    missing = (fit.n_samples_ - fit._counts).sum()
    title = (
        f"{type(fit).__name__} with {k} component{'s' * (k > 1)}, {turned}: {fit.n_samples_:,} "
        f"rows, {fit.n_features_in_:,} columns, {missing:,.0f} missing cells."
    )
    return FitSummary(
        title,
        fit.standardized_loadings_,
        errors,
        fit.communalities_,
        fit.factor_variance_,
        fit.factor_correlation_ if oblique else None,
        table,
        tuple(notes),
    )
