from pathlib import Path
from typing import Annotated, Any

from typer import Option

from latentry.cli.common import Reply, command
from latentry.cli.options import Choice, Source

# Fitted attributes that the reply holds, for the models that have them.
NUMBERS = ("n_components", "n_clusters", "log_likelihood", "n_iter", "converged")
ARRAYS = (
    "loadings",
    "mean",
    "noise_variance",
    "uniquenesses",
    "factor_correlation",
    "explained_variance_ratio",
    "eigenvalues",
    "error_rates",
    "labels",
)


@command
def fit(
    source: Source,
    choice: Choice,
    save: Annotated[Path | None, Option(metavar="MODEL", help="Write the model here.")] = None,
) -> Reply:
    """Fit a model to a table."""
    source.protect(save)
    X = source.read()
    model = choice.fit(X, **choice.side())
    if save is not None:
        model.save(save)
    return describe(model, getattr(model, "n_samples_", None) or len(X))


def describe(model: Any, n_rows: int) -> Reply:
    name = type(model).__name__
    found = {key: getattr(model, f"{key}_", None) for key in NUMBERS + ARRAYS}
    data = {key: value for key, value in found.items() if value is not None}
    lines = [f"{name} of {n_rows:,} rows and {model.n_features_in_:,} columns"]
    lines += [f"{key.replace('_', ' ')}: {_shown(data[key])}" for key in NUMBERS if key in data]
    if hasattr(model, "terms_"):
        data["elbo"] = dict(zip(("t1", "t2", "t3", "total"), model.terms_[-1], strict=True))
        lines.append(
            "ELBO: " + ", ".join(f"{term} {value:.3f}" for term, value in data["elbo"].items())
        )
    for key in ("explained_variance_ratio", "eigenvalues", "error_rates"):
        if key in data:
            lines.append(f"{key.replace('_', ' ')}: {', '.join(f'{v:.3g}' for v in data[key])}")
    if "labels" in data:
        labels = data["labels"].tolist()
        lines.append(
            f"cluster sizes: {', '.join(str(labels.count(c)) for c in sorted(set(labels)))}"
        )
    if "loadings" in data:
        table = data["loadings"].copy()
        if "uniquenesses" in data:
            table["uniqueness"] = data["uniquenesses"]
        lines += [
            "",
            "Loadings, in the data's units",
            table.to_string(float_format="{:.3f}".format, max_rows=200),
        ]
    return Reply(
        "\n".join(lines), {"model": name, "n_rows": n_rows, "columns": model.columns_, **data}
    )


def _shown(value: Any) -> str:
    return f"{value:.3f}" if isinstance(value, float) else str(value)
