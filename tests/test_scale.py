"""Files, Dask, checkpoints and streams give the answers of an array in memory."""

import json
import os
import signal
import subprocess
import sys

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from oracles import planted

import latentry as lt
from latentry.data import files, limits, reading, rows
from latentry.estimators import fitting

pytestmark = pytest.mark.filterwarnings("ignore::latentry.LatentryWarning")
NAMES = list("abcdefgh")


def features(n_rows, missing, binary=True):
    """Rows that suit every model: two yes/no features, or two heavy-tailed ones."""
    rng = np.random.default_rng(0)
    z = rng.random((n_rows, 2)) < 0.3 if binary else rng.logistic(size=(n_rows, 2)) / 3
    X = z @ rng.normal(0, 2, (2, 8)) + rng.normal(size=(n_rows, 8))
    return pd.DataFrame(np.where(rng.random(X.shape) < missing, np.nan, X), columns=NAMES)


FRAME = features(1200, 0.2)
# From one start, for a fixed number of iterations.
FIXED = {"max_iter": 5, "tol": 0, "accelerate": False}
MODELS = {
    "fa": lambda **more: lt.FactorAnalysis(2, **FIXED | more),
    "ppca": lambda **more: lt.PPCA(2, **FIXED | more),
    "ica": lambda **more: lt.ICA(2, **FIXED | more),
    "binary": lambda **more: lt.BinaryFeatures(2, **FIXED | more),
}
every_model = pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)


@pytest.fixture
def streamed(monkeypatch):
    """Treat small files as large ones."""
    monkeypatch.setattr(files, "STREAM_BYTES", 0)
    monkeypatch.setattr(reading, "BLOCK_BYTES", 1 << 15)
    monkeypatch.setattr(rows, "IN_MEMORY_RESULT", 0)


def stored_as(kind, frame, folder):
    if kind in ("npy", "memmap"):
        np.save(folder / "t.npy", frame.to_numpy())
        return folder / "t.npy" if kind == "npy" else np.load(folder / "t.npy", mmap_mode="r")
    if kind == "dask array":
        return da.from_array(frame.to_numpy(), chunks=((500, 0, 1, len(frame) - 501), (3, 5)))
    if kind == "csv":
        frame.to_csv(folder / "t.csv", index=False)
        return folder / "t.csv"
    frame.to_parquet(folder / "t.parquet", row_group_size=400)
    return (
        folder / "t.parquet"
        if kind == "parquet"
        else dd.read_parquet(folder / "t.parquet", split_row_groups=True)
    )


KINDS = ["npy", "memmap", "csv", "parquet", "dask array", "dask frame"]


