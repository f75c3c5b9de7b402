"""A scalar function of a tensor, together with its gradient."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from latentry.inference.recording import recorded

type Slope = Callable[[Tensor], tuple[Tensor, Tensor]]


def slope_of(function: Callable[[Tensor], Tensor], example: Tensor | None = None) -> Slope:
    """By autograd, and `recorded` at ``example`` if there is one.

    Where a matrix cannot be factored, the value is infinite.
    """

    def by_autograd(point: Tensor) -> tuple[Tensor, Tensor]:
        value = function(point := point.detach().requires_grad_())
        return value.detach(), torch.autograd.grad(value, point)[0]

    return partial(_or_infinite, by_autograd if example is None else recorded(by_autograd, example))


def differentiable(slope: Slope, point: Tensor) -> Tensor:
    """The value at ``point``, with the gradient attached for autograd."""
    value, gradient = slope(point.detach())
    return value + gradient @ (point - point.detach())


def _or_infinite(slope: Slope, point: Tensor) -> tuple[Tensor, Tensor]:
    try:
        return slope(point)
    except torch.linalg.LinAlgError:
        return point.new_tensor(torch.inf), torch.zeros_like(point)
