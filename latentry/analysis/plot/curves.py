"""Curves over the number of components, and over the iterations of a fit."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from sklearn.utils.validation import check_is_fitted

from latentry.analysis.plot.canvas import ACCENT, MAIN, MUTED, axes, figure_of
from latentry.analysis.selection import CRITERIA, Selection, scree_values
from latentry.core import Array
from latentry.data.tables import as_table

MOST_EIGENVALUES = 30


def scree(source: Any, ax: Axes | None = None) -> Figure:
    """For data, the eigenvalues beside chance; for a fit, each component's variance."""
    if not hasattr(source, "get_params"):
        found, chance = scree_values(as_table(source), np.random.default_rng(0))
        ax = axes(ax)
        found, chance = found[:MOST_EIGENVALUES], chance[:MOST_EIGENVALUES]
        _eigenvalues(ax, np.arange(1, len(found) + 1), found, chance)
        return _finish(ax, "Component", "Eigenvalue of the correlations")
    values, label = _variances(source)
    ax, numbers = axes(ax), np.arange(1, len(values) + 1)
    ax.bar(numbers, values, color=MAIN, label="each")
    if label != "Eigenvalue":
        ax.plot(numbers, np.cumsum(values), ".-", color=ACCENT, label="cumulative")
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    return _finish(ax, "Component", label)


def selection(result: Selection, ax: Axes | None = None) -> Figure:
    """What `latentry.select` compared, against the size, with its choice marked."""
    if not isinstance(result, Selection):
        raise TypeError(f"expected the result of select, not {type(result).__name__}")
    ax, table, by = axes(ax), result.table, result.by
    if by == "parallel":
        _eigenvalues(ax, table.index, table["eigenvalue"], table["chance"])
        label = "Eigenvalue"
    elif by == "cv":
        ax.errorbar(table.index, table["score"], table["se"], fmt="o-", color=MAIN, capsize=3)
        label = "Held-out score (higher is better)"
    else:
        # Near its least the curve is flat beside its start, which a plain axis would hide.
        ax.plot(table.index, table[by] - table[by].min(), "o-", color=MAIN, clip_on=False)
        ax.set_yscale("symlog", linthresh=10)
        ax.set_ylim(bottom=0)
        label = f"{CRITERIA[by]} above its least"
    k = result.n_components
    ax.axvline(k, color=ACCENT, linestyle=":", label=f"K = {k} by {CRITERIA[by]}")
    return _finish(ax, "K", label)


def history(fit: Any, ax: Axes | None = None) -> Figure:
    """The ELBO and its three terms over the iterations, each less its final value."""
    check_is_fitted(fit)
    if not hasattr(fit, "history_"):
        raise TypeError(f"{type(fit).__name__} has no ELBO history")
    ax, table = axes(ax), fit.history_
    final = table.iloc[-1]
    for term, color in {"t1": ACCENT, "t2": "#e08214", "t3": MUTED, "elbo": MAIN}.items():
        ax.plot(
            table.index,
            table[term] - final[term],
            color=color,
            marker="." if len(table) <= 50 else "",
            linewidth=2.2 if term == "elbo" else 1,
            label=f"{term.upper()}, ending at {final[term]:,.1f}",
        )
    ax.set_yscale("symlog", linthresh=1)
    return _finish(ax, "Iteration", "Nats from the final value")


def _variances(fit: Any) -> tuple[Array, str]:
    check_is_fitted(fit)
    if hasattr(fit, "explained_variance_ratio_") and getattr(fit, "rotation", None) is None:
        return fit.explained_variance_ratio_, "Share of the variance"
    if hasattr(fit, "factor_variance_"):
        return fit.factor_variance_.loc[
            "proportion"
        ].to_numpy(), "Share of the standardised variance"
    if hasattr(fit, "eigenvalues_"):
        return fit.eigenvalues_, "Eigenvalue"
    raise TypeError(f"{type(fit).__name__} has no variance for each component; pass the data")


def _eigenvalues(ax: Axes, numbers: Array, found: Array, chance: Array) -> None:
    ax.plot(numbers, found, "o-", color=MAIN, markersize=5, label="data")
    ax.plot(numbers, chance, "--", color=MUTED, label="shuffled columns, 95th percentile")


def _finish(ax: Axes, xlabel: str, ylabel: str) -> Figure:
    ax.xaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    return figure_of(ax)
