"""A fitted VAE and its rows, as the cross-check questions them.

It has no closed forms and early stopping leaves it at no optimum, so the checks are of its bound.
"""

from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentry.core import Block
from latentry.data.devices import to_host
from latentry.estimators.cases import PairCase, Show, Terms
from latentry.inference import amortized
from latentry.inference.terms import node_terms
from latentry.models.networks import Weights, random_normal
from latentry.models.program import Nodes, Program
from latentry.models.vae import Autoencoder, GaussianAutoencoder

DRAWS = 32
FINE_POINTS = 512


class _Frozen(Program):
    """The pair at its fitted weights, with every row's ``q`` found beforehand."""

    def __init__(self, pair: Autoencoder, weights: Weights, data: Block) -> None:
        self.pair, self.weights = pair, weights
        with torch.no_grad():
            self.q = amortized.infer(pair, weights, data)

    def model(self, params: Any, data: Block, rows: Tensor | None = None) -> Tensor:
        return self.pair.model(self.weights, data, rows)

    def guide(self, params: Any, data: Block, rows: Tensor | None = None) -> Tensor:
        return self.pair.guide(self.weights | {"q": self._q(rows)}, data, rows)

    def nodes(self, params: Any, data: Block, rows: Tensor | None = None) -> Nodes:
        q = self._q(rows)
        if (states := amortized.all_states(self.pair)) is not None:
            surprise = node_terms(self, params, data, rows, states)[2]
            return Nodes(states, (-surprise).exp())
        noise = random_normal(DRAWS, len(q[0]), self.pair.k + self.pair.n_top)
        values = self.pair.from_guide(self.weights, q, noise)
        return Nodes(values, noise.new_full((DRAWS, 1), 1 / DRAWS), exact=False)

    def n_nodes(self, params: Any) -> int:
        return amortized.MOST_STATES

    def free(self, params: Any, data: Block, q: Any = None) -> dict[str, Tensor]:
        return {"loadings": self.weights["loadings"]}

    def bind(self, free: dict[str, Tensor]) -> Any:
        return SimpleNamespace(**free)

    def _q(self, rows: Tensor | None) -> tuple:
        return self.q if rows is None else tuple(part[rows] for part in self.q)


class VaeCase(PairCase):
    def __init__(self, fit: Any, X: Any, labels: Any) -> None:
        self.fit, self.X, self.labels = fit, X, labels
        data = fit._data(X, labels)[1]
        program = _Frozen(fit._pair(), fit._params(), data)
        volumes = fit.linear_.scaling_.log_volume(to_host(data.observed))
        volume = float(np.mean(volumes) * len(data.values))
        super().__init__(program, program.free(None, data), data, volume, fit.terms_[:, 3], False)
        self.record_allowed = self._own.errors[3] / self.n_rows

    def own(self) -> Terms:
        return self._own

    def gain(self) -> None:
        return None

    def svi(self, rng: np.random.Generator, show: Show) -> None:
        """The fit is itself SVI, and another run would end at other weights."""

    def nuts(self, rng: np.random.Generator, show: Show) -> Terms | None:
        gaussian = isinstance(self.fit._pair(), GaussianAutoencoder)
        return super().nuts(rng, show) if gaussian else Terms(np.full(4, np.nan))

    def evidence(self) -> float:
        return self.fit.log_evidence(self.X, labels=self.labels)

    @cached_property
    def _own(self) -> Terms:
        """The estimator's fixed points have an error, which many more of them measure."""

        def finer(pair: Autoencoder, weights: Weights, batch: Block) -> Tensor:
            q = amortized.infer(pair, weights, batch)
            return amortized.terms_under(pair, weights, batch, q, FINE_POINTS)

        values = np.array(self.fit.elbo(self.X, labels=self.labels))
        fine = self.fit._map(finer, self.data, FINE_POINTS).sum(axis=0)
        return Terms(values, np.abs(self._in_data_units([*fine, fine.sum()]) - values))
