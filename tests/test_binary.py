import json

import numpy as np
import pandas as pd
import pytest
from binary_data import every_state, log_bernoullis, log_likelihoods, prior_chances
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

import latentry as lt
from benchmarks.binary import bars, features, worst_cosine

SMALL = features(200, noise=1.5, missing=0.1)
SOME_LABELS = np.where(np.arange(200)[:, None] % 4, SMALL.labels, np.nan)[:, :2]
quietly = pytest.mark.filterwarnings("ignore::latentry.LatentryWarning")


@quietly
@given(
    st.integers(0, 999),
    st.sampled_from([0, 0.3]),
    st.sampled_from(["asymmetric", "symmetric", 0.1]),
    st.integers(1, 3),
)
def test_terms_equal_enumeration_and_the_elbo_never_falls(seed, missing, label_noise, n_labels):
    X, _, _, labels = features(80, 6, missing=missing, seed=seed)
    labels = labels[:, :n_labels]
    labels[::3] = np.nan
    fit = lt.BinaryFeatures(3, label_noise=label_noise).fit(X, labels=labels)
    log_q = log_bernoullis(fit.transform(X, labels=labels))
    parts = log_likelihoods(fit, X), log_bernoullis(prior_chances(fit, labels)), -log_q
    expected = [(np.exp(log_q) * part).sum() for part in parts]
    size = np.abs(expected).sum()
    np.testing.assert_allclose(fit.elbo(X, labels=labels)[:3], expected, atol=1e-9 * size, rtol=0)
    evidence = logsumexp(parts[0] + parts[1], axis=1)
    evidence[np.isnan(X).all(axis=1)] = 0  # exactly, where the sum above only rounds to it
    np.testing.assert_allclose(fit.log_evidence(X, per_row=True, labels=labels), evidence, 1e-9)
    assert np.diff(fit.history_["elbo"]).min(initial=0) > -1e-9 * size


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"family": "blocks", "groups": [[0, 2]]},
        {"family": "blocks", "prior": "grouped"},
        {"family": "lowrank"},
        {"family": "exact"},
        {"prior": "regression"},
        {"label_noise": "symmetric", "noise": "per_column"},
        {"views": {"a": range(4), "b": range(4, 10)}},
    ],
    ids=str,
)
def test_terms_equal_pyros(options):
    fit = lt.BinaryFeatures(3, **options).fit(SMALL.X, labels=SOME_LABELS)
    result = lt.crosscheck(fit, SMALL.X, engines=(), labels=SOME_LABELS)
    assert result.passed, result
    assert result.checks.loc["terms equal Pyro's", "value"] < 1e-9


def test_richer_families_give_higher_bounds_at_the_same_parameters():
    X = features(300, 5, 6, noise=1.2, seed=1).X
    fit, bounds = lt.BinaryFeatures(6, group_size=3).fit(X), {}
    for family in ("factorized", "blocks", "lowrank", "exact"):
        bounds[family] = fit.set_params(family=family).elbo(X).total
    assert bounds["factorized"] < min(bounds["blocks"], bounds["lowrank"])
    assert max(bounds["blocks"], bounds["lowrank"]) < bounds["exact"]
    assert bounds["exact"] == pytest.approx(fit.log_evidence(X), rel=1e-10)


@quietly
def test_too_many_features_to_sum_over_are_refused():
    X = features(100, 30).X
    with pytest.raises(ValueError, match="at most 20, not 21"):
        lt.BinaryFeatures(21, accelerate=False, max_iter=1).fit(X).log_evidence(X)
    with pytest.raises(ValueError, match="at most 14, not 15"):
        lt.BinaryFeatures(15, family="exact").fit(X)


@pytest.mark.parametrize("data", [bars(), features(5000, 64, 16)], ids=["bars", "normal"])
def test_features_are_found_without_labels(data):
    fit = lt.BinaryFeatures(len(data.effects)).fit(data.X)
    assert worst_cosine(fit.components_, data.effects) > 0.95


def test_labels_are_corrected_and_a_coin_does_no_harm():
    X, z, _, labels = features(5000, 64, 16)
    labels[:, 3] = np.random.default_rng(1).random(5000) < 0.5
    with pytest.warns(lt.IdentificationWarning, match="says nothing of the data"):
        fit = lt.BinaryFeatures().fit(X, labels=labels)
    right = ((fit.transform(X, labels=labels) > 0.5) == z).mean(axis=0)
    assert np.delete(right, 3).min() > 0.99 and abs(right[3] - 0.5) > 0.49
    np.testing.assert_allclose(fit.error_rates_, np.where(np.arange(16) == 3, 0.5, 0.15), atol=0.02)


def test_cold_start_is_calibrated_for_rare_features_and_sharpens_with_cells():
    X, _, effects, labels = features(8000, 12, noise=0.5, rates=(0.1, 0.1))
    fit = lt.BinaryFeatures().fit(X[:6000], labels=labels[:6000])
    after_yes = 0.1 * 0.85 / (0.1 * 0.85 + 0.9 * 0.15)
    np.testing.assert_allclose(fit.label_rates_["yes"], after_yes, atol=0.04)
    np.testing.assert_allclose(
        fit.predict(labels=[1, 1, 1])[0], after_yes * effects.sum(0), atol=0.15
    )
    X, labels = X[6000:], labels[6000:]
    lower, upper = fit.predict_interval(labels=labels)
    assert ((lower < X) & (upper > X)).mean() == pytest.approx(0.9, abs=0.01)
    errors = [
        (fit.impute(np.where(np.arange(12) < seen, X, np.nan), labels=labels) - X)[:, 6:].std()
        for seen in (0, 3, 6)
    ]
    assert errors[0] > errors[1] > errors[2]


