"""Excel workbooks: a sheet's cells as text, and text written so that it stays text."""

import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from latentry.core import listing
from latentry.data.layout import HEAD_RECORDS, Record

MAX_UNPACKED_BYTES = 1 << 30
MAX_SHEET_CELLS = 50_000_000


def open_workbook(path: Path, **options: bool) -> Any:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size <= MAX_UNPACKED_BYTES:
            return openpyxl.load_workbook(path, **options)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise ValueError(f"{path.name} is not a readable Excel workbook: {error}") from error
    raise ValueError(
        f"{path.name} unpacks to {size / 2**30:.1f} GB and the limit is "
        f"{MAX_UNPACKED_BYTES / 2**30:g} GB; save the sheet as CSV"
    )


def _rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # the size that a file declares is often wrong
    return sheet.iter_rows()


def _n_numbers(sheet: Any) -> int:
    head = islice(_rows(sheet), HEAD_RECORDS)
    return sum(type(cell.value) in (int, float) for row in head for cell in row)


def _choose_sheet(book: Any, name: str | None) -> Any:
    """The sheet named, or else the first visible one with a table of numbers, past any cover."""
    if name is None:
        shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        tables = (sheet for sheet in shown if _n_numbers(sheet) > 5)
        return next(tables, None) or max(shown or book.worksheets, key=_n_numbers)
    if name not in book.sheetnames:
        raise ValueError(f"there is no sheet {name!r}; the sheets are {listing(book.sheetnames)}")
    return book[name]


def read_sheet(path: Path, name: str | None, decimal: str = ".") -> tuple[str, list[Record]]:
    """A sheet's name and its rows. A formula gives the value that was saved with it.

    Cells that hold numbers are spelt with ``decimal``, to match those that were typed as text.
    """
    with closing(open_workbook(path, read_only=True)) as book:
        sheet = _choose_sheet(book, name)
        rows, formulas, width = [], set(), 1
        for i, row in enumerate(_rows(sheet)):
            cells = [_as_text(cell, decimal) for cell in row]
            formulas |= {(i, j) for j, cell in enumerate(row) if cell.data_type == "f"}
            while cells and not cells[-1]:
                cells.pop()
            rows.append(cells)
            width = max(width, len(cells))
            if cells and width * len(rows) > MAX_SHEET_CELLS:
                raise ValueError(
                    f"sheet {sheet.title!r} spans more than {MAX_SHEET_CELLS:,} cells; "
                    "clear any stray cells far from the table, or save it as CSV"
                )
    while rows and not rows[-1]:
        rows.pop()
    if formulas:
        with closing(open_workbook(path, read_only=True, data_only=True)) as book:
            for i, row in enumerate(_rows(book[sheet.title])):
                for j, cell in enumerate(row):
                    if (i, j) in formulas and has_saved_value(cell):
                        rows[i][j] = _as_text(cell, decimal)
    padded = (cells + [""] * (width - len(cells)) for cells in rows)
    return sheet.title, [Record(i, cells) for i, cells in enumerate(padded, 1)]


def has_saved_value(cell: Any) -> bool:
    """False for a formula that no spreadsheet program has worked out yet."""
    return cell.value is not None or cell.data_type != "n"


def _as_text(cell: Any, decimal: str) -> str:
    value = cell.value
    if isinstance(value, float):
        return str(value).replace(".", decimal)
    if isinstance(value, int) and set(cell.number_format) == {"0"}:
        return str(value).zfill(len(cell.number_format))  # 7, shown as 007
    return "" if value is None else str(value).removesuffix(" 00:00:00" * cell.is_date)


def put(cell: Any, value: Any) -> Any:
    """Set a cell so that text such as ``=1+1`` or ``#N/A`` stays text."""
    from openpyxl.utils.exceptions import IllegalCharacterError

    if isinstance(value, str) and len(value) > 32_767:
        raise ValueError(f"{value[:20]!r}... is too long for a workbook's cell; write CSV instead")
    try:
        cell.value = value
    except IllegalCharacterError:
        raise ValueError(f"a workbook cannot hold {value!r}; write CSV instead") from None
    if isinstance(value, str):
        cell.data_type = "s"
    return cell
