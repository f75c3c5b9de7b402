"""What typed cells mean: numbers in any usual spelling, gaps, identifiers, dates and text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentry.core import Array

_GAP_WORDS = ("na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "null", "#null!")
_GAP_SIGNS = ("", ".", "-", "--", "\u2013", "\u2014", "?", "NaN", "None", "\\N")
BLANKS = frozenset(
    [*_GAP_SIGNS, *(case(word) for word in _GAP_WORDS for case in (str, str.upper, str.title))]
)

# These patterns are read by Python's engine and by Arrow's.
_SPACES = " \u00a0\u202f"
_GROUPERS = _SPACES + "'\u2019"
_CURRENCY = "$\u20ac\u00a3\u00a5\u20b9"
_SIGN = "[-+\u2212]?"
_PREFIX = f"(?:[{_CURRENCY}][{_SPACES}]*)?"
_SUFFIX = f"(?:[{_SPACES}]?[%{_CURRENCY}])?"
_OTHER = {".": ",", ",": "."}
_DATE = (
    r"^(?:\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{4}-\d\d$|\d{1,2}:\d\d"
    r"|(?:\d{1,2}[- ])?(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[- .]+\d)"
)
_ALWAYS_ID = re.compile(
    r"(.* )?(id|uid|uuid|zip|zip ?code|post(al)? ?code|rownames)|id .*|unnamed 0|(user|case)id"
    r"|(subject|participant|respondent|patient|(tele)?phone)( (no|nr|number|code))?"
)
_ID_IF_UNIQUE = re.compile(r"(.* )?(no|nr|code|key)|(row|case|record|serial)( number)?|index|")
_DATE_NAME = re.compile(r"(.* )?(date|timestamp|datetime)( .*)?")
COUNTER_ROWS = 20


def _number(decimal: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:(?:,\d\d)*[{_OTHER[decimal]}{_GROUPERS}]\d{{3}})+"
    digits = rf"(?:(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"
    signed = f"(?:{_SIGN}{_PREFIX}|{_PREFIX}{_SIGN}){digits}{_SUFFIX}"
    in_accounts = rf"{_PREFIX}(?:\({_PREFIX}{digits}{_SUFFIX}\)|{digits}-{_SUFFIX})"
    return f"^(?:{signed}|{in_accounts})$"


_NUMBER = {decimal: _number(decimal) for decimal in _OTHER}
_ANY_NUMBER = "|".join(_NUMBER.values())
_ANY_NUMBER_COMPILED = re.compile(_ANY_NUMBER, re.ASCII)


def looks_numeric(cell: str) -> bool:
    return _ANY_NUMBER_COMPILED.match(cell.strip()) is not None


def is_value(cell: str) -> bool:
    return looks_numeric(cell) or cell.strip() in BLANKS


class StrayCell(ValueError):
    """A cell of a numeric column holds no number; ``row`` counts from 0 within the column."""

    def __init__(self, row: int, value: object, reason: str = "is not a number") -> None:
        super().__init__(f"{value!r} {reason}")
        self.row = row


@dataclass(frozen=True)
class Spelling:
    """How a column writes its numbers."""

    decimal: str = "."
    prefix: str = ""
    suffix: str = ""

    def spell(self, plain: str) -> str:
        sign = "-" if plain.startswith("-") else ""
        return sign + self.prefix + plain.lstrip("-").replace(".", self.decimal) + self.suffix


def is_text(column: Array) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def find_decimal(cells: Array, separator: str | None) -> str:
    """The decimal mark that some cells use. Raises where 1,234 could be read either way."""
    cells = pc.utf8_trim_whitespace(cells)
    fits = {mark: pc.match_substring_regex(cells, _NUMBER[mark]) for mark in _OTHER}
    votes = {mark: _count(pc.and_not(fits[mark], fits[_OTHER[mark]])) for mark in _OTHER}
    if any(votes.values()):
        return max(votes, key=votes.__getitem__)
    usual = "," if separator == ";" else "."
    doubtful = cells.filter(pc.and_(fits[usual], pc.match_substring(cells, _OTHER[usual])))
    if len(doubtful):
        raise ValueError(
            f"{doubtful[0].as_py()!r} may hold a decimal mark or a thousands mark; "
            "say which mark is the decimal one with --decimal . or --decimal ,"
        )
    return usual


def _count(flags: Array) -> int:
    return pc.sum(flags).as_py() or 0


def without_gaps(column: Array, missing: Sequence[str]) -> Array:
    """A text column, trimmed, with null in place of every spelling of a gap."""
    column = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.is_in(column, pa.array([*BLANKS, *missing])), None, column)


def _plain_numbers(column: Array, decimal: str) -> Array | None:
    """The quick way, for a column with nothing but digits, signs and the decimal mark."""
    if decimal == ",":
        if _count(pc.match_substring(column, ".")):
            return None
        column = pc.replace_substring(column, ",", ".")
    try:
        pc.cast(column[:20], pa.float64())  # failing is slow, so fail early
        return pc.cast(column, pa.float64())
    except pa.ArrowInvalid:
        return None


def is_plain(column: Array, decimal: str, missing: Sequence[str]) -> bool:
    """Whether a text column holds some numbers, with nothing about them, and otherwise gaps."""
    typed = without_gaps(column, missing).drop_null()
    return len(typed) > 0 and _plain_numbers(typed, decimal) is not None


def _spelt_numbers(column: Array, decimal: str) -> Array:
    """Numbers with thousands marks, currency or percent signs, or a minus as accounts have it."""
    stray = pc.index(pc.match_substring_regex(column, _NUMBER[decimal]), False).as_py()
    if stray >= 0:
        value = column[stray].as_py()
        if looks_numeric(value):
            raise StrayCell(stray, value, f"does not use the file's decimal mark {decimal!r}")
        raise StrayCell(stray, value)
    units = pc.replace_substring_regex(column, f"[^%{_CURRENCY}]", "")
    usual = max(pc.value_counts(units.drop_null()).to_pylist(), key=lambda unit: unit["counts"])
    if (stray := pc.index(pc.not_equal(units, usual["values"]), True).as_py()) >= 0:
        raise StrayCell(stray, column[stray].as_py(), "is in another unit than its column")
    column = pc.replace_substring_regex(column, "[(\u2212]", "-")
    column = pc.replace_substring_regex(column, rf"[^-+\deE{decimal}]", "")
    column = pc.replace_substring_regex(column, "^(.*)-$", r"-\1")
    return pc.cast(pc.replace_substring(column, ",", "."), pa.float64())


def to_numbers(column: Array, decimal: str, missing: Sequence[str]) -> Array:
    """A column as floats, with NaN in its gaps. Raises ``StrayCell`` at a word or an infinity."""
    if is_text(column):
        column = without_gaps(column, missing)
        numbers = _plain_numbers(column, decimal)
        numbers = _spelt_numbers(column, decimal) if numbers is None else numbers
    else:
        numbers = pc.cast(column, pa.float64(), safe=False)
    values = numbers.to_numpy(zero_copy_only=False)
    if np.isinf(values).any():
        row = int(np.isinf(values).argmax())
        raise StrayCell(row, column[row].as_py(), "is not a finite number")
    codes = [float(code.replace(",", ".")) for code in missing if _CODE.fullmatch(code)]
    if pa.types.is_float32(column.type):
        codes = np.array(codes, np.float32).tolist()
    return np.where(np.isin(values, codes), np.nan, values) if codes else values


_CODE = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_UNITS = re.compile(rf"^{_SIGN}({_PREFIX}).*?({_SUFFIX})$")


def find_spelling(column: Array, decimal: str, missing: Sequence[str]) -> Spelling:
    typed = without_gaps(column, missing).drop_null() if is_text(column) else []
    units = _UNITS.match(typed[0].as_py().replace("(", "").replace(")", "")) if len(typed) else None
    return Spelling(decimal, *(units.groups() if units else ()))


def why_not_modelled(column: Array, name: str, first: bool, missing: Sequence[str]) -> str | None:
    """Say "identifier", "date", "text" or "empty", or give None for a column of measurements."""
    if pa.types.is_temporal(column.type):
        return "date"
    if is_text(column):
        column = without_gaps(column, missing)
    elif pa.types.is_floating(column.type) and _has_fraction(column[:100]):
        return None
    elif not _is_numeric(column.type):
        return "text"
    typed = column.drop_null()
    if not len(typed):
        return None if name else "empty"
    words = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=I[dD])", " ", name).lower()))
    numbers = _plain_numbers(typed, ".") if is_text(typed) else typed
    if numbers is None and _ALWAYS_ID.fullmatch(words) and not _all_match(typed, r"^[-\d,.]+$"):
        return "identifier"
    if numbers is None:
        return _kind_of_words(typed)
    values = pc.cast(numbers, pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if not np.isfinite(values).all() or (values != np.round(values)).any():
        return None
    if _DATE_NAME.fullmatch(words) and values.min() > 10_000:
        return "date"
    if _ALWAYS_ID.fullmatch(words) or (is_text(typed) and _is_code(typed)):
        return "identifier"
    if len(typed) < len(column):
        return None
    named = _ID_IF_UNIQUE.fullmatch(words) and (name or first)
    if named and (len(np.unique(values)) == len(values) or not name):
        return "identifier"
    counts = len(values) >= COUNTER_ROWS and (np.diff(values) == 1).all()
    return "identifier" if counts and (first or values[0] in (0, 1)) else None


def _has_fraction(numbers: Array) -> bool:
    return any(value is not None and value % 1 > 0 for value in numbers.to_pylist())


def _is_numeric(kind: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_null)
    return any(test(kind) for test in tests)


def _all_match(typed: Array, pattern: str) -> bool:
    return pc.all(pc.match_substring_regex(typed, pattern)).as_py()


def _is_code(typed: Array) -> bool:
    """Digits of one width, padded with zeros or too many for a measurement: 007, 02134."""
    shortest, longest = (end.as_py() for end in pc.min_max(pc.binary_length(typed)).values())
    if shortest != longest or shortest < 3 or not _all_match(typed, r"^\d+$"):
        return False
    return shortest > 15 or _count(pc.starts_with(typed, "0")) > 0


def _kind_of_words(typed: Array) -> str | None:
    """A column stays numeric, so that its stray words are reported, while numbers outweigh them."""
    values, counts = pc.value_counts(typed).flatten()
    numeric = pc.match_substring_regex(values, _ANY_NUMBER)
    if 2 * _count(counts.filter(numeric)) >= len(typed) or 2 * _count(numeric) > len(values):
        return None
    dates = _count(counts.filter(pc.match_substring_regex(values, _DATE)))
    return "date" if 2 * dates > len(typed) else "text"
