"""What each row has under each of many draws of a Gaussian model's parameters."""

from collections.abc import Callable

import numpy as np

from latentry.core import Array, Block, Linear
from latentry.data.threads import in_parallel
from latentry.inference.closed_form import packed
from latentry.inference.closed_form.gaussian_sampler import batch_evidence
from latentry.inference.closed_form.linear import LOG_2PI, Normal
from latentry.inference.closed_form.moves import identity, inverse_root

# Numbers in the widest array of a piece of work, so that it stays in a core's cache.
CELLS = 2**17
ROWS = 512


def log_likelihoods(draws: Linear, data: Block) -> Array:
    """(S, N), over each row's observed cells. The fields of ``draws`` have S first."""
    n_rows, k = len(data.values), draws.loadings.shape[2]
    out = np.empty((len(draws.mean), n_rows))
    whole = np.ones(n_rows, bool) if data.observed is None else data.observed.all(axis=1)
    if whole.any():
        out[:, whole] = _of_complete(draws, data.values[whole])
    if not whole.all():
        assert data.observed is not None
        seen, mask = data.values[~whole].T, data.observed[~whole].T.astype(np.float64)
        out[:, ~whole] = _in_pieces(_of_gapped, draws, seen, mask, k * k)
    return out


def scores(draws: Linear, data: Block, rng: np.random.Generator) -> Array:
    """(S, N, K): one draw of the latents for each draw of the parameters."""
    (n_draws, _, k), n_rows = draws.loadings.shape, len(data.values)
    mask = np.ones(data.values.shape) if data.observed is None else data.observed.astype(float)
    out, step = np.empty((n_draws, n_rows, k)), max(1, CELLS // (n_rows * k * k))
    for first in range(0, n_draws, step):
        part = _part(draws, slice(first, first + step))
        q = Normal.solve(*batch_evidence(*part, data.values.T, mask.T))
        out[first : first + step] = q.draw(rng).T.reshape(-1, n_rows, k)
    return out


def _of_complete(draws: Linear, values: Array) -> Array:
    """By Woodbury's identity, as two matrix products over all draws and rows."""
    (n_draws, d, k), precision = draws.loadings.shape, 1 / draws.noise
    weighted = draws.loadings.mT * precision[:, None]
    root = inverse_root(weighted @ draws.loadings + identity(k))
    gain = root @ weighted / np.sqrt(2)
    gain = np.concatenate([gain, -gain @ draws.mean[..., None]], axis=2)
    pull = draws.mean * precision
    constant = (np.log(precision) - LOG_2PI - pull * draws.mean).sum(axis=1) / 2
    constant += np.log(np.diagonal(root, axis1=1, axis2=2)).sum(axis=1)
    diagonal = np.column_stack([pull, constant, -precision / 2])
    terms = np.vstack([values.T, np.ones(len(values)), values.T**2])
    out = np.empty((n_draws, len(values)))

    def fill(piece: tuple[slice, slice]) -> None:
        some, rows = piece
        explained = gain[some].reshape(-1, d + 1) @ terms[: d + 1, rows]
        explained = explained.reshape(-1, k, explained.shape[1])
        out[piece] = diagonal[some] @ terms[:, rows] + np.einsum(
            "skn,skn->sn", explained, explained
        )

    list(in_parallel(fill, _pieces(out.shape, k)))
    return out


def _of_gapped(loadings: Array, mean: Array, noise: Array, seen: Array, mask: Array) -> Array:
    precision, linear = batch_evidence(loadings, mean, noise, seen, mask)
    precision[packed.layout(len(linear)).diagonal] += 1
    root = packed.inverse_root(precision)
    explained = packed.times(root, linear)
    latent = np.einsum("kn,kn->n", explained, explained) / 2
    latent += np.log(np.einsum("kkn->kn", root)).sum(axis=0)
    squares = (1 / noise) @ seen**2 - (2 * mean / noise) @ seen
    squares += (mean**2 / noise + np.log(noise) + LOG_2PI) @ mask
    return latent.reshape(squares.shape) - squares / 2


def _in_pieces(
    function: Callable[..., Array], draws: Linear, seen: Array, mask: Array, width: int
) -> Array:
    out = np.empty((len(draws.mean), seen.shape[1]))

    def fill(piece: tuple[slice, slice]) -> None:
        some, rows = piece
        out[piece] = function(*_part(draws, some), seen[:, rows], mask[:, rows])

    list(in_parallel(fill, _pieces(out.shape, width)))
    return out


def _pieces(shape: tuple[int, ...], width: int) -> list[tuple[slice, slice]]:
    step = max(1, CELLS // (min(shape[1], ROWS) * width))
    return [
        (slice(first, first + step), slice(row, row + ROWS))
        for first in range(0, shape[0], step)
        for row in range(0, shape[1], ROWS)
    ]


def _part(draws: Linear, some: slice) -> tuple[Array, Array, Array]:
    return draws.loadings[some], draws.mean[some], draws.noise[some]
