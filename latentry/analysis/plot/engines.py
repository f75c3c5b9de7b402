"""How far the engines' terms lie from those of EM."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from latentry.analysis.plot.canvas import ACCENT, MAIN, MUTED, axes, figure_of

LABELS = {"t1": "T1\nlikelihood", "t2": "T2\nprior", "t3": "T3\nentropy", "total": "ELBO"}
STYLES = {"pyro": ("s", "black"), "svi": ("o", MAIN), "nuts": ("D", ACCENT)}


def crosscheck(result: Any, ax: Axes | None = None) -> Figure:
    """Each engine's terms less the fit's, with bars of two Monte Carlo errors."""
    if not hasattr(result, "checks"):
        raise TypeError(f"expected the result of crosscheck, not {type(result).__name__}")
    ax, terms, places = axes(ax), result.terms, np.arange(len(LABELS))
    engines = terms.index.drop("em")
    ax.axhline(0, color=MUTED, linewidth=1)
    for number, engine in enumerate(engines):
        marker, color = STYLES[engine]
        ax.errorbar(
            places + 0.18 * (number - (len(engines) - 1) / 2),
            terms.loc[engine, list(LABELS)] - terms.loc["em", list(LABELS)],
            2 * terms.loc[engine, [f"{term}_se" for term in LABELS]].fillna(0),
            fmt=marker,
            color=color,
            capsize=3,
            label=engine,
        )
    ax.set_xticks(places, list(LABELS.values()))
    ax.set_ylabel("Difference from the fit (nats)")
    ax.set_title(f"Cross-check {'passed' if result.passed else 'FAILED'}")
    ax.legend(frameon=False)
    return figure_of(ax)
