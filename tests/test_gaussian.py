"""PPCA and factor analysis against R, dense formulas and planted truth."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import covariance_of, dense_conditional, dense_log_likelihood, planted
from scipy.optimize import minimize
from scipy.stats import norm
from sklearn import datasets, decomposition
from sklearn.utils.estimator_checks import check_estimator
from threadpoolctl import threadpool_info, threadpool_limits

import latentry as lt

pytestmark = pytest.mark.filterwarnings("ignore::latentry.IdentificationWarning")
both = pytest.mark.parametrize("model", [lt.PPCA, lt.FactorAnalysis])
SETS = ["bfi", "holzinger", "mtcars", "attitude", "airquality", "wine", "harman74", "swiss"]


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("seed", range(3))
def test_reaches_rs_likelihood(name, seed, shared, reference):
    case = reference[name]
    X, fit = (
        pd.read_csv(shared / case["file"]),
        lt.FactorAnalysis(case["n_components"], random_state=seed),
    )
    fit = fit.fit_covariance(X, case["n_obs"]) if name == "harman74" else fit.fit(X)
    assert fit.converged_
    assert fit.log_likelihood_ == pytest.approx(case["loglik"], abs=0.01)
    np.testing.assert_allclose(fit.uniquenesses_, case["uniquenesses"], atol=2e-3)


def best_of_many_starts(X, k, n_starts):
    """The profile likelihood under L-BFGS-B, as R's factanal has it."""
    correlation, rng = np.corrcoef(X.T), np.random.default_rng(0)

    def cost(logs):
        values, vectors = np.linalg.eigh(correlation * np.outer(*[np.exp(-logs / 2)] * 2))
        rest = (np.arange(len(values)) < len(values) - k) | (values < 1)
        value = logs.sum() + values[rest].sum() + (np.log(values[~rest]) + 1).sum()
        return value, vectors[:, rest] ** 2 @ (1 - values[rest])

    starts, bounds = rng.uniform(-3, 0, (n_starts, X.shape[1])), [(np.log(1e-6), 0)] * X.shape[1]
    best = min(minimize(cost, start, jac=True, bounds=bounds).fun for start in starts)
    return -len(X) / 2 * (best + np.log(2 * np.pi * X.var(axis=0)).sum())


@pytest.mark.parametrize("name", ["diabetes", "breast_cancer", "wine"])
@pytest.mark.parametrize("k", [1, 2, 4])
def test_finds_the_best_optimum_of_real_tables(name, k):
    X = getattr(datasets, f"load_{name}")().data
    assert lt.FactorAnalysis(k).fit(X).log_likelihood_ > best_of_many_starts(X, k, 12) - 0.01


@pytest.mark.parametrize("n_columns", [50, 130])
def test_too_few_factors_are_the_best_ones(n_columns):
    for seed in range(4):
        X = planted(500, n_columns, 5, seed=seed)
        peer = decomposition.FactorAnalysis(4, svd_method="lapack").fit(X)
        assert lt.FactorAnalysis(4).fit(X).score(X) > peer.score(X) - 1e-5


@both
@given(
    n_rows=st.integers(20, 80),
    n_columns=st.integers(3, 9),
    k=st.integers(1, 3),
    missing=st.sampled_from([0, 0.1, 0.4]),
    seed=st.integers(0, 99),
)
def test_terms_add_up_to_the_dense_likelihood(model, n_rows, n_columns, k, missing, seed):
    X = planted(n_rows, n_columns, k, missing, seed)
    fit = model(k).fit(X)
    dense = dense_log_likelihood(fit, X)
    np.testing.assert_allclose(fit.score_samples(X), dense, atol=1e-7)
    np.testing.assert_allclose(fit.history_.iloc[-1], fit.elbo(X), rtol=1e-7, atol=1e-6)
    assert fit.log_likelihood_ == pytest.approx(dense.sum())
    assert (np.diff(fit.history_["elbo"]) >= 0).all()
    assert len(fit.history_) == fit.n_iter_


@pytest.mark.parametrize("shape", [(300, 10), (300, 150), (40, 700)])
def test_complete_ppca_is_the_eigendecomposition(shape):
    X = planted(*shape, 3)
    values, vectors = np.linalg.eigh(np.cov(X.T, bias=True))
    noise = values[:-3].mean()
    signal = (vectors[:, -3:] * (values[-3:] - noise)) @ vectors[:, -3:].T
    fit = lt.PPCA(3).fit(X)
    np.testing.assert_allclose(fit.noise_variance_, noise)
    np.testing.assert_allclose(fit.components_.T @ fit.components_, signal, atol=1e-5)


