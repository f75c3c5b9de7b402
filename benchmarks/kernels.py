"""KernelPCA beside the fastest of scikit-learn's solvers."""

import numpy as np
from sklearn import decomposition

import latentry as lt
from benchmarks.gaussian import compared
from benchmarks.harness import extra_memory, planted, run, timed


def exact():
    """10 components, RBF, 20 columns; the error is the worst in an eigenvalue, against ARPACK"""
    for n_rows in 2000, 8000:
        X, options = planted(n_rows, 20, 4, seed=5), {"kernel": "rbf", "gamma": 0.005}
        ours, fit = timed(lambda: lt.KernelPCA(10, **options).fit(X))
        peers = [
            timed(lambda: decomposition.KernelPCA(10, eigen_solver=solver, **options).fit(X))
            for solver in ["arpack", "randomized"] + ["dense"] * (n_rows <= 2000)
        ]
        error = np.abs(fit.eigenvalues_ / peers[0][1].eigenvalues_ - 1).max()
        yield compared(f"{n_rows} rows", ours, min(peer[0] for peer in peers), error=error)


def nystrom():
    """a million rows of 20 columns, 10 components, 500 landmarks"""
    X, model = planted(10**6, 20, 4), lt.KernelPCA(10, approximation="nystrom")
    seconds = timed(lambda: model.fit_transform(X), most=1)[0]
    yield {"seconds": seconds, "extra GB": extra_memory(lambda: model.fit_transform(X)) / 1e9}


if __name__ == "__main__":
    run(exact, nystrom)
