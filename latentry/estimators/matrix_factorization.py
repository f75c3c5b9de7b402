"""A recommender for sparse ratings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtri

from latentry.core import Array, Elbo
from latentry.data.ids import as_index, is_one_id, positions
from latentry.data.ratings import as_frame, find_columns
from latentry.estimators.base import check_count, check_number
from latentry.estimators.ratings import FittedRatings
from latentry.inference.closed_form.linear import LOG_2PI
from latentry.inference.recommender import Recommender

if TYPE_CHECKING:
    from latentry.estimators.ratings_case import RatingsCase


class MatrixFactorization(FittedRatings):
    """Predict ratings from a few of them, with nothing to tune. An absent rating is missing.

    A rating is ``mean + user bias + item bias + user embedding @ item embedding + noise``.
    Variational EM gives each user and item a Gaussian posterior, and learns their priors.

    Parameters
    ----------
    n_components : int, optional
        The width of the embeddings; 0 fits biases alone. By default, as many as the ratings
        support, up to 48.
    clip : bool
        Keep predictions and intervals on the ratings' scale. The lowest and the highest rating
        count as its ends if they are whole or half numbers, or were given more than once.
    max_iter : int
    tol : float
        Stop when less than this is left to gain, in nats a rating.
    n_init : int
        Keep the best of this many runs.
    accelerate : bool
        Extrapolate EM's steps.
    progress : bool, optional
        By default, shown for long fits on a terminal.
    random_state : int, Generator or None

    Attributes
    ----------
    users_, items_ : Index
    user_embeddings_, item_embeddings_ : DataFrame
        Posterior means, with the strongest component first.
    user_bias_, item_bias_ : Series
    mean_, noise_variance_ : float
    n_components_ : int
    log_likelihood_ : float
        The ELBO, in nats.
    history_ : DataFrame
    converged_, n_iter_

    Examples
    --------
    >>> import latentry as lt
    >>> import pandas as pd
    >>> frame = pd.DataFrame(
    ...     {"who": list("aabbbccc"), "film": list("xyxyzxyz"), "stars": [4, 2, 5, 2, 4, 4, 1, 4]}
    ... )
    >>> model = lt.MatrixFactorization().fit(frame, user="who", item="film", rating="stars")
    >>> model.recommend("a", 5)["item"].tolist()
    ['z']
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        clip: bool = True,
        max_iter: int = 1000,
        tol: float = 1e-5,
        n_init: int = 1,
        accelerate: bool = True,
        progress: bool | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.clip = clip
        self.max_iter = max_iter
        self.tol = tol
        self.n_init = n_init
        self.accelerate = accelerate
        self.progress = progress
        self.random_state = random_state

    def predict(self, users: Any, items: Any = None, *, return_std: bool = False) -> Any:
        """The expected rating of each pair. An unseen user or item has the prior.

        Either argument may be one id, and ``users`` alone may be a table with both columns.
        ``return_std`` also gives the standard deviation of a new rating.
        """
        pairs, shape = self._pairs(users, items)
        if not return_std:
            return self._rating(self.params_.means(*pairs)).reshape(shape)[()]
        mean, spread = _predictive(self.params_, *pairs)
        return self._rating(mean).reshape(shape)[()], self.scale_ * spread.reshape(shape)[()]

    def predict_interval(
        self, users: Any, items: Any = None, level: float = 0.9
    ) -> tuple[Any, Any]:
        """``(lower, upper)``, which hold each pair's rating with probability ``level``."""
        (users, items), shape = self._pairs(users, items)
        _, lower, upper = self._interval(self.params_, users, items, level)
        return lower.reshape(shape)[()], upper.reshape(shape)[()]

    def recommend(
        self,
        user: Any = None,
        n: int = 10,
        *,
        ratings: Mapping[Any, float] | pd.Series | None = None,
        level: float = 0.9,
    ) -> pd.DataFrame:
        """The ``n`` best items that ``user`` has not rated, with the columns ``item``,
        ``rating``, ``lower`` and ``upper``. An unseen user gets what is best liked in general.

        ``ratings``, by item, are folded in for this call alone, so a visitor needs no id.
        """
        self._check_fitted()
        check_count("n", n)
        if user is not None and not is_one_id(user, self.users_):
            raise TypeError(f"recommend takes one user's id, not a {type(user).__name__}")
        place = np.array([-1]) if user is None else positions([user], self.users_, "user")
        model, rated = self.params_, self._rated()[place]
        if ratings is not None and len(ratings):
            (model, rated), place = self._visitor(rated, ratings), np.array([0])
        return self._best(model, place, rated, n, level)[1]

    def recommend_many(self, users: Any = None, n: int = 10, *, level: float = 0.9) -> pd.DataFrame:
        """`recommend` for each of ``users``, by default all, in a table with a ``user`` column."""
        self._check_fitted()
        check_count("n", n)
        if users is None:
            users = self.users_
        ids = as_index([users] if is_one_id(users, self.users_) else users)
        places = positions(ids, self.users_, "user")
        whose, table = self._best(self.params_, places, self._rated()[places], n, level)
        table.insert(0, "user", ids[whose])
        return table

    def fold_in(self, X: Any, y: Any = None, **columns: Any) -> Self:
        """Take in more ratings, in any form that `fit` takes, without a refit.

        Their users, and any new items, get their posteriors; the rest stays as it was.
        A new rating of a pair replaces the old one.
        """
        given = self._read(X, y, columns)
        users, items = (
            known.append(ids[positions(ids, known, kind) < 0])
            for ids, known, kind in (
                (given.users, self.users_, "user"),
                (given.items, self.items_, "item"),
            )
        )
        cells = given.matrix.tocoo()
        pairs = users.get_indexer(given.users)[cells.row], items.get_indexer(given.items)[cells.col]
        new = sparse.coo_array((self._standardised(cells.data), pairs), (len(users), len(items)))
        ratings = _overwritten(self._rated(), new)
        model, touched = self.params_.padded(*ratings.shape), np.unique(pairs[0])
        model = _updated(model, ratings, touched)
        if len(added := np.arange(len(self.items_), len(items))):
            model = _updated(_updated(model.T, ratings.T.tocsr(), added).T, ratings, touched)
        self._keep(users, items, ratings, model)
        return self

    def score(self, X: Any, y: Any = None, **columns: Any) -> float:
        """The mean log-density of the ratings under their predictions. Higher is better."""
        users, items, values = self._located(X, y, columns)
        mean, spread = _predictive(self.params_, users, items)
        return -float(
            np.mean(((values - mean) / spread) ** 2 + LOG_2PI) / 2
            + np.log(spread * self.scale_).mean()
        )

    def elbo(self, X: Any, y: Any = None, **columns: Any) -> Elbo:
        """T1 of the ratings, T2 and T3 of their users and items, and the sum, in nats."""
        users, items, values = self._located(X, y, columns)
        t1, t2, t3, _ = self.params_.terms(users, items, values)
        return Elbo.of(t1 - len(values) * float(np.log(self.scale_)), t2, t3)

    def model(self, X: Any, y: Any = None, **columns: Any) -> Any:
        """The Pyro model at the fitted values: ``z`` for users, ``w`` for items, and ``x``."""
        from latentry.models import ratings

        return ratings.model(*self._case(X, y, **columns).in_data_units())

    def guide(self, X: Any, y: Any = None, **columns: Any) -> Any:
        """The Pyro guide that goes with `model`."""
        from latentry.models import ratings

        return ratings.guide(*self._case(X, y, **columns).in_data_units())

    def _case(self, X: Any, y: Any = None, **columns: Any) -> RatingsCase:
        from latentry.estimators.ratings_case import RatingsCase

        return RatingsCase(self, *self._located(X, y, columns))

    def _pairs(self, users: Any, items: Any) -> tuple[list[Array], tuple[int, ...]]:
        """The positions of the users and of the items, and the shape of the answer."""
        self._check_fitted()
        if items is None:
            frame = as_frame(users)
            names = find_columns(frame.columns, {"user": None, "item": None}, self.columns_by_role_)
            users, items = frame[names["user"]], frame[names["item"]]
        places = [
            positions([ids], known, kind)[0]
            if is_one_id(ids, known)
            else positions(ids, known, kind)
            for ids, known, kind in ((users, self.users_, "user"), (items, self.items_, "item"))
        ]
        if len({len(at) for at in places if at.ndim}) > 1:
            raise ValueError(f"there are {len(places[0])} users but {len(places[1])} items")
        places = list(np.broadcast_arrays(*places))
        return [at.ravel() for at in places], places[0].shape

    def _visitor(
        self, rated: sparse.csr_array, ratings: Any
    ) -> tuple[Recommender, sparse.csr_array]:
        """A model whose one user has ``rated`` and then ``ratings``; and all of those."""
        if not hasattr(ratings, "items"):
            raise TypeError(f"ratings must map items to numbers, not be a {type(ratings).__name__}")
        frame = pd.DataFrame(list(ratings.items()), columns=["item", "rating"]).assign(user=0)
        given = self._read(frame, None, {role: role for role in frame})
        places = positions(given.items, self.items_, "item")[given.matrix.indices]
        # Each unseen item has the prior, and a column of its own.
        places[places < 0] = len(self.items_) + np.arange((places < 0).sum())
        shape = 1, len(self.items_) + len(places)
        new = sparse.coo_array((self._standardised(given.matrix.data), (0 * places, places)), shape)
        rated = _overwritten(rated, new)
        model = self.params_
        return replace(model, users=model.solved(rated, model.users.known[:, -1:])), rated

    def _best(
        self, model: Recommender, users: Array, rated: sparse.csr_array, n: int, level: float
    ) -> tuple[Array, pd.DataFrame]:
        """For each recommendation, which of ``users`` gets it, and its row of the table."""
        whose, items = model.best(users, rated, n)
        rating, lower, upper = self._interval(model, users[whose], items, level)
        table = {"item": self.items_[items], "rating": rating, "lower": lower, "upper": upper}
        return whose, pd.DataFrame(table)

    def _interval(self, model: Recommender, users: Array, items: Array, level: float) -> Array:
        """The rating and its two limits."""
        check_number("level", level, 1e-9, 1 - 1e-12)
        mean, spread = _predictive(model, users, items)
        return self._rating(mean + np.outer([0, -1, 1], spread) * ndtri((1 + level) / 2))

    def _rating(self, standardised: Array) -> Array:
        ratings = self.center_ + self.scale_ * standardised
        return ratings.clip(*self.rating_range_) if self.clip else ratings


def _predictive(model: Recommender, users: Array, items: Array) -> tuple[Array, Array]:
    mean, variance = model.moments(users, items)
    return mean, np.sqrt(variance + model.noise)


def _updated(model: Recommender, ratings: sparse.csr_array, users: Array) -> Recommender:
    return model.with_users(model.solved(ratings[users], model.users.known[:, users]), users)


def _overwritten(old: sparse.csr_array, new: sparse.coo_array) -> sparse.csr_array:
    """Both, in the shape of ``new``. Sparse arithmetic would lose the entries that are zero."""
    cells, width = old.tocoo(), np.int64(new.shape[1])
    kept = ~np.isin(cells.row * width + cells.col, new.row * width + new.col)
    parts = zip((cells.data, cells.row, cells.col), (new.data, new.row, new.col), strict=True)
    values, rows, columns = (np.concatenate([before[kept], after]) for before, after in parts)
    return sparse.csr_array((values, (rows, columns)), new.shape)
