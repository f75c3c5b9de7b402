"""The E-step of a mixture for rows with gaps, compiled.

Every row has its own small matrix to factorise for each of its components, and NumPy spends most
of its time between such matrices. Arrays are indexed in full, as a view costs a reference count.
"""

import numpy as np
from numba import njit

from latentry.core import Array

# What `visit_rows` is to work out.
STATISTICS, MOMENTS, DRAWS = range(3)
# A component with a smaller share of a row is skipped.
NEGLIGIBLE = 3e-3
_TAKEN = 2**31 - 1

# All of fast-math but the assumption that there are no NaNs, which mark the gaps.
_FLAGS = {"reassoc", "contract", "arcp", "nsz", "afn"}
_inlined = njit(inline="always", fastmath=_FLAGS, error_model="numpy")


@_inlined
def _span(start: int, stop: int) -> range:
    """Unsigned, which spares each index the test for counting from the end."""
    return range(np.uint64(start), np.uint64(stop))


@_inlined
def _by_gap_count(rows: Array) -> Array:
    """An order of the rows in which the inner loops keep their length, and so are predicted."""
    n_rows, n_columns = rows.shape
    counts, starts = np.zeros(n_rows, np.uint32), np.zeros(n_columns + 2, np.uint32)
    for i in range(n_rows):
        for d in range(n_columns):
            counts[i] += rows[i, d] != rows[i, d]
        starts[counts[i] + 1] += 1
    for m in range(n_columns):
        starts[m + 1] += starts[m]
    order = np.empty(n_rows, np.uint32)
    for i in range(n_rows):
        order[starts[counts[i]]] = i
        starts[counts[i]] += 1
    return order


@_inlined
def _nearest(
    rows: Array, i: int, centers: Array, distances: Array, keys: Array, chosen: Array
) -> None:
    """The components whose centres, given as (D, C), lie nearest in the observed columns.

    ``keys`` views the float32 ``distances`` as integers, which sort alike. With the component in
    its last byte, the least key is found without a branch.
    """
    for c in range(len(distances)):
        distances[c] = 0.0
    for d in range(rows.shape[1]):
        value = np.float32(rows[i, d])
        if value == value:
            for c in range(len(distances)):
                distances[c] += (value - centers[d, c]) * (value - centers[d, c])
    for c in range(len(keys)):
        keys[c] = keys[c] & ~255 | c
    for t in range(len(chosen)):
        least = np.int32(_TAKEN)
        for c in range(len(keys)):
            least = min(least, keys[c])
        chosen[t] = least & 255
        keys[chosen[t]] = _TAKEN


@_inlined
def _multiply_out(row: Array, products: Array) -> None:
    """The lower half of ``row row'``, so that each quadratic form is one long dot product."""
    start = np.uint64(0)
    for d in range(len(row)):
        value = row[d]
        for e in _span(0, d + 1):
            products[start + e] = value * row[e]
        start += np.uint64(d + 1)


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
            for k in _span(b, a):
                total -= roots[t, a, k] * inverse[b, k]
            inverse[b, a] = total * roots[t, a, a]


@njit(cache=True, nogil=True, fastmath=_FLAGS, error_model="numpy")
def visit_rows(
    task: int,
    rows: Array,
    means: Array,
    centers: Array,
    precisions: Array,
    quadratics: Array,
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
    gaps, chosen = np.empty(n_columns, np.uint32), np.zeros(n_candidates, np.uint32)
    residuals = np.empty((n_candidates, n_columns))
    roots = np.empty((n_candidates, n_columns, n_columns))
    inverse, pull = np.empty((n_columns, n_columns)), np.empty(n_columns)
    row, products = np.ones(n_columns + 1), np.empty(quadratics.shape[1])
    shares, weights = np.empty(n_candidates), np.empty(n_candidates)
    distances = np.empty(len(means), np.float32)
    keys = distances.view(np.int32)
    for i in _by_gap_count(rows):
        m = 0
        for d in range(n_columns):
            gaps[m] = d
            m += rows[i, d] != rows[i, d]
            row[d] = rows[i, d] if rows[i, d] == rows[i, d] else 0.0
        if (m == n_columns) if task == STATISTICS else (m == 0):
            continue
        if dof > 0:
            _nearest(rows, i, centers, distances, keys, chosen)
            _multiply_out(row, products)
        top = -np.inf
        for t in range(n_candidates):
            c = chosen[t]
            for d in range(n_columns):
                residuals[t, d] = row[d] - means[c, d]
            distance = 0.0
            log_det = _factorise(precisions, c, gaps, m, roots, t)
            for a in range(m):
                total = 0.0
                for d in range(n_columns):
                    total -= precisions[c, gaps[a], d] * residuals[t, d]
                for k in range(a):
                    total -= roots[t, a, k] * pull[k]
                pull[a] = total * roots[t, a, a]
                distance -= pull[a] * pull[a]
            for a in range(m - 1, -1, -1):
                value = pull[a] * roots[t, a, a]
                residuals[t, gaps[a]] += value
                for k in range(a):
                    pull[k] -= roots[t, a, k] * value
            shares[t], weights[t] = 0.0, 1.0
            if dof > 0:
                for k in range(len(products)):
                    distance += quadratics[c, k] * products[k]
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
                    for k in _span(a, m):
                        total += inverse[a, k] * first[i, gaps[k]]
                    d = gaps[a]
                    first[i, d] = means[c, d] + residuals[t, d] + total / np.sqrt(weights[t])
                break
            for a in range(m):
                d = gaps[a]
                for b in range(0 if task == STATISTICS else a, a + 1):
                    total = 0.0
                    for k in _span(a, m):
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
