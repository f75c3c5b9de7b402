"""Rotation with standard errors, the choice of K, and advice: python -m benchmarks.factors"""

import subprocess
from collections import Counter

import numpy as np
import pandas as pd
from sklearn.datasets import make_swiss_roll
from sklearn.decomposition import FactorAnalysis
from threadpoolctl import threadpool_limits

import latentry as lt
from benchmarks.harness import SHARED, planted, run, timed

KINDS = {
    "plain": "PPCA",
    "unequal noise": "FactorAnalysis",
    "Laplace sources": "ICA",
    "outlying rows": "RobustPCA",
    "outlying cells": "RobustPCA",
    "Swiss roll": "KernelPCA",
    "three subspaces": "SubspaceClustering",
}

LAVAAN = """
suppressMessages(library(lavaan)); X <- read.csv(commandArgs(TRUE)[1])
seconds <- system.time(fit <- efa(X, nfactors = 5, missing = "fiml", rotation = "geomin",
  rotation.args = list(rstarts = 30, geomin.epsilon = 0.01), output = "lavaan"))[["elapsed"]]
cat(seconds, format(fit@loglik$loglik, digits = 12), lavInspect(fit, "std")$lambda)
"""

GPAROTATION = """
A <- matrix(scan(file("stdin"), quiet = TRUE), as.integer(commandArgs(TRUE)[1])); k <- ncol(A)
suppressMessages(library(GPArotation)); set.seed(1)
starts <- c(list(diag(k)), replicate(30, Random.Start(k), simplify = FALSE))
seconds <- system.time(fits <- lapply(starts, function(T) geominQ(A, T)))[["elapsed"]]
cat(seconds, min(sapply(fits, function(fit) tail(fit$Table[, 2], 1))))
"""


def geomin(loadings):
    return np.exp(np.log(loadings**2 + 0.01).mean(axis=1)).sum()


def weak_factors(seed, n=1000):
    """50 columns, each of which loads 0.4 on one of five factors."""
    rng = np.random.default_rng(seed)
    factors = rng.standard_normal((n, 5))[:, np.arange(50) % 5]
    return 0.4 * factors + np.sqrt(0.84) * rng.standard_normal((n, 50))


def of_kind(kind, seed=0, n=1000, d=20, k=3):
    """PPCA's data, with one of the departures in ``KINDS``."""
    rng = np.random.default_rng(seed)
    Z, W, noise = (rng.standard_normal(shape) for shape in [(n, k), (k, d), (n, d)])
    if kind == "Swiss roll":
        return (
            make_swiss_roll(n, random_state=seed)[0] @ np.linalg.qr(noise[:3].T)[0].T
            + 0.3 * noise[::-1]
        )
    if kind == "three subspaces":
        planes = rng.standard_normal((3, k, d))[np.arange(n) % 3]
        return np.einsum("nk,nkd->nd", Z[:, :2], planes[:, :2]) + 0.05 * noise
    if kind == "Laplace sources":
        Z = rng.laplace(scale=np.sqrt(0.5), size=(n, k))
    X = Z @ W + noise * (np.geomspace(1, 2, d) if kind == "unequal noise" else 1)
    if kind == "outlying rows":
        X[: n // 50] = 5 * X.std() * rng.standard_normal((n // 50, d))
    if kind == "outlying cells":
        X += (rng.random((n, d)) < 0.02) * rng.choice([-10, 10], (n, d))
    return X


def lavaan():
    """bfi with its gaps: fit, geomin from 30 starts, standard errors and the test of fit."""
    X = pd.read_csv(SHARED / "bfi.csv")

    def ours():
        fit = lt.FactorAnalysis(5, rotation="geomin").fit(X)
        return fit, fit.loadings_se(), fit.fit_statistics()

    seconds, (fit, _, _) = timed(ours)
    command = ["Rscript", "-e", LAVAAN, SHARED / "bfi.csv"]
    peer, total, *pattern = map(float, subprocess.check_output(command).split())
    for name, time, log_likelihood, loadings in [
        ("latentry", seconds, fit.log_likelihood_, fit.standardized_loadings_.to_numpy()),
        ("lavaan", peer, total, np.reshape(pattern, (5, -1)).T),
    ]:
        quality = {"log-likelihood": f"{log_likelihood:.3f}", "geomin": f"{geomin(loadings):.6f}"}
        yield {"tool": name, "seconds": time, "ratio": peer / time, **quality}


def rotation():
    """Geomin from 31 starts, on planted clusters of loadings, beside R's GPArotation."""
    for d, k in [(25, 5), (100, 10), (300, 20)]:
        rng = np.random.default_rng(d)
        pattern = 0.6 * np.eye(k)[np.arange(d) % k] + 0.08 * rng.standard_normal((d, k))
        A = pattern @ np.linalg.cholesky(0.7 * np.eye(k) + 0.3)
        seconds, matrix = timed(lambda A=A: lt.Rotation("geomin").solve(A))
        cells = " ".join(map(str, A.T.ravel())).encode()
        reply = subprocess.check_output(["Rscript", "-e", GPAROTATION, str(d)], input=cells)
        peer, criterion = map(float, reply.split())
        times = {"seconds": seconds, "GPArotation": peer, "ratio": peer / seconds}
        yield {"loadings": A.shape, **times, "geomin": geomin(A @ matrix), "theirs": criterion}


def select():
    """BIC over K = 1 to 10, beside ten scikit-learn fits. "with table" fits the losers in full."""
    tables = {
        "weak factors": weak_factors(100),
        "planted": planted(1000, 50, 5, seed=7),
        "planted, tall": planted(20_000, 100, 5, seed=7),
        "planted, square": planted(1000, 500, 5, seed=7),
        "bfi, complete rows": pd.read_csv(SHARED / "bfi.csv").dropna().to_numpy(float),
    }
    for name, X in tables.items():

        def ours(X=X):
            return lt.select(lt.FactorAnalysis(), X, range(1, 11))

        seconds, chosen = timed(ours)
        in_full, table = timed(lambda: ours().table)
        with threadpool_limits(1):  # scikit-learn's quickest setting on these tables
            peer, fits = timed(lambda X=X: [FactorAnalysis(k).fit(X) for k in range(1, 11)])
        theirs = -2 * np.array([fit.loglike_[-1] for fit in fits]) + np.log(len(X)) * table["npar"]
        yield {
            "data": f"{name} {X.shape}",
            "seconds": seconds,
            "with table": in_full,
            "scikit-learn": peer,
            "ratio": peer / seconds,
            "K": chosen.n_components,
            "their K": theirs.idxmin(),
            "BIC less theirs": table["bic"].min() - theirs.min(),
        }


def recovery():
    """How often each criterion finds five weak factors at 1,000 x 50."""
    for by, n_seeds in [("bic", 200), ("parallel", 40), ("aic", 20), ("cv", 10)]:
        model = lt.FactorAnalysis()
        found = Counter(
            lt.select(model, weak_factors(s), by=by).n_components for s in range(n_seeds)
        )
        yield {"by": by, "seeds": n_seeds, "share with K=5": found[5] / n_seeds}


def advise():
    """How often advice names the planted kind of data at 1,000 x 20."""
    for kind, model in KINDS.items():
        seeds = range(1000, 1200 if kind == "plain" else 1040)
        found = Counter(lt.advise(of_kind(kind, seed)).model for seed in seeds)
        yield {"data": kind, "seeds": len(seeds), "share right": found[model] / len(seeds)}


if __name__ == "__main__":
    run(lavaan, rotation, select, recovery, advise)
