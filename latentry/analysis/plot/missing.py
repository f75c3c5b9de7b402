"""Where a table's gaps are, and how well an imputer fills them."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from latentry.analysis.plot.canvas import ACCENT, MAIN, MUTED, axes, figure_of, name_ticks
from latentry.data.tables import as_table

MOST_STRIPES = 600


def missing_pattern(X: Any, sort: bool = False, ax: Axes | None = None) -> Figure:
    """The gaps of a table, with each column's share. ``sort`` puts rows with like gaps together."""
    table = as_table(X)
    gaps = np.isnan(table.rows.sample(table.rows.n_rows))
    shares, (n_rows, n_columns) = gaps.mean(axis=0), gaps.shape
    if sort:
        gaps = gaps[np.lexsort(gaps.T[np.argsort(shares)])]
    # A long table is shown in stripes of rows, each shaded by its share of gaps.
    edges = np.linspace(0, n_rows, min(n_rows, MOST_STRIPES) + 1).astype(int)
    stripes = np.add.reduceat(gaps, edges[:-1], dtype=np.float32) / np.diff(edges)[:, None]
    ax = axes(ax, (float(np.clip(2 + 0.25 * n_columns, 5, 12)), 4.2))
    ax.imshow(
        stripes,
        cmap=LinearSegmentedColormap.from_list("gaps", ["#ececec", ACCENT]),
        vmin=0,
        vmax=max(stripes.max(), 1e-9),
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, n_columns - 0.5, n_rows, 0),
    )
    name_ticks(ax.xaxis, table.labels, rotation=90)
    percents = ["<1%" if 0 < share < 0.005 else f"{share:.0%}" for share in shares]
    name_ticks(ax.secondary_xaxis("top").xaxis, percents, rotation=90 * (n_columns > 10), size=8)
    ax.set_ylabel("rows, sorted by their gaps" if sort else "row")
    ax.set_title(f"{shares.mean():.1%} of cells missing, in {gaps.any(axis=1).mean():.0%} of rows")
    return figure_of(ax)


def imputation_errors(diagnosis: Any, ax: Axes | None = None) -> Figure:
    """Each column's error and interval coverage, from `latentry.diagnose`."""
    table, level = diagnosis.table, diagnosis.level
    ax = axes(ax, (6.5, float(np.clip(1.6 + 0.24 * len(table), 3, 14))))
    places = np.arange(len(table))
    ax.barh(
        places, table.relative_rmse, 0.6, color=MAIN, alpha=0.5, label="error, against the mean's"
    )
    chance = 2 * np.sqrt(level * (1 - level) / table.hidden.clip(lower=1))
    label = f"coverage of {level:.0%} intervals, ±2 s.e."
    ax.errorbar(table.coverage, places, xerr=chance, fmt="o", color=ACCENT, ms=4, label=label)
    ax.axvline(level, color=ACCENT, linestyle=":", linewidth=1)
    ax.axvline(1, color=MUTED, linewidth=1)
    name_ticks(ax.yaxis, table.index)
    ax.set_ylim(len(table) - 0.5, -0.5)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, fontsize=9)
    return figure_of(ax)
