import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import decomposition
from sklearn.datasets import make_circles
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.utils.estimator_checks import check_estimator

import latentry as lt
from benchmarks.harness import extra_memory


def rows(n, d=5, seed=0):
    return np.random.default_rng(seed).normal(size=(n, d)) * np.linspace(0.5, 1.5, d) + 0.5


def helix(n, seed=0):
    rng = np.random.default_rng(seed)
    t = rng.uniform(0, 5, n)
    return np.column_stack([np.cos(t), np.sin(t), t / 5]) + 0.01 * rng.normal(size=(n, 3))


@pytest.mark.parametrize("n", [60, 700])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "rbf", "gamma": 0.1},
        {"kernel": "poly", "gamma": 0.3, "degree": 2, "coef0": 2},
        {"kernel": "poly"},
        {"kernel": "linear"},
        {"kernel": "cosine"},
    ],
    ids=str,
)
def test_exact_equals_scikit_learn(n, options):
    X, new = rows(n), rows(20, seed=1) + 1
    ours = lt.KernelPCA(4, **options)
    theirs = decomposition.KernelPCA(4, eigen_solver="dense", **options)
    np.testing.assert_allclose(ours.fit_transform(X), theirs.fit_transform(X), atol=1e-5)
    np.testing.assert_allclose(ours.eigenvalues_, theirs.eigenvalues_, rtol=1e-9)
    np.testing.assert_allclose(ours.eigenvectors_, theirs.eigenvectors_, atol=1e-6)
    np.testing.assert_allclose(ours.transform(new), theirs.transform(new), atol=1e-5)


@given(n=st.integers(5, 600), gamma=st.floats(0.01, 3), seed=st.integers(0, 99))
def test_eigenvalues_are_those_of_the_centred_matrix(n, gamma, seed):
    X, centring = rows(n, 3, seed), np.eye(n) - 1 / n
    fit = lt.KernelPCA(3, gamma=gamma)
    scores = fit.fit_transform(X)
    expected = np.linalg.eigvalsh(centring @ rbf_kernel(X, gamma=gamma) @ centring)[::-1][:3]
    np.testing.assert_allclose(fit.eigenvalues_, expected, rtol=1e-8)
    np.testing.assert_allclose(fit.transform(X), scores, atol=1e-10)


@pytest.mark.parametrize("n", [40, 250])
def test_precomputed_and_callable_kernels_equal_the_named_one(n):
    X, new = rows(n), rows(7, seed=1)
    expected = lt.KernelPCA(3, gamma=0.2).fit(X).transform(new)
    matrix = rbf_kernel(X, gamma=0.2)
    given = lt.KernelPCA(3, kernel="precomputed").fit(matrix)
    np.testing.assert_array_equal(matrix, rbf_kernel(X, gamma=0.2))
    np.testing.assert_allclose(given.transform(rbf_kernel(new, X, gamma=0.2)), expected, atol=1e-5)
    called = lt.KernelPCA(
        3, kernel=lambda x, y, g: np.exp(-g * (x - y) @ (x - y)), kernel_params={"g": 0.2}
    )
    np.testing.assert_allclose(called.fit(X).transform(new), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(300, 6), (20, 50)])
def test_linear_kernel_is_pca_and_its_inverse_keeps_the_mean(shape):
    X = rows(*shape) + 100
    ours = lt.KernelPCA(3, kernel="linear", fit_inverse_transform=True).fit(X)
    pca = decomposition.PCA(3, svd_solver="full").fit(X)
    np.testing.assert_allclose(abs(ours.transform(X)), abs(pca.transform(X)), atol=1e-8)
    np.testing.assert_allclose(ours.eigenvalues_ / (len(X) - 1), pca.explained_variance_)
    back = ours.inverse_transform(ours.transform(X))
    np.testing.assert_allclose(back.mean(axis=0), X.mean(axis=0))
    linear = pca.inverse_transform(pca.transform(X))
    np.testing.assert_allclose(back, linear, atol=1e-6)


def test_inverse_follows_a_curve_that_pca_cannot():
    X, new = helix(500) + 50, helix(200, 1) + 50
    fit = lt.KernelPCA(2, fit_inverse_transform=True).fit(X)
    pca = decomposition.PCA(2).fit(X)
    linear = np.mean(np.sum((pca.inverse_transform(pca.transform(new)) - new) ** 2, axis=1))
    assert -fit.score(new) < linear / 20
    np.testing.assert_allclose(fit.inverse_transform(fit.transform(X)).mean(0), X.mean(0))
    with pytest.raises(NotFittedError, match="fit_inverse_transform"):
        lt.KernelPCA(2).fit(X).inverse_transform(np.zeros((1, 2)))


@pytest.mark.parametrize(("method", "final"), [("nystrom", 1e-4), ("fourier", 600**-0.5)])
def test_approximations_converge(method, final):
    X = rows(800, 3)
    exact = lt.KernelPCA(5).fit(X)
    errors = []
    for size in (20, 100, 600):
        fit = lt.KernelPCA(5, approximation=method, n_features=size).fit(X)
        errors.append(abs(fit.eigenvalues_ / exact.eigenvalues_ - 1).max())
    assert errors[0] > errors[1] > errors[2] < final
    assert (
        abs(np.corrcoef(fit.transform(X + 0.1)[:, 0], exact.transform(X + 0.1)[:, 0])[0, 1]) > 0.99
    )


