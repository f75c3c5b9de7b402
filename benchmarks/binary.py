"""BinaryFeatures: recovery, cold start on MovieLens, and speed beside plain Pyro."""

import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV

import latentry as lt
from benchmarks.films import load_films
from benchmarks.harness import run, timed
from latentry.methods.independence import matched

SVI_SECONDS = 20


class Planted(NamedTuple):
    X: np.ndarray
    z: np.ndarray
    effects: np.ndarray  # (K, D)
    labels: np.ndarray


def features(n=400, d=10, k=3, noise=1.0, wrong=0.15, missing=0.0, rates=(0.2, 0.6), seed=0):
    rng = np.random.default_rng(seed)
    z = rng.random((n, k)) < rng.uniform(*rates, k)
    effects = rng.standard_normal((k, d))
    X = z @ effects + noise * rng.standard_normal((n, d))
    labels = (z ^ (rng.random(z.shape) < wrong)).astype(float)
    X[rng.random(X.shape) < missing] = np.nan
    return Planted(X, z, effects, labels)


def bars(n=1000, seed=0):
    """Five rows and five columns of a grid, which add where they cross."""
    rng = np.random.default_rng(seed)
    effects = np.vstack([np.kron(np.eye(5), np.ones(5)), np.kron(np.ones(5), np.eye(5))])
    z = rng.random((n, 10)) < 0.2
    return Planted(z @ effects + 0.3 * rng.standard_normal((n, 25)), z, effects, z * 1.0)


def worst_cosine(found, effects):
    """Of the planted features with those found, up to order and flip."""
    unit = [rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (found, effects)]
    return matched(unit[0] @ unit[1].T).min()


def recovery():
    """no labels, default settings: seeds of 100 in which every feature has a cosine above 0.95"""
    cases = {
        "10 bars": lambda seed: bars(seed=seed),
        "16 features": lambda seed: features(5000, 64, 16, seed=seed),
        "32 features": lambda seed: features(5000, 64, 32, seed=seed),
    }
    for name, plant in cases.items():
        found, start = 0, time.perf_counter()
        for X, _, effects, _ in map(plant, range(1000, 1100)):
            fit = lt.BinaryFeatures(len(effects)).fit(X)
            found += worst_cosine(fit.components_, effects) > 0.95
        yield {"case": name, "found": found, "seconds each": (time.perf_counter() - start) / 100}


def films():
    """cosine on the unseen cells of held-out films, over 5 splits; genres are the labels"""
    models = {
        "a feature for each genre": {},
        "8 more": {"n_components": 8},
        "24 more, regression prior": {"n_components": 24, "prior": "regression"},
    }
    results, everything = [], load_films()
    for seed in range(5):
        train, test = everything.split(seed=seed)
        Y, truth = train.embedding.to_numpy(), test.embedding.to_numpy()
        ridge = RidgeCV(np.logspace(-2, 3, 11)).fit(train.genres, Y)
        covariance = np.cov((Y - ridge.predict(train.genres)).T)
        fits = {}
        for name, options in models.items():
            size = {"n_components": train.genres.shape[1] + options.get("n_components", 0)}
            model = lt.BinaryFeatures(noise="per_column", **options | size)
            fits[name] = model.fit(Y, labels=train.genres.to_numpy())
        for n_seen in (0, 3, 5):
            seen = np.random.default_rng(seed).random(truth.shape).argsort(axis=1) < n_seen
            shown, labels = np.where(seen, truth, np.nan), test.genres.to_numpy()
            guesses = {"ridge": _conditioned(ridge.predict(test.genres), covariance, shown)}
            guesses |= {name: fit.impute(shown, labels=labels) for name, fit in fits.items()}
            cosines = {name: _cosine(g * ~seen, truth * ~seen) for name, g in guesses.items()}
            results.append({"cells seen": n_seen} | cosines)
    return pd.DataFrame(results).groupby("cells seen").mean().reset_index().to_dict("records")


