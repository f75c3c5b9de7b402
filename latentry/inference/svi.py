"""The SVI engine: gradient ascent on the ELBO of any `Program`, with nothing to tune."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from latentry.core import Array, Block, Elbo, Run, Settings
from latentry.data.devices import to_host
from latentry.inference.isolation import isolated
from latentry.inference.terms import chunks, objective, trace_terms
from latentry.models.program import Program

Free = dict[str, Tensor]

# Full-batch steps between entries of the history, and minibatch steps likewise.
FULL_STAGE = 10
MINIBATCH_STAGE = 60
FIRST_RATE = 0.05
LAST_RATE = 1e-3
# Minibatch noise hides any gain below this, in nats a row a stage.
MINIBATCH_TOL = 2e-4


def fit(
    program: Program,
    free: Free,
    data: Block,
    settings: Settings,
    rng: np.random.Generator,
    batch_size: int | None = None,
) -> Run:
    """Climb from ``free``. An iteration is a stage of steps, and ``states`` the last ``free``."""
    history: list[Elbo] = []

    def record(values: Free, converged: bool = False) -> Run:
        params = program.bind(values)
        history.append(trace_terms(program, params, data)[0])
        if not np.isfinite(history[-1].total):
            raise ValueError("the ELBO stopped being finite during SVI")
        run = Run(to_host(program.fitted(params)), history, converged, states=values)
        settings.report(run)
        return run

    with isolated(rng):
        if batch_size is None or batch_size >= len(data.values):
            return record(
                *ascend(program, free, data, settings.max_iter * FULL_STAGE, settings.tol, record)
            )
        return _minibatch(program, free, data, settings, batch_size, record)


def value_and_gradient(program: Program, free: Free, data: Block) -> tuple[float, Free]:
    """The ELBO a row and its gradient, with the same draws on every call."""
    leaves = {name: value.detach().requires_grad_() for name, value in free.items()}
    copies = 1 if program.exact_guide else None
    total = 0.0
    torch.default_generator.manual_seed(0)
    for rows in chunks(program, program.bind(free), data, copies):
        share = 1.0 if rows is None else len(rows) / len(data.values)
        value = objective(program, program.bind(leaves), data, rows) * share
        value.backward()
        total += value.item()
    return total, {n: torch.zeros_like(v) if v.grad is None else v.grad for n, v in leaves.items()}


def ascend(
    program: Program,
    free: Free,
    data: Block,
    steps: int,
    tol: float,
    record: Callable[[Free], Any] | None = None,
) -> tuple[Free, bool]:
    """Full-batch L-BFGS, until a stage gains less than ``tol`` a row. Also says if one did."""
    return maximize(lambda at: value_and_gradient(program, at, data), free, steps, tol, record)


def maximize(
    function: Callable[[Free], tuple[float, Free]],
    free: Free,
    steps: int,
    tol: float,
    record: Callable[[Free], Any] | None = None,
) -> tuple[Free, bool]:
    """`ascend`, for any function that gives a value and its gradient."""
    sizes = [value.numel() for value in free.values()]
    costs: list[float] = []

    def named(vector: Array) -> Free:
        parts = torch.tensor(vector).split(sizes)
        return {n: part.view(v.shape) for (n, v), part in zip(free.items(), parts, strict=True)}

    def cost(vector: Array) -> tuple[float, Array]:
        try:
            value, gradient = function(named(vector))
        except torch.linalg.LinAlgError:  # the line search went too far
            value = np.nan
        if not np.isfinite(value):
            return 1e30, np.zeros_like(vector)
        return -value, -_flat(gradient)

    def after_step(intermediate_result: Any) -> None:
        costs.append(intermediate_result.fun)
        if len(costs) > FULL_STAGE and costs[-FULL_STAGE - 1] - costs[-1] < tol:
            raise StopIteration
        if record is not None and len(costs) % FULL_STAGE == 0 and len(costs) < steps:
            record(named(intermediate_result.x))

    options = {"maxiter": steps, "maxfun": 5 * steps + 20, "maxcor": 30, "ftol": 0, "gtol": 1e-9}
    result = minimize(
        cost, _flat(free), jac=True, method="L-BFGS-B", callback=after_step, options=options
    )
    return named(result.x), result.status != 1


def _flat(values: Free) -> Array:
    return torch.cat([value.detach().flatten() for value in values.values()]).numpy()


def _minibatch(
    program: Program,
    free: Free,
    data: Block,
    settings: Settings,
    batch_size: int,
    record: Callable[..., Run],
) -> Run:
    """Adam, judged at each stage's average. The rate halves when a stage gains nothing."""
    leaves = {name: value.detach().clone().requires_grad_() for name, value in free.items()}
    optimizer = torch.optim.Adam(leaves.values(), FIRST_RATE, betas=(0.9, 0.99), maximize=True)
    n_rows, best = len(data.values), -np.inf
    stage = max(MINIBATCH_STAGE, n_rows // batch_size // 4)
    batches: list[Tensor] = []
    while True:
        average = {name: torch.zeros_like(value) for name, value in free.items()}
        for _ in range(stage):
            # Equal batches, as a short last one would jolt the parameters.
            batches = batches or list(torch.randperm(n_rows).tensor_split(n_rows // batch_size))
            optimizer.zero_grad()
            objective(program, program.bind(leaves), data, batches.pop()).backward()
            optimizer.step()
            for name, value in leaves.items():
                average[name] += value.detach() / stage
        run = record(average)
        if run.elbo - best < max(settings.tol, MINIBATCH_TOL) * n_rows:
            optimizer.param_groups[0]["lr"] /= 2
        best = max(best, run.elbo)
        converged = optimizer.param_groups[0]["lr"] < LAST_RATE
        if converged or len(run.history) >= settings.max_iter:
            return Run(run.params, run.history, converged, states=average)
