"""Where EM starts: labels anchor their features, and a search on a sample finds the others."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import betainc, logit

from latentry.core import Array, Block, Rows
from latentry.data.devices import to_host
from latentry.data.features import NO, UNLABELLED, YES, Binary, singletons
from latentry.inference.closed_form.binary.arrangement import arranged, discovered_groups
from latentry.inference.closed_form.binary.prior import Grouped, Marks
from latentry.inference.closed_form.binary.regression import Regression, regressed
from latentry.inference.closed_form.binary.search import Search
from latentry.inference.closed_form.binary.unmixing import unmix, white_scores

if TYPE_CHECKING:
    from latentry.inference.closed_form.binary.form import BinaryForm

SAMPLE_ROWS = 8000
FIRST_ERROR_RATE = 0.15
# A label anchors its feature below the first chance level, and is ignored above the second,
# provided that there are enough rows, and enough of each answer, to tell.
CLEAR, CHANCE = 1e-6, 0.01
ENOUGH_ROWS, ENOUGH_ANSWERS = 100, 20
# Of a regression prior: its most rounds, and the gain in nats a row that is worth another.
MOST_ROUNDS, ROUND_GAIN = 100, 5e-4


def find(form: BinaryForm, rows: Rows, rng: np.random.Generator) -> Binary:
    block, k = to_host(rows.sample(SAMPLE_ROWS)), form.n_components
    marks, sampled = Marks.of(block, k, None), len(block.values) < rows.n_rows
    answers = marks.counts[[NO, YES]]
    labelled = np.arange(k) < marks.said.shape[1]
    labelled &= sampled | answers.any(axis=0)
    testable = (answers.sum(axis=0) >= ENOUGH_ROWS) & (answers.min(axis=0) >= ENOUGH_ANSWERS)

    guess = _label_guess(marks, k)
    chance = _chance_level(block.values, guess, rng) if labelled.any() else np.ones(k)
    untested = (answers.min(axis=0) == 0) | (sampled & ~testable)
    trusted = not isinstance(form.prior.label_noise, str)
    anchored = labelled & ((chance < CLEAR) | untested | trusted)
    heeded = anchored | (labelled & ~(testable & (chance > CHANCE)))

    search = Search(form.plain, block, marks, _blank(block, marks, heeded), anchored, rng)
    if search.loose.size:
        guess[search.loose] = unmix(_beyond(block, guess[anchored]), len(search.loose), rng)
        guess = search.matched(guess)
    params = search.start(guess)
    if not form.textbook and (search.loose.size or sampled or isinstance(form.prior, Grouped)):
        best = search.improve(search.climb(params))
        guess = best.states.q
        params = replace(best.params, heeded=heeded | (labelled & search.agrees(guess)))
    if isinstance(form.prior, Regression) and answers.any():
        params, guess = _with_label_effects(
            replace(search, form=replace(form, family="factorized")), params
        )
    together = guess if isinstance(form.prior, Grouped) else None
    groups = form.groups or discovered_groups(params, together, form.group_size)
    return arranged(replace(params, groups=groups), guess.mean(axis=1), form.groups is None)[0]


def _with_label_effects(search: Search, params: Binary) -> tuple[Binary, Array]:
    """EM and the regression on the labels take turns. Also gives the last ``q``."""
    run = search.climb(params)
    for _ in range(MOST_ROUNDS):
        before, start = run.elbo, regressed(run.params, search.marks, run.states.q)
        run = search.climb(start, run.states)
        if run.elbo - before < ROUND_GAIN * search.n_rows:
            break
    return run.params, run.states.q


def _blank(block: Block, marks: Marks, heeded: Array) -> Binary:
    (d, k), sure = (block.values.shape[1], len(heeded)), logit(1 - FIRST_ERROR_RATE)
    logits = np.zeros((3, k))
    logits[YES, heeded], logits[NO, heeded] = sure, -sure
    linear = np.zeros((d, k)), np.zeros(d), np.ones(d)
    held: tuple[Any, ...] = singletons(k), marks.counts, heeded, np.zeros((2, 0, k))
    return Binary(*linear, logits, np.zeros((k, k)), *held)


def _label_guess(marks: Marks, k: int) -> Array:
    """(K, n): the labels, with the share of yes in the gaps; the other answer if one is all."""
    (no, yes), counts = marks.said, marks.counts[:, : marks.said.shape[1]]
    usual = counts[YES] / np.maximum(counts[NO] + counts[YES], 1)
    usual = np.where(counts[:UNLABELLED].all(axis=0), usual, 1 - usual)
    guess = np.zeros((k, yes.shape[1]))
    guess[: len(yes)] = yes + ~(yes | no) * usual[:, None]
    return guess


def _chance_level(values: Array, guess: Array, rng: np.random.Generator) -> Array:
    """For each label, the p-value of its regression on the rows' principal components."""
    n_rows = len(values)
    white = white_scores(values - values.mean(axis=0), int(np.clip(n_rows // 10, 1, 100)), rng)
    m, spread = white.shape[1], guess.var(axis=1)
    if not 0 < m < n_rows - 1:
        return np.ones(len(guess))
    explained = ((guess @ white / n_rows) ** 2).sum(axis=1) / np.where(spread > 0, spread, np.inf)
    return betainc((n_rows - m - 1) / 2, m / 2, 1 - explained.clip(max=1))


def _beyond(block: Block, guess: Array) -> Array:
    """The rows without the directions in which the anchored labels move them."""
    if not len(guess):
        return block.values
    centred = guess - guess.mean(axis=1, keepdims=True)
    directions = np.linalg.qr(block.values.T @ centred.T)[0]
    return block.values - block.values @ directions @ directions.T
