"""Measures of the ways in which rows depart from a Gaussian cloud, on bare arrays."""

import warnings

import numpy as np
from scipy.spatial import KDTree
from scipy.special import chdtrc
from sklearn.metrics.pairwise import nan_euclidean_distances

from latentry.core import Array
from latentry.data.rows import ArrayRows
from latentry.methods.fastica import FixedPoint

# Nearest neighbours say little in more dimensions than this.
MOST_SOURCES = 8
MOST_GROUPS = 5


def whiten(scores: Array) -> Array:
    """The same cloud with zero mean and identity covariance, less any direction it lacks."""
    left, strength, _ = np.linalg.svd(scores - scores.mean(axis=0), full_matrices=False)
    return left[:, strength > 1e-9 * strength[0]] * np.sqrt(len(scores))


def foretold(values: Array, cells: Array, most: int = 300) -> float:
    """The share of the marked ``cells`` that the row nearest in its other cells comes close to."""
    standard = (values - np.nanmedian(values, axis=0)) / np.nanstd(values, axis=0)
    rows, columns = (index[:most] for index in np.nonzero(cells))
    distances = nan_euclidean_distances(np.where(cells, np.nan, standard)[rows], standard)
    distances[np.isnan(distances) | np.isnan(standard[:, columns].T)] = np.inf
    distances[np.arange(len(rows)), rows] = np.inf
    own, nearest = standard[rows, columns], standard[distances.argmin(axis=1), columns]
    return float(np.mean(np.abs(own - nearest) < np.abs(own) / 2))


def dequantize(values: Array, rng: np.random.Generator) -> Array:
    """Spread each value over its column's finest step, so that a rating scale is no lattice."""
    gaps = np.diff(np.sort(values, axis=0), axis=0)
    step = np.min(gaps, axis=0, where=gaps > 0, initial=np.inf)
    return values + np.where(np.isfinite(step), step, 0.0) * (rng.random(values.shape) - 0.5)


def normality_pvalue(white: Array) -> float:
    """A test of whitened rows that no rotation of them changes.

    It joins three tests by Bonferroni's rule: of skewness, of the total kurtosis, and of kurtosis
    that differs by direction, which finds flat and heavy-tailed sources that cancel in the total.
    """
    n, k = white.shape
    weighted = white * (white**2).sum(axis=1, keepdims=True)
    fourth = weighted.T @ white / n
    excess = np.trace(fourth) - k * (k + 2) * (n - 1) / (n + 1)
    uneven = ((fourth - np.trace(fourth) / k * np.eye(k)) ** 2).sum()
    pvalues = [
        chdtrc(k, n * (weighted.mean(axis=0) ** 2).sum() / (2 * (k + 2))),
        chdtrc(1, n * excess**2 / (8 * k * (k + 2))),
        chdtrc((k - 1) * (k + 2) // 2, n * uneven / (4 * (k + 4))) if k > 1 else 1.0,
    ]
    return min(3 * min(pvalues), 1.0)


def separate(cloud: Array, rng: np.random.Generator) -> Array:
    """The linear combinations of the columns that are most nearly independent."""
    white = whiten(cloud)
    k = white.shape[1]
    found = FixedPoint(max_iter=100).separate(
        ArrayRows.of(white), np.eye(k), rng.normal(size=(k, k))
    )
    return white @ found.rotation[np.argsort(-np.abs(found.strength))].T


def excess_kurtosis(white: Array) -> Array:
    return ((white**2) ** 2).mean(axis=0) - 3


def dependence(cloud: Array, rng: np.random.Generator) -> tuple[float, float]:
    """The mutual information, in nats, that no linear change removes; and a bound on its error.

    It is the entropy that the rows gain when each source is shuffled, by Kozachenko and
    Leonenko's nearest-neighbour estimate, whose bias is much the same on both sides.
    """
    sources = separate(cloud, rng)[:, :MOST_SOURCES]
    n, k = sources.shape
    shuffled = rng.permuted(sources, axis=0)
    # Rows without noise may coincide, so distances have a floor.
    apart, together = (
        k * np.log(KDTree(rows).query(rows, [4])[0] + 1e-3) for rows in (shuffled, sources)
    )
    return (apart - together).mean(), np.sqrt((apart.var() + together.var()) / n)


def flat_groups(cloud: Array, enough: float, rng: np.random.Generator) -> tuple[int, float]:
    """The fewest Gaussian groups within which dependence is below ``enough``, and what is left.

    The count is zero if no few groups will do, as on a curved surface.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    white, within = whiten(cloud), np.inf
    for count in range(2, MOST_GROUPS + 1):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            labels = GaussianMixture(count, n_init=3, random_state=rng.integers(2**32)).fit_predict(
                white
            )
        groups = [white[labels == label] for label in range(count)]
        if min(map(len, groups)) > 3 * white.shape[1] + 10:
            within = sum(len(rows) * dependence(rows, rng)[0] for rows in groups) / len(white)
            if within < enough:
                return count, within
    return 0, within


def extremeness(residuals: Array) -> Array:
    """Each residual's size, where 1 is the reach of an exponential tail. NaN stays NaN.

    Each column is scaled by its own bulk. The tail is then continued from the 70th and 90th
    percentiles to where it would leave one cell in 100,000: about 6.7 standard deviations for
    Gaussian residuals, and further for heavier ones.
    """
    size = np.abs(residuals - np.nanmedian(residuals, axis=0))
    size /= np.nanquantile(size, 0.7, axis=0) + np.finfo(float).eps
    shoulder = max(np.nanquantile(size, 0.9), 1.5)
    return size / (shoulder + (shoulder - 1) * np.log(0.1 / 1e-5) / np.log(3))
