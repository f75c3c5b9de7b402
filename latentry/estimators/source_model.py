"""What the probabilistic models with independent sources share."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np

from latentry.core import NOISE_FLOOR, Array, IdentificationWarning, Run, Settings, listing, warn
from latentry.data.scaling import Scaling
from latentry.data.summary import Summary
from latentry.data.tables import Table
from latentry.estimators.linear import LinearModel
from latentry.estimators.separation import Separator, in_order
from latentry.inference import em
from latentry.inference.closed_form.sources import Sources

if TYPE_CHECKING:
    from latentry.models.program import Program


class SourceModel(Separator, LinearModel):
    @abstractmethod
    def _program(self, minibatch: bool = False) -> Program: ...

    @abstractmethod
    def _warn_if_unidentified(self, params: Sources, table: Table) -> None: ...

    @property
    def prior_(self) -> Any:
        """The sources' prior, with any shapes that were learned."""
        return self.params_.prior

    @property
    def mixing_(self) -> Array:
        """(D, K), in the data's units."""
        return self.components_.T

    @property
    def n_parameters_(self) -> int:
        """Free parameters, means included."""
        params, groups = self.params_, self._noise_groups()
        n_noises = len(params.noise) if groups is None else 1
        return params.loadings.size + len(params.mean) + n_noises + params.prior.n_parameters

    def _scaling(self, summary: Summary, table: Table) -> Scaling:
        return Scaling.of(summary).merging_copies(summary, table.rows)

    def _svi(
        self, table: Table, settings: Settings, rng: np.random.Generator, batch_size: int | None
    ) -> Run:
        """As the guide has values for each row, they start from the closed form's ``q``."""
        from latentry.inference import svi

        start, data = (
            self._svi_start(table.rows.apply(self.scaling_.block), rng),
            self._tensors(table),
        )
        program = self._program(batch_size is not None and batch_size < len(data.values))
        return svi.fit(program, self._free(program, start, data), data, settings, rng, batch_size)

    def _finish(self, run: Run, table: Table) -> Sources:
        params: Sources = run.params
        statistics = (
            run.statistics or em.evaluate(self._form(), self._blocks(table), params).statistics
        )
        second = statistics.moments.latent / statistics.moments.n_rows
        sd = np.sqrt(second.diagonal()[:-1] - second[:-1, -1] ** 2)
        shift, scaling = params.prior.center, self.scaling_
        loadings = params.loadings * sd
        order, signs = in_order((scaling.spread(loadings.T, 0) * np.sign(scaling.scale)).T)
        params = Sources(
            loadings[:, order] * signs,
            params.mean + params.loadings @ shift,
            params.noise,
            params.prior.moved(order, shift, signs / sd[order]),
        )
        self._warn_if_unidentified(params, table)
        exact = params.noise < 3 * NOISE_FLOOR
        if exact.any() and self.n_components_ < len(exact):
            names = listing(table.labels[scaling.kept[exact]])
            warn(
                f"the noise of column {names} is not identified: it goes to zero, as the sources "
                "reproduce the column exactly",
                IdentificationWarning,
            )
        return params
