"""Tables larger than memory: a file becomes an array that is mapped from disk."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from latentry.core import Array, DataWarning, listing, warn

if TYPE_CHECKING:
    from latentry.data.reading import TableFile

# A file above this size is parsed a block at a time. Compression hides the size of the others.
STREAM_BYTES = 128 << 20
COMPRESSED = {".gz": 4, ".parquet": 4, ".pq": 4}


def is_large(path: Path) -> bool:
    return (
        path.is_file()
        and path.stat().st_size * COMPRESSED.get(path.suffix.lower(), 1) > STREAM_BYTES
    )


def open_rows(path: str | os.PathLike[str]) -> Any:
    """A ``.npy`` file as a mapped array, or the numeric columns of a table file as a frame."""
    path = Path(path).expanduser()
    if path.suffix.lower() == ".npy":
        return np.load(path, mmap_mode="r", allow_pickle=False)
    from latentry.data.reading import TableFile

    table = TableFile(path, stream=is_large(path))
    if table.not_modelled:
        warn(f"column {listing(table.not_modelled)} of {path.name} is not modelled", DataWarning)
    return frame_of(table)


def frame_of(table: TableFile) -> pd.DataFrame:
    """The modelled columns. A streamed file is parsed once, into a temporary file."""
    if not (table.stream and table.modelled):
        return table.frame()
    with tempfile.TemporaryFile() as file:
        return pd.DataFrame(spool(table, file), columns=table.modelled, copy=False)


def spool(table: TableFile, file: IO[bytes]) -> np.memmap:
    """Write the modelled columns to ``file`` as float64 rows, and map it."""
    for block in table.blocks():
        file.write(np.ascontiguousarray(block.to_numpy(np.float64)).data)
    file.flush()
    n_columns = len(table.modelled)
    return np.memmap(file, np.float64, "r", shape=(file.tell() // (8 * n_columns), n_columns))


def scratch_array(shape: tuple[int, ...]) -> Array:
    """A writable array in a temporary file, which goes when the array does."""
    with tempfile.TemporaryFile() as file:
        if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, not a crash later
            os.posix_fallocate(file.fileno(), 0, 8 * int(np.prod(shape)))
        return np.memmap(file, np.float64, "w+", shape=shape)


def is_mapped(array: Any) -> bool:
    """Whether ``array`` is a view of a file."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and array.base is not None:
            return True
        array = array.base
    return False
