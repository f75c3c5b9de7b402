"""The way back from kernel components to rows, learned by regression."""

from dataclasses import dataclass

import numpy as np

from latentry.core import Array, stored
from latentry.methods.kernel_pca import Projection, exact
from latentry.methods.kernels import Features, Kernel, bandwidth, whitener

MOST_ROWS = 20_000
MOST_SEARCHED_ROWS = 1500
N_FOLDS = 5


@stored("preimage")
@dataclass(frozen=True)
class Preimage:
    """A linear map from scores to rows, plus an RBF ridge regression for what it leaves."""

    mean: Array
    slopes: Array
    curve: Projection

    def __call__(self, scores: Array) -> Array:
        return self.mean + scores @ self.slopes + self.curve(scores)


def fit_preimage(
    scores: Array, X: Array, alpha: float | None, rng: np.random.Generator, n_landmarks: int = 500
) -> Preimage:
    """Regress ``X`` on its ``scores``. ``alpha=None`` is set by leave-one-out error.

    The mean and the linear part are not penalised, so ``alpha=inf`` gives PCA's inverse.
    """
    mean = X.mean(axis=0)
    slopes = np.linalg.lstsq(scores.T @ scores, scores.T @ (X - mean), rcond=1e-13)[0]
    rows = rng.permutation(len(X))[:MOST_ROWS]
    sample, left = scores[rows], X[rows] - mean - scores[rows] @ slopes

    kernel = Kernel("rbf", {"gamma": bandwidth(sample)})
    landmarks = sample[:n_landmarks]
    features = Features(kernel, np.zeros(scores.shape[1]), landmarks)
    whiten = whitener(kernel(landmarks, landmarks))
    design = features(sample) @ whiten
    # The curve's own mean and linear part are taken out here, and put back in the linear map.
    linear = np.column_stack([np.ones(len(sample)), sample])
    overlap = np.linalg.lstsq(linear, design)[0]
    design -= linear @ overlap

    strengths, turn = np.linalg.eigh(design.T @ design)
    design, strengths = design @ turn, strengths.clip(0)
    if alpha is None:
        alpha = _best_ridge(design, strengths, linear, left, rng)
    weights = turn @ (design.T @ left / (strengths + max(alpha, 1e-10))[:, None])
    taken = overlap @ weights
    return Preimage(mean, slopes - taken[1:], Projection(features, whiten @ weights, taken[0]))


def _best_ridge(
    design: Array, strengths: Array, linear: Array, targets: Array, rng: np.random.Generator
) -> float:
    """The penalty with the least leave-one-out error. ``design`` has orthogonal columns."""
    if targets.shape[1] > 16:  # a few random mixtures of the columns judge it as well
        targets = targets @ rng.standard_normal((targets.shape[1], 16))
    alphas = np.logspace(-9, 2, 23) * len(design)
    shrinkages = 1 / (strengths + alphas[:, None])
    leverages = shrinkages @ design.T**2 + np.sum(np.linalg.qr(linear)[0] ** 2, axis=1)
    pulls = design.T @ targets
    errors = [
        np.sum(
            (targets - design @ (shrinkage[:, None] * pulls)).T ** 2 / (1 + 1e-9 - leverage) ** 2
        )
        for shrinkage, leverage in zip(shrinkages, leverages, strict=True)
    ]
    return float(alphas[np.argmin(errors)])


def reconstruction_errors(X: Array, gammas: Array, k: int, rng: np.random.Generator) -> Array:
    """For each RBF ``gamma``, each held-out row's squared distance from its reconstruction."""
    X = X[rng.permutation(len(X))[:MOST_SEARCHED_ROWS]]
    folds = np.arange(len(X)) % N_FOLDS
    errors = np.empty((len(gammas), len(X)))
    for fold in range(N_FOLDS):
        seen, held = X[folds != fold], X[folds == fold]
        for i, gamma in enumerate(gammas):
            features = Features(Kernel("rbf", {"gamma": gamma}), seen.mean(axis=0))
            found = exact(features, seen, min(k, len(seen)), rng)
            back = fit_preimage(found.scores, seen, None, np.random.default_rng(fold), 150)
            errors[i, folds == fold] = np.sum((back(found.projection(held)) - held) ** 2, axis=1)
    return errors
