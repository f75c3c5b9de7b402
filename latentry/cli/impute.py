from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import latentry
from latentry.cli.common import Reply, command
from latentry.cli.options import Source

MOST_COPIES = 1000


@command
def impute(
    source: Source,
    output: Annotated[
        Path, Option("-o", "--output", help="The filled table: .csv, .tsv, .xlsx or .parquet.")
    ],
    m: Annotated[
        int, Option("-m", help="Also write this many random copies, as OUT_01 and so on.")
    ] = 0,
    interval: Annotated[
        float | None,
        Option(metavar="LEVEL", help="Also write OUT_lower and OUT_upper, at a level such as 0.9."),
    ] = None,
    bounds: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=LOW:HIGH", help="Limits of a column's fills; an end may be empty."),
    ] = None,
    diagnose: Annotated[
        bool, Option("--diagnose", help="Hide known cells, and report the errors on them.")
    ] = False,
    seed: Annotated[int, Option(help="The random seed.")] = 0,
    overwrite_input: Annotated[
        bool, Option("--overwrite-input", help="Allow the output to replace the input.")
    ] = False,
) -> Reply:
    """Fill the gaps of a table, and keep everything else as it was typed."""
    from latentry.data.atomic import atomic_path
    from latentry.data.writing import check_target, write_draft

    if not 0 <= m <= MOST_COPIES:
        raise ValueError(f"-m must lie between 0 and {MOST_COPIES}, not {m}")
    if interval is not None and not 0 < interval < 1:
        raise ValueError(f"--interval takes a level between 0 and 1, such as 0.9, not {interval:g}")
    imputer = latentry.Imputer(bounds=dict(map(_bounds, bounds or ())) or None, random_state=seed)
    tags = ["lower", "upper"] * (interval is not None)
    tags += [str(number).zfill(max(len(str(m)), 2)) for number in range(1, m + 1)]
    paths = [output, *(_tagged(output, tag) for tag in tags)]
    table = source.open()
    for path in paths:
        check_target(table, path, overwrite_input and path == output)
    X = table.frame()
    if empty := X.columns[X.isna().all()].tolist():
        raise ValueError(
            f"nothing is observed in column {', '.join(map(repr, empty))}; "
            "choose the columns to fill with --columns"
        )
    imputer.fit(X)
    diagnosis = latentry.diagnose(imputer, X, level=interval or 0.9) if diagnose else None
    with ExitStack() as drafts:  # no file appears until all are written
        for path, filled in zip(paths, _fillings(imputer, X, interval, m), strict=True):
            write_draft(table, drafts.enter_context(atomic_path(path)), [(X, filled)])
    counts = X.isna().sum()
    lines = [
        f"Filled {counts.sum():,} of {X.size:,} cells, in {len(X):,} rows and "
        f"{X.shape[1]:,} columns: {output}"
    ]
    if interval is not None:
        lines.append(f"{100 * interval:g}% intervals: {paths[1]} and {paths[2]}")
    if m:
        lines.append(f"Random copies, to analyse one by one and pool: {paths[-m]} to {paths[-1]}")
    data = {"output": output, "files": paths, "rows": len(X), "filled": int(counts.sum())}
    data |= {"filled_by_column": counts, "not_modelled": X.attrs["not_modelled"]}
    if diagnosis is not None:
        lines.append(f"\n{diagnosis}")
        data["diagnosis"] = diagnosis.table
    return Reply("\n".join(lines), data)


def _fillings(imputer: Any, X: Any, interval: float | None, m: int) -> Iterator[Any]:
    yield imputer.impute(X)
    if interval is not None:
        yield from imputer.impute_interval(X, interval)
    if m:
        yield from imputer.iter_multiple(X, m)


def _tagged(path: Path, tag: str) -> Path:
    ending = "".join(path.suffixes[-2 if path.suffix in (".gz", ".bz2", ".zst") else -1 :])
    return path.with_name(f"{path.name.removesuffix(ending)}_{tag}{ending}")


def _bounds(text: str) -> tuple[str, tuple[float | None, float | None]]:
    name, _, ends = text.rpartition("=")
    try:
        low, high = (float(end) if end.strip() else None for end in ends.split(":"))
    except ValueError:
        raise ValueError(
            f"--bounds takes COLUMN=LOW:HIGH, such as age=18:99, not {text!r}"
        ) from None
    return name.strip(), (low, high)
