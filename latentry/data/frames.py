"""Arrays, frames and tensors to plain numbers, and back to the same kind."""

import sys
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from sklearn.utils import check_array

from latentry.core import Array, listing
from latentry.data.devices import is_tensor
from latentry.data.files import is_mapped


def like(source: Any, values: Array) -> Any:
    """``values``, which has the shape of ``source``, as the same kind of thing."""
    if isinstance(source, pd.DataFrame):
        return pd.DataFrame(values, index=source.index, columns=source.columns, copy=False)
    if is_tensor(source):
        dtype = source.dtype if source.is_floating_point() else None
        return sys.modules["torch"].as_tensor(values, dtype=dtype, device=source.device)
    if isinstance(source, np.ndarray):
        narrow = source.dtype == np.float32 and not is_mapped(values)
        return values.astype(np.float32) if narrow else values
    frame = nw.from_native(source, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        return nw.from_numpy(values, frame.columns, backend=frame.implementation).to_native()
    return values


def as_array(X: Any) -> tuple[Array, list[Any] | None, bool]:
    """A 2-D array of real numbers, the column names, and whether making it took a copy."""
    names, copied = None, False
    if is_tensor(X):
        X = X.detach().cpu()
        X = (X if X.element_size() > 2 else X.float()).numpy()
    elif isinstance(X, np.ma.MaskedArray):
        X, copied = np.ma.filled(X.astype(np.float64), np.nan), True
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
            names, X = frame.columns.tolist(), frame_values(frame)
            copied = X.flags.writeable  # pandas marks a view of its own data read-only
        elif isinstance(X, list | tuple):
            X = np.asarray(X)
    if isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "OUSMm":
        X, copied = frame_values(pd.DataFrame(X)), True
    if not (
        type(X) in (np.ndarray, np.memmap) and X.ndim == 2 and X.size and X.dtype.kind in "fiub"
    ):
        X = check_array(X, dtype=np.float64, ensure_all_finite=False)
    return (X if X.itemsize <= 8 else X.astype(np.float64)), names, copied


def frame_values(frame: pd.DataFrame) -> Array:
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
