"""The export, as ArviZ reads it."""

import arviz
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from oracles import planted

import latentry as lt
from latentry.inference import export
from latentry.inference.convergence import r_hat_and_ess

X = pd.DataFrame(planted(120, missing=0.1), range(500, 620), [*"abcdefg", "größe / cm"])


@pytest.fixture(scope="module")
def data():
    groups = {"prior_predictive": True, "posterior_predictive": True, "scores": True}
    return lt.FactorAnalysis(2).fit(X).posterior(X, draws=400, **groups)


def test_groups_have_named_dimensions_and_the_users_labels(data):
    assert data.posterior["loadings"].dims == ("chain", "draw", "feature", "component")
    assert data.posterior["scores"].dims == ("chain", "draw", "row", "component")
    assert list(data.posterior["feature"].values) == list(X.columns)
    assert list(data.log_likelihood["row"].values) == list(X.index)
    np.testing.assert_array_equal(data.observed_data["x"], X)
    assert data.sample_stats.sizes["draw"] == 400
    for group in (data.posterior_predictive, data.prior_predictive):
        assert group["x"].shape == (4, 400, *X.shape)


def test_summary_and_diagnostics_equal_our_own(data):
    table = arviz.summary(data, var_names=["noise_variance"])
    assert list(table.index) == [f"noise_variance[{name}]" for name in X.columns]
    r_hat, ess = r_hat_and_ess(data.posterior["loadings"].values.reshape(-1, 8, 2), 4)
    only = {"var_names": ["loadings"]}
    # The two draws beside the median tie in their distance from it, and ArviZ averages the ranks.
    np.testing.assert_allclose(arviz.rhat(data, **only)["loadings"], r_hat, rtol=1e-4)
    np.testing.assert_allclose(arviz.ess(data, **only)["loadings"], ess, rtol=0.02)


@pytest.mark.filterwarnings("ignore")
def test_loo_prefers_the_planted_size(data):
    smaller = lt.FactorAnalysis(1).fit(X).posterior(X, draws=400)
    assert 10 < arviz.loo(data).p < 45
    assert list(arviz.compare({"one": smaller, "two": data}).index) == ["two", "one"]


@pytest.mark.parametrize("plot", ["plot_trace", "plot_forest"])
def test_plots_draw(data, plot):
    getattr(arviz, plot)(data, var_names=["communality"])
    assert any(ax.lines or ax.collections for ax in pyplot.gcf().axes)


def test_netcdf_round_trip(data, tmp_path):
    export.write(data, tmp_path / "ours.nc")
    data.to_netcdf(str(tmp_path / "theirs.nc"))
    for name in ("ours.nc", "theirs.nc"):
        back = arviz.from_netcdf(tmp_path / name)
        np.testing.assert_array_equal(back.posterior["loadings"], data.posterior["loadings"])
        assert list(back.posterior["feature"].values) == list(X.columns)
        assert back.posterior.attrs["engine"] == "gibbs"


def test_the_command_writes_a_file_that_arviz_reads(cli, tmp_path):
    X.to_csv(source := tmp_path / "in.csv", index=False)
    status, text, _ = cli("posterior", source, "-k", 2, "-o", tmp_path / "out.nc", "--draws", 500)
    assert status == 0 and "4 chains of 500 draws" in text
    assert arviz.from_netcdf(tmp_path / "out.nc").posterior["loadings"].shape == (4, 500, 8, 2)
    assert "is the input file" in cli("posterior", source, "-o", source)[2]
    assert "has no posterior" in cli("posterior", source, "--model", "pca", "-o", "x.nc")[2]
