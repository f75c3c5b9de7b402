"""How far a separation can be trusted: stability, leftover dependence and Gaussian sources."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax, xlogy
from scipy.stats import hypergeom, rankdata

from latentry.core import Array
from latentry.data.rows import ArrayRows
from latentry.methods.fastica import Contrast, FixedPoint, logcosh
from latentry.methods.whitening import Whitening


def matched(similarity: Array) -> Array:
    """Each row's absolute similarity to its partner, in the best pairing with the columns."""
    size = np.abs(similarity)
    return size[linear_sum_assignment(size, maximize=True)]


def restart(solver: FixedPoint, sources: Array, bootstrap: bool, rng: np.random.Generator) -> Array:
    """Each source's absolute correlation with its match in a fit from a random start."""
    n, k = sources.shape
    rows = sources[rng.integers(n, size=n)] if bootstrap else sources
    rows = rows - rows.mean(axis=0)
    if not rows.any():
        return np.zeros(k)
    whitener = Whitening.of_covariance(rows.T @ rows / n, k).forward
    start = rng.standard_normal((len(whitener), len(whitener)))
    blocks = ArrayRows.of(rows.astype(np.float32) if solver.single else rows)
    unmixing = np.zeros((k, k))
    unmixing[: len(start)] = solver.separate(blocks, whitener, start).rotation @ whitener
    covariance = np.atleast_2d(np.cov(sources.T))
    between = covariance @ unmixing.T
    scales = np.outer(covariance.diagonal(), np.vecdot(between.T, unmixing))
    return matched(between / np.sqrt(np.maximum(scales, 1e-300)))


def amari_error(product: Array) -> float:
    """From 0, where unmixing times mixing is a scaled permutation, to 1."""
    size, k = np.abs(product), len(product)
    spill = (size / size.max(axis=0)).sum() + (size / size.max(axis=1)[:, None]).sum() - 2 * k
    return spill / max(2 * k * (k - 1), 1)


def pairwise_information(sources: Array) -> Array:
    """The (K, K) mutual information between columns in nats, with a zero diagonal.

    Each column is cut into bins of equal count. What two independent columns would show by
    chance is known exactly, and is taken off.
    """
    n, k = sources.shape
    bins = int(np.clip(np.sqrt(n / 25), 2, 32))
    codes = ((rankdata(sources.T, "min", axis=1) - 1) * bins // n).astype(np.intp)
    sizes = np.stack([np.bincount(code, minlength=bins) for code in codes])
    # Ties make bins unequal, but there are few distinct sizes.
    distinct, kind = np.unique(sizes, return_inverse=True)
    by_chance = np.array([[_expected_xlogx(n, a, b) for b in distinct] for a in distinct])
    kind, information = kind.reshape(k, bins), np.zeros((k, k))
    for i, j in zip(*np.triu_indices(k, 1), strict=True):
        joint = np.bincount(codes[i] * bins + codes[j])
        excess = xlogy(joint, joint).sum() - by_chance[np.ix_(kind[i], kind[j])].sum()
        information[i, j] = information[j, i] = max(excess / n, 0)
    return information


def _expected_xlogx(n: int, a: int, b: int) -> float:
    """Of the overlap between two random subsets of ``n`` rows, of sizes ``a`` and ``b``."""
    mean = a * b / n
    reach = 8 * np.sqrt(mean) + 8
    overlap = np.arange(int(max(mean - reach, 0, a + b - n)), int(min(mean + reach, a, b)) + 1)
    weights = np.exp(hypergeom.logpmf(overlap, n, a, b))
    return weights @ xlogy(overlap, overlap) / weights.sum()


def chance_strength(contrast: Contrast, n_rows: int) -> float:
    """The standard deviation of ``mean(y g(y) - g'(y))`` for a standardised Gaussian sample."""
    nodes = np.arange(-7, 7.1, 0.25)
    weights = softmax(-(nodes**2) / 2)
    g, slope = contrast(nodes[:, None].copy())
    statistic = nodes * g[:, 0] - slope
    for known in (nodes, (nodes**2 - 1) / np.sqrt(2)):  # standardising fixes these two moments
        statistic = statistic - known * (weights @ (statistic * known))
    return float(np.sqrt(weights @ statistic**2 / n_rows))


def shape_scores(sources: Array) -> tuple[Array, Array]:
    """Z-scores of each row's tails (below zero if flat) and of its skew. NaN is left out."""
    seen = ~np.isnan(sources)
    counts = np.maximum(seen.sum(axis=1, keepdims=True), 1)
    y = np.where(seen, sources, 0.0)
    y = (y - y.sum(axis=1, keepdims=True) / counts) * seen
    y /= np.sqrt((y * y).sum(axis=1, keepdims=True) / counts) + 1e-300
    g, root = np.tanh(y), np.sqrt(counts[:, 0])
    tails = (seen - g * (g + y)).sum(axis=1) / (root * chance_strength(logcosh, 1))
    return tails, (y * y * y).sum(axis=1) / (root * np.sqrt(6))


def by_chance(n_directions: Array) -> Array:
    """A z-score seldom reached by a search of m Gaussian directions: it finds about 1.8 sqrt(m)."""
    return 1.5 + 1.9 * np.sqrt(n_directions)


def gaussian_sources(scores: Array) -> Array:
    """The positions of two or more sources that could be Gaussian, from their shapes' z-scores."""
    order, counts = np.argsort(np.abs(scores)), np.arange(1, len(scores) + 1)
    plausible = counts[np.abs(scores)[order] < by_chance(counts)].max(initial=0)
    return np.sort(order[: plausible if plausible > 1 else 0])
