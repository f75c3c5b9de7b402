"""Arrays, frames and tensors in; the same kind out."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from sklearn.utils import check_array

from latentry.core import Array, Rows, listing
from latentry.data.devices import is_tensor
from latentry.data.rows import BLOCK_CELLS, ArrayRows, block_rows
from latentry.data.summary import CellError, Summary

# Above this size a standardised copy is kept only if it is no larger than the caller's data.
SMALL_BYTES = 50e6
LARGEST_VALUE = 1e150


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

    def like_source(self, values: Array) -> Any:
        """A result with a cell for each cell, as the kind and in the column order given."""
        if self.order is not None:
            values = values[:, np.argsort(self.order)]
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
    values, names, copied = _as_array(X)
    order = matching_order(names, columns)
    if order is not None:
        values, names, copied = values[:, order], list(columns or ()), True
    joined = values
    if extra is not None:
        if len(extra) != len(values):
            raise ValueError(f"there are {len(values)} rows of data but {len(extra)} of labels")
        joined, copied = np.hstack([values, extra]), True
    in_place = not copied and values.itemsize == 8 and not isinstance(values, np.memmap)
    size = block_rows(max(width, values.shape[1]), cells)
    rows = ArrayRows.of(joined, size, may_keep=in_place or values.nbytes <= SMALL_BYTES)
    return Table(X, rows, values.shape[1], names, order, values)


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


def like(source: Any, values: Array) -> Any:
    """``values``, which has the shape of ``source``, as the same kind of thing."""
    if isinstance(source, pd.DataFrame):
        return pd.DataFrame(values, index=source.index, columns=source.columns, copy=False)
    if is_tensor(source):
        dtype = source.dtype if source.is_floating_point() else None
        return sys.modules["torch"].as_tensor(values, dtype=dtype, device=source.device)
    if isinstance(source, np.ndarray):
        narrow = source.dtype == np.float32 and not isinstance(values, np.memmap)
        return values.astype(np.float32) if narrow else values
    frame = nw.from_native(source, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        return nw.from_numpy(values, frame.columns, backend=frame.implementation).to_native()
    return values


def _as_array(X: Any) -> tuple[Array, list[Any] | None, bool]:
    """A 2-D array of real numbers, the column names, and whether making it took a copy."""
    names, copied = None, False
    if is_tensor(X):
        X = X.detach().cpu()
        X = (X if X.element_size() > 2 else X.float()).numpy()
    elif isinstance(X, np.ma.MaskedArray):
        X, copied = X.astype(np.float64).filled(np.nan), True
    elif not isinstance(X, np.ndarray):
        copied = True
        frame = (
            X
            if isinstance(X, pd.DataFrame)
            else nw.from_native(X, eager_only=True, pass_through=True)
        )
        if isinstance(frame, nw.DataFrame):
            frame = frame.to_pandas()
        if isinstance(frame, pd.DataFrame):
            names, X = frame.columns.tolist(), _frame_values(frame)
            copied = X.flags.writeable  # pandas marks a view of its own data read-only
        elif isinstance(X, list | tuple):
            X = np.asarray(X)
    if isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "OUSMm":
        X, copied = _frame_values(pd.DataFrame(X)), True
    if not (
        type(X) in (np.ndarray, np.memmap) and X.ndim == 2 and X.size and X.dtype.kind in "fiub"
    ):
        X = check_array(X, dtype=np.float64, ensure_all_finite=False)
    return (X if X.itemsize <= 8 else X.astype(np.float64)), names, copied


def _frame_values(frame: pd.DataFrame) -> Array:
    dtypes = frame.dtypes.tolist()
    if all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in set(dtypes)):
        return frame.to_numpy(None if len(set(dtypes)) == 1 else np.float64)
    values = np.empty(frame.shape, order="F")
    for position, (name, column) in enumerate(frame.items()):
        values[:, position] = _column_values(name, column)
    return values


def _column_values(name: Any, column: pd.Series) -> Array:
    if column.dtype.kind in "fiub":
        return column.to_numpy(np.float64, na_value=np.nan)
    values = np.full(len(column), np.nan)
    present = np.flatnonzero(column.notna())
    for row, cell in zip(present, column.iloc[present], strict=True):
        try:
            if isinstance(cell, str | bytes):  # even "12": it may be a code or a postcode
                raise ValueError("text cannot be modelled")
            values[row] = float(cell)
        except (TypeError, ValueError) as error:
            place = f"row {listing([column.index[row]])}, column {listing([name])}"
            raise type(error)(f"{place} holds {cell!r}: {error}") from None
    return values


def _summarize(n_columns: int, scatter: bool, raw: Array) -> Summary:
    return Summary.of(raw[:, :n_columns], scatter)


def _checked(missing: str | None, raw: Array) -> Array:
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
