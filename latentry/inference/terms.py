"""T1, T2 and T3 as Pyro's own traces give them."""

from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from torch import Tensor

from latentry.core import Block, Elbo
from latentry.models.program import Program

# The most numbers in one traced tensor.
CHUNK_CELLS = 2**20


def chunks(program: Program, params: Any, data: Block, copies: int | None = None) -> list[Any]:
    """Row indices in pieces that are small enough to trace at ``copies`` nodes a row."""
    n_rows, n_columns = data.values.shape
    k = params.loadings.shape[1]
    size = max(1, CHUNK_CELLS // max((copies or program.n_nodes(params)) * n_columns, k * k))
    return [None] if size >= n_rows else list(torch.arange(n_rows).split(size))


def node_terms(
    program: Program, params: Any, data: Block, rows: Tensor | None, values: dict[str, Tensor]
) -> Tensor:
    """(3, S, n): the log-likelihood, log-prior and minus the guide's log-density at ``values``."""

    def log_densities(function: Any) -> dict[str, Tensor]:
        trace = poutine.trace(poutine.condition(function, values)).get_trace(params, data, rows)
        sites = poutine.util.prune_subsample_sites(trace).nodes.values()
        return {s["name"]: s["fn"].log_prob(s["value"]) for s in sites if s["type"] == "sample"}

    model, guide = log_densities(program.model), log_densities(program.guide)
    likelihood = model.pop("x")
    return torch.stack(
        torch.broadcast_tensors(likelihood, sum(model.values()), -sum(guide.values()))
    )


def trace_terms(program: Program, params: Any, data: Block) -> tuple[Elbo, Elbo]:
    """The terms summed over rows, and their Monte Carlo errors: zero where the nodes are exact."""
    sums, variances = np.zeros(4), np.zeros(4)
    with torch.no_grad():
        for rows in chunks(program, params, data):
            nodes = program.nodes(params, data, rows)
            terms = node_terms(program, params, data, rows, nodes.values)
            terms = torch.cat([terms, terms.sum(0, keepdim=True)])
            sums += _average(terms, nodes.weights).sum(-1).numpy()
            if nodes.rough is not None:
                variances += _average(terms, nodes.weights - nodes.rough).square().sum(-1).numpy()
            elif not nodes.exact:
                variances += terms.var(1).sum(-1).numpy() / terms.shape[1]
    return Elbo(*sums.tolist()), Elbo(*np.sqrt(variances).tolist())


def objective(program: Program, params: Any, data: Block, rows: Tensor | None) -> Tensor:
    """The differentiable ELBO of ``rows``, as a mean over them."""
    if program.exact_guide:
        loss = Trace_ELBO().differentiable_loss(program.model, program.guide, params, data, rows)
        return -loss / len(data.values)
    nodes = program.nodes(params, data, rows)
    terms = node_terms(program, params, data, rows, nodes.values)
    return _average(terms.sum(0), nodes.weights).mean()


def _average(terms: Tensor, weights: Tensor) -> Tensor:
    """Over the nodes. One with no weight may have an infinite log-density."""
    return (terms.where(weights != 0, 0.0) * weights).sum(-2)
