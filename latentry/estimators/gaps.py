"""Multiple imputation and anomaly scores for every linear model."""

from dataclasses import replace
from typing import Any

import numpy as np

from latentry.core import Array, Block, Linear, Settings
from latentry.data.rows import ArrayRows, block_rows
from latentry.data.threads import in_parallel, single_threaded
from latentry.estimators.anomalies import Anomalies
from latentry.estimators.base import check_count
from latentry.estimators.fitting import Fitted
from latentry.inference import em
from latentry.inference.closed_form.gaussian import Gaussian
from latentry.inference.imputation import bootstrap

# A refit stops when it has about this many nats to gain; a draw's own noise is half a nat for
# each parameter.
REFIT_NATS, REFIT_NATS_A_COLUMN, REFIT_STEPS = 0.01, 0.005, 30
N_TYPICAL = 4000


class Gaps(Anomalies, Fitted):
    def impute_multiple(
        self, X: Any, m: int = 20, random_state: Any = None, **side: Any
    ) -> list[Any]:
        """``m`` copies of ``X`` with their gaps drawn at random, for `latentry.pool`.

        For each copy the model is refitted to a bootstrap sample, so the copies differ by what is
        unknown of the parameters too. The seed defaults to the estimator's.
        """
        check_count("m", m)
        table, form = self._table(X, **side), self._form()
        raw = self._dense(table)
        extra = self.scaling_.block(table.rows.sample(len(raw))).extra
        rows = self._modelled(raw)
        fitted = bootstrap.were_fitted(rows, self.n_samples_)
        blocks = self._split(rows, extra).blocks or ()

        def draw(rng: np.random.Generator) -> Any:
            if fitted:
                chosen = bootstrap.resample(rows == rows, rng)
                params = self._refitted(rows[chosen], None if extra is None else extra[chosen])
            else:  # simulated rows have no labels, so the prior stays as it is
                n_rows = min(self.n_samples_, bootstrap.MOST_SIMULATED)
                new = self._refitted(self._simulated_rows(n_rows, rng), None)
                params = replace(
                    self.params_, loadings=new.loadings, mean=new.mean, noise=new.noise
                )
            latents = np.hstack([form.infer(params, block).draw(rng) for block in blocks])
            values = np.where(rows == rows, rows, _rows_from(params, latents.T, rng))
            return table.like_source(np.where(raw == raw, raw, self.scaling_.restore(values)))

        with single_threaded():
            return list(in_parallel(draw, bootstrap.streams(m, random_state, self.random_state)))

    def _refitted(self, sample: Array, extra: Array | None) -> Any:
        nats = REFIT_NATS + REFIT_NATS_A_COLUMN * sample.shape[1]
        settings = Settings(REFIT_STEPS, nats / len(sample))
        params = em.climb(self._form(), self._split(sample, extra), self.params_, settings).params
        # Maximum likelihood understates each noise, by what the column's regression fits of it.
        counts = (sample == sample).sum(axis=0)
        spare = np.maximum(counts - self.n_components_ - 1, counts / 2)
        return replace(params, noise=params.noise * counts / spare)

    def _split(self, rows: Array, extra: Array | None) -> ArrayRows:
        n_columns = rows.shape[1]

        def block(part: Array) -> Block:
            observed = part[:, :n_columns] == part[:, :n_columns]
            side = None if extra is None else part[:, n_columns:]
            values = np.where(observed, part[:, :n_columns], 0)
            return Block(values, None if observed.all() else observed, side)

        joined = rows if extra is None else np.hstack([rows, extra])
        return ArrayRows.of(joined, block_rows(max(self._width, n_columns))).apply(block, True)

    def _simulated_rows(self, n_rows: int, rng: np.random.Generator) -> Array:
        return _rows_from(self.params_, self._form().draw_latents(self.params_, n_rows, rng), rng)

    def _modelled(self, raw: Array) -> Array:
        return bootstrap.standardised(self.scaling_, raw)

    def _as_gaussian(self) -> Linear:
        form, params = self._form(), self.params_
        if isinstance(form, Gaussian):
            return params
        latents = form.draw_latents(params, 10 * N_TYPICAL, np.random.default_rng(0))
        spectrum, axes = np.linalg.eigh(np.atleast_2d(np.cov(latents.T)))
        loadings = params.loadings @ (axes * np.sqrt(np.maximum(spectrum, 0)))
        return Linear(loadings, params.mean + params.loadings @ latents.mean(axis=0), params.noise)

    def _typical_rows(self, like: Array) -> Array | None:
        if isinstance(self._form(), Gaussian):
            return None
        rng = np.random.default_rng(1)
        gaps = np.isnan(like[rng.integers(len(like), size=N_TYPICAL)])
        return np.where(gaps, np.nan, self._simulated_rows(N_TYPICAL, rng))


def _rows_from(params: Linear, latents: Array, rng: np.random.Generator) -> Array:
    noise = np.sqrt(params.noise) * rng.standard_normal((len(latents), len(params.mean)))
    return latents @ params.loadings.T + params.mean + noise
