"""Ratings in, from a table or a sparse matrix, and cut into blocks for the E-step."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd
from scipy import sparse

from latentry.core import Array, DataWarning, listing, warn
from latentry.data.ids import numbered
from latentry.data.rows import ArrayRows
from latentry.data.tables import TOO_LARGE, as_table, too_large

USUAL_NAMES = {
    "user": "(user|customer|reviewer|member)s?(id)?|uid",
    "item": "(item|movie|product|book|anime|song|track|business)s?(id)?|iid|isbn|asin",
    "rating": "(book)?rating|ratings|score|stars",
}
# The work of a block and of a row, in ratings.
BLOCK_COST = 2**17
ROW_COST = 10


class Ratings(NamedTuple):
    """A matrix with at most one entry for each pair, and the ids of its rows and columns."""

    users: pd.Index
    items: pd.Index
    matrix: sparse.csr_array
    columns: dict[str, Any]  # the table's column for each role


def as_ratings(
    X: Any, y: Any, columns: dict[str, Any], fitted: Mapping[str, Any] | None = None
) -> Ratings:
    """Check ``X``. ``columns`` and ``fitted`` are as for `find_columns`."""
    if sparse.issparse(X):
        if y is not None:
            raise ValueError("a sparse matrix holds its own ratings, so y must be None")
        return _from_sparse(X)
    frame = as_frame(X)
    roles = {role: name for role, name in columns.items() if y is None or role != "rating"}
    names = find_columns(frame.columns, roles, fitted)
    if frame.empty:
        raise ValueError("there are no ratings")
    if y is None:
        given = frame[[names["rating"]]]
    elif np.shape(y) == (len(frame),):
        given = pd.DataFrame({"y": np.asarray(y)}, frame.index)
    else:
        raise ValueError(f"y must hold a rating for each of {len(frame)} rows, not {np.shape(y)}")
    table = as_table(given)
    table.refuse(too_large, TOO_LARGE)
    (rows, users), (places, items) = (numbered(frame[names[role]]) for role in ("user", "item"))
    values = table.rows.sample(len(frame))[:, 0]
    return Ratings(users, items, _collected(users, items, rows, places, values), names)


def as_frame(X: Any) -> pd.DataFrame:
    """A table with a row for each rating."""
    if isinstance(X, pd.DataFrame):
        return X
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        return frame.to_pandas()
    if isinstance(X, list | tuple | dict):
        return pd.DataFrame(X)
    if len(getattr(X, "shape", ())) == 2 and X.shape[1] in (2, 3):
        return pd.DataFrame(np.asarray(X))
    raise TypeError(
        "ratings must be a table of user, item and rating, or a SciPy sparse matrix of users by "
        f"items, not {type(X).__name__} {getattr(X, 'shape', '')}".rstrip()
    )


def find_columns(
    columns: Iterable[Any], roles: dict[str, Any], fitted: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The column for each role whose name is None: that of the fit, one with a usual name, or
    the only one that is left. Columns without names are taken in order.
    """
    names = list(columns)
    found = {role: name for role, name in roles.items() if name is not None}
    for role, name in found.items():
        if names.count(name) != 1:
            how_many = "more than one" if name in names else "no"
            raise ValueError(
                f"there is {how_many} {role} column {name!r}; the columns are {listing(names)}"
            )
    if len(set(found.values())) < len(found):
        raise ValueError(f"{', '.join(found)} must be different columns")
    left = [name for name in names if name not in found.values()]
    for role in roles:
        usual = [
            n for n in left if re.fullmatch(USUAL_NAMES[role], re.sub(r"[\W_]", "", str(n).lower()))
        ]
        if fitted and fitted.get(role) in left:
            usual = [fitted[role]]
        if role not in found and len(usual) == 1:
            found[role] = left.pop(left.index(usual[0]))
    wanted = [role for role in roles if role not in found]
    unnamed = names == list(range(len(names))) and len(names) <= len(USUAL_NAMES) + 1
    if len(wanted) == len(left) == 1 or (unnamed and len(wanted) <= len(left)):
        return found | dict(zip(wanted, left, strict=False))
    if wanted:
        raise ValueError(
            f"say which column holds the {' and the '.join(wanted)}; "
            f"the columns are {listing(names)}"
        )
    return found


