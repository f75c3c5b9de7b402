"""Choosing the number of components."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold

from latentry.analysis.candidates import Candidates
from latentry.core import NOISE_FLOOR, Array, IdentificationWarning, listing, warn
from latentry.data.tables import Table
from latentry.data.threads import single_threaded
from latentry.estimators.base import check_choice, check_count
from latentry.estimators.display import Display
from latentry.estimators.progress import progress_line
from latentry.methods import parallel_analysis

CRITERIA = {"bic": "BIC", "aic": "AIC", "cv": "cross-validation", "parallel": "parallel analysis"}
# Without a range, each of these limits is tried while the last one is the best size.
LIMITS = (10, 20, 40)
KERNEL_ROWS = 1000

Choice = tuple[int, Callable[[], pd.DataFrame]]


class Selection(Display):
    """What `select` found.

    Attributes
    ----------
    best : estimator
        Fitted to all rows at the chosen size.
    n_components : int
        The chosen size.
    by : str
    """

    def __init__(self, best: Any, k: int, by: str, table: Callable[[], pd.DataFrame]) -> None:
        self.best, self.n_components, self.by, self._table = best, k, by, table

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each size. Sizes that were ruled out early get their full fits at first use."""
        return self._table().rename_axis("n_components")

    def plot(self, ax: Any = None) -> Any:
        """The criterion against the size."""
        from latentry.analysis.plot.curves import selection

        return selection(self, ax=ax)

    def _parts(self) -> list[str | pd.DataFrame]:
        name = type(self.best).__name__
        return [f"{name}: K = {self.n_components} by {CRITERIA[self.by]}.", self.table]


def select(
    estimator: Any,
    X: Any,
    n_components: Iterable[int] | None = None,
    by: str | None = None,
    *,
    cv: int = 5,
    random_state: int = 0,
    **side: Any,
) -> Selection:
    """Choose an estimator's number of components, or of clusters, and fit it.

    Parameters
    ----------
    estimator : estimator
        It is copied, with all its other settings.
    X : array or frame
    n_components : iterable of int, optional
        The sizes to try. The default is 1 to 10, and on to 20 and 40 while the largest is best,
        but no more than the data can identify.
    by : {"bic", "aic", "cv", "parallel"}
        The default is BIC, or parallel analysis for `KernelPCA`, which has no likelihood.
        ``"cv"`` takes the smallest size whose held-out score is within a standard error of the
        best. ``"parallel"`` counts the eigenvalues above the 95th percentile for shuffled columns.
    cv : int
        The number of folds.
    random_state : int
        For the folds and the shuffles.
    **side
        Keywords for ``fit``, such as ``labels=``.

    Examples
    --------
    >>> import latentry as lt
    >>> from sklearn.datasets import load_wine
    >>> lt.select(lt.FactorAnalysis(), load_wine().data, by="parallel").best
    FactorAnalysis(n_components=3)
    """
    if by is None:
        by = "parallel" if type(estimator).__name__ == "KernelPCA" else "bic"
    check_choice("by", by, CRITERIA)
    check_count("cv", cv, least=2)
    if isinstance(estimator, type) or not hasattr(estimator, "get_params"):
        raise TypeError(f"select takes an estimator, such as FactorAnalysis(), not {estimator!r}")
    candidates = Candidates(estimator, X, side)
    most = candidates.most
    if n_components is None:
        ranges = [list(range(1, int(min(limit, most)) + 1)) for limit in LIMITS]
    else:
        ranges = [_identified(n_components, most)]
    progress = getattr(estimator, "progress", None)
    with single_threaded(), progress_line("select", progress) as show:
        for sizes in ranges:
            if by == "cv":
                k, table = _by_validation(candidates, sizes, cv, random_state, show)
            elif by == "parallel":
                k, table = _by_shuffling(candidates, sizes, np.random.default_rng(random_state))
            else:
                k, table = _by_criterion(candidates, sizes, by, show)
            if k < sizes[-1] or k == most:
                break
        else:
            if len(sizes) > 1:
                message = f"the best size, {k}, is the largest that was tried; try more"
                warn(message, IdentificationWarning)
    if candidates.kind == "FastICA" and k + 1 == most == sizes[-1] and by != "parallel":
        # No two variances are alike, so none is noise: the last axis, if it has any, is a source.
        k += int(candidates.at(k).params_.noise[0] > 2 * NOISE_FLOOR)
    return Selection(candidates.chosen(k), k, by, table)


