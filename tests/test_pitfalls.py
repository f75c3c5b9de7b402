"""Faults that users have met in other tools, for PPCA, factor analysis and PCA."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from oracles import dense_log_likelihood, planted

import latentry as lt

both = pytest.mark.parametrize("model", [lt.PPCA, lt.FactorAnalysis])
all_three = pytest.mark.parametrize("model", [lt.PPCA, lt.FactorAnalysis, lt.PCA])
gaps = pytest.mark.parametrize("missing", [0, 0.2])


def frame(missing=0.0):
    return pd.DataFrame(planted(missing=missing), range(100, 300), list("abcdefgh"))


def assert_same_fit(one, other, atol=1e-3):
    np.testing.assert_allclose(one.components_, other.components_, atol=atol)


@gaps
def test_units_do_not_change_a_factor_analysis(missing):
    X, units = frame(missing), np.logspace(-3, 3, 8)
    plain, scaled = lt.FactorAnalysis(2).fit(X), lt.FactorAnalysis(2).fit(X * units)
    pd.testing.assert_frame_equal(plain.standardized_loadings_, scaled.standardized_loadings_)
    assert scaled.log_likelihood_ == pytest.approx(
        plain.log_likelihood_ - X.count() @ np.log(units)
    )


@all_three
@pytest.mark.parametrize("shape", [(200, 8), (9000, 8), (60, 700)])
@pytest.mark.filterwarnings("ignore::latentry.IdentificationWarning")
def test_a_large_offset_changes_nothing(model, shape):
    X = planted(*shape)
    assert_same_fit(model(2).fit(X + 1e8), model(2).fit(X), 1e-6)
    narrow = (X + 1e4).astype(np.float32)
    assert_same_fit(model(2).fit(narrow), model(2).fit(narrow.astype(float) - 1e4), 1e-6)


@all_three
def test_order_and_kind_of_input_change_nothing(model):
    X = np.round(10 * planted())
    fit = model(2).fit(X)
    kinds = [
        X[::-1],
        np.asfortranarray(X),
        X.astype(int),
        X.tolist(),
        torch.tensor(X),
        pl.from_numpy(X),
    ]
    for other in [
        *kinds,
        pd.DataFrame(X),
        pd.DataFrame(X).astype({0: "Int64", 1: "float32", 2: object}),
    ]:
        assert_same_fit(model(2).fit(other), fit)
    np.testing.assert_allclose(
        model(2).fit(X[:, ::-1]).components_[:, ::-1], fit.components_, atol=1e-3
    )


@both
def test_every_spelling_of_a_gap_is_one_and_comes_back_as_its_kind(model):
    X = frame(0.2)
    before, fit = X.copy(), model(2).fit(X)
    filled = fit.impute(X)
    pd.testing.assert_frame_equal(X, before)
    pd.testing.assert_frame_equal(filled.where(X.notna()), X)
    pd.testing.assert_frame_equal(fit.impute(X.astype("Float64")), filled)
    pd.testing.assert_frame_equal(fit.impute(X.astype(object).where(X.notna(), pd.NA)), filled)
    pd.testing.assert_frame_equal(
        fit.impute(pl.from_pandas(X)).to_pandas(), filled.reset_index(drop=True)
    )
    torch.testing.assert_close(
        fit.impute(torch.tensor(X.to_numpy())), torch.tensor(filled.to_numpy())
    )
    np.testing.assert_allclose(
        fit.impute(np.ma.masked_equal(X.fillna(-99).to_numpy(), -99)), filled
    )
    assert fit.impute(X.to_numpy(np.float32)).dtype == np.float32


@all_three
@pytest.mark.parametrize("names", [list("abcdefgh"), list(range(8))])
def test_columns_are_matched_by_name(model, names):
    X = frame().set_axis(names, axis=1)
    fit = model(2).fit(X)
    np.testing.assert_allclose(fit.transform(X.iloc[:, ::-1]), fit.transform(X))
    with pytest.raises(ValueError, match=f"missing: {names[0]!r}; not seen at fit: 'z'"):
        fit.transform(X.rename(columns={names[0]: "z"}))
    with pytest.raises(ValueError, match="more than one column is named"):
        model(2).fit(pd.concat([X, X], axis=1))


def test_imputed_columns_keep_the_callers_order():
    X = frame(0.2)
    fit, order = lt.FactorAnalysis(2).fit(X), list("cabhgdef")
    pd.testing.assert_frame_equal(fit.impute(X[order]), fit.impute(X)[order])


@all_three
@pytest.mark.parametrize("k", [1, 2])
def test_standardised_loadings_have_positive_sums(model, k):
    for X in frame(), -frame():
        assert (model(k).fit(X).loadings_.div(X.std(), axis=0).sum() > 0).all()


@both
def test_a_new_pattern_gets_its_conditional_and_an_empty_row_the_prior(model):
    fit, X = model(2).fit(planted()), planted(5, missing=0.5, seed=3)
    X[0] = np.nan
    np.testing.assert_allclose(fit.score_samples(X), dense_log_likelihood(fit, X), atol=1e-10)
    np.testing.assert_array_equal(fit.transform(X)[0], 0)
    np.testing.assert_allclose(fit.impute(X)[0], fit.mean_)


@both
def test_empty_rows_do_not_change_the_fit(model):
    X = planted(missing=0.2)
    assert_same_fit(model(2).fit(np.vstack([np.full((30, 8), np.nan), X])), model(2).fit(X), 3e-3)


@both
def test_a_column_with_nothing_observed_is_named(model):
    with pytest.raises(ValueError, match="nothing is observed in column 'c'"):
        model(2).fit(frame().assign(c=np.nan))


@both
@gaps
def test_a_constant_column_stays_and_changes_nothing(model, missing):
    X = frame(missing)
    wider = X.assign(flat=X["a"] * 0 + 0.1)[["flat", *X]]
    with pytest.warns(lt.DataWarning, match="'flat' is constant"):
        fit = model(2).fit(wider)
    plain = model(2).fit(X)
    np.testing.assert_allclose(fit.loadings_, np.vstack([[0, 0], plain.loadings_]))
    assert fit.score(wider) == pytest.approx(plain.score(X))
    assert (fit.impute(wider)["flat"] == 0.1).all()


@gaps
@pytest.mark.parametrize("slope", [1, -1.8])
def test_a_copy_shares_its_twins_loadings(missing, slope):
    X = frame(missing)
    wider = X.assign(again=slope * X["c"] + 32 * (slope != 1))
    with pytest.warns(lt.DataWarning, match="'again' is a copy of 'c'"):
        fit = lt.FactorAnalysis(2).fit(wider)
    plain = lt.FactorAnalysis(2).fit(X)
    np.testing.assert_allclose(fit.loadings_[:-1], plain.loadings_)
    np.testing.assert_allclose(fit.loadings_.loc["again"], slope * plain.loadings_.loc["c"])
    np.testing.assert_allclose(fit.impute(wider.assign(c=np.nan))["c"], plain.impute(X)["c"])


@gaps
def test_a_uniqueness_that_goes_to_zero_converges_and_is_named(missing):
    rng = np.random.default_rng(0)
    z, other = rng.normal(size=(2, 300, 1))
    X = z + rng.normal(size=(300, 5)) * [0, 1, 1, 1, 1] + 0.5 * other * [0, 1, -1, 1, -1]
    X[:, 1:][rng.random((300, 4)) < missing] = np.nan
    with pytest.warns(lt.IdentificationWarning, match="column 'a' goes to zero"):
        assert lt.FactorAnalysis(1).fit(pd.DataFrame(X, columns=list("abcde"))).converged_


@both
@gaps
@pytest.mark.parametrize(
    "case", ["many factors", "more than columns", "noiseless", "wide", "few rows"]
)
def test_an_unidentified_fit_is_finite_and_warns(model, missing, case):
    rng = np.random.default_rng(0)
    X, k = {
        "many factors": (planted(100, 5), 5),
        "more than columns": (planted(100, 3), 6),
        "noiseless": (rng.normal(size=(60, 2)) @ rng.normal(size=(2, 8)), 3),
        "wide": (planted(15, 40), 2),
        "few rows": (planted(6, 12), 6),
    }[case]
    X[2:][rng.random(X[2:].shape) < missing] = np.nan
    with pytest.warns(lt.IdentificationWarning):
        fit = model(k).fit(X)
    assert fit.converged_
    assert fit.loadings_.shape == (X.shape[1], k)
    assert all(
        np.isfinite(part).all() for part in (fit.components_, fit.impute(X), fit.score_samples(X))
    )


@all_three
@pytest.mark.parametrize(("cell", "shown"), [(np.inf, "inf"), (-1e200, "-1e"), ("oops", "'oops'")])
def test_a_bad_cell_is_named(model, cell, shown):
    fit, X = model(2).fit(frame()), frame().astype({"d": type(cell) if cell != "oops" else object})
    X.loc[117, "d"] = cell
    for verb in fit.fit, fit.transform, fit.score:
        with pytest.raises(ValueError, match=f"row 117, column 'd' holds {shown}"):
            verb(X)
    assert_same_fit(fit, model(2).fit(frame()), 0)


@both
def test_max_iter_warns(model):
    with pytest.warns(lt.ConvergenceWarning, match="max_iter") as caught:
        fit = model(2, max_iter=1).fit(planted(missing=0.3))
    assert (fit.converged_, fit.n_iter_, caught[0].filename) == (False, 1, __file__)


@both
@pytest.mark.parametrize(
    "bad",
    [{"n_components": 0}, {"n_components": 1.5}, {"engine": "nuts"}, {"tol": -1}, {"n_init": 0}],
)
def test_a_bad_argument_is_named(model, bad):
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        model(**bad).fit(planted())
