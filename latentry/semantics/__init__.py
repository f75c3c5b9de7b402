"""Features in plain words: a language model labels rows, and the fit rewrites the questions."""

from latentry.semantics.asking import LanguageModel
from latentry.semantics.local import LocalModel
from latentry.semantics.prompts import Templates
from latentry.semantics.server import ServerModel

__all__ = ["LanguageModel", "LocalModel", "ServerModel", "Templates"]
