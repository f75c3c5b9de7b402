"""Pyro pairs with a nonlinear decoder and an amortised guide.

The decoder is a linear model plus a network, and the guide is that linear model's posterior
plus a network. Both networks start at zero, so training starts from the linear fit. A second
layer of latents, the site ``u``, sets the prior of ``z``.

``params`` is a dictionary of tensors. Names that begin with ``fixed`` are not trained.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from latentry.core import NOISE_FLOOR, Block, Linear
from latentry.models.gaussian import posterior
from latentry.models.networks import Weights, network, new_network, random_normal
from latentry.models.program import Nodes, observe, row_plate, take

TOP_WIDTH = 32


@dataclass(frozen=True)
class Autoencoder(ABC):
    """``q`` stands for the parameters of the guide's distribution of ``z``: a tuple of tensors."""

    k: int
    hidden: tuple[int, ...]
    n_top: int = 0
    n_waves: int = 0  # if any, the decoder is linear in this many Fourier features of z

    def model(self, params: Any, data: Block, rows: Tensor | None = None) -> Tensor:
        batch = take(data, rows)
        with row_plate(data, rows):
            top = pyro.sample("u", self.top_prior(params).to_event(1)) if self.n_top else None
            z = pyro.sample("z", self.prior(params, batch, top).to_event(1))
            mean, noise = self.decode(params, z), noise_of(params)
            if "units" in params:
                center, scale = params["units"]
                mean, noise = center + scale * mean, noise * scale**2
            return observe(mean, noise, batch)

    def guide(self, params: Any, data: Block, rows: Tensor | None = None) -> Tensor:
        """``params["q"]`` holds what `encode` gave for these rows, so that it runs only once."""
        with row_plate(data, rows):
            z = pyro.sample("z", self.distribution(params["q"]))
            if self.n_top:
                pyro.sample("u", self.top_guide(params, z).to_event(1))
            return z

    @property
    def nonlinear(self) -> bool:
        return bool(self.hidden or self.n_waves)

    def start(self, linear: Linear) -> Weights:
        """Weights at which the pair is this linear model."""
        n_columns = len(linear.mean)
        log_noise = (linear.noise - NOISE_FLOOR).clamp(min=1e-3 * NOISE_FLOOR).log()
        params = {"loadings": linear.loadings, "mean": linear.mean, "log_noise": log_noise}
        if self.nonlinear:  # the guide's linear model is then free to leave the decoder's
            params |= {f"reader.{name}": value for name, value in params.items()}
        if self.n_waves:
            # Length scales from a third of the prior's radius up to twice it.
            lengths = self.k**0.5 * torch.logspace(-0.5, 0.3, self.n_waves)[:, None]
            params["fixed.frequencies"] = random_normal(self.n_waves, self.k) / lengths
            params["fixed.phases"] = 2 * torch.pi * torch.rand(self.n_waves, dtype=torch.float64)
            params |= new_network("decoder", [self.n_waves, n_columns])
        elif self.hidden:
            params |= new_network("decoder", [self.k, *self.hidden, n_columns])
        if self.hidden:
            params |= new_network("encoder", [2 * n_columns, *self.hidden[::-1], self.q_size])
            params["encoder.0.weight"][:, n_columns:] = 0  # gaps count only once seen in training
        return params

    def decode(self, params: Weights, z: Tensor) -> Tensor:
        mean = torch.nn.functional.linear(z, params["loadings"], params["mean"])
        if self.n_waves:
            angles = z @ params["fixed.frequencies"].T + params["fixed.phases"]
            z = angles.cos() * self.n_waves**-0.25
        return mean + network(params, "decoder", z) if self.nonlinear else mean

    def reader(self, params: Weights) -> Linear:
        prefix = "reader." if self.nonlinear else ""
        noise = noise_of(params, prefix)
        return Linear(params[f"{prefix}loadings"], params[f"{prefix}mean"], noise)

    def correction(self, params: Weights, batch: Block, reader: Linear, guess: Tensor) -> Tensor:
        """The encoder network's output. It sees gaps filled from the latents ``guess``."""
        if batch.observed is None:
            inputs = torch.nn.functional.pad(batch.values, (0, batch.values.shape[1]))
            return network(params, "encoder", inputs)
        filled = batch.values.where(batch.observed, guess @ reader.loadings.T + reader.mean)
        inputs = torch.cat([filled, (~batch.observed).to(filled.dtype)], dim=1)
        return network(params, "encoder", inputs) * batch.observed.any(dim=1, keepdim=True)

    def from_guide(self, params: Weights, q: tuple, noise: Tensor) -> dict[str, Tensor]:
        """The guide's draws that standard normal ``noise``, (S, n or 1, K + n_top), stands for."""
        z = self.pushed(self.distribution(q), noise[..., : self.k])
        if not self.n_top:
            return {"z": z}
        return {"z": z, "u": self.pushed(self.top_guide(params, z), noise[..., self.k :])}

    def from_prior(self, params: Weights, batch: Block | None, noise: Tensor) -> dict[str, Tensor]:
        """Likewise for the prior."""
        top = self.pushed(self.top_prior(params), noise[..., self.k :]) if self.n_top else None
        z = self.pushed(self.prior(params, batch, top), noise[..., : self.k])
        return {"z": z} if top is None else {"z": z, "u": top}

    @property
    @abstractmethod
    def q_size(self) -> int: ...

    @abstractmethod
    def top_prior(self, params: Weights) -> Any: ...

    @abstractmethod
    def prior(self, params: Weights, batch: Block | None, top: Tensor | None) -> Any: ...

    @abstractmethod
    def top_guide(self, params: Weights, z: Tensor) -> Any: ...

    @abstractmethod
    def encode(self, params: Weights, batch: Block) -> tuple: ...

    @abstractmethod
    def distribution(self, q: tuple) -> Any: ...

    @abstractmethod
    def pushed(self, distribution: Any, noise: Tensor) -> Tensor:
        """The draws from ``distribution`` that standard normal ``noise`` stands for."""

    @abstractmethod
    def training_nodes(self, params: Weights, q: tuple) -> Nodes:
        """Random nodes whose weighted ELBO has an unbiased gradient."""

    @abstractmethod
    def refined(self, params: Weights, batch: Block, q: tuple) -> tuple:
        """``q`` moved towards the posterior by the decoder alone."""

    @abstractmethod
    def around(self, z: Tensor) -> tuple:
        """A ``q`` close about ``z``."""


