"""The verbs of a fitted model with a nonlinear decoder."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from latentry.core import Array, Block, Elbo
from latentry.data.devices import to_device, to_host
from latentry.data.tables import Table
from latentry.estimators.base import Transformer, check_count, check_number
from latentry.estimators.cases import Case
from latentry.estimators.linear import LinearModel
from latentry.inference import amortized
from latentry.inference.isolation import isolated
from latentry.models.program import take
from latentry.models.vae import Autoencoder, noise_of
from latentry.models.vae_binary import BinaryAutoencoder

MOMENT_POINTS = 8192
N_PARTICLES = amortized.PRIOR_POINTS + amortized.NEAR_POINTS


class Generative(Transformer):
    """The fitted state is ``weights_``, in the standardised units of ``linear_``."""

    linear_: LinearModel
    weights_: dict[str, Array]
    random_state: Any

    @abstractmethod
    def _pair(self) -> Autoencoder: ...

    @property
    def noise_variance_(self) -> Array:
        """One for each column."""
        return self.linear_.scaling_.spread(to_host(noise_of(self._params())), 2)

    @property
    def mean_(self) -> Array:
        return self.linear_.scaling_.restore(self._prior_points()[1].mean(axis=0))

    @property
    def components_(self) -> Array:
        """(K, D): the slopes of the linear map that is nearest the decoder, under the prior."""
        z, means = self._prior_points()
        slopes = np.linalg.lstsq(z - z.mean(axis=0), means - means.mean(axis=0))[0]
        return self.linear_.scaling_.spread(slopes)

    @property
    def loadings_(self) -> pd.DataFrame:
        """`components_` as a frame of columns by components."""
        return pd.DataFrame(self.components_.T, self._labels, self._component_names())

    def get_covariance(self) -> Array:
        """The (D, D) covariance of the columns under the model."""
        means, scaling = self._prior_points()[1], self.linear_.scaling_
        matrix = np.cov(means.T, bias=True) + np.diag(to_host(noise_of(self._params())))
        return scaling.spread(scaling.spread(matrix).T)

    def transform(self, X: Any, labels: Any = None) -> Array:
        """The mean of each row's ``q``: for binary latents, each feature's probability."""

        def mean(pair: Autoencoder, params: Any, batch: Block) -> Tensor:
            return pair.distribution(amortized.infer(pair, params, batch)).mean

        return self._map(mean, self._data(X, labels)[1], amortized.GUIDE_POINTS)

    def inverse_transform(self, Z: Any) -> Array:
        """The expected rows for latents ``Z``."""
        z = to_device(self._scores_in(Z), "cpu")
        return self.linear_.scaling_.restore(to_host(self._pair().decode(self._params(), z)))

    def elbo(self, X: Any, per_row: bool = False, labels: Any = None) -> Elbo:
        """T1, T2, T3 and their sum in nats: over all rows, or as an array each."""
        data = self._data(X, labels)[1]
        with isolated():
            terms = to_host(amortized.row_terms(self._pair(), self._params(), data))
        terms[:, 0] -= self.linear_.scaling_.log_volume(to_host(data.observed))
        return Elbo.of(*(terms.T if per_row else terms.sum(axis=0).tolist()))

    def score_samples(self, X: Any, labels: Any = None) -> Array:
        """Each row's ELBO over its observed cells."""
        return self.elbo(X, per_row=True, labels=labels).total

    def score(self, X: Any, y: Any = None, labels: Any = None) -> float:
        """The mean of `score_samples`."""
        return float(self.score_samples(X, labels).mean())

    def log_evidence(self, X: Any, per_row: bool = False, labels: Any = None) -> Any:
        """The log-likelihood in nats, by importance sampling; exact for up to 8 binary latents."""

        def evidence(pair: Autoencoder, params: Any, batch: Block) -> Tensor:
            return amortized.particles(pair, params, batch)[1].logsumexp(dim=0)

        data = self._data(X, labels)[1]
        volume = self.linear_.scaling_.log_volume(to_host(data.observed))
        values = self._map(evidence, data, N_PARTICLES) - volume
        return values if per_row else float(values.sum())

    def impute(self, X: Any, labels: Any = None) -> Any:
        """A copy of ``X`` with each missing cell at its expected value."""

        def mean(means: Tensor, shares: Tensor, scales: Tensor, missing: Tensor) -> Tensor:
            return torch.einsum("snd,sn->nd", means, shares)[:, None]

        table, filled = self._filled(X, labels, mean, 1)
        return table.like_source(filled[0])

    def impute_interval(self, X: Any, level: float = 0.9, labels: Any = None) -> tuple[Any, Any]:
        """Copies of ``X`` with each missing cell at its lower and at its upper limit."""
        check_number("level", level, 1e-9, 1 - 1e-12)

        def limits(means: Tensor, shares: Tensor, scales: Tensor, missing: Tensor) -> Tensor:
            rows, columns = missing.nonzero().T
            mixtures = means[:, rows, columns], shares[:, rows], scales[columns]
            found = means.new_zeros(len(missing), 2, len(scales))
            for side, share in enumerate([(1 - level) / 2, (1 + level) / 2]):
                found[rows, side, columns] = amortized.mixture_quantile(*mixtures, share)
            return found

        table, filled = self._filled(X, labels, limits, 2)
        return table.like_source(filled.min(axis=0)), table.like_source(filled.max(axis=0))

    def impute_multiple(
        self, X: Any, m: int = 20, random_state: Any = None, labels: Any = None
    ) -> list[Any]:
        """``m`` copies of ``X`` with the missing cells drawn, at the fitted weights."""
        check_count("m", m)
        rng = self._generator(random_state)

        def draws(means: Tensor, shares: Tensor, scales: Tensor, missing: Tensor) -> Tensor:
            chances = torch.from_numpy(rng.random((len(missing), m)))
            chosen = torch.searchsorted(shares.T.cumsum(dim=1)[:, :-1].contiguous(), chances)
            drawn = means[chosen, torch.arange(len(missing))[:, None]]
            return drawn + scales * torch.from_numpy(rng.standard_normal(drawn.shape))

        table, filled = self._filled(X, labels, draws, m)
        return [table.like_source(copy) for copy in filled]

    def sample(self, n: int = 1, random_state: Any = None) -> Any:
        """``n`` new rows; a frame if the fit was to one. The seed defaults to the estimator's."""
        check_count("n", n)
        params, pair, rng = self._params(), self._pair(), self._generator(random_state)
        noise = torch.from_numpy(rng.standard_normal((n, pair.k + pair.n_top)))
        values = to_host(pair.decode(params, pair.from_prior(params, None, noise)["z"]))
        values += rng.standard_normal(values.shape) * to_host(noise_of(params).sqrt())
        values = self.linear_.scaling_.restore(values)
        return values if self.columns_ is None else pd.DataFrame(values, columns=self.columns_)

    def model(self, X: Any, subsample: Any = None, labels: Any = None) -> Any:
        """The Pyro model at the fitted values: ``z``, ``x`` and any ``u``, in the plate ``rows``.

        ``subsample`` holds the row indices of a minibatch; give the guide the same ones.
        """
        data, scaling = self._data(X, labels)[1], self.linear_.scaling_
        units = to_device((scaling.center[scaling.kept], scaling.scale[scaling.kept]), "cpu")
        data = replace(data, values=units[0] + units[1] * data.values)
        return self._pair().model(self._params() | {"units": units}, data, _indices(subsample))

    def guide(self, X: Any, subsample: Any = None, labels: Any = None) -> Any:
        """The Pyro guide that goes with `model`."""
        data, rows = self._data(X, labels)[1], _indices(subsample)
        pair, params = self._pair(), self._params()
        with isolated():
            q = amortized.infer(pair, params, take(data, rows))
        return pair.guide(params | {"q": q}, data, rows)

    def _case(self, X: Any, labels: Any = None) -> Case:
        from latentry.estimators.vae_case import VaeCase

        return VaeCase(self, X, labels)

    def _params(self) -> dict[str, Any]:
        self._check_fitted()
        return to_device(self.weights_, "cpu")

    def _generator(self, random_state: Any) -> np.random.Generator:
        return np.random.default_rng(self.random_state if random_state is None else random_state)

    def _data(self, X: Any, labels: Any) -> tuple[Table, Block]:
        self._check_fitted()
        side = label_keywords(labels, isinstance(self._pair(), BinaryAutoencoder))
        table = self._new_rows(X, extra=self.linear_._side_columns(X, False, **side))
        return table, self.linear_._tensors(table)

    def _map(self, function: Callable[..., Tensor], data: Block, n_points: int) -> Array:
        """Stack ``function(pair, params, some rows)``, which may copy them ``n_points`` times."""
        pair, params = self._pair(), self._params()
        with isolated():
            return to_host(
                amortized.in_chunks(lambda rows: function(pair, params, rows), pair, data, n_points)
            )

    def _filled(
        self, X: Any, labels: Any, summarize: Callable[..., Tensor], n_copies: int
    ) -> tuple[Table, Array]:
        """Copies of the rows, with gaps from (n, copies, D) summaries of the predictive mixture."""

        def fill(pair: Autoencoder, params: Any, batch: Block) -> Tensor:
            mixture = amortized.predictions(pair, params, batch)
            seen = torch.as_tensor(batch.observed)
            guesses = summarize(*mixture, noise_of(params).sqrt(), ~seen)
            return batch.values[:, None].where(seen[:, None], guesses)

        table, data = self._data(X, labels)
        standard = np.repeat(to_host(data.values)[None], n_copies, axis=0)
        if data.observed is not None:
            rows = torch.nonzero(~data.observed.all(dim=1))[:, 0]
            guesses = self._map(fill, take(data, rows), N_PARTICLES)
            standard[:, rows.numpy()] = guesses.swapaxes(0, 1)
        raw = self._dense(table)
        return table, np.where(np.isnan(raw), self.linear_.scaling_.restore(standard), raw)

    def _prior_points(self) -> tuple[Array, Array]:
        """Quasi-random latents, and the standardised rows that they decode to."""
        params, pair = self._params(), self._pair()
        noise = amortized.normal_points(MOMENT_POINTS, pair.k + pair.n_top)
        z = pair.from_prior(params, None, noise)["z"][:, 0]
        return to_host((z, pair.decode(params, z)))


def label_keywords(labels: Any, binary: bool) -> dict[str, Any]:
    """The keywords that carry ``labels`` to the linear model."""
    if labels is not None and not binary:
        raise ValueError("labels need latent='binary'")
    return {} if labels is None else {"labels": labels}


def _indices(subsample: Any) -> Tensor | None:
    return None if subsample is None else torch.as_tensor(subsample)
