"""Where to look for a question: rows on two sides of something, and the words that mark them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer

from latentry.core import Array

SIDE = 12  # rows on each side, on which a question is tried before it labels them all
MOST_PHRASES = 3


@dataclass(frozen=True)
class Lead:
    yes: Array
    no: Array
    phrases: list[str]

    @property
    def rows(self) -> Array:
        return np.r_[self.yes, self.no]

    def agreement(self, labels: Array) -> Array:
        """For each column of answers to ``rows``, the mean of the two sides' shares right."""
        n_yes = len(self.yes)
        return ((labels[:n_yes] == 1).mean(axis=0) + (labels[n_yes:] == 0).mean(axis=0)) / 2


class Leads:
    """Finds leads among ``rows``, and never reads the text of another row."""

    def __init__(self, texts: Sequence[str], rows: Array) -> None:
        self.rows = rows
        words = CountVectorizer(
            binary=True, stop_words="english", token_pattern=r"\w[\w-]*\w", min_df=3, dtype=float
        )
        try:
            self._has = sparse.csc_array(words.fit_transform([texts[row] for row in rows]))
            self._words = words.get_feature_names_out()
        except ValueError:  # no word is in three texts
            self._has, self._words = sparse.csc_array((len(rows), 0)), np.array([], object)

    def of_feature(self, q: Array, strength: Array, labels: Array | None = None) -> Lead | None:
        """The rows that the posterior ``q`` puts most surely on each side.

        ``strength`` breaks the ties near 0 and 1. Rows whose ``labels`` say otherwise show what
        the wording gets wrong, so they take every second place; with none there is no lead.
        """
        q = q[self.rows]
        on = q > 0.5
        wrong = np.zeros(len(q), bool) if labels is None else labels[self.rows] != on
        if on.all() or not on.any() or (labels is not None and not wrong.any()):
            return None
        order = np.lexsort((strength[self.rows], q.round(3)))
        sides = order[on[order]][::-1], order[~on[order]]
        yes, no = (self.rows[_in_turn(side[wrong[side]], side[~wrong[side]])] for side in sides)
        return Lead(yes, no, self._best_words(q[:, None], signed=True)[0])

    def of_words(self, residuals: Array, skip: Collection[str]) -> Lead | None:
        """The rows with and without the words that explain most of ``residuals``."""
        residuals = residuals[self.rows]
        words, on = self._best_words(residuals, signed=False, skip=skip)
        if not words:
            return None
        order = np.argsort(residuals @ (residuals[on].mean(axis=0) - residuals.mean(axis=0)))
        yes, no = order[on[order]][::-1], order[~on[order]]
        return Lead(self.rows[yes[:SIDE]], self.rows[no[:SIDE]], words)

    def _best_words(
        self, target: Array, signed: bool, skip: Collection[str] = ()
    ) -> tuple[list[str], Array]:
        """Words such that having any one explains most of ``target``, and the rows that do."""
        target, n_rows = target - target.mean(axis=0), len(target)
        allowed = ~np.isin(self._words, list(skip))
        words: list[str] = []
        on, best = np.zeros(n_rows, bool), 0.0
        while len(words) < MOST_PHRASES and allowed.any():
            counts = on.sum() + self._has.T @ ~on
            sums = target[on].sum(axis=0) + self._has.T @ (target * ~on[:, None])
            gains = (sums**2).sum(axis=1) / np.maximum(counts * (1 - counts / n_rows), 0.5)
            gains *= allowed & (counts < n_rows) & ((sums[:, 0] > 0) | (not signed))
            # Among many words, some second one always adds a little by chance.
            if gains[chosen := gains.argmax()] <= 1.15 * best:
                break
            words.append(str(self._words[chosen]))
            on, best = on | (self._has[:, [chosen]].toarray()[:, 0] > 0), gains[chosen]
        return words, on


def _in_turn(first: Array, second: Array) -> Array:
    places = np.r_[np.arange(len(first)), np.arange(len(second))]
    return np.r_[first, second][np.argsort(places, kind="stable")[:SIDE]]
