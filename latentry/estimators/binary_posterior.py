"""The posterior over the parameters of binary features."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from latentry.core import NOISE_FLOOR, Array, Block
from latentry.data.features import COUPLING_SCALE, MOST_NUTS, check_summable, pairs_within
from latentry.estimators.bayesian import Draws
from latentry.estimators.linear import LinearModel
from latentry.inference import align
from latentry.inference.closed_form import packed
from latentry.inference.closed_form.binary.arrangement import rearranged
from latentry.inference.closed_form.binary.form import BinaryForm
from latentry.inference.closed_form.binary.sampler import BinarySampler
from latentry.priors import Prior, Priors

if TYPE_CHECKING:
    from latentry.estimators.cases import Case
    from latentry.models.joint import Joint

# The most rows times states for NUTS, as each of its steps holds them all.
NUTS_CELLS = 2**24
# Up to this many features, each draw's log-likelihood is exact; beyond, it is the bound by blocks.
MOST_EXACT_LIKELIHOOD = 8
# The cross-check samples by NUTS up to this many rows times states, and by Gibbs beyond.
CHECKED_BY_NUTS = 2**17
# A rare feature can move a column by several of its standard deviations.
LOADING_SCALE = 3.0


class BinaryPosterior(LinearModel):
    """Beside the usual variables, it has ``offset``, ``prior``, ``error_rates``, ``coupling``."""

    prior: str
    n_labels_: int
    _form: Callable[[], BinaryForm]

    @property
    def _posterior_engines(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("gibbs", "nuts", "svi") if self.prior == "independent" else ("nuts", "svi")

    @property
    def _draw_dims(self) -> dict[str, tuple[str, ...]]:  # type: ignore[override]
        pairs = ("component", "other_component")
        return {
            "offset": ("feature",),
            "prior": pairs[:1],
            "error_rates": ("label",),
            "coupling": pairs,
        }

    def _draw_coords(self) -> dict[str, Any]:
        names = self._component_names()
        return {"label": names[: self.n_labels_], "other_component": names}

    def _priors(self, prior: Prior, data: Block) -> Priors:
        priors = super()._priors(prior, data)
        given = prior.loading_scale is not None or prior.shrinkage
        return priors if given else replace(priors, loading_scale=LOADING_SCALE)

    def _sampler(self, data: Block, priors: Priors) -> BinarySampler:
        return BinarySampler(self._form(), self.params_, data, priors)

    def _joint(self, data: Block, priors: Priors) -> Joint:
        from latentry.data.devices import to_device, to_host
        from latentry.models.binary import PriorSpace
        from latentry.models.binary_joint import BinaryJoint

        form, k = self._form(), self.n_components_
        check_summable(k, MOST_NUTS, "a posterior by NUTS or SVI")
        if len(data.values) << k > NUTS_CELLS:
            raise ValueError(
                f"with {k} features summed out, NUTS takes at most {NUTS_CELLS >> k:,} rows"
            )
        counts = form.marks(self.params_, to_host(data)).counts
        fitted = to_device(replace(self.params_, counts=counts), "cpu")
        space = PriorSpace(fitted, form.prior.label_noise, self.prior == "grouped")
        return BinaryJoint(fitted, space, data, priors)

    def _runs(self, engine: str, data: Block, *rest: Any) -> Iterator[Draws]:  # type: ignore[override]
        """Adds what each draw's prior implies: the error rates, and any base rate left open."""
        form = self._form()
        marks = form.marks(self.params_, data)
        for draws in super()._runs(engine, data, *rest):
            tallies = [(params, form.prior.expected(params, marks)) for params in self._each(draws)]
            draws["logits"] = np.array(
                [form.prior.with_base_rates(*pair).logits for pair in tallies]
            )
            if marks.counts[:2].any():
                rates = [tally.error_rates[: self.n_labels_] for _, tally in tallies]
                draws["error_rates"] = np.array(rates)
            yield draws

    def _oriented(self, draws: Draws, priors: Priors) -> Draws:
        """A label fixes its feature's place, and only its flip is open."""
        fitted, free = self.params_.loadings, np.flatnonzero(~self.params_.heeded)
        overlaps = np.einsum("sdk,dk->sk", draws["loadings"], fitted)
        matrices = np.where(overlaps < 0, -1.0, 1.0)[:, None] * np.eye(self.n_components_)
        if len(free):
            matrices[:, free[:, None], free] = align.signed_order(
                draws["loadings"][..., free], fitted[:, free]
            )
        turned, orders = matrices.sum(axis=2) < 0, np.abs(matrices).argmax(axis=1)
        moved = list(map(rearranged, self._each(draws), turned, orders, strict=True))
        names = draws.keys() & {"loadings", "mean", "logits", "coupling"}
        shown = draws | {name: np.array([getattr(p, name) for p in moved]) for name in names}
        if "z" in draws:
            shown["z"] = np.abs(turned[:, None] - draws["z"]) @ np.abs(matrices)
        if "error_rates" in draws:
            shown["error_rates"] = np.abs(turned[:, : self.n_labels_] - draws["error_rates"])
        return shown

    def _in_data_units(self, shown: Draws, raw: Draws) -> Draws:
        rates = np.array([self._form().unlabelled(p).mean[:, 0] for p in self._each(shown)])
        variables = super()._in_data_units(shown, raw)
        del variables["logits"]
        mean = variables["mean"] + np.vecdot(variables["loadings"], rates[:, None])
        return variables | {"offset": variables["mean"], "mean": mean, "prior": rates}

    def _communality(self, draws: Draws) -> Array:
        form, signal = self._form(), []
        for params in self._each(draws):
            signal.append(
                packed.quadratic_forms(params.loadings, form.unlabelled(params).covariance)
            )
        return np.vstack(signal) / (np.vstack(signal) + draws["noise"])

    def _log_likelihoods(self, draws: Draws, data: Block) -> Array:
        form = self._form()
        if self.n_components_ <= MOST_EXACT_LIKELIHOOD:
            return np.array([form.log_evidence(params, data) for params in self._each(draws)])
        start = form.plain.infer(self.params_, data).mean
        return np.array([form.bound_from(params, data, start) for params in self._each(draws)])

    def _draw_scores(self, draws: Draws, data: Block, rng: np.random.Generator) -> Array:
        exact = self.n_components_ <= MOST_EXACT_LIKELIHOOD
        form = replace(self._form(), family="exact" if exact else "blocks")
        return np.array([form.infer(params, data).draw(rng).T for params in self._each(draws)])

    def _draw_latents(self, params: Any, data: Block, rng: np.random.Generator) -> Array:
        form = self._form()
        prior = form.before_data(params, form.marks(params, data).logits(params))
        return prior.at(rng.random((1, self.n_components_ + 1, len(data.values))))[0].T

    def _prior_draws(self, priors: Priors, n: int, rng: np.random.Generator) -> Draws:
        ties, k = self._form().prior.ties(self.params_), self.n_components_
        free = np.where(ties.learned, rng.logistic(size=(n, 3 * k)), ties.low)
        draws = priors.draw(n, rng) | {"logits": ties.signs * free[:, ties.cells]}
        if self.prior == "grouped":
            upper = np.zeros((n, k, k))
            first, other = pairs_within(self.params_.groups)
            upper[:, first, other] = rng.normal(0, COUPLING_SCALE, (n, len(first)))
            draws["coupling"] = upper + upper.mT
        return draws

    def _case(self, X: Any, **side: Any) -> Case:
        from latentry.estimators.binary_case import BinaryCase

        return BinaryCase(self, X, **side)

    def _free_of_rotation(
        self, data: Block, rng: np.random.Generator, show: Callable[[str], None]
    ) -> Any:
        """Noises and communalities, which no flip or reordering changes."""
        small = len(data.values) << self.n_components_ <= CHECKED_BY_NUTS
        engine = "nuts" if small and self.n_components_ <= MOST_NUTS else "gibbs"
        if engine not in self._posterior_engines:
            return None
        sampled = next(
            self._runs(engine, data, self._priors(Prior(), data), 1, 200, None, rng, show)
        )
        fitted = {name: value[None] for name, value in self._fitted_arrays().items()}
        free = self.params_.noise > 100 * NOISE_FLOOR
        estimate, spread = (
            np.hstack([part["noise"][:, free], self._communality(part)[:, free]])
            for part in (fitted, sampled)
        )
        return estimate[0], spread
