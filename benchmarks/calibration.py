"""Is the Gibbs sampler calibrated, and how often does the cross-check fail a right fit?"""

import numpy as np
from scipy.stats import binom

import latentry as lt
from benchmarks.harness import planted, run
from latentry.core import Block, Linear
from latentry.data.threads import single_threaded
from latentry.inference.closed_form.gaussian_sampler import GaussianSampler

N_ROWS, N_COLUMNS, K = 30, 5, 2
PRIOR = lt.Prior(noise_shape=4, mean_scale=1)
DRAWS, STRIDE = 19, 5


def rotation_free(loadings, mean, noise):
    """Means, noises, and every entry of W W'."""
    upper = np.triu_indices(N_COLUMNS)
    return np.concatenate([mean, noise, (loadings @ loadings.mT)[..., *upper]], axis=-1)


def ranks(replications, missing, sampler=GaussianSampler, shared_noise=False):
    """For each draw of the prior, where it falls among the posterior draws given its own data."""
    groups = np.zeros(N_COLUMNS, int) if shared_noise else None
    priors, found = PRIOR.standardized(K, np.zeros(N_COLUMNS), np.ones(N_COLUMNS), groups), []
    for seed in range(replications):
        rng = np.random.default_rng(seed)
        truth, start = ({n: v[0] for n, v in priors.draw(1, rng).items()} for _ in range(2))
        X = rng.standard_normal((N_ROWS, K)) @ truth["loadings"].T + truth["mean"]
        X += rng.standard_normal(X.shape) * np.sqrt(truth["noise"])
        observed = rng.random(X.shape) >= missing
        chain = sampler(Linear(**start), Block(X * observed, observed if missing else None), priors)
        state, kept = chain.start(1, rng), []
        for sweep in range(1, chain.warmup + DRAWS * STRIDE + 1):
            state = chain.sweep(state, rng)
            if sweep > chain.warmup and sweep % STRIDE == 0:
                draws = chain.draws(state)
                kept.append(rotation_free(draws["loadings"], draws["mean"], draws["noise"])[0])
        found.append((np.array(kept) < rotation_free(**truth)).sum(axis=0))
    return np.array(found)


def excess(found, level=0.99):
    """The ranks' farthest ECDF point over the edge of a simultaneous band: above 1 is a failure.

    The band is found by simulating uniform ranks, for each quantity and so for all of them.
    """
    n, n_quantities = found.shape
    shares = np.arange(1, DRAWS + 1) / (DRAWS + 1)

    def surprise(counts):
        below = counts.cumsum(axis=-1)[..., :-1]
        tail = np.minimum(binom.cdf(below, n, shares), binom.sf(below - 1, n, shares))
        return -np.log(tail.min(axis=-1) + 1e-300)

    uniform = np.random.default_rng(0).multinomial(n, np.ones(DRAWS + 1) / (DRAWS + 1), 20_000)
    edge = np.quantile(surprise(uniform), level ** (1 / n_quantities))
    return surprise(np.array([np.bincount(r, minlength=DRAWS + 1) for r in found.T])).max() / edge


class Broken(GaussianSampler):
    """Fills each gap with its column's mean, where it should draw it."""

    def _fill(self, rows, weights, noise, rng):
        super()._fill(rows, weights, noise, rng)
        row, column = self.gaps
        rows[:, row, column] = weights[:, column, -1]


def gibbs():
    """simulation-based calibration, 1,000 replications; a pass is an excess below 1"""
    for name, options in {
        "FA": {"missing": 0},
        "FA, 30% missing": {"missing": 0.3},
        "PPCA, 30% missing": {"missing": 0.3, "shared_noise": True},
        "broken on purpose": {"missing": 0.3, "sampler": Broken},
    }.items():
        with single_threaded():
            yield {"sampler": name, "excess": excess(ranks(1000, **options))}


def crosscheck():
    """default cross-checks of right fits, 200 x 8 with K=2; half have 20% missing"""
    failed = []
    for seed in range(100):
        X = planted(200, 8, 2, missing=0.2 * (seed % 2), seed=seed)
        checks = lt.crosscheck(lt.FactorAnalysis(2).fit(X), X, random_state=seed).checks
        if not checks["passed"].all():
            failed.append((seed, *checks.index[~checks["passed"]]))
    yield {"seeds": 100, "failed": len(failed), "which": failed}


if __name__ == "__main__":
    run(gibbs, crosscheck)
