"""What SVI, NUTS and the cross-check ask of a Pyro model/guide pair."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from latentry.core import NOISE_FLOOR, Block, Linear


class Nodes(NamedTuple):
    """Values of the latent sites at which to average, for an expectation under the guide."""

    values: dict[str, Tensor]  # by site: (S, n, ...)
    weights: Tensor  # (S, n) or (S, 1), adding to one over S
    exact: bool = True  # if not, they are independent draws and the average has an error
    rough: Tensor | None = None  # the weights of a coarser rule, whose difference is the error


class Program(ABC):
    """A pair in torch. ``params`` holds tensors, and ``data`` is a `Block` of tensors.

    Every site lies in the plate ``rows``, and has that as its only batch dimension. The latent
    site is ``z``, and the observed site ``x``. ``rows`` picks a minibatch; None is all of them.
    """

    # Whether the guide is the exact posterior, so that one draw gives the ELBO with no noise.
    exact_guide = False

    @abstractmethod
    def model(self, params: Any, data: Block, rows: Tensor | None = None) -> Any: ...

    @abstractmethod
    def guide(self, params: Any, data: Block, rows: Tensor | None = None) -> Any: ...

    @abstractmethod
    def nodes(self, params: Any, data: Block, rows: Tensor | None = None) -> Nodes: ...

    @abstractmethod
    def free(self, params: Any, data: Block, q: Any = None) -> dict[str, Tensor]:
        """Unconstrained values for SVI to move. A guide with its own adds them, from ``q``."""

    @abstractmethod
    def bind(self, free: dict[str, Tensor]) -> Any:
        """The ``params`` that `model` and `guide` take."""

    def fitted(self, params: Any) -> Any:
        """``params`` without anything that belongs to particular rows."""
        return params

    def n_nodes(self, params: Any) -> int:
        """How many nodes a row has, which decides how many rows are traced at once."""
        return 2 * params.loadings.shape[1]


def row_plate(data: Block, rows: Tensor | None) -> pyro.plate:
    return pyro.plate("rows", len(data.values), subsample=rows, dim=-1)


def take(data: Block, rows: Tensor | None) -> Block:
    """A minibatch. What lies under the mask becomes zero, so that it reaches no gradient."""
    parts: list[Any] = [data.values, data.observed, data.extra]
    values, observed, extra = (a if a is None or rows is None else a[rows] for a in parts)
    return Block(values if observed is None else values.where(observed, 0.0), observed, extra)


def observe(mean: Tensor, noise: Tensor, batch: Block) -> Tensor:
    """The site ``x``, which counts observed cells only."""
    cells = dist.Normal(mean, noise.sqrt(), validate_args=False)
    masked = cells if batch.observed is None else cells.mask(batch.observed)
    return pyro.sample("x", masked.to_event(1), obs=batch.values)


def free_linear(params: Linear, groups: Tensor | None) -> dict[str, Tensor]:
    """The noise is the floor plus a square, so a noise at its floor has no gradient."""
    noise = params.noise
    if groups is not None:
        noise = noise.new_zeros(int(groups.max()) + 1).scatter(0, groups, noise)
    root = (noise - NOISE_FLOOR).clamp(min=1e-10 * NOISE_FLOOR).sqrt()
    return {"loadings": params.loadings, "mean": params.mean, "noise_root": root}


def bind_linear(free: dict[str, Tensor], groups: Tensor | None) -> Linear:
    noise = NOISE_FLOOR + free["noise_root"] ** 2
    return Linear(free["loadings"], free["mean"], noise if groups is None else noise[groups])


def sigma_points(mean: Tensor, root: Tensor) -> Nodes:
    """2K values of ``z`` that average any quadratic exactly, under ``N(mean, root root')``."""
    k = mean.shape[-1]
    offsets = k**0.5 * root.expand(*mean.shape, k).movedim(-1, 0)
    weights = torch.full((2 * k, 1), 0.5 / k, dtype=mean.dtype)
    return Nodes({"z": torch.cat([mean + offsets, mean - offsets])}, weights)
