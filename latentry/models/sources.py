"""The Pyro pair for noisy ICA. The guide is a full Gaussian for each row."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import pi, sqrt
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from latentry.core import Array, Block, Linear
from latentry.models import gaussian
from latentry.models.program import (
    Nodes,
    Program,
    bind_linear,
    free_linear,
    observe,
    row_plate,
    take,
)

# The rule for each source: this many nodes, this far apart in standard deviations.
N_NODES, SPACING = 20, 0.7


def _student(prior: Any) -> dist.Distribution:
    return dist.StudentT(prior.df, 0.0, prior.scale * sqrt(1 - 2 / prior.df), validate_args=False)


def _laplace(prior: Any) -> dist.Distribution:
    return dist.Laplace(0.0, prior.scale / sqrt(2), validate_args=False)


def _logistic(prior: Any) -> dist.Distribution:
    return dist.Logistic(0.0, prior.scale * sqrt(3) / pi, validate_args=False)


def _mixture(prior: Any) -> dist.Distribution:
    which = dist.Categorical(logits=prior.weights.T.log(), validate_args=False)
    parts = dist.Normal(prior.means.T, prior.variances.T.sqrt(), validate_args=False)
    return dist.MixtureSameFamily(which, parts, validate_args=False)


# By a prior's name, its distribution over the K sources as a batch.
DISTRIBUTIONS: dict[str, Callable[[Any], dist.Distribution]] = {
    "student": _student,
    "laplace": _laplace,
    "logistic": _logistic,
    "mixture": _mixture,
}


@dataclass(frozen=True)
class WithRows(Linear):
    """Parameters, and the guide's own values for each row."""

    prior: Any
    rows: tuple[Tensor, ...]


class PerRowProgram(Program):
    """A pair whose guide has free values for each row.

    ``like`` is a set of parameters with the type, and the kind of prior, that are meant.
    """

    def __init__(self, like: Any, groups: Array | None, minibatch: bool = False) -> None:
        self.like, self.minibatch = like, minibatch
        self.groups = None if groups is None else torch.tensor(groups)

    def pace(self, n_rows: int) -> float:
        """A row's values move the mean ELBO 1/n as much as shared ones do; this evens them out.

        Adam, which runs minibatches, scales each value by itself.
        """
        return 1.0 if self.minibatch else sqrt(n_rows)

    def fitted(self, params: WithRows) -> Any:
        names = ("loadings", "mean", "noise", "prior")
        return replace(self.like, **{name: getattr(params, name) for name in names})


class SourceProgram(PerRowProgram):
    def model(self, params: Any, data: Block, rows: Tensor | None = None) -> Tensor:
        batch = take(data, rows)
        with row_plate(data, rows):
            prior = DISTRIBUTIONS[params.prior.name](params.prior).to_event(1)
            z = pyro.sample("z", _unless_blank(prior, batch))
            return observe(z @ params.loadings.T + params.mean, params.noise, batch)

    def guide(self, params: WithRows, data: Block, rows: Tensor | None = None) -> Tensor:
        mean, root = row_guide(params, data, rows)
        q = dist.MultivariateNormal(mean, scale_tril=root, validate_args=False)
        with row_plate(data, rows):
            return pyro.sample("z", _unless_blank(q, take(data, rows)))

    def nodes(self, params: WithRows, data: Block, rows: Tensor | None = None) -> Nodes:
        return additive_nodes(*row_guide(params, data, rows))

    def n_nodes(self, params: Any) -> int:
        return N_NODES + 3 * params.loadings.shape[1]

    def free(self, params: Any, data: Block, q: Any = None) -> dict[str, Tensor]:
        (n, k), prior = (len(data.values), params.loadings.shape[1]), params.prior
        move, stretch = data.values.new_zeros(n, k), data.values.new_zeros(n, k, k)
        if q is not None:
            plain, root = gaussian.posterior(params, take(data, None)), q.root.movedim(2, 0)
            unit = torch.linalg.inv(plain.scale_tril)
            move = (unit @ (q.mean.T - plain.loc)[..., None])[..., 0]
            stretch = torch.linalg.cholesky((unit @ root.mT) @ (root @ unit.mT))
            stretch = stretch.tril(-1) + stretch.diagonal(0, 1, 2).log().diag_embed()
        free = free_linear(params, self.groups) | {"scale": prior.scale}
        if prior.learns:
            free["shapes"] = torch.stack([prior.weights.log(), prior.means, prior.variances.log()])
        lower = stretch[:, *torch.tril_indices(k, k)]
        return free | {"move": move / self.pace(n), "stretch": lower / self.pace(n)}

    def bind(self, free: dict[str, Tensor]) -> WithRows:
        linear, (n, k) = bind_linear(free, self.groups), free["move"].shape
        prior = replace(self.like.prior, scale=free["scale"].detach())  # the loadings have its job
        if prior.learns:
            logits, means, logs = free["shapes"]
            prior = replace(prior, weights=logits.softmax(0), means=means, variances=logs.exp())
        stretch = free["stretch"].new_zeros(n, k, k)
        stretch[:, *torch.tril_indices(k, k)] = free["stretch"] * self.pace(n)
        stretch = stretch.tril(-1) + stretch.diagonal(0, 1, 2).exp().diag_embed()
        rows = (free["move"] * self.pace(n), stretch)
        return WithRows(linear.loadings, linear.mean, linear.noise, prior, rows)


