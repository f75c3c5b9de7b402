"""From answers to numbers: an offset, plus an effect for each yes."""

from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import RidgeCV

from latentry.core import Array, stored

PENALTIES = (0.1, 1.0, 3.0, 10.0, 30.0)


@stored("Readout")
@dataclass(frozen=True)
class Readout:
    """What `BinaryFeatures` predicts from labels alone has this form too.

    It is fitted directly because a latent feature can drift from its question to a stronger
    pattern in the numbers, and then predicts little from the answer.
    """

    offset: Array
    effects: Array  # (questions, columns)
    rates: Array  # the share of yes, which stands in for a missing answer

    def filled(self, labels: Array) -> Array:
        return np.where(np.isnan(labels), self.rates, labels)

    def predict(self, labels: Array) -> Array:
        return self.offset + self.filled(labels) @ self.effects


class Numbers:
    """The rows to predict, standardised so that each column's error counts alike."""

    def __init__(self, values: Array) -> None:
        self.mean, spread = np.nanmean(values, axis=0), np.nanstd(values, axis=0)
        varies = np.nanmax(values, axis=0) > np.nanmin(values, axis=0)
        self.scale = np.where(varies, spread, 1)
        self.values = (values - self.mean) / self.scale
        patterns, kinds = np.unique(~np.isnan(values), axis=1, return_inverse=True)
        self._parts = [
            (np.flatnonzero(seen), np.flatnonzero(kinds.ravel() == kind))
            for kind, seen in enumerate(patterns.T)
        ]

    def fit(self, labels: Array) -> tuple[Readout, Array]:
        """Ridge regression, and each row's squared error when it is left out of the fit."""
        rates = np.nansum(labels, axis=0) / np.maximum(np.isfinite(labels).sum(axis=0), 1)
        n_rows, n_columns = self.values.shape
        readout = Readout(self.mean.copy(), np.zeros((len(rates), n_columns)), rates)
        answers, errors = readout.filled(labels), np.zeros(n_rows)
        for rows, columns in self._parts:
            if len(rows) < 3:
                continue
            # The column of zeros lets the same code fit the mean where there is no question.
            inputs = np.c_[answers[rows], np.zeros(len(rows))]
            ridge = RidgeCV(PENALTIES, store_cv_results=True)
            ridge.fit(inputs, self.values[np.ix_(rows, columns)])
            squares = ridge.cv_results_.reshape(len(rows), len(columns), -1)
            errors[rows] += squares[..., PENALTIES.index(ridge.alpha_)].sum(axis=1)
            slopes = ridge.coef_.reshape(len(columns), -1)[:, :-1].T
            readout.effects[:, columns] = slopes * self.scale[columns]
            readout.offset[columns] += ridge.intercept_ * self.scale[columns]
        return readout, errors

    def residuals(self, labels: Array) -> Array:
        """What the answers leave unexplained, standardised; zero in a missing cell."""
        predicted = (self.fit(labels)[0].predict(labels) - self.mean) / self.scale
        return np.nan_to_num(self.values - predicted)
