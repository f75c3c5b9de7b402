"""The Pyro pair for binary features. The guide is factorized Bernoulli, or one of its kin."""

from dataclasses import dataclass, fields
from typing import Any

import pyro
import torch
from torch import Tensor

from latentry.core import Array, Block
from latentry.data.devices import to_device, to_host
from latentry.data.features import (
    UNLABELLED,
    Binary,
    Groups,
    Ties,
    coupling_limit,
    pairs_within,
    singletons,
)
from latentry.models.binary_distributions import (
    PinnedMixture,
    Tables,
    bernoulli_nodes,
    bernoullis,
    ising_table,
)
from latentry.models.program import (
    Nodes,
    Program,
    bind_linear,
    free_linear,
    observe,
    row_plate,
    take,
)

SWEEPS, SWEEP_TOL = 100, 1e-4
# The likelihood's weight in the first sweeps. Raising it slowly avoids most local optima.
WARMING = (0.1, 0.2, 0.35, 0.6)


@dataclass(frozen=True)
class Guided(Binary):
    """With the guide's own values for each row. Without them, the guide finds its optimum."""

    local: dict[str, Tensor]


class BinaryProgram(Program):
    """`free` notes what SVI does not move, so it must come before `bind`."""

    def __init__(
        self, views: Array, label_noise: str | float, grouped: bool, family: str, rank: int
    ) -> None:
        self.views, self.label_noise, self.grouped = torch.tensor(views), label_noise, grouped
        self.family, self.rank = family, rank
        self._solved: tuple[Any, ...] = (None, None, None, None)

    def model(self, params: Binary, data: Block, rows: Tensor | None = None) -> Tensor:
        batch = take(data, rows)
        with row_plate(data, rows):
            logits = prior_logits(params, batch)
            if self.grouped:
                z = pyro.sample("z", Tables.ising(params.groups, logits, params.coupling))
            else:
                z = pyro.sample("z", bernoullis(logits))
            return observe(z @ params.loadings.T + params.mean, params.noise, batch)

    def guide(self, params: Guided, data: Block, rows: Tensor | None = None) -> Tensor:
        with row_plate(data, rows):
            return pyro.sample("z", self._q(params, data, rows))

    def nodes(self, params: Guided, data: Block, rows: Tensor | None = None) -> Nodes:
        q = self._q(params, data, rows)
        values, weights = q.nodes() if hasattr(q, "nodes") else bernoulli_nodes(q.base_dist.logits)
        return Nodes({"z": values}, weights)

    def n_nodes(self, params: Binary) -> int:
        parts = self.rank + 1 if self.family == "lowrank" else 1
        return parts * (1 + sum(2 ** len(group) for group in self._groups(params)))

    def free(self, params: Binary, data: Block, q: Any = None) -> dict[str, Tensor]:
        self.like, self.space = params, PriorSpace(params, self.label_noise, self.grouped)
        free = free_linear(params, self.views) | self.space.start
        if q is None or self.family == "exact":
            return free
        if self.family == "blocks":
            return free | {f"q_table_{g}": table.T.log() for g, table in enumerate(q.tables)}
        if self.family == "factorized":
            return free | {"q_logits": q.mean.T.logit(1e-16)}
        self.pins = q.pins.permute(2, 0, 1)
        logits = q.means.permute(2, 0, 1).logit(1e-16)
        return free | {"q_weights": q.weights.T.log(), "q_logits": logits}

    def bind(self, free: dict[str, Tensor]) -> Guided:
        learned = vars(bind_linear(free, self.views)) | self.space.bind(free)
        local = {name: value for name, value in free.items() if name.startswith("q_")}
        return Guided(**_parts(self.like) | learned, local=local)

    def fitted(self, params: Guided) -> Binary:
        return Binary(**_parts(params))

    def _groups(self, params: Binary) -> Groups:
        k = params.loadings.shape[1]
        return {"blocks": params.groups, "exact": (tuple(range(k)),)}.get(
            self.family, singletons(k)
        )

    def _q(self, params: Guided, data: Block, rows: Tensor | None) -> Any:
        if params.local:
            chosen = slice(None) if rows is None else rows
            values = [value[chosen] for value in params.local.values()]
            values += [self.pins[chosen]] if self.family == "lowrank" else []
        else:
            values = self._optimum(params, data, rows)
        if self.family == "factorized":
            return bernoullis(*values)
        if self.family == "lowrank":
            return PinnedMixture(*values)
        return Tables(self._groups(params), values)

    @torch.no_grad()
    def _optimum(self, params: Guided, data: Block, rows: Tensor | None) -> list[Tensor]:
        """At its optimum the ELBO has no slope in ``q``, so no gradient need pass through it."""
        if any(
            new is not old for new, old in zip((params, data, rows), self._solved, strict=False)
        ):
            values = self._solve(params, take(data, rows))
            self._solved = (params, data, rows, values)
        return self._solved[-1]

    def _solve(self, params: Binary, batch: Block) -> list[Tensor]:
        prior, k = prior_logits(params, batch), params.loadings.shape[1]
        linear, gram = quadratic(params, batch)
        ridged = gram + 4 * torch.eye(k, dtype=gram.dtype)
        mean = (torch.linalg.inv(ridged) * (linear + 4 * prior.sigmoid())[:, None]).sum(-1)
        mean, diagonal = mean.clamp(0, 1), gram.diagonal(dim1=-2, dim2=-1)
        linear, pairs = linear - diagonal / 2, diagonal.diag_embed() - gram
        for weight in WARMING:
            _ascend(weight * linear + prior, weight * pairs + params.coupling, mean, 1)
        field, pairs = linear + prior, pairs + params.coupling
        logits = _ascend(field, pairs, mean, SWEEPS)
        if self.family == "factorized":
            return [logits]
        if self.family == "lowrank":
            return _mixture(field, pairs, logits, min(self.rank, k))
        return _block_tables(field, pairs, mean, self._groups(params))


