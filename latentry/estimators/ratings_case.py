"""A fitted recommender and its ratings, as the cross-check questions them."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from latentry.core import Array
from latentry.estimators.cases import GRADIENT_STEPS, Case, Show, SviEnd, Terms
from latentry.inference import rating_terms
from latentry.inference.closed_form import packed
from latentry.models.ratings import Pairs, Params

# In nats a rating, for each stage of SVI.
SVI_TOL = 5e-4


class RatingsCase(Case):
    """A row is a rating. ``users`` and ``items`` are positions, and ``values`` standardised."""

    gain_allowed = 1e-4  # a fit stops with about a tenth of this left

    def __init__(self, fit: Any, users: Array, items: Array, values: Array) -> None:
        if min(users.min(), items.min()) < 0:
            raise ValueError("the ratings have users or items that the model lacks: fold_in first")
        self.fit, self.located = fit, (users, items, values)
        self.n_rows, self.history = len(values), fit.terms_[:, 3]
        model = fit.params_
        self.data = Pairs(torch.tensor(values), {}, {})
        noise = torch.tensor(model.noise, dtype=torch.float64)
        self.params = Params(torch.tensor(model.coupling), noise, {}, {})
        for site, side, places in (("z", model.users, users), ("w", model.items, items)):
            present, owners = np.unique(places, return_inverse=True)
            q = side[present]
            self.data.owners[site] = torch.tensor(owners)
            self.data.features[site] = torch.tensor(q.known.T.copy())
            self.params.loc[site] = torch.tensor(q.mean.T.copy())
            root = np.linalg.cholesky(np.moveaxis(packed.unpack(q.covariance), 2, 0))
            self.params.scale_tril[site] = torch.tensor(root)

    def in_data_units(self) -> tuple[Params, Pairs]:
        """The pair's arguments."""
        center, scale = self.fit.center_, self.fit.scale_
        coupling = self.params.coupling * scale
        coupling[-1, -1] += center
        return (
            self.params._replace(coupling=coupling, noise=self.params.noise * scale**2),
            self.data._replace(values=self.data.values * scale + center),
        )

    def own(self) -> Terms:
        return self._terms(np.array(self.fit.params_.terms(*self.located)[:3]))

    def pyro(self) -> Terms:
        return self._at_fit

    def gain(self) -> float:
        nearby = self._traced(rating_terms.ascend(self.params, self.data, GRADIENT_STEPS))
        return max(nearby.values[3] - self._at_fit.values[3], 0) / self.n_rows

    def svi(self, rng: np.random.Generator, show: Show) -> SviEnd:
        end = rating_terms.from_scratch(self.params, self.data, SVI_TOL, show)
        best_q = rating_terms.ascend(end, self.data, GRADIENT_STEPS, ("coupling", "noise"))
        terms = self._traced(end)
        return SviEnd(terms, terms.values[3], self._traced(best_q).values[3])

    def nuts(self, rng: np.random.Generator, show: Show) -> Terms:
        (t1, t2, _), errors = rating_terms.sampled(self.params, self.data, show)
        return Terms(self._terms(np.array([t1, t2, np.nan])).values, errors[[0, 1, 2, 2]])

    @cached_property
    def _at_fit(self) -> Terms:
        return self._traced(self.params)

    def _traced(self, params: Params) -> Terms:
        return self._terms(rating_terms.traced(params, self.data))

    def _terms(self, standardised: Array) -> Terms:
        values = standardised - [self.n_rows * np.log(self.fit.scale_), 0, 0]
        return Terms(np.append(values, values.sum()))
