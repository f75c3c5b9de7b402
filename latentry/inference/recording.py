"""Tensor operations recorded once, so that Pyro's handlers and autograd cost nothing on replay.

A replay overwrites the tensors of the recording in place. Views and constants are then already
right, and only the arithmetic that leads from the input to the output runs again. A recorded
function must therefore do the same operations, on the same shapes, at every point.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from latentry.core import Array

aten = torch.ops.aten
# On small arrays a call to NumPy costs a tenth of one to torch, and they can share the memory.
IN_NUMPY: dict[Any, np.ufunc] = {
    aten.add: np.add,
    aten.sub: np.subtract,
    aten.mul: np.multiply,
    aten.div: np.divide,
    aten.neg: np.negative,
    aten.pow: np.power,
    aten.abs: np.abs,
    aten.sgn: np.sign,
    aten.sqrt: np.sqrt,
    aten.dot: np.matmul,
    aten.mv: np.matmul,
    aten.mm: np.matmul,
}


def recorded(function: Callable[[Tensor], Any], example: Tensor) -> Callable[[Tensor], Any]:
    """``function``, which gives a tensor or a tuple of them, for points shaped like ``example``."""
    source = example.detach().clone()
    with _Tape() as tape:
        result = function(source)
    calls = [step.replay() for step in _between(tape.steps, _memory(source), _memory(result))]

    def run(point: Tensor) -> Any:
        with torch.no_grad(), np.errstate(all="ignore"):
            source.copy_(point)
            for call in calls:
                call()
            return tuple(map(Tensor.clone, result)) if isinstance(result, tuple) else result.clone()

    return run


class _Step(NamedTuple):
    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Tensor]

    @property
    def reads(self) -> set[int]:
        name = self.operation.overloadpacket.__name__
        only_shape = name.endswith("_like") or name.startswith("new_")
        return set() if only_shape else _memory((self.args, self.kwargs))

    def replay(self) -> Callable[[], Any]:
        if self.kwargs or any(
            t.dtype != torch.float64 for t in _tensors((self.args, self.outputs))
        ):
            return self._in_torch
        args, outputs = tree_map_only(Tensor, Tensor.numpy, (self.args, self.outputs))
        if self.operation.overloadpacket is aten.sum:
            return _sum(outputs[0], *args)
        twin = IN_NUMPY.get(self.operation.overloadpacket)
        return partial(twin, *args, *outputs) if twin and twin.nin == len(args) else self._in_torch

    def _in_torch(self) -> None:
        fresh = self.operation(*self.args, **self.kwargs)
        if isinstance(fresh, Tensor):
            self.outputs[0].copy_(fresh)
        elif fresh is not None:
            for output, value in zip(self.outputs, _tensors(fresh), strict=True):
                output.copy_(value)


class _Tape(TorchDispatchMode):
    """Lists the operations that write to memory."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_Step] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping the compiler means importing it, which takes seconds

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operation is aten.lift_fresh.default:  # a literal, which a later step may overwrite
            operation = aten.clone.default
        result = operation(*args, **(kwargs or {}))
        is_view = bool(_memory(result) & _memory(args)) and not operation._schema.is_mutable
        if not is_view and torch.Tag.inplace_view not in operation.tags:
            # Detached, a tensor keeps its present shape whatever is done to the original.
            parts = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, _tensors(result)))
            self.steps.append(_Step(operation, *parts))
        return result


def _between(steps: list[_Step], source: set[int], result: set[int]) -> list[_Step]:
    """The steps that write what depends on ``source`` and is needed for ``result``, and checks."""
    # Memory that is overwritten in place has no one value, so it counts as varying.
    overwritten = [step.outputs for step in steps if step.operation._schema.is_mutable]
    varying, needed = source | _memory(overwritten), set(result)
    for step in steps:
        if step.reads & varying:
            varying |= _memory(step.outputs)
    kept = []
    for step in reversed(steps):
        if _memory(step.outputs) & varying & needed if step.outputs else step.reads & varying:
            kept.append(step)
            needed |= step.reads
    return kept[::-1]


def _sum(
    out: Array, x: Array, axes: Sequence[int] | None = None, keepdims: bool = False
) -> Callable[[], Any]:
    """By einsum, which is several times as fast as ``sum`` along a short axis."""
    every = list(range(x.ndim))
    summed = tuple(every[axis] for axis in axes) if axes and every else tuple(every)
    kept = [axis for axis in every if axis not in summed]
    return partial(np.einsum, x, every, kept, out=out.squeeze(summed) if keepdims else out)


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def _memory(nest: Any) -> set[int]:
    """The addresses of the tensors' storage, which a view shares with its base."""
    return {tensor.untyped_storage().data_ptr() for tensor in _tensors(nest)} - {0}