def noise_of(params: Weights, prefix: str = "") -> Tensor:
    return NOISE_FLOOR + params[f"{prefix}log_noise"].exp()


class GaussianAutoencoder(Autoencoder):
    """``q`` is a mean and the lower-triangular root of a covariance."""

    # At the start, u explains this share of the variance of as many entries of z.
    SHARED = 0.64

    @property
    def q_size(self) -> int:
        return self.k * (self.k + 1)

    def start(self, linear: Linear) -> Weights:
        params = super().start(linear)
        if self.n_top:
            params |= new_network("down", [self.n_top, TOP_WIDTH, 2 * self.k])
            params |= new_network("up", [self.k, TOP_WIDTH, 2 * self.n_top])
        return params

    def top_prior(self, params: Weights) -> Any:
        return dist.Normal(params["mean"].new_zeros(self.n_top), 1.0, validate_args=False)

    def prior(self, params: Weights, batch: Block | None, top: Tensor | None) -> Any:
        if top is None:
            return dist.Normal(params["mean"].new_zeros(self.k), 1.0, validate_args=False)
        return self._given(params, "down", top, self.k)

    def top_guide(self, params: Weights, z: Tensor) -> Any:
        return self._given(params, "up", z, self.n_top)

    def _given(self, params: Weights, name: str, other: Tensor, size: int) -> Any:
        """One layer given the other. With the network at zero, both have standard marginals."""
        link = self.SHARED**0.5 * torch.eye(other.shape[-1], size, dtype=other.dtype)
        shift, log_scale = network(params, name, other).chunk(2, dim=-1)
        scale = (1 - link.square().sum(dim=0)).sqrt() * _bounded(log_scale).exp()
        return dist.Normal(other @ link + shift, scale, validate_args=False)

    def encode(self, params: Weights, batch: Block) -> tuple:
        reader = self.reader(params)
        linear = posterior(reader, batch)
        if not self.hidden:
            return linear.loc, linear.scale_tril
        outputs = self.correction(params, batch, reader, linear.loc)
        shape = _bounded(outputs[:, self.k :]).unflatten(1, (self.k, self.k))
        stretch = shape.tril(-1) + shape.diagonal(dim1=1, dim2=2).exp().diag_embed()
        return linear.loc + outputs[:, : self.k], linear.scale_tril @ stretch

    def distribution(self, q: tuple) -> Any:
        return dist.MultivariateNormal(q[0], scale_tril=q[1], validate_args=False)

    def pushed(self, distribution: Any, noise: Tensor) -> Tensor:
        if isinstance(distribution, dist.Normal):
            return distribution.loc + distribution.scale * noise
        return distribution.loc + torch.einsum("nij,snj->sni", distribution.scale_tril, noise)

    def training_nodes(self, params: Weights, q: tuple) -> Nodes:
        noise = random_normal(1, len(q[0]), self.k + self.n_top)
        values = self.from_guide(params, q, torch.cat([noise, -noise]))
        return Nodes(values, noise.new_full((2, 1), 0.5), exact=False)

    def refined(self, params: Weights, batch: Block, q: tuple) -> tuple:
        """Linearise the decoder across ``q``, take that model's posterior, and repeat."""
        mean, root = q
        weights = batch.observed / noise_of(params)
        identity = torch.eye(self.k, dtype=mean.dtype)
        for step in (0.5, 0.7, 0.7, 1, 1, 1):
            axes = root.movedim(-1, 0)
            above, below = self.decode(params, torch.stack([mean + axes, mean - axes]))
            slopes = torch.linalg.solve_triangular(
                root.mT, (above - below).movedim(0, 1) / 2, upper=True
            )
            weighted = slopes * weights[:, None]
            errors = batch.values - (above + below).mean(dim=0) / 2
            upper = torch.linalg.cholesky((weighted @ slopes.mT + identity).flip(1, 2)).flip(1, 2)
            root = torch.linalg.solve_triangular(upper.mT, identity, upper=False)
            pull = weighted @ errors[..., None] - mean[..., None]
            mean = mean + step * (root @ (root.mT @ pull))[..., 0]
        return mean, root

    def around(self, z: Tensor) -> tuple:
        return z, 0.1 * torch.eye(self.k, dtype=z.dtype).expand(len(z), -1, -1)


def _bounded(values: Tensor) -> Tensor:
    """Nearly the identity, but safe to exponentiate however far a network extrapolates."""
    return 8 * torch.tanh(values / 8)
