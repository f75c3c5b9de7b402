"""Horn's parallel analysis: eigenvalues beside those of the same columns made independent."""

from collections.abc import Callable

import numpy as np

from latentry.core import Array

SHUFFLES = 60
LEVEL = 0.95
# The largest matrix whose eigenvalues are found, once for each shuffle.
MAX_SIDE = 5000


def correlation_eigenvalues(values: Array) -> Array:
    """Largest first, from standardised columns. Gaps are handled pair by pair."""
    observed = ~np.isnan(values)
    filled = np.where(observed, values, 0.0)
    if values.shape[1] > len(values):
        filled /= np.sqrt(observed.sum(axis=0))
        return np.linalg.eigvalsh(filled @ filled.T)[::-1]
    matrix = filled.T @ filled / np.maximum(_pair_counts(observed), 1)
    return np.linalg.eigvalsh(matrix)[::-1]


def by_chance(
    values: Array,
    rng: np.random.Generator,
    spectrum: Callable[[Array], Array] = correlation_eigenvalues,
) -> Array:
    """The 95th percentile of each eigenvalue, when every column is shuffled among its own cells."""
    (n, d), observed = values.shape, ~np.isnan(values)
    if min(n, d) > MAX_SIDE:
        raise ValueError(f"parallel analysis takes at most {MAX_SIDE:,} rows or as many columns")
    if spectrum is correlation_eigenvalues and n >= max(5000, 50 * d):
        # In so many rows, shuffled correlations are as good as independent normal draws.
        pairs = _pair_counts(observed)
        sd = np.tril(np.sqrt(pairs) / np.maximum(pairs, 1), -1)
        draws = (np.eye(d) + sd * rng.standard_normal((d, d)) for _ in range(SHUFFLES))
        spectra = [np.linalg.eigvalsh(lower)[::-1] for lower in draws]
    else:
        spectra = [spectrum(_shuffled(values, observed, rng)) for _ in range(SHUFFLES)]
    return np.quantile(spectra, LEVEL, axis=0)


def _pair_counts(observed: Array) -> Array:
    if observed.all():
        return np.full((observed.shape[1],) * 2, len(observed))
    mask = observed.astype(float)
    return mask.T @ mask


def _shuffled(values: Array, observed: Array, rng: np.random.Generator) -> Array:
    columns = rng.permuted(values.T, axis=1)
    placed = np.full(columns.shape, np.nan)
    placed[observed.T] = columns[~np.isnan(columns)]
    return placed.T
