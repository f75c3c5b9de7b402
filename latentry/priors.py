"""The prior over a linear model's parameters, as users give it and as the engines take it."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from latentry.core import NOISE_FLOOR, Array

# The size of a switched-off loading, as a share of its column's scale.
SWITCHED_OFF = 0.03


@dataclass(frozen=True, kw_only=True)
class Prior:
    """A prior for ``posterior``, in units of each column's scale.

    Parameters
    ----------
    loading_scale : float, optional
        Loadings are normal with this standard deviation, by default ``1 / sqrt(n_components)``.
        With ``shrinkage`` it is the size of a switched-off loading, by default 0.03.
    mean_scale : float
        Means are normal about ``center`` with this standard deviation.
    noise_mean, noise_shape : float
        Noise variances are gamma with this mean and shape. The default is flat at zero, so it
        leaves a tiny noise alone.
    shrinkage : bool
        Make the loadings matrix Cauchy, which switches off the factors that the data do not need.
    center, scale : float, array or mapping by column, optional
        In the data's units. By default, each column's mean and standard deviation.

    Examples
    --------
    >>> Prior(center=0, scale=1, noise_shape=4).noise_mean
    1.0
    """

    loading_scale: float | None = None
    mean_scale: float = 5.0
    noise_mean: float = 1.0
    noise_shape: float = 1.0
    shrinkage: bool = False
    center: Any = None
    scale: Any = None

    def __post_init__(self) -> None:
        for name in ("loading_scale", "mean_scale", "noise_mean", "noise_shape"):
            value = getattr(self, name)
            if value is None and name == "loading_scale":
                continue
            if isinstance(value, bool) or not isinstance(value, Real):
                raise TypeError(f"{name} must be a number, not {value!r}")
            if not 0 < float(value) < np.inf:
                raise ValueError(f"{name} must be positive and finite, not {value}")
        if self.shrinkage not in (True, False):
            raise TypeError(f"shrinkage must be True or False, not {self.shrinkage!r}")

    def standardized(self, k: int, center: Array, scale: Array, groups: Array | None) -> Priors:
        """For ``k`` components, given the columns' center and scale in standardised units."""
        usual = SWITCHED_OFF if self.shrinkage else k**-0.5
        if groups is None or len(np.unique(groups)) == len(scale):
            groups = np.arange(len(scale))
        groups = np.unique(groups, return_inverse=True)[1]
        variance = np.bincount(groups, scale**2) / np.bincount(groups)
        return Priors(
            k,
            center,
            scale,
            self.loading_scale or usual,
            self.mean_scale,
            groups,
            self.noise_shape,
            self.noise_shape / (self.noise_mean * variance),
            bool(self.shrinkage),
        )


@dataclass(frozen=True)
class Priors:
    """A `Prior` in standardised units.

    ``loadings[d] ~ N(0, (loading_scale scale[d])^2 L)``, where ``L`` is the identity, or with
    shrinkage inverse Wishart with K degrees of freedom. ``mean ~ N(center, (mean_scale scale)^2)``.
    Each group's noise is the floor plus a ``Gamma(noise_shape, noise_rate)``.
    """

    n_components: int
    center: Array  # (D,)
    scale: Array  # (D,)
    loading_scale: float
    mean_scale: float
    groups: Array  # (D,) numbers from 0; columns with one number share their noise
    noise_shape: float
    noise_rate: Array  # one for each group
    shrinkage: bool

    def draw(self, n: int, rng: np.random.Generator) -> dict[str, Array]:
        """``n`` draws of the loadings, mean and noise."""
        d, k = len(self.scale), self.n_components
        loadings = rng.standard_normal((n, d, k)) * (self.loading_scale * self.scale[:, None])
        if self.shrinkage:
            loadings = loadings @ np.linalg.inv(rng.standard_normal((n, k, k)))
        noise = rng.standard_gamma(self.noise_shape, (n, len(self.noise_rate))) / self.noise_rate
        return {
            "loadings": loadings,
            "mean": rng.normal(self.center, self.mean_scale * self.scale, (n, d)),
            "noise": NOISE_FLOOR + noise[:, self.groups],
        }