def _from_sparse(X: Any) -> Ratings:
    if X.ndim != 2:
        raise ValueError(f"a sparse matrix of ratings must have 2 dimensions, not {X.ndim}")
    if X.format in ("bsr", "dia"):
        raise TypeError(
            f"the {X.format} format cannot tell a rating of 0 from none; use csr or coo"
        )
    if X.dtype.kind not in "fiub":
        raise TypeError(f"ratings must be real numbers, not {X.dtype}")
    cells = X.tocoo()  # which, unlike tocsr, keeps repeated entries apart
    if (bad := np.flatnonzero(too_large(cells.data))).size:
        row, column, value = (part[bad[0]] for part in (cells.row, cells.col, cells.data))
        raise ValueError(f"row {row}, column {column} holds {value}: {TOO_LARGE}")
    users, items = map(pd.RangeIndex, X.shape)
    return Ratings(users, items, _collected(users, items, cells.row, cells.col, cells.data), {})


def _collected(
    users: pd.Index, items: pd.Index, rows: Array, columns: Array, values: Array
) -> sparse.csr_array:
    values, shape = np.asarray(values, np.float64), (len(users), len(items))
    if (missing := np.isnan(values)).all():
        raise ValueError("there are no ratings")
    if missing.any():
        warn(
            f"{missing.sum():,} of {len(values):,} ratings are missing, and count as not given",
            DataWarning,
        )
        rows, columns, values = rows[~missing], columns[~missing], values[~missing]
    matrix = sparse.csr_array((values, (rows, columns)), shape)
    if matrix.nnz < len(values):
        # As separate observations, copies of a row would pass for a taste and hide the noise.
        counts = sparse.coo_array(sparse.csr_array((np.ones(len(values)), (rows, columns)), shape))
        matrix.data /= counts.data
        repeated = np.flatnonzero(counts.data > 1)
        user, item = users[counts.row[repeated[0]]], items[counts.col[repeated[0]]]
        warn(
            f"{len(repeated):,} of {matrix.nnz:,} pairs were rated more than once, such as user "
            f"{listing([user])} and item {listing([item])}; each counts once, at its mean rating",
            DataWarning,
        )
    return matrix


@dataclass(frozen=True)
class RatingBlock:
    """Some rows of standardised ratings."""

    values: sparse.csr_array
    known: Array  # (E, n), the rows' features

    def holding(self, data: Array) -> sparse.csr_array:
        """A matrix with other values in the same cells."""
        return sparse.csr_array((data, self.values.indices, self.values.indptr), self.values.shape)

    @cached_property
    def mask(self) -> sparse.csr_array:
        return self.holding(np.ones(self.values.nnz))

    @cached_property
    def transposed(self) -> tuple[sparse.csc_array, sparse.csc_array]:
        return self.values.T, self.mask.T

    @cached_property
    def squares(self) -> float:
        return float(self.values.data @ self.values.data)


def rating_rows(matrix: sparse.csr_array, known: Array) -> ArrayRows:
    """Blocks of about equal work. Its ``n_rows`` counts ratings, the unit of a tolerance."""
    cost = matrix.indptr + ROW_COST * np.arange(len(matrix.indptr))
    # Each block gives sums for all columns, so it must hold many ratings for each.
    n_blocks = -(-cost[-1] // max(BLOCK_COST, 16 * matrix.shape[1]))
    n_blocks += n_blocks % 2 if n_blocks > 1 else 0
    cuts = np.unique(np.searchsorted(cost, np.linspace(0, cost[-1], n_blocks + 1)))
    blocks = [RatingBlock(matrix[a:b], known[:, a:b]) for a, b in pairwise(cuts)]
    return ArrayRows(None, blocks, matrix.indptr[cuts].tolist())