def test_many_rows_go_to_nystrom_in_bounded_memory():
    X, fit = rows(60_000), lt.KernelPCA(3, n_features=100)
    with pytest.warns(lt.LatentryWarning, match="nystrom"):
        assert extra_memory(lambda: fit.fit(X)) < 60_000 * 100 * 8 / 2
    assert fit.approximation_ == "nystrom"
    with pytest.raises(ValueError, match="at most 50,000 rows"):
        lt.KernelPCA(3, approximation="exact").fit(X)


def test_default_bandwidth_follows_units_and_ignores_an_outlier():
    X, y = make_circles(400, factor=0.3, noise=0.05, random_state=0)
    fit = lt.KernelPCA(3).fit(X)
    assert LogisticRegression().fit(fit.transform(X), y).score(fit.transform(X), y) == 1
    np.testing.assert_allclose(lt.KernelPCA(3).fit(X * 1e4).eigenvalues_, fit.eigenvalues_)
    assert lt.KernelPCA(3).fit(np.vstack([X, [1e6, 0]])).gamma_ == pytest.approx(fit.gamma_, 0.02)


def test_cross_validation_predicts_the_error_on_new_rows():
    X, new = helix(400), helix(1000, seed=1)
    fit = lt.KernelPCA(1, gamma="cv", fit_inverse_transform=True).fit(X)
    search = fit.gamma_search_.set_index("gamma").error
    errors = [
        -lt.KernelPCA(1, gamma=g, fit_inverse_transform=True).fit(X).score(new)
        for g in search.index
    ]
    assert search.index[0] < fit.gamma_ < search.index[-1]
    assert -fit.score(new) < 1.2 * min(errors) < max(errors)
    assert np.corrcoef(search, errors)[0, 1] > 0.9


def test_offset_order_and_container_do_not_matter():
    X = rows(300)
    expected = lt.KernelPCA(3).fit_transform(X)
    order = np.random.default_rng(0).permutation(300)
    np.testing.assert_allclose(lt.KernelPCA(3).fit_transform(X + 1e8), expected, atol=1e-5)
    np.testing.assert_allclose(
        lt.KernelPCA(3).fit_transform(X[order, ::-1]), expected[order], atol=1e-5
    )
    frame = pd.DataFrame(X, columns=list("abcde"))
    np.testing.assert_allclose(
        lt.KernelPCA(3).fit(frame).transform(frame.iloc[:, ::-1]), expected, atol=1e-9
    )
    with pytest.warns(lt.DataWarning, match="'f' is constant"):
        np.testing.assert_allclose(
            lt.KernelPCA(3).fit_transform(frame.assign(f=7)), expected, atol=1e-9
        )


def test_indefinite_kernel_gets_a_message():
    X = rows(100)
    with pytest.warns(lt.DataWarning, match="not positive definite"):
        scores = lt.KernelPCA(2, kernel="sigmoid", gamma=1).fit_transform(X)
    assert np.isfinite(scores).all()
    with pytest.warns(lt.DataWarning), pytest.raises(ValueError, match="not positive definite"):
        lt.KernelPCA(5, kernel="precomputed").fit(-rbf_kernel(X))
    with pytest.raises(ValueError, match="NaN or infinity"):
        lt.KernelPCA(2, kernel="poly", degree=0.5, coef0=-5).fit(X)


@pytest.mark.parametrize("kernel", ["linear", "cosine"])
def test_components_beyond_the_rank_are_zero_with_a_warning(kernel):
    X = rows(300, 3)
    with pytest.warns(lt.IdentificationWarning, match="only 3 of the 5"):
        scores = lt.KernelPCA(5, kernel=kernel).fit_transform(X)
    assert scores.shape == (300, 5) and not scores[:, 3:].any()
    assert lt.KernelPCA(kernel=kernel).fit_transform(X).shape == (300, 3)


def test_max_iter_warns():
    with pytest.warns(lt.ConvergenceWarning, match="max_iter"):
        assert not lt.KernelPCA(3, max_iter=2).fit(rows(400)).converged_


@pytest.mark.parametrize(
    ("options", "X", "message"),
    [
        ({}, [[1, 2], [np.nan, 3], [0, 1]], "row 1, column 0.*PPCA"),
        ({}, [[1, 2], [np.inf, 3], [0, 1]], "row 1, column 0 holds inf"),
        ({"kernel": "precomputed"}, rows(4), "square"),
        ({"kernel": "precomputed"}, rows(5), "symmetric"),
        ({"kernel": "gauss"}, rows(5), "kernel must be one of"),
        ({"gamma": -1}, rows(5), "gamma"),
        ({"gamma": 0}, rows(5), "tells no rows apart"),
        ({"kernel": "poly", "approximation": "fourier"}, rows(5), "rbf"),
    ],
)
def test_bad_input_is_named(options, X, message):
    with pytest.raises(ValueError, match=message):
        lt.KernelPCA(2, **options).fit(X)


@pytest.mark.parametrize("method", ["exact", "nystrom", "fourier"])
def test_save_and_load(method, tmp_path):
    X = rows(80)
    fit = lt.KernelPCA(2, approximation=method, n_features=30, fit_inverse_transform=True).fit(X)
    fit.save(tmp_path / "model")
    assert lt.load(tmp_path / "model").score(X) == fit.score(X)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{}, {"n_components": 2, "approximation": "nystrom"}], ids=str)
def test_scikit_learn_conventions(options):
    check_estimator(lt.KernelPCA(**options))
