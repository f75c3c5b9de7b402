"""Checks on the training rows of an estimator that holds them all at once."""

import numpy as np

from latentry.core import Array, DataWarning, listing, warn
from latentry.data.tables import Table


def check_training_rows(values: Array, table: Table) -> None:
    """Refuse a single row or an empty column, and warn of constant columns."""
    if len(values) < 2:
        raise ValueError("cannot fit 1 sample: a model needs at least 2 rows")
    # Most columns show that they vary within a few rows, which saves a pass over the rest.
    suspects = np.flatnonzero(~(_range(values[:20]) > 0))
    ranges, labels = _range(values[:, suspects]), table.labels[suspects]
    if np.isnan(ranges).any():
        raise ValueError(f"nothing is observed in column {listing(labels[np.isnan(ranges)])}")
    if (ranges == 0).any():
        warn(f"column {listing(labels[ranges == 0])} is constant", DataWarning)


def _range(values: Array) -> Array:
    return np.fmax.reduce(values) - np.fmin.reduce(values)
