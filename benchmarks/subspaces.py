"""Subspace clustering: ``python -m benchmarks.subspaces [ssc] [digits]``."""

import time

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans, SpectralClustering
from sklearn.datasets import load_digits
from sklearn.linear_model import Lasso
from sklearn.metrics.cluster import contingency_matrix

import latentry as lt
from benchmarks.harness import run, timed
from latentry.methods.self_expression import sparse_coefficients
from latentry.methods.union import directions


def planted(dims, n_columns, n_each, noise=0.0, affine=False, seed=0):
    """Rows from random subspaces, their labels, and the subspaces' bases."""
    rng = np.random.default_rng(seed)
    bases = [np.linalg.qr(rng.standard_normal((n_columns, d)))[0] for d in dims]
    X = np.vstack(
        [
            rng.standard_normal((n_each, basis.shape[1])) @ basis.T
            + affine * rng.standard_normal(n_columns)
            for basis in bases
        ]
    )
    return X + noise * rng.standard_normal(X.shape), np.repeat(range(len(dims)), n_each), bases


def accuracy(truth, labels):
    """The share of rows that are right under the best matching of labels."""
    counts = contingency_matrix(truth, labels)
    return counts[linear_sum_assignment(-counts)].sum() / len(truth)


def ssc():
    """5,000 points: our whole fit, beside only the Lasso fits (every 25th is run, times 25)."""
    for dims, n_columns in [((2, 2, 3, 3), 10), ((5,) * 5, 30), ((10,) * 10, 100)]:
        X, truth, _ = planted(dims, n_columns, 5000 // len(dims), noise=0.01, seed=7)
        model = lt.SubspaceClustering(len(dims))
        seconds, labels = timed(lambda: model.fit_predict(X))
        points = directions(X, affine=False)
        ours, peer_seconds, excess = sparse_coefficients(points, 20), 0.0, []
        for i in range(0, len(X), 25):
            others = np.delete(points, i, axis=0)
            penalty = abs(others @ points[i]).max() / 20
            lasso = Lasso(penalty / n_columns, fit_intercept=False, copy_X=False)
            start = time.perf_counter()
            lasso.fit(others.T, points[i])
            peer_seconds += 25 * (time.perf_counter() - start)
            mine, theirs = (
                np.sum((points[i] - c @ others) ** 2) / 2 + penalty * abs(c).sum()
                for c in (np.delete(ours[[i]].toarray(), i), lasso.coef_)
            )
            excess.append(theirs / mine - 1)
        yield {
            "subspaces": f"{len(dims)} of dimension up to {max(dims)} in {n_columns}",
            "seconds": seconds,
            "lasso_seconds": peer_seconds,
            "ratio": peer_seconds / seconds,
            "accuracy": accuracy(truth, labels),
            "lasso_objective_excess": np.mean(excess),
        }


def digits():
    """Accuracy on scikit-learn's digits, over five seeds."""
    X, truth = load_digits(return_X_y=True)
    models = {
        "ssc": lt.SubspaceClustering(10),
        "lrr": lt.SubspaceClustering(10, method="lrr"),
        "GeneralizedPCA": lt.GeneralizedPCA(10),
        "k-means, 10 starts": KMeans(10, n_init=10),
        "spectral, 10 neighbours": SpectralClustering(10, affinity="nearest_neighbors"),
    }
    for name, model in models.items():
        scores, times = [], []
        for seed in range(5):
            model.set_params(random_state=seed)
            seconds, labels = timed(lambda: model.fit_predict(X), most=1)
            scores.append(accuracy(truth, labels))
            times.append(seconds)
        yield {
            "method": name,
            "mean": np.mean(scores),
            "least": min(scores),
            "most": max(scores),
            "seconds": min(times),
        }


if __name__ == "__main__":
    run(ssc, digits)
