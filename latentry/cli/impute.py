from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import latentry
from latentry.cli.common import Reply, command
from latentry.cli.options import Source

MOST_COPIES = 1000
SAMPLE_CELLS = 5_000_000  # of a streamed file, to fit on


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
    from latentry.data.files import is_large
    from latentry.data.writing import check_target, write_draft

    if source.scheduler is not None:
        raise ValueError("impute streams a file of any size on this machine; omit --scheduler")
    if not 0 <= m <= MOST_COPIES:
        raise ValueError(f"-m must lie between 0 and {MOST_COPIES}, not {m}")
    if interval is not None and not 0 < interval < 1:
        raise ValueError(f"--interval takes a level between 0 and 1, such as 0.9, not {interval:g}")
    imputer = latentry.Imputer(bounds=dict(map(_bounds, bounds or ())) or None, random_state=seed)
    tags = ["lower", "upper"] * (interval is not None)
    tags += [str(number).zfill(max(len(str(m)), 2)) for number in range(1, m + 1)]
    paths = [output, *(_tagged(output, tag) for tag in tags)]
    table = source.open(stream=is_large(source.file))
    for path in paths:
        check_target(table, path, overwrite_input and path == output)
    X, counts, n_rows = _rows_to_fit(table, seed)
    if empty := X.columns[counts == n_rows].tolist():
        raise ValueError(
            f"nothing is observed in column {', '.join(map(repr, empty))}; "
            "choose the columns to fill with --columns"
        )
    imputer.fit(X)
    diagnosis = latentry.diagnose(imputer, X, level=interval or 0.9) if diagnose else None
    with ExitStack() as drafts:  # no file appears until all are written
        for path, pairs in zip(paths, _fillings(imputer, table, X, interval, m), strict=True):
            write_draft(table, drafts.enter_context(atomic_path(path)), pairs)
    size = f"{n_rows * X.shape[1]:,} cells, in {n_rows:,} rows and {X.shape[1]:,} columns"
    lines = [f"Filled {counts.sum():,} of {size}: {output}"]
    if interval is not None:
        lines.append(f"{100 * interval:g}% intervals: {paths[1]} and {paths[2]}")
    if m:
        lines.append(f"Random copies, to analyse one by one and pool: {paths[-m]} to {paths[-1]}")
    data = {"output": output, "files": paths, "rows": n_rows, "filled": int(counts.sum())}
    data |= {"filled_by_column": counts, "not_modelled": table.not_modelled}
    if diagnosis is not None:
        lines.append(f"\n{diagnosis}")
        data["diagnosis"] = diagnosis.table
    return Reply("\n".join(lines), data)


def _rows_to_fit(table: Any, seed: int) -> tuple[Any, Any, int]:
    """All rows, or a sample of a streamed file's; also each column's gaps, and the row count."""
    import numpy as np
    import pandas as pd

    if not (table.stream and table.modelled):
        X = table.frame()
        return X, X.isna().sum(), len(X)
    rng, size = np.random.default_rng(seed), max(SAMPLE_CELLS // len(table.modelled), 1000)
    sample, keys, counts, n_rows = None, np.empty(0), 0, 0
    for block in table.blocks():
        counts, n_rows = counts + block.isna().sum(), n_rows + len(block)
        # The rows with the least keys stay. A column's first few cells always do.
        seen = block.notna()
        first = (seen & (n_rows - counts - seen.sum() + seen.cumsum() <= 20)).any(axis=1)
        keys = np.append(keys, rng.random(len(block)) - first)
        kept = np.sort(np.argpartition(keys, min(size, len(keys)) - 1)[:size])
        sample, keys = pd.concat([sample, block]).iloc[kept], keys[kept]
    return sample, counts, n_rows


def _fillings(imputer: Any, table: Any, X: Any, interval: float | None, m: int) -> Iterator[Any]:
    """For each file to write, the blocks of rows, each with its filled copy."""
    blocks = table.blocks if table.stream else lambda: [X]
    yield ((block, imputer.impute(block)) for block in _noting_empty_rows(blocks(), table))
    for end in range(2 * (interval is not None)):
        yield ((block, imputer.impute_interval(block, interval)[end]) for block in blocks())
    if m:
        for fill in imputer.samplers(X, m):
            yield ((block, fill(block)) for block in blocks())


def _noting_empty_rows(blocks: Iterable[Any], table: Any) -> Iterator[Any]:
    """Such a row may be a spacer, and no case at all."""
    from latentry.core import DataWarning, warn

    noted = False
    for block in blocks:
        if not noted and (noted := (empty := block.isna().all(axis=1)).any()):
            warn(
                f"{table.place(empty.idxmax())} has nothing observed; "
                "any such row is filled with the columns' means",
                DataWarning,
            )
        yield block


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
