"""A factor model of low rank, for tables with few rows or few observed cells for their width."""

from dataclasses import dataclass

import numpy as np

from latentry.core import Array, Block, Linear, Rows, Settings, stored
from latentry.data.rows import ArrayRows, block_rows
from latentry.inference import em
from latentry.inference.closed_form import linear, packed
from latentry.inference.closed_form.shrunk import Shrunk, ShrunkGaussian

# Turns a tolerance in sampling variances into nats for each column.
NATS_PER_COLUMN = 2.0


@stored("factors")
@dataclass(frozen=True)
class Factors:
    """It has the verbs of a `Mixture`."""

    params: Shrunk

    @classmethod
    def start(cls, rows: Array, n_components: int, rng: np.random.Generator) -> Factors:
        return cls(ShrunkGaussian(n_components).initialize(_blocks(rows, n_components), rng))

    def refit(
        self, rows: Array, most: int, tol: float = 0.0, enough: float = np.inf
    ) -> tuple[Factors, int, bool]:
        settings = Settings(most, NATS_PER_COLUMN * tol * rows.shape[1] / min(len(rows), enough))
        blocks = _blocks(rows, self._form.n_components, keep=True)
        run = em.climb(self._form, blocks, self.params, settings)
        return Factors(_pruned(run.params)), len(run.history), run.converged

    def moments(self, rows: Array) -> tuple[Array, Array]:
        def visit(block: Block) -> list[Array]:
            q = self._form.infer(self.params, block)
            energies = q.mean**2 + packed.diagonal(q.covariance)
            variance = linear.predicted_variance(self.params, q) + energies.T @ self.params.doubt.T
            both, seen = np.stack([linear.predicted_mean(self.params, q), variance]), block.observed
            return [both[:, ~np.asarray(seen)]]

        mean, variance = np.hstack(_blocks(rows, self._form.n_components).sweep(visit))
        return mean, variance

    def draw(self, rows: Array, spread: float, rng: np.random.Generator) -> Array:
        """A row from the model, moved by the expected effect of making it agree with the data."""
        invented = spread * (self.sample(len(rows), rng) - self.params.mean)
        return self.moments(rows - invented)[0] + invented[rows != rows]

    def sample(self, n_rows: int, rng: np.random.Generator) -> Array:
        params = self.as_factors()
        latents = rng.standard_normal((n_rows, self._form.n_components))
        noise = np.sqrt(params.noise) * rng.standard_normal((n_rows, len(params.mean)))
        return latents @ params.loadings.T + params.mean + noise

    def as_factors(self) -> Linear:
        params = self.params
        return Linear(params.loadings, params.mean, params.noise + params.doubt.sum(axis=1))

    @property
    def _form(self) -> ShrunkGaussian:
        return ShrunkGaussian(self.params.loadings.shape[1])


def _pruned(params: Shrunk) -> Shrunk:
    """Without the factors that have died, which would only cost time."""
    strength = (params.loadings**2).sum(axis=0) / params.doubt.sum(axis=0)
    alive = strength >= min(1e-3, strength.max())
    return Shrunk(params.loadings[:, alive], params.mean, params.noise, params.doubt[:, alive])


def _block(rows: Array) -> Block:
    return Block(np.nan_to_num(rows), rows == rows)


def _blocks(rows: Array, n_components: int, keep: bool = False) -> Rows:
    size = block_rows(max(n_components**2 // 2, rows.shape[1]))
    return ArrayRows.of(rows, size).apply(_block, keep)
