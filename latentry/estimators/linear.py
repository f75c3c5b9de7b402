"""The verbs of every model of the form ``x = W z + b + noise``."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from latentry.core import Array, Block, Elbo, Linear
from latentry.data.devices import beside, device_of, to_device, to_host
from latentry.data.limits import require_memory
from latentry.data.rows import ArrayRows, block_rows
from latentry.data.summary import zero_gaps
from latentry.data.tables import Table
from latentry.estimators.base import check_count, check_number
from latentry.estimators.bayesian import Bayesian
from latentry.estimators.gaps import Gaps
from latentry.estimators.streaming import Streaming
from latentry.inference.closed_form import linear

if TYPE_CHECKING:
    from latentry.models.program import Program


class LinearModel(Gaps, Streaming, Bayesian):
    """Keywords such as ``labels=`` pass through ``**side`` to the models that take them."""

    @property
    def components_(self) -> Array:
        """(K, D), in the data's units."""
        return self.scaling_.spread(self._reported_loadings().T)

    @property
    def loadings_(self) -> pd.DataFrame:
        """Columns by components, in the data's units."""
        return self._by_column(self.components_.T)

    @property
    def mean_(self) -> Array:
        return self.scaling_.restore(self.params_.mean)

    @property
    def noise_variance_(self) -> Array:
        """One for each column."""
        return self.scaling_.spread(self.params_.noise, 2)

    def get_covariance(self) -> Array:
        """The (D, D) covariance of the columns under the model."""
        self._check_fitted()
        way_out = "use loadings_ and noise_variance_, which are its factors"
        require_memory(3 * self.n_features_in_**2, "the covariance matrix", way_out)
        loadings, scaling = self.params_.loadings, self.scaling_
        matrix = loadings @ self._latent_covariance() @ loadings.T + np.diag(self.params_.noise)
        return scaling.spread(scaling.spread(matrix).T)

    def transform(self, X: Any, **side: Any) -> Array:
        """The posterior mean of each row's latents, given its observed cells."""
        return self._transform(self._table(X, **side))

    def inverse_transform(self, Z: Any) -> Array:
        """The expected rows for latents ``Z``."""
        return self._scores_in(Z) @ self.components_ + self.scaling_.restore(self.params_.mean)

    def score_samples(self, X: Any, **side: Any) -> Array:
        """Each row's log-likelihood over its observed cells; its ELBO if ``q`` is inexact."""
        return self.elbo(X, per_row=True, **side).total

    def score(self, X: Any, y: Any = None, **side: Any) -> float:
        """The mean of `score_samples`."""
        return float(self.score_samples(X, **side).mean())

    def elbo(self, X: Any, per_row: bool = False, **side: Any) -> Elbo:
        """T1, T2, T3 and their sum in nats: over all rows, or as an array each."""
        terms = self._map(self._table(X, **side), self._row_terms, 3).T
        return Elbo.of(*(terms if per_row else np.asarray(terms.sum(axis=1)).tolist()))

    def impute(self, X: Any, **side: Any) -> Any:
        """A copy of ``X`` with each missing cell at its expected value."""
        return self._filled(self._table(X, **side), 0.0)

    def impute_interval(self, X: Any, level: float = 0.9, **side: Any) -> tuple[Any, Any]:
        """Copies of ``X`` with each missing cell at its lower and at its upper limit."""
        check_number("level", level, 1e-9, 1 - 1e-12)
        table, reach = self._table(X, **side), float(ndtri((1 + level) / 2))
        return self._filled(table, -reach), self._filled(table, reach)

    def sample(self, n: int = 1, random_state: Any = None) -> Any:
        """``n`` new rows; a frame if the fit was to one. The seed defaults to the estimator's."""
        self._check_fitted()
        check_count("n", n)
        require_memory(n * self.n_features_in_, f"a sample of {n:,} rows", "draw it in parts")
        rng = np.random.default_rng(self.random_state if random_state is None else random_state)
        params, seed = self.params_, int(rng.integers(2**63))

        def draw(numbers: Array) -> Array:
            rng = np.random.default_rng([seed, numbers[0]])
            values = rng.standard_normal((len(numbers), len(params.noise))) * np.sqrt(params.noise)
            values += self._form().draw_latents(params, len(numbers), rng) @ params.loadings.T
            return self.scaling_.restore(values + params.mean)

        width = self.n_features_in_
        values = ArrayRows.of(np.arange(n), block_rows(width)).map(draw, width)
        return (
            values
            if self.columns_ is None
            else pd.DataFrame(values, None, self.columns_, copy=False)
        )

    def model(self, X: Any, subsample: Any = None, **side: Any) -> Any:
        """The Pyro model at the fitted values: the sites ``z`` and ``x``, in the plate ``rows``.

        ``subsample`` holds the row indices of a minibatch; give the guide the same ones.
        """
        return self._program().model(*self._pair_arguments(X, subsample, side))

    def guide(self, X: Any, subsample: Any = None, **side: Any) -> Any:
        """The Pyro guide that goes with `model`."""
        return self._program().guide(*self._pair_arguments(X, subsample, side))

    def _reported_loadings(self) -> Array:
        """Standardised loadings in the basis of `_scores`."""
        return self.params_.loadings

    def _transform(self, table: Table) -> Array:
        return self._map(table, self._scores, self.n_components_)

    def _scores(self, raw: Array, block: Any, q: Any) -> Array:
        return q.mean.T

    def _latent_covariance(self) -> Array:
        return np.eye(self.n_components_)

    def _by_column(self, values: Array) -> pd.DataFrame:
        return pd.DataFrame(values, index=self._labels, columns=self._component_names())

    def _map(
        self, table: Table, function: Callable[[Array, Block, Any], Array], width: int
    ) -> Array:
        """Stack ``function(raw rows, their block, their q)``."""
        return table.map(
            partial(self._visit, device_of(table.source, self.device), function), width
        )

    def _visit(self, device: Any, function: Callable[..., Array], raw: Array) -> Array:
        block, infer = self.scaling_.block(raw), self._form().infer
        if device is None:
            return function(raw, block, infer(self.params_, block))
        return function(raw, block, to_host(beside(infer, self.params_, to_device(block, device))))

    def _row_terms(self, raw: Array, block: Block, q: Any) -> Array:
        terms = np.empty((len(raw), 3))
        terms[:, 0] = linear.row_t1(self.params_, block, q) - self.scaling_.log_volume(
            block.observed
        )
        terms[:, 1], terms[:, 2] = self._form().latent_terms(self.params_, block, q)
        return terms

    def _filled(self, table: Table, reach: float) -> Any:
        return table.like_source(self._map(table, partial(self._fill, reach), table.n_columns))

    def _fill(self, reach: float, raw: Array, block: Block, q: Any) -> Array:
        """Missing cells at ``reach`` standard deviations above their means."""
        scaling, raw = self.scaling_, raw[:, : self.n_features_in_]
        guess, missing = linear.predicted_mean(self.params_, q), np.isnan(raw)
        if len(scaling.kept) < self.n_features_in_:  # a copy is known wherever its twin is
            unknown = np.zeros(guess.shape, bool) if block.observed is None else ~block.observed
            guess = np.where(unknown, guess, block.values)
        else:
            unknown = missing
        guess = scaling.restore(guess)
        if reach:
            variance = linear.predicted_variance(self.params_, q) * unknown
            guess += reach * np.sqrt(scaling.spread(variance, 2))
        return zero_gaps(guess, missing) + zero_gaps(raw.astype(np.float64), ~missing)

    def _free(self, program: Program, params: Any, data: Block) -> dict[str, Any]:
        """``params``, and the closed form's ``q`` under them, as the pair's free values."""
        q = None if program.exact_guide else self._form().infer(params, to_host(data))
        return program.free(to_device(params, "cpu"), data, to_device(q, "cpu"))

    def _pair_arguments(
        self, X: Any, subsample: Any, side: dict[str, Any]
    ) -> tuple[Any, Block, Any]:
        """The pair's arguments in the data's units, over the modelled columns."""
        import torch

        table, program, scaling = self._table(X, **side), self._program(), self.scaling_
        data = self._tensors(table)
        params: Linear = program.bind(self._free(program, self.params_, data))
        center, scale = to_device(
            (scaling.center[scaling.kept], scaling.scale[scaling.kept]), "cpu"
        )
        params = replace(
            params,
            loadings=params.loadings * scale[:, None],
            mean=params.mean * scale + center,
            noise=params.noise * scale**2,
        )
        rows = None if subsample is None else torch.as_tensor(subsample)
        return params, replace(data, values=data.values * scale + center), rows
