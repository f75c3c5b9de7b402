"""What factor analysis, PPCA and PCA report about their rotated loadings."""

import copy
from abc import abstractmethod
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from latentry.core import Array, listing
from latentry.data.threads import single_threaded
from latentry.estimators.base import Transformer
from latentry.methods.rotation import Rotation, factor_correlation


class Rotated(Transformer):
    """The fitted parameters stay unrotated; ``rotation_matrix_`` turns what is reported."""

    rotation: str | Rotation | None
    random_state: Any
    _rotation: Rotation | None = None

    @abstractmethod
    def _unrotated(self) -> tuple[Array, Array]:
        """Unrotated standardised loadings for each column, and the columns that were modelled."""

    def rotate(self, rotation: str | Rotation | None) -> Self:
        """A copy of this fit under another rotation, without fitting again."""
        self._check_fitted()
        turned = copy.copy(self)
        turned.rotation = rotation
        turned._solve_rotation()
        return turned

    @property
    def standardized_loadings_(self) -> pd.DataFrame:
        """The pattern: the loadings over each column's standard deviation."""
        return self._table_of(self._turned(self._unrotated()[0]))

    @property
    def structure_(self) -> pd.DataFrame:
        """Each column's correlation with each factor. It is the pattern, unless they correlate."""
        return self._table_of(self._turned_scores(self._unrotated()[0]))

    @property
    def factor_correlation_(self) -> pd.DataFrame:
        names = self._component_names()
        oblique = self._rotation is not None and self._rotation.is_oblique
        matrix = factor_correlation(self.rotation_matrix_) if oblique else np.eye(len(names))
        return pd.DataFrame(matrix, names, names)

    @property
    def communalities_(self) -> pd.Series:
        """The share of each column's variance that the factors explain, under any rotation."""
        return pd.Series((self._unrotated()[0] ** 2).sum(axis=1), self._labels, name="communality")

    @property
    def uniquenesses_(self) -> pd.Series:
        """The share of each column's variance that is left; one for a constant column."""
        return (1 - self.communalities_).rename("uniqueness")

    @property
    def factor_variance_(self) -> pd.DataFrame:
        """The standardised variance that each factor accounts for, and its share of the total."""
        squares = (self.standardized_loadings_ * self.structure_).sum()
        share = squares / len(self._labels)
        table = {"ss_loadings": squares, "proportion": share, "cumulative": share.cumsum()}
        return pd.DataFrame(table).T

    @property
    def rotation_matrix_(self) -> Array:
        """The pattern is the unrotated loadings times this."""
        return np.eye(self.n_components_) if self._rotation is None else self._matrix

    def _turned(self, loadings: Array) -> Array:
        return loadings if self._rotation is None else loadings @ self._matrix

    def _turned_scores(self, scores: Array) -> Array:
        """From unrotated scores whose latents have unit variance."""
        return scores if self._rotation is None else scores @ np.linalg.inv(self._matrix).T

    def _table_of(self, values: Array) -> pd.DataFrame:
        return pd.DataFrame(values, self._labels, self._component_names())

    def _check_rotation(self) -> None:
        if self.rotation is not None:
            Rotation.of(self.rotation)

    def _solve_rotation(self) -> None:
        """Set ``_matrix``, and ``_rotation`` with any target cut to the modelled columns."""
        self._rotation = None
        if self.rotation is None:
            return
        rotation, (loadings, kept) = Rotation.of(self.rotation), self._unrotated()
        if rotation.target is not None:
            rotation = replace(rotation, target=self._aligned(rotation.target)[kept])
        with single_threaded():
            self._matrix = rotation.solve(loadings[kept], self.random_state)
        self._rotation = rotation

    def _aligned(self, target: Any) -> Array:
        """A target with its rows in the order of the columns, by name where both have names."""
        shape = (len(self._labels), self.n_components_)
        if np.shape(target) != shape:
            raise ValueError(f"the target has shape {np.shape(target)}; the loadings have {shape}")
        if not isinstance(target, pd.DataFrame):
            return np.asarray(target, dtype=float)
        if self.columns_ is not None and not isinstance(target.index, pd.RangeIndex):
            if absent := [name for name in self.columns_ if name not in target.index]:
                raise ValueError(f"the target has no row for column {listing(absent)}")
            target = target.loc[self.columns_]
        return target.to_numpy(float, na_value=np.nan)
