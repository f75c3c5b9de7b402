"""Rank-normalised split R-hat and bulk ESS, as ArviZ defines them, for all variables at once."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import fft
from scipy.special import ndtri

from latentry.core import Array, ConvergenceWarning, listing, warn
from latentry.data.threads import in_parallel

R_HAT = 1.01
ESS_A_CHAIN = 100
FEWEST_DRAWS = 8
CELLS = 2**17


@dataclass(frozen=True)
class Convergence:
    """Both measures for each entry of each variable. NaN marks an entry that never changes."""

    r_hat: dict[str, Array]
    ess: dict[str, Array]
    chains: int

    @classmethod
    def of(cls, draws: dict[str, Array], chains: int) -> Convergence:
        """From arrays that hold chain after chain along their first axis."""
        both = {name: r_hat_and_ess(values, chains) for name, values in draws.items()}
        return cls({n: b[0] for n, b in both.items()}, {n: b[1] for n, b in both.items()}, chains)

    @property
    def worst(self) -> dict[str, float]:
        r_hat, ess = (np.hstack([*map(np.ravel, by.values())]) for by in (self.r_hat, self.ess))
        return {"max_r_hat": float(np.fmax.reduce(r_hat)), "min_ess": float(np.fmin.reduce(ess))}

    @property
    def good(self) -> bool:
        return not any(self._poor(name).any() for name in self.ess)

    def warn(self, diverging: Array | None, dims: dict[str, Any], coords: dict[str, Any]) -> None:
        if diverging is not None and diverging.any():
            warn(
                f"{diverging.sum()} of {len(diverging)} draws diverged, so the posterior may be "
                "biased; try fewer components or a longer warmup",
                ConvergenceWarning,
            )
        if self.good:
            return
        names = [name for name in self.ess if self._poor(name).any()]
        where = ", ".join(names)
        columns = {
            int(index)
            for name in names
            if dims[name][:1] == ("feature",)
            for index in np.nonzero(self._poor(name))[0]
        }
        if columns:
            where += f" of column {listing(coords['feature'][i] for i in sorted(columns))}"
        worst = self.worst
        warn(
            f"the chains have not converged in {where}: R-hat reaches {worst['max_r_hat']:.3f} "
            f"(want below {R_HAT}) and ESS falls to {worst['min_ess']:.0f} (want above "
            f"{ESS_A_CHAIN * self.chains}); take more draws, or use fewer components",
            ConvergenceWarning,
        )

    def _poor(self, name: str) -> Array:
        return (self.r_hat[name] >= R_HAT) | (self.ess[name] <= ESS_A_CHAIN * self.chains)


def r_hat_and_ess(values: Array, chains: int) -> Array:
    """(2, ...) from (S, ...). Too few draws to judge count as an ESS of zero."""
    if len(values) < FEWEST_DRAWS * chains:
        return np.multiply.outer([np.nan, 0], np.ones(values.shape[1:]))
    flat, step = values.reshape(len(values), -1), max(1, CELLS // len(values))
    parts = [flat[:, first : first + step] for first in range(0, flat.shape[1], step)]
    results = in_parallel(lambda part: _ranked_measures(_halves(part, chains)), parts)
    return np.hstack(list(results)).reshape(2, *values.shape[1:])


def standard_error(values: Array, chains: int = 1) -> Array:
    """The Monte Carlo error of the mean of (S, ...) draws."""
    flat = values.reshape(len(values), -1)
    with np.errstate(invalid="ignore", divide="ignore"):
        ess = _ess(_halves(flat, chains))
    return np.nan_to_num(flat.std(axis=0, ddof=1) / np.sqrt(ess)).reshape(values.shape[1:])


def _halves(flat: Array, chains: int) -> Array:
    """(Q, 2 chains, draws / 2) from (S, Q)."""
    by_chain = flat.T.reshape(flat.shape[1], chains, -1)
    half = by_chain.shape[2] // 2
    return np.concatenate([by_chain[..., :half], by_chain[..., -half:]], axis=1, dtype=np.float64)


def _ranked_measures(halves: Array) -> Array:
    flat = np.ascontiguousarray(halves).reshape(len(halves), -1)
    n = flat.shape[1]
    scores = ndtri((np.arange(n) + 5 / 8) / (n + 1 / 4))

    def normalized(values: Array) -> tuple[Array, Array]:
        order = values.argsort(axis=1)
        order += n * np.arange(len(values))[:, None]
        ranked = np.empty(values.size)
        ranked[order] = scores
        return ranked.reshape(halves.shape), values.take(order[:, [0, n // 2 - 1, n // 2, -1]])

    bulk, marks = normalized(flat)
    tails = normalized(np.abs(flat - marks[:, 1:3].mean(axis=1, keepdims=True)))[0]
    measures = np.array([np.maximum(_r_hat(bulk), _r_hat(tails)), _ess(bulk)])
    return np.where(marks[:, 0] == marks[:, -1], np.nan, measures)


def _r_hat(halves: Array) -> Array:
    n, means = halves.shape[2], halves.mean(axis=2)
    within = (np.vecdot(halves, halves) - n * means**2).mean(axis=1) / (n - 1)
    return np.sqrt((n - 1) / n + means.var(axis=1, ddof=1) / within)


def _ess(halves: Array) -> Array:
    """By Geyer's initial monotone sequence."""
    (_, m, n), means = halves.shape, halves.mean(axis=2, keepdims=True)
    length = fft.next_fast_len(2 * n, real=True)
    spectrum = fft.rfft(halves - means, length)
    power = np.einsum("qcf,qcf->qf", *[spectrum.view(np.float64)] * 2)
    covariance = fft.irfft(power[:, ::2] + power[:, 1::2], length)[:, :n] / (m * n)
    total = covariance[:, :1] + means.var(axis=1, ddof=1)
    rho = 1 - (covariance[:, :1] * n / (n - 1) - covariance) / total
    rho[:, 0] = 1
    pairs = rho[:, : n - 2 : 2] + rho[:, 1 : n - 1 : 2]
    pairs[:, -1] = 0
    pairs = np.minimum.accumulate(np.maximum(pairs, 0), axis=1)
    beyond = np.take_along_axis(rho, 2 * (pairs > 0).sum(axis=1, keepdims=True), axis=1)[:, 0]
    time = 2 * pairs.sum(axis=1) - 1 + np.maximum(beyond, 0)
    return m * n / np.maximum(time, 1 / np.log10(m * n))
