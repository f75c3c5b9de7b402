"""Pictures of loadings and scores."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri
from sklearn.utils.validation import check_is_fitted

from latentry.analysis.plot.canvas import ACCENT, axes, figure_of, name_ticks, text
from latentry.analysis.plot.rows import points, two_of
from latentry.core import Array, DataWarning, warn
from latentry.estimators.base import check_number

# Past these sizes, numbers in the cells and names on the arrows could not be read.
MOST_ROWS, MOST_COMPONENTS = 60, 12
MOST_ARROWS = 15


def loadings(
    fit: Any, intervals: Any = None, level: float = 0.95, ax: Axes | None = None
) -> Figure:
    """A heat map of the loadings, standardised where the model has that form.

    Parameters
    ----------
    fit : fitted estimator
    intervals : bool, frame or posterior, optional
        By default, a model with standard errors shows its confidence intervals. A frame gives the
        standard errors; the result of ``fit.posterior`` gives credible intervals.
    level : float
        Of the intervals. A loading is bold if its interval leaves out zero.
    """
    check_number("level", level, 1e-9, 1 - 1e-12)
    table, standardized = _loadings_of(fit)
    values, (d, k) = table.to_numpy(), table.shape
    readable = d <= MOST_ROWS and k <= MOST_COMPONENTS
    bounds = _bounds(fit, values, intervals, level) if readable else None
    wide, tall = (1.15, 0.34) if bounds is not None else (0.6, 0.25)
    ax = axes(ax, (min(2.8 + wide * k, 16), 1.2 + (tall if readable else 0.15) * min(d, MOST_ROWS)))
    reach = max(np.abs(values).max(), 1.0 if standardized else 1e-300)
    image = ax.imshow(values, cmap="RdBu", vmin=-reach, vmax=reach, aspect="auto")
    ax.figure.colorbar(image, ax=ax, shrink=min(1, 12 / min(d, 30)), aspect=25)
    name_ticks(ax.yaxis, table.index, MOST_ROWS, fontsize=9 if readable else 7)
    name_ticks(ax.xaxis, table.columns, 20)
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)
    shown = "{:z.2f}".format if standardized else "{:z.3g}".format
    for (row, column), value in np.ndenumerate(values) if readable else ():
        style: dict[str, Any] = {"ha": "center", "color": "w" if abs(value) > 0.6 * reach else "k"}
        if bounds is None:
            ax.text(column, row, shown(value), va="center", size=8, **style)
        else:
            low, high = bounds[:, row, column]
            weight = "bold" if low > 0 or high < 0 else "normal"
            ax.text(column, row + 0.02, shown(value), va="bottom", size=8, weight=weight, **style)
            ax.text(
                column, row + 0.08, f"[{shown(low)}, {shown(high)}]", va="top", size=6.5, **style
            )
    title = "Standardised loadings" if standardized else "Loadings"
    ax.set_title(title if bounds is None else f"{title}, {level * 100:g}% intervals")
    return figure_of(ax)


def biplot(
    fit: Any,
    X: Any,
    components: tuple[int, int] = (1, 2),
    color: Any = None,
    ax: Axes | None = None,
) -> Figure:
    """The rows' scores on two components (numbered from 1), with arrows for the longest loadings.

    ``color`` holds a group or a number for each row.
    """
    table = _loadings_of(fit)[0]
    pair = two_of(components, table.shape[1])
    scores, arrows = np.asarray(fit.transform(X))[:, pair], table.iloc[:, pair]
    ax = axes(ax, (6.4, 5.4))
    points(ax, scores, color)
    lengths = np.linalg.norm(arrows, axis=1)
    # Each axis has its own scale, as one component's scores may spread far more than another's.
    reach = np.quantile(np.abs(scores), 0.995, axis=0)
    arrows = arrows * 0.9 * reach / max(lengths.max(), 1e-300)
    for row in np.argsort(-lengths)[:MOST_ARROWS]:
        x, y = arrows.iloc[row]
        ax.annotate("", (x, y), (0, 0), arrowprops={"arrowstyle": "->", "color": ACCENT, "lw": 0.9})
        angle = np.degrees(np.arctan(y / x)) if x else 90.0
        ax.text(
            x,
            y,
            text(arrows.index[row], 20),
            color=ACCENT,
            size=8,
            va="center",
            ha="left" if x >= 0 else "right",
            rotation=angle,
            rotation_mode="anchor",
            transform_rotates_text=True,
            in_layout=False,
        )
    ax.update_datalim(1.55 * arrows.to_numpy())
    ax.autoscale_view()
    ax.set(xlabel=text(arrows.columns[0]), ylabel=text(arrows.columns[1]))
    return figure_of(ax)


def _loadings_of(fit: Any) -> tuple[pd.DataFrame, bool]:
    check_is_fitted(fit)
    if hasattr(fit, "standardized_loadings_"):
        return fit.standardized_loadings_, True
    if not hasattr(fit, "loadings_"):
        raise TypeError(f"{type(fit).__name__} has no loadings to plot")
    return fit.loadings_, False


def _bounds(fit: Any, values: Array, intervals: Any, level: float) -> Array | None:
    """(2, D, K): the lower and upper ends."""
    if intervals is False or (intervals is None and not hasattr(fit, "loadings_se")):
        return None
    if hasattr(intervals, "posterior"):
        posterior = intervals.posterior
        draws = np.asarray(posterior["loadings"])
        if draws.shape[2:] != values.shape:
            raise ValueError(
                f"the posterior's loadings have shape {draws.shape[2:]}, not {values.shape}"
            )
        if hasattr(fit, "standardized_loadings_"):
            share, noise = (
                np.asarray(posterior[name]) for name in ("communality", "noise_variance")
            )
            draws = draws * np.sqrt((1 - share) / np.where(noise > 0, noise, np.inf))[..., None]
        return np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=(0, 1))
    if intervals is None or intervals is True:
        if not hasattr(fit, "loadings_se"):
            raise TypeError(f"{type(fit).__name__} has no standard errors; pass a posterior")
        try:
            intervals = fit.loadings_se(standardized=True)
        except ValueError as error:
            if intervals:
                raise
            warn(f"the loadings are shown without intervals: {error}", DataWarning)
            return None
    if np.shape(intervals) != values.shape:
        raise ValueError(f"the errors have shape {np.shape(intervals)}, not {values.shape}")
    reach = ndtri((1 + level) / 2) * np.asarray(intervals, dtype=float)
    return np.stack([values - reach, values + reach])
