"""The VAE beside factor analysis, on held-out rows."""

import numpy as np

import latentry as lt
from benchmarks.harness import run, timed


def curved(n_rows, seed=0):
    """Six noisy, bent functions of one latent."""
    rng = np.random.default_rng(seed)
    t = rng.standard_normal(n_rows)
    X = np.column_stack([t, t**2 / 2, np.sin(2 * t), np.cos(2 * t), np.tanh(2 * t), np.abs(t)])
    return X + rng.normal(0, 0.1, X.shape)


def held_out():
    """2,000 curved rows to fit and 1,000 to score: nats a row, and the error on hidden cells"""
    train, test = curved(2000, 10), curved(1000, 11)
    hidden = np.random.default_rng(0).random(test.shape) < 0.2
    for model in lt.FactorAnalysis(1), lt.FactorAnalysis(3), lt.VAE(1), lt.VAE(1, decoder="kernel"):
        seconds, fit = timed(lambda: model.fit(train), most=1)
        errors = (fit.impute(np.where(hidden, np.nan, test)) - test)[hidden]
        yield {"model": model, "seconds": seconds, "score": fit.score(test), "rmse": errors.std()}


if __name__ == "__main__":
    run(held_out)
