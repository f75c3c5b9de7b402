"""Tensor operations recorded once, so that Pyro's handlers and autograd cost nothing on replay.

A recorded function must do the same operations at every point.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]
# A scalar function's value and its gradient.
Slope = Callable[[Tensor], tuple[Tensor, Tensor]]


def recorded(function: Callable[[Tensor], Any], example: Tensor) -> Callable[[Tensor], Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracer warns of every constant that it records
        traced = torch.jit.trace(function, example, check_trace=False)
        if isinstance(traced, torch.nn.Module):
            traced = torch.jit.freeze(traced.eval()).forward

    def run(point: Tensor) -> Any:
        with torch.jit.optimized_execution(False):  # optimising costs more than it saves
            return traced(point)

    return run


def slope_of(function: Function) -> Slope:
    """By autograd. Where a matrix cannot be factored, the value is infinite."""

    def slope(point: Tensor) -> tuple[Tensor, Tensor]:
        point = point.detach().requires_grad_()
        try:
            value = function(point)
        except torch.linalg.LinAlgError:
            return point.new_tensor(torch.inf), torch.zeros_like(point)
        return value.detach(), torch.autograd.grad(value, point)[0]

    return slope


def recorded_slope(function: Function, example: Tensor) -> Slope:
    """`slope_of`, with the backward pass recorded too: about six times as fast on a small model."""
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(slope_of(recorded(function, example)))(example)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return recorded(graph, example)


def differentiable(slope: Slope, point: Tensor) -> Tensor:
    """The value at ``point``, with the gradient attached for autograd."""
    value, gradient = slope(point.detach())
    return value + gradient @ (point - point.detach())
