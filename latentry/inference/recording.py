"""Tensor operations recorded once, so that Pyro's handlers and autograd cost nothing on replay.

A replay overwrites the tensors of the recording in place. Views and constants are then already
right, and only the arithmetic that leads from the input to the output runs again. A recorded
function must therefore do the same operations, on the same shapes, at every point.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from latentry.inference.replays import Call, Step, memory, replay, tensors


def recorded(function: Callable[[Tensor], Any], example: Tensor) -> Callable[[Tensor], Any]:
    """``function``, which gives a tensor or a tuple of them, for points shaped like ``example``."""
    source = example.detach().clone()
    with _Tape() as tape:
        result = function(source)
    calls = _between(tape.steps, memory(source), memory(result))

    def run(point: Tensor) -> Any:
        with torch.no_grad(), np.errstate(all="ignore"):
            source.copy_(point)
            for call in calls:
                call()
            return tuple(map(Tensor.clone, result)) if isinstance(result, tuple) else result.clone()

    return run


class _Tape(TorchDispatchMode):
    """Lists the operations that write to memory."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping the compiler means importing it, which takes seconds

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operation is torch.ops.aten.lift_fresh.default:
            operation = torch.ops.aten.clone.default  # of a literal, which may be overwritten
        result = operation(*args, **(kwargs or {}))
        is_view = bool(memory(result) & memory(args)) and not operation._schema.is_mutable
        if not is_view and torch.Tag.inplace_view not in operation.tags:
            # Detached, a tensor keeps its present shape whatever is done to the original.
            parts = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, tensors(result)))
            self.steps.append(Step(operation, *parts))
        return result


def _between(steps: list[Step], source: set[int], result: set[int]) -> list[Call]:
    """Replays of the steps that lead from ``source`` to ``result``, and of checks on the way."""
    # Memory that is overwritten in place has no one value, so it counts as varying.
    overwritten = [step.outputs for step in steps if step.operation._schema.is_mutable]
    varying, needed = source | memory(overwritten), set(result)
    for step in steps:
        if _reads(step) & varying:
            varying |= memory(step.outputs)
    kept = []
    for step in reversed(steps):
        if memory(step.outputs) & varying & needed if step.outputs else _reads(step) & varying:
            kept.append(replay(step, varying))
            needed |= _reads(step)
    return kept[::-1]


def _reads(step: Step) -> set[int]:
    only_shape = step.name.endswith("_like") or step.name.startswith("new_")
    return set() if only_shape else memory((step.args, step.kwargs))
