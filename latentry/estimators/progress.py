"""A progress line for long work on a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

# Seconds before ``progress=None`` shows anything.
DELAY = 1.0


@contextmanager
def progress_line(title: str, progress: bool | None = None) -> Iterator[Callable[[str], None]]:
    """Give a function that shows a status on stderr: by default, only if it is a terminal."""
    if progress is False or (progress is None and not getattr(sys.stderr, "isatty", bool)()):
        yield lambda status: None
        return
    due = time.monotonic() + (0 if progress else DELAY)
    line: Any = None
    with ExitStack() as stack:

        def show(status: str) -> None:
            nonlocal line
            if line is None and time.monotonic() >= due:
                line = stack.enter_context(_line(transient=not progress))
                line.add_task("")
            if line is not None:
                line.update(line.task_ids[0], description=f"{title}: {status}")

        yield show


def _line(transient: bool) -> Any:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    return Progress(
        *columns, console=Console(stderr=True), transient=transient, redirect_stdout=False
    )
