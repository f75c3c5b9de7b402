"""Which models a table of a given shape can support, and which of its cells judge them."""

from dataclasses import dataclass

import numpy as np

from latentry.core import Array

# A full-rank model costs a row the square of its width and the cube of its gaps.
MOST_COLUMNS, MOST_GAPS = 256, 64
# Mixtures need fewer steps where rows are many, and fewer candidates where rows are long.
MANY_CELLS, LARGE_WORK = 10_000, 1e7
TRIAL_ROWS = 8000
HIDDEN_SHARE = 0.07
FEWEST_HIDDEN, ENOUGH_HIDDEN, ENOUGH_A_COLUMN = 700, 4000, 100


@dataclass(frozen=True)
class Plan:
    full_rank: bool
    n_factors: int  # of the low-rank model, before it prunes them; 0 for no such model
    mixtures: list[tuple[int, int]]  # components, and how many of them weigh each row
    mixture_steps: int
    n_folds: int

    @classmethod
    def of(cls, rows: Array) -> Plan:
        (n_rows, n_columns), n_observed = rows.shape, int(np.count_nonzero(rows == rows))
        share = n_observed / rows.size
        pairs = n_rows * share**2  # rows that observe both of two columns
        affordable = n_columns <= MOST_COLUMNS and n_columns * (1 - share) <= MOST_GAPS
        full_rank = n_columns < 3 or (affordable and pairs > 0.8 * n_columns)
        low_rank = not full_rank or (n_columns >= 6 and pairs < 5 * n_columns)
        most_factors = min(n_columns - 1, n_rows // 2, int(n_columns * share) + 1)
        n_factors = low_rank * max(min(most_factors, 20 if full_rank else 40), 1)
        large = n_rows * n_columns**2 > LARGE_WORK
        coarse = int(min(1.2 * n_rows ** (1 / 3), n_rows / 4))
        fine = int(min(2 * n_rows**0.5, n_rows / 3, 128, max(1200 / n_columns, coarse)))
        sizes = [fine] * 2 if large else [coarse, coarse, fine, fine]
        many = rows.size > MANY_CELLS
        mixtures = [(size, min(size, 4 - many - large)) for size in sizes if size > 1]
        n_folds = int(
            np.clip(round(FEWEST_HIDDEN / (HIDDEN_SHARE * n_observed)), 1, 1 if many else 6)
        )
        return cls(full_rank, n_factors, mixtures * full_rank, 2 - many, n_folds)


def trial_rows(rows: Array, rng: np.random.Generator) -> Array | slice:
    """Enough rows to compare models on: of a long table, a sample that does each column justice."""
    enough = max(TRIAL_ROWS, 100 * rows.shape[1])
    if len(rows) <= enough:
        return slice(None)
    observed = rows == rows
    chances = np.full(len(rows), enough / len(rows))
    counts = observed.sum(axis=0)
    for j in np.flatnonzero(counts * chances[0] < enough / 10):
        np.maximum(chances, observed[:, j] * (enough / 10 / counts[j]), out=chances)
    return np.flatnonzero(rng.random(len(rows)) < chances)


def hidden_cells(rows: Array, n_folds: int, rng: np.random.Generator) -> list[Array]:
    """Disjoint sets of observed cells, as flat positions. Sparse columns keep all of theirs."""
    observed = rows == rows
    cells = np.flatnonzero(observed & (observed.sum(axis=0) > 4))
    enough = max(ENOUGH_HIDDEN, ENOUGH_A_COLUMN * rows.shape[1], len(cells) // 50)
    size = min(int(HIDDEN_SHARE * len(cells)), enough)
    return list(np.sort(rng.choice(cells, (n_folds, size), replace=False)))
