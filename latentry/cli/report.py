from pathlib import Path
from typing import Annotated

from typer import Option

from latentry.cli.common import Reply, command
from latentry.cli.options import Choice, Source


@command
def report(
    source: Source,
    choice: Choice,
    output: Annotated[Path, Option("--output", "-o", help="The HTML file to write.")],
    by: Annotated[str | None, Option(help="How K is chosen: bic, aic, cv or parallel.")] = None,
    engines: Annotated[
        str, Option(help="For the cross-check, with commas between, or none.")
    ] = "svi",
) -> Reply:
    """Write one HTML page on a table and its model. Without -k, K is chosen from the data."""
    from latentry.analysis.report import report as write

    source.protect(output)
    estimator, table = choice.estimator(), source.open()
    sizes = {"n_components", "n_clusters"} & estimator.get_params().keys()
    written = write(
        estimator,
        table.frame(),
        output,
        choose=choice.k == "auto" or (choice.k is None and bool(sizes)),
        by=by,
        engines=[engine for engine in engines.split(",") if engine != "none"],
        title=source.file.name,
        notes=[f"Not modelled: {name} ({why})." for name, why in table.not_modelled.items()],
        **choice.side(),
    )
    k = getattr(written.fit, "n_clusters_", None) or getattr(written.fit, "n_components_", None)
    data = {"output": output, "model": type(written.fit).__name__, "n_components": k}
    verdict = "; the cross-check FAILED" if written.passed is False else ""
    return Reply(f"wrote {output}{verdict}", {**data, "passed": written.passed})
