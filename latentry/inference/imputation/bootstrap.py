"""Samples of rows to refit to, so that each imputed copy has parameters of its own.

A model keeps none of its training rows. Given them again it resamples them; given others, it
draws as many rows of its own.
"""

from typing import Any

import numpy as np

from latentry.core import Array
from latentry.data.scaling import Scaling

# Past this many rows, the parameters' uncertainty no longer shows in a draw.
MOST_SIMULATED = 50_000


def standardised(scaling: Scaling, raw: Array) -> Array:
    """The modelled columns, with NaN in their gaps."""
    block = scaling.block(raw)
    return (
        block.values if block.observed is None else np.where(block.observed, block.values, np.nan)
    )


def were_fitted(rows: Array, n_samples: int) -> bool:
    """Whether standardised rows are those of the fit, which alone have means of zero."""
    counts = (rows == rows).sum(axis=0)
    centred = np.abs(np.nansum(rows, axis=0)) < 1e-5 * counts
    return len(rows) == n_samples and bool(centred.all())


def resample(observed: Array, rng: np.random.Generator) -> Array:
    """Rows drawn with replacement. A column that they would leave bare gets its own rows back."""
    chosen = rng.integers(len(observed), size=len(observed))
    bare = np.bincount(chosen, minlength=len(observed)).astype(np.float32) @ observed < 3
    return np.append(chosen, np.flatnonzero(observed[:, bare].any(axis=1)))


def streams(m: int, *seeds: Any) -> list[np.random.Generator]:
    """Independent generators, from the first seed that is given."""
    seed = next((seed for seed in seeds if seed is not None), None)
    return np.random.default_rng(np.random.default_rng(seed).integers(2**63)).spawn(m)
