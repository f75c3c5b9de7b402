import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.utils.estimator_checks import check_estimator

import latentry as lt


def planted(n, d, rank, missing=0.0, size=10.0, noise=0.0, seed=0):
    """The data, its low-rank part, and its gross errors in the observed cells."""
    rng = np.random.default_rng(seed)
    low = rng.normal(size=(n, rank)) @ rng.normal(size=(rank, d))
    errors = (rng.random((n, d)) < 0.1) * rng.uniform(-size, size, (n, d)) * rank**0.5
    hidden = rng.random((n, d)) < missing
    X = low + errors + noise * rng.normal(size=(n, d))
    return np.where(hidden, np.nan, X), low, errors * ~hidden


def distance(found, truth):
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)


@pytest.mark.parametrize("missing", [0, 0.1])
@pytest.mark.parametrize("size", [1, 10, 1e6])
@pytest.mark.parametrize("shape", [(300, 300), (100, 100), (1000, 60), (100, 500), (600, 20)])
def test_recovers_a_planted_matrix(shape, size, missing):
    X, low, errors = planted(*shape, min(shape) // 20, missing, size)
    before = X.copy()
    fit = lt.RobustPCA().fit(X)
    assert distance(fit.low_rank_, low) < 1e-6
    assert distance(fit.sparse_, errors) < 1e-5
    assert np.mean((fit.sparse_ != 0) != (errors != 0)) < 1e-4
    assert fit.converged_ and fit.rank_ == min(shape) // 20
    np.testing.assert_array_equal(X, before)


@given(st.integers(60, 200), st.integers(60, 200), st.integers(0, 999), st.integers(-30, 30))
def test_recovers_at_any_shape_and_in_any_units(n, d, seed, power):
    X, low, _ = planted(n, d, min(n, d) // 20, missing=0.1 * (seed % 2), seed=seed)
    assert distance(lt.RobustPCA().fit(X * 10.0**power).low_rank_, low * 10.0**power) < 1e-6


@pytest.mark.parametrize("lam", [0.11, 0.15, 0.3])
def test_reaches_the_convex_minimum_where_nothing_is_planted(lam):
    X = np.random.default_rng(0).normal(size=(50, 30)) * np.linspace(1, 10, 30)
    low, multiplier, mu = np.zeros_like(X), np.zeros_like(X), 0.1
    for _ in range(600):  # textbook ADMM, with a full SVD
        rest = X - low + multiplier / mu
        errors = np.sign(rest) * np.maximum(abs(rest) - lam / mu, 0)
        left, values, right = np.linalg.svd(X - errors + multiplier / mu, full_matrices=False)
        low = left * np.maximum(values - 1 / mu, 0) @ right
        multiplier += mu * (X - low - errors)

    def objective(L):
        return np.linalg.norm(L, "nuc") + lam * abs(X - L).sum()

    fit = lt.RobustPCA(lam=lam).fit(X)
    assert objective(fit.low_rank_) == pytest.approx(objective(low), rel=1e-3)
    np.testing.assert_allclose(fit.low_rank_ + fit.sparse_, X, atol=1e-3)


def test_lam_empties_one_part_or_the_other():
    X = planted(60, 40, 2)[0]
    assert not lt.RobustPCA(lam=10).fit(X).sparse_.any()
    with pytest.warns(lt.IdentificationWarning, match="rank 0"):
        fit = lt.RobustPCA(lam=1e-3).fit(X)
    assert fit.converged_ and not fit.low_rank_.any()
    np.testing.assert_allclose(fit.sparse_, X)


@pytest.mark.parametrize("noise", [0.01, 0.3])
@pytest.mark.parametrize("known", [True, False])
def test_dense_noise(noise, known):
    X, low, errors = planted(200, 100, 5, missing=0.1, noise=noise)
    fit = lt.RobustPCA(noise=noise if known else "auto").fit(X)
    # What least squares would leave, given the rank and the places of the errors.
    oracle = noise * np.sqrt(5 * 295 / 0.81) / np.linalg.norm(low)
    assert fit.rank_ == 5 and distance(fit.low_rank_, low) < 1.15 * oracle
    assert fit.noise_ == pytest.approx(noise, rel=0.1)
    assert fit.sparse_[abs(errors) > 8 * noise].all()
    assert np.mean(fit.sparse_[errors == 0] != 0) < 1e-3


def test_search_finds_the_best_lam_where_the_default_fails():
    X, low, _ = planted(80, 80, 22, seed=1)
    X = np.where(np.random.default_rng(0).random(X.shape) < 0.7, low, X)
    searched = lt.RobustPCA(lam="cv").fit(X)
    lams = searched.lam_search_.lam[1:]
    fits = [lt.RobustPCA(lam=lam).fit(X) for lam in lams]
    assert all(fit.converged_ for fit in fits)
    assert searched.lam_ == lams.iloc[np.argmin([distance(fit.low_rank_, low) for fit in fits])]
    assert distance(searched.low_rank_, low) < distance(lt.RobustPCA().fit(X).low_rank_, low)


def test_components_are_the_pca_of_the_clean_matrix():
    X, low, _ = planted(150, 100, 4)
    fit, pca = lt.RobustPCA(3).fit(X + 3), PCA(3, svd_solver="full").fit(low + 3)
    np.testing.assert_allclose(fit.components_, pca.components_, atol=1e-5)
    np.testing.assert_allclose(fit.explained_variance_, pca.explained_variance_, rtol=1e-5)
    np.testing.assert_allclose(fit.scores_, pca.transform(low + 3), atol=1e-4)
    np.testing.assert_allclose(fit.transform(X + 3), fit.scores_, atol=1e-4)
    with pytest.warns(lt.IdentificationWarning, match="rank 4"):
        assert lt.RobustPCA(6).fit_transform(X).shape == (150, 6)


@pytest.mark.parametrize("size", [10, 1e6])
def test_new_rows_are_cleaned_and_filled(size):
    X, low, _ = planted(300, 100, 5, missing=0.1, size=size)
    fit, new = lt.RobustPCA().fit(X[:200]), X[200:]
    assert distance(fit.inverse_transform(fit.transform(new)), low[200:]) < 1e-6
    np.testing.assert_allclose(fit.impute(new), np.where(np.isnan(new), low[200:], new), atol=1e-5)
    assert not fit.transform(np.full((1, 100), np.nan)).any()


def test_offset_constant_column_and_empty_row():
    X, low, _ = planted(150, 80, 3)
    assert distance(lt.RobustPCA().fit(X + 1e8).low_rank_ - 1e8, low) < 1e-6
    X[5] = np.nan
    with pytest.warns(lt.DataWarning, match="column 80 is constant"):
        fit = lt.RobustPCA().fit(np.column_stack([X, X[:, 0] * 0 + 9]))
    assert distance(np.delete(fit.low_rank_, 5, 0)[:, :80], np.delete(low, 5, 0)) < 1e-6
    np.testing.assert_allclose(fit.low_rank_[5], fit.mean_)
    assert (fit.low_rank_[:, 80] == 9).all()


def test_frames_keep_their_labels_through_a_file(tmp_path):
    frame = pd.DataFrame(planted(60, 40, 2)[0], index=range(100, 160)).add_prefix("c")
    fit = lt.RobustPCA().fit(frame)
    fit.save(tmp_path / "model")
    loaded = lt.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.low_rank_ + loaded.sparse_, frame, atol=1e-4)
    np.testing.assert_array_equal(loaded.transform(frame.iloc[:, ::-1]), fit.transform(frame))


def test_max_iter_warns():
    with pytest.warns(lt.ConvergenceWarning, match="max_iter"):
        assert not lt.RobustPCA(max_iter=3).fit(planted(60, 40, 2)[0]).converged_


@pytest.mark.parametrize(
    ("options", "X", "message"),
    [
        ({}, [[1, np.nan], [2, np.nan]], "nothing is observed in column 1"),
        ({}, [[1, 2], [np.inf, 3]], "row 1, column 0 holds inf"),
        ({"lam": 0}, np.eye(3), "lam"),
        ({"noise": "loud"}, np.eye(3), "noise"),
    ],
)
def test_bad_input_is_named(options, X, message):
    with pytest.raises(ValueError, match=message):
        lt.RobustPCA(**options).fit(X)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_scikit_learn_conventions():
    check_estimator(lt.RobustPCA())
