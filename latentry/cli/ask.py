from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import latentry
from latentry.cli.common import Reply, command
from latentry.cli.options import Source


@dataclass(frozen=True)
class Asking:
    language_model: Annotated[
        str, Option(help="A Hugging Face name or a folder; with --server, the name there.")
    ] = "google/flan-t5-base"
    server: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="Send the texts to this OpenAI-compatible server. The key is OPENAI_API_KEY.",
        ),
    ] = None
    question: Annotated[
        list[str] | None, Option("--question", "-q", help="A yes/no question; give it for each.")
    ] = None
    rounds: Annotated[
        int | None, Option(help="Of mining; by default 3 with no questions, and else none.")
    ] = None
    proposals: Annotated[int, Option(help="New questions to try in each round.")] = 4
    template: Annotated[
        list[str] | None, Option(metavar="NAME=TEXT", help="Replace one of the prompts.")
    ] = None
    cache: Annotated[Path | None, Option(help="The folder that keeps the replies.")] = None
    max_calls: Annotated[int | None, Option(help="The most prompts to send in the fit.")] = None
    seed: Annotated[int, Option(help="The random seed.")] = 0

    def estimator(self) -> Any:
        from latentry.semantics import ServerModel, Templates

        model: Any = self.language_model
        return latentry.SemanticFeatures(
            self.question,
            model if self.server is None else ServerModel(model, self.server),
            rounds=self.rounds,
            proposals=self.proposals,
            templates=Templates(**dict(t.partition("=")[::2] for t in self.template or ())),
            cache=self.cache or True,
            max_calls=self.max_calls,
            random_state=self.seed,
        )


@command
def ask(
    source: Source,
    text: Annotated[
        list[str], Option(metavar="COLUMN", help="The column of text; several are joined.")
    ],
    asking: Asking,
    predict: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A new item to predict and explain.")
    ] = None,
    save: Annotated[Path | None, Option(metavar="MODEL", help="Write the model here.")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only say how many calls the fit can make.")
    ] = False,
) -> Reply:
    """Explain a table's numbers by yes/no questions that a language model answers from its text."""
    source.protect(save)
    if save is not None and not save.resolve().parent.is_dir():
        raise FileNotFoundError(f"cannot write {save}: its folder does not exist")
    model, (numbers, texts) = asking.estimator(), _read(source, text)
    most = model.most_calls(texts)
    if dry_run:
        return Reply(f"at most {most:,} calls of the language model", {"most_calls": most})
    model.fit(numbers, texts=texts)
    if save is not None:
        model.save(save)
    explained = {item: model.explain(item) for item in predict or ()}
    shown = model.effects_.copy()
    shown.insert(0, "error rate", model.error_rates_, allow_duplicates=True)
    parts = [
        f"SemanticFeatures of {len(texts):,} rows, in {model.n_calls_:,} of at most {most:,} calls",
        f"What a yes adds\n{_table(shown)}",
        *([f"Changes tried\n{_table(model.trail_)}"] if len(model.trail_) else []),
    ]
    for item, table in explained.items():
        whole = table.copy()
        whole.loc[("prediction", ""), :] = table.sum()
        parts.append(f"{item}\n{_table(whole)}")
    data = {
        name: getattr(model, f"{name}_")
        for name in ("questions", "error_rates", "offset", "effects", "n_calls")
    }
    data |= {
        "most_calls": most,
        "trail": model.trail_.to_dict("records"),
        "predictions": {item: table.sum() for item, table in explained.items()},
    }
    return Reply("\n\n".join(parts), data)


def _read(source: Source, columns: list[str]) -> tuple[Any, list[str]]:
    """The numeric columns other than ``columns``, and those joined as one text for each row."""
    import pandas as pd

    from latentry.core import listing

    file = source.open()
    if absent := [name for name in columns if name not in file.names]:
        raise ValueError(f"there is no column {listing(absent)}; there is {listing(file.names)}")
    cells = [[cell for t in file.tables() for cell in t[name].to_pylist()] for name in columns]
    texts = [
        " ".join(str(cell) for cell in row if not pd.isna(cell) and str(cell) not in file.missing)
        for row in zip(*cells, strict=True)
    ]
    return file.frame().drop(columns=columns, errors="ignore"), texts


def _table(frame: Any) -> str:
    return frame.to_string(float_format="{:.3g}".format, na_rep="", max_cols=12)
