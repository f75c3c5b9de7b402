"""The row source for this machine: blocks of an array, worked by a pool of threads."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from latentry.core import Array
from latentry.data.files import scratch_array
from latentry.data.limits import require_memory
from latentry.data.threads import in_parallel

BLOCK_CELLS = 2**18  # 2 MB, which stays in a core's cache
IN_MEMORY_RESULT = 2**24  # numbers; a larger result for rows on disk goes to disk too


def block_rows(width: int, cells: int = BLOCK_CELLS) -> int:
    """Rows in a block whose widest array has ``width`` numbers a row.

    It does not depend on the number of threads, so neither do the results.
    """
    return max(64, cells // max(width, 64))


@dataclass(frozen=True)
class Arranged:
    """An array with its columns reordered and side columns joined, a block at a time."""

    values: Array
    order: Array | None
    extra: Array | None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> Array:
        block = np.asarray(self.values[rows])
        block = block if self.order is None else block[:, self.order]
        return block if self.extra is None else np.hstack([block, self.extra[rows]])


@dataclass(frozen=True)
class ArrayRows:
    """Rows of an array, in memory or mapped from a file. See `latentry.core.Rows`."""

    array: Array
    blocks: Sequence[Any] | None  # None where they are cut from the array as they are needed
    edges: Sequence[int]
    views: tuple[Callable[[Any], Any], ...] = ()
    done: int = 0  # how many of the views ``blocks`` has been through already
    may_keep: bool = True  # whether there is memory for a standardised copy
    on_disk: bool = False

    @classmethod
    def of(
        cls, array: Array, size: int | None = None, may_keep: bool = True, on_disk: bool = False
    ) -> ArrayRows:
        n_blocks = -(-len(array) // (size or block_rows(array.shape[1])))
        n_blocks += n_blocks % 2 if n_blocks > 1 else 0  # an odd block would leave a core idle
        n_blocks = min(n_blocks, len(array))
        edges = [len(array) * i // n_blocks for i in range(n_blocks + 1)]
        plain = array if isinstance(array, Arranged) else np.asarray(array)
        return cls(plain, None, edges, may_keep=may_keep, on_disk=on_disk)

    @property
    def n_rows(self) -> int:
        return self.edges[-1]

    @property
    def _indices(self) -> range:
        return range(len(self.edges) - 1)

    def block(self, index: int) -> Any:
        if self.blocks is None:
            return through(self.views, self.array[self.edges[index] : self.edges[index + 1]])
        return through(self.views[self.done :], self.blocks[index])

    def sweep[T](self, function: Callable[[Any], T]) -> T:
        results = in_parallel(lambda i: function(self.block(i)), self._indices)
        return reduce(operator.add, results)

    def carry[T](self, step: Callable[[Any, Any], tuple[Any, T]], states: Any) -> tuple[Any, T]:
        new_states = [None for _ in self._indices]

        def visit(index: int) -> T:
            new_states[index], result = step(self.block(index), states and states[index])
            return result

        return new_states, reduce(operator.add, in_parallel(visit, self._indices))

    def map(self, function: Callable[[Any], Array], width: int | None = None) -> Array:
        shape = (self.n_rows,) if width is None else (self.n_rows, width)
        numbers = self.n_rows * (width or 1)
        if self.on_disk and numbers > IN_MEMORY_RESULT:
            out = scratch_array(shape)
        else:
            require_memory(numbers, "the result", "pass the data as a mapped array or a file")
            out = np.empty(shape)

        def fill(index: int) -> None:
            out[self.edges[index] : self.edges[index + 1]] = function(self.block(index))

        list(in_parallel(fill, self._indices))
        return out

    def apply(self, function: Callable[[Any], Any], keep: bool = False) -> ArrayRows:
        rows = replace(self, views=(*self.views, function))
        if keep and self.may_keep:
            blocks = list(in_parallel(rows.block, self._indices))
            return replace(rows, blocks=blocks, done=len(rows.views))
        return rows

    def sample(self, n_rows: int, seed: int = 0) -> Any:
        if n_rows >= self.n_rows:
            return through(self.views, self.array[:])
        chosen = np.sort(np.random.default_rng(seed).choice(self.n_rows, n_rows, replace=False))
        return through(self.views, self.array[chosen])


@dataclass(frozen=True)
class OneBlock:
    """A single block of any kind as a row source, such as a `Scatter` or a sample of rows."""

    block: Any
    n_rows: int

    def sweep[T](self, function: Callable[[Any], T]) -> T:
        return function(self.block)

    def carry[T](self, step: Callable[[Any, Any], tuple[Any, T]], states: Any) -> tuple[Any, T]:
        return step(self.block, states)

    def map(self, function: Callable[[Any], Array], width: int | None = None) -> Array:
        return function(self.block)

    def apply(self, function: Callable[[Any], Any], keep: bool = False) -> OneBlock:
        return OneBlock(function(self.block), self.n_rows)

    def sample(self, n_rows: int, seed: int = 0) -> Any:
        return self.block


def through(views: Sequence[Callable[[Any], Any]], block: Any) -> Any:
    for view in views:
        block = view(block)
    return block
