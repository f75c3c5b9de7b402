"""Any input as blocks of checked rows, with its columns matched by name."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from latentry.core import Array, Rows, listing
from latentry.data.files import is_mapped, open_rows
from latentry.data.frames import as_array, like
from latentry.data.rows import BLOCK_CELLS, Arranged, ArrayRows, block_rows
from latentry.data.summary import CellError, Summary

# Above this size a standardised copy is kept only if it is no larger than the caller's data.
SMALL_BYTES = 50e6
LARGEST_VALUE = 1e150
# Beyond this many standard deviations, a mean is taken off the rows and not off their products.
LARGE_OFFSET = 1e3


@dataclass(frozen=True)
class Table:
    """The caller's data as raw blocks, with NaN for a missing cell."""

    source: Any
    rows: Rows
    n_columns: int
    names: list[Any] | None
    order: Array | None = None  # the caller's column behind each of ours, if they differ
    values: Array | None = None  # all rows as one array, where there is one

    @property
    def labels(self) -> Array:
        """Names for messages: the columns' own, or their positions."""
        return np.fromiter(self.names or range(self.n_columns), dtype=object)

    def summary(self, scatter: bool = False) -> Summary:
        with self._naming_cells():
            return self.rows.sweep(partial(_summarize, self.n_columns, scatter))

    def map(
        self,
        function: Callable[[Array], Array],
        width: int | None = None,
        missing: str | None = None,
    ) -> Array:
        """`Rows.map` over checked raw blocks. ``missing`` is the reason to refuse a NaN, if any."""
        with self._naming_cells(missing):
            return self.rows.apply(partial(_checked, missing)).map(function, width)

    def project(
        self,
        center: Array,
        spread: Array,
        weights: Array,
        with_gaps: Callable[[Array], Array] | str,
    ) -> Array:
        """``(rows - center) @ weights``, in one pass where ``center`` is within a few ``spread``.

        ``with_gaps`` does a block that has missing cells, or is the reason to refuse them.
        """
        near = bool((np.abs(center) <= LARGE_OFFSET * np.abs(spread)).all())
        job = partial(_projected, center, near, weights, with_gaps)
        with self._naming_cells(with_gaps if isinstance(with_gaps, str) else None):
            return self.rows.map(job, weights.shape[1])

    def like_source(self, values: Array) -> Any:
        """A result with a cell for each cell, as the kind and in the column order given."""
        if self.order is not None:
            values = values[:, np.argsort(self.order)]
        if is_lazy(self.source):
            from latentry.data.cluster import like_dask

            return like_dask(self.source, values)
        return like(self.source, values)

    def refuse(self, is_bad: Callable[[Array], Array], reason: str) -> None:
        """Raise an error that names the first cell where ``is_bad`` holds, if there is one."""
        row = 0
        for n_rows, found in self.rows.sweep(partial(_first_bad, is_bad, self.n_columns)):
            if found:
                within, column, value = found
                place = row + within
                if isinstance(self.source, pd.DataFrame):
                    place = self.source.index[place]
                shown = "NaN" if np.isnan(value) else value
                raise ValueError(
                    f"row {listing([place])}, column {listing([self.labels[column]])} "
                    f"holds {shown}: {reason}"
                ) from None
            row += n_rows

    @contextmanager
    def _naming_cells(self, missing: str | None = None) -> Iterator[None]:
        try:
            yield
        except CellError:
            self.refuse(too_large, TOO_LARGE)
            if missing:
                self.refuse(np.isnan, missing)
            raise


TOO_LARGE = f"infinity and values beyond {LARGEST_VALUE:g} cannot be modelled"


def too_large(raw: Array) -> Array:
    return np.abs(raw) > np.float64(LARGEST_VALUE)


