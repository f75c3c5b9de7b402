"""Rotated estimators, their standard errors and their tests of fit."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_normal
from sklearn.base import clone
from sklearn.datasets import load_wine

import latentry as lt
from latentry.core import Block, Linear
from latentry.inference.information import observed_information

PATTERN = np.repeat([[0.85, 0.1], [0.0, 0.65]], 4, axis=0)
PHI = np.array([[1, 0.4], [0.4, 1]])


def questionnaire(n=400, missing=0.0, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.multivariate_normal([0, 0], PHI, n) @ PATTERN.T + 0.6 * rng.standard_normal((n, 8))
    X[rng.random(X.shape) < missing] = np.nan
    return pd.DataFrame(X + 3, columns=list("abcdefgh"))


def dense_log_likelihood(X, mean, covariance):
    total, seen = 0.0, ~np.isnan(X)
    for pattern in np.unique(seen[seen.any(axis=1)], axis=0):
        rows = X[(seen == pattern).all(axis=1)][:, pattern]
        total += (
            multivariate_normal(mean[pattern], covariance[pattern][:, pattern]).logpdf(rows).sum()
        )
    return total


@pytest.mark.parametrize("name", ["bfi", "holzinger", "harman74"])
def test_rotated_fits_match_r(shared, reference, name):
    answer = reference[name]
    data, fit = pd.read_csv(shared / answer["file"]), lt.FactorAnalysis(answer["n_components"])
    if answer["input"] == "rows":
        fit.fit(data)
    else:
        fit.fit_covariance(data.select_dtypes("number"), answer["n_obs"])
    for method, r in answer["rotations"].items():
        turned = fit.rotate(method)
        phi = r.get("phi_converged", r.get("phi", np.eye(fit.n_components)))
        pattern = r.get("loadings_converged", r["loadings"])
        assert np.abs(turned.standardized_loadings_.to_numpy() - pattern).max() < 1e-3
        assert np.abs(turned.factor_correlation_.to_numpy() - phi).max() < 1e-3


@pytest.mark.parametrize("method", ["geomin", "oblimin"])
def test_statistics_and_errors_match_lavaan(shared, reference, method):
    lavaan = reference["holzinger"]["lavaan"]
    fit = lt.FactorAnalysis(3, rotation=method).fit(pd.read_csv(shared / "holzinger.csv"))
    found = fit.fit_statistics().drop(["log_likelihood", "n_obs"])
    assert np.allclose(found, [lavaan[name] for name in found.index], rtol=0, atol=1e-3)
    errors = fit.loadings_se()[["F2", "F1", "F3"]]
    assert np.allclose(errors, lavaan[method]["loadings_se_numeric"], rtol=1e-2, atol=0)
    errors = fit.set_params(tol=1e-12).fit(pd.read_csv(shared / "holzinger.csv")).loadings_se()
    assert np.allclose(errors[["F2", "F1", "F3"]], lavaan[method]["loadings_se_numeric"], rtol=2e-4)


def test_statistics_with_missing_cells_match_lavaan_and_psych(shared):
    """From lavaan 0.6-14's efa(missing = "fiml"), and psych 2.2.9 on the complete rows."""
    bfi = pd.read_csv(shared / "bfi.csv")
    lavaan = {"chisq": 1748.106, "df": 185, "rmsea": 0.054932, "cfi": 0.920697, "tli": 0.8714}
    lavaan |= {"srmr": 0.027806, "npar": 165, "rmsea_ci_upper": 0.0573}
    found = lt.FactorAnalysis(5).fit(bfi).fit_statistics()
    assert found[list(lavaan)].to_dict() == pytest.approx(lavaan, rel=1e-6, abs=1e-5)
    assert lt.kmo(bfi.dropna()).overall == pytest.approx(0.8486452)
    assert lt.bartlett(bfi.dropna()).tolist() == pytest.approx([18146.07, 300, 0])


@given(
    st.sampled_from([lt.FactorAnalysis, lt.PPCA, lt.PCA]),
    st.sampled_from(["varimax", "promax", "oblimin", "geomin", "bifactor"]),
    st.integers(0, 100),
)
def test_rotation_changes_no_likelihood_imputation_or_reconstruction(kind, method, seed):
    X = questionnaire(200, 0.1 * (kind is not lt.PCA), seed)
    plain, fit = kind(2).fit(X), kind(2, rotation=method).fit(X)
    assert fit.score(X) == plain.score(X)
    assert np.allclose(*(f.inverse_transform(f.transform(X)) for f in (fit, plain)))
    L, phi, W = fit.loadings_, fit.factor_correlation_, plain.loadings_
    assert np.allclose(L @ phi @ L.T, W @ W.T)
    assert np.allclose(fit.structure_, fit.standardized_loadings_ @ phi)
    assert np.allclose(
        fit.transform(X) @ L.T + fit.mean_, plain.inverse_transform(plain.transform(X))
    )
    assert fit.factor_variance_.loc["ss_loadings"].sum() == pytest.approx(
        plain.communalities_.sum()
    )
    if kind is lt.PCA:
        assert np.allclose(np.cov(fit.transform(X).T), phi)
    else:
        assert np.allclose(fit.impute(X), plain.impute(X))


