"""Variational EM for sparse ratings, with a Gaussian ``q`` for every row and every column.

The model is `bilinear`'s. It equals the usual one, with learned means and covariances in the
priors, in coordinates that stay well conditioned when the data switch a component off.
The E-step solves the rows. The columns' ``q`` travels with the parameters, as loadings would.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy import linalg

from latentry.core import NOISE_FLOOR, Additive, Array, Elbo, Rows
from latentry.data.ratings import RatingBlock
from latentry.inference.closed_form import packed
from latentry.inference.closed_form.bilinear import (
    Axes,
    Expected,
    Gaussians,
    best_prior,
    free_entries,
    log_prior,
)
from latentry.inference.closed_form.growing import GrowingForm
from latentry.inference.closed_form.linear import LOG_2PI, Normal
from latentry.inference.closed_form.spectrum import DAMPING, standing_out

# The fewest directions that a round looks at, and how far above noise the best must stand.
PROBES = 15
CLEAR = 1.2
# A component can last only if its variance is over noise / sqrt(ratings). At this share of that,
# it goes with no loss of ELBO.
DEAD = 0.01


@dataclass(frozen=True)
class Factors:
    coupling: Array
    noise: float
    columns: Gaussians

    @property
    def rank(self) -> int:
        return self.columns.rank

    @cached_property
    def seen_by_rows(self) -> Expected:
        return self.columns.expected().through(self.coupling)


@dataclass(frozen=True)
class Sums(Additive):
    n_ratings: int
    squares: float
    by_column: Expected  # of the rows that rate it
    scatter: Array  # of the rows
    entropy: float


@dataclass(frozen=True)
class RatingsForm(GrowingForm):
    most: int  # components
    counts: Array  # of each column's ratings
    known: Array  # (E, columns), their features
    row_features: int

    def initialize(self, rows: Rows, rng: np.random.Generator) -> Factors:
        """Biases alone, roughly fitted."""
        coupling = np.zeros((1 + self.row_features, 1 + len(self.known)))
        coupling[0, -1] = coupling[-1, 0] = 0.4
        params = Factors(coupling, 0.7, Gaussians.prior(0, self.known))
        for _ in range(3):
            params = self.m_step(params, rows.carry(partial(self.e_step, params), None)[1])
        return params

    def widened(self, params: Factors, rows: Rows, rng: np.random.Generator) -> Factors | None:
        """New components lie along the leading singular vectors of the residuals."""
        room = min(self.most, len(self.counts)) - params.rank
        if room <= 0:
            return None
        residuals = rows.apply(partial(self._residuals, params))
        directions, excess = standing_out(residuals, self.counts, max(PROBES, params.rank), rng)
        if params.rank and excess[0] < CLEAR:
            return None
        return self._with(params, directions[: min(np.count_nonzero(excess > 1) + 2, room)])

    def trimmed(self, params: Factors) -> Factors:
        return _pruned(params, params.noise / self.counts.sum() ** 0.5)

    def _residuals(self, params: Factors, block: RatingBlock) -> Array:
        rows = np.concatenate([self.infer(params, block).mean, block.known]).T
        columns, matrix = params.seen_by_rows.first.T, block.values
        pairs = rows.repeat(np.diff(matrix.indptr), axis=0), columns.take(matrix.indices, axis=0)
        return block.holding(matrix.data - np.einsum("na,na->n", *pairs))

    def _with(self, params: Factors, directions: Array) -> Factors:
        """More components, put first, that take over part of the noise."""
        n_new, old = len(directions), params.columns
        size = np.sqrt((directions**2).mean(axis=1, keepdims=True))
        places = packed.layout(n_new + len(old.mean))
        covariance = np.zeros((len(places.first), len(self.counts)))
        covariance[places.second >= n_new] = old.covariance
        covariance[places.diagonal[:n_new]] = DAMPING / (self.counts + DAMPING)
        strength = 0.5 * (params.noise / n_new) ** 0.5
        return Factors(
            linalg.block_diag(strength * np.eye(n_new), params.coupling),
            max(0.8 * params.noise, NOISE_FLOOR),
            Gaussians(np.vstack([0.7 * directions / size, old.mean]), covariance, old.known),
        )

    def infer(self, params: Factors, block: RatingBlock) -> Normal:
        sums = params.seen_by_rows.summed(block.values, block.mask)
        return sums.posterior(params.noise, block.known)

    def e_step(self, params: Factors, block: RatingBlock, q: None) -> tuple[None, Sums]:
        solved = self.infer(params, block)
        rows = Gaussians.of(solved, block.known)
        entropy = float(solved.entropy.sum())
        by_column = rows.expected().summed(*block.transposed)
        return None, Sums(block.values.nnz, block.squares, by_column, rows.scatter(), entropy)

    def m_step(self, params: Factors, statistics: Sums) -> Factors:
        """The columns, then the coupling and noise, then both priors, folded into the coupling."""
        heard, rank = statistics.by_column, params.rank
        solved = heard.through(params.coupling.T).posterior(params.noise, self.known)
        columns = Gaussians.of(solved, self.known)
        coupling, explained = _best_coupling(heard, columns.expected(), rank)
        noise = max((statistics.squares - explained) / statistics.n_ratings, NOISE_FLOOR)
        left, right = best_prior(statistics.scatter, rank), best_prior(columns.scatter(), rank)
        columns = columns.mapped(np.linalg.inv(right)[: rank + 1])
        least = DEAD * noise / statistics.n_ratings**0.5
        return _pruned(Factors(left.T @ coupling @ right, noise, columns), least)

    def terms(self, params: Factors, statistics: Sums) -> Elbo:
        cross, square = statistics.by_column.dot(params.seen_by_rows)
        misfit = statistics.squares - 2 * cross.sum() + square.sum()
        t1 = -(misfit / params.noise + statistics.n_ratings * (np.log(params.noise) + LOG_2PI)) / 2
        t2 = sum(log_prior(s, params.rank) for s in (statistics.scatter, params.columns.scatter()))
        return Elbo.of(float(t1), t2, statistics.entropy + params.columns.entropy())

    def pack(self, params: Factors) -> Array:
        """Padded, so that its length outlasts a dropped component."""
        parts = [np.log(params.noise)], params.coupling.ravel(), params.columns.mean.ravel()
        vector, size = np.concatenate(parts), self.most + 3
        return np.pad(vector, (0, size * (size + len(self.counts)) - len(vector)))

    def unpack(self, vector: Array, like: Factors) -> Factors:
        shape, columns = like.coupling.shape, like.columns
        noise, coupling, mean, _ = np.split(
            vector, np.cumsum([1, like.coupling.size, columns.mean.size])
        )
        return Factors(
            coupling.reshape(shape) * free_entries(shape, like.rank),
            float(np.exp(np.clip(noise[0], np.log(NOISE_FLOOR), 0))),
            replace(columns, mean=mean.reshape(columns.mean.shape)),
        )


def _pruned(params: Factors, least: float) -> Factors:
    """Without the components whose variance is below ``least``. The biases keep their share."""
    axes = Axes.of(params.coupling, params.rank)
    rank = int(np.count_nonzero(axes.strengths**2 > least))
    if rank == params.rank:
        return params
    left = _narrowing(axes.left[:rank], params.coupling[:, -1], params.rank)
    right = _narrowing(axes.right[:rank], params.coupling[-1], params.rank)
    coupling = left @ params.coupling @ right.T
    coupling *= free_entries(coupling.shape, rank)
    return Factors(coupling, params.noise, params.columns.mapped(right[: rank + 1]))


def _narrowing(axes: Array, bias: Array, rank: int) -> Array:
    """An orthonormal map of ``u`` onto the fewest latents that span ``axes`` and then ``bias``."""
    basis = np.linalg.qr(np.vstack([axes, bias])[:, : rank + 1].T)[0]
    return linalg.block_diag(basis.T, np.eye(len(bias) - rank - 1))


def _best_coupling(heard: Expected, columns: Expected, rank: int) -> tuple[Array, float]:
    """Regress the ratings on the products of the two sides. Also gives the squares explained."""
    coupling = np.zeros((len(heard.first), len(columns.first)))
    row, column = np.nonzero(free_entries(coupling.shape, rank))
    left, right = (packed.layout(size).square for size in coupling.shape)
    gram = (heard.second @ columns.second.T)[left[row][:, row], right[column][:, column]]
    cross = (heard.first @ columns.first.T)[row, column]
    coupling[row, column] = weights = np.linalg.solve(gram, cross)
    return coupling, float(weights @ cross)
