"""The unrestricted Gaussian fitted to rows with gaps, which tests of fit compare a model with."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from latentry.core import Additive, Array, Block, Linear, Rows
from latentry.data.devices import to_host
from latentry.data.threads import single_threaded
from latentry.inference.acceleration import Anderson
from latentry.inference.statistics import SampleMoments, check_regular

MAX_ITER = 1000
_CELLS_AT_A_TIME = 2**20


@dataclass(frozen=True)
class _Sums(Additive):
    first: Array
    second: Array
    log_likelihood: float


def saturated_fit(rows: Rows, start: Linear) -> SampleMoments:
    """EM for the mean and covariance, from those that a fitted model implies."""
    n, d = rows.n_rows, len(start.noise)
    anderson = Anderson()

    def evaluate(point: Array) -> tuple[float, Array]:
        """The likelihood at a mean stacked on a covariance, and EM's next such point."""
        mean, covariance = point[0], point[1:]
        log_det = 2 * np.log(np.linalg.cholesky(covariance).diagonal()).sum()
        sums = rows.sweep(partial(_e_step, mean, np.linalg.inv(covariance), log_det))
        shift = sums.first / n
        second = (sums.second + sums.second.T) / (2 * n)
        return sums.log_likelihood, np.vstack([mean + shift, second - np.outer(shift, shift)])

    with single_threaded():
        here = np.vstack([start.mean, start.loadings @ start.loadings.T + np.diag(start.noise)])
        height, step = evaluate(here)
        gains = [np.inf]
        while sum(gains[-3:]) > 1e-7 + 1e-13 * abs(height):
            if len(gains) > MAX_ITER:
                raise ValueError("too many cells are missing to fit an unrestricted covariance")
            check_regular(step[1:])
            leap = anderson.extrapolate(here.ravel(), step.ravel())
            here = step if leap is None else leap.reshape(-1, d)
            valid = np.linalg.eigvalsh(here[1:])[0] > 1e-12
            if not valid or (found := evaluate(here))[0] < height:
                anderson.forget()
                here, found = step, evaluate(step)
            gains.append(found[0] - height)
            height, step = found
        pairs, sums, squares = np.split(rows.sweep(_margins), [d, d + 1])
    counts = pairs.diagonal()
    variances = squares / counts - (sums / counts) ** 2
    independent = -(counts * np.log(2 * np.pi * np.e * variances)).sum() / 2
    together = None if counts.min() == n else pairs > 0
    return SampleMoments(n, here[0], here[1:], height, independent, together)


def on_host(block: Block) -> tuple[Array, Array]:
    """A block's values and its observed cells as NumPy arrays."""
    values = to_host(block.values)
    return values, np.ones(values.shape, bool) if block.observed is None else to_host(
        block.observed
    )


def _margins(block: Block) -> Array:
    values, observed = on_host(block)
    mask = observed.astype(float)
    return np.vstack([mask.T @ mask, values.sum(axis=0), (values**2).sum(axis=0)])


def _e_step(mean: Array, precision: Array, log_det: float, block: Block) -> _Sums:
    """Given a row's other cells, its gaps have the matching part of ``precision`` as theirs.

    So only matrices of the size of the gaps are inverted, in a batch for each number of gaps.
    """
    values, observed = on_host(block)
    d, n_gaps = len(mean), (~observed).sum(axis=1)
    deviations = (values - mean) * observed
    pull = deviations @ precision
    spread, log_dets = np.zeros(d * d), len(values) * log_det
    for size in np.unique(n_gaps[n_gaps > 0]):
        alike = np.flatnonzero(n_gaps == size)
        for some in np.array_split(alike, 1 + len(alike) * size**2 // _CELLS_AT_A_TIME):
            gaps = np.nonzero(~observed[some])[1].reshape(-1, size)
            cells = gaps[:, :, None] * d + gaps[:, None]
            part = precision.ravel()[cells]
            covariance = np.linalg.inv(part)
            at = some[:, None], gaps
            deviations[at] = -np.einsum("nab,nb->na", covariance, pull[at])
            spread += np.bincount(cells.ravel(), covariance.ravel(), d * d)
            log_dets += np.linalg.slogdet(part)[1].sum()
    second = deviations.T @ deviations
    deviance = observed.sum() * np.log(2 * np.pi) + log_dets + (second * precision).sum()
    return _Sums(deviations.sum(axis=0), second + spread.reshape(d, d), -deviance / 2)
