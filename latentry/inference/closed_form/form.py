"""What the EM engine and the estimators ask of a model's closed forms."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np

from latentry.core import Array, Block, Elbo, Rows, Run


class Form(ABC):
    """A family's mathematics, in standardised units. Instances hold settings and no data.

    Methods that take a block get parameters of the block's kind, arrays or tensors. The others
    see NumPy alone.
    """

    @abstractmethod
    def initialize(self, rows: Rows, rng: np.random.Generator) -> Any:
        """Parameters to start from."""

    @abstractmethod
    def e_step(self, params: Any, block: Any, q: Any) -> tuple[Any, Any]:
        """What to keep of the block's new ``q``, and statistics that add across blocks.

        The ``q`` passed in is None at first, and must not be changed.
        """

    @abstractmethod
    def m_step(self, params: Any, statistics: Any) -> Any:
        """Parameters with a higher ELBO."""

    @abstractmethod
    def terms(self, params: Any, statistics: Any) -> Elbo:
        """The ELBO of the E-step that gave ``statistics``."""

    @abstractmethod
    def pack(self, params: Any) -> Array:
        """The parameters as one vector, along which EM's steps are extrapolated."""

    @abstractmethod
    def unpack(self, vector: Array, like: Any) -> Any:
        """Valid parameters from any vector."""

    def log_prior(self, params: Any) -> float:
        """A penalty that the M-step maximises along with the ELBO."""
        return 0.0

    def absorb(self, params: Any, statistics: Any) -> tuple[Any, Any]:
        """The M-step for a stream, and the statistics in the meaning that it gives to ``z``."""
        return self.m_step(params, statistics), statistics

    def leap(self, params: Any, statistics: Any) -> Any:
        """A step with the M-step's fixed points, which may be bolder: the engine guards it."""
        return self.m_step(params, statistics)

    def retreats(self, params: Any, statistics: Any) -> Iterable[Any]:
        """Shorter leaps, to try in turn when one falls."""
        return ()

    def slope(self, params: Any, statistics: Any) -> tuple[Array, Array, Array] | None:
        """The gradient, a rough curvature and the lower bounds of the packed vector, if known.

        With them, the engine finishes a fit where EM crawls.
        """
        return None

    def stalled(self, run: Run) -> bool:
        """Whether a run's gains may be small only because EM crawls. It needs `slope`."""
        return False


class ClosedForm(Form):
    """A `Form` whose rows are dense, so that it can start afresh and take new ones."""

    @abstractmethod
    def random_start(self, rows: Rows, rng: np.random.Generator) -> Any:
        """Parameters that owe nothing to a fit: for restarts, and for SVI."""

    @abstractmethod
    def infer(self, params: Any, block: Block) -> Any:
        """The settled ``q`` of new rows, with a (K, n) ``mean`` and a packed ``covariance``."""

    @abstractmethod
    def latent_terms(self, params: Any, block: Block, q: Any) -> tuple[Array, Array]:
        """T2 and T3 for each row."""

    @abstractmethod
    def draw_latents(self, params: Any, n_rows: int, rng: np.random.Generator) -> Array:
        """(n, K) draws from the prior."""

    def troubled(self, run: Run) -> bool:
        """Whether a run may have ended at a local optimum."""
        return False

    def restarts(self, run: Run, rows: Rows, rng: np.random.Generator) -> Iterable[Any]:
        """Other starts to try after a troubled run."""
        return ()
