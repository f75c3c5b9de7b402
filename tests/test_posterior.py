import random
import subprocess
import sys

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from oracles import planted
from scipy.stats import multivariate_normal

import latentry as lt
from benchmarks import calibration
from latentry.inference.convergence import standard_error

X = planted(300, missing=0.1)


def flat(data, *names):
    parts = [data.posterior[name].to_numpy() for name in names]
    return np.hstack([part.reshape(np.prod(part.shape[:2]), -1) for part in parts])


@pytest.mark.parametrize("missing", [0, 0.3])
def test_gibbs_is_calibrated(missing):
    assert calibration.excess(calibration.ranks(60, missing)) < 1


def test_a_broken_sampler_is_not_calibrated():
    assert calibration.excess(calibration.ranks(60, 0.3, calibration.Broken)) > 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", [lt.PPCA, lt.FactorAnalysis])
@pytest.mark.parametrize("missing", [0, 0.1])
def test_the_engines_agree(kind, missing):
    rows, names = planted(300, missing=missing), ("loadings", "noise_variance", "mean")
    fit = kind(2).fit(rows)
    gibbs, nuts, svi = (
        flat(fit.posterior(rows, engine, 2, 1500 if engine == "gibbs" else 500), *names)
        for engine in ("gibbs", "nuts", "svi")
    )
    error = np.hypot(standard_error(gibbs, 2), standard_error(nuts, 2))
    assert np.abs((gibbs.mean(axis=0) - nuts.mean(axis=0)) / error).max() < 4
    np.testing.assert_allclose(nuts.std(axis=0), gibbs.std(axis=0), rtol=0.2)
    assert np.abs((svi.mean(axis=0) - gibbs.mean(axis=0)) / gibbs.std(axis=0)).max() < 0.4


@pytest.mark.filterwarnings("error::latentry.ConvergenceWarning")
@pytest.mark.parametrize(("name", "k"), [("bfi", 5), ("holzinger", 3), ("wine", 3)])
def test_defaults_converge_on_real_tables(shared, name, k):
    import arviz

    table = pd.read_csv(shared / f"{name}.csv")
    data = lt.FactorAnalysis(k).fit(table).posterior(table, log_likelihood=False)
    for variable in ("loadings", "noise_variance", "mean", "communality"):
        assert arviz.rhat(data, var_names=[variable])[variable].max() < 1.01
        assert arviz.ess(data, var_names=[variable])[variable].min() > 400


def test_each_rows_log_likelihood_is_the_dense_normals():
    data = lt.FactorAnalysis(2).fit(X).posterior(X, draws=300)
    draw = data.posterior.isel(chain=1, draw=7)
    loadings, mean = draw["loadings"].values, draw["mean"].values
    covariance = loadings @ loadings.T + np.diag(draw["noise_variance"].values)
    expected = [
        multivariate_normal(mean[seen], covariance[seen][:, seen]).logpdf(row[seen])
        for row, seen in zip(X, ~np.isnan(X), strict=True)
    ]
    np.testing.assert_allclose(data.log_likelihood["x"][1, 7], expected, rtol=1e-5)


@pytest.mark.parametrize("rotation", [None, "varimax", "oblimin"])
def test_draws_follow_the_fits_orientation(rotation):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(800, 2)) @ np.kron([[1, 0.2], [0, 0.8]], np.ones(4))
    rows += rng.normal(0, 0.6, rows.shape)
    fit = lt.FactorAnalysis(2, rotation=rotation).fit(rows)
    means = fit.posterior(rows, draws=400, scores=True).posterior.mean(("chain", "draw"))
    np.testing.assert_allclose(means["loadings"], fit.loadings_, atol=0.02)
    np.testing.assert_allclose(means["scores"], fit.transform(rows), atol=0.1)


def test_the_default_prior_follows_each_columns_scale():
    units = np.geomspace(1e-3, 1e3, 8)
    plain, scaled = (
        flat(lt.FactorAnalysis(2).fit(rows).posterior(rows, draws=500), "noise_variance")
        for rows in (X, X * units + 1e4)
    )
    np.testing.assert_allclose(scaled.mean(axis=0) / units**2, plain.mean(axis=0), rtol=0.03)


