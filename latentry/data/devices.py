"""One code path for NumPy arrays and for tensors on any device."""

import sys
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from latentry.core import Array
from latentry.data.rows import BLOCK_CELLS


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, getattr(sys.modules["torch"], "Tensor", ()))


def namespace(array: Array) -> Any:
    """The array API for ``array``. NumPy's own is standard, and quicker than a wrapper."""
    if isinstance(array, np.ndarray):
        return np
    from array_api_compat import array_namespace

    return array_namespace(array)


def device_of(X: Any, asked: Any) -> Any:
    """Where to work: on the device asked for, or on that of a CUDA tensor. None is NumPy.

    A saved model may name a device that this machine lacks. NumPy gives the same answers.
    """
    if asked is not None and _fault(asked) is None:
        return asked
    return X.device if is_tensor(X) and X.is_cuda else None


def block_cells(device: Any) -> int:
    """A GPU needs large blocks to outweigh the cost of launching its kernels."""
    return BLOCK_CELLS if device is None or str(device) == "cpu" else 64 * BLOCK_CELLS


def check_device(device: Any) -> None:
    if fault := _fault(device):
        raise ValueError(f"device={device!r} cannot be used here: {fault}")


def _fault(device: Any) -> str | None:
    import torch

    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (AssertionError, RuntimeError, TypeError) as error:
        return str(error)
    return None


def map_arrays(function: Callable[[Array], Array], value: Any) -> Any:
    """Apply ``function`` to each array in a nest of dataclasses, tuples and dicts."""
    if isinstance(value, np.ndarray) or is_tensor(value):
        return function(value)
    if is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in fields(value)}
        return replace(value, **map_arrays(function, parts))
    if isinstance(value, dict):
        return {name: map_arrays(function, part) for name, part in value.items()}
    if isinstance(value, tuple):
        mapped = [map_arrays(function, part) for part in value]
        return type(value)(*mapped) if hasattr(value, "_fields") else tuple(mapped)
    return value


def to_device(value: Any, device: Any) -> Any:
    """The same value with tensors on a torch device in place of its arrays."""
    import torch

    def move(array: Array) -> Array:
        if is_tensor(array):
            return array.to(device)
        # Torch takes neither read-only arrays nor negative strides.
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device)

    return map_arrays(move, value)


def to_host(value: Any) -> Any:
    """The same value with NumPy arrays in place of its tensors."""
    return map_arrays(lambda a: a.detach().cpu().numpy() if is_tensor(a) else a, value)


def beside(function: Callable[..., Any], params: Any, block: Any, *rest: Any) -> Any:
    """Call ``function(params, block, *rest)`` with the parameters where the block lives."""
    if is_tensor(getattr(block, "values", None)):
        params = to_device(params, block.values.device)
    return function(params, block, *rest)
