"""How a function becomes a command: option groups, ``--json`` and warnings."""

import inspect
import json
import math
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, fields, is_dataclass
from typing import Annotated, Any

import typer

app = typer.Typer(
    help="Linear latent-variable models: fitted by EM, cross-checked by Pyro.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# What a command opens here is closed when it ends.
held = ExitStack()

_JSON = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@dataclass(frozen=True)
class Reply:
    """What a command prints for a person, and with ``--json``. ``ok=False`` exits with 1."""

    text: str
    data: dict[str, Any]
    ok: bool = True


def command(function: Callable[..., Reply]) -> Callable[..., Reply]:
    """Register ``function``. A parameter whose type is a dataclass becomes that class's options."""
    own = _parameters(function)
    groups: dict[str, Any] = {p.name: p.annotation for p in own if is_dataclass(p.annotation)}
    flat = [q for p in own for q in (_parameters(p.annotation) if p.name in groups else [p])]
    flat.append(
        inspect.Parameter(
            "as_json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_JSON
        )
    )

    def run(as_json: bool, **given: Any) -> int:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        with held, warnings.catch_warnings(record=True) as caught:
            reply = function(**given)
        messages = list(dict.fromkeys(str(warning.message) for warning in caught))
        for message in messages:
            print(f"warning: {printable(message)}", file=sys.stderr)
        data = {**reply.data, "warnings": messages}
        print(json.dumps(_plain(data), allow_nan=False) if as_json else printable(reply.text))
        return 0 if reply.ok else 1

    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in flat}
    app.command(function.__name__, help=function.__doc__)(run)
    return function


def printable(text: str) -> str:
    """A column's name must not reach the terminal as a control sequence."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _parameters(source: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(source, eval_str=True).parameters.values()
    return [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in parameters]


def _plain(value: Any) -> Any:
    """JSON's own types. A frame becomes an object of its rows, and NaN becomes null."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif hasattr(value, "to_dict"):
        value = value.to_dict("index") if value.ndim == 2 else value.to_dict()
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(name): _plain(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)
