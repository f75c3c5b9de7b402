"""The Gaussian algebra of ``rating = u' B v + noise``.

``u`` belongs to the rating's row and ``v`` to its column. Each stacks K factors, one more latent
for a bias, any known features, and a 1. The latents have a standard prior, so the coupling ``B``
holds all that is learned. The two sides are alike, and each function serves both.
As everywhere, the batch index is last and covariances are `packed`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentry.core import Additive, Array, stored
from latentry.inference.closed_form import packed
from latentry.inference.closed_form.linear import LOG_2PI, Normal


@stored("gaussians")
@dataclass(frozen=True)
class Gaussians:
    """``q`` for each user or for each item."""

    mean: Array  # (K + 1, n)
    covariance: Array  # packed
    known: Array  # (E, n): the features, then a row of ones

    @classmethod
    def of(cls, q: Normal, known: Array) -> Gaussians:
        return cls(q.mean, q.covariance, known)

    @classmethod
    def prior(cls, rank: int, known: Array) -> Gaussians:
        ones = np.ones(known.shape[1])
        return cls(
            np.zeros((rank + 1, len(ones))), np.outer(packed.pack(np.eye(rank + 1)), ones), known
        )

    @classmethod
    def joined(cls, parts: Sequence[Gaussians]) -> Gaussians:
        return cls(
            *map(np.hstack, zip(*((q.mean, q.covariance, q.known) for q in parts), strict=True))
        )

    def __getitem__(self, which: Array) -> Gaussians:
        return Gaussians(self.mean[:, which], self.covariance[:, which], self.known[:, which])

    @property
    def rank(self) -> int:
        return len(self.mean) - 1

    @property
    def size(self) -> int:
        return self.mean.shape[1]

    @property
    def stacked(self) -> Array:
        """The mean of ``u``."""
        return np.concatenate([self.mean, self.known])

    def stacked_at(self, which: Array) -> Array:
        return np.concatenate([self.mean[:, which], self.known[:, which]])

    def expected(self) -> Expected:
        stacked = self.stacked
        second = packed.outer(stacked)
        second[: len(self.covariance)] += self.covariance
        return Expected(stacked, second)

    def scatter(self) -> Array:
        """The sum of ``u u'`` over the batch."""
        stacked, size = self.stacked, len(self.mean)
        sums = stacked @ stacked.T
        sums[:size, :size] += packed.unpack(self.covariance.sum(axis=1))
        return sums

    def mapped(self, matrix: Array) -> Gaussians:
        """With the latents ``matrix @ u``."""
        covariance = _congruence(matrix[:, : len(self.mean)]) @ self.covariance
        return Gaussians(matrix @ self.stacked, covariance, self.known)

    def entropy(self) -> float:
        root = packed.inverse_root(self.covariance)
        return float(self.mean.size * (LOG_2PI + 1) / 2 - np.log(np.einsum("kkn->kn", root)).sum())


@dataclass(frozen=True)
class Expected(Additive):
    """The expectations of ``u`` and of ``u u'`` for a batch, or sums of them."""

    first: Array
    second: Array  # packed

    def through(self, matrix: Array) -> Expected:
        """Those of ``matrix @ u``, laid out as sparse products want them."""
        return Expected((self.first.T @ matrix.T).T, (self.second.T @ _congruence(matrix).T).T)

    def summed(self, values: Array, mask: Array) -> Expected:
        """Over the ratings in each row of a sparse matrix: of ``rating * u``, and of ``u u'``."""
        return Expected((values @ self.first.T).T, (mask @ self.second.T).T)

    def dot(self, other: Expected) -> tuple[Array, Array]:
        """The expectations of ``u'v`` and of its square, for independent ``u`` and ``v``."""
        copies = packed.pack(2 - np.eye(len(self.first)))
        return (
            np.einsum("an,an->n", self.first, other.first),
            np.einsum("a,an,an->n", copies, self.second, other.second),
        )

    def posterior(self, noise: float, known: Array) -> Normal:
        """From `summed`, where each rating is ``[z; known]' u + noise``."""
        size, place = len(self.first) - len(known), packed.layout(len(self.first)).square
        linear = self.first[:size] - np.einsum(
            "ean,en->an", self.second[place[size:, :size]], known
        )
        return Normal.solve(self.second[: place[size, 0]] / noise, linear / noise)


def log_prior(scatter: Array, rank: int) -> float:
    """T2 of a side."""
    return -float(scatter.diagonal()[: rank + 1].sum() + scatter[-1, -1] * (rank + 1) * LOG_2PI) / 2


def best_prior(scatter: Array, rank: int) -> Array:
    """``A`` with ``u = A s``, where the standard prior on ``s`` is the best normal one on ``u``.

    It is triangular in the latents, so the bias's latent stays out of the factors.
    """
    size = rank + 1
    trend = np.linalg.solve(scatter[size:, size:], scatter[size:, :size]).T
    covariance = (scatter[:size, :size] - trend @ scatter[size:, :size]) / scatter[-1, -1]
    change = np.eye(len(scatter))
    change[:size] = np.hstack([np.linalg.cholesky(covariance), trend])
    return change


def free_entries(shape: tuple[int, ...], rank: int) -> Array:
    """Where a coupling is not zero: a bias's latent meets only the other side's 1."""
    free = np.ones(shape, bool)
    free[rank, :-1] = free[:-1, rank] = False
    return free


class Axes(NamedTuple):
    """``u' B v`` less the biases is ``sum(strengths * (left @ u) * (right @ v))``."""

    left: Array
    strengths: Array  # (K,) standard deviations, the largest first
    right: Array

    @classmethod
    def of(cls, coupling: Array, rank: int) -> Axes:
        left, strengths, right = np.linalg.svd(np.pad(coupling[:-1, :-1], (0, 1)))
        return cls(left.T[:rank], strengths[:rank], right[:rank])


def _congruence(matrix: Array) -> Array:
    """The operator that takes a packed ``S`` to the packed ``matrix @ S @ matrix.T``."""
    new, old = packed.layout(matrix.shape[0]), packed.layout(matrix.shape[1])
    left, right = matrix[new.first], matrix[new.second]
    operator = left[:, old.first] * right[:, old.second] + left[:, old.second] * right[:, old.first]
    operator[:, old.diagonal] /= 2
    return operator
