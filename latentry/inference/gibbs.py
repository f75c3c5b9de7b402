"""The Gibbs engine. It knows a model only as a `Sampler`, whose chains move as one batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from latentry.core import Array

REPORT_EVERY = 50


class Sampler(ABC):
    """The E-step and M-step as draws. An instance holds its data, in standardised units."""

    warmup = 100
    # The most sweeps between two kept draws, which bounds the time of a run that mixes badly.
    longest_stride = 8

    @abstractmethod
    def start(self, chains: int, rng: np.random.Generator) -> Any:
        """The state of every chain, spread more widely than the posterior."""

    @abstractmethod
    def sweep(self, state: Any, rng: np.random.Generator) -> Any:
        """The next state."""

    @abstractmethod
    def draws(self, state: Any) -> dict[str, Array]:
        """What to keep of a state: ``loadings``, ``mean``, ``noise`` and others, chains first."""


def sample(
    sampler: Sampler,
    chains: int,
    draws: int,
    warmup: int | None,
    rng: np.random.Generator,
    report: Callable[[str], None] = lambda status: None,
) -> Iterator[dict[str, Array]]:
    """Draws, chain after chain. Ask again for as many from a run of twice the length."""
    state, done = sampler.start(chains, rng), 0

    def advance(sweeps: int) -> dict[str, Array]:
        nonlocal state, done
        for _ in range(sweeps):
            state, done = sampler.sweep(state, rng), done + 1
            if done % REPORT_EVERY == 0:
                report(f"sweep {done}")
        return sampler.draws(state)

    first = advance(sampler.warmup if warmup is None else warmup)
    kept = {name: np.empty((chains, draws, *value.shape[1:])) for name, value in first.items()}
    stride, filled = 1, 0
    while stride <= sampler.longest_stride:
        for index in range(filled, draws):
            for name, value in advance(stride).items():
                kept[name][:, index] = value
        flat = {name: value.reshape(-1, *value.shape[2:]) for name, value in kept.items()}
        yield flat | {"n_steps": np.full(chains * draws, stride)}
        stride, filled = 2 * stride, draws // 2
        kept = {name: value.copy() for name, value in kept.items()}
        for value in kept.values():
            value[:, :filled] = value[:, draws % 2 + 1 :: 2]
