"""Pyro's and torch's state is global. Our runs neither see the caller's nor change it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyro
import torch

from latentry.data.threads import single_threaded

_lock = threading.RLock()  # Pyro's handler stack is not thread-safe


@contextmanager
def isolated(rng: np.random.Generator | None = None) -> Iterator[None]:
    """A clean handler stack, parameter store and seed, on one thread and with gradients on."""
    with (
        _lock,
        single_threaded(),
        pyro.poutine.block(),
        pyro.get_param_store().scope(),
        pyro.validation_enabled(False),
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
    ):
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        torch.default_generator.manual_seed(0 if rng is None else int(rng.integers(2**63)))
        try:
            yield
        finally:
            torch.set_num_threads(threads)
