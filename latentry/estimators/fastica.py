"""FastICA: the classic problem, with no noise and no gaps."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from latentry.core import (
    Array,
    ConvergenceWarning,
    DataWarning,
    IdentificationWarning,
    Rows,
    listing,
    warn,
)
from latentry.data.rows import ArrayRows
from latentry.data.summary import Summary
from latentry.data.tables import Table, as_table
from latentry.data.threads import single_threaded
from latentry.estimators.base import check_choice, check_count, check_number
from latentry.estimators.separation import Separator, in_order
from latentry.methods import independence
from latentry.methods.fastica import CONTRASTS, Contrast, FixedPoint
from latentry.methods.whitening import Whitening

# Single precision serves while whitening magnifies its error by less than this.
SINGLE_GAIN = 1e3
BLOCK_CELLS = 2**17


class FastICA(Separator):
    """Independent components by the fixed-point method. For noise or gaps, use `ICA`.

    The arguments have scikit-learn's meanings. Sources come in order of the variance that they
    explain in the standardised columns, unless ``w_init`` sets an order.

    Parameters
    ----------
    n_components : int, optional
        The default is the rank of the data.
    algorithm : {"parallel", "deflation"}
    whiten : {"unit-variance", "arbitrary-variance", False}
        False says that the rows are white already.
    fun : {"logcosh", "exp", "cube"} or callable
        The contrast. A callable gives ``g(y)``, and the mean of ``g'(y)`` along the last axis.
    fun_args : dict, optional
        Keywords for ``fun``; "logcosh" takes ``alpha``, from 1 to 2.
    max_iter : int
    tol : float
        The most that one minus the cosine between a direction and its limit may be.
    w_init : array (K, K), optional
    whiten_solver : {"auto", "eigh", "svd"}
        "auto" is "eigh" unless there are fewer rows than columns.
    random_state : int, generator or None

    Attributes
    ----------
    components_ : array (K, D), the unmixing matrix
    mixing_ : array (D, K); ``loadings_`` is the same as a frame
    mean_, whitening_, n_iter_, converged_

    Examples
    --------
    >>> import numpy as np, latentry as lt
    >>> X = np.random.default_rng(0).laplace(size=(2000, 2)) @ [[1.0, 2.0], [3.0, 1.0]]
    >>> fit = lt.FastICA().fit(X)
    >>> bool(fit.stability(X).min() > 0.99)
    True
    """

    _for_missing = "ICA"

    def __init__(
        self,
        n_components: int | None = None,
        *,
        algorithm: str = "parallel",
        whiten: str | bool = "unit-variance",
        fun: str | Callable[..., Any] = "logcosh",
        fun_args: dict[str, Any] | None = None,
        max_iter: int = 1000,
        tol: float = 1e-4,
        w_init: Any = None,
        whiten_solver: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.algorithm = algorithm
        self.whiten = whiten
        self.fun = fun
        self.fun_args = fun_args
        self.max_iter = max_iter
        self.tol = tol
        self.w_init = w_init
        self.whiten_solver = whiten_solver
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the sources. ``y`` is ignored."""
        solver, rng = self._solver(), np.random.default_rng(self.random_state)
        table = _in_large_blocks(as_table(X))
        with single_threaded():
            summary, white = self._whitening(table)
            rank, sd = len(white.forward), np.sqrt(summary.variance)
            k = int(self.n_components or rank) if self.whiten else rank
            mean = summary.mean if self.whiten else np.zeros(table.n_columns)
            rows, whitener = self._centred(table, mean, sd, white.forward)
            start = self._start(k, rank, rng)
            found = solver.separate(rows, whitener, start, int(rng.integers(2**32)))

        order, signs = np.arange(rank), np.ones(rank)
        if self.w_init is None:
            order, signs = in_order(
                white.backward @ found.rotation.T / np.where(sd, sd, 1)[:, None]
            )
        rotation = found.rotation[order] * signs[:, None]
        size = np.sqrt(summary.n_rows) if self.whiten == "arbitrary-variance" else 1.0
        dtype = np.float32 if _is_single(table) else np.float64
        surplus = (0, k - rank)
        unmixing = np.pad(rotation @ white.forward / size, (surplus, (0, 0)), "edge")
        self.components_ = unmixing.astype(dtype)
        self.mixing_ = np.pad(white.backward @ rotation.T * size, ((0, 0), surplus)).astype(dtype)
        self.whitening_ = np.pad(white.forward / np.sqrt(summary.n_rows), (surplus, (0, 0)))
        self.mean_, self.n_components_, self.rank_ = mean, k, rank
        self.n_iter_, self.converged_ = found.n_iter, found.converged
        self._note_columns(table)
        self._warn_of_data(summary, table)
        chance = independence.chance_strength(solver.contrast, summary.n_rows)
        self._warn_of_gaussian_sources(found.strength[order] / max(chance, 1e-12))
        if not found.converged:
            message = f"FastICA had not converged after {self.n_iter_} iterations; raise max_iter"
            warn(message, ConvergenceWarning)
        return self

    def transform(self, X: Any, copy: bool = True) -> Array:
        """The sources. ``X`` is never changed, whatever ``copy`` says."""
        table = self._new_rows(X)
        sources = table.map(lambda raw: (raw - self.mean_) @ self.components_.T, self.n_components_)
        if np.isnan(sources[:, 0]).any():
            self._refuse_missing(table)
        return sources.astype(np.float32) if _is_single(table) else sources

    def inverse_transform(self, X: Any, copy: bool = True) -> Array:
        """The rows that the sources ``X`` mix to."""
        return self._scores_in(X) @ self.mixing_.T + self.mean_

    @property
    def loadings_(self) -> pd.DataFrame:
        """``mixing_``, with names."""
        return pd.DataFrame(self.mixing_, self._labels, self._component_names())

    def stability(self, X: Any, n_restarts: int = 20, bootstrap: bool = True) -> pd.Series:
        """Each source's mean absolute correlation with its match in fits from random starts.

        Above about 0.95, a source is found again and again. With ``bootstrap``, each restart
        also draws the rows afresh, which exposes a source that only this sample has.
        """
        check_count("n_restarts", n_restarts)
        solver, rng = self._solver(), np.random.default_rng(self.random_state)
        sources = np.asarray(self.transform(X), np.float64)[:, : self.rank_]
        scores = np.zeros(self.n_components_)
        with single_threaded():
            runs = (
                independence.restart(solver, sources, bootstrap, rng) for _ in range(n_restarts)
            )
            scores[: self.rank_] = np.mean(list(runs), axis=0)
        return pd.Series(scores, self._component_names(), name="stability")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _solver(self) -> FixedPoint:
        check_count("n_components", self.n_components, optional=True)
        check_choice("algorithm", self.algorithm, ("parallel", "deflation"))
        check_choice("whiten", self.whiten, ("unit-variance", "arbitrary-variance", False))
        check_choice("whiten_solver", self.whiten_solver, ("auto", "eigh", "svd"))
        check_count("max_iter", self.max_iter)
        check_number("tol", self.tol)
        return FixedPoint(self._contrast(), self.algorithm == "deflation", self.max_iter, self.tol)

    def _contrast(self) -> Contrast:
        if not isinstance(self.fun_args, dict | None):
            raise TypeError(f"fun_args must be a dict, not {self.fun_args!r}")
        arguments = self.fun_args or {}
        if callable(self.fun):
            return partial(self.fun, **arguments)
        check_choice("fun", self.fun, CONTRASTS)
        if unknown := arguments.keys() - {"alpha"}:
            raise ValueError(f"fun_args holds {listing(unknown)}, which {self.fun!r} does not take")
        check_number("alpha", arguments.get("alpha", 1), 1, 2)
        return partial(CONTRASTS[self.fun], **(arguments if self.fun == "logcosh" else {}))

    def _whitening(self, table: Table) -> tuple[Summary, Whitening]:
        n_rows, n_columns = table.rows.n_rows, table.n_columns
        wide = self.whiten_solver == "auto" and n_rows < n_columns
        by_svd = bool(self.whiten) and (self.whiten_solver == "svd" or wide)
        summary = table.summary(scatter=not by_svd)
        if not summary.complete:
            self._refuse_missing(table)
        if n_rows < 2:
            raise ValueError("cannot fit 1 sample: FastICA needs at least 2 rows")
        if not (varies := summary.squares > 0).any():
            raise ValueError("every column is constant, so there is nothing to separate")
        if not self.whiten:
            return summary, Whitening(np.eye(n_columns), np.eye(n_columns))
        most = self.n_components or n_columns
        offset = np.abs(summary.mean[varies]) / np.sqrt(summary.variance[varies])
        rounding = np.finfo(np.float32 if _is_single(table) else float).eps * (
            4 + np.median(offset)
        )
        rounding = min(rounding, 0.01)
        if summary.scatter is None:
            return summary, Whitening.of_rows(self._dense(table) - summary.mean, most, rounding)
        return summary, Whitening.of_covariance(summary.scatter / n_rows, most, rounding)

    def _centred(self, table: Table, mean: Array, sd: Array, forward: Array) -> tuple[Rows, Array]:
        """The rows to iterate on, and the matrix that whitens them."""
        dtype = np.float32 if self._solver().single else np.float64
        (k, n_columns), sizes = forward.shape, sd[sd > 0]
        tame = np.abs(forward * sd).max() < SINGLE_GAIN and np.abs(np.log10(sizes)).max() < 15
        if tame and 2 * k > n_columns:  # the iteration's own product can whiten as it goes
            return table.rows.apply(partial(_subtract, mean, dtype), keep=True), forward
        return table.rows.apply(partial(_project, mean, forward, dtype), keep=True), np.eye(k)

    def _start(self, k: int, rank: int, rng: np.random.Generator) -> Array:
        if self.w_init is None:
            return rng.standard_normal((rank, rank))
        start = np.asarray(self.w_init, np.float64)
        if start.shape != (k, k):
            raise ValueError(f"w_init must have the shape {(k, k)}, not {start.shape}")
        if not np.isfinite(start).all():
            raise ValueError("w_init holds a value that is not finite")
        return start[:rank, :rank]

    def _warn_of_data(self, summary: Summary, table: Table) -> None:
        k, rank, constant = self.n_components_, self.rank_, summary.squares == 0
        if constant.any():
            names = listing(table.labels[constant])
            warn(f"column {names} is constant, so it takes no part in the sources", DataWarning)
        deficient = f"the data have rank {rank}, so more sources than that are not identified"
        if k > rank:
            names = listing(self._component_names()[rank:])
            message = f"{deficient}: {names} only repeat the last one, and mix into nothing"
            warn(message, IdentificationWarning)
        elif self.n_components is None and rank < (~constant).sum():
            warn(f"{deficient}: n_components_ is {rank}", IdentificationWarning)
        if not self.whiten and summary.scatter is not None:
            second = summary.scatter / summary.n_rows + np.outer(summary.mean, summary.mean)
            if np.abs(second - np.eye(k)).max() > 0.05 + 5 / np.sqrt(summary.n_rows):
                message = "the rows are not white, as whiten=False assumes: the sources stay mixed"
                warn(message, DataWarning)
            if self.n_components not in (None, k):
                warn(f"whiten=False gives a source for each of the {k} columns", DataWarning)


def _in_large_blocks(table: Table) -> Table:
    """An iteration does so little to a cell that narrow rows need longer blocks than EM's."""
    if not isinstance(rows := table.rows, ArrayRows) or table.n_columns >= 64:
        return table
    return replace(
        table, rows=ArrayRows.of(rows.array, BLOCK_CELLS // table.n_columns, rows.may_keep)
    )


def _is_single(table: Table) -> bool:
    return table.values is not None and table.values.dtype == np.float32


def _subtract(mean: Array, dtype: Any, raw: Array) -> Array:
    return np.subtract(raw, mean, out=np.empty(raw.shape, dtype), casting="same_kind")


def _project(mean: Array, forward: Array, dtype: Any, raw: Array) -> Array:
    return ((raw - mean) @ forward.T).astype(dtype, copy=False)
