"""One self-contained HTML page about a table and a model of it."""

import base64
import io
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from markupsafe import Markup
from matplotlib.figure import Figure
from sklearn.base import clone

import latentry
from latentry.analysis.plot.canvas import offscreen
from latentry.analysis.selection import Selection, select
from latentry.core import LatentryWarning
from latentry.data.atomic import atomic_path
from latentry.data.tables import as_table
from latentry.estimators.display import as_html
from latentry.estimators.factor_model import FactorModel
from latentry.estimators.linear import LinearModel

MOST_ROWS = 500


@dataclass(frozen=True)
class Picture:
    """A plot that is yet to be drawn, and the words that stand in for it."""

    caption: str
    draw: Callable[[], Figure]


type Part = str | pd.DataFrame | Picture


@dataclass(frozen=True)
class Report:
    """The fit that a report describes, any cross-check's verdict, and its warnings."""

    fit: Any
    passed: bool | None
    warnings: list[str]


def report(
    estimator: Any,
    X: Any,
    path: str | os.PathLike[str],
    *,
    choose: bool = False,
    by: str | None = None,
    engines: Sequence[str] = ("svi",),
    title: str = "Latentry report",
    notes: Sequence[str] = (),
    **side: Any,
) -> Report:
    """Fit a copy of ``estimator``, and write a page that needs no other file and runs no script.

    It shows the data's gaps, advice, the choice of K, loadings, fit, the cross-check and warnings.

    Parameters
    ----------
    choose : bool
        Take the size that `select` finds, in place of the estimator's own.
    by : str, optional
        The criterion for `select`.
    engines : sequence of str
        For `crosscheck`. With none, only its exact checks run.
    title, notes : str, sequence of str
        The page's heading, and remarks on the data.
    """
    with atomic_path(path) as draft:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", LatentryWarning)
            chosen = select(estimator, X, by=by, **side) if choose else None
            fit = chosen.best if chosen else clone(estimator).fit(X, **side)
            check, passed = _cross_check(fit, X, engines, side)
            summary = fit.summary(X) if isinstance(fit, FactorModel) else None
            sections = {
                "Data": _data(X, notes),
                "Advice": _optional(lambda: latentry.advise(X)._parts()),
                "Choice of K": _choice(fit, X, chosen, by, side),
                "Loadings": _loadings(fit, X, summary),
                "Fit": _fit(fit, summary),
                "Cross-check": check,
            }
        distinct = {str(found.message): found for found in caught}
        sections["Warnings"] = [*distinct] or ["None."]
        shown = {name: [_rendered(part) for part in parts] for name, parts in sections.items()}
        source = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
        page = jinja2.Template(source, autoescape=True, trim_blocks=True).render(
            title=title,
            model=" ".join(repr(fit).split()),
            sections=shown,
            passed=passed,
            n_warnings=len(distinct),
            version=latentry.__version__,
        )
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")
    for found in distinct.values():
        warnings.warn_explicit(found.message, found.category, found.filename, found.lineno)
    return Report(fit, passed, [*distinct])