def test_a_frame_of_labels_names_the_features_and_is_matched_by_name():
    labels = pd.DataFrame(SMALL.labels == 1, columns=["pool", "garage", "sea"])
    fit = lt.BinaryFeatures().fit(SMALL.X, labels=labels)
    assert list(fit.loadings_) == list(fit.error_rates_.index) == ["pool", "garage", "sea"]
    np.testing.assert_array_equal(
        fit.transform(SMALL.X, labels=labels.iloc[:, ::-1]),
        fit.transform(SMALL.X, labels=SMALL.labels),
    )
    with pytest.raises(ValueError, match=r"row 0.*'garage'.*2"):
        fit.transform(SMALL.X, labels=labels.assign(garage=2))


def test_each_view_has_its_own_noise():
    X = features(3000, 12, noise=0.5).X * np.repeat([1, 100], 6)
    views = {"small": range(6), "large": range(6, 12)}
    fit = lt.BinaryFeatures(3, views=views).fit(X)
    np.testing.assert_allclose(fit.noise_variance_**0.5, np.repeat([0.5, 50], 6), rtol=0.03)
    noise = lt.FactorAnalysis(3, views=views).fit(X).noise_variance_
    np.testing.assert_allclose(noise**0.5, np.repeat([0.5, 50], 6), rtol=0.03)


def test_a_grouped_prior_discovers_the_features_that_go_together():
    rng = np.random.default_rng(0)
    z = rng.random((3000, 4)) < 0.4
    z[:, 2] = z[:, 0] ^ (rng.random(3000) < 0.1)
    X = z @ rng.normal(size=(4, 20)) + rng.normal(size=(3000, 20))
    options = {"family": "blocks", "prior": "grouped", "group_size": 2}
    fit = lt.BinaryFeatures(**options).fit(
        X, labels=np.where(np.arange(3000)[:, None] < 300, z, np.nan)
    )
    assert ["z1", "z3"] in fit.groups_
    assert fit.coupling_.loc["z1", "z3"] == pytest.approx(2 * np.log(9), abs=0.5)


def test_minibatches_end_where_full_batches_do():
    X, _, _, labels = features(20_000, 16, 4)
    whole, parts = (lt.BinaryFeatures(batch_size=n).fit(X, labels=labels) for n in (None, 1000))
    assert parts.log_likelihood_ == pytest.approx(whole.log_likelihood_, abs=1e-4 * len(X))


@pytest.mark.slow
@pytest.mark.parametrize("labels", [None, SOME_LABELS], ids=["unlabelled", "labelled"])
def test_the_full_cross_check_reports_the_gap_to_the_evidence(labels):
    fit = lt.BinaryFeatures(3).fit(SMALL.X, labels=labels)
    result = lt.crosscheck(fit, SMALL.X, labels=labels)
    assert result.passed and "svi" in result.terms.index, result
    gap = fit.log_evidence(SMALL.X, labels=labels) - fit.elbo(SMALL.X, labels=labels).total
    assert result.gaps["total"] == pytest.approx(gap) and gap > 0
    assert not lt.crosscheck(fit, SMALL.X + 0.3, engines=(), labels=labels).passed


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::latentry.ConvergenceWarning")
def test_gibbs_and_nuts_agree_and_are_aligned():
    X, _, _, labels = features(200, 8, 2)
    fit = lt.BinaryFeatures(2).fit(X, labels=labels[:, :1])
    gibbs, nuts = (
        fit.posterior(X, engine, 2, 500, labels=labels[:, :1]).posterior
        for engine in ("gibbs", "nuts")
    )
    over = ("chain", "draw")
    for name in ("loadings", "offset", "noise_variance", "prior", "error_rates"):
        assert (
            abs(gibbs[name].mean(over) - nuts[name].mean(over)) / nuts[name].std(over)
        ).max() < 0.3
    spread = gibbs["loadings"].std(over)
    assert spread.max() < 0.4
    assert (abs(gibbs["loadings"].mean(over) - fit.loadings_.to_numpy()) / spread).max() < 1


def test_exact_q_is_the_posterior():
    fit = lt.BinaryFeatures(3, family="exact").fit(SMALL.X, labels=SMALL.labels)
    joint = log_likelihoods(fit, SMALL.X) + log_bernoullis(prior_chances(fit, SMALL.labels))
    expected = np.exp(joint - logsumexp(joint, axis=1, keepdims=True)) @ every_state(3)
    np.testing.assert_allclose(fit.transform(SMALL.X, labels=SMALL.labels), expected, atol=1e-9)


def test_the_command(cli, tmp_path):
    X, _, _, labels = features(2000)
    pd.DataFrame(X).add_prefix("x").to_csv(tmp_path / "rows.csv", index=False)
    words = pd.DataFrame(np.where(labels, "yes", "No"), columns=list("abc"))
    words.to_csv(tmp_path / "labels.csv", index=False, sep=";")
    options = "--model", "binary", "--labels", tmp_path / "labels.csv", "--json"
    status, text, _ = cli("fit", tmp_path / "rows.csv", *options)
    assert status == 0
    assert json.loads(text)["error_rates"] == pytest.approx(dict.fromkeys("abc", 0.15), abs=0.03)
