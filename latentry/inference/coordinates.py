"""A `Joint` as a potential over one unconstrained vector, in which it is nearly a unit normal."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import numpy as np
import torch
from pyro import poutine
from scipy.optimize import minimize
from torch import Tensor
from torch.distributions import biject_to

from latentry.core import Array
from latentry.models.joint import Joint

# The most numbers for which a Hessian is worth its cost.
LARGEST_DENSE = 2500
# Where the mode is flatter than this, the whitened scale is as if it had this curvature.
LEAST_CURVATURE = 0.1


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
        self.potential = self._compiled()
        if not np.isfinite(self.slope(torch.zeros_like(self.center))[0]):
            raise ValueError("the posterior density is not finite at the fitted values")
        if joint.whiten and len(self.center) <= LARGEST_DENSE:
            self._whiten()

    def slope(self, u: Tensor) -> tuple[float, Tensor]:
        """The potential and its gradient; infinity where a matrix cannot be factored."""
        u = u.detach().requires_grad_()
        try:
            value = self.potential(u)
        except RuntimeError as error:  # a compiled function raises no narrower type
            if "linalg" not in str(error):
                raise
            return np.inf, torch.zeros_like(u)
        return value.item(), torch.autograd.grad(value, u)[0]

    def draws(self, points: Tensor) -> dict[str, Array]:
        """The joint's draws at (S, P) points."""
        sites = self._sites(self._vector(points))[0]
        return self.joint.draws({name: value.detach().numpy() for name, value in sites.items()})

    def _vector(self, u: Tensor) -> Tensor:
        return self.center + (u if self.root is None else u @ self.root.T)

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

    def _potential(self, u: Tensor) -> Tensor:
        sites, volume = self._sites(self._vector(u))
        trace = poutine.trace(poutine.condition(self.joint.model, sites)).get_trace()
        return -(trace.log_prob_sum() + volume)

    def _compiled(self) -> Callable[[Tensor], Tensor]:
        if not self.joint.static:
            return self._potential
        return compiled(self._potential, torch.zeros_like(self.center))

    def _whiten(self) -> None:
        def cost(u: Array) -> tuple[float, Array]:
            value, gradient = self.slope(torch.tensor(u))
            return (value, gradient.numpy()) if np.isfinite(value) else (1e30, np.zeros_like(u))

        found = minimize(
            cost, np.zeros(len(self.center)), jac=True, method="L-BFGS-B", options={"maxiter": 500}
        )
        mode = torch.tensor(found.x)
        hessian = torch.autograd.functional.hessian(self._potential, mode)
        scale = hessian.diagonal().abs().clamp(min=LEAST_CURVATURE).rsqrt()
        values, vectors = torch.linalg.eigh(hessian * scale * scale[:, None])
        root = scale[:, None] * vectors
        least = LEAST_CURVATURE * root.square().sum(0)
        self.center, self.root = self.center + mode, root * values.abs().maximum(least).rsqrt()
        self.potential = self._compiled()


def compiled(function: Callable[[Tensor], Tensor], example: Tensor) -> Callable[[Tensor], Tensor]:
    """The function's tensor operations, recorded once, so that Pyro's handlers cost nothing."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracer warns of every constant that it records
        traced = torch.jit.trace(function, example, check_trace=False)

    def run(point: Tensor) -> Tensor:
        with torch.jit.optimized_execution(False):  # optimising costs more than it saves
            return traced(point)

    return run
