"""Ids of any hashable kind, and their positions."""

from typing import Any

import numpy as np
import pandas as pd

from latentry.core import Array, DataWarning, listing, warn


def numbered(column: pd.Series) -> tuple[Array, pd.Index]:
    """Each row's position among the distinct ids: sorted, if they can be, so row order is moot."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    try:
        codes, ids = pd.factorize(column.array)
    except TypeError as error:
        raise TypeError(f"column {column.name!r} must hold hashable ids: {error}") from None
    if codes.min() < 0:
        row = listing([column.index[codes.argmin()]])
        raise ValueError(f"row {row}, column {column.name!r} has no id")
    index = as_index(ids.tolist() if ids.dtype.kind in "OM" else np.asarray(ids))
    try:
        order = index.argsort()
    except TypeError:
        order = np.arange(len(index))
    return np.argsort(order).astype(np.int32)[codes], index[order]


def as_index(ids: Any) -> pd.Index:
    """From any sequence. A tuple stays one id."""
    if not isinstance(ids, pd.Series | pd.Index | np.ndarray):
        ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
    return pd.Index(ids, tupleize_cols=False).to_flat_index()


def is_one_id(value: Any, known: pd.Index) -> bool:
    """A tuple is an id where the known ids are tuples, and a sequence of ids elsewhere."""
    if isinstance(value, tuple):
        return known.dtype == object and any(isinstance(name, tuple) for name in known)
    return isinstance(value, frozenset) or not pd.api.types.is_list_like(value)


def positions(ids: Any, known: pd.Index, kind: str) -> Array:
    """Where each of ``ids`` is among ``known``; -1 for one that is not there."""
    asked = as_index(ids)
    if asked.hasnans:
        raise ValueError(f"{kind} {asked.isna().argmax()} (counted from 0) has no id")
    places = known.get_indexer(asked)
    if asked.dtype != known.dtype and (places < 0).any():
        unseen = asked[places < 0].unique()
        twins = unseen[unseen.map(str).isin(known.map(str))]
        if len(twins):
            warn(
                f"{kind} {listing(twins)} counts as unseen: the fit has that id as another type "
                f"({known.dtype})",
                DataWarning,
            )
    return places
