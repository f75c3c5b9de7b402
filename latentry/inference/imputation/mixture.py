"""Factor models of full rank, alone or in a mixture: ``W W' + Psi`` with a learned ridge.

One component is Gaussian. Several are Student-t, each drawn towards the covariance that they
share, so that a component of a few rows is still a sound local regression.
"""

import operator
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from latentry.core import NOISE_FLOOR, Additive, Array, Linear, stored
from latentry.data.threads import in_parallel
from latentry.inference import outliers
from latentry.inference.imputation.conditioning import DRAWS, MOMENTS, STATISTICS, visit_rows

DEGREES_OF_FREEDOM = 12.0
# The weights of the priors, in rows: of the grand mean, and per column of the shared covariance.
MEAN_PRIOR = 0.5
SHARED_PRIOR = 0.4
# Each component's ridge, as a share of its columns' noise times columns over rows.
LOCAL_RIDGE = 0.3
BLOCK_CELLS = 25_000


@dataclass(frozen=True)
class Sums(Additive):
    """By component, about its present mean."""

    sizes: Array  # (C, 2): its share of the rows, and their weight under the Student-t
    residuals: Array  # (C, D)
    scatters: Array  # (C, D, D), the lower half


@stored("mixture")
@dataclass(frozen=True)
class Mixture:
    """A row is weighed under its ``n_candidates`` nearest components only."""

    sizes: Array  # (C,)
    means: Array  # (C, D)
    covariances: Array  # (C, D, D)
    n_candidates: int = 1

    @classmethod
    def single(cls, rows: Array) -> Mixture:
        """A start from the pairwise covariances, lifted until they are consistent."""
        observed = (rows == rows).astype(np.float64)
        values = np.nan_to_num(rows)
        spectrum, axes = np.linalg.eigh(values.T @ values / (observed.T @ observed + 1))
        spectrum = np.maximum(spectrum, max(-spectrum[0], rows.shape[1] / len(rows) / 4, 0.01))
        covariance = (axes * spectrum) @ axes.T
        return cls(np.ones(1), np.zeros((1, rows.shape[1])), covariance[None])

    def split(
        self, filled: Array, noise: Array, shape: tuple[int, int], rng: np.random.Generator
    ) -> Mixture:
        """A start for ``shape = (components, candidates)``, from a single component's fills.

        ``noise`` is the mean variance that each column's fills leave out.
        """
        n_components, n_candidates = shape
        spectrum, axes = np.linalg.eigh(self.covariances[0])
        # Half whitened, so that clusters off the main axis are found too.
        points = (filled @ (axes * spectrum**-0.25)).astype(np.float32)
        labels = _clusters(points, n_components, rng)
        sizes = np.bincount(labels, minlength=n_components)
        groups = np.split((filled - self.means)[np.argsort(labels)], np.cumsum(sizes)[:-1])
        sums = Sums(
            np.stack([sizes, sizes], axis=1),
            np.array([group.sum(axis=0) for group in groups]),
            np.array([group.T @ group for group in groups]) + sizes[:, None, None] * np.diag(noise),
        )
        return _local_m_step(self.means.repeat(n_components, axis=0), sums, n_candidates)

    def refit(
        self, rows: Array, most: int, tol: float = 0.0, enough: float = np.inf
    ) -> tuple[Mixture, int, bool]:
        """At most ``most`` EM steps; also how many were taken, and whether they settled.

        A single component settles once the way left to go is ``tol`` of its sampling variance,
        or of the variance that ``enough`` rows would give it.
        """
        here, last = self, np.inf
        for count in range(1, most + 1):
            before, here = here, here._step(rows)
            if len(self.sizes) == 1:
                step = min(len(rows), enough) * before._distance(here)
                rate = min(np.sqrt(step / last), 0.9) if count > 1 else 0.75
                if step * (rate / (1 - rate)) ** 2 <= tol:
                    return here, count, True
                last = step
        return here, most, len(self.sizes) > 1

    def moments(self, rows: Array) -> tuple[Array, Array]:
        """The mean and variance of each gap, in the order of ``rows[isnan(rows)]``."""
        first, second = np.zeros(rows.shape), np.zeros(rows.shape)
        self._by_row(MOMENTS, rows, first, second)
        gaps = np.flatnonzero(rows != rows)
        mean = first.take(gaps)
        return mean, np.maximum(second.take(gaps) - mean**2, NOISE_FLOOR**2)

    def draw(self, rows: Array, spread: float, rng: np.random.Generator) -> Array:
        """One joint draw of each row's gaps, with the noise widened by ``spread``."""
        gaps, values = np.flatnonzero(rows != rows), np.zeros(rows.shape)
        values.put(gaps, spread * rng.standard_normal(len(gaps)))
        self._by_row(DRAWS, rows, values, rng.random((len(rows), 1)))
        if (empty := np.isnan(rows).all(axis=1)).any():  # no component is nearest to these
            values[empty] = self.sample(empty.sum(), rng)
        return values.take(gaps)

    def sample(self, n_rows: int, rng: np.random.Generator) -> Array:
        chosen = rng.choice(len(self.sizes), n_rows, p=self.sizes / self.sizes.sum())
        rows = rng.standard_normal((n_rows, self.means.shape[1]))
        if len(self.sizes) > 1:
            rows /= np.sqrt(rng.chisquare(DEGREES_OF_FREEDOM, (n_rows, 1)) / DEGREES_OF_FREEDOM)
        for c, root in enumerate(np.linalg.cholesky(self.covariances)):
            rows[chosen == c] = rows[chosen == c] @ root.T + self.means[c]
        return rows

    def as_factors(self) -> Linear:
        """Of a single component."""
        return outliers.as_factors(self.means[0], self.covariances[0])

    @cached_property
    def _arguments(self) -> tuple[Array, Array, Array, Array, Array, float, int]:
        offsets = np.log(self.sizes + MEAN_PRIOR) - np.linalg.slogdet(self.covariances)[1] / 2
        dof = DEGREES_OF_FREEDOM if len(self.sizes) > 1 else 0.0
        precisions = np.linalg.inv(self.covariances)
        centers = np.ascontiguousarray(self.means.T, np.float32)
        quadratics = _quadratics(self.means, precisions)
        return self.means, centers, precisions, quadratics, offsets, dof, self.n_candidates

    def _by_row(self, task: int, rows: Array, first: Array, second: Array) -> None:
        arguments, unused = self._arguments, np.empty((0, 0, 0))

        def visit(part: slice) -> None:
            visit_rows(task, rows[part], *arguments, first[part], second[part], unused)

        list(in_parallel(visit, _parts(rows)))

    def _step(self, rows: Array) -> Mixture:
        arguments = self._arguments

        def visit(part: slice) -> Sums:
            shapes = (len(self.sizes), 2), self.means.shape, self.covariances.shape
            sums = [np.zeros(shape) for shape in shapes]
            visit_rows(STATISTICS, rows[part], *arguments, *sums)
            return Sums(*sums)

        sums = reduce(operator.add, in_parallel(visit, _parts(rows)))
        if not sums.sizes.any():  # a resample of sparse rows may hold nothing
            return self
        if len(self.sizes) == 1:
            return _single_m_step(self.means, sums)
        return _local_m_step(self.means, sums, self.n_candidates)

    def _distance(self, other: Mixture) -> float:
        """Twice the divergence between two near Gaussians, for each of their parameters."""
        precision, n_columns = self._arguments[2][0], self.means.shape[1]
        shift = (other.means - self.means)[0]
        change = precision @ (other.covariances - self.covariances)[0]
        divergence = shift @ precision @ shift + np.vdot(change, change.T) / 2
        return divergence / (n_columns * (n_columns + 3) / 2)