@both
@pytest.mark.parametrize("missing", [0, 0.2])
def test_textbook_em_reaches_the_same_answer_in_more_steps(model, missing):
    X = planted(missing=missing)
    fast, slow = model(2).fit(X), model(2, accelerate=False).fit(X)
    assert slow.log_likelihood_ == pytest.approx(fast.log_likelihood_, abs=1e-3)
    assert slow.n_iter_ > 2 * fast.n_iter_
    assert (np.diff(slow.history_["elbo"]) >= 0).all()


@both
@pytest.mark.parametrize(
    ("shape", "missing"), [((9000, 12), 0.001), ((400, 600), 0), ((300, 140), 0.3)]
)
def test_large_tables_agree_with_pyro(model, shape, missing):
    X = planted(*shape, 3, missing)
    X[: len(X) // 2] = np.nan_to_num(X[: len(X) // 2])  # complete blocks beside ones with gaps
    assert lt.crosscheck(model(3).fit(X), X, engines=()).passed


def test_recovers_planted_parameters():
    rng = np.random.default_rng(0)
    loadings, sd = rng.normal(size=(12, 3)), rng.uniform(0.5, 1.5, 12)
    X = rng.normal(size=(20_000, 3)) @ loadings.T + sd * rng.normal(size=(20_000, 12))
    fit = lt.FactorAnalysis(3).fit(np.where(rng.random(X.shape) < 0.3, np.nan, X))
    error = fit.components_.T @ fit.components_ - loadings @ loadings.T
    assert np.linalg.norm(error) < 0.04 * np.linalg.norm(loadings @ loadings.T)
    np.testing.assert_allclose(fit.noise_variance_, sd**2, atol=0.08)


@both
def test_imputations_and_intervals_are_the_dense_conditionals(model):
    fit, X = model(2).fit(planted() * np.logspace(-1, 1, 8)), planted(30, missing=0.4, seed=1)
    X[0] = np.nan
    mean, sd = map(np.array, zip(*(dense_conditional(fit, row) for row in X), strict=True))
    filled, (lower, upper) = fit.impute(X), fit.impute_interval(X, 0.8)
    np.testing.assert_allclose(filled, mean, atol=1e-9)
    np.testing.assert_allclose(
        [lower, upper], [mean + norm.ppf(p) * sd for p in (0.1, 0.9)], atol=1e-9
    )
    np.testing.assert_array_equal(filled[~np.isnan(X)], X[~np.isnan(X)])
    np.testing.assert_allclose(
        fit.inverse_transform(fit.transform(X))[np.isnan(X)], mean[np.isnan(X)]
    )


@both
def test_samples_follow_the_model(model):
    fit = model(2).fit(planted())
    np.testing.assert_allclose(fit.get_covariance(), covariance_of(fit))
    draws = fit.sample(100_000)
    np.testing.assert_allclose(np.cov(draws.T), covariance_of(fit), atol=0.1)
    np.testing.assert_allclose(draws.mean(axis=0), fit.mean_, atol=0.03)


def test_scaled_ppca_is_ppca_of_standardised_columns():
    X = planted(missing=0.1) * np.logspace(-2, 2, 8)
    sd = np.nanstd(X, axis=0)
    np.testing.assert_allclose(
        lt.PPCA(2, scale=True).fit(X).impute(X), lt.PPCA(2).fit(X / sd).impute(X / sd) * sd
    )


def test_a_covariance_matrix_gives_the_fit_of_its_rows():
    X = pd.DataFrame(planted(), columns=list("abcdefgh"))
    fit = lt.FactorAnalysis(2).fit_covariance(X.cov(ddof=0).iloc[::-1], len(X))
    pd.testing.assert_frame_equal(fit.loadings_, lt.FactorAnalysis(2).fit(X).loadings_)


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        (np.ones((2, 3)), "square"),
        ([[1, 0.5], [0.2, 1]], "symmetric"),
        ([[1, 2], [2, 1]], "positive semi-definite"),
        ([[1, np.nan], [np.nan, 1]], "row 0, column 1"),
    ],
)
def test_a_matrix_that_is_no_covariance_is_refused(matrix, cause):
    with pytest.raises(ValueError, match=cause):
        lt.FactorAnalysis(1).fit_covariance(matrix, 50)


def test_the_answer_does_not_depend_on_threads_and_their_count_is_restored():
    X, fits = planted(12_000, 10, missing=0.2), []
    for threads in 1, 2:
        with threadpool_limits(threads, "blas"):
            fits.append(lt.FactorAnalysis(2).fit(X).components_)
            assert {
                lib["num_threads"] for lib in threadpool_info() if lib["user_api"] == "blas"
            } == {threads}
    np.testing.assert_array_equal(*fits)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", [lt.PPCA, lt.FactorAnalysis, lt.PCA])
def test_follows_scikit_learn(model):
    results = check_estimator(model())
    assert sum(result["status"] == "passed" for result in results) > 40
