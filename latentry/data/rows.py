"""The row source for this machine: blocks of an array, worked by a pool of threads."""

from __future__ import annotations

import operator
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from latentry.core import Array, T
from latentry.data.threads import in_parallel

BLOCK_CELLS = 2**18  # 2 MB, which stays in a core's cache


def block_rows(width: int, cells: int = BLOCK_CELLS) -> int:
    """Rows in a block whose widest array has ``width`` numbers a row.

    It does not depend on the number of threads, so neither do the results.
    """
    return max(64, cells // max(width, 64))


@dataclass(frozen=True)
class ArrayRows:
    """Rows of an array, in memory or mapped from a file. See `latentry.core.Rows`."""

    array: Array
    blocks: Sequence[Any]
    edges: Sequence[int]
    views: tuple[Callable[[Any], Any], ...] = ()
    done: int = 0  # how many of the views ``blocks`` has been through already
    may_keep: bool = True  # whether there is memory for a standardised copy

    @classmethod
    def of(cls, array: Array, size: int | None = None, may_keep: bool = True) -> ArrayRows:
        n_blocks = -(-len(array) // (size or block_rows(array.shape[1])))
        n_blocks += n_blocks % 2 if n_blocks > 1 else 0  # an odd block would leave a core idle
        n_blocks = min(n_blocks, len(array))
        edges = [len(array) * i // n_blocks for i in range(n_blocks + 1)]
        plain = np.asarray(array)
        return cls(array, [plain[a:b] for a, b in pairwise(edges)], edges, may_keep=may_keep)

    @property
    def n_rows(self) -> int:
        return self.edges[-1]

    def block(self, index: int) -> Any:
        return _through(self.views[self.done :], self.blocks[index])

    def sweep(self, function: Callable[[Any], T]) -> T:
        results = in_parallel(lambda i: function(self.block(i)), range(len(self.blocks)))
        return reduce(operator.add, results)

    def carry(self, step: Callable[[Any, Any], tuple[Any, T]], states: Any) -> tuple[Any, T]:
        new_states = [None] * len(self.blocks)

        def visit(index: int) -> T:
            new_states[index], result = step(self.block(index), states and states[index])
            return result

        return new_states, reduce(operator.add, in_parallel(visit, range(len(self.blocks))))

    def map(self, function: Callable[[Any], Array], width: int | None = None) -> Array:
        shape = (self.n_rows,) if width is None else (self.n_rows, width)
        if isinstance(self.array, np.memmap):  # the answer may not fit in memory either
            with tempfile.TemporaryFile() as file:
                out: Array = np.memmap(file, np.float64, "w+", shape=shape)
        else:
            out = np.empty(shape)

        def fill(index: int) -> None:
            out[self.edges[index] : self.edges[index + 1]] = function(self.block(index))

        list(in_parallel(fill, range(len(self.blocks))))
        return out

    def apply(self, function: Callable[[Any], Any], keep: bool = False) -> ArrayRows:
        rows = replace(self, views=(*self.views, function))
        if keep and self.may_keep:
            blocks = list(in_parallel(rows.block, range(len(self.blocks))))
            return replace(rows, blocks=blocks, done=len(rows.views))
        return rows

    def sample(self, n_rows: int, seed: int = 0) -> Any:
        if n_rows >= self.n_rows:
            return _through(self.views, np.asarray(self.array))
        chosen = np.sort(np.random.default_rng(seed).choice(self.n_rows, n_rows, replace=False))
        return _through(self.views, np.asarray(self.array)[chosen])


@dataclass(frozen=True)
class OneBlock:
    """A single block of any kind as a row source, such as a `Scatter` or a sample of rows."""

    block: Any
    n_rows: int

    def sweep(self, function: Callable[[Any], T]) -> T:
        return function(self.block)

    def carry(self, step: Callable[[Any, Any], tuple[Any, T]], states: Any) -> tuple[Any, T]:
        return step(self.block, states)

    def map(self, function: Callable[[Any], Array], width: int | None = None) -> Array:
        return function(self.block)

    def apply(self, function: Callable[[Any], Any], keep: bool = False) -> OneBlock:
        return OneBlock(function(self.block), self.n_rows)

    def sample(self, n_rows: int, seed: int = 0) -> Any:
        return self.block


def _through(views: Sequence[Callable[[Any], Any]], block: Any) -> Any:
    for view in views:
        block = view(block)
    return block
