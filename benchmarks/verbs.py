"""Every model's verbs on small and large rows, and on awkward ones, beside scikit-learn's."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import decomposition
from sklearn.impute import IterativeImputer

import latentry as lt
from benchmarks.gaussian import compared, fa_against_sklearn, scored
from benchmarks.harness import planted, run, timed

K = 4
RBF = {"kernel": "rbf", "gamma": 0.002}


def rows(n_rows, n_columns, latents="laplace", missing=0.0):
    rng = np.random.default_rng(7)
    z = {
        "laplace": lambda: rng.laplace(size=(n_rows, K)),
        "binary": lambda: 3.0 * (rng.random((n_rows, K)) < 0.3),
        "sparse": lambda: rng.normal(0, 3, (n_rows, K)) * (rng.random((n_rows, K)) < 0.2),
        "planes": lambda: (
            rng.normal(0, 9, (n_rows, K)) * np.eye(2).repeat(2, 1)[np.arange(n_rows) % 2]
        ),
    }[latents]()
    X = z @ rng.standard_normal((K, n_columns)) + 0.5 * rng.standard_normal((n_rows, n_columns))
    X[rng.random(X.shape) < missing] = np.nan
    return X


# Each model, its rows, the most of them that it is for, and its peer.
MODELS = {
    "PPCA": (lt.PPCA(K), "laplace", 10**6, decomposition.PCA(K)),
    "FactorAnalysis": (lt.FactorAnalysis(K), "laplace", 10**6, decomposition.FactorAnalysis(K)),
    "PCA": (lt.PCA(K), "laplace", 10**6, decomposition.PCA(K)),
    "FastICA": (lt.FastICA(K), "laplace", 10**6, decomposition.FastICA(K, whiten_solver="eigh")),
    "KernelPCA": (lt.KernelPCA(K, **RBF), "laplace", 3000, decomposition.KernelPCA(K, **RBF)),
    "ICA": (lt.ICA(K), "laplace", 10**6, None),
    "SparseCoding": (lt.SparseCoding(K), "sparse", 10**6, None),
    "BinaryFeatures": (lt.BinaryFeatures(K), "binary", 10**6, None),
    "VAE": (lt.VAE(K), "laplace", 3000, None),
    "Imputer": (lt.Imputer(), "laplace", 30_000, IterativeImputer()),
    "RobustPCA": (lt.RobustPCA(), "laplace", 30_000, None),
    "GeneralizedPCA": (lt.GeneralizedPCA(2), "planes", 30_000, None),
    "SubspaceClustering": (lt.SubspaceClustering(2), "planes", 3000, None),
}


def calls(model, X, gapped, folder):
    """Each verb that the model has."""
    verbs = {
        "fit": lambda: model.fit(X),
        "transform": lambda: model.transform(X),
        "one_row": lambda: model.transform(X[:1]),
        "score": lambda: model.score(X),
        "impute": lambda: model.impute(gapped),
        "sample": lambda: model.sample(len(X)),
        "elbo": lambda: model.elbo(X),
        "save": lambda: model.save(folder / "model"),
    }
    return {name: call for name, call in verbs.items() if hasattr(model, name) or name == "one_row"}


def table(n_rows):
    lt.Imputer().fit(rows(300, 30, missing=0.2))  # the first fit on a machine compiles
    with tempfile.TemporaryDirectory() as folder:
        for name, (model, latents, most, peer) in MODELS.items():
            if n_rows > most:
                continue
            gapped = rows(n_rows, 30, latents, 0.2)
            X = gapped if name == "Imputer" else rows(n_rows, 30, latents)
            row = {"model": name}
            for verb, call in calls(model, X, gapped, Path(folder)).items():
                ours = timed(call, 0.2, 50, rest=0)[0]
                row[verb] = f"{1e3 * ours:.3g}"
                if peer is not None and (theirs := calls(peer, X, gapped, None).get(verb)):
                    row[verb] += f" ({timed(theirs, 0.2, 50)[0] / ours:.2g}x)"
            yield row


def small():
    """milliseconds at 300 x 30, and the ratio to scikit-learn"""
    return table(300)


def medium():
    """the same at 3,000 x 30"""
    return table(3000)


def large():
    """the same at 30,000 x 30"""
    return table(30_000)


def larger():
    """the same at 300,000 x 30"""
    return table(300_000)


def pyro():
    """seconds for the default cross-check and posterior, at 300 x 30"""
    for name, (model, latents, _, _) in MODELS.items():
        if hasattr(model, "guide"):
            X = rows(300, 30, latents)
            model.fit(X)
            seconds, result = timed(lambda: lt.crosscheck(model, X), most=1)
            row = {"model": name, "crosscheck": seconds, "passed": result.passed}
            if hasattr(model, "posterior"):
                row["posterior"] = timed(lambda: model.posterior(X), most=1)[0]
            yield row


def awkward():
    """factor analysis against scikit-learn, which fits the rows with their gaps at the mean"""
    rng = np.random.default_rng(3)
    yield fa_against_sklearn("6000 x 300, K=50", planted(6000, 300, 50), 50)
    weak = rng.standard_normal((4000, 60)) + rng.normal(0, 0.2, (4000, 6)) @ planted(6, 60, 0)
    yield fa_against_sklearn("4000 x 60, weak factors", weak, 6)
    X = planted(40_000, 80, 6)
    yield fa_against_sklearn("40000 x 80, float32", X.astype(np.float32), 6)
    yield fa_against_sklearn("40000 x 80, frame", pd.DataFrame(X), 6)
    X = planted(20_000, 100, 5, missing=0.9)
    ours, fit = timed(lambda: lt.FactorAnalysis(5).fit(X))
    theirs, peer = timed(
        lambda: decomposition.FactorAnalysis(5).fit(np.where(np.isnan(X), np.nanmean(X, 0), X))
    )
    ahead = scored(X, fit) - scored(X, peer)
    yield compared("20000 x 100, 90% missing", ours, theirs, nats_ahead=ahead)


SCRIPT = """
import sys, pandas, sklearn.decomposition as models
print(models.FactorAnalysis(4).fit(pandas.read_csv(sys.argv[1])).components_)
"""


def command():
    """`latentry fit FILE -k 4` from start to end, against a script with pandas and scikit-learn"""

    def seconds(*arguments):
        call = [sys.executable, *map(str, arguments)]
        return timed(lambda: subprocess.run(call, check=True, capture_output=True), 3, 3)[0]

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.csv"
        for n_rows in 300, 30_000, 300_000:
            pd.DataFrame(rows(n_rows, 30)).add_prefix("x").round(5).to_csv(path, index=False)
            ours = seconds("-m", "latentry", "fit", path, "-k", K)
            yield compared(f"{n_rows} x 30", ours, seconds("-c", SCRIPT, path))


if __name__ == "__main__":
    run(small, medium, large, larger, pyro, awkward, command)