def as_table(
    X: Any,
    columns: Sequence[Any] | None = None,
    extra: Array | None = None,
    width: int = 0,
    cells: int = BLOCK_CELLS,
) -> Table:
    """Check ``X`` and cut it into blocks, its named columns in the order of ``columns``.

    ``extra`` holds side columns to travel with the rows. ``width`` is the most numbers a row
    that the work on a block will need, where that exceeds the number of columns.
    """
    if isinstance(X, Table):
        return X
    if isinstance(X, str | os.PathLike):
        X = open_rows(X)
    if is_lazy(X):
        return _lazy_table(X, columns, extra, width, cells)
    values, names, copied = as_array(X)
    order, on_disk, shape = matching_order(names, columns), is_mapped(values), values.shape
    _check_side_rows(extra, shape[0])
    array = values if order is None and extra is None else Arranged(values, order, extra)
    may_keep = values.nbytes <= SMALL_BYTES or not (copied or on_disk or values.itemsize < 8)
    rows = ArrayRows.of(array, block_rows(max(width, shape[1]), cells), may_keep, on_disk)
    if order is not None:
        values, names = None if on_disk else values[:, order], list(columns or ())
    return Table(X, rows, shape[1], names, order, values)


def is_lazy(X: Any) -> bool:
    return hasattr(type(X), "__dask_graph__") and type(X).__module__.startswith("dask")


def _lazy_table(
    X: Any, columns: Sequence[Any] | None, extra: Array | None, width: int, cells: int
) -> Table:
    import dask.array as da

    from latentry.data.cluster import DaskRows, as_dask_array

    array, names = as_dask_array(X)
    order, n_columns = matching_order(names, columns), array.shape[1]
    if order is not None:
        array, names = array.map_blocks(np.take, order.tolist(), 1, meta=array), list(columns or ())
    if extra is not None:
        array = array.copy().compute_chunk_sizes() if np.isnan(array.shape[0]) else array
        _check_side_rows(extra, array.shape[0])
        array = da.hstack([array, da.from_array(extra, (array.chunks[0], -1))]).rechunk({1: -1})
    return Table(
        X, DaskRows(array, block_rows(max(width, n_columns), cells)), n_columns, names, order
    )


def _check_side_rows(extra: Array | None, n_rows: int) -> None:
    if extra is not None and len(extra) != n_rows:
        raise ValueError(f"there are {n_rows} rows of data but {len(extra)} of labels")


def matching_order(names: list[Any] | None, columns: Sequence[Any] | None) -> Array | None:
    """Where each of ``columns`` is among ``names``; None if no reordering is called for."""
    if names is None:
        return None
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise ValueError(f"more than one column is named {listing(repeated)}")
    if columns is None or names == list(columns):
        return None
    place, fitted = {name: i for i, name in enumerate(names)}, set(columns)
    problems = {
        "missing": [name for name in columns if name not in place],
        "not seen at fit": [name for name in names if name not in fitted],
    }
    if any(problems.values()):
        told = "; ".join(f"{kind}: {listing(found)}" for kind, found in problems.items() if found)
        raise ValueError(f"the columns differ from those at fit ({told})")
    return np.array([place[name] for name in columns])


def _summarize(n_columns: int, scatter: bool, raw: Array) -> Summary:
    return Summary.of(raw[:, :n_columns], scatter)


def _projected(center: Array, near: bool, weights: Array, with_gaps: Any, raw: Array) -> Array:
    with np.errstate(invalid="ignore", over="ignore"):
        scores = weights.T @ (raw if near else raw - center).T
        if near:
            scores -= (center @ weights)[:, None]
    if np.vdot(scores, scores) < LARGEST_VALUE:  # so no cell was missing or too large
        return scores.T
    if not isinstance(with_gaps, str):
        return with_gaps(_checked(None, raw))
    return (_checked(with_gaps, raw) - center) @ weights


def _checked(missing: str | None, raw: Array) -> Array:
    if raw.dtype == np.float64 and raw.flags.c_contiguous and np.vdot(raw, raw) < LARGEST_VALUE:
        return raw
    high, low = (np.maximum, np.minimum) if missing else (np.fmax, np.fmin)
    largest = max(float(high.reduce(raw, axis=None)), -float(low.reduce(raw, axis=None)))
    if largest > LARGEST_VALUE:
        raise CellError(TOO_LARGE)
    if missing and np.isnan(largest):
        raise CellError(missing)
    return raw


def _first_bad(is_bad: Callable[[Array], Array], n_columns: int, raw: Array) -> list[Any]:
    bad = is_bad(raw[:, :n_columns])
    row, column = np.unravel_index(bad.argmax(), bad.shape)
    return [(len(raw), (int(row), int(column), raw[row, column]) if bad.any() else None)]
