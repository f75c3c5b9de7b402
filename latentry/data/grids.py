"""A file as a grid of cells, before anything is known of what they mean."""

import codecs
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from latentry.data.layout import (
    Layout,
    Record,
    find_csv_layout,
    find_layout,
    is_summary,
    lines_of,
    split_records,
    table_end,
    unique_names,
    without_summary,
)
from latentry.data.workbook import read_sheet

BLOCK_BYTES = 1 << 20
BLOCK_ROWS = 200  # the fewest in a block, however long they are


def file_kind(path: Path) -> str:
    """Say "workbook", "parquet" or "text", by the suffix."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods", ".numbers", ".sav", ".dta", ".zip", ".npy"):
        raise ValueError(f"{suffix} files are not supported; use .xlsx, .csv or .parquet")
    kinds = {".xlsx": "workbook", ".xlsm": "workbook", ".parquet": "parquet", ".pq": "parquet"}
    return kinds.get(suffix, "text")


class Grid:
    def __init__(
        self,
        path: str | os.PathLike[str],
        encoding: str | None,
        header: int | None,
        sheet: str | None,
    ) -> None:
        self.path, self.encoding, self.sheet = Path(path).expanduser(), _codec(encoding), sheet
        self.kind = file_kind(self.path)
        if not self.path.exists():
            raise FileNotFoundError(f"there is no file {self.path}")
        if not self.path.is_file():
            raise ValueError(f"{self.path} is not a regular file")
        if self.sheet is not None and self.kind != "workbook":
            raise ValueError(f"{self.path.name} is not a workbook, so it has no sheets")
        if header is not None and (not isinstance(header, int) or header < 0):
            raise ValueError(f"header must be a line's number, or 0 for none, not {header!r}")
        self.layout = self._find_layout(header)
        self.names = unique_names(self.layout.header)

    def records(self) -> Iterator[Record]:
        """Every row of a text file or a sheet, with the title, the header and blank lines."""
        if self.layout.separator is None:
            return iter(self._sheet_rows)
        return split_records(lines_of(self.path, self.encoding), self.layout.separator)

    def holds_data(self, record: Record) -> bool:
        return record.line >= self.layout.first_line and (
            self.kind == "workbook" or not record.is_blank_line
        )

    def place(self, row: int) -> str:
        """Where a row of data, counted from 0, stands in the file."""
        if self.kind == "parquet":
            return f"{self.path.name}, row {row + 1}"
        line = next(islice(filter(self.holds_data, self.records()), row, None)).line
        if self.kind == "workbook":
            return f"{self.path.name}, sheet {self.sheet!r}, row {line}"
        return f"{self.path.name}, line {line} (data row {row + 1})"

    def batches(self) -> Iterator[pa.Table]:
        """The rows of data in blocks: as text, except in Parquet."""
        return filter(
            len, self._parquet_batches() if self.kind == "parquet" else self._text_batches()
        )

    def parsed_batches(
        self, numeric: Collection[str], decimal: str, gaps: Collection[str]
    ) -> Iterator[pa.Table]:
        """The same rows of a text file, several times sooner, with ``numeric`` columns as floats.

        From the first cell or footer that needs a closer look, the blocks are text.
        """
        done, pending = 0, []
        options = {"decimal_point": decimal, "null_values": list(gaps)}
        with suppress(pa.ArrowInvalid, UnicodeError):
            for table in self._arrow_batches(numeric, **options):
                pending.append(table)
                filled = any(table[name][-1].is_valid for name in numeric)
                if filled and not is_summary(table[0][-1].as_py()):
                    yield from pending
                    done, pending = done + sum(map(len, pending)), []
            if not pending:
                return
        for table in self.batches():
            if len(table) > done:
                yield table[done:]
            done = max(done - len(table), 0)

    @property
    def _block_rows(self) -> int:
        return max(BLOCK_BYTES // (8 * len(self.names)), BLOCK_ROWS)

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

    def _parquet_batches(self) -> Iterator[pa.Table]:
        with self._parquet() as file:
            for batch in file.iter_batches(8 * self._block_rows):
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
                for table in self._arrow_batches():
                    yield table
                    done += len(table)
                return
        rows = islice(filter(self.holds_data, self.records()), done, None)
        while block := list(islice(rows, self._block_rows)):
            columns = zip(*map(self._padded, block), strict=True)
            yield pa.table([pa.array(column, pa.string()) for column in columns], self.names)

    def _arrow_batches(self, numeric: Collection[str] = (), **options: Any) -> Iterable[pa.Table]:
        types = dict.fromkeys(self.names, pa.string()) | dict.fromkeys(numeric, pa.float64())
        reading = pyarrow.csv.ReadOptions(
            column_names=self.names,
            skip_rows=self.layout.first_line - 1,
            encoding=self.encoding,
            block_size=max(BLOCK_BYTES, 16 * BLOCK_ROWS * len(self.names)),
        )
        parsing = pyarrow.csv.ParseOptions(delimiter=self.layout.separator, newlines_in_values=True)
        converting = pyarrow.csv.ConvertOptions(column_types=types, **options)
        with pyarrow.csv.open_csv(self.path, reading, parsing, converting) as reader:
            for batch in filter(len, reader):
                if {"\r", "\n"} & set(str(batch[-1][-1].as_py())):
                    raise pa.ArrowInvalid("perhaps an open quotation, which would run to the end")
                yield pa.Table.from_batches([batch])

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


def _codec(encoding: str | None) -> str:
    try:
        name = codecs.lookup(encoding or "utf-8").name
        "".encode(name)
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r}") from None
    return name.removesuffix("-sig")  # the mark is kept with the first line, to be written back