def _quadratics(means: Array, precisions: Array) -> Array:
    """``(x - mean)' P (x - mean)`` as weights on the lower half of ``[x, 1] [x, 1]'``."""
    lower = np.tri(means.shape[1], dtype=bool)
    pulls = np.einsum("cde,ce->cd", precisions, means)
    squares = (precisions * (2 - np.eye(len(lower))))[:, lower]
    constants = (pulls * means).sum(axis=1, keepdims=True)
    return np.ascontiguousarray(np.hstack([squares, -2 * pulls, constants]))


def _parts(rows: Array) -> list[slice]:
    """Blocks that do not depend on the number of threads, so that the results do not."""
    n_rows = len(rows)
    size = -(
        -n_rows // int(np.clip(rows.size // BLOCK_CELLS // 2 * 2, 1, min(n_rows // 500 + 1, 32)))
    )
    return [slice(start, start + size) for start in range(0, n_rows, size)]


def _clusters(points: Array, n_clusters: int, rng: np.random.Generator) -> Array:
    """Labels after one step of k-means: a rough partition keeps the members of a blend apart."""

    def nearest(some: Array, centers: Array) -> Array:
        blocks = np.array_split(some, len(some) // 2048 + 1)
        lengths = (centers**2).sum(axis=1) / 2
        return np.concatenate([(lengths - block @ centers.T).argmin(axis=1) for block in blocks])

    sample = points[rng.permutation(len(points))[: 16 * n_clusters]]
    centers = sample[:n_clusters]
    members = (nearest(sample, centers) == np.arange(n_clusters)[:, None]).astype(np.float32)
    centers = (members @ sample + centers / 100) / (members.sum(axis=1, keepdims=True) + 0.01)
    return nearest(points, centers)


def _about(means: Array, sums: Sums, shifts: Array) -> tuple[Array, Array]:
    """The shifted means, and the whole scatter matrices about them."""
    lower = np.tril(sums.scatters)
    half = shifts[:, :, None] * (sums.residuals - sums.sizes[:, 1:] * shifts / 2)[:, None]
    half = lower - half
    scatters = half + half.mT
    _diagonals(scatters)[:] -= _diagonals(lower)
    return means + shifts, scatters


def _diagonals(matrices: Array) -> Array:
    return np.einsum("cdd->cd", matrices)


def _single_m_step(means: Array, sums: Sums) -> Mixture:
    """The ridge is the harmonic mean of the spectrum times columns over rows.

    That is the size of the sampling error in the small eigenvalues, on which regressions depend;
    it vanishes where some columns determine another exactly.
    """
    n_rows, n_columns = sums.sizes[0, 0], means.shape[1]
    means, scatters = _about(means, sums, sums.residuals / n_rows)
    covariances = scatters / n_rows
    _diagonals(covariances)[:] += NOISE_FLOOR / 100
    harmonic_mean = n_columns / np.linalg.inv(covariances[0]).trace()
    _diagonals(covariances)[:] += min(n_columns / n_rows, 1) * harmonic_mean
    return Mixture(np.ones(1), means, covariances)


def _local_m_step(means: Array, sums: Sums, n_candidates: int) -> Mixture:
    (sizes, weights), n_columns = sums.sizes.T, means.shape[1]
    center = (weights @ means + sums.residuals.sum(axis=0)) / weights.sum()
    shifts = (sums.residuals + MEAN_PRIOR * (center - means)) / (weights[:, None] + MEAN_PRIOR)
    means, scatters = _about(means, sums, shifts)
    between = (means - center).T * sizes @ (means - center) / sizes.sum()
    shared = (scatters.sum(axis=0) + n_columns * between) / sizes.sum()
    shared += NOISE_FLOOR * np.eye(n_columns)
    prior = SHARED_PRIOR * n_columns + 1
    covariances = (scatters + prior * shared) / (sizes + prior)[:, None, None]
    noise = 1 / _diagonals(np.linalg.inv(covariances))
    _diagonals(covariances)[:] += LOCAL_RIDGE * n_columns / (sizes + prior)[:, None] * noise
    return Mixture(sizes.astype(np.float64), means, covariances, n_candidates)
