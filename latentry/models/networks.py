"""Small neural networks as plain functions of a dictionary of weights."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

Weights = dict[str, Tensor]


def random_normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64)


def new_network(name: str, widths: Sequence[int]) -> Weights:
    """The last layer is zero, so that adding the network to a model changes nothing at first."""
    weights = {}
    for layer, (n_in, n_out) in enumerate(pairwise(widths)):
        size = 0.0 if layer == len(widths) - 2 else 1.0
        weights[f"{name}.{layer}.weight"] = random_normal(n_out, n_in) * size * (2 / n_in) ** 0.5
        weights[f"{name}.{layer}.bias"] = random_normal(n_out) * size / 2
    return weights


def network(weights: Weights, name: str, values: Tensor) -> Tensor:
    layer = 0
    while f"{name}.{layer}.weight" in weights:
        inputs = functional.silu(values) if layer else values
        values = functional.linear(
            inputs, weights[f"{name}.{layer}.weight"], weights[f"{name}.{layer}.bias"]
        )
        layer += 1
    return values
