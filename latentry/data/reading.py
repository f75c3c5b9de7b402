"""Read CSV, TSV, Excel and Parquet files as people save them."""

from __future__ import annotations

import codecs
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from latentry.core import Array, DataWarning, listing, warn
from latentry.data import cells
from latentry.data.layout import (
    Layout,
    Record,
    find_csv_layout,
    find_layout,
    lines_of,
    split_records,
    table_end,
    unique_names,
    without_summary,
)
from latentry.data.threads import in_parallel
from latentry.data.workbook import read_sheet

MAX_BYTES = 4 << 30  # of a file that is read whole
BLOCK_BYTES = 16 << 20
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
    options = {"encoding": encoding, "decimal": decimal, "header": header, "sheet": sheet}
    return TableFile(path, columns=columns, missing=missing, **options).frame()


def file_kind(path: Path) -> str:
    """Say "workbook", "parquet" or "text", by the suffix."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods", ".numbers", ".sav", ".dta", ".zip"):
        raise ValueError(f"{suffix} files are not supported; use .xlsx, .csv or .parquet")
    kinds = {".xlsx": "workbook", ".xlsm": "workbook", ".parquet": "parquet", ".pq": "parquet"}
    return kinds.get(suffix, "text")


class TableFile:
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
        self.path, self.stream = Path(path).expanduser(), stream
        self.kind, self.sheet = file_kind(self.path), sheet
        self.encoding = _codec(encoding)
        codes = [] if missing is None else [missing] if np.isscalar(missing) else missing
        self.missing = [str(code).strip() for code in codes]
        if decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
        self._check_file()
        self.layout = self._find_layout(header)
        self.names = unique_names(self.layout.header)
        if header is None and not self.layout.has_header:
            warn(
                f"{self.path.name} starts with numbers, so it is read without a header; "
                "if they are names, give --header 1",
                DataWarning,
            )
        batches = self._batches()
        head = list(islice(batches, 1 if stream else None))
        if not head:
            raise ValueError(f"{self.path.name} has no rows of data")
        self._head = pa.concat_tables(head)
        self.schema = self._head.schema
        self.not_modelled = self._set_aside([columns] if isinstance(columns, str) else columns)
        self.modelled = [name for name in self.names if name not in self.not_modelled]
        self.decimal = decimal or self._find_decimal()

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
            jobs = [(table[name], name, start) for name in self.modelled]
            for j, numbers in enumerate(in_parallel(lambda job: self._numbers(*job), jobs)):
                values[j] = numbers
            yield pd.DataFrame(values.T, index, self.modelled, copy=False)
            start += len(table)

    def tables(self) -> Iterator[pa.Table]:
        """Every column as it is stored, a block of rows at a time: text, except in Parquet."""
        return self._batches() if self.stream else iter([self._head])

    def spelling(self, name: str) -> cells.Spelling:
        return cells.find_spelling(self._head[name], self.decimal, self.missing)

    def records(self) -> Iterator[Record]:
        """Every row of a text file or a sheet, with the title, the header and blank lines."""
        if self.layout.separator is None:
            return iter(self._sheet_rows)
        return split_records(lines_of(self.path, self.encoding), self.layout.separator)

    def holds_data(self, record: Record) -> bool:
        return record.line >= self.layout.first_line and (
            self.kind == "workbook" or not record.is_blank_line
        )

    def _check_file(self) -> None:
        if not self.path.exists():
            raise FileNotFoundError(f"there is no file {self.path}")
        if not self.path.is_file():
            raise ValueError(f"{self.path} is not a regular file")
        if self.sheet is not None and self.kind != "workbook":
            raise ValueError(f"{self.path.name} is not a workbook, so it has no sheets")
        if not self.stream:
            _check_size(self.path, self.path.stat().st_size)

    def _find_layout(self, header: int | None) -> Layout:
        if self.kind == "text":
            return find_csv_layout(self.path, self.encoding, header)
        if self.kind == "workbook":
            self.sheet, self._sheet_rows = read_sheet(self.path, self.sheet)
            return find_layout(self._sheet_rows, header)
        return Layout(tuple(self._parquet().schema_arrow.names), 0)

    def _parquet(self) -> Any:
        try:
            return pyarrow.parquet.ParquetFile(self.path)
        except pa.ArrowInvalid as error:
            raise ValueError(f"{self.path.name} is not a readable Parquet file: {error}") from error

    def _batches(self) -> Iterator[pa.Table]:
        size = 0
        for table in self._parquet_batches() if self.kind == "parquet" else self._text_batches():
            size += table.nbytes
            if not self.stream:
                _check_size(self.path, size // 4)  # a compressed file is larger than it looks
            if len(table):
                yield table

    def _parquet_batches(self) -> Iterator[pa.Table]:
        with self._parquet() as file:
            for batch in file.iter_batches(max(BLOCK_BYTES // (8 * len(self.names)), 1)):
                yield pa.table(batch.columns, self.names, metadata=file.schema_arrow.metadata)

    def _text_batches(self) -> Iterator[pa.Table]:
        """The rows, less the empty ones and the notes that end the file."""
        held = None
        for table in self._split_batches():
            if held is not None:
                end = max(table_end(held) - 1, 0)  # the rest may yet prove to be a footer
                yield held[:end]
                table = pa.concat_tables([held[end:], table])
            held = table
        if held is not None:
            yield without_summary(held[: table_end(held)])

    def _split_batches(self) -> Iterator[pa.Table]:
        """Arrow splits the rows while all have a cell per column; Python takes over from there."""
        done = 0
        if self.kind == "text" and len(self.names) > 1:
            with suppress(pa.ArrowInvalid, UnicodeError):
                for batch in self._arrow_reader():
                    if len(batch) and {"\r", "\n"} & set(batch[-1][-1].as_py()):
                        break  # perhaps an open quotation, which Arrow lets run to the end
                    yield pa.Table.from_batches([batch])
                    done += len(batch)
                else:
                    return
        rows = islice(filter(self.holds_data, self.records()), done, None)
        while block := list(islice(rows, max(BLOCK_BYTES // (64 * len(self.names)), 1))):
            columns = zip(*map(self._padded, block), strict=True)
            yield pa.table([pa.array(column, pa.string()) for column in columns], self.names)

    def _arrow_reader(self) -> Iterable[pa.RecordBatch]:
        return pyarrow.csv.open_csv(
            self.path,
            pyarrow.csv.ReadOptions(
                column_names=self.names,
                skip_rows=self.layout.first_line - 1,
                encoding=self.encoding,
                block_size=BLOCK_BYTES,
            ),
            pyarrow.csv.ParseOptions(delimiter=self.layout.separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(self.names, pa.string())),
        )

    def _padded(self, record: Record) -> Sequence[str | None]:
        width = len(self.names)
        if len(record.cells) == width:
            return record.cells
        if "".join(record.cells[width:]).strip():
            raise ValueError(
                f"line {record.line} of {self.path.name} has {len(record.cells)} cells and the "
                f"header has {width}; a cell with {self.layout.separator!r} in it needs quotes"
            )
        return [*record.cells[:width], *[None] * (width - len(record.cells))]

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

        reasons = list(in_parallel(reason, range(len(self.names))))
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
                f"{self._place(start + stray.row)}, column {name!r}: {stray}. Correct it, name "
                "it with --missing, or leave the column out with --columns"
            ) from None
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            raise ValueError(f"column {name!r} holds {column.type}, not numbers") from None

    def _place(self, row: int) -> str:
        if self.kind == "parquet":
            return f"{self.path.name}, row {row + 1}"
        line = next(islice(filter(self.holds_data, self.records()), row, None)).line
        if self.kind == "workbook":
            return f"{self.path.name}, sheet {self.sheet!r}, row {line}"
        return f"{self.path.name}, line {line} (data row {row + 1})"


def _codec(encoding: str | None) -> str:
    try:
        name = codecs.lookup(encoding or "utf-8").name
        "".encode(name)
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r}") from None
    return name.removesuffix("-sig")  # the mark is kept with the first line, to be written back


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{path.name} is over {MAX_BYTES / 2**30:g} GB, too large to read whole; "
            "pass its path to a model's fit, which reads it in blocks"
        )
