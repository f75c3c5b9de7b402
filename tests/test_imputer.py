"""The Imputer, multiple imputation, pooling, diagnostics and anomaly scores."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import covariance_of, dense_conditional, planted
from scipy import stats
from zoo import fitted, rows

import latentry as lt
from benchmarks import imputation
from benchmarks.imputation import at_random, error

quietly = pytest.mark.filterwarnings("ignore")


@quietly
@pytest.mark.parametrize("name", ["iris", "diabetes", "MASS/crabs", "ISLR/Auto"])
def test_it_beats_scikit_learns_imputers(name):
    table = next(imputation.compared([name], at_random, 5))
    assert table["ratio"] < 1.02


def test_intervals_cover_real_skewed_cells():
    X = imputation.table("breast_cancer")
    hidden = at_random(X, np.random.default_rng(0))
    lower, upper = lt.Imputer().fit(Y := np.where(hidden, np.nan, X)).impute_interval(Y)
    assert 0.87 < ((lower <= X) & (upper >= X))[hidden].mean() < 0.93


def test_ozone_stays_non_negative_unless_bounds_say_otherwise(shared):
    air = pd.read_csv(shared / "airquality.csv")
    imputer = lt.Imputer().fit(air)
    for table in (
        imputer.impute(air),
        imputer.impute_interval(air, 0.999)[0],
        *imputer.impute_multiple(air),
    ):
        assert (table >= 0).all(axis=None)
    fills = (
        lt.Imputer(bounds={"Ozone": (20, 60)}).fit(air).impute(air)["Ozone"][air["Ozone"].isna()]
    )
    assert (fills.min(), fills.max()) == (20, 60)


def test_a_rating_scale_keeps_its_range_and_draws_use_its_levels():
    X = np.digitize(planted(400), [-2, -0.7, 0.7, 2]) + 1.0
    X[::4, 0] = X[1::5, 3] = np.nan
    imputer = lt.Imputer().fit(X)
    assert list(imputer.levels_[0]) == [1, 2, 3, 4, 5] and list(imputer.bounds_.loc[0]) == [1, 5]
    means = imputer.transform(X)[np.isnan(X)]
    assert means.min() >= 1 and means.max() <= 5 and (means % 1).any()
    assert set(np.unique(imputer.impute_multiple(X, 5))) == {1, 2, 3, 4, 5}


@quietly
@given(st.integers(0, 999), st.integers(3, 40), st.integers(1, 12), st.floats(0, 0.8))
def test_any_table_is_filled_and_its_cells_are_kept(seed, n_rows, n_columns, missing):
    X = np.exp(planted(n_rows, n_columns, seed=seed))
    X[2:][np.random.default_rng(seed).random(X[2:].shape) < missing] = np.nan
    imputer, seen = lt.Imputer().fit(X), ~np.isnan(X)
    filled, (lower, upper) = imputer.transform(X), imputer.impute_interval(X)
    assert ((lower >= 0) & (lower <= filled) & (filled <= upper) & np.isfinite(upper)).all()
    for table in lower, upper, *imputer.impute_multiple(X, 2):
        assert np.isfinite(table).all() and (table[seen] == X[seen]).all()


@pytest.mark.parametrize(("shape", "share"), [((130, 70), 0.3), ((30, 90), 0.2), ((1000, 60), 0.9)])
def test_short_wide_and_nearly_empty_tables_converge(shape, share):
    X = planted(*shape, k=3)
    hidden = np.random.default_rng(1).random(shape) < share
    imputer = lt.Imputer().fit(Y := np.where(hidden, np.nan, X))
    assert imputer.converged_ and error(X, imputer.transform(Y), hidden) < 0.9


@pytest.mark.parametrize("model", [lt.Imputer(), lt.FactorAnalysis(1)], ids=str)
@quietly
def test_pooled_slopes_are_unbiased_with_honest_errors(model):
    tables = (imputation.slope_study(np.random.default_rng(seed), 1) for seed in range(60))
    pooled = pd.DataFrame(
        imputation.pooled_slope(model.fit(X).impute_multiple(X, 8)) for X in tables
    )
    scores = (pooled["estimate"] - 0.5) / pooled["se"]
    assert abs(scores.mean()) < 0.4 and 0.8 < scores.std() < 1.3


@quietly
@pytest.mark.parametrize("name", ["PPCA", "ICA", "SparseCoding", "BinaryFeatures", "VAE"])
def test_every_model_draws_copies_about_its_own_fills(name):
    X, fit = rows(name, missing=0.1), fitted(name)
    copies, gaps = np.array(fit.impute_multiple(X, 15)), X.isna().to_numpy()
    assert (copies[:, ~gaps] == X.to_numpy()[~gaps]).all()
    lower, upper = (limit.to_numpy() for limit in fit.impute_interval(X))
    assert ((lower < copies) & (copies < upper))[:, gaps].mean() == pytest.approx(0.9, abs=0.06)


def test_pool_follows_rubin_and_barnard():
    estimates, variances, m, complete = [1.1, 0.7, 1.5, 0.9], [0.2, 0.3, 0.25, 0.21], 4, 30
    between = np.var(estimates, ddof=1)
    total = np.mean(variances) + (1 + 1 / m) * between
    share = (1 + 1 / m) * between / total
    old, observed = (m - 1) / share**2, (complete + 1) / (complete + 3) * complete * (1 - share)
    df = old * observed / (old + observed)
    found = lt.pool(estimates, variances, df_complete=complete).iloc[0]
    expected = [1.05, total**0.5, df, *stats.t.interval(0.95, df, 1.05, total**0.5)]
    np.testing.assert_allclose(found[["estimate", "se", "df", "lower", "upper"]], expected)
    assert lt.pool(estimates, variances).loc[0, "df"] == pytest.approx(old)
    with pytest.raises(ValueError, match="at least 2 imputed copies"):
        lt.pool([1.0], [1.0])


def test_the_diagnosis_tells_a_predictable_column_from_noise():
    X = pd.DataFrame(planted(600, missing=0.1)).add_prefix("x")
    X["twin"], X["$noise_$"] = X["x0"] + np.sin(np.arange(600)) / 10, np.cos(np.arange(600) ** 2.0)
    diagnosis = lt.diagnose(lt.Imputer(), X)
    errors = diagnosis.table["relative_rmse"]
    assert errors["twin"] < 0.45 and errors["$noise_$"] == pytest.approx(1, abs=0.05)
    assert diagnosis.coverage == pytest.approx(0.9, abs=0.03)
    for figure in diagnosis.plot(), lt.plot.missing_pattern(X):
        figure.canvas.draw()


def test_anomaly_scores_allow_for_gaps_and_name_the_cell():
    X = planted(2000, missing=0.3)
    fit = lt.FactorAnalysis(2).fit(X)
    assert stats.kstest(fit.anomalies(X)["p_value"], "uniform").pvalue > 0.01
    X[0, 5], seen = 12, ~np.isnan(X[0]) | (np.arange(8) == 5)
    deviation, found = (X[0] - fit.mean_)[seen], fit.anomalies(X[:1]).iloc[0]
    distance = deviation @ np.linalg.solve(covariance_of(fit)[seen][:, seen], deviation)
    assert found["p_value"] == pytest.approx(stats.chi2.sf(distance, seen.sum()), rel=1e-6)
    rest = np.where(np.arange(8) == 5, np.nan, X[0])
    mean, sd = dense_conditional(fit, rest)
    assert fit.cell_scores(X[:1])[0, 5] == pytest.approx((12 - mean[5]) / sd[5])
    assert found["cells"] == (5,) == lt.Imputer().fit(X).anomalies(X)["cells"][0]
