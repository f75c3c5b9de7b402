"""A row's log-joint as a quadratic in its binary ``z``, and coordinate ascent on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from latentry.core import Array
from latentry.data.devices import namespace
from latentry.data.features import states
from latentry.inference.closed_form import packed

# Beyond this logit an entry of q is put at 0 or 1, which costs the ELBO 1.5e-8 at most.
SETTLED = 18.0
# Picking entries out pays only while they are a smaller share of a row of q than this.
SPARSE = 0.1
# `log_partition` takes this many features at a time, in tables of at most this many numbers.
INNER_FEATURES = 10
TABLE_CELLS = 2**17


@dataclass(frozen=True)
class Energy:
    """``log p(x, z) = constant + fields @ z - z @ coupling @ z / 2``, with the row index last."""

    fields: Array  # (K, n)
    coupling: Array  # (K, K, n), or (K, K, 1) where the rows share it; zero on the diagonal

    @classmethod
    def of(cls, precision: Array, linear: Array, logits: Array, attraction: Array) -> Energy:
        """From the likelihood's `evidence`, and the prior's logits and coupling."""
        coupling, diagonal = packed.unpack(precision), list(range(len(linear)))
        coupling -= attraction[:, :, None]
        coupling[diagonal, diagonal] = 0
        fields = linear + logits
        fields -= packed.diagonal(precision) / 2  # z * z is z
        return cls(fields, coupling)

    @property
    def shared(self) -> bool:
        return self.coupling.shape[2] == 1

    def take(self, rows: Any) -> Energy:
        return Energy(
            self.fields[:, rows], self.coupling if self.shared else self.coupling[..., rows]
        )

    def drive(self, mean: Array) -> Array:
        """The logit of each feature, were the others at ``mean``."""
        return self.fields - packed.times(self.coupling, mean)

    def expected(self, mean: Array) -> Array:
        """Its expectation under independent features, and its value where they are 0 or 1."""
        return (mean * (self.fields + self.drive(mean))).sum(axis=0) / 2

    def given(self, group: Sequence[int], mean: Array) -> Energy:
        """The energy of a group of features, with the others at ``mean``."""
        members, others = list(group), mean * 1
        others[members] = 0
        rows = self.coupling[members]
        return Energy(self.fields[members] - packed.times(rows, others), rows[:, members])

    def table(self) -> Array:
        """(2^K, n): its value at every state."""
        k = len(self.fields)
        pairs = like(state_products(k), self.fields) @ packed.pack(self.coupling)
        values = like(states(k), self.fields) @ self.fields
        values -= pairs
        return values


def like(constant: Array, array: Array) -> Array:
    """A NumPy constant, on the device of ``array``."""
    return namespace(array).asarray(constant, device=array.device)


@cache
def state_products(n_features: int) -> Array:
    """The packed ``z z'`` of each state, as a row."""
    return np.ascontiguousarray(packed.outer(states(n_features).T).T)


def sigmoid(logits: Array) -> Array:
    """One call that cannot overflow, and that reaches 0 and 1 exactly."""
    values = namespace(logits).tanh(logits * 0.5)
    values += 1
    values *= 0.5
    return values


def entropy(mean: Array) -> Array:
    xp, rest = namespace(mean), 1 - mean
    return -(mean * xp.log(mean + 1e-300) + rest * xp.log(rest + 1e-300))


def normalized(table: Array) -> tuple[Array, Array]:
    """Log-weights down the first axis as probabilities, and the log of their total."""
    xp = namespace(table)
    top = xp.max(table, axis=0)
    weights = xp.exp((table - top).clip(min=-600))  # subnormal numbers are slow
    total = weights.sum(axis=0)
    weights /= total
    return weights, top + xp.log(total)


def sweep(energy: Energy, mean: Array, skip: bool = False) -> Array:
    """One feature at a time goes to its best value. With ``skip``, settled entries are left.

    One product shows which entries are at 0 or 1 and are still held there.
    """
    xp, (n_features, n_rows) = namespace(mean), mean.shape
    mean = xp.asarray(mean, copy=True)
    if skip:
        drive = energy.drive(mean)
        restless = (xp.abs(drive) < SETTLED) | (mean != (drive > 0))
    for k in range(n_features):
        rows: Any = slice(None)
        if skip and len(found := xp.nonzero(restless[k])[0]) < SPARSE * n_rows:
            rows = found
        if energy.shared:
            pull = energy.coupling[k, :, 0] @ mean[:, rows]
        else:
            pull = xp.einsum("jn,jn->n", energy.coupling[k][:, rows], mean[:, rows])
        logits = energy.fields[k, rows] - pull
        if skip:
            logits[xp.abs(logits) >= SETTLED] *= 3  # far enough for the sigmoid to saturate
        mean[k, rows] = sigmoid(logits)
    return mean


def settle(
    step: Callable[[Energy, Array], Array], energy: Energy, mean: Array, tol: float, most: int
) -> Array:
    """Repeat ``step`` on each row until it moves less than ``tol``, or ``most`` times."""
    xp = namespace(mean)
    rows, before = xp.arange(mean.shape[1], device=mean.device), mean
    mean = after = step(energy, mean)
    for _ in range(most - 1):
        moving = xp.nonzero(xp.any(xp.abs(after - before) > tol, axis=0))[0]
        if not len(moving):
            break
        rows, energy, before = rows[moving], energy.take(moving), after[:, moving]
        mean[:, rows] = after = step(energy, before)
    return mean


def swap(energy: Energy, mean: Array) -> Array:
    """In each row, turn over the pair of features that gains most by it, if any does.

    Features with like effects can stand in for each other, and no single one can then move.
    Turning ``q`` into ``1 - q`` keeps its entropy, so the gain is exact.
    """
    xp, (n_features, n_rows) = namespace(mean), mean.shape
    change = 1 - 2 * mean
    alone = change * energy.drive(mean)
    best = xp.full((n_rows,), 1e-6, dtype=mean.dtype, device=mean.device)
    turned = xp.zeros_like(mean, dtype=xp.bool)
    for k in range(1, n_features):
        gains = alone[:k] - energy.coupling[k, :k] * change[:k] * change[k]
        rows = xp.nonzero(xp.max(gains, axis=0) + alone[k] > best)[0]
        if len(rows):
            partner = xp.argmax(gains[:, rows], axis=0)
            best[rows] = gains[partner, rows] + alone[k, rows]
            turned[:, rows] = False
            turned[k, rows] = turned[partner, rows] = True
    return mean + turned * change


def log_partition(energy: Energy) -> Array:
    """The log of each row's sum over all 2^K states, in bounded memory."""
    n_features, n_rows = energy.fields.shape
    inner = min(n_features, INNER_FEATURES)
    total, size = np.full(n_rows, -np.inf), TABLE_CELLS >> inner
    for start in range(0, n_rows, size):
        rows = slice(start, start + size)
        part = energy.take(rows)
        for outer in states(n_features - inner):
            z = np.repeat(np.append(np.zeros(inner), outer)[:, None], part.fields.shape[1], axis=1)
            within = normalized(part.given(range(inner), z).table())[1]
            total[rows] = np.logaddexp(total[rows], part.expected(z) + within)
    return total
