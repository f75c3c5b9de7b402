"""Which model suits a table, and the evidence."""

import re
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from latentry.analysis.selection import select
from latentry.core import NOISE_FLOOR, Array, Block, IdentificationWarning, LatentryWarning
from latentry.data.tables import as_table
from latentry.data.threads import single_threaded
from latentry.estimators.display import Display, probability
from latentry.estimators.factor_analysis import FactorAnalysis
from latentry.estimators.factor_model import FactorModel
from latentry.estimators.ppca import PPCA
from latentry.inference.closed_form import linear
from latentry.inference.statistics import information_criteria
from latentry.methods import evidence

FEWEST_ROWS = 30
MOST_ROWS = 3000
# Far below 5%: four checks are made, and their tests are only asymptotic.
LEVEL = 1e-4
NOISE_RATIO = 1.5
GROSS_SHARE = 1e-4
# Once there are gross outliers, cells this extreme are left out of the other checks too.
SUSPECT = 0.55
LEAST_NATS = 0.25
# A column with no more values than this is a rating scale.
MOST_LEVELS = 11

TITLES = {
    "outliers": "Gross outliers",
    "subspaces": "Several subspaces",
    "curvature": "Curvature",
    "non_gaussian": "Non-Gaussian sources",
    "unequal_noise": "Unequal noise",
}


class Finding(NamedTuple):
    flagged: bool
    value: float
    suggests: str
    evidence: str


@dataclass(frozen=True, repr=False)
class Advice(Display):
    """What `advise` found.

    Attributes
    ----------
    model : str
        The name of the estimator to try first.
    n_components : int
        BIC's choice for a linear Gaussian model.
    evidence : frame
        A row for each check, gravest first: ``outliers``, ``subspaces``, ``curvature``,
        ``non_gaussian`` and ``unequal_noise``. The columns are ``flagged``, the ``value`` that was
        measured, the model that a flag ``suggests``, and the ``evidence`` in words.
    """

    model: str
    n_components: int
    evidence: pd.DataFrame

    @property
    def flags(self) -> list[str]:
        """The checks that found something."""
        return self.evidence.index[self.evidence["flagged"]].tolist()

    def _parts(self) -> list[str | pd.DataFrame]:
        lines = [
            f"{TITLES[name]}: "
            f"{f'yes, which suggests {row.suggests}' if row.flagged else 'no'}. {row.evidence}"
            for name, row in self.evidence.iterrows()
        ]
        return [f"Try {self.model}. A linear model needs K = {self.n_components}.", *lines]


def advise(X: Any, random_state: int = 0) -> Advice:
    """Say which model suits ``X``, from at most 3,000 of its rows. Cells may be missing.

    Examples
    --------
    >>> import latentry as lt
    >>> from sklearn.datasets import make_swiss_roll
    >>> lt.advise(make_swiss_roll(1000, random_state=0)[0]).model
    'KernelPCA'
    """
    table, rng = as_table(X), np.random.default_rng(random_state)
    if table.rows.n_rows < FEWEST_ROWS or table.n_columns < 2:
        raise ValueError(f"advice needs at least {FEWEST_ROWS} rows and 2 columns")
    table.summary()  # names any cell that cannot be modelled
    frame = pd.DataFrame(
        table.rows.sample(MOST_ROWS, random_state), columns=table.names, dtype=float
    )
    ratings = (frame.nunique() <= MOST_LEVELS).mean() > 0.5
    if not ratings and len(distinct := frame.drop_duplicates()) >= FEWEST_ROWS:
        frame = distinct  # a repeated measurement is no new evidence, and would pass for structure
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", IdentificationWarning)
        kept = FactorAnalysis(1, n_init=1, tol=1e-2).fit(frame).scaling_.kept
    values = frame.to_numpy()[:, kept]
    with single_threaded(), warnings.catch_warnings():
        warnings.simplefilter("ignore", LatentryWarning)
        smooth = evidence.dequantize(values, rng)
        extremeness = _extremeness(smooth)
        outliers = _outliers(extremeness > 1, ~np.isnan(values))
        on_a_curve = outliers.flagged and evidence.foretold(smooth, extremeness > 1) > 0.5
        if outliers.flagged and not on_a_curve:
            values, smooth = (_without(extremeness > SUSPECT, part) for part in (values, smooth))
        fa, ppca = _best_fits(values)
        noise = _unequal_noise(values, fa, ppca)
        shapes = _shapes(smooth, fa if noise.flagged else ppca, ppca, rng)
    if on_a_curve and (shapes["curvature"].flagged or shapes["subspaces"].flagged):
        told = (
            outliers.evidence + " But their neighbours agree with them: the fit is what is wrong."
        )
        outliers = outliers._replace(flagged=False, evidence=told)
    if shapes["non_gaussian"].flagged and ratings:
        told = shapes["non_gaussian"].evidence + " But rating scales, as here, are never Gaussian."
        shapes["non_gaussian"] = shapes["non_gaussian"]._replace(flagged=False, evidence=told)
    findings = {"outliers": outliers, **shapes, "unequal_noise": noise}
    first = next((found.suggests for found in findings.values() if found.flagged), "PPCA")
    k = (fa if noise.flagged else ppca).n_components_
    return Advice(
        re.split(r"\W", first)[0], k, pd.DataFrame(list(findings.values()), list(findings))
    )


