"""Fitted models side by side on held-out rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.feature_selection import mutual_info_classif, mutual_info_regression
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import silhouette_score
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import check_is_fitted

from latentry.core import Array, DataWarning, listing, warn
from latentry.data.tables import as_table
from latentry.estimators.display import Display

# A target of whole numbers with no more values than this is taken to name classes.
MOST_CLASSES = 20
FOLDS = 5
SILHOUETTE_ROWS = 5000


@dataclass(frozen=True, repr=False)
class Comparison(Display):
    """What `compare` found.

    Attributes
    ----------
    table : frame
        A row for each model. A cell is NaN where the model has no such quantity.
    components : frame or None
        With a target, each component's correlation and mutual information (nats) with it.
    """

    table: pd.DataFrame
    components: pd.DataFrame | None

    def _parts(self) -> list[str | pd.DataFrame]:
        return [self.table] if self.components is None else [self.table, self.components]


def compare(
    fits: Mapping[Any, Any] | Iterable[Any],
    X: Any,
    target: Any = None,
    *,
    task: str | None = None,
    random_state: int = 0,
) -> Comparison:
    """Compare fitted models on rows that none of them was fitted on.

    Parameters
    ----------
    fits : dict or list of fitted estimators
        The keys of a dict name the rows of the result.
    X : array or frame
        Held-out rows.
    target : array of shape (n_rows,), optional
        Classes or numbers that good components should predict.
    task : {"classification", "regression"}, optional
        By default, text, categories and at most 20 whole numbers are classes.

    Returns
    -------
    Comparison
        ``table`` has ``log_likelihood`` (a row; the ELBO where ``score`` is one) with its standard
        error, and the error of reconstructing the observed cells, as ``rmse`` in the data's units
        and ``standardized_rmse``. A target adds the ``silhouette`` of its classes (or quartiles)
        among the scores, and a linear model's cross-validated ``accuracy`` or ``r2`` on them.

    Examples
    --------
    >>> import latentry as lt
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> fits = [lt.PPCA(2).fit(X[::2]), lt.FactorAnalysis(2).fit(X[::2])]
    >>> lt.compare(fits, X[1::2], y[1::2]).table["log_likelihood"].idxmax()
    'FactorAnalysis(2)'
    """
    named = _named(fits)
    values = as_table(X).values
    if values is None:
        raise TypeError("compare takes rows that are in memory; pass a sample of them")
    goal = None if target is None else _Target(target, X, len(values), task, random_state)
    rows, components = {}, {}
    for name, fit in named.items():
        scores = fit.transform(X)
        rows[name] = {"n_components": scores.shape[1], **_held_out(fit, X, scores)}
        if goal is not None:
            overall, each = goal.relate(np.asarray(scores, dtype=float))
            rows[name].update(overall)
            if hasattr(fit, "get_feature_names_out"):
                each.index = fit.get_feature_names_out()
            components[name] = each
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("model")
    return Comparison(table, pd.concat(components, names=["model", "component"]) if goal else None)


def _named(fits: Mapping[Any, Any] | Iterable[Any]) -> dict[Any, Any]:
    if not isinstance(fits, Iterable):
        raise TypeError(
            f"fits must be a list or a dict of fitted models, not {type(fits).__name__}"
        )
    if isinstance(fits, Mapping):
        named = dict(fits)
    else:
        named = {}
        for position, fit in enumerate(fits, 1):
            name = f"{type(fit).__name__}({getattr(fit, 'n_components', None) or ''})"
            named[f"{name} #{position}" if name in named else name] = fit
    if not named:
        raise ValueError("there are no fits to compare")
    for name, fit in named.items():
        check_is_fitted(fit)
        if not hasattr(fit, "transform"):
            raise TypeError(f"{name} gives no scores for rows, so it cannot be compared")
    return named


def _held_out(fit: Any, X: Any, scores: Any) -> dict[str, float]:
    found = dict.fromkeys(
        ["log_likelihood", "log_likelihood_se", "rmse", "standardized_rmse"], np.nan
    )
    if hasattr(fit, "score_samples"):
        each = pd.Series(np.asarray(fit.score_samples(X)))
        found.update(log_likelihood=each.mean(), log_likelihood_se=each.sem())
    if hasattr(fit, "inverse_transform") and getattr(fit, "fit_inverse_transform", True):
        values = pd.DataFrame(as_table(X, getattr(fit, "columns_", None)).values)
        squares = (values - np.asarray(fit.inverse_transform(scores))) ** 2
        variance = values.var(ddof=0)
        found["rmse"] = np.sqrt(squares.mean(axis=None))
        found["standardized_rmse"] = np.sqrt(
            (squares / variance.where(variance > 0)).mean(axis=None)
        )
    return found


class _Target:
    """A checked target, and the measures of how scores relate to it."""

    def __init__(self, target: Any, X: Any, n_rows: int, task: str | None, seed: int) -> None:
        if task not in (None, "classification", "regression"):
            raise ValueError(f"task must be 'classification' or 'regression', not {task!r}")
        if np.shape(target) != (n_rows,):
            raise ValueError(f"the target has shape {np.shape(target)}, but X has {n_rows} rows")
        labelled = isinstance(target, pd.Series) and isinstance(X, pd.DataFrame)
        if labelled and not target.index.equals(X.index):
            raise ValueError("the target's index is not that of X; align them, or pass an array")
        series = pd.Series(target).infer_objects()
        self.known, self.seed = series.notna().to_numpy(), seed
        if not self.known.all():
            rows = listing(series.index[~self.known])
            warn(f"rows {rows} have no target, and count in no measure of it", DataWarning)
        series = series[self.known]
        if series.nunique() < 2 or len(series) < 2 * FOLDS:
            raise ValueError(f"the target needs two different values, and {2 * FOLDS} rows")
        numeric = series.dtype.kind in "fiu"
        few = not numeric or (series.nunique() <= MOST_CLASSES and (series % 1 == 0).all())
        self.is_classes = few if task is None else task == "classification"
        if self.is_classes:
            counts = series.value_counts()
            if (counts == 1).any():
                raise ValueError(
                    f"the classes {listing(counts.index[counts == 1])} have one row each; "
                    "merge them, or pass task='regression' if the target is a quantity"
                )
            self.values = self.groups = series.astype("category").cat.codes.to_numpy()
        elif numeric and np.isfinite(series).all():
            self.values = series.to_numpy(float)
            self.groups = np.digitize(self.values, np.quantile(self.values, [0.25, 0.5, 0.75]))
        else:
            raise ValueError("a target for regression must hold finite numbers")

    def relate(self, scores: Array) -> tuple[dict[str, float], pd.DataFrame]:
        scores, frame = scores[self.known], pd.DataFrame(scores[self.known])
        sizes = np.unique(self.groups, return_counts=True)[1]
        if self.is_classes:
            metric, model, information = (
                "accuracy",
                LogisticRegression(max_iter=1000),
                mutual_info_classif,
            )
            folds = StratifiedKFold(min(FOLDS, sizes.min()), shuffle=True, random_state=self.seed)
        else:
            metric, model, information = "r2", RidgeCV(), mutual_info_regression
            folds = KFold(FOLDS, shuffle=True, random_state=self.seed)
        if self.is_classes and len(sizes) > 2:  # classes have no order: the correlation ratio
            correlation = frame.groupby(self.groups).transform("mean").std() / frame.std()
        else:
            correlation = frame.apply(lambda c: c.cov(pd.Series(self.values))) / frame.std()
            correlation /= self.values.std(ddof=1)
        mutual = information(scores, self.values, random_state=self.seed)
        pipeline = make_pipeline(StandardScaler(), model)
        overall = {
            "silhouette": np.nan,
            metric: cross_val_score(pipeline, scores, self.values, cv=folds, scoring=metric).mean(),
        }
        if len(sizes) > 1:
            overall["silhouette"] = silhouette_score(
                scores, self.groups, sample_size=SILHOUETTE_ROWS, random_state=self.seed
            )
        return overall, pd.DataFrame(
            {"correlation": correlation.fillna(0), "mutual_information": mutual}
        )
