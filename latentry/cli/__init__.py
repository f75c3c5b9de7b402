"""The command line: a file for each command. Nothing heavy is imported until one runs."""

import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module

import typer

from latentry.cli.common import app

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0; with 1 if a check fails; or with 2 and one line on stderr for an error."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        status = app(arguments, prog_name="latentry", standalone_mode=False)
    except (
        typer.TyperException,
        ValueError,
        TypeError,
        OSError,
        MemoryError,
        ImportError,
    ) as error:
        message = error.format_message() if hasattr(error, "format_message") else str(error)
        print(f"error: {' '.join(message.split())}", file=sys.stderr)
        status = 2
    sys.exit(status or 0)
