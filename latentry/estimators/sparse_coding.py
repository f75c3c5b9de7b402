"""Sparse coding."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from latentry.core import Array, Block, IdentificationWarning, listing, warn
from latentry.data.tables import Table
from latentry.estimators.bayesian import Draws
from latentry.estimators.source_model import SourceModel
from latentry.inference.closed_form.linear import row_t1
from latentry.inference.closed_form.sources import START_ROWS, Sources
from latentry.inference.closed_form.sparse import Sparse
from latentry.inference.closed_form.sparse_sampler import SparseSampler
from latentry.inference.closed_form.spike_slab import Codes, Coding, SpikeAndSlab
from latentry.methods import independence
from latentry.priors import Priors

if TYPE_CHECKING:
    from latentry.estimators.cases import Case
    from latentry.models.program import Program

FEWEST_USES = 3


class SparseCoding(SourceModel):
    """A dictionary in which each row uses a few atoms. There may be more atoms than columns.

    The model is `ICA`'s, with a spike-and-slab prior: each code is zero or else Gaussian. How
    often each atom is used, and each column's noise, are learned, so there is no penalty to tune.
    Cells may be missing. Codes have unit variance.

    Parameters
    ----------
    n_components : int
    engine, max_iter, tol, n_init, accelerate, batch_size, device, checkpoint, progress
        As for `FactorAnalysis`.
    random_state : int, Generator or None

    Attributes
    ----------
    components_ : array (K, D), the atoms; ``loadings_`` is its transpose as a frame
    rates_ : array (K,), the share of rows that use each atom
    mean_, noise_variance_, prior_, log_likelihood_ (the ELBO), history_, converged_, n_iter_

    Examples
    --------
    >>> import latentry as lt
    >>> from sklearn.datasets import make_sparse_coded_signal
    >>> X, *_ = make_sparse_coded_signal(1000, n_components=16, n_features=8, n_nonzero_coefs=2,
    ...                                  random_state=0)
    >>> lt.SparseCoding(16).fit(X).components_.shape
    (16, 8)
    """

    _component_prefix = "atom"
    _posterior_engines = ("gibbs",)
    _posterior_draws = 500

    def __init__(
        self,
        n_components: int = 2,
        *,
        engine: str = "em",
        max_iter: int = 2000,
        tol: float = 1e-3,
        n_init: int | None = None,
        accelerate: bool = True,
        batch_size: int | None = None,
        device: Any = None,
        checkpoint: Any = None,
        progress: bool | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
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

    @property
    def rates_(self) -> Array:
        return self.params_.prior.rates

    def _form(self) -> Sparse:
        return Sparse(self.n_components_)

    def _program(self, minibatch: bool = False) -> Program:
        from latentry.models.sparse import SparseProgram

        return SparseProgram(
            Sources(None, None, None, SpikeAndSlab(None, None, None)), None, minibatch
        )

    def _case(self, X: Any, **side: Any) -> Case:
        from latentry.estimators.source_cases import SparseCase

        return SparseCase(self, X)

    def _sampler(self, data: Block, priors: Priors) -> SparseSampler:
        return SparseSampler(self.params_, self._form().infer(self.params_, data), data, priors)

    def _log_likelihoods(self, draws: Draws, data: Block) -> Array:
        form, found = self._form(), self._codes_under(draws, data)
        return np.array([row_t1(p, data, q) + sum(form.latent_terms(p, data, q)) for p, q in found])

    def _draw_scores(self, draws: Draws, data: Block, rng: np.random.Generator) -> Array:
        return np.array([q.draw(rng).T for _, q in self._codes_under(draws, data)])

    def _codes_under(self, draws: Draws, data: Block) -> Iterator[tuple[Sources, Codes]]:
        """Each draw and its ``q``. Draws are so near the fit that its codes need no new search."""
        fitted = self._form().infer(self.params_, data).mean
        for params in self._each(draws):
            coding = Coding.of(params, params.prior, data)
            lengths = np.linalg.norm([self.params_.loadings, params.loadings], axis=1)
            yield (
                params,
                coding.sweep(coding.sweep(fitted * (lengths[0] / lengths[1])[:, None])[1])[0],
            )

    @property
    def _width(self) -> int:
        return self.n_components_

    def _warn_if_unidentified(self, params: Sources, table: Table) -> None:
        (n_columns, k), names = params.loadings.shape, np.array(self._component_names())
        if (idle := params.prior.rates * self.n_samples_ < FEWEST_USES).any():
            warn(
                f"atom {listing(names[idle])} is not identified: fewer than {FEWEST_USES} rows use "
                "it; ask for fewer atoms",
                IdentificationWarning,
            )
        values = self.scaling_.block(table.rows.sample(START_ROWS)).values
        weighted = params.loadings.T / params.noise
        along = np.linalg.solve(weighted @ params.loadings + np.eye(k), weighted) @ values.T
        if np.abs(independence.shape_scores(along)).max() < independence.by_chance(
            min(k, n_columns)
        ):
            self._warn_of_gaussian_sources(np.zeros(k))
