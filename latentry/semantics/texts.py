"""The user's texts and questions, checked."""

from collections import Counter
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import pandas as pd

from latentry.core import listing


def as_texts(texts: Any, Y: Any = None) -> list[str]:
    """A string for each row, empty where there is none. A Series follows the index of a frame."""
    if isinstance(texts, str):
        texts = [texts]
    if (
        isinstance(texts, Mapping | Set | bytes)
        or not np.iterable(texts)
        or len(getattr(texts, "shape", ())) > 1
    ):
        raise TypeError(f"texts must be one string for each row, not a {type(texts).__name__}")
    if isinstance(texts, pd.Series) and isinstance(Y, pd.DataFrame):
        texts = _aligned(texts, Y.index)
    checked = []
    for row, text in texts.items() if isinstance(texts, pd.Series) else enumerate(texts):
        if not isinstance(text, str) and not (pd.api.types.is_scalar(text) and pd.isna(text)):
            raise TypeError(f"the text of row {listing([row])} is {listing([text])}, not a string")
        checked.append(text.strip() if isinstance(text, str) else "")
    return checked


def as_questions(questions: Any) -> list[str]:
    if isinstance(questions, str):
        questions = [questions]
    if isinstance(questions, Mapping | Set) or not (questions is None or np.iterable(questions)):
        raise TypeError(f"questions must be a list of strings, not {questions!r}")
    checked = []
    for question in () if questions is None else questions:
        if not isinstance(question, str) or not question.strip():
            raise ValueError(f"a question must be some text, not {question!r}")
        checked.append(question.strip())
    if repeated := [question for question, count in Counter(checked).items() if count > 1]:
        raise ValueError(f"the question {listing(repeated)} is given twice")
    return checked


def _aligned(texts: pd.Series, index: pd.Index) -> pd.Series:
    if texts.index.equals(index):
        return texts
    if texts.index.is_unique and index.isin(texts.index).all():
        return texts.reindex(index)
    raise ValueError(
        "the texts' index differs from the data's, so it is unclear which row each belongs to; "
        "to match by position, give list(texts)"
    )