def _best_fits(values: Array) -> tuple[FactorModel, FactorModel]:
    """Factor analysis and PPCA, each at BIC's size."""
    fa, ppca = (select(kind(n_init=1, tol=1e-4), values).best for kind in (FactorAnalysis, PPCA))
    return fa, ppca


def _bic(fit: FactorModel) -> float:
    return information_criteria(fit.log_likelihood_, fit.n_parameters_, fit.n_samples_)["bic"]


def _extremeness(values: Array) -> Array:
    """Outliers would bend a fit towards themselves, so it is made without the likely ones."""
    wild = evidence.extremeness(values) > 1
    capped = np.where(wild, np.nan, values)
    distances = np.nan_to_num((capped - np.nanmean(capped, 0)) / np.nanstd(capped, 0)) ** 2
    distances = distances.sum(axis=1) + wild.sum(axis=1) * distances.max()
    suspect = wild | (distances > np.quantile(distances, 0.95))[:, None]
    for _ in range(2):
        fit = min(_best_fits(_without(suspect, values)), key=_bic)
        extremeness = evidence.extremeness(_residuals(fit, values))
        if not (extremeness > 1).any():
            break
        suspect = extremeness > SUSPECT
    return extremeness


def _without(gross: Array, values: Array) -> Array:
    """Leave out the rows concerned or, if they are many, the cells; never most of a column."""
    rows = gross.any(axis=1, keepdims=True)
    hidden = np.broadcast_to(rows, gross.shape) if rows.mean() < 0.2 else gross
    observed = ~np.isnan(values)
    hidden = hidden & ((hidden & observed).sum(axis=0) < observed.sum(axis=0) / 2)
    return np.where(hidden, np.nan, values)[~hidden.all(axis=1)]


def _residuals(fit: FactorModel, values: Array) -> Array:
    """Each cell's distance from what the rest of its row predicts, in standard deviations."""
    params = fit.params_

    def standardized(raw: Array, block: Block, q: Any) -> Array:
        variance = 2 * params.noise - linear.predicted_variance(params, q)
        gaps = block.values - linear.predicted_mean(params, q)
        gaps = fit.scaling_.spread(gaps / np.sqrt(np.maximum(variance, 1e-9 * params.noise)), 0)
        return np.where(np.isnan(raw), np.nan, gaps)

    return fit._map(fit._table(values), standardized, values.shape[1])


def _outliers(gross: Array, observed: Array) -> Finding:
    cells, rows = int(gross.sum()), int(gross.any(axis=1).sum())
    return Finding(
        cells >= max(2, GROSS_SHARE * observed.sum()),
        rows / len(gross),
        'RobustPCA(noise="auto")',
        f"{cells:,} cells, in {rows:,} of {len(gross):,} rows, lie further from a fit to the rest "
        "than even an exponential tail would reach.",
    )


