import numpy as np
import pyro
import pytest
from oracles import planted
from scipy.special import logsumexp
from scipy.stats import norm

import latentry as lt
from benchmarks.binary import features
from benchmarks.vae import curved

pytestmark = pytest.mark.filterwarnings("ignore::latentry.LatentryWarning")
TRAIN, TEST = curved(600, seed=0), curved(300, seed=1)


@pytest.fixture(scope="module")
def fit():
    gapped = np.where(np.random.default_rng(0).random(TRAIN.shape) < 0.1, np.nan, TRAIN)
    return lt.VAE(1, hidden=(32,), max_iter=15, n_init=1).fit(gapped), gapped


@pytest.mark.parametrize("missing", [0, 0.2])
def test_with_no_hidden_layer_a_random_start_reaches_em(missing):
    X = planted(500, missing=missing)
    found = lt.VAE(2, hidden=(), init="random").fit(X).score(X)
    assert 0 <= lt.FactorAnalysis(2).fit(X).score(X) - found < 0.01


def test_a_hidden_layer_beats_factor_analysis_on_curved_data(fit):
    vae, linear = lt.VAE(2).fit(fit[1]), lt.FactorAnalysis(3).fit(fit[1])
    assert vae.score(TEST) > linear.score(TEST) + 1
    hidden = np.random.default_rng(1).random(TEST.shape) < 0.2
    shown = np.where(hidden, np.nan, TEST)
    ours, theirs = (np.std((model.impute(shown) - TEST)[hidden]) for model in (vae, linear))
    lower, upper = vae.impute_interval(shown)
    assert ours < 0.7 * theirs and 0.85 < ((lower < TEST) & (upper > TEST))[hidden].mean() < 0.97


@pytest.mark.slow
@pytest.mark.parametrize("decoder", ["network", "kernel"])
def test_a_curve_that_the_linear_start_folds_is_unfolded(decoder):
    vae = lt.VAE(1, decoder=decoder).fit(curved(2000))
    assert vae.linear_.noise_variance_[0] > 0.9  # the first column is the planted latent
    assert vae.noise_variance_.max() < 0.05  # 0.01 is planted


def test_the_evidence_equals_quadrature_and_bounds_the_elbo(fit):
    vae, rows, z = fit[0], fit[1][:50], np.linspace(-6, 6, 3001)
    cells = norm.logpdf(rows[:, None], vae.inverse_transform(z[:, None]), vae.noise_variance_**0.5)
    exact = logsumexp(np.nansum(cells, axis=2) + norm.logpdf(z), axis=1) + np.log(z[1] - z[0])
    np.testing.assert_allclose(vae.log_evidence(rows, per_row=True), exact, atol=0.05)
    assert -0.5 < np.mean(vae.score_samples(rows) - exact) < 0


def test_the_pair_runs_in_the_users_pyro_code(fit):
    vae, rows = fit[0], fit[1][:100]
    pyro.set_rng_seed(0)
    loss = pyro.infer.Trace_ELBO(num_particles=20).loss(vae.model, vae.guide, rows)
    assert -loss == pytest.approx(vae.elbo(rows).total, abs=12)


def test_the_cross_check_passes_and_can_fail(fit):
    assert (result := lt.crosscheck(*fit)).passed, result
    assert result.gaps["total"] > 0
    assert not lt.crosscheck(fit[0], TRAIN + 0.3, engines=()).passed


@pytest.mark.parametrize("options", [{"n_top": 1, "hidden": (16,)}, {"decoder": "kernel"}], ids=str)
def test_other_architectures_learn_the_curve(options):
    vae = lt.VAE(1, **{"hidden": (16,), "max_iter": 10, "n_init": 1} | options).fit(TRAIN)
    assert vae.score(TEST) > vae.linear_.score(TEST) + 1
    assert lt.crosscheck(vae, TRAIN, engines=()).passed


@pytest.mark.parametrize("n_top", [0, 1])
def test_binary_latents_take_labels_and_learn_an_interaction(n_top):
    X, z, _, labels = features(1000, 10, 2, noise=0.3)
    X += np.outer(z.all(axis=1), np.resize([1, -1], 10))
    vae = lt.VAE(2, hidden=(16,), latent="binary", n_top=n_top, max_iter=10).fit(X, labels=labels)
    assert ((vae.transform(X, labels=labels) > 0.5) == z).mean() > 0.98
    assert vae.score(X, labels=labels) > vae.linear_.score(X, labels=labels) + 1
    assert (result := lt.crosscheck(vae, X, labels=labels)).passed, result
