"""The Pyro pair for sparse coding. In the prior and the guide, each code is zero or Gaussian."""

from dataclasses import replace
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import logsigmoid

from latentry.core import Block
from latentry.models.program import (
    Nodes,
    bind_linear,
    free_linear,
    observe,
    row_plate,
    take,
)
from latentry.models.sources import PerRowProgram, WithRows


class ZeroOrNormal(dist.TorchDistribution):
    """Normal with the log-odds ``logits``, and else exactly zero."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real

    def __init__(self, logits: Tensor, loc: Tensor, scale: Tensor) -> None:
        self.logits, self.loc, self.scale = torch.broadcast_tensors(logits, loc, scale)
        super().__init__(self.loc.shape, validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        slab = dist.Normal(self.loc, self.scale).sample(sample_shape)
        return slab * (torch.rand_like(slab) < self.logits.detach().sigmoid())

    def log_prob(self, value: Tensor) -> Tensor:
        slab = dist.Normal(self.loc, self.scale, validate_args=False).log_prob(value)
        return (slab + logsigmoid(self.logits)).where(value != 0, logsigmoid(-self.logits))

    def nodes(self) -> Nodes:
        """Exact for a row's ELBO: each code goes to its three nodes, the rest to their means."""
        active, k = self.logits.sigmoid(), self.loc.shape[1]
        mean = active * self.loc
        own = torch.stack([0 * mean, self.loc - self.scale, self.loc + self.scale])
        values = torch.where(torch.eye(k, dtype=torch.bool)[:, None], own[:, None], mean)
        weights = torch.stack([1 - active, active / 2, active / 2]).mT.flatten(0, 1)
        return Nodes(
            {"z": torch.cat([values.flatten(0, 1), mean[None]])},
            torch.cat([weights, torch.full_like(weights[:1], 1 - k)]),
        )


class SparseProgram(PerRowProgram):
    def model(self, params: Any, data: Block, rows: Tensor | None = None) -> Tensor:
        with row_plate(data, rows):
            prior = params.prior
            codes = ZeroOrNormal(prior.rates.logit(), prior.means, prior.variances.sqrt())
            z = pyro.sample("z", codes.to_event(1))
            return observe(z @ params.loadings.T + params.mean, params.noise, take(data, rows))

    def guide(self, params: WithRows, data: Block, rows: Tensor | None = None) -> Tensor:
        with row_plate(data, rows):
            return pyro.sample("z", _q(params, rows).to_event(1))

    def nodes(self, params: WithRows, data: Block, rows: Tensor | None = None) -> Nodes:
        return _q(params, rows).nodes()

    def n_nodes(self, params: Any) -> int:
        n_columns, k = params.loadings.shape
        return (3 * k + 1) * -(-k // n_columns)  # codes can be wider than the rows

    def free(self, params: Any, data: Block, q: Any = None) -> dict[str, Tensor]:
        """``q`` is needed: gradient steps cannot find which atoms a row uses."""
        prior, sd = params.prior, q.slab_variance.T.sqrt().expand_as(q.logit.T)
        unit = sd.log().mean(0).exp()
        codes = torch.stack([q.logit.T, q.slab_mean.T / unit, sd.log()]) / self.pace(len(sd))
        shapes = torch.stack([prior.rates.logit(), prior.means, prior.variances.log()])
        return free_linear(params, None) | {"shapes": shapes, "codes": codes, "unit": unit}

    def bind(self, free: dict[str, Tensor]) -> WithRows:
        linear, (odds, means, logs) = bind_linear(free, None), free["shapes"]
        prior = replace(self.like.prior, rates=odds.sigmoid(), means=means, variances=logs.exp())
        logits, loc, log_sd = free["codes"] * self.pace(free["codes"].shape[1])
        rows = (logits, loc * free["unit"].detach(), log_sd.exp())
        return WithRows(linear.loadings, linear.mean, linear.noise, prior, rows)


def _q(params: WithRows, rows: Tensor | None) -> ZeroOrNormal:
    return ZeroOrNormal(*(part if rows is None else part[rows] for part in params.rows))
