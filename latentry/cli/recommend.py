import zipfile
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import latentry
from latentry.cli.common import Reply, command
from latentry.cli.options import Source


@dataclass(frozen=True)
class RatingsFile:
    file: Annotated[
        Path, Argument(metavar="FILE", help="A table with a row for each rating, or a saved model.")
    ]
    user: Annotated[str | None, Option(metavar="COLUMN", help="The column of users.")] = None
    item: Annotated[str | None, Option(metavar="COLUMN", help="The column of items.")] = None
    rating: Annotated[str | None, Option(metavar="COLUMN", help="The column of ratings.")] = None
    missing: Annotated[list[str] | None, Option(help="A rating that means none, such as -1.")] = (
        None
    )
    encoding: Annotated[str | None, Option(help="Of a text file.")] = None
    decimal: Annotated[str | None, Option(help="The ratings' decimal mark.")] = None
    header: Annotated[int | None, Option(help="The line with the names; 0 for none.")] = None
    sheet: Annotated[str | None, Option(help="Of a workbook.")] = None

    def read(self, fitted: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        from latentry.data.rating_file import read_ratings

        options = asdict(self)
        roles = {role: options.pop(role) for role in ("user", "item", "rating")}
        return read_ratings(options.pop("file"), roles, fitted, **options)

    def holds_model(self) -> bool:
        from latentry.data.grids import file_kind

        return zipfile.is_zipfile(self.file) and file_kind(self.file) == "text"


@command
def recommend(
    source: RatingsFile,
    users: Annotated[
        list[str] | None,
        Option("--for", metavar="ID", help="A user to recommend to; repeatable. By default, all."),
    ] = None,
    n: Annotated[int, Option("-n", min=1, help="Items for each user.")] = 10,
    k: Annotated[
        int | None, Option("-k", help="Components; by default, as many as the ratings support.")
    ] = None,
    add: Annotated[
        Path | None, Option(metavar="FILE", help="More ratings, to fold in without a refit.")
    ] = None,
    level: Annotated[float, Option(min=0, max=1, help="Of the intervals.")] = 0.9,
    save: Annotated[Path | None, Option(metavar="MODEL", help="Write the model here.")] = None,
    seed: Annotated[int, Option(help="The random seed.")] = 0,
) -> Reply:
    """Recommend items that users have not rated, from a table of ratings."""
    from latentry.core import DataWarning, listing, warn

    if add is not None:
        Source(add).protect(save)
    if source.holds_model():
        model = _loaded(source.file, k)
    else:
        Source(source.file).protect(save)
        frame, columns = source.read({})
        model = latentry.MatrixFactorization(k, random_state=seed).fit(frame, **columns)
    if add is not None:
        frame, columns = replace(source, file=add).read(model.columns_by_role_)
        for role, known in (("user", model.users_), ("item", model.items_)):
            frame[columns[role]] = _as_known(frame[columns[role]], known)
        model.fold_in(frame, **columns)
    chosen = _as_known(users, model.users_) if users else model.users_
    if unseen := [user for user in chosen if user not in model.users_]:
        warn(f"user {listing(unseen)} has no ratings, and gets what is best liked", DataWarning)
    table = model.recommend_many(chosen, n, level=level)
    if save is not None:
        model.save(save)
    return _reply(model, table)


def _loaded(path: Path, k: int | None) -> Any:
    model = latentry.load(path)
    if not isinstance(model, latentry.MatrixFactorization):
        raise ValueError(f"{path} holds a {type(model).__name__}, not a recommender")
    if k is not None:
        raise ValueError("-k cannot change a saved model; give the ratings to fit them again")
    return model


def _as_known(typed: Iterable[Any], known: Any) -> list[Any]:
    """Ids from a file or the command line match the model's by how they print."""
    by_text = dict(zip(map(str, known), known, strict=True))
    return [by_text.get(str(name), name) for name in typed]


def _reply(model: Any, table: Any) -> Reply:
    sizes = {
        "n_ratings": len(model.ratings_[0]),
        "n_users": len(model.users_),
        "n_items": len(model.items_),
        "n_components": model.n_components_,
    }
    heading = ", ".join(f"{name[2:]}: {size:,}" for name, size in sizes.items())
    shown = table.to_string(index=False, float_format="{:.2f}".format)
    data = {"log_likelihood": model.log_likelihood_, "recommendations": table.to_dict("records")}
    return Reply(f"{heading}\n\n{shown if len(table) else 'Every item is rated.'}", sizes | data)
