"""The cross-check can fail: on a poor fit, and on mistakes that published listings make."""

from dataclasses import replace

import numpy as np
import pytest
from oracles import planted

import latentry as lt
from latentry.inference.closed_form import packed
from latentry.inference.closed_form.gaussian import Gaussian
from latentry.inference.closed_form.linear import Normal

pytestmark = pytest.mark.filterwarnings("ignore::latentry.LatentryWarning")
X = planted(missing=0.1)


def failures(fit, rows=X):
    result = lt.crosscheck(fit, rows, engines=())
    assert result.passed == result.checks["passed"].all()
    return set(result.checks.index[~result.checks["passed"]])


def textbook():
    return lt.FactorAnalysis(2, accelerate=False, max_iter=500).fit(X)


def test_a_right_fit_passes():
    assert failures(textbook()) == set()


def test_an_unconverged_fit_fails():
    assert failures(lt.FactorAnalysis(2, accelerate=False, max_iter=5).fit(X)) == {"zero gradient"}


def test_a_fit_to_other_data_fails():
    both = planted(400, missing=0.1)
    assert "zero gradient" in failures(lt.FactorAnalysis(2).fit(both[:200]), both[200:])


def test_the_covariance_as_one_minus_the_inverse_fails(monkeypatch):
    def wrong(q):
        return packed.pack(np.eye(2))[:, None] - packed.gram(q.root)

    monkeypatch.setattr(Normal, "covariance", property(wrong))
    assert "terms equal Pyro's" in failures(textbook())


def test_a_noise_update_without_the_latents_uncertainty_fails(monkeypatch):
    right = Gaussian.m_step
    standard = (X - np.nanmean(X, axis=0)) / np.nanstd(X, axis=0)
    block = lt.FactorAnalysis(2).fit(X).scaling_.block(X)

    def wrong(form, params, statistics):
        new, scores = right(form, params, statistics), form.infer(params, block).mean.T
        squares = (standard - scores @ new.loadings.T - new.mean) ** 2
        return replace(new, noise=np.maximum(np.nanmean(squares, axis=0), 1e-6))

    monkeypatch.setattr(Gaussian, "m_step", wrong)
    assert "zero gradient" in failures(textbook())


def test_a_log_determinant_of_the_old_parameters_fails(monkeypatch):
    right, entropies = Gaussian.terms, []

    def wrong(form, params, statistics):
        entropies.append(statistics.entropy)
        return right(form, params, replace(statistics, entropy=entropies[-2:][0]))

    monkeypatch.setattr(Gaussian, "terms", wrong)
    assert failures(textbook()) & {"ELBO never falls", "fit's own ELBO equals Pyro's"}