class HeldShapes(SourceProgram):
    """The same pair, in which no gradient reaches the prior's shapes."""

    def bind(self, free: dict[str, Tensor]) -> WithRows:
        return super().bind(free | {"shapes": free["shapes"].detach()})


def row_guide(params: WithRows, data: Block, rows: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's mean, and the lower triangular root of its covariance.

    It is the posterior under a standard normal prior, moved and stretched in that posterior's own
    units, so that it follows the parameters as they change.
    """
    plain = gaussian.posterior(params, take(data, rows))
    move, stretch = (part if rows is None else part[rows] for part in params.rows)
    return plain.loc + (plain.scale_tril * move[:, None]).sum(2), plain.scale_tril @ stretch


def additive_nodes(mean: Tensor, root: Tensor) -> Nodes:
    """A rule for a quadratic plus functions of single sources, under ``N(mean, root root')``.

    All sources run together through a randomly shifted grid, which averages each one's function
    without bias but takes them to be perfectly correlated. Mixed differences, which are zero for
    such functions, then put the quadratic's correlations right.
    """
    (n, k), covariance = mean.shape, root @ root.mT
    sd = covariance.diagonal(0, -2, -1).sqrt().expand(n, k)
    grid = SPACING * (
        torch.arange(N_NODES)[:, None] + torch.rand(n, dtype=mean.dtype) - N_NODES / 2
    )
    fine = (-(grid**2) / 2).exp() * (SPACING / sqrt(2 * pi))
    coarse = 2 * fine * (torch.arange(N_NODES) % 2)[:, None]

    own = sd.diag_embed().movedim(1, 0)[:-1]
    later = (covariance / sd[:, :, None] - sd[:, None]).triu(1).movedim(1, 0)[:-1]
    offsets = torch.cat([grid[..., None] * sd, own + later, own, later, 0 * sd[None]])
    signs = torch.tensor([1.0, -1.0, -1.0]).repeat_interleave(k - 1)[:, None].expand(-1, n)
    # The last node, at the mean, takes what is left of a total weight of one.
    weights, rough = (torch.cat([w, signs, k - w.sum(0, keepdim=True)]) for w in (fine, coarse))
    return Nodes({"z": mean + offsets}, weights, rough=rough)


def _unless_blank(distribution: dist.Distribution, batch: Block) -> dist.Distribution:
    """A row with nothing observed has the prior as its posterior, and adds nothing to the ELBO."""
    if batch.observed is None or (seen := batch.observed.any(1)).all():
        return distribution
    return distribution.expand([len(seen)]).mask(seen)
