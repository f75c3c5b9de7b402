"""Noisy independent component analysis."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from latentry.core import Array, Block, IdentificationWarning, listing, warn
from latentry.data.devices import to_device, to_host
from latentry.data.tables import Table
from latentry.estimators.base import check_choice
from latentry.estimators.source_model import SourceModel
from latentry.inference.closed_form import packed
from latentry.inference.closed_form.gaussian import Gaussian
from latentry.inference.closed_form.source_information import information
from latentry.inference.closed_form.source_priors import SourcePrior
from latentry.inference.closed_form.sources import PRIORS, START_ROWS, Independent, Sources
from latentry.methods import independence
from latentry.priors import Priors

if TYPE_CHECKING:
    from latentry.estimators.cases import Case
    from latentry.models.joint import Joint
    from latentry.models.program import Program

# A direction of z whose signal is below this share of its noise is not in the data.
LEAST_SIGNAL = 0.02
# The posterior is whitened by a dense matrix over the parameters.
MOST_SAMPLED = 5000


class ICA(SourceModel):
    """Independent components with noise, missing cells and uncertainty.

    The model is ``x = W z + b + noise`` with independent, non-Gaussian sources ``z``. Each column
    has a noise variance of its own, unless there are too many sources for that to be identified
    (above 4 for 8 columns): then the noise is the same share of every column's variance.
    Sources have unit variance, and come in order of the variance that they explain.

    Parameters
    ----------
    n_components : int
    prior : {"mixture", "student", "laplace", "logistic"} or SourcePrior
        "mixture" learns each source's shape: peaked, flat, skewed or with several peaks. The
        others suit heavy tails only.
    engine, max_iter, tol, n_init, accelerate, batch_size, device, checkpoint, progress
        As for `FactorAnalysis`.
    random_state : int, Generator or None

    Attributes
    ----------
    loadings_ : frame (D, K), the mixing matrix; ``components_`` is its transpose
    prior_ : SourcePrior, with any learned shapes
    mean_, noise_variance_, log_likelihood_ (the ELBO), history_, converged_, n_iter_

    Examples
    --------
    >>> import numpy as np, latentry as lt
    >>> rng = np.random.default_rng(0)
    >>> X = rng.laplace(size=(1000, 2)) @ rng.normal(size=(2, 6)) + rng.normal(0, 0.1, (1000, 6))
    >>> X[::5, 0] = np.nan
    >>> lt.ICA(2).fit_transform(X).shape
    (1000, 2)
    """

    _posterior_draws = 500

    def __init__(
        self,
        n_components: int = 2,
        *,
        prior: str | SourcePrior = "mixture",
        engine: str = "em",
        max_iter: int = 2000,
        tol: float = 1e-5,
        n_init: int | None = None,
        accelerate: bool = True,
        batch_size: int | None = None,
        device: Any = None,
        checkpoint: Any = None,
        progress: bool | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.prior = prior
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

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if not isinstance(self.prior, SourcePrior):
            check_choice("prior", self.prior, PRIORS)

    def _form(self) -> Independent:
        prior = self.prior if isinstance(self.prior, SourcePrior) else PRIORS[self.prior]()
        return Independent(self.n_components_, prior, self._noise_groups())

    def _program(self, minibatch: bool = False) -> Program:
        from latentry.models.sources import SourceProgram

        like = Sources(None, None, None, self._form().prior)
        return SourceProgram(like, self._noise_groups(), minibatch)

    def _joint(self, data: Block, priors: Priors) -> Joint:
        from latentry.models.source_joint import SourceJoint

        if (size := len(self.params_.mean) * (self.n_components_ + 2)) > MOST_SAMPLED:
            raise ValueError(f"posterior takes at most {MOST_SAMPLED} parameters, not {size}")
        program, rng = self._program(), np.random.default_rng(0)
        known = information(self._form(), self.params_, to_host(data), to_host(priors.groups), rng)
        return SourceJoint(
            program.bind(self._free(program, self.params_, data)),
            data,
            priors,
            to_device(known, "cpu"),
        )

    def _case(self, X: Any, **side: Any) -> Case:
        from latentry.estimators.source_cases import IndependentCase

        return IndependentCase(self, X)

    def _noise_groups(self) -> Array | None:
        n_columns = len(self.scaling_.kept)
        spare = max(n_columns - self.n_components_, 0)
        return None if spare * (spare + 1) // 2 >= n_columns else np.zeros(n_columns, np.intp)

    @property
    def _width(self) -> int:
        return self.n_components_ * max(self.n_components_, 20)

    def _warn_if_unidentified(self, params: Sources, table: Table) -> None:
        k, names = self.n_components_, np.array(self._component_names())
        signal = np.linalg.svd(params.loadings / np.sqrt(params.noise)[:, None], compute_uv=False)
        if (rank := int((signal**2 > LEAST_SIGNAL).sum())) < k or k >= self.n_samples_ - 1:
            message = f"{k} sources are not identified: the data have rank {rank}; use fewer"
            warn(message, IdentificationWarning)
        sample = self.scaling_.block(table.rows.sample(START_ROWS))
        even, odd = independence.shape_scores(_linear_scores(params, sample))
        self._warn_of_gaussian_sources(np.maximum(abs(even), abs(odd)))
        if not params.prior.learns and (flat := even < -4).any():
            warn(
                f"source {listing(names[flat])} is flatter than a Gaussian, which the prior "
                f"{params.prior.name!r} cannot separate; use prior='mixture'",
                IdentificationWarning,
            )


def _linear_scores(params: Sources, block: Block) -> Array:
    """(K, n) estimates of the sources that are standard normal if the rows are Gaussian."""
    q = Gaussian(params.loadings.shape[1]).infer(params, block)
    explained = 1 - packed.diagonal(q.covariance)
    return np.where(explained > 1e-6, q.mean / np.sqrt(np.maximum(explained, 1e-6)), np.nan)
