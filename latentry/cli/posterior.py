from pathlib import Path
from typing import Annotated

from typer import Option

from latentry.cli.common import Reply, command
from latentry.cli.options import Choice, Source


@command
def posterior(
    source: Source,
    choice: Choice,
    output: Annotated[Path, Option("-o", "--output", help="The netCDF file to write.")],
    engine: Annotated[str | None, Option(help="gibbs, nuts or svi.")] = None,
    chains: Annotated[int, Option(help="The number of chains.")] = 4,
    draws: Annotated[int | None, Option(help="The draws in each chain.")] = None,
    shrinkage: Annotated[bool, Option("--shrinkage", help="Switch off unneeded factors.")] = False,
    scores: Annotated[bool, Option("--scores", help="Add each row's latents.")] = False,
) -> Reply:
    """Fit a model, and write draws of its parameters for ArviZ."""
    from latentry.inference import export
    from latentry.priors import Prior

    source.protect(output)
    if not hasattr(choice.estimator(), "posterior"):
        raise ValueError(f"--model {choice.model} has no posterior")
    if not output.parent.is_dir():
        raise ValueError(f"there is no folder {output.parent}")
    X, side, prior = source.read(), choice.side(), Prior(shrinkage=shrinkage)
    data = choice.fit(X, **side).posterior(
        X, engine, chains, draws, prior=prior, scores=scores, **side
    )
    export.write(data, output)
    sizes, about = data.posterior.sizes, data.posterior.attrs
    found = {name: about[name] for name in ("model", "engine", "max_r_hat", "min_ess")}
    text = (
        f"Wrote {output}: {chains} chains of {sizes['draw']:,} draws, by {about['engine']}.\n"
        f"R-hat is at most {about['max_r_hat']:.3f}, and ESS at least {about['min_ess']:,.0f}."
    )
    return Reply(text, found | {"output": output, "chains": chains, "draws": sizes["draw"]})
