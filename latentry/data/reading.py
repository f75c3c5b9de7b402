"""Read CSV, TSV, Excel and Parquet files as people save them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from latentry.core import Array, DataWarning, listing, warn
from latentry.data import cells
from latentry.data.grids import BLOCK_BYTES, Grid
from latentry.data.workbook import read_sheet

MAX_BYTES = 4 << 30  # of a table that is read whole
STREAM_BYTES = 16 << 20  # held at a time of one that is not
SAMPLE_CELLS = 50_000


def read_table(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str] | None = None,
    missing: Any = (),
    encoding: str | None = None,
    decimal: str | None = None,
    header: int | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """The numeric columns of a CSV, TSV, Excel or Parquet file: what the commands would model.

    The separator, the decimal mark and the header's line are found from the file. Identifier,
    date and text columns are left out, and ``frame.attrs["not_modelled"]`` says why for each.

    Parameters
    ----------
    path : path
    columns : list of str, optional
        Read these columns, whatever they look like, and no others.
    missing : value or list of values
        More spellings of a gap, such as ``-99`` or ``"refused"``.
    encoding : str, optional
        Of a text file; UTF-8 by default.
    decimal : {".", ","}, optional
        Needed only where the file is ambiguous.
    header : int, optional
        The line that holds the names, counted from 1; 0 where there is none.
    sheet : str, optional
        Of a workbook; by default the first sheet with a table of numbers.

    Returns
    -------
    DataFrame of floats, with NaN in the gaps and a row for each row of the table.
    """
    options: dict[str, Any] = {
        "encoding": encoding,
        "decimal": decimal,
        "header": header,
        "sheet": sheet,
    }
    return TableFile(path, columns=columns, missing=missing, **options).frame()


class TableFile(Grid):
    """A table in a file, with the options of :func:`read_table`.

    With ``stream=True`` only a block of rows is in memory at a time, and the first block
    decides which columns are modelled.

    Attributes
    ----------
    names : list of str
        Of every column.
    modelled : list of str
    not_modelled : dict
        The reason for each other column.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        columns: Sequence[str] | None = None,
        missing: Any = (),
        encoding: str | None = None,
        decimal: str | None = None,
        header: int | None = None,
        sheet: str | None = None,
        stream: bool = False,
    ) -> None:
        super().__init__(path, encoding, header, sheet)
        self.stream = stream
        codes = [] if missing is None else [missing] if np.isscalar(missing) else missing
        self.missing = [str(code).strip() for code in codes]
        if decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
        if header is None and not self.layout.has_header:
            warn(
                f"{self.path.name} starts with numbers, so it is read without a header; "
                "if they are names, give --header 1",
                DataWarning,
            )
        if not stream:
            self._check_size(self.path.stat().st_size)
        chosen = [columns] if isinstance(columns, str) else columns
        self._plain: list[str] = []
        if self.kind == "text" and len(self.names) > 1 and self.path.stat().st_size > BLOCK_BYTES:
            self._survey(next(self.batches(), None), chosen, decimal)
            self._plain = [
                n
                for n in self.modelled
                if cells.is_plain(self._head[n], self.decimal, self.missing)
            ]
        if self._plain:
            decimal = self.decimal
        self._survey(self._first(), chosen, decimal)
        if self.kind == "workbook" and self.decimal == ",":
            self._sheet_rows = read_sheet(self.path, self.sheet, ",")[1]
            self._survey(self._first(), chosen, ",")

    def frame(self) -> pd.DataFrame:
        """The modelled columns of every row."""
        if not self.modelled:
            kinds = (f"{name} ({kind})" for name, kind in self.not_modelled.items())
            raise ValueError(f"{self.path.name} has no numeric columns; it has {listing(kinds)}")
        frame = pd.concat(self.blocks()) if self.stream else next(self.blocks())
        shown = {name: why for name, why in self.not_modelled.items() if why != "empty"}
        frame.attrs["not_modelled"] = shown
        return frame

    def blocks(self) -> Iterator[pd.DataFrame]:
        """The modelled columns, a block of rows at a time."""
        start = 0
        for table in self.tables():
            index = pd.RangeIndex(start, start + len(table))
            values = np.empty((len(self.modelled), len(table)))
            for j, name in enumerate(self.modelled):
                values[j] = self._numbers(table[name], name, start)
            yield pd.DataFrame(values.T, index, self.modelled, copy=False)
            start += len(table)

    def tables(self) -> Iterator[pa.Table]:
        """Every column as it is stored, a block of rows at a time: text, except in Parquet.

        In a large text file, the columns of plain numbers are floats already.
        """
        return self._tables() if self.stream else iter([self._head])

    def spelling(self, name: str) -> cells.Spelling:
        return cells.find_spelling(self._head[name], self.decimal, self.missing)

    def _batches(self) -> Iterator[pa.Table]:
        if not self._plain:
            return self.batches()
        return self.parsed_batches(self._plain, self.decimal, {*cells.BLANKS, *self.missing})

    def _tables(self) -> Iterator[pa.Table]:
        return _joined(self._batches(), STREAM_BYTES)

    def _first(self) -> pa.Table | None:
        return next(self._tables(), None) if self.stream else self._whole()

    def _whole(self) -> pa.Table | None:
        tables, size = list[pa.Table](), 0
        for table in self._batches():
            if tables and table.schema != tables[0].schema:
                self._plain = []
                return self._whole()
            tables.append(table)
            size += table.get_total_buffer_size()
            self._check_size(size // 4)  # a compressed file is larger than it looks
        return pa.concat_tables(tables) if tables else None

    def _check_size(self, size: int) -> None:
        if size > MAX_BYTES:
            raise ValueError(
                f"{self.path.name} is over {MAX_BYTES / 2**30:g} GB, too large to read whole; "
                "pass its path to a model's fit, which reads it in blocks"
            )

    def _survey(self, head: Any, chosen: Sequence[str] | None, decimal: str | None) -> None:
        """Decide from ``head`` which columns are modelled, and how their numbers are spelt."""
        if head is None:
            raise ValueError(f"{self.path.name} has no rows of data")
        self._head, self.schema = head, head.schema
        self.not_modelled = self._set_aside(chosen)
        self.modelled = [name for name in self.names if name not in self.not_modelled]
        self.decimal: str = decimal or self._find_decimal()

    def _set_aside(self, chosen: Sequence[str] | None) -> dict[str, str]:
        if chosen is not None:
            wanted = {" ".join(str(name).split()) for name in chosen}
            if unknown := sorted(wanted.difference(self.names)):
                raise ValueError(
                    f"{self.path.name} has no column {listing(unknown)}; "
                    f"its columns are {listing(self.names, 30)}"
                )
            return {name: "not chosen" for name in self.names if name not in wanted}
        index = (self.schema.pandas_metadata or {}).get("index_columns", [])
        labels = self.layout.header if self.layout.has_header else self.names

        def reason(j: int) -> str | None:
            if self.names[j] in index:
                return "identifier"
            first = not any(labels[:j])
            return cells.why_not_modelled(self._head[j], labels[j], first, self.missing)

        reasons = map(reason, range(len(self.names)))
        return {name: why for name, why in zip(self.names, reasons, strict=True) if why}

    def _find_decimal(self) -> str:
        n_rows = max(SAMPLE_CELLS // max(len(self.modelled), 1), 10)
        columns = [self._head[name][:n_rows] for name in self.modelled]
        chunks = chain.from_iterable(
            c.cast(pa.string()).chunks for c in columns if cells.is_text(c)
        )
        sample = pa.chunked_array(list(chunks), pa.string()).combine_chunks()
        return cells.find_decimal(sample, self.layout.separator)

    def _numbers(self, column: Array, name: str, start: int) -> Array:
        try:
            return cells.to_numbers(column, self.decimal, self.missing)
        except cells.StrayCell as stray:
            raise ValueError(
                f"{self.place(start + stray.row)}, column {name!r}: {stray}. Correct it, name "
                "it with --missing, or leave the column out with --columns"
            ) from None
        except pa.ArrowNotImplementedError, pa.ArrowInvalid:
            raise ValueError(f"column {name!r} holds {column.type}, not numbers") from None


def _joined(tables: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """Runs of tables of one schema, each of at least ``size`` bytes where there are so many."""
    run, held = list[pa.Table](), 0
    for table in tables:
        if run and (held >= size or table.schema != run[0].schema):
            yield pa.concat_tables(run)
            run, held = [], 0
        run.append(table)
        held += table.get_total_buffer_size()
    if run:
        yield pa.concat_tables(run)
