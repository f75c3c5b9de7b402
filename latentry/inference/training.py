"""Minibatch SVI for a pair with an amortised guide, stopped by the ELBO of rows held aside."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentry.core import Block, Elbo, Run, Settings
from latentry.inference.amortized import row_terms
from latentry.inference.terms import node_terms
from latentry.models.networks import Weights
from latentry.models.program import take
from latentry.models.vae import Autoencoder, GaussianAutoencoder, noise_of

STAGE_STEPS = 50
# The rate halves after this many stages without a gain, and the run ends after this many halvings.
PATIENCE = 3
HALVINGS = 4
MOST_JUDGED_ROWS = 1000
# Beside a smaller noise, the first steps of a network would throw the fit far away.
LEAST_FIRST_NOISE = 0.05
# A run that gains this many nats a row, yet leaves this share of a column unexplained, may have
# folded its surface. It then gets this many rivals.
CURVED_GAIN, UNEXPLAINED, RIVALS = 0.1, 0.5, 2


class _Adam:
    """Adam with clipped gradients on one flat vector, which saves most of an optimiser's calls."""

    def __init__(self, params: Weights) -> None:
        self.fixed = {name: value for name, value in params.items() if name.startswith("fixed")}
        self.shapes = {n: value.shape for n, value in params.items() if n not in self.fixed}
        self.vector = torch.cat([params[name].flatten() for name in self.shapes])
        self.leaves = {name: v.requires_grad_() for name, v in self.named(self.vector).items()}
        self.first, self.second = torch.zeros(2, len(self.vector), dtype=self.vector.dtype)
        self.steps, self.usual_norm = 0, np.inf

    def named(self, vector: Tensor) -> Weights:
        parts = vector.split([shape.numel() for shape in self.shapes.values()])
        pairs = zip(self.shapes.items(), parts, strict=True)
        return {name: part.view(shape).detach() for (name, shape), part in pairs}

    def climb(self, objective: Tensor, rate: float) -> None:
        slopes = torch.autograd.grad(objective, list(self.leaves.values()), materialize_grads=True)
        slope = torch.cat([part.flatten() for part in slopes])
        norm = float(slope.norm())
        if not 0 < norm < np.inf:
            return
        allowed = min(norm, 3 * self.usual_norm)
        self.usual_norm = allowed if self.steps == 0 else 0.9 * self.usual_norm + 0.1 * allowed
        slope *= allowed / norm
        self.steps += 1
        self.first.lerp_(slope, 0.1)
        self.second.lerp_(slope.square(), 0.01)
        size = rate * (1 - 0.99**self.steps) ** 0.5 / (1 - 0.9**self.steps)
        self.vector.addcdiv_(self.first, self.second.sqrt().add_(1e-8), value=size)


def batch_elbo(pair: Any, params: Weights, batch: Block) -> Tensor:
    """A row's mean ELBO, from Pyro's traces at random nodes."""
    q = pair.encode(params, batch)
    nodes = pair.training_nodes(params, q)
    # The guide's density has no gradient of its own on average, so leaving it out cuts the noise.
    still = params | {"q": tuple(part.detach() for part in q)}
    terms = node_terms(pair, still, batch, None, nodes.values)
    return (terms.sum(dim=0) * nodes.weights).sum(dim=0).mean()


def _batches(rows: Tensor, size: int) -> Iterator[Tensor]:
    while True:
        yield from rows[torch.randperm(len(rows))].tensor_split(max(len(rows) // size, 1))


def train(
    pair: Autoencoder,
    starts: Iterator[Weights],
    data: Block,
    settings: Settings,
    batch_size: int,
    rate: float,
    held_share: float,
) -> Run:
    """The best weights met, the starts included. The history is a judged row's mean terms."""
    first, order = next(starts), torch.randperm(len(data.values))
    n_held = min(int(np.ceil(held_share * len(order))), MOST_JUDGED_ROWS)
    judged = take(data, order[: n_held or 10 * MOST_JUDGED_ROWS])
    batches = (take(data, rows) for rows in _batches(order[n_held:], batch_size))

    def judge(params: Weights) -> Elbo:
        terms = row_terms(pair, params, judged, refine=False).mean(dim=0)
        return Elbo.of(*terms.nan_to_num(-np.inf).tolist())

    run = _ascend(pair, first, batches, judge, settings, rate)
    more = settings.n_init - 1 if settings.n_init else RIVALS * _may_be_folded(pair, run)
    rivals = [_ascend(pair, s, batches, judge, settings, rate) for s in islice(starts, more)]
    return max([run, *rivals], key=_record)


def _record(run: Run) -> float:
    return max(elbo.total for elbo in run.history)


def _may_be_folded(pair: Autoencoder, run: Run) -> bool:
    """A linear start can take ``t**2`` for the latent, and no small step then finds ``t``."""
    return (
        isinstance(pair, GaussianAutoencoder)
        and pair.nonlinear
        and _record(run) > run.history[0].total + CURVED_GAIN
        and bool(noise_of(run.params).max() > UNEXPLAINED)
    )


def _ascend(
    pair: Autoencoder,
    start: Weights,
    batches: Iterator[Block],
    judge: Callable[[Weights], Elbo],
    settings: Settings,
    rate: float,
) -> Run:
    """Each stage is judged at the average of its weights, which is free of the steps' jitter."""
    first = {
        name: value.clamp(min=np.log(LEAST_FIRST_NOISE))
        if pair.nonlinear and name.endswith("log_noise")
        else value
        for name, value in start.items()
    }
    adam, history, best = _Adam(first), [judge(start)], start
    record, waited, halvings = -np.inf, 0, 0
    while halvings < HALVINGS and len(history) <= settings.max_iter:
        average = torch.zeros_like(adam.vector)
        for _ in range(STAGE_STEPS):
            adam.climb(
                batch_elbo(pair, adam.leaves | adam.fixed, next(batches)), rate / 2**halvings
            )
            average += adam.vector
        params = adam.named(average / STAGE_STEPS) | adam.fixed
        history.append(judge(params))
        if history[-1].total > max(elbo.total for elbo in history[:-1]):
            best = params
        waited = 0 if history[-1].total > record + settings.tol else waited + 1
        record = max(record, history[-1].total)
        if waited == PATIENCE:
            waited, halvings = 0, halvings + 1
        settings.report(Run(best, history, False))
    return Run(best, history, halvings == HALVINGS)