def _optional(make: Callable[[], Sequence[Part]]) -> list[Part]:
    """Parts about other models than the report's: their warnings and refusals are not its own."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LatentryWarning)
        try:
            return list(make())
        except (ValueError, TypeError) as error:
            return [f"Not available: {error}."]


def _data(X: Any, notes: Sequence[str]) -> list[Part]:
    table = as_table(X)
    frame = pd.DataFrame(table.values, columns=table.names, dtype=float)
    gaps, (n, d) = frame.isna(), frame.shape
    columns = frame.agg(["mean", "std", "min", "max"]).T.rename(columns={"std": "sd"})
    columns = columns.map("{:z.5g}".format)  # each row is in units of its own
    columns.insert(0, "missing", gaps.sum())
    total = int(gaps.sum().sum())
    size = f"{n:,} rows and {d:,} columns are modelled."
    if not total:
        return [f"{size} No cell is missing.", *notes, columns]
    missing = (
        f"{total:,} cells ({total / frame.size:.1%}) are missing, in {gaps.any(axis=1).sum():,} "
        "rows. No row is left out; the fit takes the cells to be missing at random."
    )
    picture = Picture("The missing cells", lambda: latentry.plot.missing_pattern(frame))
    return [f"{size} {missing}", *notes, picture, columns]


def _choice(
    fit: Any, X: Any, chosen: Selection | None, by: str | None, side: dict[str, Any]
) -> list[Part]:
    def parts() -> list[Part]:
        result = chosen or select(
            fit.rotate(None) if hasattr(fit, "rotate") else fit, X, by=by, **side
        )
        verdict, table = result._parts()
        used = (
            "This report uses that K." if chosen else "This report uses the K that was asked for."
        )
        return [f"{verdict} {used}", Picture("The criterion against K", result.plot), table]

    def scree() -> list[Part]:
        with offscreen():
            figure = latentry.plot.scree(X)
        caption = "Parallel analysis: components above the dashed line stand out from chance"
        return [Picture(caption, lambda: figure)]

    return _optional(parts) + _optional(scree)


def _loadings(fit: Any, X: Any, summary: Any) -> list[Part]:
    if not hasattr(fit, "loadings_"):
        return [f"{type(fit).__name__} has no loadings."]
    errors = False if summary is None or summary.loadings_se is None else summary.loadings_se
    picture = Picture("A heat map of the loadings", lambda: latentry.plot.loadings(fit, errors))
    if summary is None:
        return [picture, "In the data's units:", fit.loadings_.map("{:z.4g}".format)]
    return [summary.title, picture, *summary._loading_parts()]


def _fit(fit: Any, summary: Any) -> list[Part]:
    parts: list[Part] = [] if summary is None else [*summary._fit_parts(), *summary.notes]
    if hasattr(fit, "converged_"):
        verdict = "converged" if fit.converged_ else "had not converged"
        parts.append(f"The fit {verdict} after {fit.n_iter_:,} iterations.")
    if hasattr(fit, "history_"):
        parts.append(Picture("The ELBO over the iterations", lambda: latentry.plot.history(fit)))
    elif hasattr(fit, "explained_variance_ratio_") or hasattr(fit, "eigenvalues_"):
        parts.append(Picture("The variance of each component", lambda: latentry.plot.scree(fit)))
    if hasattr(fit, "labels_"):
        parts.append(
            pd.Series(fit.labels_, name="cluster").value_counts().sort_index().to_frame("rows")
        )
    return parts or [f"{type(fit).__name__} has no measures of fit."]


def _cross_check(
    fit: Any, X: Any, engines: Sequence[str], side: dict[str, Any]
) -> tuple[list[Part], bool | None]:
    if not isinstance(fit, LinearModel):
        return [
            f"{type(fit).__name__} has no closed form and Pyro pair to check against each other."
        ], None
    result = latentry.crosscheck(fit, X, engines=engines, **side)
    verdict = (
        f"The cross-check {'passed' if result.passed else 'FAILED'}. It compares the ELBO's terms "
        "from EM's closed forms with those of a Pyro model that shares no mathematics with them."
    )
    terms = result.terms.loc[:, result.terms.any()]
    checks = result.checks.map(lambda v: f"{v:.2g}" if isinstance(v, float) else v)
    return [verdict, terms, checks], result.passed


def _rendered(part: Part) -> dict[str, str]:
    if isinstance(part, pd.DataFrame):
        more = f"The first {MOST_ROWS} of {len(part):,} rows." if len(part) > MOST_ROWS else ""
        return {"table": Markup(as_html(part.head(MOST_ROWS))), "caption": more}
    if isinstance(part, str):
        return {"text": part}
    # Text stays text, so the browser's fonts show scripts that Matplotlib's lack.
    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "latentry"}
    with offscreen(), matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph .* missing from|Matplotlib currently does not support"
        )
        drawing = io.BytesIO()
        part.draw().savefig(drawing, format="svg", metadata={"Date": None, "Creator": None})
    return {"image": base64.b64encode(drawing.getvalue()).decode(), "caption": part.caption}
