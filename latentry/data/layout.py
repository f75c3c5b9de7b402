"""Where the table lies in a text file or a worksheet: below any title, above any footer."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice, pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentry.core import Array, DataWarning, warn
from latentry.data.cells import is_value, looks_numeric

# In order of preference: a comma is the likeliest to stand inside a cell.
SEPARATORS = "\t;|, "
HEAD_RECORDS = 100
HEAD_CHARACTERS = 1 << 20
MOST_CAPTIONS = 3
_SUMMARY = re.compile(r"((grand|sub) ?)?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)


class Record(NamedTuple):
    """One row of a file: its first line's number (from 1), its cells, and its text as typed."""

    line: int
    cells: list[str]
    text: str = ""

    @property
    def is_blank_line(self) -> bool:
        return len(self.cells) <= 1 and not self.text.strip() and not "".join(self.cells).strip()


@dataclass(frozen=True)
class Layout:
    """``header`` has a cell per column, empty where unnamed; the data start on ``first_line``."""

    header: tuple[str, ...]
    first_line: int
    separator: str | None = None
    has_header: bool = True


def lines_of(path: Path, encoding: str) -> Iterator[str]:
    """The lines of a text file, which may be compressed, each with its own ending."""
    try:
        with io.TextIOWrapper(pa.input_stream(path), encoding, newline="") as stream:
            yield from stream
    except UnicodeError as error:
        raise ValueError(
            f"{path.name} is not {encoding} text; give its encoding, such as --encoding cp1252 "
            "(Excel's CSV on Windows) or --encoding utf-16 (Excel's Unicode text)"
        ) from error


def split_records(lines: Iterable[str], separator: str) -> Iterator[Record]:
    """Split lines into cells. A quoted cell may span lines."""
    typed: list[str] = []
    ended = False

    def remembered() -> Iterator[str]:
        nonlocal ended
        for number, text in enumerate(lines):
            typed.append(text)
            yield text if number else text.removeprefix("\ufeff")
        ended = True

    line = 1
    try:
        for cells in csv.reader(remembered(), delimiter=separator):
            if ended:
                raise csv.Error("a quotation mark is never closed")
            yield Record(line, cells, "".join(typed))
            line += len(typed)
            typed.clear()
    except csv.Error as error:
        raise ValueError(f"cannot read line {line}: {error}") from None


def find_csv_layout(path: Path, encoding: str = "utf-8", header: int | None = None) -> Layout:
    """The separator, the column names and the first line of data, from the file's first lines."""
    head, size = [], 0
    for text in islice(lines_of(path, encoding), (header or 0) + 10 * HEAD_RECORDS):
        head.append(text)
        size += len(text)
        if size > HEAD_CHARACTERS and len(head) > (header or 0) + 10:
            break
    if any("\0" in text for text in head):
        raise ValueError(f"{path.name} is not {encoding} text; if it is text, give its --encoding")
    separator = max(SEPARATORS, key=lambda candidate: _merit(head, candidate))
    records = islice(split_records(lines_of(path, encoding), separator), len(head))
    return find_layout(records, header, separator)


