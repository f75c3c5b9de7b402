"""The row source for Dask. Each partition is an `ArrayRows` on its worker; only sums come back."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pandas as pd

from latentry.core import Array
from latentry.data.allocator import reusing_memory
from latentry.data.frames import frame_values
from latentry.data.limits import memory_bytes
from latentry.data.rows import ArrayRows, through
from latentry.data.threads import serially

FAN_IN = 8  # results added by one task
PARTITION_BYTES = 64 << 20


def as_dask_array(X: Any) -> tuple[Any, list[Any] | None]:
    """A lazy array that is cut between rows only, and the column names."""
    if isinstance(X, da.Array):
        if X.ndim != 2 or X.dtype.kind not in "fiub":
            raise ValueError(f"expected a 2-D array of real numbers, not {X.ndim}-D of {X.dtype}")
        return X if X.numblocks[1] == 1 else X.rechunk({0: "auto", 1: -1}), None
    if X.ndim != 2:
        raise ValueError("expected a frame, not a single column")
    names = X.columns.tolist()
    return X.map_partitions(_partition_values, meta=np.empty((0, len(names)))), names


def like_dask(source: Any, values: Any) -> Any:
    if isinstance(source, da.Array):
        return values
    import dask.dataframe as dd

    return dd.from_dask_array(values, source.columns.tolist(), source.index)


def mapped_frame(values: np.memmap, names: Sequence[Any]) -> Any:
    """A Dask frame whose workers each read their own rows from the file behind ``values``."""
    import dask.dataframe as dd

    order = "C" if values.flags.c_contiguous else "F"
    mapping = values.filename, values.dtype, "r", values.offset, values.shape, order
    step = max(1, min(PARTITION_BYTES // values[0].nbytes, -(-len(values) // 8)))
    read = partial(_read_rows, mapping, list(names), step)
    return dd.from_map(read, range(0, len(values), step), meta=read(len(values)))


@dataclass(frozen=True)
class DaskRows:
    """See `latentry.core.Rows`. `map` is lazy; the first sweep puts the partitions in memory."""

    array: Any
    size: int
    views: tuple[Callable[[Any], Any], ...] = ()
    _held: dict[str, Any] = field(default_factory=dict)  # shared with every view of these rows

    @property
    def n_rows(self) -> int:
        return int(self._persisted().shape[0])

    def sweep[T](self, function: Callable[[Any], T]) -> T:
        visit = self._task(_sweep, function)
        return _total([visit(part) for part in self._parts()]).compute(optimize_graph=False)

    def carry[T](self, step: Callable[[Any, Any], tuple[Any, T]], states: Any) -> tuple[Any, T]:
        visit, parts = self._task(_carry, step), self._parts()
        pairs = [
            visit(part, state)
            for part, state in zip(parts, states or [None] * len(parts), strict=True)
        ]
        # A lost state can be made again, as the scheduler knows the tasks that led to it.
        total = _total([pair[1] for pair in pairs])
        total, *kept = dask.persist(total, *(pair[0] for pair in pairs), optimize_graph=False)
        result = total.compute(optimize_graph=False)
        return kept if result.stateful else None, result.value

    def map(self, function: Callable[[Any], Array], width: int | None = None) -> Array:
        # A lazy result must not follow a later refit of the estimator that ``function`` holds.
        frozen = pickle.loads(
            cloudpickle.dumps(partial(_map, self.size, self.views, function, width))
        )
        if width is None:
            return self.array.map_blocks(frozen, drop_axis=1, meta=np.empty(0))
        return self.array.map_blocks(
            frozen, chunks=(self.array.chunks[0], (width,)), meta=np.empty((0, 0))
        )

    def apply(self, function: Callable[[Any], Any], keep: bool = False) -> DaskRows:
        return replace(self, views=(*self.views, function))

    def sample(self, n_rows: int, seed: int = 0) -> Any:
        array = self._persisted()
        if n_rows < self.n_rows:
            array = array[
                np.sort(np.random.default_rng(seed).choice(self.n_rows, n_rows, replace=False))
            ]
        return through(self.views, array.compute())

    def _persisted(self) -> Any:
        if "array" not in self._held:
            array = self.array
            # Workers spill to disk and recompute what they lose; the local scheduler does neither.
            if on_cluster := _has_client():
                array = array.persist()
            if np.isnan(array.shape[0]):
                array = array.copy().compute_chunk_sizes()
            if not on_cluster and array.nbytes < memory_bytes() / 4:
                array = array.persist()
            if not array.size:
                raise ValueError(f"the data are empty: their shape is {array.shape}")
            parts = zip(array.to_delayed().ravel(), array.chunks[0], strict=True)
            self._held.update(array=array, parts=[part for part, n_rows in parts if n_rows])
        return self._held["array"]

    def _parts(self) -> list[Any]:
        self._persisted()
        return self._held["parts"]

    def _task(self, verb: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
        """``function`` holds the parameters. As one node of the graph, it is sent once."""
        job = dask.delayed(
            _Job(partial(verb, self.size, self.views, function)), traverse=False, pure=False
        )
        return partial(dask.delayed(_Job.run, pure=False), job)


class _Job:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def run(self, *arguments: Any) -> Any:
        with serially(), reusing_memory():
            return self.function(*arguments)


@dataclass(frozen=True)
class _Carried:
    value: Any
    stateful: bool

    def __add__(self, other: _Carried) -> _Carried:
        return _Carried(self.value + other.value, self.stateful or other.stateful)


def _local(size: int, views: Sequence[Any], part: Array) -> ArrayRows:
    return reduce(ArrayRows.apply, views, ArrayRows.of(part, size))


def _sweep(size: int, views: Sequence[Any], function: Any, part: Array) -> Any:
    return _local(size, views, part).sweep(function)


def _carry(size: int, views: Sequence[Any], step: Any, part: Array, states: Any) -> Any:
    states, value = _local(size, views, part).carry(step, states)
    return states, _Carried(value, any(state is not None for state in states))


def _map(size: int, views: Sequence[Any], function: Any, width: int | None, part: Array) -> Array:
    if len(part) == 0:
        return np.empty((0,) if width is None else (0, width))
    with serially(), reusing_memory():
        return _local(size, views, part).map(function, width)


def _total(results: list[Any]) -> Any:
    """A tree of sums, in the partitions' order."""
    add = dask.delayed(_add, pure=False)
    while len(results) > 1:
        results = [add(*results[i : i + FAN_IN]) for i in range(0, len(results), FAN_IN)]
    return results[0]


def _add(first: Any, *rest: Any) -> Any:
    return sum(rest, first)


def _partition_values(frame: pd.DataFrame) -> Array:
    return np.ascontiguousarray(frame_values(frame), dtype=np.float64)


def _read_rows(mapping: Any, names: list[Any], step: int, start: int) -> pd.DataFrame:
    rows = np.array(np.memmap(*mapping)[start : start + step])
    return pd.DataFrame(rows, range(start, start + len(rows)), names, copy=False)


def _has_client() -> bool:
    return "Client" in getattr(dask.base.get_scheduler(), "__qualname__", "")
