"""The value types and protocols that every layer shares."""

import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

# A NumPy array, or a tensor where a block of rows lives on another device.
type Array = Any

# The least noise variance, in standardised units.
NOISE_FLOOR = 1e-6


class LatentryWarning(UserWarning):
    """The base of every warning that Latentry gives."""


class ConvergenceWarning(LatentryWarning):
    """A fit or a sampler stopped before it had settled."""


class DataWarning(LatentryWarning):
    """Something in the data needed special treatment, such as a constant column."""


class IdentificationWarning(LatentryWarning):
    """The data do not determine part of the answer."""


def warn(message: str, category: type[LatentryWarning]) -> None:
    """Warn, pointing at the first line outside this package."""
    package = str(Path(__file__).parent)
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def listing(names: Iterable[Any], most: int = 10) -> str:
    """Names for a message, cut short where there are many."""
    shown = [repr(name.item() if hasattr(name, "item") else name) for name in names]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


STORED_TYPES: dict[str, type] = {}


def stored[T](name: str) -> Callable[[type[T]], type[T]]:
    """Allow a dataclass in saved models. The name and the fields are part of the file format."""

    def register(cls: type[T]) -> type[T]:
        STORED_TYPES[name] = cls
        return cls

    return register


class Additive:
    """Makes a dataclass add field by field, as statistics must across blocks of rows."""

    def __add__(self, other: Self) -> Self:
        names = [field.name for field in fields(self)]  # type: ignore[arg-type]
        pairs = ((getattr(self, name), getattr(other, name)) for name in names)
        return type(self)(*(None if mine is None else mine + theirs for mine, theirs in pairs))


class Elbo(NamedTuple):
    """The ELBO in nats: expected log-likelihood, expected log-prior, entropy, and their sum."""

    t1: Any
    t2: Any
    t3: Any
    total: Any

    @classmethod
    def of(cls, t1: Any, t2: Any, t3: Any) -> Elbo:
        return cls(t1, t2, t3, t1 + t2 + t3)


@stored("linear")
@dataclass(frozen=True)
class Linear:
    """The parameters of ``x = loadings @ z + mean + noise``. A family may add fields."""

    loadings: Array  # (D, K)
    mean: Array  # (D,)
    noise: Array  # (D,) variances


@dataclass(frozen=True)
class Block:
    """Some rows in standardised units, as the closed forms take them."""

    values: Array  # (n, D) float64, zero where missing
    observed: Array | None = None  # (n, D) booleans; None where every cell is observed
    extra: Array | None = None  # (n, E) unscaled side columns, such as labels

    @cached_property
    def squares(self) -> Array:
        if isinstance(self.values, np.ndarray):
            return np.einsum("nd,nd->d", self.values, self.values)  # with no (n, D) temporary
        return (self.values**2).sum(axis=0)


@dataclass(frozen=True)
class Scatter:
    """Complete, centred rows reduced to all that a Gaussian model needs of them."""

    n_rows: int
    matrix: Array  # (D, D), the sum of the rows' outer products


@dataclass(frozen=True)
class Settings:
    """How long an engine works. ``tol`` is in nats a row; ``n_init=None`` lets it decide."""

    max_iter: int = 2000
    tol: float = 1e-7
    n_init: int | None = None
    accelerate: bool = True
    report: Callable[[Run], None] = lambda run: None  # called after each iteration


@dataclass(frozen=True)
class Run:
    """Where an engine ended, and the terms after each of its iterations."""

    params: Any
    history: list[Elbo]
    converged: bool
    statistics: Any = None  # of the last E-step
    states: Any = None  # the handle of each block's q
    start: Any = None

    @property
    def elbo(self) -> float:
        return self.history[-1].total


class Rows(Protocol):
    """Rows held as blocks, wherever they live. Functions passed in must be picklable."""

    @property
    def n_rows(self) -> int: ...

    def sweep[T](self, function: Callable[[Any], T]) -> T:
        """Apply ``function`` to every block and add the results."""

    def carry[T](self, step: Callable[[Any, Any], tuple[Any, T]], states: Any) -> tuple[Any, T]:
        """Sweep with ``step(block, state) -> (state, result)``; ``states=None`` starts afresh.

        The states stay beside their blocks. The caller gets a handle to pass to a later call,
        and old handles remain valid.
        """

    def map(self, function: Callable[[Any], Array], width: int | None = None) -> Array:
        """Stack what ``function`` gives for each block: (n, width), or (n,) with no width."""

    def apply(self, function: Callable[[Any], Any], keep: bool = False) -> Rows:
        """The same rows seen through ``function``; ``keep`` says they will be swept often."""

    def sample(self, n_rows: int, seed: int = 0) -> Any:
        """One block of at most ``n_rows`` rows, drawn at random and kept in order."""
