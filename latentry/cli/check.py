from typing import Annotated, Any

from typer import Option

import latentry
from latentry.cli.common import Reply, command
from latentry.cli.options import Choice, Source


@command
def check(
    source: Source,
    choice: Choice,
    engines: Annotated[
        str | None, Option(help="The engines to compare, with commas between, or none.")
    ] = None,
) -> Reply:
    """Fit by EM and cross-check T1, T2 and T3 with Pyro. Exits with 1 if a check fails."""
    X, side = source.read(), choice.side()
    chosen = {} if engines is None else {"engines": [e for e in engines.split(",") if e != "none"]}
    result = latentry.crosscheck(choice.fit(X, **side), X, **chosen, **side)
    return Reply(str(result), as_data(result), result.passed)


def as_data(result: Any) -> dict[str, Any]:
    parts = ("passed", "terms", "checks", "shortfall", "gaps")
    return {part: getattr(result, part) for part in parts}
