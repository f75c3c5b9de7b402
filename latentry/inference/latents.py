"""T1 and T2 by NUTS over the latents of any `Program`. Call it inside `isolated`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pyro import poutine
from torch import Tensor

from latentry.core import Array, Block
from latentry.inference import nuts
from latentry.inference.convergence import standard_error
from latentry.inference.recording import recorded
from latentry.inference.slopes import slope_of
from latentry.inference.terms import node_terms, trace_terms
from latentry.models.program import Nodes, Program

WARMUP = 50
DRAWS = 200
MAX_TREE_DEPTH = 6
# A table with more cells than this is judged by a random sample of its rows.
CELLS = 2**15
# Random nodes for each latent of a row, from which to estimate the guide's covariance.
NODES = 20
WITH_SUM = np.array([[1, 0], [0, 1], [1, 1]])


def sampled_terms(
    program: Program,
    params: Any,
    data: Block,
    rng: np.random.Generator,
    show: Callable[[str], None],
) -> tuple[Array, Array]:
    """T1, T2 and their sum over all rows, under the exact posterior; and Monte Carlo errors.

    The guide only sets the sampler's scale, so a wrong guide cannot bias the answer.
    """
    n_rows, n_columns = data.values.shape
    n, rows = min(n_rows, max(CELLS // n_columns, 16)), None
    if n < n_rows:
        rows = torch.tensor(np.sort(rng.choice(n_rows, n, replace=False)))
    with torch.no_grad():
        nodes = _enough_nodes(program, params, data, rows)
        shapes = {name: value.shape[1:] for name, value in nodes.values.items()}
        mean, root = _moments(nodes)

    def row_terms(u: Tensor) -> Tensor:
        flat = mean + (root * u.view(n, 1, -1)).sum(2)
        parts = flat.split([shape[1:].numel() for shape in shapes.values()], 1)
        values = {name: p.reshape(shapes[name]) for name, p in zip(shapes, parts, strict=True)}
        trace = poutine.trace(poutine.condition(program.model, values)).get_trace(
            params, data, rows
        )
        densities = [trace.nodes[s]["fn"].log_prob(trace.nodes[s]["value"]) for s in ("x", *shapes)]
        return torch.stack([densities[0], sum(densities[1:])])

    start, by_row, totals = torch.randn(mean.numel(), dtype=mean.dtype), 0.0, []
    traced = recorded(row_terms, start)
    slope = slope_of(lambda u: -row_terms(u).sum(), start)
    steps = nuts.chain(slope, start, WARMUP, DRAWS, False, MAX_TREE_DEPTH)
    for point, _ in steps:
        terms = WITH_SUM @ traced(point).numpy()
        by_row += terms / DRAWS
        totals.append(terms.sum(axis=1))
        show(f"NUTS draw {len(totals)} of {DRAWS}")
    errors = standard_error(np.array(totals))
    if rows is None:
        return np.mean(totals, axis=0), errors
    # The sample estimates only the difference from the guide's terms, which are known for all.
    with torch.no_grad():
        under_q = node_terms(program, params, data, rows, nodes.values)[:2] * nodes.weights
    differences = by_row - WITH_SUM @ under_q.sum(1).numpy()
    whole, whole_errors = (WITH_SUM @ part[:2] for part in trace_terms(program, params, data))
    errors = np.maximum(errors, differences.std(axis=1) * n**0.5) * (n_rows / n)
    return whole + differences.mean(axis=1) * n_rows, np.hypot(errors, whole_errors)


def _enough_nodes(program: Program, params: Any, data: Block, rows: Tensor | None) -> Nodes:
    sets = [program.nodes(params, data, rows)]
    if sets[0].exact:
        return sets[0]
    width = sum(value.shape[2:].numel() for value in sets[0].values.values())
    while len(sets) * len(sets[0].weights) < NODES * width:
        sets.append(program.nodes(params, data, rows))
    values = {name: torch.cat([nodes.values[name] for nodes in sets]) for name in sets[0].values}
    return Nodes(values, torch.cat([nodes.weights for nodes in sets]) / len(sets), False)


def _moments(nodes: Nodes) -> tuple[Tensor, Tensor]:
    """Each row's mean under the guide, and a root of its covariance."""
    flat = torch.cat([value.reshape(*value.shape[:2], -1) for value in nodes.values.values()], 2)
    weights = nodes.weights[..., None]
    mean = (weights * flat).sum(0)
    covariance = torch.einsum("sna,snb->nab", weights * (flat - mean), flat - mean)
    values, vectors = torch.linalg.eigh(covariance)
    return mean, vectors * values.clamp(min=1e-12).sqrt()[:, None]
