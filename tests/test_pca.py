"""PCA against scikit-learn's exact solver, on every route."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import planted
from sklearn import datasets, decomposition

import latentry as lt
from latentry.estimators import pca
from latentry.methods.eigen import leading_eigenpairs

RESULTS = [
    "explained_variance_",
    "explained_variance_ratio_",
    "singular_values_",
    "noise_variance_",
    "mean_",
]


def assert_equals_exact(fit, X, **options):
    peer = decomposition.PCA(fit.n_components, svd_solver="full", **options).fit(X)
    assert fit.n_components_ == peer.n_components_
    for name in RESULTS:
        np.testing.assert_allclose(getattr(fit, name), getattr(peer, name), rtol=1e-7, atol=1e-12)
    signs = np.sign((fit.components_ * peer.components_).sum(axis=1))
    np.testing.assert_allclose(fit.components_ * signs[:, None], peer.components_, atol=1e-5)
    np.testing.assert_allclose(fit.transform(X[:9]) * signs, peer.transform(X[:9]), atol=1e-3)
    return peer


@pytest.mark.parametrize("shape", [(9000, 12), (700, 600), (60, 900), (20, 30)])
@pytest.mark.parametrize("solver", ["auto", "full", "covariance_eigh", "randomized"])
def test_every_route_is_exact(shape, solver):
    X = planted(*shape, 3) + 50
    assert_equals_exact(lt.PCA(5, svd_solver=solver).fit(X), X)


def test_a_large_square_table_is_exact():
    X = planted(1050, 1020, 2)
    assert_equals_exact(lt.PCA(3).fit(X), X)


@pytest.mark.parametrize("count", [None, 0.5, 0.99, "mle", 3])
@pytest.mark.parametrize("whiten", [False, True])
def test_counts_likelihood_and_reconstruction_are_scikit_learns(count, whiten):
    X = datasets.load_diabetes().data
    fit = lt.PCA(count, whiten=whiten).fit(X)
    assert_equals_exact(fit, X, whiten=whiten)
    plain = decomposition.PCA(count, svd_solver="full").fit(X)  # whitening changes none of these
    np.testing.assert_allclose(fit.score_samples(X), plain.score_samples(X))
    np.testing.assert_allclose(fit.get_covariance(), plain.get_covariance())
    np.testing.assert_allclose(fit.get_precision(), plain.get_precision())
    rebuilt = fit.inverse_transform(fit.transform(X))
    np.testing.assert_allclose(rebuilt, plain.inverse_transform(plain.transform(X)), atol=1e-12)


def test_small_variances_survive_columns_in_unlike_units():
    X = planted() * np.logspace(-4, 4, 8)
    exact = np.linalg.svd(X - X.mean(axis=0), compute_uv=False)
    np.testing.assert_allclose(lt.PCA().fit(X).singular_values_, exact, rtol=1e-6)


@pytest.mark.parametrize("shape", [(200, 8), (30, 200)])
def test_scaling_is_pca_of_standardised_columns(shape):
    X = planted(*shape) * np.logspace(-2, 2, shape[1])
    fit, standard = lt.PCA(2, scale=True).fit(X), X / X.std(axis=0, ddof=1)
    np.testing.assert_allclose(fit.transform(X), lt.PCA(2).fit_transform(standard), atol=1e-9)


@given(cuts=st.lists(st.integers(1, 199), max_size=5, unique=True), scale=st.booleans())
def test_batches_give_the_fit_of_all_rows(cuts, scale):
    X, fit = planted() + 1e6, lt.PCA(3, scale=scale)
    for batch in np.split(X, sorted(cuts)):
        fit.partial_fit(batch)
    np.testing.assert_allclose(fit.transform(X), lt.PCA(3, scale=scale).fit_transform(X), atol=1e-7)


def test_batches_of_very_wide_rows_come_close(monkeypatch):
    monkeypatch.setattr(pca, "STREAM_COLUMNS", 10)
    X, fit = planted(300, 200, 3), lt.PCA(3)
    for batch in np.split(X, 6):
        fit.partial_fit(batch)
    np.testing.assert_allclose(
        fit.explained_variance_, lt.PCA(3).fit(X).explained_variance_, rtol=1e-3
    )


@pytest.mark.parametrize("shape", [(50, 6), (12, 300)])
def test_rank_deficient_data_whiten_to_finite_scores(shape):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(shape[0], 2)) @ rng.normal(size=(2, shape[1]))
    with pytest.warns(lt.IdentificationWarning, match="rank 2"):
        fit = lt.PCA(4, whiten=True).fit(X)
    np.testing.assert_allclose(fit.components_ @ fit.components_.T, np.eye(4), atol=1e-9)
    np.testing.assert_allclose(fit.transform(X).std(axis=0, ddof=1), [1, 1, 0, 0], atol=1e-9)


def test_a_gap_points_to_ppca():
    X, fit = planted(), lt.PCA(2).fit(planted())
    X[7, 2] = np.nan
    for verb in fit.fit, fit.partial_fit, fit.transform:
        with pytest.raises(ValueError, match=r"row 7, column 2 holds NaN.*use PPCA"):
            verb(X)


@given(
    size=st.integers(2, 300),
    k=st.integers(1, 12),
    rank=st.integers(1, 300),
    seed=st.integers(0, 99),
)
def test_krylov_finds_the_leading_eigenvalues(size, k, rank, seed):
    rng, k = np.random.default_rng(seed), min(k, size)
    root = rng.normal(size=(size, rank))
    matrix = root @ root.T
    values, vectors = leading_eigenpairs(matrix.__matmul__, size, k, rng)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(matrix)[::-1][:k], atol=1e-9 * values[0])
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(k), atol=1e-9)
