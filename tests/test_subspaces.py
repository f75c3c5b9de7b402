import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import subspace_angles
from scipy.stats import multivariate_normal
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.linear_model import LassoLars
from sklearn.utils.estimator_checks import check_estimator

import latentry as lt
from benchmarks.subspaces import accuracy, planted
from latentry.methods import self_expression, vanishing
from latentry.methods.union import directions

each_method = pytest.mark.parametrize(
    "model",
    [lt.GeneralizedPCA(3), lt.SubspaceClustering(3), lt.SubspaceClustering(3, method="lrr")],
    ids=["gpca", "ssc", "lrr"],
)


@each_method
@given(n=st.integers(25, 200), seed=st.integers(0, 9999))
def test_independent_subspaces_are_found_exactly(model, n, seed):
    X, truth, bases = planted((2, 2, 3), 10, n, seed=seed)
    fit = clone(model).fit(X)
    np.testing.assert_array_equal(fit.labels_, truth)
    assert fit.dims_.tolist() == [2, 2, 3]
    assert max(subspace_angles(*pair).max() for pair in zip(fit.bases_, bases, strict=True)) < 1e-7


@each_method
@pytest.mark.parametrize(("n", "seed"), [(40, 0), (100, 1), (100, 2), (600, 3)])
def test_one_per_cent_noise(model, n, seed):
    X, truth, _ = planted((2, 2, 3), 10, n, noise=0.01, seed=seed)
    fit = clone(model).fit(X)
    assert accuracy(truth, fit.labels_) > 0.98 and sorted(fit.dims_) == [2, 2, 3]
    assert fit.noise_variance_ == pytest.approx(1e-4, rel=0.2)
    np.testing.assert_array_equal(fit.predict(X), fit.labels_)


def test_likelihood_is_that_of_the_gaussian_mixture():
    X = planted((1, 2), 4, 50, noise=0.05, affine=True)[0]
    fit = lt.GeneralizedPCA(2, affine=True).fit(X)
    density = 0
    for j, basis in enumerate(fit.bases_):
        own, inside = X[fit.labels_ == j], basis @ basis.T
        covariance = inside @ np.cov(own.T, bias=True) @ inside
        covariance += fit.noise_variance_ * (np.eye(4) - inside)
        density += len(own) / len(X) * multivariate_normal(own.mean(axis=0), covariance).pdf(X)
    np.testing.assert_allclose(fit.score_samples(X), np.log(density))
    assert fit.log_likelihood_ == pytest.approx(np.log(density).sum())
    assert fit.n_parameters_ == 1 + 1 + 2 * 4 + 4 + 7


@each_method
def test_affine_subspaces_far_from_the_origin(model):
    X, truth, _ = planted((1, 2, 2), 5, 80, noise=0.005, affine=True)
    fit = clone(model).set_params(affine=True).fit(X + 1e8)
    assert accuracy(truth, fit.labels_) > 0.99 and fit.dims_.tolist() == [1, 2, 2]
    np.testing.assert_allclose(fit.offsets_[0] - 1e8, X[:80].mean(axis=0), atol=0.02)


@each_method
def test_new_rows_frames_and_files(model, tmp_path):
    X, truth, bases = planted((2, 2, 3), 10, 60)
    frame = pd.DataFrame(X).add_prefix("c")
    clone(model).fit(frame[::2]).save(tmp_path / "model")
    fit, new = lt.load(tmp_path / "model"), frame.iloc[1::2, ::-1]
    np.testing.assert_array_equal(fit.predict(new), truth[1::2])
    expected = [np.linalg.norm(X[1::2] - X[1::2] @ basis @ basis.T, axis=1) for basis in bases]
    np.testing.assert_allclose(fit.transform(new), np.transpose(expected), atol=1e-7)


@each_method
@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_units_copies_zero_rows_and_order(model, unit):
    X, truth, _ = planted((1, 2, 3), 8, 40)
    order = np.random.default_rng(0).permutation(np.tile(np.arange(120), 2))
    labels = clone(model).fit_predict(np.vstack([X[order], np.zeros(8)]) * unit)
    assert accuracy(truth[order], labels[:-1]) == 1


@each_method
@pytest.mark.parametrize("n_dims", [(3, 2, 2), 4])
def test_given_dimensions(model, n_dims):
    X, truth, _ = planted((2, 3, 2), 12, 80, noise=0.01)
    fit = clone(model).set_params(n_dims=n_dims).fit(X)
    assert accuracy(truth, fit.labels_) > 0.98
    assert fit.dims_.tolist() == ([4, 4, 4] if n_dims == 4 else [2, 3, 2])