class PriorSpace:
    """The prior's logits and coupling from free values, within the limits that a fit has."""

    def __init__(self, params: Binary, label_noise: str | float, grouped: bool) -> None:
        counts, heeded = to_host((params.counts, params.heeded))
        self.ties = ties = to_device(Ties.of(counts, heeded, label_noise), "cpu")
        start = torch.zeros_like(ties.low).scatter(
            0, ties.cells.ravel(), (ties.signs * params.logits).ravel()
        )
        self.low, self.high = ties.low.minimum(start), ties.high.maximum(start)
        self.pairs = to_device(pairs_within(params.groups if grouped else ()), "cpu")
        self.limit = coupling_limit(counts)
        self.start = {"logits": start, "coupling": params.coupling[self.pairs]}

    def bind(self, free: dict[str, Tensor]) -> dict[str, Tensor]:
        logits = free["logits"].clamp(self.low, self.high)
        return self.unbounded(logits, free["coupling"].clamp(-self.limit, self.limit))

    def unbounded(self, logits: Tensor, coupling: Tensor) -> dict[str, Tensor]:
        k = self.ties.cells.shape[1]
        upper = logits.new_zeros(k, k).index_put(self.pairs, coupling)
        return {"logits": self.ties.signs * logits[self.ties.cells], "coupling": upper + upper.T}


def prior_logits(params: Binary, batch: Block) -> Tensor:
    """(n, K): each feature's logit, given the row's labels."""
    said = torch.full((len(batch.values), params.logits.shape[1]), UNLABELLED)
    if batch.extra is not None:
        said[:, : batch.extra.shape[1]] = batch.extra.nan_to_num(UNLABELLED).long()
    logits, n_labels = params.logits.gather(0, said), params.label_effects.shape[1]
    for answer, effects in enumerate(params.label_effects if n_labels else ()):
        logits = logits + (said[:, :n_labels] == answer).to(effects.dtype) @ effects
    return logits


def quadratic(params: Any, batch: Block) -> tuple[Tensor, Tensor]:
    """``log p(x | z)`` is ``linear @ z - z @ gram @ z / 2`` plus its value at zero."""
    loadings, k = params.loadings, params.loadings.shape[1]
    weights = 1 / params.noise[None] if batch.observed is None else batch.observed / params.noise
    gram = weights @ (loadings[:, :, None] * loadings[:, None]).flatten(1)
    return ((batch.values - params.mean) * weights) @ loadings, gram.unflatten(-1, (k, k))


def _parts(params: Binary) -> dict[str, Any]:
    return {field.name: getattr(params, field.name) for field in fields(Binary)}


def _ascend(field: Tensor, pairs: Tensor, mean: Tensor, sweeps: int) -> Tensor:
    """Coordinate ascent on ``mean``, in place. Gives the logits."""
    logits = torch.empty_like(mean)
    for _ in range(sweeps):
        before = mean.clone()
        for k in range(mean.shape[1]):
            logits[:, k] = field[:, k] + torch.linalg.vecdot(pairs[:, k], mean)
            mean[:, k] = logits[:, k].sigmoid()
        if (mean - before).abs().max() < SWEEP_TOL:
            break
    return logits


def _block_tables(field: Tensor, pairs: Tensor, mean: Tensor, groups: Groups) -> list[Tensor]:
    for _ in range(SWEEPS):
        before, tables = mean.clone(), []
        for group in map(list, groups):
            mean[:, group] = 0
            pull = torch.linalg.vecdot(pairs[:, group], mean[:, None])
            tables.append(ising_table(field[:, group] + pull, pairs[:, group][:, :, group]))
            mean[:, group] = Tables((tuple(range(len(group))),), tables[-1:]).mean
        if len(groups) == 1 or (mean - before).abs().max() < SWEEP_TOL:
            break
    return tables


def _mixture(field: Tensor, pairs: Tensor, logits: Tensor, rank: int) -> list[Tensor]:
    """Pivot on the features with most dependence, and fit each part with its pins held."""
    variance = logits.sigmoid() * (-logits).sigmoid()
    pivots = (variance * torch.linalg.vecdot(pairs**2, variance[:, None])).topk(rank).indices
    likelier = (logits.gather(1, pivots) > 0).double() * 2 - 1
    pattern = torch.ones(rank + 1, rank).tril(-1) - torch.eye(rank + 1, rank)
    parts = []
    for signs in pattern:
        pins = torch.zeros_like(logits).scatter(1, pivots, signs * likelier)
        mean = (logits + 1e100 * pins).sigmoid()
        part = _ascend(field + 1e100 * pins, pairs, mean, SWEEPS).clamp(-1000, 1000)
        energy = mean * (field + torch.linalg.vecdot(pairs, mean[:, None]) / 2)
        parts.append((energy.sum(-1) + bernoullis(part).entropy(), part, pins))
    return [torch.stack(each, 1) for each in zip(*parts, strict=True)]
