"""What NUTS and SVI over the parameters ask of a family: a Pyro model with priors."""

from abc import ABC, abstractmethod

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Transform

from latentry.core import NOISE_FLOOR, Array, Linear
from latentry.priors import Priors


class Joint(ABC):
    """Parameters and data together. An instance holds its data, in standardised units."""

    # True: the engines find the mode and whiten by the Hessian there. False: the sites are
    # taken to have about unit scale already, and a diagonal mass matrix is adapted.
    whiten = True
    # Whether `model` does the same tensor operations on every call, so that it can be compiled.
    static = True

    @abstractmethod
    def model(self) -> None:
        """Continuous sample sites, and the likelihood as an observed site or a factor."""

    @abstractmethod
    def start(self) -> dict[str, Tensor]:
        """A value for each latent site, near the posterior."""

    @abstractmethod
    def draws(self, sites: dict[str, Array]) -> dict[str, Array]:
        """``loadings``, ``mean``, ``noise`` and any others, from (S, ...) values of the sites."""

    def transforms(self) -> dict[str, Transform]:
        """Maps from the real line onto sites, where Pyro's own choice would serve badly."""
        return {}


def sample_linear(priors: Priors) -> Linear:
    """The sites ``loadings``, ``mean`` and ``noise``. ``priors`` holds tensors."""
    shape = len(priors.scale), priors.n_components
    flat = dist.Normal(priors.scale.new_zeros(shape), 1.0).to_event(2).mask(False)
    loadings = pyro.sample("loadings", flat)
    return Linear(with_prior(loadings, priors), *sample_mean_and_noise(priors))


def with_prior(loadings: Tensor, priors: Priors) -> Tensor:
    """Add the loadings' log-density, up to a constant. Rotation leaves it unchanged."""
    unit = loadings / (priors.loading_scale * priors.scale)[:, None]
    if priors.shrinkage:
        d, k = len(priors.scale), priors.n_components
        log_density = -(d + k) / 2 * torch.logdet(torch.eye(k, dtype=unit.dtype) + unit.T @ unit)
    else:
        log_density = -0.5 * unit.square().sum()
    pyro.factor("loadings_prior", log_density)
    return loadings


def sample_mean_and_noise(priors: Priors) -> tuple[Tensor, Tensor]:
    """The site ``noise`` has a value for each group, above the floor; the result, each column's."""
    mean = dist.Normal(priors.center, priors.mean_scale * priors.scale)
    noise = dist.Gamma(priors.noise_shape, priors.noise_rate)
    return (
        pyro.sample("mean", mean.to_event(1)),
        NOISE_FLOOR + pyro.sample("noise", noise.to_event(1))[priors.groups],
    )


def linear_start(params: Linear, priors: Priors) -> dict[str, Tensor]:
    """Values of `sample_linear`'s sites at ``params``. Both arguments hold tensors."""
    noise = torch.zeros_like(priors.noise_rate).scatter(0, priors.groups, params.noise)
    above = (noise - NOISE_FLOOR).clamp(min=NOISE_FLOOR)
    return {"loadings": params.loadings, "mean": params.mean, "noise": above}


def linear_draws(sites: dict[str, Array], priors: Priors) -> dict[str, Array]:
    """The sites, with a noise for each column in place of the site ``noise``."""
    return sites | {"noise": NOISE_FLOOR + sites["noise"][:, priors.groups.tolist()]}
