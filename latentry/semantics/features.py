"""Binary features that are yes/no questions about each row's text."""

import copy
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import clone

from latentry.core import Array, DataWarning, IdentificationWarning, listing, warn
from latentry.data.tables import as_table
from latentry.data.threads import single_threaded
from latentry.estimators.base import Estimator, check_count
from latentry.estimators.binary_features import BinaryFeatures
from latentry.estimators.progress import progress_line
from latentry.semantics import mining
from latentry.semantics.asking import Asker, Cache, LanguageModel
from latentry.semantics.local import LocalModel
from latentry.semantics.prompts import Templates
from latentry.semantics.readout import Numbers
from latentry.semantics.texts import as_questions, as_texts

ROUNDS_FROM_NOTHING = 3
# Unlabelled features take up what no question explains, which keeps the others on their questions.
MOST_SPARE = 3


class SemanticFeatures(Estimator):
    """Explains rows of numbers by yes/no questions about their texts, and predicts from a text.

    A language model answers each question for each text, and `BinaryFeatures` corrects the answers
    from the numbers. Mining rewords, adds and drops questions where that predicts better.

    Parameters
    ----------
    questions : list of str, optional
    language_model : str, LocalModel, ServerModel or any LanguageModel
        A string is a Hugging Face name or a folder, and runs on this machine.
    rounds : int, optional
        Of mining. By default none if there are questions, and 3 if there are none.
    proposals : int
        New questions to try in each round.
    templates : Templates or mapping, optional
        Replacements for the prompts.
    model : BinaryFeatures, optional
        Settings for the correction. By default each column has its own noise.
    cache : bool or folder
        Where replies are kept. True is ``LATENTRY_CACHE``, or else ``~/.cache/latentry``.
    max_calls : int, optional
        The most uncached prompts in one ``fit`` or ``predict``. `most_calls` is a bound without it.
    progress, random_state
        As for `FactorAnalysis`.

    Attributes
    ----------
    questions_ : list of str
    labels_, features_ : frame
        For each training row, the language model's answers, and each feature's probability once
        the numbers have corrected them.
    error_rates_ : series
        The share of each question's answers that the numbers contradict.
    offset_, effects_ : series, frame
        The prediction where every answer is no, and what each yes adds.
    trail_ : frame
        Each change that mining tried, with the held-out squared error as a share of the mean's.
    model_ : BinaryFeatures
    n_calls_ : int
        The prompts that this fit sent.
    """

    def __init__(
        self,
        questions: Any = None,
        language_model: Any = "google/flan-t5-base",
        *,
        rounds: int | None = None,
        proposals: int = 4,
        templates: Any = None,
        model: BinaryFeatures | None = None,
        cache: Any = True,
        max_calls: int | None = None,
        progress: bool | None = None,
        random_state: Any = 0,
    ) -> None:
        self.questions = questions
        self.language_model = language_model
        self.rounds = rounds
        self.proposals = proposals
        self.templates = templates
        self.model = model
        self.cache = cache
        self.max_calls = max_calls
        self.progress = progress
        self.random_state = random_state

    def most_calls(self, texts: Any) -> int:
        """The most prompts that ``fit`` can send for these texts. It sends none itself."""
        questions, rounds = self._plan()
        n_texts = len(set(as_texts(texts)) - {""})
        bound = mining.most_calls(n_texts, len(questions), rounds, self.proposals)
        return bound if self.max_calls is None else min(bound, self.max_calls)

    def fit(self, Y: Any, y: Any = None, *, texts: Any = None) -> Self:
        """Fit to rows of numbers, in which NaN is a missing cell, and a text for each row."""
        if texts is None:
            raise TypeError("fit needs the rows' texts: fit(Y, texts=...)")
        (questions, rounds), table, texts = self._plan(), as_table(Y), as_texts(texts, Y)
        index = Y.index if isinstance(Y, pd.DataFrame) else None
        values = pd.DataFrame(self._dense(table), index, table.names)
        if len(texts) != len(values):
            raise ValueError(f"there are {len(values)} rows of data but {len(texts)} texts")
        if not any(texts):
            raise ValueError("every text is empty")
        self._rehearse(values, questions)
        numbers, trail = Numbers(values.to_numpy()), []
        with self._asking() as asker:
            if rounds:
                rng = np.random.default_rng(self.random_state)
                miner = mining.Miner(numbers, texts, asker, partial(self._posterior, values), rng)
                (questions, labels), trail = (
                    miner.run(questions, rounds, self.proposals),
                    miner.trail,
                )
            else:
                labels = asker.labels(texts, questions)
        answers = pd.DataFrame(labels, values.index, questions)
        _check_answers(answers[np.array(list(map(bool, texts)))])
        with self._all_or_nothing(), single_threaded():
            side = {"labels": answers} if questions else {}
            self.model_ = self._corrector(len(questions), values.shape[1]).fit(values, **side)
            q = np.asarray(self.model_.transform(values, **side))[:, : len(questions)]
            self.questions_, self.labels_ = questions, answers
            self.features_ = pd.DataFrame(q, values.index, questions)
            self.readout_, self.n_calls_ = numbers.fit(labels)[0], asker.n_calls
            self.trail_ = pd.DataFrame(trail, columns=mining.Step._fields)
            self._note_columns(table)
        return self

    def answers(self, texts: Any) -> pd.DataFrame:
        """The language model's answers about new items: 1, 0 or NaN."""
        self._check_fitted()
        with self._asking() as asker:
            labels = asker.labels(as_texts(texts), self.questions_, "new_item")
        index = texts.index if isinstance(texts, pd.Series) else None
        return pd.DataFrame(labels, index, self.questions_)

    def predict(self, texts: Any) -> Any:
        """A row of numbers for each text: a frame if the fit's columns had names."""
        answers = self.answers(texts)
        rows = self.readout_.predict(answers.to_numpy())
        return rows if self.columns_ is None else pd.DataFrame(rows, answers.index, self.columns_)

    def transform(self, Y: Any, *, texts: Any) -> pd.DataFrame:
        """Each feature's probability in new rows: the answers, corrected by the numbers."""
        side = self._side(Y, texts)
        q = np.asarray(self.model_.transform(Y, **side))[:, : len(self.questions_)]
        return pd.DataFrame(q, Y.index if isinstance(Y, pd.DataFrame) else None, self.questions_)

    def impute(self, Y: Any, *, texts: Any) -> Any:
        """A copy of ``Y`` with each missing cell predicted from its row's text and other cells."""
        side = self._side(Y, texts)
        return self.model_.impute(Y, **side)

    def score(self, Y: Any, y: Any = None, *, texts: Any) -> float:
        """The mean ELBO of the rows, given their texts."""
        side = self._side(Y, texts)
        return self.model_.score(Y, **side)

    def explain(self, text: str) -> pd.DataFrame:
        """Each answer, and what it adds to the average row. The columns sum to the prediction."""
        if not isinstance(text, str):
            raise TypeError(f"explain takes one text, not a {type(text).__name__}")
        answers, readout = self.answers(text).to_numpy()[0], self.readout_
        shifts = (readout.filled(answers) - readout.rates)[:, None] * readout.effects
        words = [{1: "yes", 0: "no"}.get(answer, "unknown") for answer in answers]
        rows = pd.MultiIndex.from_arrays(
            [["average", *self.questions_], ["", *words]], names=["question", "answer"]
        )
        return pd.DataFrame([readout.predict(readout.rates), *(shifts + 0.0)], rows, self._labels)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit to one file, with no text, key, server or cache folder in it.

        A file must not decide where its reader's texts go. So unless the language model is local,
        give it again after loading: ``lt.load(path).set_params(language_model=...)``.
        """
        plain = copy.copy(self)
        plain.cache = bool(self.cache)
        if not isinstance(self.language_model, str | os.PathLike | LocalModel):
            plain.language_model = None
        Estimator.save(plain, path)

    @property
    def error_rates_(self) -> pd.Series:
        return self.model_.error_rates_

    @property
    def offset_(self) -> pd.Series:
        return pd.Series(self.readout_.offset, self._labels, name="offset")

    @property
    def effects_(self) -> pd.DataFrame:
        return pd.DataFrame(self.readout_.effects, self.questions_, self._labels)

    def _side(self, Y: Any, texts: Any) -> dict[str, Any]:
        n_rows, texts = self._new_rows(Y).rows.n_rows, as_texts(texts, Y)
        if len(texts) != n_rows:
            raise ValueError(f"there are {n_rows} rows of data but {len(texts)} texts")
        return {"labels": self.answers(texts).to_numpy()} if self.questions_ else {}

    def _plan(self) -> tuple[list[str], int]:
        check_count("rounds", self.rounds, 0, optional=True)
        check_count("proposals", self.proposals, 0)
        check_count("max_calls", self.max_calls, 0, optional=True)
        if not isinstance(self.model, BinaryFeatures | None):
            raise TypeError(f"model must be a BinaryFeatures, not {self.model!r}")
        questions = as_questions(self.questions)
        rounds = (0 if questions else ROUNDS_FROM_NOTHING) if self.rounds is None else self.rounds
        if not questions and not rounds * self.proposals:
            raise ValueError("there are no questions, and no rounds or proposals to find any")
        return questions, rounds

    def _rehearse(self, values: pd.DataFrame, questions: list[str]) -> None:
        """Bad numbers or settings must fail before any call is paid for."""
        model = self._corrector(len(questions), values.shape[1])
        labels = pd.DataFrame(np.nan, values.index, questions) if questions else None
        with mining.unwarned():
            model.set_params(max_iter=1, accelerate=False, engine="em", checkpoint=None)
            model.fit(values, labels=labels)

    def _corrector(self, n_questions: int, n_columns: int) -> BinaryFeatures:
        if self.model is None:
            model = BinaryFeatures(
                noise="per_column", progress=False, random_state=self.random_state
            )
        else:
            model = clone(self.model)
        spare = min(max(n_columns // 2, 1), MOST_SPARE)
        wanted = model.n_components or n_questions + spare
        return model.set_params(n_components=max(wanted, n_questions))

    def _posterior(self, values: pd.DataFrame, labels: Array) -> tuple[Array, Array]:
        side = {"labels": labels} if labels.size else {}
        model = self._corrector(labels.shape[1], values.shape[1]).fit(values, **side)
        return np.asarray(model.transform(values, **side)), model.components_

    @contextmanager
    def _asking(self) -> Iterator[Asker]:
        model, templates = self.language_model, self.templates
        if isinstance(model, str | os.PathLike):
            model = LocalModel(os.fspath(model))
        if model is None:
            raise ValueError(
                "there is no language model, as a file keeps only a local one: "
                "call set_params(language_model=...)"
            )
        if not isinstance(model, LanguageModel):
            raise TypeError(
                "language_model must be a Hugging Face name, or have identity, answer and write; "
                f"it is a {type(model).__name__}"
            )
        if not isinstance(templates, Templates):
            templates = Templates(**(templates or {}))
        line = progress_line(type(self).__name__, self.progress)
        with closing(Cache(self.cache)) as cache, line as show:
            yield Asker(model, templates, cache, self.max_calls, show)


def _check_answers(answers: pd.DataFrame) -> None:
    unanswered = answers.isna().mean()
    if answers.columns.empty:
        warn("mining found no question that predicts better than the mean", IdentificationWarning)
    elif (unanswered == 1).all():
        raise ValueError(
            "the language model never said yes or no: use an instruction-tuned one, and give a "
            "reasoning model more tokens"
        )
    elif (often := unanswered > 0.2).any():
        warn(
            f"over a fifth of the replies to {listing(answers.columns[often])} are neither "
            "yes nor no, and count as missing",
            DataWarning,
        )
