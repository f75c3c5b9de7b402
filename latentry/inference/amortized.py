"""What a pair with an amortised guide says of given rows. Nothing here is random.

Expectations are taken at fixed quasi-random points, so a row's answer does not depend on the
rows beside it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import torch
from scipy.special import ndtri
from scipy.stats import qmc
from torch import Tensor

from latentry.core import Block
from latentry.inference.terms import node_terms
from latentry.models.networks import Weights
from latentry.models.program import take
from latentry.models.vae import Autoencoder, noise_of
from latentry.models.vae_binary import BinaryAutoencoder

GUIDE_POINTS = 32
NEAR_POINTS = 128
PRIOR_POINTS = 512
# Binary latents with at most this many states are summed over exactly.
MOST_STATES = 256
CHUNK_CELLS = 2**20


@cache
def normal_points(count: int, size: int) -> Tensor:
    """At least ``count`` points, (S, 1, size), with a standard normal's first three moments."""
    half = max(count // 2, 1 << (2 * size - 1).bit_length())
    points = ndtri(qmc.Sobol(size, seed=0).random(half).clip(1e-9, 1 - 1e-9))
    squares, axes = np.linalg.eigh(points.T @ points / half)
    points = points @ (axes / np.sqrt(squares) @ axes.T)
    return torch.tensor(np.vstack([points, -points])[:, None])


def all_states(pair: Autoencoder) -> dict[str, Tensor] | None:
    """Every value of the latents, if they are binary and few."""
    if not isinstance(pair, BinaryAutoencoder) or 2 ** (pair.k + pair.n_top) > MOST_STATES:
        return None
    states = torch.tensor(list(product((0, 1), repeat=pair.k + pair.n_top))).double()[:, None]
    return {"z": states[..., : pair.k]} | ({"u": states[..., pair.k :]} if pair.n_top else {})


def in_chunks(
    function: Callable[[Block], Tensor], pair: Autoencoder, data: Block, n_points: int
) -> Tensor:
    """Stack ``function`` of a few rows at a time, which it may copy ``n_points`` times."""
    n_rows, n_columns = data.values.shape
    width = max(n_columns, pair.k**2 // n_points, pair.n_waves, *pair.hidden)
    pieces = torch.arange(n_rows).split(max(CHUNK_CELLS // (n_points * width), 1))
    with torch.no_grad():
        return torch.cat([function(take(data, rows)) for rows in pieces])


def _densities(pair: Any, params: Weights, batch: Block, q: tuple, values: dict) -> Tensor:
    return node_terms(pair, params | {"q": q}, batch, None, values)


def terms_under(
    pair: Autoencoder, params: Weights, batch: Block, q: tuple, n_points: int = GUIDE_POINTS
) -> Tensor:
    """(n, 3): each row's T1, T2 and T3."""
    if (states := all_states(pair)) is not None:
        terms = _densities(pair, params, batch, q, states)
        return (terms * (-terms[2]).exp()).sum(dim=1).T
    values = pair.from_guide(params, q, normal_points(n_points, pair.k + pair.n_top))
    return _densities(pair, params, batch, q, values).mean(dim=1).T


def infer(pair: Autoencoder, params: Weights, batch: Block) -> tuple:
    """The encoder's ``q``, improved for the rows that may be unlike any it has met.

    Those are the rows with gaps, and the rows that it reconstructs badly.
    """
    q = pair.encode(params, batch)
    if not pair.nonlinear:
        return q
    seen = torch.ones_like(batch.values, dtype=bool) if batch.observed is None else batch.observed
    errors = batch.values - pair.decode(params, pair.distribution(q).mean)
    misfit, n_columns = (errors.square() / noise_of(params)).sum(dim=1), seen.shape[1]
    doubtful = ~seen.all(dim=1) | (misfit > n_columns + 4 * (2 * n_columns) ** 0.5)
    if not len(rows := torch.nonzero(doubtful)[:, 0]):
        return q
    some, amortised = take(replace(batch, observed=seen), rows), tuple(part[rows] for part in q)
    starts = amortised, pair.around(_likeliest(pair, params, some))
    options = [amortised, *(pair.refined(params, some, start) for start in starts)]
    bounds = [terms_under(pair, params, some, option).sum(dim=1) for option in options]
    best = torch.stack(bounds).nan_to_num(-torch.inf).argmax(dim=0)
    chosen = (
        torch.stack(parts)[best, torch.arange(len(rows))] for parts in zip(*options, strict=True)
    )
    return tuple(part.index_put((rows,), new) for part, new in zip(q, chosen, strict=True))


def _likeliest(pair: Autoencoder, params: Weights, batch: Block) -> Tensor:
    """For each row, the one among many draws from the prior that explains it best."""
    z = pair.from_prior(params, None, normal_points(PRIOR_POINTS, pair.k + pair.n_top))["z"][:, 0]
    means, weights = pair.decode(params, z), batch.observed / noise_of(params)
    return z[(2 * (batch.values * weights) @ means.T - weights @ means.T**2).argmax(dim=1)]


def row_terms(pair: Autoencoder, params: Weights, data: Block, refine: bool = True) -> Tensor:
    """(N, 3): each row's T1, T2 and T3."""

    def terms(batch: Block) -> Tensor:
        q = infer(pair, params, batch) if refine else pair.encode(params, batch)
        return terms_under(pair, params, batch, q)

    return in_chunks(terms, pair, data, MOST_STATES if all_states(pair) else GUIDE_POINTS)


def particles(pair: Autoencoder, params: Weights, batch: Block) -> tuple[list[Tensor], Tensor]:
    """Sets of values of ``z``, and their log-weights, (S, n), whose sum estimates ``p(x)``.

    The guide's draws resolve a narrow posterior, and the prior's find its other modes. Each is
    weighted as a draw from the mixture of the two.
    """
    q = infer(pair, params, batch)
    if (states := all_states(pair)) is not None:
        return [states["z"]], _densities(pair, params, batch, q, states)[:2].sum(dim=0)
    near, far = (normal_points(n, pair.k + pair.n_top) for n in (NEAR_POINTS, PRIOR_POINTS))
    sets = pair.from_guide(params, q, near), pair.from_prior(params, batch, far)
    likelihood, prior, surprise = torch.cat(
        [_densities(pair, params, batch, q, s) for s in sets], 1
    )
    proposal = torch.logaddexp(np.log(len(near)) - surprise, np.log(len(far)) + prior)
    return [values["z"] for values in sets], likelihood + prior - proposal


def predictions(pair: Autoencoder, params: Weights, batch: Block) -> tuple[Tensor, Tensor]:
    """The predictive mixture of each row: its means, (S, n, D), and their shares, (S, n)."""
    sets, log_weights = particles(pair, params, batch)
    means = [pair.decode(params, z).expand(-1, len(batch.values), -1) for z in sets]
    return torch.cat(means), log_weights.softmax(dim=0)


def mixture_quantile(means: Tensor, shares: Tensor, scales: Tensor, level: float) -> Tensor:
    """Quantiles of Gaussian mixtures, one to a column of ``means``, by safeguarded Newton steps."""
    shift = scales * float(ndtri(level))
    low, high = means.amin(dim=0) + shift, means.amax(dim=0) + shift
    point = (means * shares).sum(dim=0) + shift
    for _ in range(40):
        standard = (point - means) / scales
        excess = (shares * torch.special.ndtr(standard)).sum(dim=0) - level
        if excess.abs().max() < 1e-9 * min(level, 1 - level) + 1e-15:
            break
        density = (shares * (-(standard**2) / 2).exp()).sum(dim=0) / (scales * (2 * np.pi) ** 0.5)
        low, high = point.where(excess < 0, low), point.where(excess > 0, high)
        newton = point - excess / density
        point = newton.where((low <= newton) & (newton <= high), (low + high) / 2)
    return point
