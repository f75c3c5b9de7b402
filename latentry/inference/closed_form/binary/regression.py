"""A prior in which every feature listens to all the labels, and not only to its own."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import expit, logit

from latentry.core import Array
from latentry.data.devices import namespace
from latentry.data.features import NO, UNLABELLED, YES, Binary
from latentry.inference.closed_form.binary.energy import sigmoid
from latentry.inference.closed_form.binary.prior import Independent, Marks, Tally

# Precisions of the normal priors of a label's effect on a logit, and of an intercept.
SHRINKAGE, NEARLY_FREE = 1.0, 1e-2
NEWTON_STEPS, LONGEST_STEP = 3, 2.0


@dataclass(frozen=True)
class Expectations(Tally):
    """With what the prior of the E-step made of the same rows. Tables are (3, K) sums."""

    expected: Array  # of the prior's probabilities
    logits: Array  # of the logits that gave them, without the labels' effects
    t2: Any


@dataclass(frozen=True)
class Regression(Independent):
    """EM holds ``label_effects`` as `regressed` left them, and moves the logits."""

    def tally(self, params: Binary, marks: Marks, mean: Array) -> Expectations:
        xp, logits = namespace(mean), marks.logits(params) + 0 * mean
        t2 = (logits * mean - xp.logaddexp(0 * logits, logits)).sum()
        seen, expected = marks.tally(mean), marks.tally(sigmoid(logits)).on
        own = params.logits * xp.asarray(marks.counts, device=mean.device)
        return Expectations(seen.counts, seen.on, seen.patterns, expected, own, t2)

    def expected(self, params: Binary, marks: Marks) -> Tally:
        n_rows = marks.said.shape[2]
        chances = expit(marks.logits(params))
        return marks.tally(np.broadcast_to(chances, (len(chances), n_rows)))

    def t2(self, params: Binary, tally: Any, second: Array) -> float:
        return float(tally.t2)

    def m_step(self, params: Binary, tally: Any, second: Array) -> Binary:
        """Close the gap in log odds between what was seen and what was expected.

        By Jensen's inequality that maximises a bound on T2 which touches it at the old logits.
        """
        params = replace(params, counts=tally.counts)
        ties = self.ties(params)
        on, seen = tally.tied(ties)
        expected, rows = replace(tally, on=tally.expected).tied(ties)[0], np.maximum(seen, 1)
        odds = logit((np.array([on, expected]) / rows).clip(1e-15, 1 - 1e-15))
        best = ties.total(ties.signs * tally.logits) / rows + odds[0] - odds[1]
        free = np.where(seen > 0, best.clip(ties.low, ties.high), ties.free(params.logits))
        return self.with_base_rates(replace(params, logits=ties.logits(free)), tally)

    def with_base_rates(self, params: Binary, tally: Tally) -> Binary:
        logits, known = params.logits.copy(), params.heeded & (tally.counts[UNLABELLED] == 0)
        logits[UNLABELLED, known] = logit(tally.rates[known].clip(1e-9, 1 - 1e-9))
        return replace(params, logits=logits)


def regressed(params: Binary, marks: Marks, q: Array) -> Binary:
    """Newton's steps on a ridge logistic regression of each feature's ``q`` on the labels.

    Labels are centred, so that a missing one counts as its average. The intercept comes in with
    the share of labels that a row has, so that a row with none keeps the base rate.
    """
    n_features, n_labels = len(q), marks.said.shape[1]
    counts = marks.counts[:, :n_labels]
    usual = counts[YES] / np.maximum(counts[NO] + counts[YES], 1)
    # What a no and a yes to each label add to each covariate: (2, L, L + 1).
    shares = np.full((n_labels, 1), 1 / n_labels)
    coding = np.array([np.hstack([np.diag(answer - usual), shares]) for answer in (NO, YES)])
    covariates = np.einsum("aln,alc->nc", marks.said, coding, optimize=True)

    precision = np.full((n_features, n_labels + 1), SHRINKAGE)
    precision[:, -1] = NEARLY_FREE
    precision[range(n_labels), range(n_labels)] = 1e12  # the logits hold a feature's own label
    own = marks.logits(replace(params, label_effects=params.label_effects[:, :0]))
    slopes = np.zeros_like(precision)
    if params.label_effects.size:
        effects = params.label_effects.reshape(2 * n_labels, -1)
        slopes = np.linalg.lstsq(coding.reshape(2 * n_labels, -1), effects)[0].T
    for _ in range(NEWTON_STEPS):
        chances = expit(own + slopes @ covariates.T)
        gradient = (q - chances) @ covariates - precision * slopes
        for k, weights in enumerate(chances * (1 - chances)):
            curvature = (covariates.T * weights) @ covariates + np.diag(precision[k])
            step = np.linalg.solve(curvature, gradient[k])
            slopes[k] += step / max(1, np.abs(step).max() / LONGEST_STEP)
    return replace(params, label_effects=coding @ slopes.T)
