"""What the errors on hidden cells say: how to weigh the models, and how wide intervals must be."""

import numpy as np
from scipy import optimize, special

from latentry.core import Array

# A column's own errors count against this many cells' worth of the whole table's.
POOLED_CELLS = 120
# The pull towards equal weights, in cells' worth of squared error.
EVENNESS = 2.0
# The normal scores at which the errors' quantiles are kept.
SCORES = np.linspace(-4, 4, 41)
# A quantile counts as known once about this many errors lie beyond it.
TAIL_CELLS = 2.0
PRIOR_DOF = 6
# A gain is clear at this many standard errors.
CLEAR = 3.0


def blend_weights(errors: Array, columns: Array, n_columns: int) -> Array:
    """For each column, the weights on the simplex with the least squared error: (models, D)."""
    sizes = np.bincount(columns, minlength=n_columns)
    squares = np.bincount(columns, (errors**2).mean(axis=0), n_columns)
    typical = (squares + squares.sum() / max(len(columns), 1) + 1e-12) / (sizes + 1)
    errors = errors / np.sqrt(typical)[columns]
    gram, evenness = errors @ errors.T, EVENNESS * np.eye(len(errors))
    pooled = (gram + evenness) / max(len(columns) / POOLED_CELLS, 1)
    groups = np.split(errors[:, np.argsort(columns)], np.cumsum(sizes)[:-1], axis=1)
    grams = np.array([group @ group.T for group in groups]) + pooled + evenness / 2
    return np.array([_on_simplex(root.T) for root in np.linalg.cholesky(grams)]).T


def _on_simplex(root: Array) -> Array:
    """The least ``|root w|`` with weights that sum to one is a rescaled non-negative fit."""
    target = np.append(np.zeros(len(root)), 1.0)
    weights = optimize.nnls(np.vstack([root / root.max(), np.ones(len(root))]), target)[0]
    return weights / weights.sum()


def blend(weights: Array, means: Array, variances: Array) -> tuple[Array, Array]:
    """The mean and variance of a mixture of predictions, along the first axis."""
    mean = (weights * means).sum(axis=0)
    return mean, (weights * (variances + (means - mean) ** 2)).sum(axis=0)


def error_quantiles(errors: Array, columns: Array, n_columns: int) -> Array:
    """Each column's quantiles of standardised errors at `SCORES`: (len(SCORES), D).

    Where a column has too few errors to know a quantile it takes the table's, and where the table
    has too few, a Student-t's.
    """
    levels = special.ndtr(SCORES)
    tails = np.minimum(levels, 1 - levels)

    def shrunk(sample: Array, prior: Array, tail_cells: float) -> Array:
        if not len(sample):
            return prior
        own = np.interp(levels * (len(sample) + 1), np.arange(len(sample)) + 1, np.sort(sample))
        trust = len(sample) * tails / (len(sample) * tails + tail_cells)
        return np.sort(trust * own + (1 - trust) * prior)

    pooled = shrunk(errors, special.stdtrit(PRIOR_DOF, levels) * 0.9, TAIL_CELLS)
    sizes = np.bincount(columns, minlength=n_columns)
    groups = np.split(errors[np.argsort(columns)], np.cumsum(sizes)[:-1])
    return np.array([shrunk(group, pooled, TAIL_CELLS) for group in groups]).T


def quantile_at(quantiles: Array, score: float) -> Array:
    """Each column's quantile at a normal score; straight on past the last that is kept."""
    right = int(np.clip(np.searchsorted(SCORES, score), 1, len(SCORES) - 1))
    share = (score - SCORES[right - 1]) / (SCORES[right] - SCORES[right - 1])
    return quantiles[right - 1] + share * (quantiles[right] - quantiles[right - 1])


def log_scores(errors: Array, variances: Array) -> Array:
    """Log-densities up to a constant, with heavy tails so that no one cell decides."""
    return -(np.log(variances) + (PRIOR_DOF + 1) * np.log1p(errors**2 / variances / PRIOR_DOF)) / 2


def clearly_best(scores: Array, weights: Array) -> int:
    """The first model, unless a later one has clearly higher scores on the same weighted cells."""
    best = 0
    if np.count_nonzero(weights) > 10:
        weights = weights / weights.sum()
        for rival in range(1, len(scores)):
            gains = scores[rival] - scores[best]
            gain = weights @ gains
            if gain > CLEAR * np.linalg.norm(weights * (gains - gain)):
                best = rival
    return best


def widening(errors: Array) -> float:
    """How much wider than a model claims its standardised errors clearly are."""
    squares = np.minimum(errors**2, 25)
    if len(squares) < 2:
        return 1.0
    return float(np.sqrt(max(squares.mean() - squares.std() / np.sqrt(len(squares)), 1)))
