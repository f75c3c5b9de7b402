"""Kernels, and the feature maps that kernel PCA is linear in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import gammaincinv
from sklearn.metrics.pairwise import pairwise_kernels

from latentry.core import Array, stored
from latentry.data.threads import in_parallel

BLOCK_CELLS = 250_000


def bandwidth(X: Array) -> float:
    """The RBF ``gamma`` at which a typical row is one length scale from the centre.

    It is one over the total variance, with the furthest tenth of the rows pulled in.
    """
    squares = sum((column - np.median(column)) ** 2 for column in X.T)
    squares = np.asarray(squares)
    if not squares.any():
        return 1.0
    return float(1 / np.minimum(squares, np.quantile(squares[squares > 0], 0.9)).mean())


@stored("kernel")
@dataclass(frozen=True)
class Kernel:
    """A kernel as scikit-learn names it. ``"precomputed"`` rows are their own kernel values."""

    metric: Any
    settings: dict[str, Any] = field(default_factory=dict)

    def __call__(self, X: Array, Y: Array) -> Array:
        return self.between(self.lifted(X, 0), self.lifted(Y, 1))

    def lifted(self, X: Array, side: int) -> Array:
        """Rows prepared for ``between``, so that an RBF's exponent is one matrix product."""
        if self.metric != "rbf":
            return X
        lifted = np.ones((len(X), X.shape[1] + 2))
        scaled = np.multiply(X, np.sqrt(2 * self.settings["gamma"]), out=lifted[:, 2:])
        lifted[:, side] = np.einsum("ij,ij->i", scaled, scaled) / -2
        return lifted

    def between(self, left: Array, right: Array, out: Array | None = None) -> Array:
        out = np.empty((len(left), len(right))) if out is None else out
        if self.metric == "rbf":
            np.matmul(left, right.T, out=out)
            if left[:, 0].min() < -1e6:  # rounding could then make a distance negative
                np.minimum(out, 0, out=out)
            return np.exp(out, out=out)
        with np.errstate(all="ignore"):
            if self.metric == "poly":
                np.matmul(left * self.settings["gamma"], right.T, out=out)
                out += self.settings["coef0"]
                _raise_to(out, self.settings["degree"])
            else:
                out[:] = pairwise_kernels(left, right, self.metric, **self.settings)
        if not np.isfinite(out).all():
            raise ValueError(f"the kernel {self.metric!r} gives NaN or infinity on these rows")
        return out

    @property
    def surely_definite(self) -> bool:
        if self.metric == "poly":
            return self.settings["coef0"] >= 0 and self.settings["degree"] % 1 == 0
        return self.metric in ("linear", "rbf", "laplacian", "cosine")


def _raise_to(values: Array, degree: float) -> None:
    if degree in range(1, 9):  # several times faster than pow
        base = values.copy()
        for _ in range(int(degree) - 1):
            values *= base
    else:
        values **= degree


@stored("kernel_features")
@dataclass(frozen=True)
class Features:
    """A row's kernel values at ``landmarks``, or its waves at ``frequencies``, or the row itself.

    ``origin`` is taken from the rows first, to keep an offset from costing accuracy.
    """

    kernel: Kernel
    origin: Array
    landmarks: Array | None = None  # (m, D), measured from the origin
    frequencies: Array | None = None  # (D, m / 2)

    @property
    def size(self) -> int:
        if self.frequencies is not None:
            return 2 * self.frequencies.shape[1]
        return len(self.origin if self.landmarks is None else self.landmarks)

    def over_blocks(self, X: Array, function: Callable[[Array], Any]) -> Any:
        """Iterate over ``function`` of the features of each block of rows."""
        right = None if self.landmarks is None else self.kernel.lifted(self.landmarks, 1)

        def visit(rows: Array) -> Any:
            rows = rows - self.origin
            if self.frequencies is not None:
                # Single precision is ten times faster, and far finer than the approximation.
                angles = (rows @ self.frequencies).astype(np.float32)
                rows = np.hstack([np.cos(angles), np.sin(angles)], dtype=float)
                rows /= np.sqrt(angles.shape[1])
            elif right is not None:
                rows = self.kernel.between(self.kernel.lifted(rows, 0), right)
            return function(rows)

        step = max(BLOCK_CELLS // self.size, 1000 if self.size <= 4000 else 64)
        return in_parallel(visit, [X[start : start + step] for start in range(0, len(X), step)])

    def __call__(self, X: Array) -> Array:
        return np.vstack(list(self.over_blocks(X, lambda features: features)))

    def moments(self, X: Array) -> tuple[Array, Array]:
        """The features' mean over the rows, and their scatter about it."""
        rough = self(X[:: len(X) // 100 + 1]).mean(axis=0)

        def sums(features: Array) -> tuple[Array, Array]:
            features -= rough
            return features.sum(axis=0), features.T @ features

        total, scatter = np.zeros(self.size), np.zeros((self.size, self.size))
        for block_total, block_scatter in self.over_blocks(X, sums):
            total += block_total
            scatter += block_scatter
        return rough + total / len(X), scatter - np.outer(total, total) / len(X)


def whitener(gram: Array) -> Array:
    """``W`` such that ``W @ W.T`` is the pseudo-inverse of a kernel matrix."""
    squares, axes = np.linalg.eigh(gram)
    kept = squares > 1e-10 * max(squares[-1], 0)
    return axes[:, kept] / np.sqrt(squares[kept])


def fourier_frequencies(n_columns: int, size: int, gamma: float, rng: np.random.Generator) -> Array:
    """Frequencies for about ``size`` random Fourier features of an RBF kernel.

    Orthogonal directions and stratified lengths keep the Gaussian marginals, at less variance.
    """
    count = -(-size // 2)
    frames = rng.standard_normal((-(-count // n_columns), n_columns, min(n_columns, count)))
    directions = np.hstack(list(np.linalg.qr(frames)[0]))[:, :count]
    quantiles = (rng.permutation(count) + rng.random(count)) / count
    return directions * np.sqrt(4 * gamma * gammaincinv(n_columns / 2, quantiles))
