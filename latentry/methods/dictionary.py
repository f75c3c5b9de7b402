"""A quick dictionary under the lasso, from which sparse coding starts.

It learns more atoms than are asked for and drops the least used as it goes. The spare atoms find
what would otherwise be missed when two atoms settle on one direction.
"""

import numpy as np

from latentry.core import Array
from latentry.data.devices import namespace

SPARE = 0.5
STEPS = 60
ROWS_PER_ATOM = 8
LASSO_STEPS = 16
# The lasso's threshold, in standard deviations of a column.
THRESHOLD = 0.55


def lasso(atoms: Array, rows: Array, mask: Array | None, threshold: Array, steps: int) -> Array:
    """(n, K) codes for (K, D) atoms of unit length, by accelerated proximal gradient steps."""
    xp = namespace(rows)
    rate = 1 / xp.linalg.eigvalsh(atoms.T @ atoms)[-1]
    back, reach = atoms.T * rate, threshold * rate
    codes = ahead = xp.zeros((len(rows), len(atoms)), dtype=rows.dtype, device=rows.device)
    for step in range(steps):
        residual = rows - ahead @ atoms
        moved = (residual if mask is None else residual * mask) @ back
        moved += ahead
        moved -= xp.clip(moved, -reach, reach)
        ahead = moved - codes
        ahead *= step / (step + 3)
        ahead += moved
        codes = moved
    return codes


def learn(rows: Array, mask: Array | None, k: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """(K, D) atoms of unit length and an offset, for standardised rows with zeros in any gaps."""
    n, n_columns = rows.shape
    rows, offset = rows.astype(np.float32), np.zeros(n_columns, np.float32)
    mask = None if mask is None else mask.astype(np.float32)
    most = k + int(np.ceil(SPARE * k))
    atoms = _unit(
        rows[rng.integers(n, size=most)] + 0.1 * rng.standard_normal((most, n_columns), "f")
    )
    size, use = min(n, max(256, ROWS_PER_ATOM * k)), np.zeros(most)
    for keep in np.interp(np.linspace(0, 1, STEPS), (0.4, 0.85), (most, k)).round().astype(int):
        chosen = rng.choice(n, size, replace=False)
        batch, seen = rows[chosen] - offset, None if mask is None else mask[chosen]
        codes = lasso(atoms, batch, seen, np.float32(THRESHOLD), LASSO_STEPS)
        residual = (batch - codes @ atoms) * (1 if seen is None else seen)
        gram = codes.T @ codes
        use = 0.7 * use + gram.diagonal()
        gram[np.diag_indices_from(gram)] += 0.05 * gram.diagonal().mean() + 1e-6
        atoms = _unit(atoms + np.linalg.solve(gram, codes.T @ residual))
        offset += 0.5 * residual.mean(axis=0)
        while len(atoms) > keep:
            atoms, use = _without_cheapest(atoms, use)
    return atoms.astype(np.float64), offset.astype(np.float64)


def _without_cheapest(atoms: Array, use: Array) -> tuple[Array, Array]:
    """Merge into its nearest neighbour the atom whose loss would cost least."""
    cosines = atoms @ atoms.T - np.eye(len(atoms), dtype=atoms.dtype)
    nearest = np.abs(cosines).argmax(axis=1)
    cosine = cosines[np.arange(len(atoms)), nearest]
    dropped = (use * (1 - cosine**2)).argmin()
    use = use.copy()
    use[nearest[dropped]] += use[dropped] * cosine[dropped] ** 2
    return np.delete(atoms, dropped, axis=0), np.delete(use, dropped)


def _unit(atoms: Array) -> Array:
    return atoms / np.maximum(np.linalg.norm(atoms, axis=1, keepdims=True), 1e-12)
