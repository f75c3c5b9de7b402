"""How well a Gaussian linear model fits, and whether a table is worth factoring."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, chndtr

from latentry.core import NOISE_FLOOR, Array, Linear

# The unrestricted model is a dense matrix with this many columns at most.
MAX_COLUMNS = 5000


@dataclass(frozen=True)
class SampleMoments:
    """The unrestricted Gaussian fit, against which a model is measured, in standardised units."""

    n_rows: int
    mean: Array  # (D,)
    covariance: Array  # (D, D), divisor n
    log_likelihood: float
    independent_log_likelihood: float  # of the model with uncorrelated columns
    together: Array | None = None  # (D, D) whether a row observes both; None without gaps

    @classmethod
    def of_complete(cls, n_rows: int, covariance: Array) -> SampleMoments:
        """From the covariance of complete, centred rows."""
        check_regular(covariance)
        constant = len(covariance) * np.log(2 * np.pi * np.e)
        log_dets = np.linalg.slogdet(covariance)[1], np.log(np.diag(covariance)).sum()
        full, independent = (-n_rows / 2 * (constant + log_det) for log_det in log_dets)
        return cls(n_rows, np.zeros(len(covariance)), covariance, full, independent)

    @property
    def correlation(self) -> Array:
        sd = np.sqrt(np.diag(self.covariance))
        return self.covariance / sd / sd[:, None]

    @property
    def pairs(self) -> tuple[Array, Array]:
        """The variances and covariances, each once, on which the rows have something to say."""
        known = np.ones_like(self.covariance) if self.together is None else self.together
        rows, columns = np.nonzero(np.tril(known))
        return rows, columns


def check_shape(n_rows: int, n_columns: int) -> None:
    if n_rows <= n_columns or not 2 <= n_columns <= MAX_COLUMNS:
        raise ValueError(
            f"tests of fit need 2 to {MAX_COLUMNS:,} columns and more rows than columns; "
            f"there are {n_rows:,} rows and {n_columns:,} columns"
        )


def check_regular(covariance: Array) -> None:
    """Refuse a singular covariance, whose unrestricted likelihood is infinite."""
    sd = np.sqrt(np.diag(covariance))
    if not sd.all() or np.linalg.eigvalsh(covariance / sd / sd[:, None])[0] < NOISE_FLOOR / 10:
        raise ValueError(
            "tests of fit need a regular covariance, but a column is a linear function of others, "
            "such as a total beside its items, or too few rows observe some columns together"
        )


def n_covariance_parameters(n_columns: int, k: Array, n_noises: int) -> Array:
    """The free loadings and noise variances."""
    return n_columns * k - k * (k - 1) // 2 + n_noises


def fit_statistics(
    params: Linear, log_likelihood: float, n_parameters: int, sample: SampleMoments
) -> dict[str, float]:
    """The likelihood-ratio test and the indices built on it, as lavaan defines them.

    ``n_parameters`` leaves out the means. They count in ``srmr`` only where cells
    are missing: otherwise they are the sample's own and play no part in the fit.
    """
    n, d, pairs = sample.n_rows, len(params.noise), sample.pairs
    n_moments = len(pairs[0])
    chisq = max(2 * (sample.log_likelihood - log_likelihood), 0.0)
    baseline = 2 * (sample.log_likelihood - sample.independent_log_likelihood)
    df, baseline_df = n_moments - n_parameters, n_moments - d

    sd = np.sqrt(np.diag(sample.covariance))
    implied = params.loadings @ params.loadings.T + np.diag(params.noise)
    residuals = ((sample.covariance - implied) / sd / sd[:, None])[pairs]
    if sample.together is not None:
        residuals = np.concatenate([residuals, (sample.mean - params.mean) / sd])

    tests = dict.fromkeys(
        ["pvalue", "rmsea", "rmsea_ci_lower", "rmsea_ci_upper", "cfi", "tli"], np.nan
    )
    if df == 0:
        tests.update(rmsea=0.0, rmsea_ci_lower=0.0, rmsea_ci_upper=0.0, cfi=1.0, tli=1.0)
    elif df > 0:
        misfit = max(chisq - df, 0.0)
        tests.update(
            pvalue=chdtrc(df, chisq),
            rmsea=np.sqrt(misfit / (n * df)),
            rmsea_ci_lower=np.sqrt(_noncentrality(chisq, df, 0.95) / (n * df)),
            rmsea_ci_upper=np.sqrt(_noncentrality(chisq, df, 0.05) / (n * df)),
            cfi=1 - misfit / max(baseline - baseline_df, misfit) if misfit else 1.0,
            tli=(baseline / baseline_df - chisq / df) / (baseline / baseline_df - 1),
        )
    return {
        "chisq": chisq,
        "df": df,
        **tests,
        "srmr": np.sqrt(np.mean(residuals**2)),
        "baseline_chisq": baseline,
        "baseline_df": baseline_df,
    }


def information_criteria(
    log_likelihood: Array, n_parameters: Array, n_rows: int
) -> dict[str, Array]:
    deviance = -2 * log_likelihood
    return {"aic": deviance + 2 * n_parameters, "bic": deviance + np.log(n_rows) * n_parameters}


def _noncentrality(chisq: float, df: int, probability: float) -> float:
    """The noncentrality that leaves ``probability`` below ``chisq``, or 0 if none does."""
    from scipy.optimize import brentq

    if chndtr(chisq, df, 0.0) <= probability:
        return 0.0
    reach = 20 * np.sqrt(chisq + df)
    lowest, highest = max(chisq - df - reach, 0.0), max(chisq - df, 0.0) + reach
    return brentq(lambda shift: chndtr(chisq, df, shift) - probability, lowest, highest)


def sampling_adequacy(correlation: Array) -> tuple[float, Array]:
    """The Kaiser-Meyer-Olkin measure, overall and for each column."""
    precision = np.linalg.inv(correlation)
    partial = precision / np.sqrt(np.outer(np.diag(precision), np.diag(precision)))
    others = 1 - np.eye(len(correlation))
    plain, unique = ((matrix**2 * others).sum(axis=0) for matrix in (correlation, partial))
    total = plain + unique
    each = np.divide(plain, total, out=np.full(len(total), 0.5), where=total > 0)
    return (plain.sum() / total.sum() if total.any() else 0.5), each


def sphericity(sample: SampleMoments) -> dict[str, float]:
    """Bartlett's test that the columns are uncorrelated: a corrected likelihood ratio."""
    n, d = sample.n_rows, len(sample.mean)
    ratio = 2 * (sample.log_likelihood - sample.independent_log_likelihood)
    chisq, df = max(ratio, 0.0) * (n - 1 - (2 * d + 5) / 6) / n, len(sample.pairs[0]) - d
    return {"chisq": chisq, "df": df, "pvalue": chdtrc(df, chisq)}
