"""The prior of binary features given their labels: its sums, T2 and its M-step."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import Bounds, minimize
from scipy.special import expit, logit

from latentry.core import Additive, Array, Block
from latentry.data.devices import namespace, to_host
from latentry.data.features import (
    NO,
    UNLABELLED,
    YES,
    Binary,
    Groups,
    Ties,
    coupling_limit,
    pairs_within,
    states,
)
from latentry.inference.closed_form import packed
from latentry.inference.closed_form.binary.energy import Energy, like, normalized, state_products


@dataclass(frozen=True)
class Marks:
    """A block's labels, in the shape that every iteration wants them."""

    said: Array  # (2, L, n) booleans: which labels say no, and which yes
    counts: Array  # (3, K)
    patterns: Array  # for each group of the prior in turn, the rows with each set of labels

    @classmethod
    def of(cls, block: Block, n_features: int, groups: Groups | None) -> Marks:
        """``groups`` are those of a grouped prior."""
        labels = to_host(block.values[:, :0] if block.extra is None else block.extra)
        said = np.ascontiguousarray(np.stack([labels.T == NO, labels.T == YES]))
        n_labels, n_rows = said.shape[1:]
        counts = np.zeros((3, n_features))
        counts[:2, :n_labels] = np.count_nonzero(said, axis=2)
        counts[UNLABELLED] = n_rows - counts[NO] - counts[YES]
        patterns = counts.T.ravel()
        if groups is not None:
            codes = np.full((n_features, n_rows), UNLABELLED)
            codes[:n_labels] -= 2 * said[NO] + said[YES]
            patterns = np.concatenate(
                [
                    np.bincount(3 ** np.arange(len(g)) @ codes[list(g)], minlength=3 ** len(g))
                    for g in groups
                ]
            )
        return cls(like(said, block.values), counts, patterns.astype(np.float64))

    def logits(self, params: Binary) -> Array:
        """(K, n), or (K, 1) where nothing is labelled."""
        xp, (_, n_labels, n_rows) = namespace(self.said), self.said.shape
        base = params.logits[UNLABELLED, :, None]
        if not n_labels:
            return base
        logits = xp.empty((len(base), n_rows), dtype=base.dtype, device=base.device)
        logits[:] = base
        for label in (NO, YES):
            logits[:n_labels] += (
                self.said[label] * (params.logits[label, :, None] - base)[:n_labels]
            )
        if params.label_effects.shape[1]:
            for label in (NO, YES):
                logits += params.label_effects[label].T @ xp.astype(self.said[label], base.dtype)
        return logits

    def tally(self, mean: Array) -> Tally:
        xp, n_labels = namespace(mean), self.said.shape[1]
        on = xp.zeros((3, len(mean)), dtype=mean.dtype, device=mean.device)
        for label in (NO, YES):
            on[label, :n_labels] = xp.vecdot(
                mean[:n_labels], xp.astype(self.said[label], mean.dtype)
            )
        on[UNLABELLED] = mean.sum(axis=1) - on[NO] - on[YES]
        return Tally(self.counts, on, self.patterns)


@dataclass(frozen=True)
class Tally(Additive):
    counts: Array  # (3, K) rows with each label
    on: Array  # (3, K) the sum of q over them
    patterns: Array

    def tied(self, ties: Ties) -> tuple[Array, Array]:
        """For each free logit, the rows that speak for it, and all the rows that it governs."""
        on = np.where(ties.signs > 0, self.on, self.counts - self.on)
        return ties.total(on), ties.total(self.counts)

    @property
    def rates(self) -> Array:
        """The mean of ``q`` over all rows."""
        return self.on.sum(axis=0) / self.counts.sum(axis=0)

    @property
    def error_rates(self) -> Array:
        """NaN for a feature that has no label."""
        wrong = self.on[NO] + self.counts[YES] - self.on[YES]
        labelled = self.counts[NO] + self.counts[YES]
        return wrong / np.where(labelled > 0, labelled, np.nan)


def prior_energy(params: Binary, logits: Array, group: tuple[int, ...]) -> Energy:
    """Of one group, whose (size, n) ``logits`` are given."""
    return Energy(logits, -params.coupling[list(group)][:, list(group), None])


def log_normalizer(params: Binary, logits: Array) -> Array:
    """For each column of (K, n) ``logits``."""
    if not params.coupling.any():
        return (logits.clip(min=0) + np.log1p(np.exp(-np.abs(logits)))).sum(axis=0)
    tables = (prior_energy(params, logits[list(g)], g).table() for g in params.groups)
    return sum(normalized(table)[1] for table in tables)


