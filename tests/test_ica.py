"""FastICA, noisy ICA and sparse coding."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp
from sklearn import decomposition

import latentry as lt
from benchmarks.ica import coded, mixed, source_error, unequal_noise
from latentry.inference.closed_form.sources import Independent
from latentry.methods.independence import amari_error, matched

PRIORS = ["mixture", "student", "laplace", "logistic"]
X = mixed(300, 6, 2, noise=0.5, missing=0.1)[0]


def log_prior(prior, k, z):
    """Source k's log-density, from SciPy."""
    if prior.name == "mixture":
        parts = stats.norm.logpdf(z[:, None], prior.means[:, k], prior.variances[:, k] ** 0.5)
        return logsumexp(parts, b=prior.weights[:, k], axis=1)
    shape = {"student": stats.t(4), "laplace": stats.laplace(), "logistic": stats.logistic()}
    stretch = shape[prior.name].std() / prior.scale[k]
    return shape[prior.name].logpdf(z * stretch) + np.log(stretch)


def evidence_on_a_grid(fit, rows):
    axis = np.linspace(-9, 9, 241)
    z = np.stack(np.meshgrid(axis, axis), axis=2).reshape(-1, 2)
    prior = sum(log_prior(fit.prior_, k, z[:, k]) for k in range(2)) + 2 * np.log(axis[1] - axis[0])
    cells = stats.norm(z @ fit.components_ + fit.mean_, fit.noise_variance_**0.5)
    return np.array([logsumexp(np.nansum(cells.logpdf(row), axis=1) + prior) for row in rows])


@pytest.mark.parametrize("fun", ["logcosh", "exp", "cube"])
@pytest.mark.parametrize("algorithm", ["parallel", "deflation"])
def test_fastica_is_as_good_as_scikit_learns(fun, algorithm):
    rows, _, mixing = mixed(8000, 5, 5, "both")

    def error(kind, seed):
        fit = kind(fun=fun, algorithm=algorithm, random_state=seed).fit(rows)
        return amari_error(fit.components_ @ mixing)

    # Deflation's error depends on the order in which a start finds the sources.
    errors = [[error(kind, s) for s in range(30)] for kind in (lt.FastICA, decomposition.FastICA)]
    assert np.mean(errors[0]) < 1.1 * np.mean(errors[1])
    ours = lt.FastICA(fun=fun, algorithm=algorithm).fit(rows)
    np.testing.assert_allclose(np.cov(ours.transform(rows).T, bias=True), np.eye(5), atol=1e-5)
    np.testing.assert_allclose(ours.inverse_transform(ours.transform(rows)), rows, atol=1e-8)


def test_stability_and_leftover_dependence_expose_what_is_no_source():
    rng = np.random.default_rng(0)
    angle = rng.uniform(0, 2 * np.pi, 4000)
    rows = np.c_[rng.laplace(size=4000), np.cos(angle), np.sin(angle)] @ rng.normal(size=(3, 3))
    fit = lt.FastICA().fit(rows)
    lone = np.abs(stats.kurtosis(fit.transform(rows))).argmax()
    stability, information = fit.stability(rows).to_numpy(), fit.mutual_information(rows).to_numpy()
    assert stability[lone] > 0.99 > np.delete(stability, lone).max()
    assert information[lone].max() < 0.01 and information.max() > 0.5


@pytest.mark.filterwarnings("ignore::latentry.LatentryWarning")
@pytest.mark.parametrize("kind", [lt.FastICA, lt.ICA])
def test_the_foetal_heart_is_found_apart_from_the_mothers(kind, shared):
    table = pd.read_csv(shared / "foetal_ecg.csv").iloc[:, -8:]
    power = kind(8).fit_transform(table) ** 2
    power -= power.mean(axis=0)
    lags = np.arange(85, 215)  # 250 samples a second
    echoes = np.array([(power[lag:] * power[:-lag]).sum(0) / (power**2).sum(0) for lag in lags])
    rates = (250 * 60 / lags[echoes.argmax(axis=0)])[echoes.max(axis=0) > 0.2]
    assert np.abs(rates - 134).min() < 3 and np.abs(rates - 80).min() < 3


