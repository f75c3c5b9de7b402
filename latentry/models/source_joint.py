"""Noisy ICA with priors on its parameters, in coordinates that suit NUTS.

The sources cannot be integrated out, and at low noise they pin the loadings. So a row's sources
are measured from where its guide puts them, which follows the parameters, and the parameters are
whitened by their information. The priors' shapes stay at their fitted values.
"""

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from latentry.core import NOISE_FLOOR, Array, Block
from latentry.models.joint import Joint, sample_linear
from latentry.models.program import observe, row_plate
from latentry.models.sources import DISTRIBUTIONS, WithRows, row_guide
from latentry.priors import Priors


class SourceJoint(Joint):
    """``information`` is Fisher's: of each column's loadings and mean, then each group's noise."""

    whiten = False

    def __init__(self, fitted: WithRows, data: Block, priors: Priors, information: Tensor) -> None:
        self.fitted, self.data, self.priors = fitted, data, priors
        self.weights = torch.column_stack([fitted.loadings, fitted.mean])
        units = torch.full_like(self.weights[0], priors.loading_scale)
        units[-1] = priors.mean_scale
        known = torch.cat([(priors.scale[:, None] * units).flatten() ** -2, priors.noise_rate**2])
        precision, size = information + known.diag(), self.weights.numel()

        # Given the noise, the weights are normal about a point that moves with it.
        factor = torch.linalg.cholesky(precision[:size, :size])
        self.root = torch.linalg.solve_triangular(factor, torch.eye(size).double(), upper=False).T
        self.follow = -torch.cholesky_solve(precision[:size, size:], factor)
        own = precision.diagonal()[size:] + (precision[:size, size:] * self.follow).sum(0)
        self.noise = torch.zeros_like(own).scatter(0, priors.groups, fitted.noise - NOISE_FLOOR)
        self.noise_unit = own.maximum(known[size:]).rsqrt()

    def model(self) -> None:
        unit = {
            name: pyro.sample(name, dist.Normal(zero, 1.0).to_event(zero.dim()).mask(False))
            for name, zero in self.start().items()
        }
        values, params, z, log_volume = self._placed(unit)
        poutine.condition(sample_linear, values)(self.priors)
        pyro.factor("volume", log_volume)
        with row_plate(self.data, None):
            pyro.sample("z", DISTRIBUTIONS[params.prior.name](params.prior).to_event(1), obs=z)
            observe(z @ params.loadings.T + params.mean, params.noise, self.data)

    def start(self) -> dict[str, Tensor]:
        like = {"weights": self.root[0], "noise": self.noise, "z": self.fitted.rows[0]}
        return {f"unit_{name}": torch.zeros_like(value) for name, value in like.items()}

    def draws(self, sites: dict[str, Array]) -> dict[str, Array]:
        kept = []
        for each in zip(*sites.values(), strict=True):
            _, params, z, _ = self._placed(dict(zip(sites, map(torch.tensor, each), strict=True)))
            kept.append((params.loadings, params.mean, params.noise, z))
        stacks = (torch.stack(parts).numpy() for parts in zip(*kept, strict=True))
        return dict(zip(("loadings", "mean", "noise", "z"), stacks, strict=True))

    def _placed(
        self, unit: dict[str, Tensor]
    ) -> tuple[dict[str, Tensor], WithRows, Tensor, Tensor]:
        """The values of `sample_linear`'s sites, the parameters, ``z``, and the log-Jacobian."""
        raw = self.noise / self.noise_unit + unit["unit_noise"]
        noise = self.noise_unit * softplus(raw, threshold=40)
        moved = self.root @ unit["unit_weights"] + self.follow @ (noise - self.noise)
        weights = self.weights + moved.view(self.weights.shape)
        values = {"loadings": weights[:, :-1], "mean": weights[:, -1], "noise": noise}
        by_column, fitted = NOISE_FLOOR + noise[self.priors.groups], self.fitted
        params = WithRows(values["loadings"], values["mean"], by_column, fitted.prior, fitted.rows)
        mean, root = row_guide(params, self.data, None)
        z = mean + (root * unit["unit_z"][:, None]).sum(2)
        return values, params, z, logsigmoid(raw).sum() + root.diagonal(0, 1, 2).log().sum()