def test_units_offsets_and_column_order_change_no_standardised_result():
    X, units = questionnaire(missing=0.1), np.geomspace(1e-3, 1e3, 8)
    fit = lt.FactorAnalysis(2, rotation="oblimin", tol=1e-11).fit(X)
    other = clone(fit).fit((X * units + 1e4).iloc[:, ::-1])
    assert np.allclose(other.standardized_loadings_[::-1], fit.standardized_loadings_, atol=1e-5)
    assert np.allclose(other.loadings_se()[::-1] / units[:, None], fit.loadings_se(), atol=1e-5)
    assert np.allclose(other.fit_statistics()[:9], fit.fit_statistics()[:9], atol=1e-4)


def test_a_constant_and_a_copy_leave_the_other_columns_results_alone():
    X = questionnaire()
    fit = lt.FactorAnalysis(2, rotation="promax").fit(X)
    with pytest.warns(lt.DataWarning):
        more = clone(fit).fit(X.assign(flat=1.0, minus=-2 * X["a"]))
    assert np.allclose(more.loadings_, [*fit.loadings_.values, [0, 0], -2 * fit.loadings_.loc["a"]])
    errors = fit.loadings_se()
    assert np.allclose(more.loadings_se(), [*errors.values, [0, 0], 2 * errors.loc["a"]])
    assert np.allclose(more.fit_statistics(), fit.fit_statistics())


def test_scores_follow_the_dense_formulas():
    X = questionnaire(missing=0.15)
    X.iloc[0] = np.nan
    fit = lt.FactorAnalysis(2, rotation="oblimin").fit(X)
    regression, bartlett = fit.transform(X), fit.set_params(scores="bartlett").transform(X)
    assert not regression[0].any() and not bartlett[0].any()
    for i in range(1, 20):
        seen = X.iloc[i].notna().to_numpy()
        L, x = fit.loadings_.to_numpy()[seen], (X.iloc[i] - fit.mean_).to_numpy()[seen]
        solved = np.linalg.solve(fit.get_covariance()[seen][:, seen], x)
        assert np.allclose(regression[i], fit.factor_correlation_ @ L.T @ solved)
        sd = np.sqrt(fit.noise_variance_[seen])
        assert np.allclose(bartlett[i], np.linalg.lstsq(L / sd[:, None], x / sd)[0])


def test_a_target_is_matched_by_name_and_survives_saving(tmp_path):
    X = questionnaire()
    target = pd.DataFrame(np.where(PATTERN[:, ::-1] > 0.5, np.nan, 0), X.columns)
    fit = lt.FactorAnalysis(2, rotation=lt.Rotation("target", target=target[::-1])).fit(X)
    assert (fit.standardized_loadings_.idxmax(axis=1) == ["F2"] * 4 + ["F1"] * 4).all()
    fit.save(tmp_path / "model")
    assert lt.load(tmp_path / "model").loadings_se().equals(fit.loadings_se())
    with pytest.raises(ValueError, match="no row for column 'a'"):
        fit.rotate(lt.Rotation("target", target=target.rename({"a": "z"})))


def test_the_observed_information_is_the_likelihoods_curvature():
    X, rng = questionnaire(60, 0.2).to_numpy(), np.random.default_rng(0)
    at = np.concatenate([PATTERN.ravel(), np.full(8, 0.5), np.full(8, 2.8)])

    def height(vector):
        W = vector[:16].reshape(8, 2)
        return dense_log_likelihood(X, vector[24:], W @ W.T + np.diag(vector[16:24]))

    block = Block(np.nan_to_num(X), ~np.isnan(X))
    information = observed_information(Linear(PATTERN, at[24:], at[16:24]), block)
    for step in 1e-4 * rng.standard_normal((3, 32)):
        curvature = 2 * height(at) - height(at + step) - height(at - step)
        assert step @ information @ step == pytest.approx(curvature, rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "rotation", "missing"),
    [
        (lt.FactorAnalysis, None, False),
        (lt.PPCA, "promax", False),
        pytest.param(lt.FactorAnalysis, "oblimin", True, marks=pytest.mark.slow),
    ],
)
def test_errors_and_the_test_of_fit_are_calibrated(kind, rotation, missing):
    def fit(seed):
        X = questionnaire(1000, seed=seed)
        if missing:  # at random, but not completely so
            X.loc[X["a"] > 3.2, ["b", "c", "e"]] = np.nan
        return kind(2, rotation=rotation, n_init=1).fit(X)

    def estimates(fit):
        return np.vstack([fit.loadings_, fit.standardized_loadings_, fit.factor_correlation_])

    def errors(fit):
        return np.vstack(
            [fit.loadings_se(), fit.loadings_se(standardized=True), fit.factor_correlation_se()]
        )

    fits = [fit(seed) for seed in range(200)]
    values = np.array([estimates(fit) for fit in fits])
    values[:, :16] *= np.sign(np.einsum("sdk,dk->sk", values[:, :16], values[0, :16]))[:, None]
    stated = np.mean([errors(fit) for fit in fits[:8]], axis=0)
    assert np.allclose(values.std(axis=0), stated, rtol=0.2, atol=1e-9)
    tests = pd.DataFrame([fit.fit_statistics() for fit in fits[:60]])
    assert tests["chisq"].mean() == pytest.approx(tests["df"].mean(), rel=0.15)


