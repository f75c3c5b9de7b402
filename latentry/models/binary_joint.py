"""Binary features for NUTS, which cannot move them: every state of ``z`` is summed out."""

from dataclasses import replace

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from latentry.core import Array, Block
from latentry.data.features import COUPLING_SCALE, Binary
from latentry.models.binary import PriorSpace, prior_logits, quadratic
from latentry.models.binary_distributions import ising_table
from latentry.models.joint import Joint, linear_draws, linear_start, sample_linear
from latentry.priors import Priors


class BinaryJoint(Joint):
    """Each rate is uniform, and each log odds ratio of a grouped prior is normal."""

    def __init__(self, fitted: Binary, space: PriorSpace, data: Block, priors: Priors) -> None:
        self.fitted, self.space, self.data, self.priors = fitted, space, data, priors
        ties = space.ties
        used = torch.zeros_like(ties.low).index_add(0, ties.cells.ravel(), fitted.counts.ravel())
        self.learned = torch.nonzero((used > 0) & ties.learned)[:, 0]
        self.own = {
            "logits": space.start["logits"][self.learned],
            "coupling": space.start["coupling"],
        }
        self.own = {name: value for name, value in self.own.items() if len(value)}

    def model(self) -> None:
        linear = sample_linear(self.priors)
        kinds = {"logits": (dist.Logistic, 1.0), "coupling": (dist.Normal, COUPLING_SCALE)}
        sites = {
            name: pyro.sample(
                name, kinds[name][0](torch.zeros_like(value), kinds[name][1]).to_event(1)
            )
            for name, value in self.own.items()
        }
        params = replace(self.fitted, **vars(linear), **self._prior(sites))
        pyro.factor("x", log_evidence(params, self.data, "coupling" in sites).sum())

    def start(self) -> dict[str, Tensor]:
        return linear_start(self.fitted, self.priors) | self.own

    def draws(self, sites: dict[str, Array]) -> dict[str, Array]:
        each = [
            self._prior({name: torch.tensor(sites[name][s]) for name in self.own})
            for s in range(len(sites["mean"]))
        ]
        names = {"logits", *self.own}
        priors = {name: torch.stack([prior[name] for prior in each]).numpy() for name in names}
        return linear_draws(sites, self.priors) | priors

    def _prior(self, sites: dict[str, Tensor]) -> dict[str, Tensor]:
        free = self.space.start | sites
        if "logits" in sites:
            free["logits"] = self.space.start["logits"].scatter(0, self.learned, sites["logits"])
        return self.space.unbounded(free["logits"], free["coupling"])


def log_evidence(params: Binary, data: Block, grouped: bool) -> Tensor:
    """Each row's ``log p(x | labels)``."""
    logits, (linear, gram) = prior_logits(params, data), quadratic(params, data)
    all_off = dist.Normal(params.mean, params.noise.sqrt()).log_prob(data.values)
    all_off = all_off if data.observed is None else all_off * data.observed
    total = all_off.sum(-1) + ising_table(linear + logits, params.coupling - gram).logsumexp(-1)
    if not grouped:
        return total - torch.nn.functional.softplus(logits, threshold=40).sum(-1)
    for group in map(list, params.groups):
        total = total - ising_table(logits[:, group], params.coupling[group][:, group]).logsumexp(
            -1
        )
    return total
