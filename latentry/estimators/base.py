"""What every estimator shares: checked input, columns matched by name, and ``save``."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError

from latentry.core import Array
from latentry.data.limits import require_memory
from latentry.data.tables import TOO_LARGE, Table, as_table, too_large


class Estimator(BaseEstimator):
    # The model to use instead where cells are missing; None if this one takes them.
    _for_missing: str | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to one file, which `latentry.load` reads."""
        from latentry.estimators.storage import save

        self._check_fitted()
        save(self, path)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self._for_missing is None
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "n_features_in_" in vars(self)

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet: call fit first")

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """A fit that fails must not leave half of one model and half of another."""
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def _note_columns(self, table: Table) -> None:
        """Call this once a fit has succeeded: it marks the estimator as fitted."""
        self.n_features_in_, self.columns_ = table.n_columns, table.names
        self.__dict__.pop("feature_names_in_", None)
        if table.names is not None and all(isinstance(name, str) for name in table.names):
            self.feature_names_in_ = np.array(table.names, dtype=object)

    def _new_rows(self, X: Any, **options: Any) -> Table:
        """``X`` with the columns of the fit, in their order. The options are `as_table`'s."""
        self._check_fitted()
        table = as_table(X, self.columns_, **options)
        if table.n_columns != self.n_features_in_:
            raise ValueError(
                f"X has {table.n_columns} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input"
            )
        return table

    def _refuse_missing(self, table: Table) -> None:
        table.refuse(np.isnan, self._missing_message())

    def _missing_message(self) -> str:
        return f"{type(self).__name__} takes no missing cells; use {self._for_missing}"

    def _dense(self, table: Table) -> Array:
        """All rows as checked float64, for a method that needs them at once. Do not write to it."""
        job, way_out = f"{type(self).__name__}, which holds all rows,", "take a sample of them"
        require_memory(2 * table.rows.n_rows * table.n_columns, job, way_out)
        values = np.asarray(table.rows.sample(table.rows.n_rows)[:, : table.n_columns], np.float64)
        if not np.isfinite(np.einsum("nd,nd->", values, values)):
            table.refuse(too_large, TOO_LARGE)
            if self._for_missing is not None:
                self._refuse_missing(table)
        return values

    @property
    def _labels(self) -> list[Any]:
        """The fitted columns' names, or their positions."""
        return self.columns_ or list(range(self.n_features_in_))


class Transformer(TransformerMixin, Estimator):
    """An estimator whose ``transform`` gives a column for each of ``n_components_``."""

    _component_prefix = "z"
    n_components_: int

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """The components' names."""
        self._check_fitted()
        if input_features is not None:
            if len(input_features) != self.n_features_in_:
                raise ValueError(
                    f"input_features should have length equal to {self.n_features_in_}"
                )
            if list(input_features) != list(getattr(self, "feature_names_in_", input_features)):
                raise ValueError("input_features is not equal to feature_names_in_")
        return np.array(self._component_names(), dtype=object)

    def _component_names(self) -> list[Any]:
        return [f"{self._component_prefix}{j + 1}" for j in range(self.n_components_)]

    def _scores_in(self, Z: Any) -> Array:
        """The argument of ``inverse_transform``, checked and matched by name if it has ours."""
        self._check_fitted()
        names = self._component_names()
        table = as_table(Z, names if set(getattr(Z, "columns", ())) == set(names) else None)
        if table.n_columns != self.n_components_:
            raise ValueError(f"expected {self.n_components_} scores a row, not {table.n_columns}")
        table.refuse(lambda raw: ~np.isfinite(raw), "scores must be finite")
        return self._dense(table)


def check_count(name: str, value: Any, least: int = 1, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def check_number(name: str, value: Any, least: float = 0, most: float = np.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not least <= float(value) <= most:
        raise ValueError(f"{name} must lie between {least:g} and {most:g}, not {value}")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if not any(
        value is choice or (isinstance(value, str) and value == choice) for choice in choices
    ):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
