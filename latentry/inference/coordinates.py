"""A `Joint` as a potential over one unconstrained vector, in which it is nearly a unit normal."""

import numpy as np
import torch
from pyro import poutine
from scipy.optimize import minimize
from torch import Tensor
from torch.distributions import biject_to

from latentry.core import Array
from latentry.inference.slopes import slope_of
from latentry.models.joint import Joint

# The most numbers for which a Hessian is worth its cost.
LARGEST_DENSE = 2500
# Where the mode is flatter than this, the whitened scale is as if it had this curvature.
LEAST_CURVATURE = 0.1
NUDGE = 1e-6


class Coordinates:
    """``center + root @ u`` is the vector of the sites' unconstrained values."""

    def __init__(self, joint: Joint) -> None:
        self.joint, start = joint, joint.start()
        sites = poutine.trace(poutine.condition(joint.model, start)).get_trace().nodes
        usual = {name: biject_to(sites[name]["fn"].support) for name in start}
        self.transforms = usual | joint.transforms()
        free = {name: self.transforms[name].inv(value) for name, value in start.items()}
        self.shapes = {name: value.shape for name, value in free.items()}
        self.center = torch.cat([value.detach().flatten() for value in free.values()])
        self.root: Tensor | None = None
        self._slope = slope_of(self._potential)
        if not self._slope(self.center)[0].isfinite():
            raise ValueError("the posterior density is not finite at the fitted values")
        if joint.static:
            self._slope = slope_of(self._potential, self.center)
        if joint.whiten and len(self.center) <= LARGEST_DENSE:
            self._whiten()

    def slope(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The potential and its gradient."""
        if self.root is None:
            return self._slope(self.center + u)
        value, gradient = self._slope(self.center.addmv(self.root, u))
        return value, gradient @ self.root

    def draws(self, points: Tensor) -> dict[str, Array]:
        """The joint's draws at (S, P) points."""
        sites = self._sites(self.center + (points if self.root is None else points @ self.root.T))[
            0
        ]
        return self.joint.draws({name: value.detach().numpy() for name, value in sites.items()})

    def _sites(self, vector: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The sites' values, and the log of the volume that their transforms add."""
        parts = vector.split([shape.numel() for shape in self.shapes.values()], -1)
        sites, volume = {}, vector.new_zeros(())
        for (name, shape), part in zip(self.shapes.items(), parts, strict=True):
            free, transform = part.reshape(vector.shape[:-1] + shape), self.transforms[name]
            sites[name] = transform(free)
            if sites[name] is not free:
                volume = volume + transform.log_abs_det_jacobian(free, sites[name]).sum()
        return sites, volume

    def _potential(self, vector: Tensor) -> Tensor:
        sites, volume = self._sites(vector)
        trace = poutine.trace(poutine.condition(self.joint.model, sites)).get_trace()
        return -(trace.log_prob_sum() + volume)

    def _whiten(self) -> None:
        def cost(u: Array) -> tuple[float, Array]:
            value, gradient = self.slope(torch.tensor(u))
            return (value.item(), gradient.numpy()) if value.isfinite() else (1e30, 0 * u)

        found = minimize(
            cost, np.zeros(len(self.center)), jac=True, method="L-BFGS-B", options={"maxiter": 500}
        )
        mode = torch.tensor(found.x)
        steps = NUDGE * torch.eye(len(mode), dtype=mode.dtype)
        hessian = torch.stack([self.slope(mode + h)[1] - self.slope(mode - h)[1] for h in steps])
        hessian = (hessian + hessian.T) / (4 * NUDGE)
        scale = hessian.diagonal().abs().clamp(min=LEAST_CURVATURE).rsqrt()
        values, vectors = torch.linalg.eigh(hessian * scale * scale[:, None])
        root = scale[:, None] * vectors
        least = LEAST_CURVATURE * root.square().sum(0)
        self.center, self.root = self.center + mode, root * values.abs().maximum(least).rsqrt()
