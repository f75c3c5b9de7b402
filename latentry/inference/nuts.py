"""The NUTS engine: Pyro's sampler on any `Joint`. Call it inside `isolated`.

Chains run in turn. Forked processes hang after threaded torch work, and spawned ones hang in a
script with no main guard.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from pyro.infer import NUTS
from torch import Tensor

from latentry.core import Array
from latentry.inference.coordinates import Coordinates
from latentry.models.joint import Joint

# Warm-up draws when only the step size has to be found, and when the scales have to be as well.
SHORT_WARMUP = 150
LONG_WARMUP = 300
TARGET_ACCEPTANCE = 0.8
MAX_TREE_DEPTH = 8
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
    stats = []
    for _ in range(chains):
        start = torch.randn_like(space.center) * (1.0 if whitened else 0.01)
        steps = chain(space.potential, start, warmup, draws, not whitened)
        for point, stat in steps:
            points[len(stats)] = point
            stats.append(stat)
            report(f"NUTS draw {len(stats)} of {chains * draws}")
    return space.draws(points) | dict(
        zip(STATS, map(np.array, zip(*stats, strict=True)), strict=True)
    )


def chain(
    potential: Callable[[Tensor], Tensor],
    start: Tensor,
    warmup: int,
    draws: int,
    adapt: bool,
    depth: int = MAX_TREE_DEPTH,
) -> Iterator[tuple[Tensor, tuple[Any, ...]]]:
    """Each draw after the warm-up, with its `STATS`. ``adapt`` also learns a diagonal mass."""
    steps = 0

    def counted(point: dict[str, Tensor]) -> Tensor:
        nonlocal steps
        steps += 1
        return potential(point["u"])

    kernel = NUTS(
        potential_fn=counted,
        step_size=len(start) ** -0.25,
        adapt_mass_matrix=adapt,
        target_accept_prob=TARGET_ACCEPTANCE,
        max_tree_depth=depth,
    )
    point = kernel.initial_params = {"u": start}
    kernel.setup(warmup)
    for _ in range(warmup):
        point = kernel.sample(point)
    diverged = 0
    for _ in range(draws):
        steps, before = 0, diverged
        point = kernel.sample(point)
        diverged = len(kernel.diagnostics()["divergences"])
        with torch.no_grad():
            lp = -float(potential(point["u"]))
        yield point["u"], (lp, steps, diverged > before, kernel.step_size)
