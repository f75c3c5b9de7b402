"""A search among EM's local optima. A move rewrites some rows of ``q``; EM then judges it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from latentry.core import Array, Block, Run, Settings
from latentry.data.features import NO, UNLABELLED, YES, Binary
from latentry.data.rows import OneBlock
from latentry.inference import em
from latentry.inference.closed_form import linear
from latentry.inference.closed_form.binary.energy import entropy
from latentry.inference.closed_form.binary.families import Certain
from latentry.inference.closed_form.binary.prior import Marks
from latentry.inference.closed_form.binary.unmixing import unmix

if TYPE_CHECKING:
    from latentry.inference.closed_form.binary.form import BinaryForm

TRIAL = Settings(max_iter=15, tol=2e-3)
# A move must gain this, in nats a row.
WORTHWHILE = 5e-3
# In standard errors: two features, or a feature and a label, are related beyond this.
RELATED = 4.0


@dataclass(frozen=True)
class Search:
    """On one block of rows. The ``anchored`` features keep to their labels, and never move."""

    form: BinaryForm
    block: Block
    marks: Marks
    blank: Binary
    anchored: Array
    rng: np.random.Generator

    @cached_property
    def loose(self) -> Array:
        return np.flatnonzero(~self.anchored)

    @cached_property
    def mask(self) -> Array | None:
        return linear.mask_of(self.block)

    @property
    def n_rows(self) -> int:
        return len(self.block.values)

    def start(self, guess: Array) -> Binary:
        """The M-step from (K, n) features. A label is not yet taken to be as good as it looks."""
        statistics = self.form.statistics(
            self.blank, self.block, self.mask, self.marks, Certain(guess)
        )
        params = self.form.m_step(self.blank, statistics)
        logits = params.logits.copy()
        sure = self.blank.logits[YES].max()
        if isinstance(self.form.prior.label_noise, str):
            logits[:UNLABELLED, params.heeded] = logits[:UNLABELLED, params.heeded].clip(
                -sure, sure
            )
        return replace(params, logits=logits)

    def climb(self, params: Binary, states: Any = None) -> Run:
        return em.climb(self.form, OneBlock(self.block, self.n_rows), params, TRIAL, states)

    def improve(self, best: Run) -> Run:
        """Take the first move that gains, until none does or the budget is spent."""
        budget = 10 + 4 * len(self.loose) if len(self.loose) else 0
        moves = self._moves(best)
        for _ in range(budget):
            if (guess := next(moves, None)) is None:
                break
            run = self.climb(self.start(self.matched(guess)))
            gain = (run.elbo - best.elbo) / self.n_rows
            best = run if gain > 0 else best
            if gain > WORTHWHILE:
                moves = self._moves(best)
        return best

    def matched(self, guess: Array) -> Array:
        """The loose features in the order, and the way round, that suits their labels best."""
        if not self.marks.counts[:UNLABELLED, self.loose].any():
            return guess
        scores = self._agreement(guess)[np.ix_(self.loose, self.loose)]
        labels, features = linear_sum_assignment(scores**2, maximize=True)
        chosen, guess = guess[self.loose[features]], guess.copy()
        guess[self.loose] = np.where(scores[labels, features, None] < 0, 1 - chosen, chosen)
        return guess

    def agrees(self, features: Array) -> Array:
        return np.abs(self._agreement(features).diagonal()) > RELATED

    def _agreement(self, features: Array) -> Array:
        """(K, K) standard scores of each label against each feature."""
        (no, yes), counts = self.marks.said, self.marks.counts[:, : self.marks.said.shape[1]]
        share = (counts[YES] + 0.5) / (counts[NO] + counts[YES] + 1)
        labels = np.zeros_like(features)
        labels[: len(yes)] = yes - (yes | no) * share[:, None]
        labels /= np.linalg.norm(labels, axis=1, keepdims=True) + 1e-12
        return labels @ _standardized(features).T

    def _residuals(self, params: Binary, features: Array) -> Array:
        """In units of the noise, and zero where missing."""
        residuals = self.block.values - features.T @ params.loadings.T - params.mean
        residuals /= np.sqrt(params.noise)
        return residuals if self.mask is None else residuals * self.mask

    def _moves(self, run: Run) -> Iterator[Array]:
        """New guesses, the likeliest to gain first."""
        params, q, loose = run.params, run.states.q, self.loose
        standard = _standardized(q[loose])
        related = np.abs(standard @ standard.T - self.n_rows * np.eye(len(loose)))
        related /= np.sqrt(self.n_rows)
        weakest = loose[np.argsort(self._worth(run)[loose])]
        tangled = loose[np.argsort(-related.max(axis=1))]
        n_tangled = int((related.max(axis=1) > RELATED).sum())

        yield self._reseeded(params, q, weakest[:1], keep=True)
        yield self._reseeded(params, q, np.union1d(weakest[:2], tangled[: min(n_tangled, 6)]))
        first, other = np.tril_indices(len(loose), -1)
        for pair in np.argsort(-related[first, other])[:3]:
            if related[first[pair], other[pair]] > RELATED:
                j, k = loose[first[pair]], loose[other[pair]]
                yield _differing(q, j, k)
                yield _differing(q, k, j)
                yield self._reseeded(params, q, np.array([j]), keep=True)
                yield self._reseeded(params, q, np.array([j, k]))
        if len(loose) > 1:
            yield self._split(params, q, weakest[0])
        if n_tangled:
            yield self._reseeded(params, q, np.union1d(weakest[:1], tangled[:n_tangled]))
            yield self._reseeded(params, q, loose)

    def _worth(self, run: Run) -> Array:
        """Roughly what the ELBO would lose with each feature, were the others to make up for it."""
        params, latent, q = run.params, run.statistics.moments.latent, run.states.q
        alone = 1 / np.linalg.inv(latent + 1e-6 * np.eye(len(latent))).diagonal()[:-1]
        strength = (params.loadings**2 / params.noise[:, None]).sum(axis=0)
        cost = self.n_rows * entropy(q.mean(axis=1)) - entropy(q).sum(axis=1)
        return strength * (alone / 2 - (q * (1 - q)).sum(axis=1)) - cost

    def _reseeded(self, params: Binary, q: Array, chosen: Array, keep: bool = False) -> Array:
        """Replace features by what the others leave over; with ``keep``, by what all leave."""
        guess = q.copy()
        if not keep:
            guess[chosen] = q[chosen].mean(axis=1, keepdims=True)
        guess[chosen] = unmix(self._residuals(params, guess), len(chosen), self.rng)
        return guess

    def _split(self, params: Binary, q: Array, spare: int) -> Array:
        """Cut in two the feature whose rows fit worst, and give one half to the ``spare``."""
        residuals, others = self._residuals(params, q), self.loose[self.loose != spare]
        sides = np.vstack([q[others], 1 - q[others]]) > 0.5
        misfit = np.einsum("nd,nd->n", residuals, residuals)
        side = np.argmax(sides @ (misfit - misfit.mean()) / np.sqrt(sides.sum(axis=1) + 1))
        rows, guess = sides[side], q.copy()
        guess[spare] = 0
        if rows.sum() > 1:
            guess[spare, rows] = unmix(residuals[rows], 1, self.rng)[0]
        guess[others[side % len(others)]] = rows - guess[spare]
        return guess


def _standardized(features: Array) -> Array:
    centred = features - features.mean(axis=1, keepdims=True)
    return centred / (centred.std(axis=1, keepdims=True) + 1e-12)


def _differing(q: Array, j: int, k: int) -> Array:
    """Feature ``j`` flipped wherever ``k`` is on: it may have been learned relative to ``k``."""
    guess = q.copy()
    guess[j] += q[k] * (1 - 2 * q[j])
    return guess