def _unequal_noise(values: Array, fa: FactorModel, ppca: FactorModel) -> Finding:
    k, d = fa.n_components_, len(fa.scaling_.kept)
    nested = ppca if ppca.n_components_ == k else PPCA(k, n_init=1, tol=1e-4).fit(values)
    chisq = max(2 * (fa.log_likelihood_ - nested.log_likelihood_), 0)
    pvalue, noise = chdtrc(max(d - 1, 1), chisq), fa.noise_variance_[fa.scaling_.kept]
    ratio = noise.max() / noise.min() if fa.params_.noise.max() > 2 * NOISE_FLOOR else 1.0
    # A component that factor analysis left out would also pass for unequal noise.
    no_worse = _bic(fa) < _bic(ppca) + d
    return Finding(
        bool(pvalue < LEVEL and ratio > NOISE_RATIO and no_worse),
        ratio,
        "FactorAnalysis",
        f"The noise variances span a factor of {ratio:,.1f}. Against equal ones, chi-square is "
        f"{chisq:,.1f} on {d - 1} df, {probability(pvalue)}; BIC is {_bic(fa):,.0f} for factor "
        f"analysis and {_bic(ppca):,.0f} for PPCA.",
    )


def _shapes(
    values: Array, fit: FactorModel, ppca: FactorModel, rng: np.random.Generator
) -> dict[str, Finding]:
    """Whether the components are Gaussian, independent, in flat pieces, or curved."""
    whole = ~np.isnan(values).any(axis=1)
    filled = _filled(values, fit, rng)
    d, models = values.shape[1], [fit] if fit is ppca else [fit, ppca]
    if d <= 6 or fit.n_components_ >= d - 2:  # too few columns to tell signal from noise
        clouds = [(filled - filled.mean(axis=0)) / filled.std(axis=0)]
    else:
        clouds = [model.transform(filled) for model in models]
    pvalue = evidence.normality_pvalue(evidence.whiten(clouds[0]))
    kurtosis = evidence.excess_kurtosis(evidence.separate(clouds[0], rng))
    # Filling a gap from a linear model would blur a curve.
    clouds = [cloud[whole] if whole.sum() >= 300 else cloud for cloud in clouds]
    measured = [evidence.dependence(cloud, rng) for cloud in clouds]
    (nats, error), cloud = max(
        zip(measured, clouds, strict=True), key=lambda pair: pair[0][0] - 2.5 * pair[0][1]
    )
    needed = max(LEAST_NATS, 2.5 * error)
    dependent = bool(nats > needed)
    groups, within = (
        evidence.flat_groups(cloud, min(0.1, 0.15 * nats), rng) if dependent else (0, nats)
    )
    shared = (
        f"After the linear change that makes them most independent, the components share "
        f"{max(nats, 0):.2f} nats of information; a flag needs {needed:.2f}."
    )
    if groups:
        split = f"Within {groups} groups of rows, that falls to {max(within, 0):.2f} nats."
        split = f"The components share {nats:.2f} nats of information. {split}"
        shared += " Flat groups explain it."
    else:
        split = "No split into a few flat groups " + (
            "removes the dependence." if dependent else "is called for."
        )
    curved = "KernelPCA or VAE" if whole.all() else "VAE"
    return {
        "subspaces": Finding(
            groups > 0, groups, "SubspaceClustering(affine=True) or GeneralizedPCA", split
        ),
        "curvature": Finding(dependent and not groups, max(nats, 0), curved, shared),
        "non_gaussian": Finding(
            bool(pvalue < LEVEL) and not dependent,
            kurtosis[np.abs(kurtosis).argmax()],
            "ICA",
            f"The components' excess kurtosis runs from {kurtosis.min():.2f} to "
            f"{kurtosis.max():.2f}; for their normality, {probability(pvalue)}."
            + " But they are not independent sources."
            * (dependent and bool(pvalue < LEVEL)),
        ),
    }


def _filled(values: Array, fit: FactorModel, rng: np.random.Generator) -> Array:
    """Gaps drawn given the rest of their rows, as expected values would be too narrow."""
    if not np.isnan(values).any():
        return values
    shift = fit.sample(len(values), rng) - fit.mean_
    return fit.impute(values - shift) + shift
