"""Standard errors for the Gaussian linear model: its information matrix and the delta method.

Parameters are laid out as the loadings row by row, the noise variances, then the means.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

from latentry.core import Array, Block, Linear
from latentry.inference.saturated import on_host

# The information matrix has this many rows and columns at most, which takes 800 MB.
MAX_PARAMETERS = 10_000
_CELLS_AT_A_TIME = 2**18


class Patterns(NamedTuple):
    """Rows grouped by the columns that they observe; moments are about the model's mean."""

    count: Array  # (G,)
    observed: Array  # (G, D)
    first: Array  # (G, D) sums of deviations
    second: Array  # (G, D, D) sums of their products


def check_size(n_columns: int, k: int) -> None:
    if n_columns * (k + 2) > MAX_PARAMETERS:
        raise ValueError(
            f"standard errors are limited to {MAX_PARAMETERS:,} parameters, and {n_columns:,} "
            f"columns with {k} components have {n_columns * (k + 2):,}; use posterior() instead"
        )


def expected_information(params: Linear, n_rows: int) -> Array:
    """Fisher's information in complete rows."""
    loadings, d = params.loadings, len(params.noise)
    covariance = loadings @ loadings.T + np.diag(params.noise)
    whole = Patterns(
        np.full(1, n_rows), np.ones((1, d)), np.zeros((1, d)), n_rows * covariance[None]
    )
    return _information(params, whole)


def observed_information(params: Linear, block: Block) -> Array:
    """Minus the Hessian of a block's log-likelihood.

    With cells missing at random this is the valid kind: the expected information would take the
    pattern of gaps to be independent of the values.
    """
    values, observed = on_host(block)
    _, group, count = np.unique(
        np.packbits(observed, axis=1), axis=0, return_inverse=True, return_counts=True
    )
    order, ends = np.argsort(group.ravel(), kind="stable"), np.cumsum(count)
    deviations = ((values - params.mean) * observed)[order]
    groups, masks = np.split(deviations, ends[:-1]), observed[order[ends - 1]]
    total, step = 0.0, max(_CELLS_AT_A_TIME // len(params.noise) ** 2, 32)
    for start in range(0, len(groups), step):
        some = slice(start, start + step)
        first = np.array([rows.sum(axis=0) for rows in groups[some]])
        second = np.array([rows.T @ rows for rows in groups[some]])
        total += _information(params, Patterns(count[some], masks[some], first, second))
    return total


def _information(params: Linear, patterns: Patterns) -> Array:
    """With P a pattern's precision and u = P (x - mean), the curvature along two changes A and B
    of the covariance is the sum of ``tr(P A Q B)``, where ``Q = u u' - P / 2``."""
    w, (d, k) = params.loadings, params.loadings.shape
    weights = patterns.observed / params.noise
    scaled = weights[:, :, None] * w
    p = -scaled @ np.linalg.inv(np.eye(k) + w.T @ scaled) @ scaled.mT
    p[:, range(d), range(d)] += weights
    u = np.einsum("gab,gb->ga", p, patterns.first)
    summed_p = patterns.count[:, None, None] * p
    q = p @ patterns.second @ p - summed_p / 2
    pw, qw = p @ w, q @ w

    def over_patterns(spec: str, left: Array, right: Array) -> Array:
        return np.einsum(spec, left, right, optimize=True)

    ww = over_patterns("gal,gbk->akbl", pw, qw)
    ww = ww + ww.transpose(2, 3, 0, 1)
    ww += over_patterns("gab,gkl->akbl", p, w.T @ qw)
    ww += over_patterns("gab,gkl->akbl", q, w.T @ pw)
    # The covariance is quadratic in the loadings, which adds a term that is zero in expectation.
    ww[:, range(k), :, range(k)] += (summed_p / 2 - q).sum(axis=0)
    ww = ww.reshape(d * k, -1)
    wn = over_patterns("gab,gbk->akb", p, qw) + over_patterns("gab,gbk->akb", q, pw)
    wm = over_patterns("gab,gk->akb", p, u @ w) + over_patterns("gbk,ga->akb", pw, u)
    wn, wm, nm = wn.reshape(-1, d), wm.reshape(-1, d), np.einsum("gab,ga->ab", p, u)
    return np.block([[ww, wn, wm], [wn.T, (p * q).sum(axis=0), nm], [wm.T, nm.T, summed_p.sum(0)]])


def standard_errors(
    function: Callable[[Array, Array], Array], params: Linear, information: Array, noises: Array
) -> Array:
    """The standard errors of ``function(loadings, noise)``, which maps stacks to a stack.

    The function must not change when the loadings are turned. ``noises`` has a row for each free
    noise parameter, with its value at the columns that it governs. ``LinAlgError`` means that the
    parameters are not identified.
    """
    loadings, (d, k) = params.loadings, params.loadings.shape
    size = d * k
    for _ in range(2):
        parts = information[:size], noises @ information[size : size + d], information[size + d :]
        information = np.vstack(parts).T
    # Turning the loadings changes neither the likelihood nor the function, so any curvature
    # added in those directions makes the matrix invertible and leaves the errors as they are.
    first, second = np.triu_indices(k, 1)
    turns = np.zeros((len(first), d, k))
    turns[range(len(first)), :, first] = loadings.T[second]
    turns[range(len(first)), :, second] = -loadings.T[first]
    if not (np.diag(information) > 0).all():
        raise np.linalg.LinAlgError("a parameter has no information")
    unit = np.diag(information) ** -0.5
    turns = scipy.linalg.orth((turns.reshape(-1, size) / unit[:size]).T)
    information *= unit * unit[:, None]
    information[:size, :size] += turns @ turns.T
    root = scipy.linalg.cholesky(information, lower=True, overwrite_a=True)
    if np.diag(root).min() < 1e-5:
        raise np.linalg.LinAlgError("the information matrix is singular")

    jacobian, nudge = [], 1e-6
    n_free, step = size + len(noises), max(_CELLS_AT_A_TIME // size, 1)
    for start in range(0, n_free, step):
        moves = nudge * np.eye(min(step, n_free - start), n_free, start)
        in_loadings, in_noise = moves[:, :size].reshape(-1, d, k), moves[:, size:] @ noises
        ahead = function(loadings + in_loadings, params.noise + in_noise)
        behind = function(loadings - in_loadings, params.noise - in_noise)
        jacobian.append((ahead - behind).reshape(len(moves), -1) / (2 * nudge))
    jacobian.append(np.zeros((d, jacobian[0].shape[1])))
    spread = scipy.linalg.solve_triangular(root, unit[:, None] * np.vstack(jacobian), lower=True)
    return np.linalg.norm(spread, axis=0).reshape(ahead.shape[1:])
