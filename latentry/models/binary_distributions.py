"""Distributions over K yes/no features, each with nodes that average a row's ELBO exactly.

The log-joint is a quadratic in ``z`` plus a term for each independent group. So its expectation
is its value at the mean, plus what each group adds as it runs through its states while the others
stay at their means. That takes a few nodes for each feature, where enumeration takes 2^K.
"""

from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from latentry.data.features import Groups, singletons, states


class _Features(dist.TorchDistribution):
    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.independent(constraints.boolean, 1)


class Tables(_Features):
    """Independent groups of features, each with an (n, 2^size) table of log-weights."""

    def __init__(self, groups: Groups, tables: list[Tensor]) -> None:
        self.groups, self.tables = groups, [table.log_softmax(-1) for table in tables]
        size = torch.Size([sum(map(len, groups))])
        super().__init__(tables[0].shape[:-1], size, validate_args=False)

    @classmethod
    def ising(cls, groups: Groups, fields: Tensor, coupling: Tensor) -> Tables:
        """Proportional to ``exp(fields @ z + z @ coupling @ z / 2)`` within each group."""
        tables = [
            ising_table(fields[..., list(g)], coupling[..., list(g), :][..., list(g)])
            for g in groups
        ]
        return cls(groups, tables)

    @property
    def mean(self) -> Tensor:
        return self._joined([t.exp() @ _states(len(g)) for g, t in self._parts()])

    def expand(self, batch_shape: Any, _instance: Any = None) -> Tables:
        return Tables(self.groups, [table.expand(*batch_shape, -1) for table in self.tables])

    def sample(self, sample_shape: Any = ()) -> Tensor:
        draws = [dist.Categorical(logits=table).sample(sample_shape) for table in self.tables]
        return self._joined([_states(len(g))[d] for g, d in zip(self.groups, draws, strict=True)])

    def log_prob(self, value: Tensor) -> Tensor:
        total = value.new_zeros(())
        for group, table in self._parts():
            state = value[..., list(group)].round() @ 2.0 ** torch.arange(len(group)).double()
            total = total + dist.Categorical(logits=table, validate_args=False).log_prob(state)
        return total

    def nodes(self) -> tuple[Tensor, Tensor]:
        """(S, n, K) values and their (S, n) weights."""
        mean = self.mean
        values, weights = [mean[None]], [torch.full_like(mean[None, :, 0], 1 - len(self.groups))]
        for group, table in self._parts():
            values.append(mean.repeat(table.shape[1], 1, 1))
            values[-1][..., list(group)] = _states(len(group))[:, None]
            weights.append(table.exp().T)
        return torch.cat(values), torch.cat(weights)

    def _parts(self) -> Any:
        return zip(self.groups, self.tables, strict=True)

    def _joined(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, -1)[..., torch.tensor(sum(self.groups, ())).argsort()]


class PinnedMixture(_Features):
    """Factorized parts with (n, M) log-weights, and (n, M, K) logits and pins.

    A pin of 1 or -1 holds a feature on or off, and no state agrees with the pins of two parts.
    """

    def __init__(self, log_weights: Tensor, logits: Tensor, pins: Tensor) -> None:
        self.log_weights, self.pins = log_weights.log_softmax(-1), pins
        self.logits = logits.where(pins == 0, 1000.0 * pins)
        super().__init__(log_weights.shape[:-1], logits.shape[-1:], validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        part = dist.OneHotCategorical(logits=self.log_weights).sample(sample_shape)
        return torch.bernoulli((part[..., None] * self.logits).sum(-2).sigmoid())

    def log_prob(self, value: Tensor) -> Tensor:
        value = value[..., None, :]
        agrees = ((self.pins == 0) | (2 * value - 1 == self.pins)).all(-1)
        within = bernoullis(self.logits).log_prob(value)
        return (self.log_weights + within).where(agrees, 0.0).sum(-1)

    def nodes(self) -> tuple[Tensor, Tensor]:
        values, weights = zip(*map(bernoulli_nodes, self.logits.unbind(1)), strict=True)
        weights = torch.stack(weights) * self.log_weights.exp().T[:, None]
        return torch.cat(values), weights.flatten(0, 1)


def bernoullis(logits: Tensor) -> dist.Independent:
    return dist.Bernoulli(logits=logits, validate_args=False).to_event(1)


def bernoulli_nodes(logits: Tensor) -> tuple[Tensor, Tensor]:
    tables = torch.stack([torch.zeros_like(logits), logits], -1).unbind(-2)
    return Tables(singletons(logits.shape[-1]), list(tables)).nodes()


def ising_table(fields: Tensor, coupling: Tensor) -> Tensor:
    """(..., 2^K) values of ``fields @ z + z @ coupling @ z / 2``."""
    z = _states(fields.shape[-1])
    return fields @ z.T + coupling.flatten(-2) @ (z[:, :, None] * z[:, None]).flatten(1).T / 2


def _states(n_features: int) -> Tensor:
    return torch.from_numpy(states(n_features))
