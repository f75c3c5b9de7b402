"""RobustPCA beside pyrpca."""

import numpy as np
from pyrpca import rpca_pcp_ialm

import latentry as lt
from benchmarks.gaussian import compared
from benchmarks.harness import run, timed


def pursuit():
    """a rank of 5% of the smaller side, with 10% gross errors; relative errors of that part"""
    for n, d in (500, 500), (2000, 1000), (10_000, 300):
        rng, rank = np.random.default_rng(9), min(n, d) // 20
        low = rng.standard_normal((n, rank)) @ rng.standard_normal((rank, d))
        X = low + rng.uniform(-50, 50, low.shape) * (rng.random(low.shape) < 0.1)
        ours, fit = timed(lambda: lt.RobustPCA().fit(X))
        theirs, (found, _) = timed(lambda: rpca_pcp_ialm(X, max(n, d) ** -0.5, verbose=False))
        errors = [np.linalg.norm(L - low) / np.linalg.norm(low) for L in (fit.low_rank_, found)]
        yield compared(f"{n} x {d}", ours, theirs, our_error=errors[0], peer_error=errors[1])


if __name__ == "__main__":
    run(pursuit)
