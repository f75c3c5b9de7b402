"""A covariance matrix in place of the rows that it came from."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from latentry.core import listing
from latentry.data.rows import ArrayRows
from latentry.data.summary import Summary
from latentry.data.tables import Table, as_table
from latentry.estimators.base import check_count


@dataclass(frozen=True)
class CovarianceTable(Table):
    """Its rows are a square root of the matrix, which is enough to tell copies by."""

    known: Summary | None = None

    def summary(self, scatter: bool = False) -> Summary:
        assert self.known is not None
        return self.known


def from_covariance(S: Any, n_obs: int) -> Table:
    check_count("n_obs", n_obs, least=2)
    if isinstance(S, pd.DataFrame) and set(S.index) == set(S.columns):
        S = S.loc[S.columns]
    table = as_table(S)
    table.refuse(lambda raw: ~np.isfinite(raw), "a covariance must be finite")
    matrix, size = np.array(table.values, dtype=np.float64), table.n_columns
    if len(matrix) != size:
        raise ValueError(f"a covariance matrix is square, not {len(matrix)} x {size}")
    if (negative := matrix.diagonal() < 0).any():
        raise ValueError(f"the variance of column {listing(table.labels[negative])} is negative")
    sd = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
    correlation = matrix / sd / sd[:, None]
    if len(uneven := np.argwhere(np.abs(correlation - correlation.T) > 1e-6)):
        raise ValueError(
            f"the matrix is not symmetric in columns {listing(table.labels[uneven[0]])}"
        )
    values, vectors = np.linalg.eigh(correlation)
    if values[0] < -1e-6:
        raise ValueError(
            f"the matrix is not positive semi-definite: it has the eigenvalue {values[0]:.3g}"
        )
    root = (vectors * np.sqrt(np.where(values > 1e-12, values, 0))).T * sd
    scatter = n_obs * (matrix + matrix.T) / 2
    probe = np.stack([np.random.default_rng(0).standard_normal(size) @ root, np.zeros(size)])
    known = Summary(
        n_obs, np.full(size, float(n_obs)), np.zeros(size), scatter.diagonal(), probe, scatter
    )
    return CovarianceTable(S, ArrayRows.of(root), size, table.names, known=known)
