"""The verb ``posterior``, and the hooks by which a family takes part in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from latentry.core import NOISE_FLOOR, Array, Block, listing
from latentry.data.devices import to_device
from latentry.data.tables import Table
from latentry.data.threads import single_threaded
from latentry.estimators.base import check_choice, check_count
from latentry.estimators.fitting import Fitted
from latentry.estimators.progress import progress_line
from latentry.inference import align as alignment
from latentry.inference import gibbs
from latentry.inference.closed_form import linear
from latentry.inference.convergence import Convergence
from latentry.priors import Prior, Priors

if TYPE_CHECKING:
    from latentry.estimators.cases import Case
    from latentry.models.joint import Joint

# Arrays by name, with the draws of all chains along the first axis.
Draws = dict[str, Array]

SAMPLE_STATS = ("acceptance_rate", "diverging", "energy", "lp", "n_steps", "step_size")
# Numbers in the largest log-likelihood that is given unasked (200 MB), and in any result (8 GB).
UNASKED = 25 * 10**6
LARGEST = 10**9


class Bayesian(Fitted):
    """Hooks take and give standardised units. A draw named ``z`` holds (S, N, K) latents."""

    _posterior_engines: ClassVar[tuple[str, ...]] = ("nuts", "svi")  # the first is the default
    _posterior_draws: ClassVar[int] = 1000
    # The dimensions of any further draws that `_oriented` gives.
    _draw_dims: ClassVar[dict[str, tuple[str, ...]]] = {}

    def posterior(
        self,
        X: Any,
        engine: str | None = None,
        chains: int = 4,
        draws: int | None = None,
        *,
        prior: Prior | None = None,
        warmup: int | None = None,
        align: bool = True,
        log_likelihood: bool | None = None,
        prior_predictive: bool = False,
        posterior_predictive: bool = False,
        scores: bool = False,
        random_state: Any = None,
        **side: Any,
    ) -> Any:
        """Draws of the parameters given ``X``, in the data's units, as ArviZ data.

        Parameters
        ----------
        X : array or frame
            The rows to condition on. The fit gives only the start and the orientation.
        engine : {"gibbs", "nuts", "svi"}, optional
            Gibbs by default, where the model has it. SVI gives a Gaussian approximation.
        chains, draws : int
            By default 1,000 draws a chain. Gibbs runs longer, and thins, if they mix slowly.
        prior : Prior, optional
        warmup : int, optional
            Draws to discard from each chain; for SVI, steps.
        align : bool
            Give every draw the fit's orientation, order and signs.
        log_likelihood : bool, optional
            Each row's, as LOO needs. By default it is left out only above 200 MB.
        prior_predictive, posterior_predictive : bool
            Add a simulated table for each draw of the prior, or of the posterior.
        scores : bool
            Add each row's latents.
        random_state : int or Generator, optional
            By default the estimator's.

        Examples
        --------
        >>> import latentry as lt
        >>> from sklearn.datasets import load_iris
        >>> X = load_iris().data
        >>> lt.PPCA(1).fit(X).posterior(X).posterior["loadings"].shape
        (4, 1000, 4, 1)
        """
        from latentry.inference import export

        engine = self._posterior_engines[0] if engine is None else engine
        draws = self._posterior_draws if draws is None else draws
        check_choice("engine", engine, self._posterior_engines)
        check_count("chains", chains)
        check_count("draws", draws)
        check_count("warmup", warmup, least=0, optional=True)
        table = self._table(X, **side)
        total, (n_rows, d, k) = chains * draws, self._sizes(table)
        if log_likelihood is None:
            log_likelihood = total * n_rows <= UNASKED
        a_row = bool(log_likelihood) + k * bool(scores)
        a_row += d * (bool(prior_predictive) + bool(posterior_predictive))
        _check_size(total * (d * (k + 3) + n_rows * a_row))
        table.summary()  # refuses infinity
        raw_rows = table.rows.sample(n_rows)
        data = self.scaling_.block(raw_rows)
        priors = self._priors(Prior() if prior is None else prior, data)
        rng = np.random.default_rng(self.random_state if random_state is None else random_state)

        with single_threaded(), progress_line("posterior", self.progress) as show:
            for raw in self._runs(engine, data, priors, chains, draws, warmup, rng, show):
                stats = {name: raw.pop(name) for name in SAMPLE_STATS if name in raw}
                shown = self._oriented(raw, priors) if align else dict(raw)
                variables = self._in_data_units(_without(shown, "z"), raw)
                judged = variables if align else _without(variables, "loadings")
                convergence = Convergence.of(judged, chains)
                if convergence.good:
                    break
            if scores:
                raw = raw | {"z": self._draw_scores(raw, data, rng)}
                variables["scores"] = (self._oriented(raw, priors) if align else raw)["z"]
            groups = {"posterior": variables, "sample_stats": stats}
            if log_likelihood:
                values = self._log_likelihoods(raw, data)
                values -= self.scaling_.log_volume(data.observed)
                groups["log_likelihood"] = {"x": values}
            if posterior_predictive:
                groups["posterior_predictive"] = {"x": self._simulated(raw, data, rng)}
            if prior_predictive:
                before = self._prior_draws(priors, total, rng)
                groups["prior"] = self._in_data_units(before, before)
                groups["prior_predictive"] = {"x": self._simulated(before, data, rng)}

        coords = {
            "feature": self._labels,
            "component": self._component_names(),
            "other_component": self._component_names(),
            "row": X.index if isinstance(X, pd.DataFrame) else None,
        } | self._draw_coords()
        dims = export.DIMS | self._draw_dims
        convergence.warn(stats.get("diverging"), dims, coords)
        observed = np.array(raw_rows[:, :d], dtype=np.float64)
        about = {"model": type(self).__name__, "engine": engine} | convergence.worst
        return export.to_arviz(groups, observed, chains, dims, coords, about)

    def _sampler(self, data: Block, priors: Priors) -> gibbs.Sampler:
        """For Gibbs, which `_posterior_engines` must then name."""
        raise TypeError(f"{type(self).__name__} has no Gibbs sampler")

    def _joint(self, data: Block, priors: Priors) -> Joint:
        """For NUTS and SVI. Both arguments hold tensors."""
        raise TypeError(f"{type(self).__name__} has no posterior over its parameters")

    def _draw_coords(self) -> dict[str, Any]:
        """Labels for any further dimensions that `_draw_dims` names."""
        return {}

    def _noise_groups(self) -> Array | None:
        """A number for each modelled column, equal where they share a noise; None if none do."""
        return None

    def _oriented(self, draws: Draws, priors: Priors) -> Draws:
        """The draws as they are reported: here, with the fit's order and signs."""
        matrices = alignment.signed_order(draws["loadings"], self.params_.loadings)
        return draws | {name: draws[name] @ matrices for name in ("loadings", "z") if name in draws}

    def _communality(self, draws: Draws) -> Array:
        """(S, D) shares of variance that the latents explain, from draws not yet aligned."""
        signal = np.einsum("sdk,sdk->sd", draws["loadings"], draws["loadings"])
        return signal / (signal + draws["noise"])

    def _log_likelihoods(self, draws: Draws, data: Block) -> Array:
        """(S, N): here each row's ELBO, which is its log-likelihood only where ``q`` is exact."""
        form, values = self._form(), []
        for params in self._each(draws):
            q = form.infer(params, data)
            values.append(linear.row_t1(params, data, q) + sum(form.latent_terms(params, data, q)))
        return np.array(values)

    def _draw_scores(self, draws: Draws, data: Block, rng: np.random.Generator) -> Array:
        """(S, N, K): the engine's own draws of ``z``, or else draws from ``q``."""
        if "z" in draws:
            return draws["z"]
        return np.array([self._form().infer(p, data).draw(rng).T for p in self._each(draws)])

    def _draw_latents(self, params: Any, data: Block, rng: np.random.Generator) -> Array:
        """(N, K) from the prior, for a simulated table."""
        return self._form().draw_latents(params, len(data.values), rng)

    def _prior_draws(self, priors: Priors, n: int, rng: np.random.Generator) -> Draws:
        return priors.draw(n, rng)

    def _case(self, X: Any, **side: Any) -> Case:
        """What `latentry.crosscheck` questions."""
        from latentry.estimators.cases import LinearCase

        return LinearCase(self, X, **side)

    def _free_of_rotation(
        self, data: Block, rng: np.random.Generator, show: Callable[[str], None]
    ) -> tuple[Array, Array]:
        """Means, and noises and communalities off the floor: at the fit, and for each draw."""
        engine, priors = self._posterior_engines[0], self._priors(Prior(), data)
        chains, draws = (4, 500) if engine == "gibbs" else (1, 200)
        sampled = next(self._runs(engine, data, priors, chains, draws, None, rng, show))
        fitted = {name: value[None] for name, value in self._fitted_arrays().items()}
        free = self.params_.noise > 100 * NOISE_FLOOR
        estimate, spread = (
            np.hstack([part["mean"], part["noise"][:, free], self._communality(part)[:, free]])
            for part in (fitted, sampled)
        )
        return estimate[0], spread

    def _runs(
        self,
        engine: str,
        data: Block,
        priors: Priors,
        chains: int,
        draws: int,
        warmup: int | None,
        rng: np.random.Generator,
        show: Callable[[str], None],
    ) -> Iterator[Draws]:
        """Draws and their statistics; then, if the engine can, those of ever longer runs."""
        if engine == "gibbs":
            yield from gibbs.sample(self._sampler(data, priors), chains, draws, warmup, rng, show)
            return
        from latentry.inference import nuts, variational
        from latentry.inference.isolation import isolated

        with isolated(rng):
            joint = self._joint(to_device(data, "cpu"), to_device(priors, "cpu"))
            run = nuts.sample if engine == "nuts" else variational.sample
            result = run(joint, chains, draws, warmup, show)
        yield result

    def _priors(self, prior: Prior, data: Block) -> Priors:
        if not isinstance(prior, Prior):
            raise TypeError(f"prior must be a latentry.Prior, not {prior!r}")
        kept, params = self.scaling_.kept, self.params_
        center, unit = self.scaling_.center[kept], self.scaling_.scale[kept]
        # A column that these rows cannot measure takes the fit's mean and scale.
        counts = len(data.values) if data.observed is None else data.observed.sum(axis=0)
        mean = data.values.sum(axis=0) / np.maximum(counts, 1)
        variance = data.squares / np.maximum(counts, 1) - mean**2
        fitted = (params.loadings**2).sum(axis=1) + params.noise
        scale = np.sqrt(np.where(variance > 1e-12 * (1e-20 + mean**2), variance, fitted))
        if prior.center is not None:
            mean = (self._for_columns("center", prior.center)[kept] - center) / unit
        if prior.scale is not None:
            scale = self._for_columns("scale", prior.scale)[kept] / unit
            if (scale <= 0).any():
                raise ValueError("the prior's scale must be positive")
        return prior.standardized(self.n_components_, mean, scale, self._noise_groups())

    def _for_columns(self, name: str, given: Any) -> Array:
        if isinstance(given, Mapping | pd.Series):
            if absent := [label for label in self._labels if label not in given]:
                raise ValueError(f"the prior's {name} has no value for column {listing(absent)}")
            given = [given[label] for label in self._labels]
        values = np.asarray(given, dtype=float)
        if values.shape not in ((), (self.n_features_in_,)) or not np.isfinite(values).all():
            raise ValueError(f"the prior's {name} must be a finite number, or one for each column")
        return np.broadcast_to(values, self.n_features_in_)

    def _sizes(self, table: Table) -> tuple[int, int, int]:
        return table.rows.n_rows, self.n_features_in_, self.n_components_

    def _fitted_arrays(self) -> Draws:
        parts = {field.name: getattr(self.params_, field.name) for field in fields(self.params_)}
        return {name: part for name, part in parts.items() if isinstance(part, np.ndarray)}

    def _each(self, draws: Draws) -> Iterator[Any]:
        """Parameters for each draw. A field that was not drawn keeps its fitted value."""
        names = draws.keys() & self._fitted_arrays().keys()
        for index in range(len(draws["mean"])):
            yield replace(self.params_, **{name: draws[name][index] for name in names})

    def _simulated(self, draws: Draws, data: Block, rng: np.random.Generator) -> Array:
        tables = np.empty((len(draws["mean"]), len(data.values), self.n_features_in_))
        for table, params in zip(tables, self._each(draws), strict=True):
            values = self._draw_latents(params, data, rng) @ params.loadings.T + params.mean
            values += rng.standard_normal(values.shape) * np.sqrt(params.noise)
            table[:] = self.scaling_.restore(values)
        return tables

    def _in_data_units(self, shown: Draws, raw: Draws) -> Draws:
        scaling = self.scaling_
        return {
            "loadings": scaling.spread(shown["loadings"].mT).mT,
            "noise_variance": scaling.spread(shown["noise"], 2),
            "mean": scaling.restore(shown["mean"]),
            "communality": scaling.spread(self._communality(raw), 0) * (scaling.scale != 0),
        } | _without(shown, "loadings", "noise", "mean")


def _without(draws: Draws, *names: str) -> Draws:
    return {name: value for name, value in draws.items() if name not in names}


def _check_size(numbers: int) -> None:
    if numbers > LARGEST:
        raise ValueError(
            f"the result would take {numbers * 8e-9:,.0f} GB, and the limit is "
            f"{LARGEST * 8e-9:.0f} GB; ask for fewer draws, rows or optional groups"
        )
