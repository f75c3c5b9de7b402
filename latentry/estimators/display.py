"""Results that read well both in a terminal and in a notebook."""

import html
import textwrap
from collections.abc import Callable
from typing import Any

import pandas as pd


def _number_format(column: pd.Series) -> Callable[[float], str]:
    """Three decimals; none for a column of whole numbers, and an exponent at the extremes."""
    largest = column.abs().max()
    if 0 < largest < 0.01 or largest >= 1e10:
        return "{:z.2e}".format
    return ("{:.0f}" if largest > 1 and (column.dropna() % 1 == 0).all() else "{:z.3f}").format


def probability(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.3f}"


def as_html(part: str | pd.DataFrame) -> str:
    """A paragraph or a table, with all of its text escaped."""
    if isinstance(part, str):
        return f'<p class="tex2jax_ignore mathjax_ignore">{html.escape(part)}</p>'
    # The classes stop a notebook from typesetting a name such as "$a_$".
    return _shown(part, "to_html", classes="tex2jax_ignore mathjax_ignore", border=0)


def as_text(part: str | pd.DataFrame) -> str:
    return textwrap.fill(part, 100) if isinstance(part, str) else _shown(part, "to_string")


def _shown(frame: pd.DataFrame, method: str, **options: Any) -> str:
    formats = [_number_format(c) if c.dtype.kind == "f" else None for _, c in frame.items()]
    return getattr(frame, method)(formatters=formats, na_rep="", **options)


class Display:
    """Shows a list of paragraphs and tables as plain text or as HTML."""

    def _parts(self) -> list[str | pd.DataFrame]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(map(as_text, self._parts()))

    def _repr_html_(self) -> str:
        return "\n".join(map(as_html, self._parts()))
