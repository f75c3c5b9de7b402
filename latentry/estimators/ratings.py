"""How ratings are fitted, and the attributes that a fit has."""

from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from latentry.core import Array, ConvergenceWarning, IdentificationWarning, Settings, warn
from latentry.data.ids import positions
from latentry.data.ratings import USUAL_NAMES, Ratings, as_ratings
from latentry.estimators.base import Estimator, check_count, check_number
from latentry.estimators.history import History
from latentry.estimators.progress import progress_line
from latentry.inference import recommender
from latentry.inference.closed_form.bilinear import free_entries
from latentry.inference.recommender import Recommender

# The time of an iteration grows as the fourth power of the components that are in use.
MOST_BY_DEFAULT = 48


class FittedRatings(History, Estimator):
    """The fitted state is ``params_`` and ``ratings_``, both in standardised units."""

    n_components: int | None
    max_iter: int
    tol: float
    n_init: int
    accelerate: bool
    progress: bool | None
    random_state: Any

    def fit(
        self, X: Any, y: Any = None, *, user: Any = None, item: Any = None, rating: Any = None
    ) -> Self:
        """Fit to a table with a row for each rating, or to a sparse matrix of users by items.

        ``user``, ``item`` and ``rating`` name the columns, unless they have usual names such as
        ``userId``. ``y`` may hold the ratings instead. A pair that is rated more than once
        counts once, at its mean. In a sparse matrix, a stored zero is a rating.
        """
        check_count("n_components", self.n_components, least=0, optional=True)
        check_count("max_iter", self.max_iter)
        check_number("tol", self.tol)
        check_count("n_init", self.n_init)
        roles = {"user": user, "item": item, "rating": rating}
        users, items, matrix, names = as_ratings(X, y, roles)
        low, high = float(matrix.data.min()), float(matrix.data.max())
        if low == high:
            raise ValueError(
                f"every rating is {low:g}, so there is nothing to model: an absent rating counts "
                "as missing, not as zero"
            )
        center = float(matrix.data.mean())
        scale = (high - low) * float(np.std((matrix.data - center) / (high - low)))
        ends = _end(matrix.data, low, -np.inf), _end(matrix.data, high, np.inf)
        matrix.data = (matrix.data - center) / scale
        most = MOST_BY_DEFAULT if self.n_components is None else int(self.n_components)
        with progress_line(type(self).__name__, self.progress) as show:
            settings = Settings(
                self.max_iter,
                self.tol,
                self.n_init,
                self.accelerate,
                lambda run: show(f"{run.params.rank} components, iteration {len(run.history)}"),
            )
            rng = np.random.default_rng(self.random_state)
            params, run = recommender.fit(matrix, most, settings, rng)
        self._keep(users, items, matrix, params)
        self.center_, self.scale_, self.rating_range_ = center, scale, ends
        self.n_components_ = params.rank if self.n_components is None else most
        self.n_samples_, self.columns_by_role_ = matrix.nnz, names
        self.terms_ = np.array(run.history) - matrix.nnz * np.log(scale) * np.array([1, 0, 0, 1])
        self.converged_, self.n_iter_ = bool(run.converged), len(run.history)
        if not run.converged:
            message = f"{type(self).__name__} had not converged after {self.max_iter} iterations"
            warn(f"{message}; raise max_iter", ConvergenceWarning)
        elif params.rank < self.n_components_:
            warn(
                f"the ratings support {params.rank} of the {most} components; the others are zero",
                IdentificationWarning,
            )
        return self

    @property
    def user_embeddings_(self) -> pd.DataFrame:
        return self._embeddings(0, self.users_)

    @property
    def item_embeddings_(self) -> pd.DataFrame:
        return self._embeddings(1, self.items_)

    @property
    def user_bias_(self) -> pd.Series:
        return pd.Series(self.scale_ * self.params_.user_biases(), self.users_, name="bias")

    @property
    def item_bias_(self) -> pd.Series:
        return pd.Series(self.scale_ * self.params_.T.user_biases(), self.items_, name="bias")

    @property
    def mean_(self) -> float:
        """The average user's rating of the average item."""
        return self.center_ + self.scale_ * float(self.params_.coupling[-1, -1])

    @property
    def noise_variance_(self) -> float:
        return self.scale_**2 * float(self.params_.noise)

    @property
    def n_parameters_(self) -> int:
        """The noise and the priors, less a rotation of each side. Latents are integrated out."""
        rank = self.params_.rank
        return 1 + int(free_entries(self.params_.coupling.shape, rank).sum()) - rank * (rank - 1)

    def __sklearn_is_fitted__(self) -> bool:
        return "params_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _embeddings(self, side: int, ids: pd.Index) -> pd.DataFrame:
        values = np.sqrt(self.scale_) * self.params_.embeddings()[side]
        values = np.pad(values, ((0, 0), (0, self.n_components_ - self.params_.rank)))
        return pd.DataFrame(values, ids, [f"z{j + 1}" for j in range(self.n_components_)])

    def _keep(
        self, users: pd.Index, items: pd.Index, ratings: sparse.csr_array, params: Recommender
    ) -> None:
        self.users_, self.items_, self.params_ = users, items, params
        self.ratings_ = ratings.data, ratings.indices, np.pad(ratings.indptr, (0, 1), "edge")

    def _rated(self) -> sparse.csr_array:
        """With an empty last row, for an unseen user."""
        return sparse.csr_array(self.ratings_, (len(self.users_) + 1, len(self.items_)))

    def _standardised(self, ratings: Array) -> Array:
        return (ratings - self.center_) / self.scale_

    def _read(self, X: Any, y: Any, columns: dict[str, Any]) -> Ratings:
        self._check_fitted()
        if unknown := columns.keys() - USUAL_NAMES.keys():
            raise TypeError(f"unexpected keyword {unknown.pop()!r}; use user, item and rating")
        return as_ratings(X, y, dict.fromkeys(USUAL_NAMES) | columns, self.columns_by_role_)

    def _located(self, X: Any, y: Any, columns: dict[str, Any]) -> tuple[Array, Array, Array]:
        """The user's position, the item's, and the standardised value, for each rating."""
        given = self._read(X, y, columns)
        cells = given.matrix.tocoo()
        users = positions(given.users, self.users_, "user")[cells.row]
        items = positions(given.items, self.items_, "item")[cells.col]
        return users, items, self._standardised(cells.data)


def _end(ratings: Array, extreme: float, open_end: float) -> float:
    """The end of the scale. The extreme of a continuous measure is none: the next may pass it."""
    return extreme if extreme % 0.5 == 0 or np.count_nonzero(ratings == extreme) > 1 else open_end