def _conditioned(means, covariance, shown):
    for mean, row, seen in zip(means, shown, ~np.isnan(shown), strict=True):
        weights = np.linalg.solve(covariance[seen][:, seen], (row - mean)[seen])
        mean += covariance[:, seen] @ weights
    return means


def _cosine(one, other):
    return np.mean(np.vecdot(one, other) / np.sqrt(np.vecdot(one, one) * np.vecdot(other, other)))


def plain_svi(X, labels):
    """The ELBO after each step of the model as a Pyro user would write it."""
    import pyro
    import pyro.distributions as dist
    import torch

    X, labels = torch.tensor(X), torch.tensor(labels)
    (n, d), k = X.shape, labels.shape[1]

    def model():
        effects = pyro.param("effects", lambda: 0.1 * torch.randn(k, d).double())
        offset, log_sd = pyro.param("offset", X.mean(0)), pyro.param("log_sd", X.std().log())
        no, yes = pyro.param("logits", torch.tensor([[-1.0], [1.0]]).double().repeat(1, k))
        with pyro.plate("rows", n):
            z = pyro.sample("z", dist.Bernoulli(logits=no + labels * (yes - no)).to_event(1))
            pyro.sample("x", dist.Normal(z @ effects + offset, log_sd.exp()).to_event(1), obs=X)

    def guide():
        with pyro.plate("rows", n):
            pyro.sample("z", dist.Bernoulli(logits=pyro.param("q", 2 * labels - 1)).to_event(1))

    svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), pyro.infer.TraceGraph_ELBO())
    while True:
        yield -svi.step()


def em_and_svi():
    """labelled, 5,000 x 64, K=16; a ratio is a lower bound if SVI is still short (nats a row)"""
    X, _, _, labels = features(5000, 64, 16, seed=1000)
    seconds, fit = timed(lambda: lt.BinaryFeatures().fit(X, labels=labels))
    steps = plain_svi(X, labels)
    next(steps)  # pays for the imports
    start = time.perf_counter()
    for elbo in steps:
        short, slow = (fit.log_likelihood_ - elbo) / len(X), time.perf_counter() - start
        if short < 0.01 or slow > SVI_SECONDS:
            break
    yield {"em_s": seconds, "svi_s": slow, "ratio": slow / seconds, "svi_short": short}


class Stopwatch(lt.BinaryFeatures):
    """Notes when each full pass ends, and its ELBO."""

    def _run(self, table, summary, settings):
        self.ends, self.elbos = [], []

        def note(run):
            self.ends.append(time.perf_counter())
            self.elbos.append(run.elbo)

        return super()._run(table, summary, replace(settings, report=note))


def iteration():
    """200,000 x 64, K=32, labelled: the median textbook iteration, beside one product X @ W"""
    X, _, effects, labels = features(200_000, 64, 32, seed=1000)
    fit = Stopwatch(accelerate=False, max_iter=8, tol=0).fit(X, labels=labels)
    step, product = np.median(np.diff(fit.ends)), timed(lambda: X @ effects.T)[0]
    yield {"iteration ms": 1e3 * step, "product ms": 1e3 * product, "products": step / product}


def million():
    """a million x 64, K=32, labelled: until a full pass shows an ELBO within 0.01 nats a row"""
    X, _, _, labels = features(10**6, 64, 32, seed=1000)
    for batch_size in (None, 10_000):
        start = time.perf_counter()
        fit = Stopwatch(batch_size=batch_size).fit(X, labels=labels)
        passes = np.argmax(np.array(fit.elbos) > max(fit.elbos) - 0.01 * len(X))
        yield {
            "batch": batch_size or len(X),
            "full passes": passes + 1,
            "seconds": fit.ends[passes] - start,
            "to the end": fit.ends[-1] - start,
            "elbo a row": fit.log_likelihood_ / len(X),
        }


if __name__ == "__main__":
    run(recovery, films, em_and_svi, iteration, million)
