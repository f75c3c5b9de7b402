"""Each estimator, and rows that suit it. `ARGUMENTS` has those of dense rows."""

from functools import cache

import numpy as np
import pandas as pd

import latentry as lt

ARGUMENTS = {
    "PPCA": {"n_components": 2},
    "FactorAnalysis": {"n_components": 2, "rotation": "oblimin"},
    "ICA": {"n_components": 2},
    "SparseCoding": {"n_components": 2},
    "BinaryFeatures": {"n_components": 2},
    "VAE": {"n_components": 2, "hidden": (4,), "max_iter": 3},
    "Imputer": {},
    "PCA": {"n_components": 2},
    "FastICA": {"n_components": 2},
    "KernelPCA": {"n_components": 2, "fit_inverse_transform": True},
    "RobustPCA": {"n_components": 2},
    "GeneralizedPCA": {"n_clusters": 2, "n_dims": 1, "affine": True},
    "SubspaceClustering": {"n_clusters": 2, "n_dims": 1, "affine": True},
}
EVERY = [*ARGUMENTS, "MatrixFactorization", "SemanticFeatures"]


class Literal:
    """A scripted language model: the answer is yes if the text says so."""

    identity = "literal"

    def answer(self, prompts):
        return ["yes" if "It is high" in prompt else "no" for prompt in prompts]

    write = answer


def make(name, **more):
    return getattr(lt, name)(**ARGUMENTS[name] | more)


def rows(name, missing=0.0, n_rows=150):
    rng = np.random.default_rng(0)
    z = rng.laplace(size=(n_rows, 2))
    if name == "BinaryFeatures":
        z = 3.0 * (rng.random(z.shape) < 0.3)
    elif name == "SparseCoding":
        z *= 3 * (rng.random(z.shape) < 0.3)
    elif "n_clusters" in ARGUMENTS[name]:
        z = (z + 4) * 3 * np.eye(2)[np.arange(n_rows) % 2]
    X = z @ rng.normal(size=(2, 8)) + 0.3 * rng.normal(size=(n_rows, 8))
    X[rng.random(X.shape) < missing] = np.nan
    return pd.DataFrame(X, range(100, 100 + n_rows), list("abcdefgh"))


@cache
def fitted(name):
    """Shared between tests, which must not change it."""
    return make(name).fit(rows(name))


@cache
def example(name):
    """A fit, its rows, and the keywords that go with them."""
    if name in ARGUMENTS:
        return fitted(name), rows(name), {}
    X = rows("BinaryFeatures")
    if name == "MatrixFactorization":
        X = X.stack().rename_axis(["user", "item"]).rename("rating").reset_index()
        return lt.MatrixFactorization(2).fit(X), X, {}
    side = {"texts": [f"It is {'high' if high else 'low'}." for high in X["a"] > X["a"].mean()]}
    return lt.SemanticFeatures(["Is it high?"], Literal(), cache=False).fit(X, **side), X, side


def takes_gaps(name):
    return make(name).__sklearn_tags__().input_tags.allow_nan
