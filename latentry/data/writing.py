"""Write a table again with its gaps filled, and everything else as it was."""

import csv
import io
import json
import math
import os
from collections.abc import Iterable, Iterator
from datetime import date, time
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from latentry.core import Array
from latentry.data import cells
from latentry.data.atomic import atomic_path
from latentry.data.grids import file_kind
from latentry.data.layout import Record
from latentry.data.reading import TableFile
from latentry.data.workbook import MAX_SHEET_CELLS, has_saved_value, open_workbook, put

SIGNIFICANT_DIGITS = 6
SHEET_ROWS, SHEET_COLUMNS = 1_048_576, 16_384

# A block of rows as it was read, and the same rows filled.
Pair = tuple[pd.DataFrame, Array]


def check_target(source: TableFile, path: str | os.PathLike[str], overwrite: bool) -> None:
    """Refuse, before any work is done, a path that cannot be written or that would lose a file."""
    target = Path(path)
    file_kind(target)
    if target.suffix.lower() == ".xlsm" != source.path.suffix.lower():
        raise ValueError(f"cannot write {target}: use .xlsx for a workbook without macros")
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {target}: it is not a regular file")
    if not target.resolve().parent.is_dir():
        raise FileNotFoundError(f"cannot write {target}: the folder {target.parent} does not exist")
    if target.exists() and target.samefile(source.path) and not overwrite:
        raise ValueError(f"{target} is the input; choose another name, or give --overwrite-input")


def write_filled(source: TableFile, path: str | os.PathLike[str], pairs: Iterable[Pair]) -> None:
    """Write ``source`` to ``path``, in the format that its suffix names, whole or not at all.

    ``pairs`` gives each of ``source.blocks()`` with an array of the same shape, whose values go
    into that block's gaps.
    """
    with atomic_path(path) as draft:
        write_draft(source, draft, pairs)


def write_draft(source: TableFile, path: Path, pairs: Iterable[Pair]) -> None:
    """The same, straight to ``path``."""
    kind = file_kind(path)
    if kind == source.kind == "text":
        _rewrite_text(source, path, pairs)
    elif kind == source.kind == "workbook":
        _rewrite_workbook(source, path, pairs)
    elif kind == "text":
        _write_text(source, path, pairs)
    elif kind == "workbook":
        _write_workbook(source, path, pairs)
    else:
        _write_parquet(source, path, pairs)


def _fills(source: TableFile, pairs: Iterable[Pair]) -> Iterator[dict[int, str]]:
    """For each row, the plain digits that go in each gap, by the column's position."""
    position_of = {name: j for j, name in enumerate(source.names)}
    positions = [position_of[name] for name in source.modelled]
    for block, filled in pairs:
        filled = np.asarray(filled)
        spread = filled.max(axis=0) - filled.min(axis=0)
        ends = block.min().to_numpy(), block.max().to_numpy()
        for gaps, values in zip(np.isnan(block.to_numpy()), filled, strict=True):
            yield {
                positions[j]: _digits(values[j], spread[j], ends[0][j], ends[1][j])
                for j in np.flatnonzero(gaps)
            }


def _digits(value: float, spread: float, low: float, high: float) -> str:
    """Enough digits to resolve both the value and its column, without rounding out of range."""
    if value and spread:
        finest = max(min(abs(value), spread), spread * 1e-6)
        rounded = round(float(value), SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(finest)))
        if low < rounded < high:
            value = rounded
    return repr(float(value) + 0.0).removesuffix(".0")


