"""What a language model is asked, and how its replies are read."""

import math
import re
from dataclasses import dataclass

from latentry.core import stored

# The fields that each template must have, and those that it may have.
_FIELDS = {
    "label": ({"text", "question"}, set()),
    "new_item": ({"text", "question"}, set()),
    "separate": ({"yes", "no"}, {"question"}),
    "about": ({"phrase"}, {"text"}),
    "mention": ({"phrase"}, set()),
}
_FIELD = re.compile(r"\{(\w+)\}")
_THOUGHTS = re.compile(r"<think>.*?(</think>|$)", re.DOTALL)
_ANSWER = re.compile(r"\W*(?:(?:the )?answer(?: is)?\W*)?(yes|no)\b(?!-\w)")
_EVASION = re.compile(
    r"\W*(no (idea|answer|comment|information|one|way)\b|yes\W*(and|or|/)\W*no\b)"
)
_QUESTION = re.compile(
    r"(?:^|(?<=[:.!] ))[\W\d]*((?:is|are|was|were|do|does|did|has|have|had|can|could|will|would"
    r"|should)\b[^?\n]{3,200}\?)",
    re.IGNORECASE | re.MULTILINE,
)


@stored("Templates")
@dataclass(frozen=True)
class Templates:
    """The prompts. A name in braces is filled in; other braces are plain text.

    Parameters
    ----------
    label : str
        Asks ``{question}`` about a training row's ``{text}``.
    new_item : str, optional
        The same for an item to predict. By default ``label``.
    separate : str
        Asks for a question that the texts ``{yes}`` pass and the texts ``{no}`` fail. It may use
        ``{question}``, the present wording, which is empty for a new feature.
    about : str
        Asks for a question about a ``{phrase}``, which ``{text}`` has.
    mention : str
        Is itself a question about ``{phrase}``, for when the model writes none that works.
    """

    label: str = "Answer yes or no.\nText: {text}\nQuestion: {question}"
    new_item: str | None = None
    separate: str = (
        "Other texts:\n{no}\n\nChosen texts:\n{yes}\n\n"
        "Write one short yes/no question about a single text. Its answer must be yes for each "
        "chosen text and no for the others. Reply with the question alone."
    )
    about: str = '{text}\nWrite a yes/no question about "{phrase}" whose answer is yes.'
    mention: str = "Does the text mention {phrase}?"

    def __post_init__(self) -> None:
        for name, (needed, optional) in _FIELDS.items():
            template = self._template(name)
            if not isinstance(template, str):
                raise TypeError(f"the template {name} must be a string, not {template!r}")
            found = set(_FIELD.findall(template))
            if absent := sorted(needed - found):
                raise ValueError(f"the template {name} needs {{{absent[0]}}}")
            if unknown := sorted(found - needed - optional):
                raise ValueError(f"the template {name} has no field {{{unknown[0]}}}")

    def fill(self, name: str, **values: str) -> str:
        """In one pass, so that braces in a text are never read as fields."""
        return _FIELD.sub(lambda field: values[field[1]], self._template(name))

    def _template(self, name: str) -> str:
        return self.label if name == "new_item" and self.new_item is None else getattr(self, name)


def read_answer(reply: str) -> float:
    """1 for a reply that starts with yes, 0 for no, and NaN for any other."""
    reply = _THOUGHTS.sub("", reply).lower()
    found = _ANSWER.match(reply)
    return math.nan if found is None or _EVASION.match(reply) else float(found[1] == "yes")


def read_question(reply: str) -> str | None:
    """The first yes/no question in a reply, if it has one."""
    found = _QUESTION.search(_THOUGHTS.sub("", reply))
    return None if found is None else found[1][0].upper() + found[1][1:]
