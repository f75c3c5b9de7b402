"""The NUTS engine: Pyro's sampler on any `Joint`. Call it inside `isolated`.

Chains run in turn. Forked processes hang after threaded torch work, and spawned ones hang in a
script with no main guard.
"""

from collections.abc import Callable, Iterator
from math import exp, inf, isfinite, log2, pi
from typing import Any

import numpy as np
import torch
from pyro.infer import NUTS
from pyro.infer.mcmc.nuts import _TreeInfo
from torch import Tensor

from latentry.core import Array
from latentry.inference.coordinates import Coordinates
from latentry.inference.slopes import Slope, differentiable
from latentry.models.joint import Joint

# Warm-up draws when only the step size has to be found, and when the scales have to be as well.
SHORT_WARMUP = 100
LONG_WARMUP = 300
TARGET_ACCEPTANCE = 0.8
MAX_TREE_DEPTH = 8
# The widest standard deviation of a whitened potential, until this many draws have measured it.
FIRST_WIDTH = 1.3
FEWEST_FOR_WIDTH = 75
SITES = ("u",)
STATS = ("lp", "n_steps", "diverging", "step_size")


def sample(
    joint: Joint,
    chains: int,
    draws: int,
    warmup: int | None = None,
    report: Callable[[str], None] = lambda status: None,
) -> dict[str, Array]:
    """The joint's draws, chain after chain, with the sampler's statistics."""
    space = Coordinates(joint)
    whitened = space.root is not None
    if warmup is None:
        warmup = SHORT_WARMUP if whitened else LONG_WARMUP
    points = space.center.new_empty(chains * draws, len(space.center))
    stats: list[tuple[Any, ...]] = []
    for _ in range(chains):
        start = torch.randn_like(space.center) * (1.0 if whitened else 0.01)
        steps = chain(space.slope, start, warmup, draws, not whitened)
        for point, stat in steps:
            points[len(stats)] = point
            stats.append(stat)
            report(f"NUTS draw {len(stats)} of {chains * draws}")
    return space.draws(points) | dict(
        zip(STATS, map(np.array, zip(*stats, strict=True)), strict=True)
    )


def chain(
    slope: Slope,
    start: Tensor,
    warmup: int,
    draws: int,
    adapt: bool,
    depth: int = MAX_TREE_DEPTH,
) -> Iterator[tuple[Tensor, tuple[Any, ...]]]:
    """Each draw after the warm-up, with its `STATS`.

    ``adapt`` also learns a diagonal mass. Without it, the potential must have about unit scale.
    """
    kernel = _Kernel(slope, start, adapt, depth)
    kernel.setup(warmup)
    width, early = None if adapt else FIRST_WIDTH, []
    for _ in range(warmup):
        early.append(kernel.advance(width)[0])
    if width and warmup >= FEWEST_FOR_WIDTH:
        width = max(float(torch.stack(early[warmup // 3 :]).std(0).max()), 1.0)
    for _ in range(draws):
        yield kernel.advance(width)


class _Kernel(NUTS):
    """Pyro builds the trees and adapts. The leapfrog step is ours, as it takes a ready gradient."""

    def __init__(self, slope: Slope, start: Tensor, adapt: bool, depth: int) -> None:
        super().__init__(
            potential_fn=lambda point: differentiable(slope, point["u"]),
            step_size=len(start) ** -0.25,
            adapt_mass_matrix=adapt,
            target_accept_prob=TARGET_ACCEPTANCE,
            max_tree_depth=depth,
        )
        self.point = self.initial_params = {"u": start}
        self.slope, self.adapt, self.steps, self.deepest = slope, adapt, 0, depth

    def advance(self, width: float | None) -> tuple[Tensor, tuple[Any, ...]]:
        """One draw, by a path of at most about half an orbit at standard deviation ``width``.

        All orbits of a whitened normal close together, so a path that overshoots its U-turn comes
        back to its start unnoticed, and would go round and round.
        """
        if width is not None:
            half_orbit = round(log2(pi * width / self.step_size))
            self._max_tree_depth = min(max(half_orbit, 1), self.deepest)
        self.steps, before = 0, len(self._divergences)
        self.point = self.sample(self.point)
        lp, diverged = -float(self._potential_energy_last), len(self._divergences) > before
        return self.point["u"], (lp, self.steps, diverged, self.step_size)

    def _build_basetree(
        self, z: Any, r: Any, z_grads: Any, log_slice: Tensor, direction: int, energy: Tensor
    ) -> Any:
        self.steps += 1
        step = self.step_size if direction == 1 else -self.step_size
        inverse_mass = self.inverse_mass_matrix[SITES] if self.adapt else None
        momentum = r["u"].add(z_grads["u"], alpha=-step / 2)
        velocity = momentum if inverse_mass is None else momentum * inverse_mass
        position = z["u"].add(velocity, alpha=step)
        potential, gradient = self.slope(position)
        momentum.add_(gradient, alpha=-step / 2)
        unit = momentum if inverse_mass is None else momentum * inverse_mass.sqrt()
        rise = float(potential) + float(unit.dot(unit)) / 2 - float(energy)
        rise = rise if isfinite(rise) else inf
        z, z_grads, unit = {"u": position}, {"u": gradient}, {SITES: unit}
        end = z, {"u": momentum}, unit, z_grads
        weight, accepted = potential.new_tensor([-rise, exp(-max(rise, 0))]).unbind()
        diverging = rise > self._max_sliced_energy
        return _TreeInfo(
            *end, *end, z, potential, z_grads, unit, weight, False, diverging, accepted, 1
        )
