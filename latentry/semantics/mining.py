"""The loop that rewords, adds and drops questions, keeping what predicts held-out rows better."""

import warnings
from collections.abc import Callable, Sequence
from textwrap import shorten
from typing import Any, NamedTuple

import numpy as np

from latentry.core import Array, ConvergenceWarning, LatentryWarning, warn
from latentry.semantics.asking import Asker, CallLimitError
from latentry.semantics.leads import SIDE, Lead, Leads
from latentry.semantics.readout import Numbers

FEWEST_ROWS = 20
SHOWN, SHOWN_CHARACTERS = 5, 300
LEAST_AGREEMENT = 0.6
# Two questions that the model writes; then these and two from a template, tried on both sides.
TRIAL_CALLS = 2 + 4 * 2 * SIDE


class Step(NamedTuple):
    """A row of the trail."""

    round: int
    action: str
    question: str
    replaces: str
    source: str
    error: float
    kept: bool


def most_calls(n_texts: int, n_questions: int, rounds: int, proposals: int) -> int:
    """If every proposal is kept, every question is reworded each round, and nothing is cached."""
    attempts = sum(n_questions + proposals * (done + 1) for done in range(rounds))
    return n_texts * n_questions + attempts * (TRIAL_CALLS + n_texts)


def unwarned() -> warnings.catch_warnings:
    """For the fits on the way: the last fit gives whichever warnings still hold."""
    return warnings.catch_warnings(action="ignore", category=LatentryWarning)


