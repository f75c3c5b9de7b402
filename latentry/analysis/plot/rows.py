"""Pictures of what a fit makes of each row."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.utils.validation import check_is_fitted

from latentry.analysis.plot.canvas import MAIN, MUTED, axes, figure_of, name_ticks, text
from latentry.core import Array
from latentry.estimators.base import check_count

MOST_GROUPS = 10
MOST_STRIPES = 400


def scores(
    fit: Any,
    X: Any,
    components: tuple[int, int] = (1, 2),
    color: Any = None,
    ax: Axes | None = None,
) -> Figure:
    """The rows on two components (numbered from 1) of any model, linear or not.

    ``color`` holds a group or a number for each row.
    """
    names = fit.get_feature_names_out()
    pair, ax = two_of(components, len(names)), axes(ax, (5.6, 4.6))
    points(ax, np.asarray(fit.transform(X))[:, pair], color)
    ax.set(xlabel=text(names[pair[0]]), ylabel=text(names[pair[1]]))
    return figure_of(ax)


def sources(fit: Any, X: Any, ax: Axes | None = None) -> Figure:
    """Each source along the rows, one above another, and each scaled to its own range."""
    values = np.asarray(fit.transform(X))
    ax = axes(ax, (8, min(1 + 0.55 * values.shape[1], 14)))
    low, high = values.min(axis=0), values.max(axis=0)
    heights = (values - (low + high) / 2) / np.where(high > low, high - low, 1)
    ax.plot(np.arange(values.shape[1]) - 0.9 * heights, color=MAIN, linewidth=0.7)
    name_ticks(ax.yaxis, fit.get_feature_names_out())
    ax.set(xlabel="Row", ylim=(values.shape[1] - 0.4, -0.6))
    ax.margins(x=0)
    return figure_of(ax)


def clusters(fit: Any, X: Any, ax: Axes | None = None) -> Figure:
    """The rows on their first two principal axes, coloured by subspace."""
    from latentry.estimators.pca import PCA

    check_is_fitted(fit)
    if not hasattr(fit, "bases_"):
        raise TypeError(f"{type(fit).__name__} has no subspaces")
    names = [f"{j + 1}: dimension {d}" for j, d in enumerate(fit.dims_)]
    return scores(PCA(2).fit(X), X, color=np.array(names)[fit.predict(X)], ax=ax)


def gross_errors(fit: Any, ax: Axes | None = None) -> Figure:
    """A map of `RobustPCA`'s sparse part. Where rows share a stripe, it shows their largest."""
    check_is_fitted(fit)
    if not hasattr(fit, "sparse_"):
        raise TypeError(f"{type(fit).__name__} has no sparse part")
    errors, ax = np.asarray(fit.sparse_), axes(ax, (6.4, 4.6))
    n_rows, n_columns = errors.shape
    starts = np.arange(0, n_rows, -(-n_rows // MOST_STRIPES))
    low, high = np.minimum.reduceat(errors, starts), np.maximum.reduceat(errors, starts)
    reach = max(high.max(), -low.min()) or 1
    image = ax.imshow(
        np.where(high > -low, high, low),
        cmap="RdBu_r",
        vmin=-reach,
        vmax=reach,
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, n_columns - 0.5, n_rows - 0.5, -0.5),
    )
    ax.figure.colorbar(image, ax=ax, label="Gross error")
    name_ticks(ax.xaxis, fit.columns_ or range(n_columns), 25, rotation=90)
    ax.set_ylabel("Row")
    return figure_of(ax)


def two_of(components: tuple[int, int], count: int) -> list[int]:
    """The positions of two components that are numbered from 1."""
    for number in components:
        check_count("each of components", number)
    if len(components) != 2 or max(components) > count:
        raise ValueError(f"components must be two of this fit's {count}, not {components}")
    return [number - 1 for number in components]


def points(ax: Axes, xy: Array, color: Any) -> None:
    style: dict[str, Any] = {
        "s": 12,
        "linewidths": 0,
        "alpha": float(np.clip(300 / len(xy), 0.2, 0.7)),
    }
    style["rasterized"] = len(xy) > 2000
    if color is None:
        ax.scatter(*xy.T, color=MAIN, **style)
        return
    if np.shape(color) != (len(xy),):
        raise ValueError(f"color has shape {np.shape(color)}, but X has {len(xy)} rows")
    series = pd.Series(color)
    if series.dtype.kind in "fiu" and series.nunique() > MOST_GROUPS:
        shades = series.to_numpy(float, na_value=np.nan)
        palette = colormaps["viridis"].with_extremes(bad=MUTED)
        dots = ax.scatter(xy[:, 0], xy[:, 1], c=shades, cmap=palette, plotnonfinite=True, **style)
        ax.figure.colorbar(dots, ax=ax)
        return
    codes, groups = pd.factorize(series, sort=True, use_na_sentinel=False)
    if len(groups) > 2 * MOST_GROUPS:
        raise ValueError(
            f"color has {len(groups)} groups; at most {2 * MOST_GROUPS} can be told apart"
        )
    palette = colormaps["tab10" if len(groups) <= 10 else "tab20"]
    each = [ax.scatter(*xy[codes == j].T, color=palette(j), **style) for j in range(len(groups))]
    ax.legend(each, [text(group) for group in groups], frameon=False, markerscale=1.5)