@every_model
@pytest.mark.parametrize("kind", KINDS)
def test_every_source_gives_the_same_answers(make, kind, tmp_path, streamed):
    X = stored_as(kind, FRAME, tmp_path)
    fit, expected = make().fit(X), make().fit(FRAME)
    assert fit.log_likelihood_ == pytest.approx(expected.log_likelihood_, rel=1e-9)
    assert fit.score(X) == pytest.approx(expected.score(FRAME), rel=1e-7)
    np.testing.assert_allclose(np.asarray(fit.transform(X)), expected.transform(FRAME), atol=1e-3)
    np.testing.assert_allclose(np.asarray(fit.impute(X)), expected.impute(FRAME), atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_default_fits_agree(kind, tmp_path, streamed):
    X = stored_as(kind, FRAME, tmp_path)
    expected = lt.FactorAnalysis(2).fit(FRAME).log_likelihood_
    assert lt.FactorAnalysis(2).fit(X).log_likelihood_ == pytest.approx(expected, abs=1e-2)
    del X
    complete = features(1200, 0)
    X = stored_as(kind, complete, tmp_path)
    fit, peer = lt.PCA(2).fit(X), lt.PCA(2).fit(complete)
    np.testing.assert_allclose(np.asarray(fit.transform(X)), peer.transform(complete), atol=1e-9)
    assert fit.score(X) == pytest.approx(peer.score(complete))


def test_a_csv_is_parsed_once_and_results_stay_on_disk(tmp_path, streamed, monkeypatch):
    path, passes, blocks = stored_as("csv", FRAME, tmp_path), [], reading.TableFile.blocks
    monkeypatch.setattr(
        reading.TableFile, "blocks", lambda table: passes.append(1) or blocks(table)
    )
    fit = lt.FactorAnalysis(2).fit(path)
    assert (len(passes), fit.n_iter_ > 2) == (1, True)
    FRAME.iloc[:, ::-1].to_csv(path, index=False)
    assert files.is_mapped(fit.transform(path))
    pd.testing.assert_frame_equal(fit.impute(path), fit.impute(FRAME).iloc[:, ::-1])


def test_lazy_input_gives_lazy_results_that_outlive_a_refit():
    reads, frame = [], FRAME.set_axis(range(7, 1207)).iloc[:, ::-1]
    lazy = dd.from_pandas(frame, 3).map_partitions(lambda part: reads.append(1) or part, meta=frame)
    fit = lt.FactorAnalysis(2).fit(FRAME)
    expected, filled, scores = fit.impute(frame), fit.impute(lazy), fit.score_samples(lazy)
    assert (reads, type(filled), type(scores)) == ([], dd.DataFrame, da.Array)
    fit.fit(FRAME[:100])
    pd.testing.assert_frame_equal(filled.compute(), expected, check_column_type=False)


def test_labels_travel_with_lazy_rows():
    labels = np.where(FRAME[["a", "b"]] > 1, 1.0, 0.0)
    fits = [MODELS["binary"]().fit(X, labels=labels) for X in (FRAME, dd.from_pandas(FRAME, 3))]
    assert fits[0].log_likelihood_ == pytest.approx(fits[1].log_likelihood_, rel=1e-9)


def test_a_bad_cell_in_a_lazy_array_is_named():
    X = FRAME.to_numpy(copy=True)
    X[700, 3] = np.inf
    with pytest.raises(ValueError, match="row 700, column 3 holds inf"):
        lt.PPCA(2).fit(da.from_array(X, (500, 8)))


@pytest.mark.parametrize(
    "job",
    [
        lambda: lt.FactorAnalysis(10**6).fit(FRAME),
        lambda: lt.PPCA(2).fit(FRAME).sample(10**13),
        lambda: lt.PPCA(2, engine="svi").fit(da.random.default_rng(0).random((50_000, 30))),
        lambda: lt.PPCA(1).fit(planted(20, 2000)).get_covariance(),
    ],
)
def test_a_job_beyond_memory_is_refused_with_its_size(job, monkeypatch):
    monkeypatch.setattr(limits, "memory_bytes", lambda: 1e7)
    with pytest.raises(ValueError, match=r"needs about [\d,.]+ GB.*; \w+"):
        job()


@every_model
def test_a_checkpoint_resumes_where_it_stopped(make, tmp_path):
    path, whole = tmp_path / "state", make(max_iter=8).fit(FRAME)
    first = make(max_iter=3, checkpoint=path).fit(FRAME)
    resumed = make(max_iter=8, checkpoint=path).fit(FRAME)
    pd.testing.assert_frame_equal(resumed.history_[:3], first.history_)
    assert resumed.n_iter_ == 8
    assert resumed.log_likelihood_ > whole.log_likelihood_ - 1e-3 * len(FRAME)
    if isinstance(whole, lt.PPCA | lt.FactorAnalysis):
        pd.testing.assert_frame_equal(resumed.history_, whole.history_, rtol=1e-12)


def test_another_jobs_file_is_never_taken_for_a_checkpoint(tmp_path):
    path = tmp_path / "state"
    fit = lt.PPCA(2, checkpoint=path).fit(FRAME)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="other data"):
        fit.fit(FRAME[:-1])
    with pytest.raises(ValueError, match="checkpoint of PPCA"):
        lt.PPCA(3, checkpoint=path).fit(FRAME)
    assert path.read_bytes() == before
    fit.save(path)
    with pytest.raises(ValueError, match="saved model"):
        fit.fit(FRAME)