def test_pairs_that_are_never_seen_together_are_no_degree_of_freedom():
    X = questionnaire()
    X.iloc[:200, 0] = X.iloc[200:, 7] = np.nan
    assert lt.FactorAnalysis(2).fit(X).fit_statistics()["df"] == 13 - 1


def test_no_file_holds_the_rows_and_only_the_right_rows_replace_them(tmp_path):
    X = questionnaire(5000, 0.05)
    fit = lt.FactorAnalysis(2, rotation="geomin").fit(X)
    fit.save(tmp_path / "model")
    assert max((tmp_path / "model").stat().st_size, len(pickle.dumps(fit))) < 20_000
    loaded = lt.load(tmp_path / "model")
    assert np.allclose(loaded.loadings_se(X.iloc[::-1, ::-1]), fit.loadings_se())
    assert "pass the data" in repr(loaded.summary())
    with pytest.raises(ValueError, match="does not hold its rows"):
        loaded.fit_statistics()
    with pytest.raises(ValueError, match="not the data"):
        loaded.fit_statistics(X + 0.1)
    before = fit.fit_statistics()
    X.iloc[:] = 0.0
    assert fit.fit_statistics().equals(before)


@pytest.mark.filterwarnings("ignore::latentry.IdentificationWarning")
def test_what_the_data_cannot_give_is_refused_and_noted_in_the_summary():
    X = questionnaire()
    with pytest.raises(ValueError, match="do not determine 6 components"):
        lt.FactorAnalysis(6).fit(X).loadings_se()
    with pytest.raises(ValueError, match="linear function"):
        lt.FactorAnalysis(2).fit(X.assign(total=X.sum(axis=1))).fit_statistics()
    with pytest.raises(ValueError, match="too few rows observe"):  # its likelihood has no top
        lt.FactorAnalysis(2).fit(questionnaire(20, 0.4)).fit_statistics()
    assert "more rows than columns" in repr(lt.FactorAnalysis(1).fit(X[:6]).summary())
    exact = lt.FactorAnalysis(1).fit(X[["a", "b", "c"]]).fit_statistics()
    assert exact[["df", "rmsea", "cfi"]].tolist() == [0, 0, 1] and exact["chisq"] < 1e-3
    wide = np.random.default_rng(0).standard_normal((20, 3000))
    with pytest.raises(ValueError, match="limited to 10,000"):
        lt.PPCA(2).fit(wide).loadings_se()


def test_a_heywood_case_has_errors_and_a_warning():
    with pytest.warns(lt.IdentificationWarning, match="'ash'"):
        fit = lt.FactorAnalysis(4, rotation="varimax").fit(load_wine(as_frame=True).data)
    with pytest.warns(lt.IdentificationWarning, match="'ash' as known"):
        errors = fit.loadings_se(standardized=True).to_numpy()
    assert ((errors > 0) & (errors < 0.3)).all()


def test_the_summary_reads_as_text_and_as_escaped_html():
    X = questionnaire().rename(columns={"a": "<b>x</b>"})
    summary = lt.FactorAnalysis(2, rotation="oblimin").fit(X).summary()
    cell = f"{summary.loadings.iloc[0, 0]:.2f} ({summary.loadings_se.iloc[0, 0]:.2f})"
    for shown in (repr(summary), summary._repr_html_()):
        assert all(part in shown for part in (cell, "RMSEA", "KMO", "Factor correlations"))
    assert "<b>" not in summary._repr_html_() and "&lt;b&gt;x" in summary._repr_html_()


@pytest.mark.parametrize("options", [{"rotation": "varymax"}, {"rotation": 3}, {"scores": "x"}])
def test_bad_arguments_are_refused(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        lt.FactorAnalysis(2, **options).fit(questionnaire())