@pytest.mark.parametrize("prior", PRIORS)
def test_the_elbo_rises_to_just_below_the_evidence(prior):
    fit = lt.ICA(2, prior=prior).fit(X)
    assert np.diff(fit.history_["elbo"]).min() > -1e-7
    gaps = evidence_on_a_grid(fit, X[:40]) - fit.score_samples(X[:40])
    assert gaps.min() > -1e-3 and gaps.mean() < 0.05
    assert lt.crosscheck(fit, X, engines=()).passed


@given(st.integers(0, 999), st.sampled_from(PRIORS), st.sampled_from([0, 0.3]), st.integers(1, 3))
@pytest.mark.filterwarnings("ignore::latentry.LatentryWarning")
def test_the_elbo_never_falls(seed, prior, missing, k):
    rows = mixed(120, 6, 2, "both", 0.3, missing, seed)[0]
    fit = lt.ICA(k, prior=prior, max_iter=15).fit(rows)
    assert np.diff(fit.history_["elbo"]).min(initial=0) > -1e-7


@pytest.mark.slow
@pytest.mark.parametrize("prior", ["mixture", "laplace"])
def test_the_cross_check_reports_the_variational_gap(prior):
    fit = lt.ICA(2, prior=prior).fit(X)
    result = lt.crosscheck(fit, X)
    assert result.passed, result
    assert result.gaps[["t1", "t2"]].abs().max() < 0.1 * len(X)


@pytest.mark.slow
def test_svi_reaches_em_where_shapes_are_learned_from_few_rows():
    rows = mixed(150, 30, 4, noise=0.5, seed=4)[0]
    result = lt.crosscheck(lt.ICA(4).fit(rows), rows, engines=["svi"])
    assert result.passed and abs(result.shortfall["total"]) < 0.1, result


@pytest.mark.filterwarnings("ignore::latentry.LatentryWarning")
@pytest.mark.slow
@pytest.mark.parametrize("shape", ["peaked", "flat"])
def test_svi_exposes_a_fit_that_left_its_sources_mixed(shape, monkeypatch):
    def half_turned(form, rows, rng, right=Independent.initialize):
        start = right(form, rows, rng)
        start = replace(start, loadings=start.loadings @ [[1, 1], [-1, 1]] / 2**0.5)
        return replace(start, prior=form.prior.started(form.infer(start, rows.sample(500)).mean))

    monkeypatch.setattr(Independent, "initialize", half_turned)
    rows = mixed(500, 6, 2, shape, 0.2, seed=0)[0]
    result = lt.crosscheck(lt.ICA(2, max_iter=3, accelerate=False).fit(rows), rows, engines=["svi"])
    assert not result.checks.loc["SVI reaches EM", "passed"] and result.shortfall["total"] < -20


@pytest.mark.filterwarnings("ignore::latentry.LatentryWarning")
def test_the_cross_check_fails_on_broken_fits(monkeypatch):
    def failures(fit, rows=X):
        return set(lt.crosscheck(fit, rows, engines=()).checks.query("not passed").index)

    fit = lt.ICA(2).fit(X)
    assert "zero gradient" in failures(fit, X + 0.3)
    fit.params_ = replace(fit.params_, loadings=fit.params_.loadings @ [[0.8, 0.6], [-0.6, 0.8]])
    assert "zero gradient" in failures(fit)
    right = Independent.latent_terms
    monkeypatch.setattr(Independent, "latent_terms", lambda *a: (right(*a)[0], right(*a)[1] + 0.2))
    assert "terms equal Pyro's" in failures(lt.ICA(2).fit(X))


@pytest.mark.parametrize("missing", [0, 0.2])
def test_unequal_noise_is_a_quarter_of_fasticas_error(missing):
    rows, truth, _ = unequal_noise(missing=missing)
    filled = np.where(np.isnan(rows), np.nanmean(rows, axis=0), rows)
    peer = decomposition.FastICA(4, random_state=0).fit_transform(filled)
    ours = lt.ICA(4).fit_transform(rows)
    assert source_error(ours, truth) < source_error(peer, truth) / 4