def _text_stream(path: Path, encoding: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(pa.output_stream(path), encoding, newline="")


def _typed_cells(record: Record, separator: str) -> tuple[list[str], str]:
    """A record's cells with their quotes and spaces, and its line ending."""
    body = record.text.rstrip("\r\n")
    pieces = iter(body.split(separator))
    if '"' in body:
        counts = (cell.count(separator) + 1 for cell in record.cells)
        pieces = iter([separator.join([next(pieces) for _ in range(n)]) for n in counts])
    return list(pieces), record.text[len(body) :]


def _quoted(cell: str, separator: str) -> str:
    plain = not any(mark in cell for mark in (separator, '"', "\r", "\n"))
    return cell if plain else '"' + cell.replace('"', '""') + '"'


def _rewrite_text(source: TableFile, path: Path, pairs: Iterable[Pair]) -> None:
    """Copy the file character for character, but for its gaps."""
    separator, fills = source.layout.separator or ",", _fills(source, pairs)
    modelled = set(source.modelled)
    spellings = {j: source.spelling(n) for j, n in enumerate(source.names) if n in modelled}
    with _text_stream(path, source.encoding) as stream:
        for record in source.records():
            gaps = next(fills, None) if source.holds_data(record) else None
            if not gaps:
                stream.write(record.text)
                continue
            typed, ending = _typed_cells(record, separator)
            mark = "\ufeff" * (record.line == 1 and typed[0].startswith("\ufeff"))
            typed[0] = typed[0].removeprefix(mark)
            typed += [""] * (max(gaps) + 1 - len(typed))
            for j, digits in gaps.items():
                typed[j] = _quoted(spellings[j].spell(digits), separator)
            stream.write(mark + separator.join(typed) + ending)


def _rewrite_workbook(source: TableFile, path: Path, pairs: Iterable[Pair]) -> None:
    """Keep the other sheets and the formats. A formula in the table gives way to its value."""
    book = open_workbook(source.path, keep_vba=path.suffix.lower() == ".xlsm", rich_text=True)
    sheet, saved = book[source.sheet], None
    rows = filter(source.holds_data, source.records())
    for record, gaps in zip(rows, _fills(source, pairs), strict=False):
        for j in range(len(record.cells)):
            cell = sheet.cell(record.line, j + 1)
            if j in gaps:
                if merged := [
                    span for span in sheet.merged_cells.ranges if cell.coordinate in span
                ]:
                    raise ValueError(f"cannot fill the merged cells {merged[0]}; unmerge them")
                cell.value = float(gaps[j])
            elif cell.data_type == "f":
                saved = saved or open_workbook(source.path, data_only=True)[source.sheet]
                if has_saved_value(saved[cell.coordinate]):
                    put(cell, saved[cell.coordinate].value)
    book.save(path)


def _filled_tables(source: TableFile, pairs: Iterable[Pair]) -> Iterator[pa.Table]:
    """The table in blocks, with floats in the modelled columns, and without unused margins."""
    margins = [name for name, why in source.not_modelled.items() if why == "empty"]
    position_of = {name: j for j, name in enumerate(source.names)}
    for table, (block, filled) in zip(source.tables(), pairs, strict=True):
        values = np.where(block.isna(), filled, block)
        columns = table.columns
        for name, column in zip(source.modelled, values.T, strict=True):
            stored = table[name]
            whole = source.kind == "parquet" and not source.stream and block[name].notna().all()
            kind = pa.float32() if pa.types.is_float32(stored.type) else pa.float64()
            columns[position_of[name]] = stored if whole else pa.array(column).cast(kind)
        yield pa.table(columns, source.names).drop_columns(margins)


def _write_parquet(source: TableFile, path: Path, pairs: Iterable[Pair]) -> None:
    tables = _filled_tables(source, pairs)
    first = next(tables)
    schema = first.schema.with_metadata(_pandas_notes(source, first))
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _pandas_notes(source: TableFile, table: pa.Table) -> dict[str, str]:
    """What pandas noted of a Parquet file's index and types, with the filled columns as floats."""
    stored = source.schema
    if (notes := stored.pandas_metadata) is None:
        return {}
    for column in notes["columns"]:
        name = column["field_name"]
        if name in source.modelled and table[name].type != stored.field(name).type:
            column.update(pandas_type="float64", numpy_type="float64", metadata=None)
    return {"pandas": json.dumps(notes)}


def _rows(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    for batch in table.to_batches(max_chunksize=4096):
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def _header(source: TableFile) -> list[list[str]]:
    return [list(source.layout.header)] if source.layout.has_header else []


def _write_text(source: TableFile, path: Path, pairs: Iterable[Pair]) -> None:
    separator = "\t" if path.suffix.lower() in (".tsv", ".tab") else ","
    rows = chain.from_iterable(map(_rows, source.tables()))
    with _text_stream(path, "utf-8") as stream:
        writer = csv.writer(stream, delimiter=separator, lineterminator="\n")
        writer.writerows(_header(source))
        for row, gaps in zip(rows, _fills(source, pairs), strict=True):
            writer.writerow(
                cells.Spelling(source.decimal).spell(gaps[j]) if j in gaps else value
                for j, value in enumerate(row)
            )


def _write_workbook(source: TableFile, path: Path, pairs: Iterable[Pair]) -> None:
    import openpyxl
    from openpyxl.cell import Cell

    book = openpyxl.Workbook()
    sheet = book.active
    tables = list(source.tables())
    n_cells = sum(map(len, tables)) * len(source.names)
    if n_cells >= min(SHEET_ROWS * len(source.names), MAX_SHEET_CELLS) or (
        len(source.names) > SHEET_COLUMNS
    ):
        raise ValueError("the table is too large for a worksheet; write CSV or Parquet instead")
    for names in _header(source):
        sheet.append([put(Cell(sheet), name or None) for name in names])
    position_of = {name: j for j, name in enumerate(source.names)}
    for table, (block, filled) in zip(tables, pairs, strict=True):
        numbers = np.where(block.isna(), filled, block).tolist()
        for row, values in zip(_rows(table), numbers, strict=True):
            typed = [_for_workbook(value) for value in row]
            for name, number in zip(source.modelled, values, strict=True):
                j = position_of[name]
                typed[j] = typed[j] if _needs_text(typed[j], number) else number
            sheet.append([put(Cell(sheet), value) for value in typed])
    book.save(path)


def _needs_text(typed: Any, number: float) -> bool:
    """Whether a number would lose the way it was typed: 007, or more digits than Excel keeps."""
    digits = typed.strip() if isinstance(typed, str) else ""
    padded = digits.isdecimal() and (len(digits) > 15 or digits != str(int(digits)))
    return padded and float(digits) == number


def _for_workbook(value: Any) -> Any:
    if isinstance(value, int) and abs(value) >= 10**15:
        return str(value)
    native = isinstance(value, int | float | date | time) and not getattr(value, "tzinfo", None)
    return value if native or value is None else str(value) or None
