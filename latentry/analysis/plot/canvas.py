"""What every plot shares: its axes, its colours, and labels that stay text."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

MAIN, ACCENT, MUTED = "#2166ac", "#b2182b", "#8c8c8c"

_offscreen = ContextVar("offscreen", default=False)


@contextmanager
def offscreen() -> Iterator[None]:
    """New figures are for a file: pyplot never hears of them, so none opens a window."""
    token = _offscreen.set(True)
    try:
        yield
    finally:
        _offscreen.reset(token)


def axes(ax: Axes | None, size: tuple[float, float] = (6.0, 3.8)) -> Axes:
    """The caller's axes, or those of a new figure of ``size`` inches."""
    if ax is not None:
        return ax
    if _offscreen.get():
        figure = Figure(size, layout="constrained")
    else:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=size, layout="constrained")
    ax = figure.add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def figure_of(ax: Axes) -> Figure:
    """The figure that holds the axes, which is what every plot returns."""
    return ax.figure.figure


def text(name: Any, longest: int = 40) -> str:
    """A user's name for something, safe from being read as mathematics, and cut if long."""
    shown = " ".join("".join(c if c.isprintable() else " " for c in str(name)).split())
    if len(shown) > longest:
        shown = shown[: longest - 1] + "…"
    return shown.replace("$", r"\$")


def name_ticks(axis: Any, names: Iterable[Any], most: int = 60, **style: Any) -> None:
    """Put names at positions 0, 1, ... of ``ax.xaxis`` or ``ax.yaxis``, thinned to ``most``."""
    names = list(names)
    shown = range(0, len(names), -(-len(names) // most))
    axis.set_ticks(shown, [text(names[position]) for position in shown], **style)
