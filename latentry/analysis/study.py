"""The ELBO-vs-EM study: the cross-check, over a grid of planted data."""

from collections.abc import Sequence
from itertools import product
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from latentry.analysis.crosscheck import ENGINES, chosen_engines, crosscheck
from latentry.core import Array
from latentry.estimators.base import check_count, check_number
from latentry.estimators.linear import LinearModel
from latentry.estimators.progress import progress_line

SETTINGS = ["n_rows", "n_columns", "n_components", "noise", "missing", "seed"]
# Planted latents of unit variance, for the models whose latents are not Gaussian.
LATENTS = {
    "ICA": lambda rng, shape: rng.laplace(0, 0.5**0.5, shape),
    "SparseCoding": lambda rng, shape: rng.normal(0, 5**0.5, shape) * (rng.random(shape) < 0.2),
    "BinaryFeatures": lambda rng, shape: 2.0 * (rng.random(shape) < 0.5),
}


def study(
    estimator: LinearModel,
    *,
    n_rows: int | Sequence[int] = 500,
    n_columns: int | Sequence[int] = 10,
    n_components: int | Sequence[int] = 2,
    noise: float | Sequence[float] = 1.0,
    missing: float | Sequence[float] = 0.0,
    seeds: int | Sequence[int] = 1,
    engines: Sequence[str] = ENGINES,
) -> pd.DataFrame:
    """Plant data, fit it and cross-check the fit, for every combination of the settings.

    Parameters
    ----------
    estimator : a linear probabilistic estimator
        A copy is fitted each time, with the planted number of components.
    n_rows, n_columns, n_components : int, or several
    noise : float, or several
        The noise's standard deviation. Loadings are standard normal.
    missing : float, or several
        The share of cells that are hidden at random.
    seeds : int or sequence of int
        How many tables to plant for each combination, or their seeds.
    engines : sequence of "svi" and "nuts"

    Returns
    -------
    DataFrame
        A row for each table and engine: the settings; the terms and their errors, as in
        `crosscheck`; ``t1_gap`` to ``total_gap``, the engine's terms less EM's in nats a row;
        ``seconds``; and for the table, ``passed`` and ``covariance_error``, which is the relative
        error of the fitted covariance.

    Examples
    --------
    >>> import latentry as lt
    >>> lt.study(lt.PPCA(), n_rows=[100, 200], engines=())["engine"].tolist()
    ['em', 'pyro', 'em', 'pyro']
    """
    if not isinstance(estimator, LinearModel):
        raise TypeError(f"study takes a linear probabilistic estimator, not {estimator!r}")
    engines = chosen_engines(engines)
    if not isinstance(seeds, Sequence | np.ndarray):
        check_count("seeds", seeds)
        seeds = range(seeds)
    given = (n_rows, n_columns, n_components, noise, missing, seeds)
    values = [np.atleast_1d(np.asarray(part, object)) for part in given]
    for name, several in zip(SETTINGS, values, strict=True):
        _check(name, several)
    grid = list(product(*values))
    tables: dict[tuple[Any, ...], pd.DataFrame] = {}
    with progress_line("study", estimator.progress) as show:
        for setting in grid:
            show(f"table {len(tables) + 1} of {len(grid)}")
            tables[setting] = _trial(estimator, engines, *setting)
    return pd.concat(tables, names=[*SETTINGS, "engine"]).reset_index()


def _check(name: str, values: Array) -> None:
    if not len(values):
        raise ValueError(f"{name} has no values")
    for value in values:
        if name in ("noise", "missing"):
            check_number(name, value, 0, 0.99 if name == "missing" else 1e6)
        else:
            check_count(name, value, least=0 if name == "seed" else 1)


def _trial(estimator: LinearModel, engines: Sequence[str], *setting: Any) -> pd.DataFrame:
    n_rows, n_columns, k, noise, missing, seed = setting
    rng = np.random.default_rng(seed)
    latents = LATENTS.get(type(estimator).__name__, np.random.Generator.standard_normal)
    loadings = rng.standard_normal((k, n_columns))
    X = latents(rng, (n_rows, k)) @ loadings + rng.normal(0, noise, (n_rows, n_columns))
    X[rng.random(X.shape) < missing] = np.nan
    covariance = loadings.T @ loadings + noise**2 * np.eye(n_columns)

    start = perf_counter()
    fit = clone(estimator).set_params(n_components=k, progress=False).fit(X)
    seconds = perf_counter() - start
    result = crosscheck(fit, X, engines, rng)
    terms = result.terms.iloc[:, :4]
    gaps = (terms - terms.loc["em"]).add_suffix("_gap") / n_rows
    return result.terms.join(gaps).assign(
        seconds=pd.Series({"em": seconds} | result.seconds),
        passed=result.passed,
        covariance_error=np.linalg.norm(fit.get_covariance() - covariance)
        / np.linalg.norm(covariance),
    )
