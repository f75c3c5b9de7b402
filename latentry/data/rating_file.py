"""A file with a row for each rating, whose ids stay as they were typed."""

import os
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from latentry.core import Array
from latentry.data import cells
from latentry.data.ratings import find_columns
from latentry.data.reading import TableFile

# Whole numbers that print as they were typed. "007" is no such, so it never becomes user 7.
PLAIN_INTEGER = r"^(0|-?[1-9]\d{0,17})$"


def read_ratings(
    path: str | os.PathLike[str], roles: dict[str, Any], usual: dict[str, Any], **options: Any
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The user, item and rating columns, and which is which. The options are `TableFile`'s."""
    head = TableFile(path, **options, stream=True)
    if head.layout.has_header:
        names = find_columns(head.names, roles, usual)
    else:
        given = {r: head.names.index(n) if n in head.names else n for r, n in roles.items()}
        places = find_columns(range(len(head.names)), given)
        names = {role: head.names[place] for role, place in places.items()}
    file = TableFile(path, columns=[names["rating"]], **options)
    frame, table = file.frame(), next(file.tables())
    for role in ("user", "item"):
        column = _ids(table[names[role]])
        if column.null_count:
            row = pc.index(pc.is_null(column), True).as_py()
            raise ValueError(f"{file.place(row)}, column {names[role]!r} has no {role} id")
        frame[names[role]] = column.to_pandas()
    return frame, names


def _ids(column: Array) -> Array:
    if not cells.is_text(column):
        return column
    column = pc.utf8_trim_whitespace(column)
    column = pc.if_else(pc.equal(column, ""), None, column)
    numeric = pc.all(pc.match_substring_regex(pc.unique(column), PLAIN_INTEGER)).as_py()
    return column.cast(pa.int64()) if numeric else column