@pytest.mark.parametrize("shape", ["peaked", "flat", "both"])
def test_the_default_separates_every_shape_without_noise(shape):
    rows, _, mixing = mixed(4000, 4, 4, shape, 1e-3)
    fit = lt.ICA(4).fit(rows)
    assert amari_error(np.linalg.inv(fit.mixing_) @ mixing) < 0.02
    np.testing.assert_allclose(fit.transform(rows).std(axis=0), 1, atol=0.03)


def test_a_heavy_tailed_prior_warns_of_flat_sources():
    with pytest.warns(lt.IdentificationWarning, match="flatter than a Gaussian"):
        lt.ICA(2, prior="laplace").fit(mixed(4000, 6, 2, "flat", 0.1)[0])


@pytest.mark.parametrize("kind", [lt.FastICA, lt.ICA])
def test_gaussian_and_rank_deficient_data_are_not_identified(kind):
    rng = np.random.default_rng(0)
    with pytest.warns(lt.IdentificationWarning, match="look Gaussian"):
        kind(3).fit(
            rng.normal(size=(1000, 3)) @ rng.normal(size=(3, 8)) + rng.normal(0, 0.1, (1000, 8))
        )
    with pytest.warns(lt.IdentificationWarning, match="rank 2"):
        kind(3).fit(mixed(1000, 8, 2)[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::latentry.ConvergenceWarning")
def test_svi_reaches_em_and_the_posterior_holds_the_truth():
    rows, _, mixing = mixed(300, 6, 2, noise=0.5, missing=0.1)
    fit = lt.ICA(2, prior="student").fit(rows)
    by_svi = lt.ICA(2, prior="student", engine="svi").fit(rows)
    assert abs(by_svi.score(rows) - fit.score(rows)) < 0.01
    draws = fit.posterior(rows, chains=2, draws=150).posterior["loadings"].to_numpy()
    mean, sd = draws.mean(axis=(0, 1)), draws.std(axis=(0, 1))
    turn = np.linalg.lstsq(mixing, mean)[0].round()
    assert np.abs((mean - fit.mixing_) / sd).max() < 2 and sd.max() < 0.4
    assert np.abs((mean - mixing @ turn) / sd).max() < 4


def test_sparse_coding_recovers_a_twice_overcomplete_dictionary():
    rows, atoms = coded(2000, 12, 2, 0.05)
    fit = lt.SparseCoding(24).fit(rows)
    cosines = matched(atoms @ fit.components_.T / np.linalg.norm(fit.components_, axis=1))
    assert cosines.min() > 0.99 and np.diff(fit.history_["elbo"]).min() > -1e-7
    assert fit.rates_.sum() == pytest.approx(2, rel=0.25)
    hidden = np.random.default_rng(0).random(rows.shape) < 0.15
    errors = fit.impute(np.where(hidden, np.nan, rows)) - rows
    assert errors[hidden].std() < 0.5 * rows.std()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::latentry.ConvergenceWarning")
def test_sparse_coding_passes_the_cross_check_and_has_a_posterior():
    rows = coded(400, 4, 1, 0.1)[0]
    fit = lt.SparseCoding(6).fit(rows)
    assert (result := lt.crosscheck(fit, rows)).passed, result
    assert not lt.crosscheck(fit, rows + 0.5, engines=()).passed
    draws = fit.posterior(rows, draws=100, log_likelihood=False).posterior["loadings"]
    np.testing.assert_allclose(draws.mean(("chain", "draw")), fit.loadings_, atol=0.1)


@pytest.mark.parametrize("model", ["ica", "sparse", "fastica"])
def test_the_command(model, cli, tmp_path):
    rows, _, mixing = mixed(2000, 6, 2, noise=0.1)
    pd.DataFrame(rows).add_prefix("x").to_csv(tmp_path / "in.csv", index=False)
    status, text, _ = cli("fit", tmp_path / "in.csv", "--model", model, "-k", 2, "--json")
    loadings = pd.DataFrame(json.loads(text)["loadings"]).to_numpy().T
    assert status == 0 and amari_error(np.linalg.pinv(loadings) @ mixing) < 0.1