@dataclass(frozen=True)
class Independent:
    """Each feature is on with a probability that depends on its own label alone."""

    label_noise: str | float

    def ties(self, params: Binary) -> Ties:
        return Ties.of(params.counts, params.heeded, self.label_noise)

    def tally(self, params: Binary, marks: Marks, mean: Array) -> Tally:
        return marks.tally(mean)

    def expected(self, params: Binary, marks: Marks) -> Tally:
        """The tally of rows that have these labels and no data."""
        return Tally(marks.counts, marks.counts * expit(params.logits), marks.patterns)

    def t2(self, params: Binary, tally: Tally, second: Array) -> float:
        """``second`` is the sum of ``E[z z']``."""
        off = tally.counts - tally.on
        surprise = tally.on * np.logaddexp(0, -params.logits) + off * np.logaddexp(0, params.logits)
        return -float(surprise.sum())

    def m_step(self, params: Binary, tally: Tally, second: Array) -> Binary:
        params = replace(params, counts=tally.counts)
        ties = self.ties(params)
        on, seen = tally.tied(ties)
        best = logit(np.clip(on / np.where(seen > 0, seen, 1), 0, 1))
        free = np.where(seen > 0, np.clip(best, ties.low, ties.high), ties.free(params.logits))
        return self.with_base_rates(replace(params, logits=ties.logits(free)), tally)

    def with_base_rates(self, params: Binary, tally: Tally) -> Binary:
        """Where every row has a label, a row without one gets the label summed out."""
        logits, known = params.logits.copy(), params.heeded & (tally.counts[UNLABELLED] == 0)
        counts, given = tally.counts[:2, known], logits[:2, known]
        # Odds average over the labels of the rows in which the feature is off.
        off = counts - tally.on[:2, known] if params.coupling.any() else counts * expit(-given)
        off = off.clip(min=1e-200)
        base = np.log((np.exp(given) * off).sum(axis=0) / off.sum(axis=0))
        logits[UNLABELLED, known] = np.clip(base, -20, 20)
        return replace(params, logits=logits)


@dataclass(frozen=True)
class Grouped(Independent):
    """Each pair of features in a group also has a learned log odds ratio."""

    def expected(self, params: Binary, marks: Marks) -> Tally:
        empty = Tally(marks.counts, 0 * marks.counts, marks.patterns)
        return replace(empty, on=-_with_gradient(params, empty, 0 * params.coupling)[1])

    def t2(self, params: Binary, tally: Tally, second: Array) -> float:
        return _with_gradient(params, tally, second)[0]

    def m_step(self, params: Binary, tally: Tally, second: Array) -> Binary:
        """T2 is concave, and L-BFGS-B only climbs from where it starts."""
        params = replace(params, counts=tally.counts)
        ties, n_rows = self.ties(params), tally.counts[:, 0].sum()
        first, other = pairs_within(params.groups)

        def at(vector: Array) -> Binary:
            coupling = np.zeros_like(params.coupling)
            coupling[first, other] = coupling[other, first] = vector[len(ties.low) :]
            return replace(params, logits=ties.logits(vector), coupling=coupling)

        def cost(vector: Array) -> tuple[float, Array]:
            t2, by_logit, by_pair = _with_gradient(at(vector), tally, second)
            slope = np.append(ties.total(ties.signs * by_logit), by_pair[first, other])
            return -t2 / n_rows, -slope / n_rows

        limit = np.full(len(first), coupling_limit(tally.counts))
        start = np.append(ties.free(params.logits), params.coupling[first, other])
        bounds = Bounds(np.append(ties.low, -limit), np.append(ties.high, limit))
        options = {"maxiter": 100, "maxcor": 30, "ftol": 1e-12, "gtol": 1e-7}
        best = minimize(cost, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        return self.with_base_rates(at(best.x), tally)


def _with_gradient(params: Binary, tally: Tally, second: Array) -> tuple[float, Array, Array]:
    """T2 of a grouped prior, and its slopes: what was seen less what the prior expects."""
    t2 = (params.logits * tally.on).sum() + (params.coupling * second).sum() / 2
    by_logit, by_pair = tally.on.copy(), second.copy()
    ends = np.cumsum([3 ** len(group) for group in params.groups])
    for group, counts in zip(params.groups, np.split(tally.patterns, ends[:-1]), strict=True):
        seen, size = np.flatnonzero(counts), len(group)
        cells = seen // 3 ** np.arange(size)[:, None] % 3, np.array(group)[:, None]
        table, log_totals = normalized(prior_energy(params, params.logits[cells], group).table())
        table *= counts[seen]
        t2 -= counts[seen] @ log_totals
        np.subtract.at(by_logit, cells, states(size).T @ table)
        by_pair[np.ix_(group, group)] -= packed.unpack(table.sum(axis=1) @ state_products(size))
    return float(t2), by_logit, by_pair
