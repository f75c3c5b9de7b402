"""Maximum-likelihood factor analysis."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from latentry.core import Array, Linear
from latentry.data.scaling import Scaling
from latentry.data.summary import Summary
from latentry.data.tables import Table
from latentry.estimators.covariance import from_covariance
from latentry.estimators.factor_model import FactorModel
from latentry.estimators.gaussian import standardized
from latentry.estimators.views import Views
from latentry.methods.rotation import Rotation


class FactorAnalysis(FactorModel, Views):
    """Factor analysis: Gaussian factors and a noise variance per column. Cells may be missing.

    Parameters
    ----------
    n_components : int
        The number of factors.
    rotation : str or Rotation, optional
        Such as "varimax", "promax", "oblimin" or "geomin"; see `Rotation`. It turns the loadings
        and scores, and changes no likelihood or imputation.
    scores : {"regression", "bartlett"}
        What ``transform`` gives: the posterior mean, or the unbiased weighted least squares.
    views : mapping, optional
        A name for each set of columns, by name or position, that shares its units and its noise.
    engine : {"em", "svi"}
        Closed-form EM, or gradient ascent on the Pyro pair.
    max_iter : int
    tol : float
        Stop when the gain still to come is below this, in nats a row.
    n_init : int, optional
        The number of starts. By default there are more only when the first shows trouble.
    accelerate : bool
        False gives textbook EM from a random start.
    batch_size : int, optional
        Rows in a minibatch of SVI. By default a step uses all rows.
    device : str, optional
        A torch device, such as "cuda", to run EM on.
    checkpoint : path, optional
        A file in which a long fit saves its progress, and from which it resumes.
    progress : bool, optional
        By default a long fit shows progress on a terminal.
    random_state : int, Generator or None

    Attributes
    ----------
    loadings_, standardized_loadings_, structure_ : frames, columns by factors
        The pattern in the data's units and standardised, and the correlations with the factors.
    factor_correlation_, factor_variance_ : frames
    communalities_, uniquenesses_ : series

    Examples
    --------
    >>> import latentry as lt
    >>> from sklearn.datasets import load_wine
    >>> fit = lt.FactorAnalysis(3).fit(load_wine(as_frame=True).data)
    >>> round(fit.log_likelihood_, 1)
    -3414.1
    """

    _component_prefix = "F"

    def __init__(
        self,
        n_components: int = 2,
        *,
        rotation: str | Rotation | None = None,
        scores: str = "regression",
        views: Mapping[Any, Any] | None = None,
        engine: str = "em",
        max_iter: int = 2000,
        tol: float = 1e-7,
        n_init: int | None = None,
        accelerate: bool = True,
        batch_size: int | None = None,
        device: Any = None,
        checkpoint: Any = None,
        progress: bool | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.rotation = rotation
        self.scores = scores
        self.views = views
        self.engine = engine
        self.max_iter = max_iter
        self.tol = tol
        self.n_init = n_init
        self.accelerate = accelerate
        self.batch_size = batch_size
        self.device = device
        self.checkpoint = checkpoint
        self.progress = progress
        self.random_state = random_state

    def fit_covariance(self, S: Any, n_obs: int) -> Self:
        """Fit to the covariance (divisor ``n_obs``) or correlation matrix of ``n_obs`` rows.

        The columns' means are taken to be zero.
        """
        if self.engine != "em":
            raise ValueError("a covariance matrix has no rows for SVI; use engine='em'")
        return self.fit(from_covariance(S, n_obs))

    def _noise_groups(self) -> Array | None:
        return None if self.views is None else self._view_groups()

    def _scaling(self, summary: Summary, table: Table) -> Scaling:
        if self.views is not None:
            return Scaling.of(summary, self._view_numbers())
        return Scaling.of(summary).merging_copies(summary, table.rows)

    def _in_order(self, params: Linear) -> Linear:
        """Largest first by standardised sum of squares, as in R."""
        order = np.argsort(-(standardized(params) ** 2).sum(axis=0), kind="stable")
        return super()._in_order(replace(params, loadings=params.loadings[:, order]))
