"""T1, T2 and T3 of the ratings pair from Pyro's traces, with SVI and NUTS on them.

Call these inside `isolated`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from pyro import poutine
from torch import Tensor

from latentry.core import Array
from latentry.inference import latents, nuts, svi
from latentry.inference.convergence import standard_error
from latentry.inference.slopes import slope_of
from latentry.models import ratings
from latentry.models.ratings import Pairs, Params

# The most numbers in one traced tensor.
CHUNK_CELLS = 2**21
# SVI takes new units from its guide after this many steps.
STAGE_STEPS = 15
MOST_STAGES = 40
TREE_DEPTH = 4


def traced(params: Params, data: Pairs) -> Array:
    """T1, T2 and T3, with no Monte Carlo error."""
    with torch.no_grad():
        return sum(_parts(params, data, ratings.nodes(params))).numpy()  # type: ignore[union-attr]


def ascend(params: Params, data: Pairs, steps: int, hold: tuple[str, ...] = ()) -> Params:
    """L-BFGS on the exact ELBO, over the model and the guide, but for the steps in ``hold``."""
    still = ratings.no_steps(params)

    def value_and_gradient(point: dict[str, Tensor]) -> tuple[float, dict[str, Tensor]]:
        leaves = {name: value.requires_grad_() for name, value in point.items()}
        moved, total = ratings.at(params, still | leaves, len(data.values)), 0.0
        for part in _parts(moved, data, ratings.nodes(moved)):
            part.sum().backward(retain_graph=True)
            total += part.sum().item()
        return total, {name: leaf.grad for name, leaf in leaves.items()}

    free = {name: value for name, value in still.items() if name not in hold}
    end = svi.maximize(value_and_gradient, free, steps, 0)[0]
    return ratings.at(params, still | end, len(data.values))


def from_scratch(like: Params, data: Pairs, tol: float, show: Callable[[str], None]) -> Params:
    """SVI from a random start, until a stage gains less than ``tol`` nats a rating."""
    # Until the guide has found the factors, the best coupling is zero, from which none returns.
    params = ascend(ratings.random_start(like), data, 2 * STAGE_STEPS, ("coupling", "noise"))
    height = -np.inf
    for stage in range(MOST_STAGES):
        show(f"SVI stage {stage + 1}")
        params = ascend(params, data, STAGE_STEPS)
        before, height = height, traced(params, data).sum()
        if height - before < tol * len(data.values):
            break
    return params


def sampled(params: Params, data: Pairs, show: Callable[[str], None]) -> tuple[Array, Array]:
    """T1, T2 and their sum by NUTS over both sides, and the errors. The guide sets the scale."""

    def terms(point: Tensor) -> Tensor:
        parts = point.split([loc.numel() for loc in params.loc.values()])
        values = {
            site: loc + (params.scale_tril[site] * part.view(len(loc), 1, -1)).sum(-1)
            for (site, loc), part in zip(params.loc.items(), parts, strict=True)
        }
        density = partial(_log_density, _trace(ratings.model, values, params, data))
        return torch.stack([density("x").sum(), density("z").sum() + density("w").sum()])

    start, totals = torch.randn(sum(map(torch.numel, params.loc.values())), dtype=torch.float64), []
    lengths = latents.WARMUP, latents.DRAWS
    slope = slope_of(lambda u: -terms(u).sum())
    for point, _ in nuts.chain(slope, start, *lengths, False, TREE_DEPTH):
        totals.append(latents.WITH_SUM @ terms(point).detach().numpy())
        show(f"NUTS draw {len(totals)} of {latents.DRAWS}")
    return np.mean(totals, axis=0), standard_error(np.array(totals))


def _parts(params: Params, data: Pairs, nodes: dict[str, Tensor]) -> Iterator[Tensor]:
    """Vectors of T1, T2 and T3 that add to the whole: one for each chunk of ratings."""
    size = max(CHUNK_CELLS // len(nodes["z"]) ** 2, *map(len, data.features.values()))
    for number, chunk in enumerate(torch.arange(len(data.values)).split(size)):
        model = _trace(ratings.model, nodes, params, data, chunk)
        terms = [_mean(model, "x"), *params.noise.new_zeros(2)]
        if number == 0:
            guide = _trace(ratings.guide, nodes, params, data)
            terms[1] = sum(_mean(model, site) for site in nodes)
            terms[2] = -sum(_mean(guide, site) for site in nodes)
        yield torch.stack(terms)


def _trace(function: Any, values: dict[str, Tensor], *arguments: Any) -> Any:
    return poutine.trace(poutine.condition(function, values)).get_trace(*arguments)


def _log_density(trace: Any, site: str) -> Tensor:
    return trace.nodes[site]["fn"].log_prob(trace.nodes[site]["value"])


def _mean(trace: Any, site: str) -> Tensor:
    """Summed over the plate, and averaged over the nodes."""
    return _log_density(trace, site).sum(-1).mean()
