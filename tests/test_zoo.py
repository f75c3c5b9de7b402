"""The table of models and verbs in the docs is true, and saved models keep opening."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.utils.estimator_checks import check_estimator
from zoo import ARGUMENTS, EVERY, example, fitted, make, rows

import latentry as lt
from latentry.cli.options import MODELS

pytestmark = pytest.mark.filterwarnings("ignore::latentry.LatentryWarning")
HERE = Path(__file__).parent


def table():
    """For each model, its cells by heading."""
    lines = (HERE.parent / "docs" / "models.md").read_text().split("\n\n")[2].splitlines()
    heading, _, *body = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    return {
        re.findall(r"\w+", row[0])[0]: dict(zip(heading[1:], row[1:], strict=True)) for row in body
    }


def call(verb, fit, X, side, folder):
    """Numbers that the verb gives."""
    if verb == "sample":
        return fit.sample(3)
    if verb == "crosscheck":
        result = lt.crosscheck(fit, X, engines=(), **side)
        assert result.passed, result
        return result.terms
    if verb == "posterior":
        return fit.posterior(X, chains=1, draws=5, warmup=5).posterior["loadings"]
    if verb == "save":
        fit.save(folder / "model")
        np.testing.assert_array_equal(
            answer(lt.load(folder / "model"), X, side), answer(fit, X, side)
        )
        return 0
    return getattr(fit, verb)(X, **side)


def answer(fit, X, side):
    if isinstance(fit, lt.SemanticFeatures):
        return fit.effects_.to_numpy()
    return fit.predict(X) if isinstance(fit, lt.MatrixFactorization) else fit.transform(X, **side)


def test_the_table_has_every_estimator():
    assert set(table()) == set(EVERY) == {n for n in lt.__all__ if hasattr(getattr(lt, n), "fit")}


@pytest.mark.parametrize("name", EVERY)
def test_each_cell_of_the_table(name, tmp_path):
    (fit, X, side), cells = example(name), table()[name]
    assert cells.pop("fit") == "yes"
    del cells["--model"]
    for verb, cell in cells.items():
        if cell == "yes":
            assert np.isfinite(np.asarray(call(verb, fit, X, side, tmp_path), float)).all(), verb
        else:
            assert cell == "-" and not hasattr(fit, {"crosscheck": "_case"}.get(verb, verb)), verb


@pytest.mark.parametrize("name", EVERY)
def test_each_command_of_the_table(name, cli, tmp_path):
    word = table()[name]["--model"]
    if word.startswith("latentry "):  # each has tests of its own
        assert cli(word.split()[1], "--help")[0] == 0
        return
    rows(name).to_csv(tmp_path / "in.csv", index=False)
    settings = [f"--set={key}={value}" for key, value in ARGUMENTS[name].items()]
    arguments = tmp_path / "in.csv", "--model", word, *settings, "--save", tmp_path / "model"
    status, text, _ = cli("fit", *arguments, "--json")
    assert status == 0 and json.loads(text)["model"] == name == MODELS[word]
    found = lt.load(tmp_path / "model").transform(rows(name))
    np.testing.assert_allclose(found, fitted(name).transform(rows(name)), atol=1e-4)


@pytest.mark.parametrize("name", EVERY)
def test_a_file_of_version_1_opens_whole(name):
    """The files, and what they answered when they were written, must never be made again."""
    (fresh, X, side), old = example(name), lt.load(HERE / "models" / "v1" / f"{name}.model")
    expected = np.load(HERE / "models" / "v1" / "answers.npz")[name]
    np.testing.assert_allclose(answer(old, X[:10], side), expected, atol=1e-6)
    assert {key for key in vars(fresh) if not key.startswith("_")} <= vars(old).keys()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["FastICA", "ICA", "SparseCoding", "BinaryFeatures", "VAE", "Imputer"]
)
def test_scikit_learns_checks(name):
    results = check_estimator(make(name))
    assert sum(result["status"] == "passed" for result in results) > 30


@pytest.mark.parametrize(
    ("plot", "name"),
    [
        ("sources", "ICA"),
        ("scores", "KernelPCA"),
        ("scores", "VAE"),
        ("clusters", "GeneralizedPCA"),
    ],
)
def test_a_plot_shows_every_row(plot, name):
    ax = getattr(lt.plot, plot)(fitted(name), rows(name)).axes[0]
    counts = [len(line.get_xdata()) for line in ax.lines]
    assert counts == [150, 150] or sum(len(dots.get_offsets()) for dots in ax.collections) == 150


def test_the_map_of_gross_errors_is_the_sparse_part():
    fit = fitted("RobustPCA")
    np.testing.assert_array_equal(
        lt.plot.gross_errors(fit).axes[0].images[0].get_array(), fit.sparse_
    )
