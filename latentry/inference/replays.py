"""A torch operation, repeated on the same memory. NumPy does the common ones.

On small arrays the call is the whole cost, and one to NumPy is a fifth of one to torch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.linalg.blas import dtrsm
from scipy.special import xlogy
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from latentry.core import Array

type Call = Callable[[], Any]

UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "pow": np.power,
    "abs": np.abs,
    "sgn": np.sign,
    "sqrt": np.sqrt,
    "reciprocal": np.reciprocal,
    "exp": np.exp,
    "log": np.log,
    "xlogy": xlogy,
    "dot": np.matmul,
    "mv": np.matmul,
    "mm": np.matmul,
}
# Each entry of their result is zero or a copy of an entry of their input.
MOVES = {"cat", "clone", "diag_embed", "flip", "gather", "index", "stack", "tril", "triu"}
MOVES |= {"diagonal_backward", "select_backward", "slice_backward"}
MOST_MOVED = 2000  # above this many numbers, torch's copies are quicker than a list of places


class Step(NamedTuple):
    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Tensor]

    @property
    def name(self) -> str:
        return self.operation.overloadpacket.__name__


def replay(step: Step, varying: set[int]) -> Call:
    """``varying`` is the `memory` whose content differs from one call to the next."""
    parts = tensors((step.args, step.outputs))
    others = [part for part in parts if part.dtype != torch.float64]
    if len(step.outputs) == 1 and step.outputs[0].dtype == torch.float64:
        args, out = tree_map_only(Tensor, Tensor.numpy, (step.args, step.outputs[0]))
        fixed_places = not any(p.is_floating_point() or memory(p) & varying for p in others)
        if step.name in MOVES and fixed_places and max(map(Tensor.numel, parts)) <= MOST_MOVED:
            return _moved(step, out)
        if step.name == "linalg_solve_triangular" and out.ndim == 2:
            return _solved(out, *args, **step.kwargs)
        if not others and not step.kwargs:
            if step.name == "sum":
                return _summed(out, *args)
            if step.name in UFUNCS and len(args) == UFUNCS[step.name].nin:
                return partial(UFUNCS[step.name], *args, out)
    return partial(_in_torch, *step)


def tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def memory(nest: Any) -> set[int]:
    """The addresses of the tensors' storage, which a view shares with its base."""
    return {tensor.untyped_storage().data_ptr() for tensor in tensors(nest)} - {0}


def _in_torch(operation: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
    fresh = operation(*args, **kwargs)
    if outputs:
        for output, value in zip(
            outputs, [fresh] if isinstance(fresh, Tensor) else fresh, strict=True
        ):
            output.copy_(value)


def _moved(step: Step, out: Array) -> Call:
    """The operation is run once on numbered entries, to see where each goes."""
    sources: list[Array] = [np.zeros(1)]

    def numbered(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        first = sum(source.size for source in sources)
        sources.append(tensor.numpy())
        return torch.arange(first, first + tensor.numel(), dtype=tensor.dtype).view(tensor.shape)

    places = (
        step.operation(*tree_map_only(Tensor, numbered, step.args), **step.kwargs).long().numpy()
    )
    return lambda: np.concatenate(sources, axis=None).take(places, out=out)


def _summed(
    out: Array, x: Array, axes: Sequence[int] | None = None, keepdims: bool = False
) -> Call:
    every = list(range(x.ndim))
    if not (axes and every):
        return partial(np.add.reduce, x, None, None, out, keepdims)
    # Along a short axis, einsum is several times as fast as a reduction.
    summed = tuple(every[axis] for axis in axes)
    kept = [axis for axis in every if axis not in summed]
    return partial(np.einsum, x, every, kept, out=out.squeeze(summed) if keepdims else out)


def _solved(
    out: Array, matrix: Array, x: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Call:
    return lambda: np.copyto(out, dtrsm(1.0, matrix, x, not left, not upper, 0, unitriangular))
