"""Effective draws a second, beside NumPyro's NUTS on the same marginal likelihood and prior."""

import os
import time

import numpy as np
import pandas as pd

import latentry as lt
from benchmarks.harness import SHARED, planted, run, timed

# NumPyro runs its chains in parallel only if JAX is told of the cores before it is imported.
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=4")


def read(name):
    return pd.read_csv(SHARED / f"{name}.csv")


def numpyro_draws(X, k, chain_method="parallel"):
    """4 chains of 500 + 1,000 on the scatter matrix, by Woodbury's identity, as an expert would."""
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    numpyro.enable_x64()
    n, d = X.shape
    correlation = np.corrcoef(X, rowvar=False)

    def model():
        loadings = numpyro.sample("loadings", dist.Normal(jnp.zeros((d, k)), k**-0.5))
        mean = numpyro.sample("mean", dist.Normal(jnp.zeros(d), 5.0))
        noise = 1e-6 + numpyro.sample("noise", dist.Exponential(jnp.ones(d)))
        second = correlation + jnp.outer(mean, mean)
        weighted = loadings.T / noise
        root = jnp.linalg.cholesky(jnp.eye(k) + weighted @ loadings)
        gain = jax.scipy.linalg.solve_triangular(root, weighted, lower=True)
        trace = (second.diagonal() / noise).sum() - (gain @ second * gain).sum()
        log_det = jnp.log(noise).sum() + 2 * jnp.log(root.diagonal()).sum()
        numpyro.factor("x", -n * (log_det + trace) / 2)

    sampler = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model),
        num_warmup=500,
        num_samples=1000,
        num_chains=4,
        chain_method=chain_method,
        progress_bar=False,
    )
    sampler.run(jax.random.key(0), extra_fields=("num_steps",))
    draws = {name: np.asarray(value) for name, value in sampler.get_samples(True).items()}
    signal, noise = (draws["loadings"] ** 2).sum(axis=-1), 1e-6 + draws["noise"]
    return {
        "noise_variance": noise * np.var(np.asarray(X), axis=0),
        "communality": signal / (signal + noise),
        "n_steps": np.asarray(sampler.get_extra_fields()["num_steps"]),
    }


def our_draws(fit, X, engine):
    data = fit.posterior(X, engine=engine, log_likelihood=False)
    draws = {name: data.posterior[name].to_numpy() for name in ("noise_variance", "communality")}
    return draws | {"n_steps": data.sample_stats["n_steps"].to_numpy()}


def stacked(draws):
    return np.concatenate([draws["noise_variance"], draws["communality"]], axis=-1)


def compare(X, k):
    import arviz
    import numpyro  # noqa: F401  (imports are left out of every timing)
    import pyro  # noqa: F401

    fit, peer = lt.FactorAnalysis(k).fit(X), None
    for name, function in [
        ("NumPyro", lambda: numpyro_draws(X, k)),
        ("gibbs", lambda: our_draws(fit, X, "gibbs")),
        ("nuts", lambda: our_draws(fit, X, "nuts")),
    ]:
        seconds, draws = timed(function, most=3)
        values = stacked(draws)
        ess = min(float(arviz.ess(column)) for column in np.moveaxis(values, 2, 0))
        peer = peer or (ess / seconds, values.mean(axis=(0, 1)), values.std(axis=(0, 1)))
        yield {
            "sampler": name,
            "seconds": seconds,
            "least ESS": ess,
            "a second": ess / seconds,
            "ratio": ess / seconds / peer[0],
            "steps a draw": draws["n_steps"].mean(),
            "farthest mean, sd": np.abs((values.mean(axis=(0, 1)) - peer[1]) / peer[2]).max(),
        }


def bfi():
    """the complete rows of bfi, K=5"""
    return compare(read("bfi").dropna(), 5)


def synthetic():
    """1,000 x 50, K=5"""
    return compare(planted(1000, 50, 5, seed=1), 5)


def defaults():
    """the default call on real tables, and ArviZ's verdict on all variables"""
    import arviz

    for name, k in [("bfi", 5), ("holzinger", 3), ("wine", 3)]:
        X = read(name)
        fit = lt.FactorAnalysis(k).fit(X)
        seconds, data = timed(lambda fit=fit, X=X: fit.posterior(X), most=3)
        r_hat, ess = (f(data).dataset.to_dataarray() for f in (arviz.rhat, arviz.ess))
        yield {
            "data": name,
            "seconds": seconds,
            "R-hat": r_hat.max().item(),
            "ESS": ess.min().item(),
        }


def sweeps():
    """the time of a Gibbs sweep of 4 chains as N grows, at D=50, K=5"""
    for n_rows in (1000, 10_000, 100_000):
        X = planted(n_rows, 50, 5)
        fit = lt.FactorAnalysis(5).fit(X)
        fit.posterior(X, draws=1, warmup=1)  # imports ArviZ
        short, long = (
            timed(lambda w=w, fit=fit, X=X: fit.posterior(X, draws=1, warmup=w), 0.5, 3)[0]
            for w in (100, 1100)
        )
        yield {"rows": n_rows, "ms a sweep": long - short}


def crosscheck():
    """a default cross-check on holzinger, K=3, beside one NumPyro run on it"""
    import numpyro  # noqa: F401
    import pyro  # noqa: F401

    X = read("holzinger")
    fit = lt.FactorAnalysis(3).fit(X)
    for name, function in [
        ("lt.crosscheck", lambda: lt.crosscheck(fit, X)),
        ("NumPyro", lambda: numpyro_draws(X, 3)),
    ]:
        start = time.perf_counter()
        result = function()
        seconds = time.perf_counter() - start
        yield {"job": name, "seconds": seconds, "passed": getattr(result, "passed", "")}


if __name__ == "__main__":
    run(bfi, synthetic, defaults, sweeps, crosscheck)
