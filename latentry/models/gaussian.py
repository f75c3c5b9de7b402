"""The Pyro pair for PPCA and factor analysis. The guide is the exact posterior."""

from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from latentry.core import Array, Block, Linear
from latentry.models.program import (
    Nodes,
    Program,
    bind_linear,
    free_linear,
    observe,
    row_plate,
    sigma_points,
    take,
)


class GaussianProgram(Program):
    """Columns with one number in ``groups`` share their noise; with None, none do."""

    exact_guide = True

    def __init__(self, groups: Array | None = None) -> None:
        self.groups = None if groups is None else torch.tensor(groups)

    def model(self, params: Linear, data: Block, rows: Tensor | None = None) -> Tensor:
        with row_plate(data, rows):
            prior = dist.Normal(params.loadings.new_zeros(params.loadings.shape[1]), 1.0)
            z = pyro.sample("z", prior.to_event(1))
            return observe(z @ params.loadings.T + params.mean, params.noise, take(data, rows))

    def guide(self, params: Linear, data: Block, rows: Tensor | None = None) -> Tensor:
        with row_plate(data, rows):
            return pyro.sample("z", posterior(params, take(data, rows)))

    def nodes(self, params: Linear, data: Block, rows: Tensor | None = None) -> Nodes:
        q = posterior(params, take(data, rows))
        return sigma_points(q.loc, q.scale_tril)

    def free(self, params: Linear, data: Block, q: Any = None) -> dict[str, Tensor]:
        return free_linear(params, self.groups)

    def bind(self, free: dict[str, Tensor]) -> Linear:
        return bind_linear(free, self.groups)


def posterior(params: Linear, batch: Block) -> dist.MultivariateNormal:
    """``p(z | observed cells)`` for each row."""
    loadings, k = params.loadings, params.loadings.shape[1]
    weights = 1 / params.noise if batch.observed is None else batch.observed / params.noise
    products = (loadings[:, :, None] * loadings[:, None]).flatten(1)
    precision = (weights @ products).unflatten(-1, (k, k)) + torch.eye(k, dtype=loadings.dtype)
    # The Cholesky factor of the reversed matrix gives that of its inverse with one solve.
    upper = torch.linalg.cholesky(precision.flip(-1, -2)).flip(-1, -2)
    identity = torch.eye(k, dtype=loadings.dtype)
    root = torch.linalg.solve_triangular(upper.mT, identity, upper=False)
    linear = ((batch.values - params.mean) * weights) @ loadings
    mean = (linear[:, None] @ root @ root.mT)[:, 0]
    return dist.MultivariateNormal(mean, scale_tril=root, validate_args=False)
