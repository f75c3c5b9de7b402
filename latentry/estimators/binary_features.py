"""Rows as sums of yes/no features, with unreliable labels for them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from latentry.core import NOISE_FLOOR, Array, Block, IdentificationWarning, Rows, Run, listing, warn
from latentry.data.features import (
    LARGEST_GROUP,
    MOST_EXACT,
    MOST_SUMMED,
    NO,
    YES,
    Binary,
    Groups,
    check_summable,
)
from latentry.data.labels import as_labels, in_order
from latentry.data.scaling import Scaling
from latentry.data.summary import Summary
from latentry.data.tables import Table
from latentry.estimators.base import check_choice, check_count, check_number
from latentry.estimators.binary_posterior import BinaryPosterior
from latentry.estimators.binary_prediction import BinaryPrediction
from latentry.estimators.views import Views, parts
from latentry.inference import em
from latentry.inference.closed_form import packed
from latentry.inference.closed_form.binary.arrangement import arranged
from latentry.inference.closed_form.binary.form import BinaryForm
from latentry.inference.closed_form.binary.prior import Grouped, Independent
from latentry.inference.closed_form.binary.regression import Regression

if TYPE_CHECKING:
    from latentry.models.program import Program

FAMILIES = ("factorized", "blocks", "lowrank", "exact")
PRIORS = {"independent": Independent, "grouped": Grouped, "regression": Regression}


class BinaryFeatures(BinaryPrediction, BinaryPosterior, Views):
    """Each row is an offset, plus the effects of the features that it has, plus noise.

    ``fit``, ``transform``, ``elbo``, ``impute`` and the other verbs take ``labels=``: a table of
    0 or 1, booleans or NaN, with a column for each of the first features. The model corrects
    the labels from the data, and ``transform`` gives the probability of each feature.

    Parameters
    ----------
    n_components : int, optional
        The number of features. By default one for each label, or two where there are no labels.
    family : {"factorized", "blocks", "lowrank", "exact"}
        The form of ``q``: independent features, exact within ``groups``, a covariance of diagonal
        plus ``rank``, or exact over all of at most 14 features.
    label_noise : {"asymmetric", "symmetric"} or float
        Learn a feature's probability after a yes and after a no apart, or as one error rate.
        A number fixes the error rate, and 0 takes the labels as true.
    prior : {"independent", "grouped", "regression"}
        "grouped" learns how the features of each group go together. "regression" lets all the
        labels bear on every feature, free ones too, which suits prediction from real labels.
    groups : list of lists, optional
        Features, by name or position, at most 8 to a group. By default groups of up to
        ``group_size`` are discovered.
    group_size, rank : int
    views : mapping, optional
        A name for each set of columns that has its own units and noise variance.
    noise : {"shared", "per_column"}
        One variance for each view, or one for each column, which suits columns in unlike units.
    engine, max_iter, tol, n_init, batch_size, device, checkpoint, progress, random_state
        As for `FactorAnalysis`.
    accelerate : bool
        False gives textbook EM, with no search for unlabelled features.

    Attributes
    ----------
    loadings_ : frame
        What each feature adds to each column.
    offset_ : array
        The expected row with every feature off. ``mean_`` is that of a row with no labels.
    prior_ : series
        The probability of each feature in a row with no labels.
    error_rates_ : series
        The expected share of each label that is wrong.
    label_rates_ : frame
        The probability of each labelled feature after a "no" and after a "yes".
    groups_, coupling_ : list of lists, frame
        The groups by name, and the prior's log odds ratio for each pair of features.

    Examples
    --------
    >>> import latentry as lt, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> z = rng.random((2000, 3)) < 0.3
    >>> X = z @ rng.normal(0, 2, (3, 12)) + rng.normal(size=(2000, 12))
    >>> fit = lt.BinaryFeatures().fit(X, labels=z ^ (rng.random(z.shape) < 0.2))
    >>> fit.error_rates_.round(1).tolist()
    [0.2, 0.2, 0.2]
    >>> fit.predict(labels=[[1, 0, 1]]).shape
    (1, 12)
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        family: str = "factorized",
        label_noise: str | float = "asymmetric",
        prior: str = "independent",
        groups: Any = None,
        group_size: int = 4,
        rank: int = 2,
        views: Mapping[Any, Any] | None = None,
        noise: str = "shared",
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
        self.n_components = n_components  # type: ignore[assignment]
        self.family = family
        self.label_noise = label_noise
        self.prior = prior
        self.groups = groups
        self.group_size = group_size
        self.rank = rank
        self.views = views
        self.noise = noise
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

    def log_evidence(self, X: Any, per_row: bool = False, **side: Any) -> Any:
        """The exact log-likelihood in nats, by a sum over every ``z`` of at most 20 features."""
        self._check_fitted()
        check_summable(self.n_components_, MOST_SUMMED, "log_evidence")
        values = self._table(X, **side).map(
            partial(_evidence, self._form(), self.params_, self.scaling_)
        )
        return values if per_row else float(values.sum())

    @property
    def offset_(self) -> Array:
        return self.scaling_.restore(self.params_.mean)

    @property
    def mean_(self) -> Array:
        return self.offset_ + self.prior_.to_numpy() @ self.components_

    @property
    def prior_(self) -> pd.Series:
        return pd.Series(
            self._form().unlabelled(self.params_).mean[:, 0], self._component_names(), name="prior"
        )

    @property
    def error_rates_(self) -> pd.Series:
        return pd.Series(self.wrong_, self._component_names()[: self.n_labels_], name="error_rate")

    @property
    def label_rates_(self) -> pd.DataFrame:
        form, own, rates = self._form(), np.eye(self.n_labels_, dtype=bool), {}
        for name, label in {"no": NO, "yes": YES}.items():
            told = Block(np.empty((len(own), 0)), extra=np.where(own, label, np.nan))
            logits = form.marks(self.params_, told).logits(self.params_)
            rates[name] = form.before_data(self.params_, logits).mean.diagonal()[: len(own)]
        return pd.DataFrame(rates, self._component_names()[: self.n_labels_])

    @property
    def groups_(self) -> list[list[Any]]:
        names = self._component_names()
        return [[names[k] for k in group] for group in self.params_.groups]

    @property
    def coupling_(self) -> pd.DataFrame:
        names = self._component_names()
        return pd.DataFrame(self.params_.coupling, names, names)

    @property
    def n_parameters_(self) -> int:
        params, ties = self.params_, self._form().prior.ties(self.params_)
        rates = np.count_nonzero((ties.total(params.counts) > 0) & ties.learned)
        linear = params.loadings.size + len(params.mean) + len(np.unique(self._noise_groups()))
        slopes = np.count_nonzero(np.abs(np.diff(params.label_effects, axis=0)) > 1e-6)
        return int(linear + rates + slopes + np.count_nonzero(params.coupling) // 2)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_choice("prior", self.prior, PRIORS)
        check_choice("noise", self.noise, ("shared", "per_column"))
        if isinstance(self.label_noise, str):
            check_choice("label_noise", self.label_noise, ("asymmetric", "symmetric"))
        else:
            check_number("label_noise", self.label_noise, 0, 0.5)
        check_count("group_size", self.group_size)
        check_summable(self.group_size, LARGEST_GROUP, "a group")
        self._check_family()

    def _check_family(self) -> None:
        """Also after a fit, as another family can be set to compare bounds."""
        check_choice("family", self.family, FAMILIES)
        check_count("rank", self.rank)
        if self.prior == "grouped" and self.family not in ("blocks", "exact"):
            raise ValueError("prior='grouped' needs a q that can follow it: use family='blocks'")
        if self.prior == "grouped" and self.label_noise != "asymmetric":
            raise ValueError("prior='grouped' has no single error rate: leave label_noise unset")
        if self.prior == "regression" and self.label_noise not in ("asymmetric", 0):
            raise ValueError(
                "prior='regression' has no single error rate: label_noise may be 0 or unset"
            )

    def _side_columns(self, X: Any, fitting: bool, labels: Any = None) -> Array | None:  # type: ignore[override]
        values, names = (None, None) if labels is None else as_labels(labels, X)
        if fitting:
            self.label_names_, self.n_labels_ = names, 0 if values is None else values.shape[1]
        elif values is not None:
            values = in_order(values, names, self.label_names_, self.n_labels_)
        return values

    def _component_count(self) -> int:
        check_count("n_components", self.n_components, optional=True)
        count = int(self.n_components or self.n_labels_ or 2)
        if count < self.n_labels_:
            raise ValueError(f"n_components={count} is too few for {self.n_labels_} labels")
        if self.family == "exact":
            check_summable(count, MOST_EXACT, "family='exact'")
        return count

    def _component_names(self) -> list[Any]:
        names = list(self.label_names_ or ())
        spare = (f"z{k}" for k in range(len(names) + 1, len(names) + self.n_components_ + 1))
        return [*names, *(name for name in spare if name not in names)][: self.n_components_]

    @property
    def _width(self) -> int:
        """An eighth of the widest array, as complete rows need none so wide."""
        states = {"exact": 2 ** min(self.n_components_, MOST_EXACT) // 2}.get(self.family, 0)
        return max(self.n_components_**2 // 16, states)

    def _scaling(self, summary: Summary, table: Table) -> Scaling:
        views = self._view_numbers()
        if self.noise == "per_column":
            return Scaling.of(summary).merging_copies(summary, table.rows)
        return Scaling.of(summary, views)

    def _noise_groups(self) -> Array:
        if self.noise == "per_column":
            return np.arange(len(self.scaling_.kept))
        return self._view_groups()

    def _given_groups(self) -> Groups | None:
        if self.groups is None:
            return None
        if isinstance(self.groups, str) or not np.iterable(self.groups):
            raise TypeError(f"groups must be a list of lists of features, not {self.groups!r}")
        named = self.groups if isinstance(self.groups, Mapping) else dict(enumerate(self.groups))
        groups = parts(named, self._component_names(), "group", "feature")
        check_summable(max(map(len, groups), default=0), LARGEST_GROUP, "a group")
        alone = set(range(self.n_components_)).difference(*groups)
        return tuple(sorted([*groups, *((k,) for k in alone)]))

    def _form(self) -> BinaryForm:
        self._check_family()
        if self.family == "exact":
            check_summable(self.n_components_, MOST_EXACT, "family='exact'")
        prior = PRIORS[self.prior](self.label_noise)
        groups = self._given_groups(), self.group_size
        shape = self.n_components_, self._noise_groups()
        return BinaryForm(*shape, self.family, prior, *groups, self.rank, not self.accelerate)

    def _program(self) -> Program:
        from latentry.models.binary import BinaryProgram

        grouped = self.prior == "grouped"
        return BinaryProgram(
            self._noise_groups(), self.label_noise, grouped, self.family, self.rank
        )

    def _svi_start(self, rows: Rows, rng: np.random.Generator) -> Binary:
        """EM's start, blurred: gradients cannot choose among the optima, but must find the top."""
        start = self._form().initialize(rows, rng)
        blur = 1 + 0.3 * rng.standard_normal(start.loadings.shape)
        counts = em.evaluate(self._form(), rows, start).statistics.tally.counts
        return replace(
            start,
            loadings=start.loadings * blur,
            noise=start.noise + 0.05,
            logits=start.logits / 2,
            counts=counts,
        )

    def _finish(self, run: Run, table: Table) -> Binary:
        statistics = (
            run.statistics or em.evaluate(self._form(), self._blocks(table), run.params).statistics
        )
        tally, n_labels = statistics.tally, self.n_labels_
        params, turned = arranged(run.params, tally.rates, self.groups is None)
        self.wrong_ = np.where(turned, 1 - tally.error_rates, tally.error_rates)[:n_labels]
        self._warn_if_unidentified(params)
        return params

    def _warn_if_unidentified(self, params: Binary) -> None:
        names, answers = np.fromiter(self._component_names(), object), params.counts[[NO, YES]]
        labelled = answers.any(axis=0)
        if (ignored := labelled & ~params.heeded).any():
            warn(
                f"label {listing(names[ignored])} says nothing of the data, so it is ignored",
                IdentificationWarning,
            )
        if (constant := answers.max(axis=0) == params.counts.sum(axis=0)).any():
            warn(
                f"label {listing(names[constant])} never varies, so its effect is unknown",
                IdentificationWarning,
            )
        if (exact := params.noise < 2 * NOISE_FLOOR).any():
            columns = np.fromiter(self._labels, object)[self.scaling_.kept][exact]
            warn(
                f"the noise of column {listing(columns)} goes to zero: "
                "the features reproduce it exactly",
                IdentificationWarning,
            )
        elif self.n_samples_ <= max(len(names) + 1, len(params.mean) - 1):
            size = f"{self.n_samples_} rows of {len(params.mean)} columns"
            warn(f"{size} cannot identify {len(names)} features", IdentificationWarning)

    def _latent_covariance(self) -> Array:
        return packed.unpack(self._form().unlabelled(self.params_).covariance[:, 0])


def _evidence(form: BinaryForm, params: Binary, scaling: Scaling, raw: Array) -> Array:
    block = scaling.block(raw)
    return form.log_evidence(params, block) - scaling.log_volume(block.observed)
