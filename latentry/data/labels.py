"""Yes/no labels: from arrays, frames and files, to ones, zeros and NaN beside the rows."""

import os
from collections.abc import Mapping
from numbers import Real
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from latentry.core import Array, DataWarning, listing, warn
from latentry.data.devices import is_tensor, to_host

WORDS = dict.fromkeys(["1", "1.0", "1,0", "yes", "y", "true", "t"], 1.0) | dict.fromkeys(
    ["0", "0.0", "0,0", "no", "n", "false", "f"], 0.0
)
RULE = "a label is 0 or 1, true or false, yes or no, or missing"


def as_labels(labels: Any, X: Any = None) -> tuple[Array, list[Any] | None]:
    """(n, L) ones, zeros and NaN for the rows of ``X``, and the labels' names if they have any.

    Where both are pandas objects, rows are matched by index.
    """
    frame, named = _as_frame(labels)
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()].unique()
        raise ValueError(f"more than one label is named {listing(repeated)}")
    values = _values(frame)
    if isinstance(X, pd.DataFrame) and isinstance(labels, pd.DataFrame | pd.Series):
        values = _by_index(values, frame.index, X.index)
    return values, frame.columns.tolist() if named else None


def in_order(values: Array, names: list[Any] | None, fitted: list[Any] | None, width: int) -> Array:
    """Labels as the ``width`` columns of a fit. One that a frame leaves out is missing."""
    if names is None or fitted is None:
        if values.shape[1] != width:
            raise ValueError(f"there are {values.shape[1]} labels a row, but the fit had {width}")
        return values
    if unknown := [name for name in names if name not in fitted]:
        raise ValueError(
            f"label {listing(unknown)} was not seen at fit, which had {listing(fitted)}"
        )
    ordered = np.full((len(values), width), np.nan, values.dtype)
    ordered[:, [fitted.index(name) for name in names]] = values
    return ordered


def read_labels(path: str | os.PathLike[str], **options: Any) -> pd.DataFrame:
    """The yes/no columns of a CSV, TSV, Excel or Parquet file, with a row for each of its rows.

    Identifier, date and text columns are left out, with a warning that names them. The options
    are those of `read_table`.
    """
    import pyarrow as pa

    from latentry.data.cells import is_text, without_gaps
    from latentry.data.reading import TableFile

    file, columns = TableFile(path, **options), {}
    table = pa.concat_tables(file.tables())
    for name in file.names:
        stored = table[name]
        cells = (without_gaps(stored, file.missing) if is_text(stored) else stored).to_pandas()
        answers = cells.dropna().map(_answer)
        if name in file.modelled or (
            file.not_modelled[name] == "text" and 2 * answers.notna().sum() >= len(answers)
        ):
            columns[name] = cells
    if not columns:
        raise ValueError(f"{file.path.name} has no column of labels: {RULE}")
    if aside := [n for n, why in file.not_modelled.items() if n not in columns and why != "empty"]:
        warn(f"column {listing(aside)} of {file.path.name} is not taken as a label", DataWarning)
    frame = pd.DataFrame(columns).set_axis(pd.RangeIndex(1, len(table) + 1))
    try:
        return pd.DataFrame(_values(frame), columns=frame.columns, dtype=np.float64)
    except ValueError as error:
        raise ValueError(f"{file.path.name}: {error}") from None


def _as_frame(labels: Any) -> tuple[pd.DataFrame, bool]:
    """Also whether the columns' names are the user's."""
    if isinstance(labels, pd.Series):
        return labels.to_frame(), labels.name is not None
    if isinstance(labels, Mapping):
        return pd.DataFrame({name: np.atleast_1d(v) for name, v in labels.items()}), True
    native = nw.from_native(labels, eager_only=True, pass_through=True)
    if not isinstance(labels, pd.DataFrame) and isinstance(native, nw.DataFrame):
        labels = native.to_pandas()
    if isinstance(labels, pd.DataFrame):
        return labels, not labels.columns.equals(pd.RangeIndex(labels.shape[1]))
    if isinstance(labels, np.ma.MaskedArray):
        labels = np.ma.filled(labels.astype(np.float64), np.nan)
    values = np.asarray(to_host(labels) if is_tensor(labels) else labels)
    if values.ndim not in (1, 2):
        raise ValueError(f"labels must be a table of rows by features, not of shape {values.shape}")
    return pd.DataFrame(values, copy=False), False


def _values(frame: pd.DataFrame) -> Array:
    if all(isinstance(kind, np.dtype) and kind.kind in "fiub" for kind in set(frame.dtypes)):
        values = frame.to_numpy(None if frame.dtypes.nunique() == 1 else np.float64)
        bad = (values != 0) & (values != 1) & (values == values)
    else:
        values = np.empty(frame.shape)
        for position, (_, column) in enumerate(frame.items()):
            codes, distinct = pd.factorize(column)
            values[:, position] = np.array([*map(_answer, distinct), np.nan])[codes]
        bad = np.isnan(values) & frame.notna().to_numpy()
    if bad.any():
        row, column = np.unravel_index(bad.argmax(), bad.shape)
        place = f"row {listing([frame.index[row]])}, label {listing([frame.columns[column]])}"
        raise ValueError(f"{place} holds {listing([frame.iat[row, column]])}: {RULE}")
    return values.astype(np.float32)


def _answer(cell: Any) -> float:
    """NaN for anything but a yes or a no."""
    if isinstance(cell, str):
        return WORDS.get(cell.strip().lower(), np.nan)
    return float(cell) if isinstance(cell, Real | np.bool_) and cell in (0, 1) else np.nan


def _by_index(values: Array, theirs: pd.Index, ours: pd.Index) -> Array:
    """The labels of the rows ``ours``. A row that has none gets NaN."""
    if theirs.equals(ours):
        return values
    counted = [index.equals(pd.RangeIndex(len(index))) for index in (theirs, ours)]
    nested = theirs.isin(ours).all() or ours.isin(theirs).all()
    if len(theirs) == len(ours) and any(counted) and not nested:
        return values
    doubtful = counted[0] and len(theirs) <= len(ours) and not counted[1]
    if doubtful or not nested or theirs.has_duplicates:
        raise ValueError(
            "the labels' index differs from the data's, so it is unclear which row each belongs "
            "to; give them the data's index, or match by position with labels.reset_index"
            "(drop=True) and X.reset_index(drop=True)"
        )
    places = theirs.get_indexer(ours)
    return np.where(places[:, None] < 0, np.float32("nan"), values[places])
