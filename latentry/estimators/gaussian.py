"""What PPCA and factor analysis share."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from latentry.core import (
    NOISE_FLOOR,
    Array,
    IdentificationWarning,
    Linear,
    Rows,
    Run,
    listing,
    warn,
)
from latentry.data.devices import device_of
from latentry.data.rows import OneBlock
from latentry.data.summary import Summary
from latentry.data.tables import Table
from latentry.estimators.gaussian_posterior import GaussianPosterior
from latentry.estimators.linear import LinearModel
from latentry.inference.closed_form.gaussian import Gaussian, principal_axes, unit_responses

if TYPE_CHECKING:
    from latentry.models.program import Program

# Forming X'X pays while it costs no more than a few passes over the rows.
SCATTER_COLUMNS = 512
# A noise below this share of a column's variance counts as zero.
HEYWOOD = 1e-4


class GaussianModel(GaussianPosterior, LinearModel):
    @abstractmethod
    def _noise_groups(self) -> Array | None:
        """A number for each modelled column, equal where they share a noise; None if none do."""

    def _form(self) -> Gaussian:
        return Gaussian(self.n_components_, self._noise_groups(), textbook=not self.accelerate)

    def _program(self) -> Program:
        from latentry.models.gaussian import GaussianProgram

        return GaussianProgram(self._noise_groups())

    def _summary(self, table: Table) -> Summary:
        most = min(SCATTER_COLUMNS, max(table.rows.n_rows, 100))
        return table.summary(scatter=table.n_columns <= most and self.device is None)

    def _training_rows(self, table: Table, summary: Summary) -> Rows:
        if summary.scatter is None:
            return super()._training_rows(table, summary)
        return OneBlock(self.scaling_.scatter(summary), summary.n_rows)

    def _transform(self, table: Table) -> Array:
        """The scores of a complete row are linear in it, and so need no E-step."""
        if device_of(table.source, self.device) is not None:
            return super()._transform(table)
        scaling, weights = self.scaling_, np.zeros((table.n_columns, self.n_components_))
        weights[scaling.kept] = self._scores(None, None, unit_responses(self.params_))
        weights[scaling.kept] /= scaling.scale[scaling.kept, None]
        with_gaps = partial(self._visit, None, self._scores)
        return table.project(self.mean_, scaling.scale, weights, with_gaps)

    def _finish(self, run: Run, table: Table) -> Linear:
        params = principal_axes(run.params)
        self._warn_if_unidentified(params, table.labels[self.scaling_.kept])
        return self._in_order(params)

    def _in_order(self, params: Linear) -> Linear:
        """Standardised loadings get positive column sums."""
        sums = standardized(params).sum(axis=0)
        return replace(params, loadings=params.loadings * np.where(sums < 0, -1, 1))

    def _warn_if_unidentified(self, params: Linear, labels: Any) -> None:
        (n_columns, k), groups = params.loadings.shape, self._noise_groups()
        n_noises = n_columns if groups is None else len(np.unique(groups))
        spare = max(n_columns - k, 0)
        if spare * (spare + 1) // 2 < n_noises or k >= self.n_samples_ - 1:
            size = f"{self.n_samples_} rows and {n_columns} columns"
            warn(f"{size} cannot identify {k} components; use fewer", IdentificationWarning)
        elif self.n_samples_ < n_columns:
            size = f"fewer rows ({self.n_samples_}) than columns ({n_columns})"
            warn(f"there are {size}, so the loadings are poorly determined", IdentificationWarning)
        exact = params.noise < (HEYWOOD if groups is None else 2 * NOISE_FLOOR)
        if exact.any():
            warn(
                f"the noise of column {listing(labels[exact])} goes to zero (a Heywood case): "
                "the components reproduce it exactly",
                IdentificationWarning,
            )


def standardized(params: Linear) -> Array:
    """The loadings over each column's standard deviation under the model."""
    return params.loadings / np.sqrt((params.loadings**2).sum(axis=1) + params.noise)[:, None]
