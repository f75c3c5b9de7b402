"""Torch gives NumPy's answers: on the CPU, and on a GPU where there is one."""

import numpy as np
import pytest
import torch
from oracles import planted
from sklearn.base import clone
from torch.overrides import TorchFunctionMode

import latentry as lt

pytestmark = pytest.mark.filterwarnings("ignore::latentry.LatentryWarning")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# From one start, for a fixed number of iterations.
FIXED = {"max_iter": 5, "tol": 0, "accelerate": False}
MODELS = [
    lt.FactorAnalysis(2),
    lt.PPCA(2),
    lt.ICA(2),
    lt.SparseCoding(2),
    lt.BinaryFeatures(2),
]
VARIANTS = [
    *(lt.ICA(2, prior=prior) for prior in ("student", "laplace", "logistic")),
    *(lt.BinaryFeatures(3, family=family) for family in ("blocks", "lowrank", "exact")),
    lt.BinaryFeatures(3, family="blocks", prior="grouped", groups=[[0, 1], [2]]),
    lt.BinaryFeatures(2, batch_size=100),
]


class NoArrays(TorchFunctionMode):
    """Refuses arithmetic between a tensor and a NumPy array."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        takes_one = function.__name__ in ("__getitem__", "__setitem__", "new_tensor")
        operands = args[2:] if takes_one else args[1:]
        assert not any(isinstance(part, np.ndarray) for part in operands), function
        return function(*args, **kwargs or {})


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    """The CPU is made as strict as a card, so that what would fail there fails here.

    NumPy cannot read a tensor, and a tensor made without a device lands on another one.
    """

    def refuse(*args, **kwargs):
        raise TypeError("NumPy was given a tensor")

    monkeypatch.setattr(torch.Tensor, "__array__", refuse)
    with torch.device("meta"), NoArrays():
        yield request.param


def features(missing):
    rng = np.random.default_rng(0)
    z = rng.random((600, 2)) < 0.3
    X = z @ rng.normal(0, 2, (2, 8)) + rng.normal(size=(600, 8))
    return np.where(rng.random(X.shape) < missing, np.nan, X), z


@pytest.mark.parametrize("model", MODELS + VARIANTS, ids=repr)
@pytest.mark.parametrize("missing", [0, 0.2])
def test_torch_runs_the_same_closed_forms(model, missing, device):
    X, _ = features(missing)
    fit, expected = (clone(model).set_params(device=d, **FIXED).fit(X) for d in (device, None))
    assert fit.log_likelihood_ == pytest.approx(expected.log_likelihood_, rel=1e-9)
    for verb in "impute", "transform", "score_samples":
        np.testing.assert_allclose(getattr(fit, verb)(X), getattr(expected, verb)(X), atol=1e-6)


@pytest.mark.parametrize("n_columns", [8, 130])
def test_torch_runs_the_default_fit(n_columns, device):
    X = planted(300, n_columns, 3, missing=0.2)
    fits = [lt.FactorAnalysis(2, device=d).fit(X) for d in (device, None)]
    assert fits[0].log_likelihood_ == pytest.approx(fits[1].log_likelihood_, abs=1e-3)


def test_labels_follow_the_rows_to_the_device(device):
    X, z = features(0.2)
    fits = [lt.BinaryFeatures(device=d, **FIXED).fit(X, labels=z) for d in (device, None)]
    np.testing.assert_allclose(*(fit.predict(labels=z) for fit in fits), atol=1e-6)


def test_a_stream_of_batches_on_the_device(device):
    fits = [lt.FactorAnalysis(2, device=d) for d in (device, None)]
    for fit in fits:
        for batch in np.split(planted(600, missing=0.2), 3):
            fit.partial_fit(batch)
    np.testing.assert_allclose(*(fit.get_covariance() for fit in fits), atol=1e-3)


@needs_gpu
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_a_cuda_tensor_goes_through_every_verb(model, tmp_path):
    X, _ = features(0.2)
    tensor = torch.tensor(X, device="cuda")
    fit = clone(model).set_params(checkpoint=tmp_path / "state").fit(tensor)
    assert fit.log_likelihood_ == pytest.approx(clone(model).fit(X).log_likelihood_, abs=0.1)
    fit.save(tmp_path / "fit")
    on_host, filled = lt.load(tmp_path / "fit"), fit.impute(tensor)
    assert filled.is_cuda
    np.testing.assert_allclose(filled.cpu(), on_host.impute(X), atol=1e-6)
    np.testing.assert_allclose(fit.elbo(tensor)[:3], on_host.elbo(X)[:3], rtol=1e-6)
    lower, upper = fit.impute_interval(tensor)
    assert (lower <= upper).all()
    assert [draw.shape for draw in fit.impute_multiple(tensor, 2)] == [X.shape] * 2


def test_a_model_fitted_on_a_device_opens_where_there_is_none(tmp_path):
    X, _ = features(0.2)
    fit = lt.FactorAnalysis(2).fit(X)
    expected = fit.impute(X)
    fit.set_params(device="cuda:99").save(tmp_path / "fit")
    np.testing.assert_allclose(lt.load(tmp_path / "fit").impute(X), expected)


def test_an_absent_device_is_named():
    with pytest.raises(ValueError, match="cuda:99"):
        lt.PPCA(2, device="cuda:99").fit(planted())