def _identified(n_components: Iterable[int], most: float) -> list[int]:
    if not isinstance(n_components, Iterable) or not (sizes := list(n_components)):
        raise ValueError(
            f"n_components must list sizes, as range(1, 11) does, not {n_components!r}"
        )
    for size in sizes:
        check_count("each of n_components", size)
    sizes = sorted(set(map(int, sizes)))
    if sizes[0] > most:
        raise ValueError(f"these data can identify at most {most} components, not {sizes[0]}")
    if beyond := [size for size in sizes if size > most]:
        warn(
            f"sizes {listing(beyond)} are left out: the data cannot identify them",
            IdentificationWarning,
        )
    return [size for size in sizes if size <= most]


def _by_criterion(
    candidates: Candidates, sizes: list[int], by: str, show: Callable[[str], None]
) -> Choice:
    """Fit the sizes in order of promise, until none that is left could win."""
    floors = candidates.floors(sizes, by)
    rows: dict[int, dict[str, Any]] = {}
    for place in np.argsort(floors, kind="stable"):
        if any(row[by] < floors[place] for row in rows.values()):
            break
        show(f"K = {sizes[place]}")
        rows[sizes[place]] = candidates.criteria(sizes[place])
    return min(rows, key=lambda k: (rows[k][by], k)), partial(_completed, candidates, sizes, rows)


def _completed(
    candidates: Candidates, sizes: list[int], rows: dict[int, dict[str, Any]]
) -> pd.DataFrame:
    return pd.DataFrame([rows.get(k) or candidates.criteria(k) for k in sizes], sizes)


def _by_validation(
    candidates: Candidates, sizes: list[int], n_folds: int, seed: int, show: Callable[[str], None]
) -> Choice:
    folds = list(KFold(n_folds, shuffle=True, random_state=seed).split(candidates.rows()))
    sizes = [k for k in sizes if k < len(folds[0][0])]
    scores = candidates.held_out(sizes, folds, show)
    means = scores.mean(axis=1)
    # Rows differ far more than sizes do, so it is the paired differences that have a small error.
    errors = (scores - scores[means.argmax()]).std(axis=1, ddof=1) / np.sqrt(scores.shape[1])
    k = sizes[np.argmax(means + errors >= means.max())]
    return k, partial(pd.DataFrame, {"score": means, "se": errors}, sizes)


def _by_shuffling(candidates: Candidates, sizes: list[int], rng: np.random.Generator) -> Choice:
    if candidates.table is None or candidates.size == "n_clusters":
        raise ValueError(
            f"parallel analysis does not apply to {candidates.kind}; use by='bic' or 'cv'"
        )
    if candidates.kind == "KernelPCA":
        values = candidates.table.rows.sample(KERNEL_ROWS, int(rng.integers(2**32)))
        spectrum = partial(candidates.kernel_spectrum, sizes[-1])
        found, chance = spectrum(values), parallel_analysis.by_chance(values, rng, spectrum)
    else:
        found, chance = scree_values(candidates.table, rng)
    count = int(np.append(found > chance, False).argmin())
    if count < sizes[0]:
        message = f"{count} components stand out from chance, fewer than the {sizes[0]} fitted"
        warn(message, IdentificationWarning)
    k = max((size for size in sizes if size <= count), default=sizes[0])
    table = pd.DataFrame({"eigenvalue": found, "chance": chance}, range(1, len(found) + 1))
    return k, partial(table.reindex, sizes)


def scree_values(table: Table, rng: np.random.Generator) -> tuple[Array, Array]:
    """The eigenvalues of the correlations, and what each would exceed by chance once in 20."""
    if table.values is None:
        raise TypeError("parallel analysis takes rows that are in memory; pass a sample of them")
    summary = table.summary()
    if not summary.counts.all():
        raise ValueError(
            f"nothing is observed in column {listing(table.labels[summary.counts == 0])}"
        )
    if not (varies := summary.squares > 0).any():
        raise ValueError("every column is constant, so there is nothing to model")
    values = (table.values[:, varies] - summary.mean[varies]) / np.sqrt(summary.variance[varies])
    chance = parallel_analysis.by_chance(values, rng)
    return parallel_analysis.correlation_eigenvalues(values), chance
