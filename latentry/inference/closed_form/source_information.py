"""Fisher's information about the parameters of noisy ICA, which sets the scale for NUTS."""

import numpy as np

from latentry.core import Array, Block
from latentry.inference.closed_form import linear, packed
from latentry.inference.closed_form.sources import Independent, Sources

PIECE = 1000
ROWS_PER_NUMBER = 6


def information(
    form: Independent, params: Sources, data: Block, groups: Array, rng: np.random.Generator
) -> Array:
    """Of each column's loadings and mean, then each group's noise, in as many rows as ``data``.

    It is the covariance of the scores of simulated rows, as the real ones may be too few.
    """
    n_rows, n_columns = data.values.shape
    size = params.loadings.size + n_columns + groups.max() + 1
    pieces, total = 2 + ROWS_PER_NUMBER * size // PIECE, np.zeros((size, size))
    for _ in range(pieces):
        seen = np.ones((PIECE, n_columns), bool)
        if data.observed is not None:
            seen = data.observed[rng.integers(n_rows, size=PIECE)]
        values = params.prior.draw(PIECE, rng) @ params.loadings.T + params.mean
        values += rng.standard_normal(values.shape) * np.sqrt(params.noise)
        q = form.infer(params, Block(values * seen, seen))

        residual, weight = values - linear.predicted_mean(params, q), seen / params.noise
        by_weights = residual[:, :, None] * np.vstack([q.mean, np.ones(PIECE)]).T[:, None]
        by_weights[..., :-1] -= params.loadings @ packed.unpack(q.covariance).T
        squares = residual**2 + packed.quadratic_forms(params.loadings, q.covariance)
        by_noise = (weight * (squares / params.noise - 1) / 2) @ np.eye(groups.max() + 1)[groups]
        scores = np.hstack([(by_weights * weight[:, :, None]).reshape(PIECE, -1), by_noise])
        total += scores.T @ scores
    return total * (n_rows / (pieces * PIECE))
