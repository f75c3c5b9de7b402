"""Robust PCA."""

from typing import Any, Self

import numpy as np
import pandas as pd

from latentry.core import Array, ConvergenceWarning, IdentificationWarning, warn
from latentry.data.tables import as_table
from latentry.data.threads import single_threaded
from latentry.estimators.base import Transformer, check_choice, check_count, check_number
from latentry.estimators.columns import check_training_rows
from latentry.methods import robust
from latentry.methods.pursuit import typical_size


class RobustPCA(Transformer):
    """A low-rank matrix plus sparse gross errors, by principal component pursuit.

    It minimises ``|L|_* + lam |S|_1`` with ``L + S = X`` in the observed cells. NaN marks a
    missing cell. The columns should be in comparable units.

    Parameters
    ----------
    n_components : int or None
        How many principal components of the low-rank part to report; None is all of them. It
        does not change the split.
    lam : float, "cv" or None
        A larger one empties ``sparse_``, and a smaller one ``low_rank_``. None is
        ``1 / sqrt(max(N, D) p)``, with ``p`` the observed share; a split with no higher rank and
        fewer errors then replaces the minimiser, if one is found near it. ``"cv"`` takes the
        value that best predicts hidden cells.
    noise : float, "auto" or None
        The standard deviation of dense noise in every cell, which ``"auto"`` estimates. None
        is zero, unless ``lam`` is None too and the split then has errors in most cells: that
        shows dense noise, and it is estimated.
    tol : float
        The relative accuracy of the low-rank part.
    max_iter : int
    random_state : int, Generator or None

    Attributes
    ----------
    low_rank_, sparse_ : (N, D), of the kind that was fitted
        ``low_rank_`` fills the missing cells, and ``sparse_`` is zero there.
    components_, explained_variance_, mean_, scores_
        The PCA of ``low_rank_``.
    rank_ : int
        The rank of ``low_rank_`` about its mean.
    lam_, noise_ : float
        What was used.
    lam_search_ : DataFrame or None
        The median absolute error on hidden cells at each ``lam``.

    Examples
    --------
    >>> import latentry as lt, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> clean = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 100))
    >>> fit = lt.RobustPCA().fit(clean + 50 * (rng.random(clean.shape) < 0.05))
    >>> fit.rank_, np.allclose(fit.low_rank_, clean, atol=1e-4)
    (3, True)
    """

    _component_prefix = "PC"

    def __init__(
        self,
        n_components: int | None = None,
        *,
        lam: float | str | None = None,
        noise: float | str | None = None,
        tol: float = 1e-7,
        max_iter: int = 1000,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.lam = lam
        self.noise = noise
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Split ``X``. ``y`` is ignored."""
        table = as_table(X)
        self._check_arguments()
        values, rng = self._dense(table), np.random.default_rng(self.random_state)
        check_training_rows(values, table)
        offset = robust.large_offset(values)
        if offset.any():
            values = values - offset
        noise = None if isinstance(self.noise, str) else float(self.noise or 0)
        with single_threaded():
            lam, self.lam_search_ = self._lam(values, noise, rng)
            split = robust.decompose(values, lam, noise, rng, self.tol, self.max_iter)
            if self.noise is None and self.lam is None and robust.is_dense(values, split):
                split = robust.decompose(values, lam, None, rng, self.tol, self.max_iter)
            split = robust.with_empty_rows_at_mean(split, values)
            mean, centred = split.factors.about_mean(self.tol)
        self.lam_, self.noise_ = lam or robust.default_lam(values), float(split.noise)
        self.low_rank_ = table.like_source(
            split.low_rank + offset if offset.any() else split.low_rank
        )
        self.sparse_ = table.like_source(split.sparse)
        self.mean_, self.basis_, self.rank_ = mean + offset, centred.basis, centred.rank
        self.n_components_ = int(self.n_components or centred.rank)
        self.scores_ = self._fitting(centred.scores)
        self.components_ = self._fitting(centred.basis).T
        self.variances_ = centred.singular_values**2 / (len(values) - 1)
        self.explained_variance_ = self._fitting(self.variances_)
        self.residual_ = robust.usual_residual(values, split)
        self.n_iter_, self.converged_ = split.factors.n_iter, split.factors.converged
        self._note_columns(table)
        if self.rank_ < max(self.n_components_, 1):
            message = f"the low-rank part has rank {self.rank_} about its mean"
            warn(f"{message}, so any further components are zero", IdentificationWarning)
        if not self.converged_:
            message = f"RobustPCA had not converged after {self.n_iter_} iterations"
            warn(f"{message}; raise max_iter", ConvergenceWarning)
        return self

    def transform(self, X: Any) -> Array:
        """Scores by robust regression, which passes over missing cells and gross errors."""
        return self._fitting(self._scores(self._dense(self._new_rows(X))))

    def inverse_transform(self, Z: Any) -> Array:
        """The clean rows for scores ``Z``."""
        return self._scores_in(Z) @ self.components_ + self.mean_

    def impute(self, X: Any) -> Any:
        """A copy of ``X`` with its missing cells on the low-rank part, and no other changed."""
        table = self._new_rows(X)
        values = self._dense(table).copy()
        missing = np.isnan(values)
        rows = missing.any(axis=1)
        values[missing] = (self._scores(values[rows]) @ self.basis_.T + self.mean_)[missing[rows]]
        return table.like_source(values)

    def _scores(self, values: Array) -> Array:
        """A component that is weak beside the residuals must not be stretched to fit them."""
        ridge = self.residual_**2 / self.variances_
        return robust.robust_scores(values - self.mean_, self.basis_, self.residual_, ridge)

    def _fitting(self, array: Array) -> Array:
        """``array`` with ``n_components_`` entries on its last axis: cut, or padded with zeros."""
        kept = array[..., : self.n_components_]
        lacking = np.zeros((*array.shape[:-1], self.n_components_ - kept.shape[-1]))
        return np.concatenate([kept, lacking], axis=-1)

    def _check_arguments(self) -> None:
        check_count("n_components", self.n_components, optional=True)
        if isinstance(self.lam, str):
            check_choice("lam", self.lam, ("cv",))
        elif self.lam is not None:
            check_number("lam", self.lam, 1e-100, 1e100)
        if isinstance(self.noise, str):
            check_choice("noise", self.noise, ("auto",))
        elif self.noise is not None:
            check_number("noise", self.noise, 0, 1e150)
        check_number("tol", self.tol, 0, 0.1)
        check_count("max_iter", self.max_iter)

    def _lam(
        self, values: Array, noise: float | None, rng: np.random.Generator
    ) -> tuple[float | None, pd.DataFrame | None]:
        if not isinstance(self.lam, str):
            return self.lam, None
        steps = np.arange(-3, 5) / 2
        lams = robust.default_lam(values) * 2**steps
        errors = robust.held_out_errors(values, lams, noise, rng, self.max_iter)
        # Where several recover the same matrix, the one nearest the default is safest.
        tied = errors <= errors.min() + 1e-6 * typical_size(values)
        best = np.argmin(np.where(tied, np.abs(steps), np.inf))
        chosen = float(lams[best]) if steps[best] else None
        return chosen, pd.DataFrame({"lam": lams, "error": errors})
