"""Rotation, standard errors and tests of fit for PPCA and factor analysis."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from latentry.core import Array, Block, IdentificationWarning, Rows, Run, listing, warn
from latentry.data.summary import Summary
from latentry.data.tables import Table
from latentry.data.threads import single_threaded
from latentry.estimators.base import check_choice
from latentry.estimators.gaussian import HEYWOOD, GaussianModel, standardized
from latentry.estimators.rotated import Rotated
from latentry.estimators.summary import FitSummary, summarize
from latentry.inference import information, statistics
from latentry.inference.closed_form import packed
from latentry.inference.saturated import saturated_fit
from latentry.methods.rotation import factor_correlation

# Where no covariance matrix can stand for the rows, a table of up to this many cells is kept.
KEPT_CELLS = 2_000_000


class FactorModel(Rotated, GaussianModel):
    """Statistics refer to the training rows. A method that needs them and lacks them asks for
    ``X``: they are kept only in memory, never saved or pickled, and only for a small table."""

    scores: str
    _covariance: Array | None = None  # of the standardised columns, where none has gaps
    _rows: Array | None = None

    @property
    def n_parameters_(self) -> int:
        """The free loadings, noise variances and means."""
        n_columns, groups = len(self.scaling_.kept), self._noise_groups()
        n_noises = n_columns if groups is None else len(np.unique(groups))
        return (
            statistics.n_covariance_parameters(n_columns, self.n_components_, n_noises) + n_columns
        )

    def loadings_se(self, X: Any = None, *, standardized: bool = False) -> pd.DataFrame:
        """Standard errors of ``loadings_``, or of ``standardized_loadings_``.

        They come from the delta method through the rotation, with the expected information for
        complete rows and the observed information where cells are missing. ``X`` is the training
        data, needed only for a fit with missing cells that was loaded, or was large.
        """
        raw, standard, _ = self._errors(X)
        return self._error_table(standard if standardized else raw, power=0 if standardized else 1)

    def factor_correlation_se(self, X: Any = None) -> pd.DataFrame:
        """Standard errors of ``factor_correlation_``; see `loadings_se`."""
        return pd.DataFrame(self._errors(X)[2], *[self._component_names()] * 2)

    def fit_statistics(self, X: Any = None) -> pd.Series:
        """The chi-square test against an unrestricted covariance, and the usual fit indices.

        The definitions are lavaan's. ``rmsea_ci_lower`` and ``rmsea_ci_upper`` bound a 90%
        interval. ``npar``, ``aic`` and ``bic`` count the means only where cells are missing.
        ``X`` is as for `loadings_se`.
        """
        return self._statistics(self._sample(X))

    def summary(self, X: Any = None) -> FitSummary:
        """Loadings with their errors, factor correlations and fit, for a terminal or a notebook."""
        self._check_fitted()
        if X is not None:
            self._training_blocks(X)
        return summarize(self, X)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_rows"}

    def _check_arguments(self) -> None:
        super()._check_arguments()
        self._check_rotation()
        check_choice("scores", self.scores, ("regression", "bartlett"))

    def _keep(self, run: Run, table: Table, summary: Summary) -> None:
        super()._keep(run, table, summary)
        self._solve_rotation()
        self._counts, self._covariance, self._rows = summary.counts, None, None
        if summary.scatter is not None:
            self._covariance = self.scaling_.scatter(summary).matrix / summary.n_rows
        elif table.values is not None and table.values.size <= KEPT_CELLS:
            useful = not summary.complete or summary.n_rows > table.n_columns
            self._rows = np.array(table.values) if useful else None

    def _unrotated(self) -> tuple[Array, Array]:
        scaling = self.scaling_
        loadings = standardized(self.params_)[scaling.source] * np.sign(scaling.scale)[:, None]
        return loadings, scaling.kept

    def _reported_loadings(self) -> Array:
        return self._turned(self.params_.loadings)

    def _scores(self, raw: Array, block: Block, q: Any) -> Array:
        scores = q.mean.T
        if self.scores == "bartlett":
            # The posterior mean is Bartlett's estimate shrunk by I - C. In a direction on which a
            # row's cells say nothing, the score stays at zero.
            shrinkage = np.eye(self.n_components_) - np.moveaxis(packed.unpack(q.covariance), -1, 0)
            values, vectors = np.linalg.eigh(shrinkage)
            gain = np.divide(1, values, out=np.zeros_like(values), where=values > 1e-8)
            scores = ((scores[:, None] @ vectors * gain[:, None]) @ vectors.mT)[:, 0]
        return self._turned_scores(scores)

    @property
    def _complete(self) -> bool:
        return bool(self._counts[self.scaling_.kept].min() == self.n_samples_)

    @property
    def _counted_parameters(self) -> int:
        """As lavaan counts them: the means of complete columns are the sample's own."""
        return self.n_parameters_ - len(self.scaling_.kept) * self._complete

    def _training_blocks(self, X: Any) -> Rows:
        if X is None and self._rows is None:
            raise ValueError("this fit does not hold its rows; pass the data that it was fitted to")
        table = self._table(self._rows if X is None else X)
        summary, scaling = table.summary(), self.scaling_
        shift = np.abs(summary.mean - scaling.center) - 1e-12 * np.abs(scaling.center)
        if (summary.counts != self._counts).any() or (shift > 1e-6 * np.abs(scaling.scale)).any():
            raise ValueError("X is not the data that this model was fitted to")
        return table.rows.apply(scaling.block, keep=True)

    def _sample(self, X: Any) -> statistics.SampleMoments:
        self._check_fitted()
        n_rows, n_columns = self.n_samples_, len(self.scaling_.kept)
        statistics.check_shape(n_rows, n_columns)
        if X is None and self._covariance is not None:
            return statistics.SampleMoments.of_complete(n_rows, self._covariance)
        return saturated_fit(self._training_blocks(X), self.params_)

    def _statistics(self, sample: statistics.SampleMoments) -> pd.Series:
        kept, total = self.scaling_.kept, self.log_likelihood_
        standard = total + self.scaling_.log_volume(self._counts[kept])
        found = statistics.fit_statistics(
            self.params_, standard, self.n_parameters_ - len(kept), sample
        )
        criteria = statistics.information_criteria(total, self._counted_parameters, self.n_samples_)
        more = {"npar": self._counted_parameters, "log_likelihood": total, "n_obs": self.n_samples_}
        return pd.Series({**found, **criteria, **more}, dtype=float, name=type(self).__name__)

    def _errors(self, X: Any) -> list[Array]:
        """Of the modelled columns' loadings, plain and standardised, and of the correlations."""
        self._check_fitted()
        params, groups = self.params_, self._noise_groups()
        n_columns, k = params.loadings.shape
        information.check_size(n_columns, k)
        rows = None if self._complete and X is None else self._training_blocks(X)
        groups = np.arange(n_columns) if groups is None else groups
        at_zero = (
            params.noise < HEYWOOD if self._noise_groups() is None else np.zeros(n_columns, bool)
        )
        noises = (np.unique(groups[~at_zero])[:, None] == groups) * params.noise
        with single_threaded():
            if rows is None or self._complete:
                matrix = information.expected_information(params, self.n_samples_)
            else:
                matrix = rows.sweep(partial(information.observed_information, params))
            try:
                errors = information.standard_errors(self._estimates(), params, matrix, noises)
            except np.linalg.LinAlgError:
                raise ValueError(
                    f"the data do not determine {k} components, so the loadings have no "
                    "standard errors; use fewer"
                ) from None
        if at_zero.any():
            names = listing(self._labels[column] for column in self.scaling_.kept[at_zero])
            message = f"the standard errors take the zero noise of column {names} as known"
            warn(message, IdentificationWarning)
        return np.split(errors, [n_columns, 2 * n_columns])

    def _estimates(self) -> Callable[[Array, Array], Array]:
        """What `_errors` describes, as a function of stacks of parameters near the fitted ones."""
        rotation, fitted = self._rotation, self.params_
        if rotation is not None:
            tangent = rotation.tangent(standardized(fitted), self.rotation_matrix_)

        def estimates(loadings: Array, noise: Array) -> Array:
            standard = loadings / np.sqrt((loadings**2).sum(axis=-1) + noise)[..., None]
            matrix = _to_principal_axes(loadings, noise) if rotation is None else tangent(standard)
            phi = factor_correlation(matrix) * (1 - np.eye(self.n_components_))
            phi *= rotation is not None and rotation.is_oblique
            return np.concatenate([loadings @ matrix, standard @ matrix, phi], axis=1)

        return estimates

    def _error_table(self, errors: Array, power: int) -> pd.DataFrame:
        spread = np.abs(self.scaling_.spread(errors.T, power)) * (self.scaling_.scale != 0)
        return self._table_of(spread.T)


def _to_principal_axes(loadings: Array, noise: Array) -> Array:
    """The turn that makes ``W' Psi^-1 W`` diagonal again, to first order."""
    gram = loadings.mT @ (loadings / noise[..., None])
    identity, sizes = np.eye(gram.shape[-1]), np.diagonal(gram, axis1=-2, axis2=-1)
    gaps = sizes[..., None, :] - sizes[..., None] + identity
    if not gaps.all():
        raise np.linalg.LinAlgError("two components are equally strong")
    return identity + (1 - identity) * gram / gaps
