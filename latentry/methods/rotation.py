"""Rotation of standardised loadings towards simple structure.

A rotation is a K x K ``matrix``: the pattern is ``loadings @ matrix``, scores turn by
``inv(matrix).T``, and the factors' correlations are ``inv(matrix.T @ matrix)``.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from latentry.core import Array, ConvergenceWarning, listing, stored, warn
from latentry.methods import criteria
from latentry.methods.projection import Projection

ORTHOGONAL = ("varimax", "quartimax", "equamax", "parsimax", "bifactor")
OBLIQUE = ("promax", "oblimin", "quartimin", "geomin", "cf", "target")
_OWNERS = {"kappa": "cf", "gamma": "oblimin", "delta": "geomin", "power": "promax"}


@stored("rotation")
@dataclass(frozen=True, repr=False)
class Rotation:
    """A rotation with its options, for the ``rotation`` argument. A bare name takes the defaults.

    Parameters
    ----------
    method : str
        Orthogonal by default: ``"varimax"``, ``"quartimax"``, ``"equamax"``, ``"parsimax"``,
        ``"bifactor"``. Oblique by default: ``"promax"``, ``"oblimin"``, ``"quartimin"``,
        ``"geomin"``, ``"cf"`` (Crawford-Ferguson), ``"target"``.
    oblique : bool, optional
        Whether factors may correlate. Promax is always oblique.
    normalize : bool, optional
        Kaiser normalisation. By default it is on for varimax and promax only, as in R.
    kappa, gamma, delta, power : float
        The parameters of ``"cf"``, ``"oblimin"``, ``"geomin"`` and ``"promax"``.
    target : array or frame of shape (n_features, n_components)
        The standardised loadings that ``"target"`` aims at. NaN leaves a cell free.
    n_starts : int
        Random starts, besides the principal axes.

    Examples
    --------
    >>> Rotation("geomin", oblique=False, delta=0.001)
    Rotation('geomin', oblique=False, delta=0.001)
    """

    method: str
    _: KW_ONLY
    oblique: bool | None = None
    normalize: bool | None = None
    kappa: float = 0.0
    gamma: float = 0.0
    delta: float = 0.01
    power: float = 4.0
    target: Any = None
    n_starts: int = 30

    def __post_init__(self) -> None:
        if self.method not in ORTHOGONAL + OBLIQUE:
            known = listing(ORTHOGONAL + OBLIQUE, most=20)
            raise ValueError(f"unknown rotation {self.method!r}; choose from {known}")
        for name, owner in _OWNERS.items():
            value = getattr(self, name)
            if not isinstance(value, Real) or not np.isfinite(float(value)):
                raise ValueError(f"{name} must be a finite number, not {value!r}")
            if value != getattr(Rotation, name) and self.method != owner:
                raise ValueError(f"{name} belongs to the rotation {owner!r}, not {self.method!r}")
        whole = isinstance(self.n_starts, Integral) and self.n_starts >= 0
        for name, allowed, rule in [
            ("kappa", 0 <= self.kappa <= 1, "lie between 0 and 1"),
            ("delta", self.delta > 0, "be positive"),
            ("power", self.power > 1, "be above 1"),
            ("n_starts", whole, "be a whole number, 0 or more"),
            ("oblique", self.oblique in (None, True, False), "be True or False"),
            ("normalize", self.normalize in (None, True, False), "be True or False"),
            ("oblique", self.is_oblique or self.method != "promax", "be True for promax"),
        ]:
            if not allowed:
                raise ValueError(f"{name} must {rule}, not {getattr(self, name)!r}")
        if (self.method == "target") != (self.target is not None):
            raise ValueError(
                "a target and its rotation go together: Rotation('target', target=...)"
            )

    def __repr__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in fields(self)[1:])
        options = [
            "target=..." if field.name == "target" else f"{field.name}={value!r}"
            for field, value in values
            if value is not field.default and (field.default is None or value != field.default)
        ]
        return f"Rotation({', '.join([repr(self.method), *options])})"

    @classmethod
    def of(cls, rotation: str | Rotation) -> Rotation:
        """The rotation that a name stands for; a ``Rotation`` is returned as it is."""
        if not isinstance(rotation, str | Rotation):
            raise TypeError(f"rotation must be a name, a Rotation or None, not {rotation!r}")
        return cls(rotation) if isinstance(rotation, str) else rotation

    @property
    def is_oblique(self) -> bool:
        return self.method in OBLIQUE if self.oblique is None else self.oblique

    def solve(self, loadings: Array, seed: Any = 0) -> Array:
        """The best matrix over all starts, with factors ordered by size and summing positive."""
        k = loadings.shape[1]
        if self.method == "target":
            self._check_target(loadings.shape)
        # From the principal axes, the answer does not depend on how the loadings came turned.
        strength, principal = np.linalg.eigh(loadings.T @ loadings)
        matrix = principal[:, ::-1] * signs(loadings @ principal[:, ::-1])
        rank = k if self.method == "target" else int((strength > 1e-12 * strength[-1]).sum())
        if rank > 1 or self.method == "target":
            turn = self._search(loadings @ matrix[:, :rank], seed)
            matrix[:, :rank] = matrix[:, :rank] @ turn
        return matrix @ self._arrangement(loadings @ matrix)

    def follow(self, draws: Array, loadings: Array, matrix: Array) -> Array:
        """A matrix for each of a stack of draws, in the order and signs of ``loadings @ matrix``.

        The draws may come turned in any way. Each is brought beside ``loadings`` and then
        descends to its own optimum of the criterion from the fit's.
        """
        from scipy.optimize import linear_sum_assignment

        left, _, right = np.linalg.svd(draws.mT @ loadings)
        beside = left @ right
        near = draws @ beside
        starts = np.broadcast_to(self._axes(loadings, matrix), beside.shape)
        axes = self._projection(loadings).minimize(self._weighted(near), starts, 1e-5)[0]
        matrices = beside @ self._matrix(near, axes)
        overlaps = (draws @ matrices).mT @ (loadings @ matrix)
        for own, overlap in zip(matrices, overlaps, strict=True):
            factors, order = linear_sum_assignment(np.abs(overlap.T), maximize=True)
            own[:] = own[:, order] * np.where(overlap[order, factors] < 0, -1, 1)
        return matrices

    def tangent(self, loadings: Array, matrix: Array) -> Callable[[Array], Array]:
        """A function giving the matrices for a stack of nearby loadings, to first order."""
        axes = self._axes(loadings, matrix)
        step = self._projection(loadings).tangent(self._weighted(loadings), axes)
        return lambda nearby: self._matrix(nearby, step(self._weighted(nearby)))

    def _search(self, loadings: Array, seed: Any) -> Array:
        k = loadings.shape[1]
        random, triangle = np.linalg.qr(
            np.random.default_rng(seed).normal(size=(self.n_starts, k, k))
        )
        random *= np.sign(np.diagonal(triangle, axis1=1, axis2=2))[:, None]
        starts = [np.eye(k), *random]
        if self.method == "target":
            # No descent changes the sign of a determinant, so begin on the target's side too.
            left, _, right = np.linalg.svd(loadings.T @ np.nan_to_num(self._target))
            starts.append(left @ right)
        projection, weighted = self._projection(loadings), self._weighted(loadings)
        axes, values, settled = projection.minimize(weighted, np.array(starts), 1e-5)
        best = np.lexsort((values, ~settled))[:1]
        axes, _, settled = projection.minimize(weighted, axes[best], 1e-10)
        if not settled[0] and np.linalg.cond(axes[0]) > 100:
            raise ValueError(
                f"{self!r} merges factors into one; use fewer factors or another rotation"
            )
        if not settled[0]:
            warn(f"{self!r} did not converge; try fewer factors", ConvergenceWarning)
        return self._matrix(loadings, axes[0])

    def _projection(self, loadings: Array) -> Projection:
        d, k = loadings.shape
        kappas = {
            "cf": self.kappa,
            "quartimax": 0.0,
            "varimax": 1 / d,
            "promax": 1 / d,
            "equamax": k / (2 * d),
            "parsimax": (k - 1) / max(d + k - 2, 1),
        }
        criterion: Callable[[Array], tuple[Array, Array]]
        if self.method in kappas:
            criterion = partial(criteria.crawford_ferguson, kappa=kappas[self.method])
        elif self.method == "geomin":
            criterion = partial(criteria.geomin, delta=self.delta)
        elif self.method == "bifactor":
            criterion = criteria.bifactor
        elif self.method == "target":
            criterion = partial(criteria.distance, target=self._target * self._weights(loadings))
        else:
            criterion = partial(criteria.oblimin, gamma=self.gamma)
        return Projection(criterion, self.is_oblique and self.method != "promax")

    def _weights(self, loadings: Array) -> Array:
        normalize = self.normalize
        if not (self.method in ("varimax", "promax") if normalize is None else normalize):
            return 1.0
        lengths = np.linalg.norm(loadings, axis=-1, keepdims=True)
        return 1 / np.where(lengths > 1e-10, lengths, 1.0)

    def _weighted(self, loadings: Array) -> Array:
        return loadings * self._weights(loadings)

    def _matrix(self, loadings: Array, axes: Array) -> Array:
        """The matrix that the axes stand for. Promax goes on from its varimax axes."""
        if self.method != "promax":
            return np.linalg.inv(axes).mT if self.is_oblique else axes
        varimax = loadings @ axes
        sharpened = varimax * np.abs(varimax) ** (self.power - 1)
        fitted = np.linalg.solve(varimax.mT @ varimax, varimax.mT @ sharpened)
        return axes @ fitted * np.linalg.norm(np.linalg.inv(fitted), axis=-1)[..., None, :]

    def _axes(self, loadings: Array, matrix: Array) -> Array:
        """The axes behind a solved matrix."""
        if self.method != "promax":
            return np.linalg.inv(matrix).T
        from scipy.optimize import linear_sum_assignment

        axes = replace(self, method="varimax", oblique=False, power=4.0).solve(loadings)
        overlap = np.linalg.solve(self._matrix(loadings, axes), matrix).T
        factors, order = linear_sum_assignment(np.abs(overlap), maximize=True)
        return axes[:, order] * np.sign(overlap[factors, order])

    @property
    def _target(self) -> Array:
        return np.asarray(self.target, dtype=float)

    def _check_target(self, shape: tuple[int, int]) -> None:
        if self._target.shape != shape:
            raise ValueError(
                f"the target has shape {self._target.shape}; the loadings have {shape}"
            )
        if np.isinf(self._target).any() or np.isnan(self._target).all():
            raise ValueError("the target must hold finite numbers, with NaN only for free cells")

    def _arrangement(self, pattern: Array) -> Array:
        """The signed permutation that puts factors in their standard order."""
        if self.method == "target":
            pinned = np.nan_to_num(self._target).any(axis=0)
            return np.diag(np.where(pinned, 1.0, signs(pattern)))
        size = (pattern**2).sum(axis=0)
        if self.method == "bifactor":
            size[0] = np.inf
        return np.diag(signs(pattern))[:, np.argsort(-size, kind="stable")]


def signs(loadings: Array) -> Array:
    """The sign for each factor that makes its loadings sum positive."""
    return np.where(loadings.sum(axis=-2) < 0, -1.0, 1.0)


def factor_correlation(matrix: Array) -> Array:
    """The correlations of the factors after a rotation, or a stack of them."""
    axes = np.linalg.inv(matrix)
    return axes @ axes.mT
