"""A fitted bilinear model of users by items: fitting it, predicting, and folding in."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from latentry.core import Array, Elbo, Run, Settings, stored
from latentry.data.ratings import RatingBlock, rating_rows
from latentry.data.threads import in_parallel
from latentry.inference import growth
from latentry.inference.closed_form.bilinear import Axes, Gaussians, log_prior
from latentry.inference.closed_form.linear import LOG_2PI
from latentry.inference.closed_form.ratings import RatingsForm

# The numbers in the widest array of a chunk of pairs.
CHUNK_CELLS = 2**18


@stored("recommender")
@dataclass(frozen=True)
class Recommender:
    """In standardised units. Each side ends with its prior, which position -1 therefore gets."""

    coupling: Array
    noise: float
    users: Gaussians
    items: Gaussians

    @property
    def rank(self) -> int:
        return self.users.rank

    @property
    def T(self) -> Recommender:
        """With the two sides swapped."""
        return Recommender(self.coupling.T, self.noise, self.items, self.users)

    def means(self, users: Array, items: Array) -> Array:
        """The expected rating of each pair of positions."""

        def chunk(part: slice) -> Array:
            left, right = self.users.stacked_at(users[part]), self.items.stacked_at(items[part])
            return np.einsum("an,an->n", self.coupling.T @ left, right)

        return np.concatenate(list(in_parallel(chunk, _chunks(len(users), len(self.coupling)))))

    def moments(self, users: Array, items: Array) -> tuple[Array, Array]:
        """`means`, and their variances without the noise."""

        def chunk(part: slice) -> Array:
            left = self.users[users[part]].expected().through(self.coupling.T)
            return np.array(left.dot(self.items[items[part]].expected()))

        mean, square = np.hstack(list(in_parallel(chunk, _chunks(len(users), self.coupling.size))))
        return mean, np.maximum(square - mean**2, 0)

    def best(self, users: Array, rated: sparse.csr_array, n: int) -> tuple[Array, Array]:
        """The ``n`` best items for each user, less those in their row of ``rated``.

        Gives an index into ``users`` and an item, for each, with a user's best first.
        """
        items = -self.items.stacked[:, :-1]
        n = min(n, items.shape[1])

        def chunk(part: slice) -> Array:
            costs = self.users.stacked_at(users[part]).T @ self.coupling @ items
            seen = rated[part, : items.shape[1]].tocoo()
            costs[seen.row, seen.col] = np.inf
            top = np.sort(np.argpartition(costs, n - 1)[:, :n])
            costs = np.take_along_axis(costs, top, axis=1)
            order = np.argsort(costs, kind="stable")
            whose, rank = np.nonzero(np.take_along_axis(costs, order, axis=1) < np.inf)
            return np.array([whose + part.start, top[whose, order[whose, rank]]])

        return tuple(
            np.hstack(list(in_parallel(chunk, _chunks(len(users), items.shape[1] // 8 + 1))))
        )

    def terms(self, users: Array, items: Array, values: Array) -> Elbo:
        """T1 of these ratings; T2 and T3 of the known users and items among them."""
        mean, variance = self.moments(users, items)
        t1 = -np.sum(((values - mean) ** 2 + variance) / self.noise + np.log(self.noise) + LOG_2PI)
        sides = [q[np.unique(at[at >= 0])] for q, at in ((self.users, users), (self.items, items))]
        t2 = sum(log_prior(q.scatter(), self.rank) for q in sides)
        return Elbo.of(float(t1) / 2, t2, sum(q.entropy() for q in sides))

    def embeddings(self) -> tuple[Array, Array]:
        """(n, K) for users and for items, whose products are the interaction."""
        axes = Axes.of(self.coupling, self.rank)
        users, items = axes.left @ self.users.stacked, axes.right @ self.items.stacked
        weights = np.where((items**3).sum(axis=1) < 0, -1, 1) * np.sqrt(axes.strengths)
        return users.T[:-1] * weights, items.T[:-1] * weights

    def user_biases(self) -> Array:
        return (self.coupling[:-1, -1] @ self.users.stacked[:-1])[:-1]

    def solved(self, ratings: sparse.csr_array, known: Array) -> Gaussians:
        """``q`` for users with these rows of ratings, given the items as they are."""
        rated, narrow = np.unique(ratings.indices, return_inverse=True)
        shape = len(known.T), len(rated)
        block = RatingBlock(sparse.csr_array((ratings.data, narrow, ratings.indptr), shape), known)
        items = self.items[np.minimum(rated, self.items.size - 1)]
        sums = items.expected().through(self.coupling).summed(block.values, block.mask)
        return Gaussians.of(sums.posterior(self.noise, known), known)

    def with_users(self, q: Gaussians, places: Array) -> Recommender:
        """A copy in which the users at ``places`` have ``q``."""
        source = np.arange(self.users.size)
        source[places] = self.users.size + np.arange(q.size)
        return replace(self, users=Gaussians.joined([self.users, q])[source])

    def padded(self, n_users: int, n_items: int) -> Recommender:
        """With room for this many. The new ones have the prior."""
        users, items = (
            q if q.size == n + 1 else q[np.minimum(np.arange(n + 1), q.size - 1)]
            for q, n in ((self.users, n_users), (self.items, n_items))
        )
        return replace(self, users=users, items=items)


def fit(
    ratings: sparse.csr_array, most: int, settings: Settings, rng: np.random.Generator
) -> tuple[Recommender, Run]:
    """The best of ``n_init`` runs on standardised ratings, with at most ``most`` components."""
    counts = [np.diff(ratings.indptr), np.bincount(ratings.indices, minlength=ratings.shape[1])]
    active = [np.flatnonzero(count) for count in counts]
    known = [np.ones((1, len(active[0]))), _item_features(counts[1][active[1]])]
    if ratings.shape != tuple(map(len, active)):
        ratings = ratings[active[0]][:, active[1]]
    # The longer side makes the rows, which are worked in blocks and never all held at once.
    row, column = (0, 1) if len(active[0]) >= len(active[1]) else (1, 0)
    rows = rating_rows(ratings.T.tocsr() if row else ratings, known[row])
    form = RatingsForm(most, counts[column][active[column]], known[column], len(known[row]))
    runs = (growth.fit(form, rows, settings, rng) for _ in range(settings.n_init or 1))
    run = max(runs, key=lambda run: run.elbo)
    params = run.params
    parts = rows.sweep(lambda block: [Gaussians.of(form.infer(params, block), block.known)])
    row_q = _everyone(parts, counts[row] > 0, known[row])
    column_q = _everyone([params.columns], counts[column] > 0, known[column])
    model = Recommender(params.coupling, params.noise, row_q, column_q)
    return model.T if row else model, run


def _item_features(counts: Array) -> Array:
    """How often an item was rated says much of how, and by whom, it is liked."""
    logs, ones = np.log(counts), np.ones(len(counts))
    if counts.min() == counts.max():
        return ones[None]
    return np.array([(logs - logs.mean()) / logs.std(), ones])


def _everyone(parts: list[Gaussians], active: Array, known: Array) -> Gaussians:
    """Those without ratings get the prior of the least popular, which also comes last."""
    q = Gaussians.joined([*parts, Gaussians.prior(parts[0].rank, known.min(axis=1)[:, None])])
    return q if active.all() else q[np.append(np.where(active, active.cumsum() - 1, -1), -1)]


def _chunks(n: int, width: int) -> list[slice]:
    size = CHUNK_CELLS // width + 1
    return [slice(start, start + size) for start in range(0, max(n, 1), size)]