@pytest.mark.parametrize("noise", [0, 0.005])
@pytest.mark.parametrize(
    ("dims", "n_columns", "affine"),
    [
        ((2,), 5, False),
        ((2, 2, 3), 10, False),
        ((1, 1, 2), 3, False),
        ((2, 2, 2, 2), 3, False),
        ((4, 4), 5, False),
        ((1, 1, 1), 2, True),
    ],
)
def test_generalized_pca_finds_the_number_and_dimensions(dims, n_columns, affine, noise):
    X, truth, _ = planted(dims, n_columns, 100, noise, affine, seed=1)
    fit = lt.GeneralizedPCA(affine=affine).fit(X)
    assert sorted(fit.dims_) == sorted(dims)
    assert accuracy(truth, fit.labels_) >= (0.97 if noise else 1)


def test_gradients_of_the_vanishing_polynomials_are_the_normals():
    X, truth, bases = planted((1, 2, 2), 4, 50)
    exponents = vanishing.all_exponents(4, 3)
    slopes = vanishing.gradients(X, exponents, vanishing.vanishing_polynomials(X, exponents))
    for row in (0, 50, 100):
        inside = np.linalg.norm(bases[truth[row]].T @ slopes[row])
        assert inside < 1e-4 * np.linalg.norm(slopes[row])


def test_generalized_pca_states_its_limit():
    X = planted((8,) * 6, 50, 100)[0]
    with pytest.raises(ValueError, match=r"3,003 monomials.*1,000"):
        lt.GeneralizedPCA(6, n_dims=8).fit(X)
    with pytest.warns(lt.IdentificationWarning, match="monomials"):
        lt.GeneralizedPCA(6).fit(X)


@pytest.mark.parametrize(("noise", "alpha"), [(0, 20), (0.05, 5), (0.05, 200)])
def test_sparse_coefficients_solve_the_lasso(noise, alpha):
    points = directions(planted((2, 3, 4), 12, 30, noise)[0], affine=False)
    found = self_expression.sparse_coefficients(points, alpha).toarray()
    assert not found.diagonal().any()
    for i in range(0, 90, 7):
        others = np.delete(points, i, axis=0)
        penalty = abs(others @ points[i]).max() / alpha
        peer = LassoLars(penalty / points.shape[1], fit_intercept=False).fit(others.T, points[i])
        ours, theirs = (
            np.sum((points[i] - c @ others) ** 2) / 2 + penalty * abs(c).sum()
            for c in (np.delete(found[i], i), peer.coef_)
        )
        assert ours <= theirs + 1e-8


def test_low_rank_coefficients_are_a_fixed_point_of_proximal_descent():
    points = directions(planted((2, 3), 8, 20, 0.05)[0], affine=False)
    factor = self_expression.low_rank_factor(points, 5)
    Z, weight = factor @ factor.T, (5 / np.linalg.norm(points, 2)) ** 2
    left, values, right = np.linalg.svd(Z + 0.01 * weight * (points - Z @ points) @ points.T)
    np.testing.assert_allclose(left * np.maximum(values - 0.01, 0) @ right, Z, atol=1e-10)


@pytest.mark.parametrize("method", ["ssc", "lrr"])
def test_affinity_stays_within_independent_subspaces(method):
    X, truth, _ = planted((3, 3, 3), 30, 50)
    affinity = lt.SubspaceClustering(3, method=method).fit(X).affinity_matrix_.toarray()
    assert affinity[truth[:, None] != truth].sum() < 0.01 * affinity.sum()
    np.testing.assert_array_equal(affinity, affinity.T)


@pytest.mark.parametrize("method", ["ssc", "lrr"])
def test_digits(method):
    X, y = load_digits(return_X_y=True)
    assert accuracy(y, lt.SubspaceClustering(10, method=method).fit_predict(X)) > 0.8


@each_method
@pytest.mark.parametrize(
    ("options", "X", "message"),
    [
        ({}, np.eye(2), "at least 3 rows"),
        ({}, [[1, 2], [3, np.nan], [0, 1]], "row 1, column 1.*Imputer"),
        ({"n_dims": 4}, np.eye(4), "n_dims must be below"),
        ({"n_dims": (1, 2)}, np.eye(4), "2 entries for 3 clusters"),
        ({"n_clusters": 0}, np.eye(4), "n_clusters"),
    ],
)
def test_bad_input_is_named(model, options, X, message):
    with pytest.raises(ValueError, match=message):
        clone(model).set_params(**options).fit(X)


@each_method
@pytest.mark.parametrize("value", [0, 1])
def test_identical_rows_warn(model, value):
    with pytest.warns(lt.IdentificationWarning, match="only 1 of the 3"):
        assert not clone(model).fit_predict(np.full((20, 4), value)).any()


@each_method
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_scikit_learn_conventions(model):
    check_estimator(model)
