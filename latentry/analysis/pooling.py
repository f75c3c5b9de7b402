"""Combine the analyses of several imputed copies by Rubin's rules."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from latentry.core import listing


def pool(
    estimates: Any, variances: Any, *, df_complete: Any = None, level: float = 0.95
) -> pd.DataFrame:
    """Pool one analysis of ``m`` imputed copies, with the Barnard-Rubin degrees of freedom.

    Parameters
    ----------
    estimates : array of shape (m,) or (m, p), or a list of m Series
        Each copy's estimates. Labels, where given, name the rows of the result.
    variances : the same shape, or m covariance matrices
        Their squared standard errors.
    df_complete : float or array of shape (p,), optional
        The degrees of freedom that the analysis would have with no gaps, such as ``n - p`` for
        a regression. Left out, it is infinite, which is right for large samples.
    level : float
        Of the interval.

    Returns
    -------
    DataFrame
        A row per quantity: ``estimate``, ``se``, ``df``, ``lower``, ``upper``, the two-sided
        ``p_value`` against zero, and ``fmi``, the fraction of information that the gaps cost.

    Examples
    --------
    >>> pooled = pool([1.0, 1.2, 0.8], [0.04, 0.04, 0.04])
    >>> pooled[["estimate", "se"]].round(3).values.tolist()
    [[1.0, 0.306]]
    """
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, not {level!r}")
    points, squares = _aligned(_by_copy(estimates, "estimates"), _by_copy(variances, "variances"))
    complete = np.asarray(np.inf if df_complete is None else df_complete, dtype=float)
    if complete.shape not in ((), points.shape[1:]) or not (complete > 0).all():
        raise ValueError("df_complete must be a positive number, or one for each quantity")
    m = len(points)
    estimate = points.mean().to_numpy()
    between = (1 + 1 / m) * points.var().to_numpy()
    total = squares.mean(axis=0) + between
    share = np.divide(between, total, out=np.zeros_like(total), where=total > 0)
    se = np.sqrt(total)
    with np.errstate(divide="ignore", invalid="ignore"):
        observed = complete * (1 - 2 / (complete + 3)) * (1 - share)
        df = 1 / (share**2 / (m - 1) + np.where(np.isinf(complete), 0, 1 / observed))
        half = np.where(df > 0, special.stdtrit(df, (1 + level) / 2) * se, np.inf)
        statistic = np.where(estimate == 0, 0, np.abs(estimate) / se)
    columns = {
        "estimate": estimate,
        "se": se,
        "df": df,
        "lower": estimate - half,
        "upper": estimate + half,
        "p_value": np.where(df > 0, 2 * special.stdtr(df, -statistic), 1.0),
        "fmi": share + (1 - share) * 2 / (df + 3),
    }
    return pd.DataFrame(columns, index=points.columns)


def _by_copy(results: Any, what: str) -> pd.DataFrame:
    """A row per copy and a column per quantity. A covariance matrix gives its diagonal."""
    if not isinstance(results, pd.DataFrame):
        if not np.iterable(results):
            raise TypeError(f"{what} must hold one entry for each imputed copy")
        rows = [_diagonal(row) if what == "variances" else row for row in results]
        if len({np.shape(row) for row in rows}) > 1 or any(np.ndim(row) > 1 for row in rows):
            raise ValueError(f"{what} must hold a number or a vector of one length for each copy")
        labelled = all(isinstance(row, pd.Series | dict) for row in rows)
        results = pd.DataFrame(rows if labelled else [np.atleast_1d(row) for row in rows])
    table = results.astype(float)
    if len(table) < 2:
        raise ValueError(f"pooling needs at least 2 imputed copies, not {len(table)}")
    if (bad := ~np.isfinite(table).all()).any():
        raise ValueError(f"{what} are missing or infinite for {listing(table.columns[bad])}")
    return table


def _diagonal(matrix: Any) -> Any:
    if np.ndim(matrix) != 2 or len(set(np.shape(matrix))) > 1:
        return matrix
    diagonal = np.diag(matrix)
    return pd.Series(diagonal, matrix.index) if isinstance(matrix, pd.DataFrame) else diagonal


def _aligned(points: pd.DataFrame, squares: pd.DataFrame) -> tuple[pd.DataFrame, Any]:
    """The variances as an array in the estimates' order, matched by name where both have names."""
    if points.shape != squares.shape:
        raise ValueError(f"estimates have shape {points.shape} and variances {squares.shape}")
    named = not any(isinstance(table.columns, pd.RangeIndex) for table in (points, squares))
    if named and not points.columns.equals(squares.columns):
        if len(odd := points.columns.symmetric_difference(squares.columns)):
            raise ValueError(f"estimates and variances do not share the names {listing(odd)}")
        squares = squares[points.columns]
    if (negative := (squares < 0).any()).any():
        raise ValueError(f"variances are negative for {listing(squares.columns[negative])}")
    return points, squares.to_numpy()