def _merit(head: list[str], separator: str) -> tuple[bool, float]:
    """Whether a separator splits the table's lines, and the share of numbers that it leaves."""
    try:
        rows = [row for row in islice(csv.reader(head, delimiter=separator), HEAD_RECORDS) if row]
    except csv.Error:
        return False, -1.0
    whole = [text.strip() for text in head[:HEAD_RECORDS] if text.strip()]
    if len(whole) > 1 and not set(whole[0]) & set(SEPARATORS) and all(map(is_value, whole[1:])):
        return False, separator == ";"  # one column, perhaps with decimal commas
    cells = [cell for row in rows for cell in row[:200] if cell.strip()]
    splits = 2 * sum(len(row) > 1 for row in rows) > min(len(rows), HEAD_RECORDS // 2)
    share = sum(map(is_value, cells)) / max(len(cells), 1)
    return splits and separator != " ", share if splits or separator != " " else -1.0


def _filled(record: Record) -> int:
    return sum(bool(cell.strip()) for cell in record.cells)


def find_layout(
    records: Iterable[Record], header: int | None = None, separator: str | None = None
) -> Layout:
    """Find the header below any title. ``header`` gives its line instead, or 0 for none."""
    rows = (row for row in records if row.line >= (header or 0) and _filled(row))
    head = list(islice(rows, HEAD_RECORDS))
    if not head:
        raise ValueError("the file holds no table")
    if header is None:
        start, has_header = _find_header(head)
    else:
        start, has_header = 0, header > 0
    top, body = head[start], head[start + 1 :]
    if not has_header:
        width = max(len(row.cells) for row in head[start:])
        return Layout(("",) * width, top.line, separator, has_header=False)
    names = [" ".join(cell.split()) for cell in top.cells]
    if body and separator and all(len(row.cells) == len(names) + 1 for row in body):
        # R leaves out the name of its row names; other programs end each row with a separator.
        names.insert(0 if any(row.cells[-1].strip() for row in body) else len(names), "")
    last = [top, *_captions(body)][-1]
    n_lines = len(re.findall(r"\r\n|\r|\n", last.text.rstrip("\r\n"))) + 1
    return Layout(tuple(names), last.line + n_lines, separator)


def _captions(body: Sequence[Record]) -> Sequence[Record]:
    """The rows of units or of questions that stand between the names and the data."""
    numeric = [{j for j, cell in enumerate(row.cells) if looks_numeric(cell)} for row in body[:12]]
    columns = set[int]().union(*numeric)
    start = next((i for i, found in enumerate(numeric) if found), 0)
    below = {cell.strip() for row in body[start:] for cell in row.cells}

    def is_caption(row: Record) -> bool:
        cells = [cell.strip() for j, cell in enumerate(row.cells) if j in columns]
        # A dash is "no unit" here, unless the data use it for a gap.
        words = [c for c in cells if not is_value(c) or (c == "-" and c not in below)]
        return len(words) > max(len(columns) / 2, 1)

    captions = list(takewhile(is_caption, body[: min(start, MOST_CAPTIONS)]))
    for row in captions:
        warn(f"line {row.line} is taken for units or captions, and is not modelled", DataWarning)
    return captions


def _find_header(head: Sequence[Record]) -> tuple[int, bool]:
    """The position of the table's first row, and whether that row holds names."""
    counts = [_filled(row) for row in head]
    wide = [i for i, count in enumerate(counts) if 2 * count > max(counts) or _indexed(head[i])]
    data = next((i for i in wide if _holds_data(head[i])), len(head))
    if above := [i for i in wide if i < data]:
        fullest = [i for i in above if counts[i] == max(counts[j] for j in above)]
        return fullest[-1 if max(counts) == 1 and data < len(head) else 0], True
    if data == len(head) or _names_columns(head[data], head[data + 1 :]):
        return data % len(head), True
    return next(i for i, row in enumerate(head) if _holds_data(row)), False


def _indexed(row: Record) -> bool:
    return len(row.cells) == 2 and not row.cells[0].strip()


def _holds_data(row: Record) -> bool:
    return any(map(looks_numeric, row.cells)) and not row.cells[0].rstrip().endswith(":")


def _names_columns(top: Record, body: Sequence[Record]) -> bool:
    """Whether a first row with numbers in it is a header: 0, 1, 2, or years, or wavelengths."""
    numeric = {j for row in body[:10] for j, cell in enumerate(row.cells) if looks_numeric(cell)}
    cells = [cell.strip() for j, cell in enumerate(top.cells) if j in numeric]
    if not cells or not all(map(is_value, cells)):
        return True
    try:
        values = [float(cell) for cell in (cells if cells[0] else cells[1:])]
    except ValueError:
        return False
    steps = {after - before for before, after in pairwise(values)}
    if not steps or min(steps) * max(steps) <= 0:
        return False
    whole = all(cell.isdigit() for cell in cells if cell)
    counting = steps == {1} and (values[0] == 0 or len(values) > 3)
    years = min(values) >= 1800 and max(values) <= 2100
    return len(values) >= 10 or (whole and (counting or years))


def unique_names(header: Sequence[str]) -> list[str]:
    """Name the unnamed by position, and number repeats as pandas does: x, x.1, x.2."""
    names, taken, repeats = [], set(header), Counter[str]()
    for position, typed in enumerate(header, 1):
        name = base = typed or f"column_{position}"
        if repeats[base] or (not typed and base in taken):
            while name in taken:
                repeats[base] += 1
                name = f"{base}.{max(repeats[base] - 1, 1)}"
        repeats[base] = max(repeats[base], 1)
        taken.add(name)
        names.append(name)
    return names


def table_end(table: pa.Table) -> int:
    """Where the data end: before the empty rows, and the notes in one cell, that close a file."""

    def typed(column: Array) -> Array:
        return pc.not_equal(pc.utf8_trim_whitespace(column), "").fill_null(False).to_numpy()

    if table.num_columns == 1:
        return len(table)
    if len(table) and any((column[-1].as_py() or "").strip() for column in table.columns[1:]):
        return len(table)
    rest = np.flatnonzero(reduce(np.logical_or, map(typed, table.columns[1:])))
    start = rest[-1] + 1 if len(rest) else 0
    end, apart = start, False
    for row, first in enumerate(table[0][start:].to_pylist(), start):
        if not first.strip():
            apart = True
        elif is_value(first) or not (apart or table[1][row].as_py() is None):
            end, apart = row + 1, False
    return int(end)


def is_summary(label: object) -> bool:
    return _SUMMARY.fullmatch(str(label).strip()) is not None


def without_summary(table: pa.Table) -> pa.Table:
    """Leave out a last row of totals, which is no observation."""
    label = (table[0][-1].as_py() or "").strip() if len(table) > 2 else ""
    if not is_summary(label) or pc.index(table[0], label).as_py() < len(table) - 1:
        return table
    warn(f"the last row, {label!r}, sums up the others and is not modelled", DataWarning)
    return table[: table_end(table[:-1])]
