"""The options that commands share: which file, and which model."""

import ast
import inspect
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import latentry
from latentry.cli.common import held, printable

MODELS = {
    "fa": "FactorAnalysis",
    "ppca": "PPCA",
    "pca": "PCA",
    "ica": "ICA",
    "sparse": "SparseCoding",
    "fastica": "FastICA",
    "binary": "BinaryFeatures",
    "vae": "VAE",
    "kpca": "KernelPCA",
    "rpca": "RobustPCA",
    "gpca": "GeneralizedPCA",
    "subspace": "SubspaceClustering",
}


@dataclass(frozen=True)
class Source:
    file: Annotated[
        Path, Argument(metavar="FILE", help="A CSV, TSV, Excel, Parquet or .npy table.")
    ]
    columns: Annotated[
        list[str] | None, Option(help="The columns to model, with commas between.")
    ] = None
    missing: Annotated[list[str] | None, Option(help="Another spelling of a gap, such as -99.")] = (
        None
    )
    encoding: Annotated[str | None, Option(help="Of a text file; UTF-8 by default.")] = None
    decimal: Annotated[str | None, Option(help="The decimal mark, where it is ambiguous.")] = None
    header: Annotated[int | None, Option(help="The line with the names; 0 for none.")] = None
    sheet: Annotated[str | None, Option(help="The sheet of a workbook.")] = None

    scheduler: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="A Dask scheduler whose workers see FILE's folder."),
    ] = None

    def open(self, stream: bool = False) -> Any:
        """The `TableFile`, having said on stderr which columns are not modelled."""
        import csv

        from latentry.data.reading import TableFile

        options = asdict(self)
        del options["scheduler"]
        if self.columns:  # quotes keep a name that holds a comma in one piece
            options["columns"] = [name.strip() for row in csv.reader(self.columns) for name in row]
        table = TableFile(options.pop("file"), **options, stream=stream)
        if aside := [
            f"{name} ({why})" for name, why in table.not_modelled.items() if why != "not chosen"
        ]:
            print(printable(f"not modelled: {', '.join(aside)}"), file=sys.stderr)
        return table

    def read(self) -> Any:
        """The modelled columns: in memory, mapped from disk if large, or on the cluster."""
        from latentry.data import files

        if self.file.suffix.lower() == ".npy":
            if self != Source(self.file, scheduler=self.scheduler):
                raise ValueError("a .npy file is read whole and as it is, with no reading options")
            values = files.open_rows(self.file)
            return (
                values
                if self.scheduler is None
                else self._on_cluster(values, range(values.shape[-1]))
            )
        if self.scheduler is None:
            return files.frame_of(self.open(stream=files.is_large(self.file)))
        table = self.open(stream=True)
        parsed = tempfile.NamedTemporaryFile(dir=self.file.parent, prefix=".latentry-")  # noqa: SIM115
        held.enter_context(parsed)
        return self._on_cluster(files.spool(table, parsed), table.modelled)

    def _on_cluster(self, values: Any, names: Any) -> Any:
        from distributed import Client

        from latentry.data.cluster import mapped_frame

        held.enter_context(Client(self.scheduler, timeout=10))
        return mapped_frame(values, names)

    def protect(self, output: Path | None) -> None:
        if (
            output is not None
            and output.exists()
            and self.file.exists()
            and output.samefile(self.file)
        ):
            raise ValueError(f"{output} is the input file; choose another name")


@dataclass(frozen=True)
class Choice:
    model: Annotated[str, Option(help=f"One of {', '.join(MODELS)}.")] = "fa"
    k: Annotated[
        str | None, Option("-k", metavar="K", help="The number of components, or auto.")
    ] = None
    rotation: Annotated[str | None, Option(help="Such as varimax, promax or oblimin.")] = None
    labels: Annotated[Path | None, Option(help="A table of yes/no labels, for binary.")] = None
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Any other argument of the model."),
    ] = None
    seed: Annotated[int, Option(help="The random seed.")] = 0

    def estimator(self) -> Any:
        if self.model.lower() not in MODELS:
            raise ValueError(f"--model must be one of {', '.join(MODELS)}, not {self.model!r}")
        kind = getattr(latentry, MODELS[self.model.lower()])
        accepted = list(inspect.signature(kind).parameters)
        given = dict(map(_setting, self.settings or ()))
        if self.k not in (None, "auto"):
            given[accepted[0]] = _literal(str(self.k))
        if self.rotation is not None:
            given["rotation"] = self.rotation.lower()
        if unknown := [name for name in given if name not in accepted]:
            raise ValueError(
                f"{self.model} has no setting {unknown[0]!r}; it has {', '.join(accepted)}"
            )
        return kind(**({"random_state": self.seed} if "random_state" in accepted else {}) | given)

    def side(self) -> dict[str, Any]:
        """Keywords that go with the rows to ``fit`` and to the other verbs."""
        if self.labels is None:
            return {}
        if self.model.lower() not in ("binary", "vae"):
            raise ValueError("--labels goes with --model binary or vae")
        from latentry.data.labels import read_labels

        return {"labels": read_labels(self.labels)}

    def fit(self, X: Any, **side: Any) -> Any:
        if self.k == "auto":
            return latentry.select(self.estimator(), X, **side).best
        return self.estimator().fit(X, **side)


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"--set takes NAME=VALUE, not {text!r}")
    return name.strip().replace("-", "_"), _literal(value.strip())


def _literal(text: str) -> Any:
    """A number, a tuple and the like if the text spells one; else the text."""
    try:
        return ast.literal_eval(text.title() if text.lower() in ("true", "false", "none") else text)
    except ValueError, SyntaxError:
        return text
