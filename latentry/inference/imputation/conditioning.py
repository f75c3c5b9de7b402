"""The E-step of a mixture for rows with gaps, compiled.

Every row has its own small matrix to factorise for each of its components, and NumPy spends most
of its time between such matrices. Arrays are indexed in full, as a view costs a reference count.
"""

from __future__ import annotations

import numpy as np
from numba import njit

from latentry.core import Array

# What `visit_rows` is to work out.
STATISTICS, MOMENTS, DRAWS = range(3)
# A component with a smaller share of a row is skipped.
NEGLIGIBLE = 3e-3

# All of fast-math but the assumption that there are no NaNs, which mark the gaps.
_FLAGS = {"reassoc", "contract", "arcp", "nsz", "afn"}
_inlined = njit(inline="always", fastmath=_FLAGS, error_model="numpy")


@_inlined
def _nearest(rows: Array, i: int, centers: Array, distances: Array, chosen: Array) -> None:
    """The components whose centres, given as (D, C), lie nearest in the observed columns."""
    for c in range(len(distances)):
        distances[c] = 0.0
    for d in range(rows.shape[1]):
        value = rows[i, d]
        if value == value:
            for c in range(len(distances)):
                distances[c] += (value - centers[d, c]) ** 2
    for t in range(len(chosen)):
        best, least = 0, np.inf
        for c in range(len(distances)):
            if distances[c] < least:
                best, least = c, distances[c]
        chosen[t], distances[best] = best, np.inf


@_inlined
def _factorise(precisions: Array, c: int, gaps: Array, m: int, roots: Array, t: int) -> float:
    """Cholesky's factor of the gaps' precision, with its diagonal inverted, and its log-det."""
    log_det, product = 0.0, 1.0
    for a in range(m):
        for b in range(a + 1):
            rest = precisions[c, gaps[a], gaps[b]]
            for k in range(b):
                rest -= roots[t, a, k] * roots[t, b, k]
            roots[t, a, b] = rest * roots[t, b, b] if b < a else 1 / np.sqrt(rest)
        product *= roots[t, a, a]
        if a % 16 == 15 or a == m - 1:  # one logarithm for many pivots, too few to underflow
            log_det, product = log_det - np.log(product), 1.0
    return log_det


@_inlined
def _invert(roots: Array, t: int, m: int, inverse: Array) -> None:
    """The upper triangle ``U`` for which the gaps' covariance is ``U U'``."""
    for b in range(m):
        inverse[b, b] = roots[t, b, b]
        for a in range(b + 1, m):
            total = 0.0
            for k in range(b, a):
                total -= roots[t, a, k] * inverse[b, k]
            inverse[b, a] = total * roots[t, a, a]


@njit(cache=True, nogil=True, fastmath=_FLAGS, error_model="numpy")
def visit_rows(
    task: int,
    rows: Array,
    means: Array,
    centers: Array,
    precisions: Array,
    offsets: Array,
    dof: float,
    n_candidates: int,
    first: Array,
    second: Array,
    scatters: Array,
) -> None:
    """Condition each row's nearest components on its observed cells. ``dof=0`` is Gaussian.

    STATISTICS adds, by component, the share of rows and their weight to ``first`` (C, 2), the
    weighted residuals to ``second`` (C, D), and their products to the lower half of ``scatters``.
    MOMENTS adds each gap's mean to ``first`` and its mean square to ``second``, both (n, D).
    DRAWS turns standard normals in ``first`` into draws, given a uniform a row in ``second``.
    """
    n_columns = rows.shape[1]
    gaps, chosen = np.empty(n_columns, np.int64), np.empty(n_candidates, np.int64)
    residuals = np.empty((n_candidates, n_columns))
    roots = np.empty((n_candidates, n_columns, n_columns))
    inverse, pull = np.empty((n_columns, n_columns)), np.empty(n_columns)
    shares, weights = np.empty(n_candidates), np.empty(n_candidates)
    distances = np.empty(len(means))
    for i in range(len(rows)):
        m = 0
        for d in range(n_columns):
            gaps[m] = d
            m += rows[i, d] != rows[i, d]
        if (m == n_columns) if task == STATISTICS else (m == 0):
            continue
        _nearest(rows, i, centers, distances, chosen)
        top = -np.inf
        for t in range(n_candidates):
            c = chosen[t]
            for d in range(n_columns):
                residuals[t, d] = rows[i, d] - means[c, d]
            for a in range(m):
                residuals[t, gaps[a]] = 0.0
            log_det = _factorise(precisions, c, gaps, m, roots, t)
            for a in range(m):
                total = 0.0
                for d in range(n_columns):
                    total -= precisions[c, gaps[a], d] * residuals[t, d]
                for k in range(a):
                    total -= roots[t, a, k] * pull[k]
                pull[a] = total * roots[t, a, a]
            for a in range(m - 1, -1, -1):
                value = pull[a] * roots[t, a, a]
                residuals[t, gaps[a]] = value
                for k in range(a):
                    pull[k] -= roots[t, a, k] * value
            shares[t], weights[t] = 0.0, 1.0
            if dof > 0:
                distance = 0.0
                for d in range(n_columns):
                    total = 0.0
                    for e in range(n_columns):
                        total += precisions[c, d, e] * residuals[t, e]
                    distance += total * residuals[t, d]
                power, spread = dof + n_columns - m, dof + max(distance, 0.0)
                shares[t] = offsets[c] - log_det - power / 2 * np.log(spread)
                weights[t] = power / spread
            top = max(top, shares[t])
        whole = 0.0
        for t in range(n_candidates):
            share = np.exp(shares[t] - top)
            shares[t] = share if share > NEGLIGIBLE else 0.0
            whole += shares[t]
        passed = 0.0
        for t in range(n_candidates):
            c, share = chosen[t], shares[t] / whole
            passed += share
            if share == 0 or (task == DRAWS and passed < second[i, 0] - 1e-12):
                continue
            _invert(roots, t, m, inverse)
            if task == DRAWS:
                for a in range(m):
                    total = 0.0
                    for k in range(a, m):
                        total += inverse[a, k] * first[i, gaps[k]]
                    d = gaps[a]
                    first[i, d] = means[c, d] + residuals[t, d] + total / np.sqrt(weights[t])
                break
            for a in range(m):
                d = gaps[a]
                for b in range(0 if task == STATISTICS else a, a + 1):
                    total = 0.0
                    for k in range(a, m):
                        total += inverse[a, k] * inverse[b, k]
                    if task == STATISTICS:
                        scatters[c, d, gaps[b]] += share * total
                    else:
                        value = means[c, d] + residuals[t, d]
                        first[i, d] += share * value
                        second[i, d] += share * (value * value + total / weights[t])
            if task == STATISTICS:
                first[c, 0] += share
                first[c, 1] += share * weights[t]
                for d in range(n_columns):
                    value = share * weights[t] * residuals[t, d]
                    second[c, d] += value
                    for e in range(d + 1):
                        scatters[c, d, e] += value * residuals[t, e]