KILLED = """
import os, signal, sys, latentry as lt
from latentry.estimators.checkpoint import Checkpoint
note = Checkpoint.note
def fatal(self, run, last=False):
    note(self, run, last)
    if len(run.history) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
Checkpoint.note = fatal
lt.FactorAnalysis(2, checkpoint=sys.argv[2]).fit(sys.argv[1])
"""


@pytest.mark.slow
def test_a_killed_fit_resumes(tmp_path, monkeypatch):
    data, path = stored_as("npy", FRAME, tmp_path), tmp_path / "state"
    assert subprocess.run([sys.executable, "-c", KILLED, data, path]).returncode == -signal.SIGKILL
    whole = lt.FactorAnalysis(2).fit(data)
    monkeypatch.setattr(type(whole._form()), "initialize", None)  # it must not start again
    resumed = lt.FactorAnalysis(2, checkpoint=path).fit(data)
    assert resumed.log_likelihood_ == pytest.approx(whole.log_likelihood_, abs=1e-3)


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        LocalCluster(n_workers=2, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.slow
@every_model
def test_a_cluster_gives_the_same_fit_even_if_a_worker_is_killed(
    make, client, tmp_path, monkeypatch
):
    client.wait_for_workers(2)
    X, killed = stored_as("dask frame", FRAME, tmp_path), []

    def kill_a_worker(self, run, last=False):
        if len(run.history) == 2:
            busiest = max((held := client.has_what()), key=lambda worker: len(held[worker]))
            killed.append(client.run(os.getpid)[busiest])
            os.kill(killed[-1], signal.SIGKILL)

    monkeypatch.setattr(fitting.Checkpoint, "note", kill_a_worker)
    with client.as_current():
        fit = make(checkpoint=tmp_path / "state").fit(X)
    assert killed
    assert fit.log_likelihood_ == pytest.approx(make().fit(FRAME).log_likelihood_, rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["csv", "npy"])
def test_the_command_line_uses_a_scheduler(kind, client, cli, tmp_path):
    path = stored_as(kind, FRAME, tmp_path)
    client.wait_for_workers(2)
    before = client.cluster.scheduler.transition_counter
    status, out, _ = cli("fit", path, "-k", 2, "--scheduler", client.scheduler.address, "--json")
    assert status == 0
    assert json.loads(out)["log_likelihood"] == pytest.approx(
        lt.FactorAnalysis(2).fit(FRAME).log_likelihood_
    )
    assert client.cluster.scheduler.transition_counter > before
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("model", [lt.FactorAnalysis, lt.PPCA, lt.ICA, lt.BinaryFeatures])
def test_a_stream_ends_near_the_fit_of_all_rows(model, tmp_path):
    X, fit = features(12_000, 0.2, binary=model is not lt.ICA), model(2)
    for start in range(0, len(X), 500):
        fit.partial_fit(X[start : start + 500])
        if start == 6000:
            fit.save(tmp_path / "model")
            fit = lt.load(tmp_path / "model")
    best = model(2).fit(X).score(X)
    assert fit.n_samples_ == len(X)
    assert best - fit.score(X) < min(2e-3, (best - model(2).fit(X[:2000]).score(X)) / 3)
    assert fit.log_likelihood_ / len(X) == pytest.approx(best, abs=0.05)


def test_a_stream_holds_its_first_rows_and_names_a_column_that_wakes_late():
    X, fit = features(3000, 0).assign(rare=0.0), lt.FactorAnalysis(2)
    X.loc[2900, "rare"] = 1
    fit.partial_fit(X[:5]).partial_fit(X[5:2000])
    assert fit.log_likelihood_ == lt.FactorAnalysis(2).fit(X[:2000]).log_likelihood_
    with pytest.raises(ValueError, match="'rare' was constant"):
        fit.partial_fit(X[2000:])
    assert fit.n_samples_ == 2000


@pytest.mark.parametrize("model", [lt.FactorAnalysis, lt.BinaryFeatures])
def test_minibatches_lead_to_the_same_fit(model):
    X = features(8000, 0.2)
    assert model(2, batch_size=500).fit(X).score(X) == pytest.approx(
        model(2).fit(X).score(X), abs=1e-4
    )
