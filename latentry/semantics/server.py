"""A model behind any server that speaks OpenAI's chat protocol."""

import json
import os
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from latentry.estimators.base import check_count, check_number
from latentry.semantics.asking import needed_package

ANSWER_TOKENS, QUESTION_TOKENS = 8, 64
_MAKING_CLIENT = threading.Lock()


class ServerModel:
    """A model on a server that you name. Texts are sent to it.

    Parameters
    ----------
    name : str
        The model's name on the server.
    base_url : str, optional
        By default ``OPENAI_BASE_URL``. There is no default server.
    api_key : str, optional
        By default ``OPENAI_API_KEY``. It is never shown, saved or pickled.
    workers : int
        Requests under way at once.
    max_retries : int
        After a lost connection, a rate limit or a server error, with growing pauses.
    timeout : float
        Seconds for one request.
    options : mapping, optional
        Fields to add to each request, or with None to take out of it.
    """

    batch_size = 1  # the protocol takes one prompt a request

    def __init__(
        self,
        name: str,
        base_url: str | None = None,
        *,
        api_key: str | None = None,
        workers: int = 8,
        max_retries: int = 5,
        timeout: float = 120,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        check_count("workers", workers)
        check_count("max_retries", max_retries, 0)
        check_number("timeout", timeout)
        self.base_url = (base_url or os.environ.get("OPENAI_BASE_URL") or "").rstrip("/")
        address = urlsplit(self.base_url)
        if address.scheme not in ("http", "https") or not address.hostname:
            raise ValueError(
                "name the server, as in http://127.0.0.1:8000/v1: give base_url, "
                "or set OPENAI_BASE_URL"
            )
        if address.username or address.password or address.query:
            raise ValueError("the server's address must hold no password or query: use api_key")
        self.name, self.options = name, dict(options or {})
        self.workers, self.max_retries, self.timeout = workers, max_retries, timeout
        self._key, self._client = api_key, None

    @property
    def identity(self) -> str:
        return json.dumps([self.base_url, self.name, self.options], sort_keys=True)

    def answer(self, prompts: list[str]) -> list[str]:
        return [self._reply(prompt, ANSWER_TOKENS) for prompt in prompts]

    def write(self, prompts: list[str]) -> list[str]:
        return [self._reply(prompt, QUESTION_TOKENS) for prompt in prompts]

    def __repr__(self) -> str:
        return f"ServerModel({self.name!r}, {self.base_url!r})"

    def __sklearn_clone__(self) -> ServerModel:
        """It holds no fit, so clones share it, and with it the key that a copy would lose."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_key": None, "_client": None}

    def _connected(self, openai: Any) -> Any:
        with _MAKING_CLIENT:
            if self._client is None:
                self._client = openai.OpenAI(
                    base_url=self.base_url,
                    api_key=(self._key or os.environ.get("OPENAI_API_KEY") or "none-given").strip(),
                    max_retries=self.max_retries,
                    timeout=self.timeout,
                    # A redirect would take the texts to a server that the user did not name.
                    http_client=openai.DefaultHttpxClient(follow_redirects=False),
                )
        return self._client

    def _reply(self, prompt: str, max_tokens: int) -> str:
        openai = needed_package("openai")
        client = self._connected(openai)
        fields = {"temperature": 0, "max_tokens": max_tokens} | self.options
        try:
            completion = client.chat.completions.create(
                model=self.name,
                messages=[{"role": "user", "content": prompt.encode(errors="replace").decode()}],
                extra_body={name: value for name, value in fields.items() if value is not None},
            )
            return completion.choices[0].message.content or ""
        except openai.OpenAIError as error:
            problem = str(error).replace(client.api_key, "[key]")[:300]  # some servers echo it
        except AttributeError, LookupError, TypeError, ValueError:
            problem = "its reply is not a chat completion"
        raise ConnectionError(f"{self.base_url} failed to run {self.name}: {problem}")
