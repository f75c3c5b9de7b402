"""The Pyro pair of the Gaussian models, and the SVI engine."""

import numpy as np
import pyro
import pytest
import torch
from oracles import dense_log_likelihood, planted
from pyro import poutine
from pyro.infer import Trace_ELBO

import latentry as lt
from latentry.core import Block
from latentry.data.devices import to_device
from latentry.inference.svi import value_and_gradient
from latentry.models.gaussian import GaussianProgram

both = pytest.mark.parametrize("model", [lt.PPCA, lt.FactorAnalysis])


@both
@pytest.mark.parametrize(("missing", "batch_size"), [(0, None), (0.2, None), (0.2, 50)])
def test_svi_ends_near_em(model, missing, batch_size):
    X = planted(400, missing=missing) * np.logspace(-0.3, 0.3, 8) + 1e3
    fit = model(2, engine="svi", batch_size=batch_size).fit(X)
    assert fit.converged_
    assert fit.score(X) == pytest.approx(model(2).fit(X).score(X), abs=0.01)
    assert fit.log_likelihood_ == pytest.approx(dense_log_likelihood(fit, X).sum())


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 128])
def test_svi_ends_near_em_on_a_questionnaire(shared, reference, batch_size):
    X = lt.read_table(shared / "bfi.csv")
    fit = lt.FactorAnalysis(5, engine="svi", batch_size=batch_size).fit(X)
    assert fit.score(X) == pytest.approx(reference["bfi"]["loglik"] / len(X), abs=0.01)


@both
def test_the_pair_runs_in_a_users_own_pyro_code(model):
    X = planted(missing=0.2) * 7 + 3
    fit, rows = model(2).fit(X), [3, 1, 50]
    dense = dense_log_likelihood(fit, X)
    assert -Trace_ELBO().loss(fit.model, fit.guide, X) == pytest.approx(dense.sum())
    assert -Trace_ELBO().loss(fit.model, fit.guide, X, rows) == pytest.approx(
        dense[rows].mean() * len(X)
    )
    trace = poutine.trace(fit.guide).get_trace(torch.tensor(X))
    np.testing.assert_allclose(trace.nodes["z"]["fn"].mean, fit.transform(X), atol=1e-9)


def test_what_lies_under_the_mask_reaches_no_gradient():
    X = planted(missing=0.2)
    program, params = GaussianProgram(), to_device(lt.FactorAnalysis(2).fit(X).params_, "cpu")
    gradients = []
    for hidden in 0, np.nan, np.inf:
        data = to_device(Block(np.where(np.isnan(X), hidden, X), ~np.isnan(X)), "cpu")
        gradients.append(value_and_gradient(program, program.free(params, data), data)[1])
    torch.testing.assert_close(gradients[1:], [gradients[0]] * 2)


def test_the_callers_pyro_state_is_untouched():
    with pyro.get_param_store().scope(), poutine.trace() as outer:
        pyro.param("mine", torch.ones(1))
        state, threads = torch.get_rng_state(), torch.get_num_threads()
        lt.PPCA(1, engine="svi").fit(planted(50, 4))
        assert list(pyro.get_param_store().keys()) == list(outer.trace.nodes) == ["mine"]
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads
