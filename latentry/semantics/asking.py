"""Requests to a language model: counted, batched, and kept on disk as soon as they return."""

import hashlib
import json
import os
import sqlite3
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from latentry.core import Array
from latentry.semantics.prompts import Templates, read_answer, read_question

BATCH_SIZE = 16


@runtime_checkable
class LanguageModel(Protocol):
    """What `SemanticFeatures` needs of a language model.

    It may also have ``batch_size``, the most prompts in one call of a method (16 by default), and
    ``workers``, how many calls may run at once (1 by default).
    """

    @property
    def identity(self) -> str:
        """Names the model in the cache. It must change whenever the replies would."""

    def answer(self, prompts: list[str]) -> list[str]:
        """A reply to each prompt. Only the first word, yes or no, is needed."""

    def write(self, prompts: list[str]) -> list[str]:
        """A reply to each prompt, which asks for one yes/no question."""


class CallLimitError(ValueError):
    """The next step needs more calls than ``max_calls`` leaves."""


def needed_package(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"{error}: pip install 'latentry[semantics]'") from None


class Cache:
    """Replies by a hash of the request, so the file holds no prompt. Processes may share it."""

    def __init__(self, where: Any) -> None:
        self._lock, self._path = threading.Lock(), _cache_path(where)
        try:
            self._file = sqlite3.connect(self._path, timeout=60, check_same_thread=False)
        except sqlite3.Error as error:
            raise self._unusable(error) from None
        try:
            self._run("CREATE TABLE IF NOT EXISTS replies (key PRIMARY KEY, reply) WITHOUT ROWID")
        except OSError:
            self.close()
            raise

    def get(self, keys: Sequence[bytes]) -> dict[bytes, str]:
        found: dict[bytes, str] = {}
        for start in range(0, len(keys), 500):
            some = keys[start : start + 500]
            marks = ",".join("?" * len(some))
            found.update(self._run(f"SELECT * FROM replies WHERE key IN ({marks})", some))
        return {key: json.loads(reply) for key, reply in found.items()}

    def put(self, keys: Sequence[bytes], replies: Sequence[str]) -> None:
        rows = zip(keys, map(json.dumps, replies), strict=True)
        self._run("INSERT OR IGNORE INTO replies VALUES (?, ?)", *rows)

    def close(self) -> None:
        self._file.close()

    def _run(self, statement: str, *rows: Sequence[Any]) -> list[Any]:
        """Once for each of ``rows``, in one transaction."""
        try:
            with self._lock, self._file:
                return [x for row in rows or [()] for x in self._file.execute(statement, row)]
        except sqlite3.Error as error:
            raise self._unusable(error) from None

    def _unusable(self, error: Exception) -> OSError:
        return OSError(f"cannot use {self._path} as the cache of replies: {error}")


def _cache_path(where: Any) -> Path | str:
    if where is False or where is None:
        return ":memory:"
    if where is True:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        where = os.environ.get("LATENTRY_CACHE") or home / "latentry"
    if not isinstance(where, str | os.PathLike):
        raise TypeError(f"cache must be a folder, True or False, not {where!r}")
    folder = Path(where).expanduser()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder / "replies.sqlite"


class Asker:
    """One run's requests. ``n_calls`` counts the prompts that went to the model."""

    def __init__(
        self,
        model: LanguageModel,
        templates: Templates,
        cache: Cache,
        max_calls: int | None,
        show: Callable[[str], None],
    ) -> None:
        self.model, self.templates, self.cache = model, templates, cache
        self.max_calls, self.show, self.n_calls = max_calls, show, 0

    def labels(self, texts: Sequence[str], questions: Sequence[str], kind: str = "label") -> Array:
        """(texts, questions) ones, zeros and NaN. An empty text is not asked about."""
        rows = [row for row, text in enumerate(texts) if text]
        fill = self.templates.fill
        prompts = [fill(kind, text=texts[row], question=q) for row in rows for q in questions]
        answers = [read_answer(reply) for reply in self._replies("answer", prompts)]
        labels = np.full((len(texts), len(questions)), np.nan)
        labels[rows] = np.reshape(answers, (len(rows), len(questions)))
        return labels

    def questions(self, prompts: list[str]) -> list[str | None]:
        return [read_question(reply) for reply in self._replies("write", prompts)]

    def _replies(self, method: str, prompts: list[str]) -> list[str]:
        head = [self.model.identity, method]
        keys = [hashlib.sha256(json.dumps([*head, p]).encode()).digest() for p in prompts]
        known = self.cache.get(keys)
        new = {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in known}
        if self.max_calls is not None and self.n_calls + len(new) > self.max_calls:
            raise CallLimitError(
                f"{self.n_calls + len(new):,} calls of the language model are needed, "
                f"and max_calls is {self.max_calls:,}"
            )
        if new:
            self._send(getattr(self.model, method), new)
            known |= self.cache.get(list(new))
        return [known[key] for key in keys]

    def _send(self, method: Callable[[list[str]], list[str]], new: dict[bytes, str]) -> None:
        order = sorted(new, key=lambda key: len(new[key]))  # like lengths need little padding
        size, workers = (
            getattr(self.model, "batch_size", BATCH_SIZE),
            getattr(self.model, "workers", 1),
        )
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        total, stopped = self.n_calls + len(new), threading.Event()

        def send(keys: list[bytes]) -> int:
            if stopped.is_set():
                return 0
            try:
                replies = list(method([new[key] for key in keys]))
                if len(replies) != len(keys) or not all(isinstance(r, str) for r in replies):
                    raise TypeError("a language model must give one string for each prompt")
                self.cache.put(keys, replies)
            except BaseException:
                stopped.set()
                raise
            return len(keys)

        # After an error or Ctrl-C no request starts, and those under way are still stored.
        with ThreadPoolExecutor(workers) as pool:
            try:
                jobs = as_completed([pool.submit(send, b) for b in batches if workers > 1])
                for count in (j.result() for j in jobs) if workers > 1 else map(send, batches):
                    self.n_calls += count
                    self.show(f"{self.n_calls:,} of {total:,} calls")
            finally:
                stopped.set()