def test_the_default_prior_leaves_a_tiny_noise_alone():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(400, 1)) + rng.normal(0, 0.01, (400, 6))
    noise = flat(lt.FactorAnalysis(1).fit(rows).posterior(rows), "noise_variance")
    np.testing.assert_allclose(noise.mean(axis=0), 1e-4, rtol=0.25)


def test_a_strong_prior_of_the_users_wins():
    prior = lt.Prior(center=7, scale=1, mean_scale=1e-3)
    data = lt.PPCA(2).fit(X).posterior(X, prior=prior, log_likelihood=False)
    np.testing.assert_allclose(flat(data, "mean").mean(axis=0), 7, atol=0.01)


@pytest.mark.filterwarnings("ignore::latentry.LatentryWarning")
def test_shrinkage_switches_off_unneeded_factors():
    rows = planted(600, 16, 2)
    data = lt.FactorAnalysis(5).fit(rows).posterior(rows, draws=300, prior=lt.Prior(shrinkage=True))
    strength = np.median(flat(data, "strength"), axis=0)
    assert strength[1] > 2 and strength[2] < 0.1


def test_too_short_a_run_gives_a_warning():
    with pytest.warns(lt.ConvergenceWarning, match="R-hat reaches .* ESS falls"):
        lt.FactorAnalysis(2).fit(X).posterior(X, draws=20)


def test_a_huge_result_is_refused_at_once():
    with pytest.raises(ValueError, match="GB"):
        lt.PPCA(2).fit(X).posterior(X, draws=10**7, scores=True)


@pytest.mark.filterwarnings("ignore::latentry.ConvergenceWarning")
@pytest.mark.parametrize("engine", ["gibbs", "nuts", "svi"])
def test_the_callers_state_is_untouched_and_results_repeat(engine):
    def state():
        seeds = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return seeds, torch.get_num_threads(), list(pyro.get_param_store())

    fit, rows = lt.PPCA(1).fit(X), X[:40]
    with pyro.get_param_store().scope(), pyro.poutine.trace() as traced:
        pyro.param("loc", torch.ones(1))
        before = state()
        first, again = (flat(fit.posterior(rows, engine, 1, 10, warmup=10), "mean") for _ in "12")
        assert state() == before
    assert list(traced.trace.nodes) == ["loc"]
    np.testing.assert_array_equal(first, again)


@pytest.mark.slow
def test_a_script_with_no_main_guard_ends(tmp_path):
    (script := tmp_path / "plain.py").write_text(
        "import latentry as lt, numpy as np, torch\n"
        "torch.ones(500, 500) @ torch.ones(500, 500)\n"
        "X = np.random.default_rng(0).normal(size=(50, 3)) + np.arange(50)[:, None] / 10\n"
        "print(lt.PPCA(1).fit(X).posterior(X, 'nuts', draws=20).posterior.sizes['chain'])\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200)
    assert done.stdout == "4\n"


def test_the_full_cross_check():
    fit = lt.FactorAnalysis(2).fit(X)
    result = lt.crosscheck(fit, X)
    terms, shortfall = result.terms, result.shortfall
    assert result.passed and list(terms.index) == ["em", "pyro", "svi", "nuts"]
    assert 0 < terms.loc["nuts", "t1_se"] < 5
    assert {"NUTS gives T1 and T2", "EM lies inside the posterior"} < set(result.checks.index)
    assert shortfall["total"] == pytest.approx(fit.log_likelihood_ - terms.loc["svi", "total"])
    assert shortfall[["parameters", "guide", "monte_carlo"]].sum() == pytest.approx(
        shortfall["total"]
    )
    assert len(result.plot().axes[0].containers) == 3


def test_an_estimate_outside_the_posterior_fails():
    checks = lt.crosscheck(lt.FactorAnalysis(2).fit(X), X + 0.5, engines=["nuts"]).checks
    assert not checks.loc["EM lies inside the posterior", "passed"]


def test_a_study_is_tidy():
    table = lt.study(lt.PPCA(), n_rows=[100, 4000], missing=[0, 0.2], seeds=2, engines=())
    assert len(table) == 16 and table["passed"].all() and (table["seconds"] > 0).all()
    assert table["total_gap"].abs().max() < 1e-8
    errors = table.groupby("n_rows")["covariance_error"]
    assert errors.max()[4000] < 0.07 < errors.mean()[100]
    with pytest.raises(ValueError, match="missing must lie between"):
        lt.study(lt.PPCA(), missing=[0.1, 20])
