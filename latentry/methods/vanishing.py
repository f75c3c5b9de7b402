"""Generalized PCA: find subspaces from the polynomials that vanish on their union.

A union of n subspaces is the zero set of some homogeneous polynomials of degree n. They are the
null space of the rows' monomials (the Veronese map), and their gradients at a point span the
normals of that point's subspace.
"""

from collections.abc import Iterator
from itertools import combinations_with_replacement
from math import comb

import numpy as np
from scipy.special import factorial

from latentry.core import Array
from latentry.methods.union import unit_rows

MAX_MONOMIALS = 1000
N_SEEDS = 60


def n_monomials(n_variables: int, degree: int) -> int:
    return comb(n_variables + degree - 1, degree)


def all_exponents(n_variables: int, degree: int) -> Array:
    terms = np.array(list(combinations_with_replacement(range(n_variables), degree)))
    return (terms[:, :, None] == np.arange(n_variables)).sum(axis=1)


def _monomials(points: Array, exponents: Array) -> Array:
    powers = points[:, :, None] ** np.arange(exponents.max() + 1)
    values = np.ones((len(points), len(exponents)))
    for variable, exponent in enumerate(exponents.T):
        values *= powers[:, variable, exponent]
    return values


def vanishing_polynomials(points: Array, exponents: Array) -> Array:
    """Coefficients, a column per polynomial, each scaled by how nearly it vanishes.

    The scaling stands in for a cut between the null space and the rest, which noise blurs.
    """
    # With these weights the answer does not depend on how the axes are turned.
    weights = 1 / np.sqrt(factorial(exponents).prod(axis=1))
    gram = np.zeros((len(exponents), len(exponents)))
    for rows in np.array_split(points, len(points) // 2000 + 1):
        embedded = _monomials(rows, exponents) * weights
        gram += embedded.T @ embedded
    squares, vectors = np.linalg.eigh(gram)
    return weights[:, None] * vectors / np.sqrt(squares.clip(0) + 1e-13 * (squares[-1] or 1))


def gradients(points: Array, exponents: Array, polynomials: Array) -> Array:
    """An array of (point, variable, polynomial)."""
    slopes = [
        _monomials(points, (exponents - unit).clip(0)) * (exponents @ unit) @ polynomials
        for unit in np.eye(points.shape[1], dtype=int)
    ]
    return np.stack(slopes, axis=1)


def segment(points: Array, n_clusters: int, rng: np.random.Generator) -> Array:
    """Label unit rows by the subspaces through a few of them, chosen to pass near all the rest."""
    exponents = all_exponents(points.shape[1], n_clusters)
    seeds = points[rng.choice(len(points), min(N_SEEDS + n_clusters, len(points)), replace=False)]
    slopes = gradients(seeds, exponents, vanishing_polynomials(points, exponents))
    normals = slopes @ slopes.transpose(0, 2, 1)
    normals /= np.trace(normals, axis1=1, axis2=2)[:, None, None] + 1e-300
    distances = np.array([np.sum(points @ normal * points, axis=1) for normal in normals])
    costs = np.log(distances.clip(0) + 1e-4)
    chosen: list[int] = []
    for turn in range(2 * n_clusters):  # the second round revisits each choice, given the others
        chosen = chosen[turn >= n_clusters :]
        covered = costs[chosen].min(axis=0, initial=np.inf)
        totals = np.minimum(costs, covered).sum(axis=1)
        totals[chosen] = np.inf
        chosen.append(int(totals.argmin()))
    return distances[chosen].argmin(axis=0)


def widest_projection(points: Array, n_clusters: int) -> int:
    """The most variables whose monomials are within the limit, and no more than the rows."""
    allowed, n_axes = min(len(points), MAX_MONOMIALS), points.shape[1]
    fitting = [m for m in range(2, n_axes + 1) if n_monomials(m, n_clusters) <= allowed]
    return max(fitting, default=min(n_axes, 2))


def segmentations(
    points: Array, n_clusters: int, least_width: int, rng: np.random.Generator
) -> Iterator[Array]:
    """Labels from a few projections of ``points``, which are in their principal axes.

    A projection keeps the subspaces apart if it has more dimensions than any of them. Too wide a
    one adds directions of pure noise, so the widths where the spectrum drops are tried as well.
    """
    if n_clusters == 1:
        yield np.zeros(len(points), int)
        return
    values = np.linalg.norm(points, axis=0) + 1e-300
    widest = widest_projection(points, n_clusters)
    drops = np.argsort(values[1:] / values[:-1])[:2] + 1
    for width in np.unique(
        np.minimum(np.maximum([widest, widest - 1, *drops], least_width), widest)
    ):
        yield segment(unit_rows(points[:, :width] / np.sqrt(values[:width])), n_clusters, rng)