class Miner:
    """Proposals come from half of the texts, and the errors on the other half judge them.

    ``correct`` fits `BinaryFeatures` to labels, and gives its posterior and its loadings.
    """

    def __init__(
        self,
        numbers: Numbers,
        texts: Sequence[str],
        asker: Asker,
        correct: Callable[[Array], tuple[Array, Array]],
        rng: np.random.Generator,
    ) -> None:
        self.numbers, self.texts, self.asker, self.correct = numbers, texts, asker, correct
        usable = np.array(list(map(bool, texts))) & np.isfinite(numbers.values).any(axis=1)
        if usable.sum() < FEWEST_ROWS:
            raise ValueError(
                f"mining needs at least {FEWEST_ROWS} rows with a text, not {usable.sum()}"
            )
        shown, self.held_out = np.array_split(rng.permutation(np.flatnonzero(usable)), 2)
        self.leads = Leads(texts, shown)
        self.trail: list[Step] = []
        self._round = 0
        self._tried: set[tuple[str, str]] = set()
        self._used_words: set[str] = set()
        self._of_mean = self._errors(np.empty((len(texts), 0))).sum() or 1.0

    def run(self, questions: list[str], rounds: int, proposals: int) -> tuple[list[str], Array]:
        self._adopt(questions, self.asker.labels(self.texts, questions))
        self._note("start", "", "", "", self.errors, True)
        try:
            for self._round in range(1, rounds + 1):
                before = len(self.trail)
                for place in range(len(self.questions)):
                    self._attempt(self._feature_lead(place), place)
                for turn in range(proposals):
                    self._attempt(self._new_lead(turn), len(self.questions))
                self._drop()
                if not any(step.kept for step in self.trail[before:]):
                    break
        except CallLimitError as error:
            warn(f"mining stopped early: {error}", ConvergenceWarning)
            self._drop()
        return self.questions, self.labels

    def _adopt(self, questions: list[str], labels: Array) -> None:
        self.questions, self.labels, self.errors = questions, labels, self._errors(labels)
        self._posterior: Any = None
        self._spares_used = 0

    def _errors(self, labels: Array) -> Array:
        return self.numbers.fit(labels)[1][self.held_out]

    def _corrected(self) -> tuple[Array, Array]:
        if self._posterior is None:
            with unwarned():
                self._posterior = self.correct(self.labels)
        return self._posterior

    def _feature_lead(self, place: int) -> Lead | None:
        q, loadings = self._corrected()
        strength = np.nan_to_num(self.numbers.values) @ (loadings[place] / self.numbers.scale)
        if place < len(self.questions):
            return self.leads.of_feature(q[:, place], strength, self.labels[:, place])
        if q[:, place].mean() > 0.5:  # an unlabelled feature's yes is its rarer side
            return self.leads.of_feature(1 - q[:, place], -strength)
        return self.leads.of_feature(q[:, place], strength)

    def _new_lead(self, turn: int) -> Lead | None:
        """In turn, from words in the residuals and from a feature that no question explains."""
        if turn % 2 == 0:
            lead = self.leads.of_words(self.numbers.residuals(self.labels), self._used_words)
            if lead is not None:
                self._used_words.add(lead.phrases[0])
                return lead
        place = len(self.questions) + self._spares_used
        self._spares_used += 1
        return self._feature_lead(place) if place < self._corrected()[0].shape[1] else None

    def _attempt(self, lead: Lead | None, place: int) -> None:
        """Put the lead's best question at ``place``, if it predicts better."""
        old = self.questions[place] if place < len(self.questions) else ""
        if lead is None or not (sources := self._candidates(lead, old)):
            return
        tried_on = [self.texts[row] for row in lead.rows]
        agreement = lead.agreement(self.asker.labels(tried_on, list(sources)))
        question = list(sources)[agreement.argmax()]
        to_beat = lead.agreement(self.labels[lead.rows, place]) if old else 0
        errors, kept = None, False
        if agreement.max() >= LEAST_AGREEMENT and agreement.max() > to_beat:
            answers = self.asker.labels(self.texts, [question])
            labels = np.c_[self.labels[:, :place], answers, self.labels[:, place + 1 :]]
            errors = self._errors(labels)
            gains = self.errors - errors
            kept = bool(gains.mean() > gains.std(ddof=1) / np.sqrt(len(gains)) + 1e-9)
            self._tried.add((question, old))
        self._note("reword" if old else "add", question, old, sources[question], errors, kept)
        if kept:
            self._adopt([*self.questions[:place], question, *self.questions[place + 1 :]], labels)

    def _candidates(self, lead: Lead, old: str) -> dict[str, str]:
        """Untried questions, each with the template behind it. The model's own come first."""
        fill, words = self.asker.templates.fill, lead.phrases
        yes, no = ([self._short(row) for row in side[:SHOWN]] for side in (lead.yes, lead.no))
        prompts = {"separate": fill("separate", yes=_items(yes), no=_items(no), question=old)}
        if words:
            texts = (self._short(row) for row in (*lead.yes, *self.leads.rows))
            text = next((text for text in texts if words[0] in text.lower()), yes[0])
            prompts["about"] = fill("about", text=text, phrase=words[0])
        found = list(zip(self.asker.questions(list(prompts.values())), prompts, strict=True))
        for some in (words[:1], words) if words else ():
            found.append((fill("mention", phrase=" or ".join(some)), "mention"))
        sources: dict[str, str] = {}
        for question, source in found:
            if question and question not in self.questions and (question, old) not in self._tried:
                sources.setdefault(question, source)
        return sources

    def _drop(self) -> None:
        """The least useful question goes, for as long as the errors are no larger without it."""
        while self.questions:
            without = [np.delete(self.labels, k, axis=1) for k in range(len(self.questions))]
            totals = [self._errors(labels).sum() for labels in without]
            place = len(totals) - 1 - int(np.argmin(totals[::-1]))  # of equals, the newest
            if totals[place] > self.errors.sum() * (1 + 1e-9):
                return
            question = self.questions[place]
            self._tried.add((question, ""))
            self._adopt([q for q in self.questions if q != question], without[place])
            self._note("drop", question, "", "", self.errors, True)

    def _short(self, row: int) -> str:
        text = self.texts[row]
        return shorten(text, SHOWN_CHARACTERS, placeholder="") or text[:SHOWN_CHARACTERS]

    def _note(
        self, action: str, question: str, old: str, source: str, errors: Array | None, kept: bool
    ) -> None:
        error = np.nan if errors is None else float(errors.sum() / self._of_mean)
        if errors is not None or all(step[2:4] != (question, old) for step in self.trail):
            self.trail.append(Step(self._round, action, question, old, source, error, kept))


def _items(texts: list[str]) -> str:
    return "\n".join(f"- {text}" for text in texts)
