import json
import subprocess
import sys

import pandas as pd
import pytest
from oracles import planted

import latentry as lt


@pytest.fixture
def table(tmp_path):
    pd.DataFrame(planted(missing=0.1), columns=list("abcdefgh")).to_csv(
        tmp_path / "t.csv", index=False
    )
    return tmp_path / "t.csv"


def test_demo_beats_column_means(cli):
    status, out, _ = cli("demo", "--json")
    reply = json.loads(out)
    assert (status, reply["passed"]) == (0, True)
    assert reply["rmse"] < 0.85 * reply["rmse_of_means"]


def test_fit_prints_and_saves_the_librarys_fit(cli, table):
    status, out, _ = cli(
        "fit", table, "--model", "fa", "-k", 2, "--save", table.with_name("m"), "--json"
    )
    reply, fit = json.loads(out), lt.FactorAnalysis(2).fit(pd.read_csv(table))
    assert status == 0
    assert reply["log_likelihood"] == reply["elbo"]["total"] == pytest.approx(fit.log_likelihood_)
    pd.testing.assert_frame_equal(pd.DataFrame(reply["loadings"]).T, fit.loadings_)
    pd.testing.assert_frame_equal(lt.load(table.with_name("m")).loadings_, fit.loadings_)
    assert f"{fit.log_likelihood_:.3f}" in cli("fit", table, "-k", 2)[1]


def test_check_exits_with_one_if_it_fails(cli, table):
    assert cli("check", table, "-k", 2, "--engines", "svi")[0] == 0
    status, out, err = cli("check", table, "-k", 2, "--engines", "none", "--set", "max_iter=1")
    assert (status, "FAILED" in out, "had not converged" in err) == (1, True, True)


@pytest.mark.slow
def test_check_on_a_questionnaire_with_gaps(cli, shared):
    status, out, _ = cli("check", shared / "bfi.csv", "--model", "fa", "-k", 5, "--json")
    terms = pd.DataFrame(json.loads(out)["terms"]).loc[["t1", "t2", "t3"]]
    assert status == 0
    assert list(terms["pyro"]) == pytest.approx(list(terms["em"]), rel=1e-10)
    assert list(terms["svi"]) == pytest.approx(list(terms["em"]), rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model", "lda"], "'lda'"),
        (["-k", "0"], "at least 1"),
        (["-k", "two"], "'two'"),
        (["--model", "pca"], "use PPCA"),
        (["--set", "colour=red"], "'colour'"),
        (["--nonsense"], "--nonsense"),
        (["--save", "no/such/folder/m"], "does not exist"),
    ],
)
def test_an_error_is_one_line_and_exit_two(cli, table, arguments, cause):
    status, out, err = cli("fit", table, *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_the_input_is_never_overwritten(cli, table):
    before = table.read_bytes()
    assert cli("fit", table, "--save", table)[0] == 2
    assert table.read_bytes() == before


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [
        ("--help", {"numpy", "pandas", "sklearn"}),
        ("fit", {"torch", "pyro", "arviz", "matplotlib", "numba", "dask"}),
    ],
)
def test_nothing_heavy_is_imported_without_need(table, command, unwanted):
    arguments = [sys.executable, "-X", "importtime", "-m", "latentry", command, table]
    log = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    imported = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert imported & unwanted == set()


def test_progress_shows_when_asked(capsys):
    lt.FactorAnalysis(2, progress=True).fit(planted())
    assert "FactorAnalysis: iteration" in capsys.readouterr().err
    lt.FactorAnalysis(2).fit(planted())
    assert capsys.readouterr() == ("", "")
