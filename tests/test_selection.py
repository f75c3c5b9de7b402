"""Choosing K, advice on the model, and comparing fits."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_diabetes, load_iris, load_wine, make_blobs
from sklearn.metrics import silhouette_score
from sklearn.preprocessing import StandardScaler

import latentry as lt
from benchmarks.factors import KINDS, of_kind, weak_factors
from benchmarks.harness import planted
from latentry.core import Scatter
from latentry.inference.screening import screen

quietly = pytest.mark.filterwarnings("ignore::latentry.LatentryWarning")


def test_bic_finds_five_weak_factors():
    found = [lt.select(lt.FactorAnalysis(), weak_factors(seed)).n_components for seed in range(40)]
    assert found.count(5) >= 38


@pytest.mark.parametrize("by", ["bic", "cv", "parallel"])
@pytest.mark.parametrize("kind", ["FactorAnalysis", "PPCA", "PCA", "FastICA"])
@quietly
def test_each_criterion_finds_the_planted_size(kind, by):
    X = planted(300, 15, 2, missing=0.1 * (kind == "PPCA"), equal_noise=True)
    chosen = lt.select(getattr(lt, kind)(), X, range(1, 4), by=by)
    assert chosen.best.n_components == chosen.best.transform(X).shape[1] == 2
    assert chosen.table.index.tolist() == [1, 2, 3] and chosen.table.notna().all(axis=None)


@pytest.mark.parametrize("by", ["bic", "aic"])
@quietly
def test_the_table_is_that_of_separate_fits_whatever_happens_to_the_data(by):
    X = load_wine().data
    fits = [lt.FactorAnalysis(k, rotation="varimax").fit(X) for k in range(1, 6)]
    chosen = lt.select(lt.FactorAnalysis(rotation="varimax"), X, range(1, 6), by=by)
    X[:] = 0
    expected = pd.DataFrame([fit.fit_statistics() for fit in fits])
    assert np.allclose(chosen.table, expected[chosen.table.columns])
    assert np.allclose(chosen.best.loadings_, fits[expected[by].argmin()].loadings_)
    assert chosen.best.rotation == "varimax"
    assert pickle.loads(pickle.dumps(chosen)).table.equals(chosen.table)


@given(st.integers(0, 1000), st.booleans())
@quietly
def test_screening_brackets_the_likelihood_of_sizes_that_could_win(seed, shared_noise):
    X = planted(200, 12, 2, seed=seed)
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    low, high = screen(Scatter(200, X.T @ X), np.array([2, 3]), shared_noise)
    kind = lt.PPCA if shared_noise else lt.FactorAnalysis
    full = np.array([kind(k, n_init=1).fit(X).log_likelihood_ for k in (2, 3)])
    assert (low < full + 1).all() and (full < high + 12).all()  # select allows a nat a column


def test_the_default_range_follows_the_data_and_a_given_one_is_never_cut_in_silence():
    assert lt.select(lt.PPCA(), planted(500, 40, 13, equal_noise=True)).n_components == 13
    X = planted(300, 6, 1)
    assert lt.select(lt.FactorAnalysis(n_init=1), X).table.index.max() == 3
    with pytest.warns(lt.IdentificationWarning, match="sizes 4, 5 are left out"):
        lt.select(lt.FactorAnalysis(n_init=1), X, range(1, 6))
    with pytest.warns(lt.IdentificationWarning, match="largest that was tried"):
        lt.select(lt.PPCA(), planted(300, 20, 5), [1, 2])
    with pytest.warns(lt.IdentificationWarning, match="0 components stand out"):
        lt.select(lt.PPCA(), np.random.default_rng(1).normal(size=(6000, 8)), by="parallel")


@quietly
def test_constant_columns_and_copies_allow_no_more_factors():
    X = planted(300, 4, 1)
    chosen = lt.select(lt.FactorAnalysis(), np.column_stack([X, X, np.ones((300, 20))]))
    assert chosen.table.index.tolist() == [1]


@quietly
def test_with_gaps_too_the_table_is_that_of_separate_fits():
    X = planted(400, 20, 2, missing=0.1)
    model = lt.PPCA()
    expected = [model.set_params(n_components=k).fit(X).log_likelihood_ for k in (1, 2, 3)]
    chosen = lt.select(model, X, [1, 2, 3])
    X[:] = 0
    assert chosen.table["log_likelihood"].tolist() == pytest.approx(expected, rel=1e-12)
    assert chosen.best.columns_ is None


def test_only_the_chosen_fits_warnings_are_given():
    X = pd.DataFrame(planted(500, 12, 2)).assign(flat=1.0)
    with pytest.warns(lt.LatentryWarning) as caught:
        assert len(lt.select(lt.FactorAnalysis(n_init=1), X, range(1, 7)).table) == 6
    assert len(caught) == 1 and "'flat' is constant" in str(caught[0].message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "elbow"}, "by must be"),
        ({"n_components": 3}, "must list sizes"),
        ({"n_components": [0, 1]}, "at least 1"),
        ({"n_components": [9]}, "at most 3"),
        ({"estimator": lt.FactorAnalysis}, "takes an estimator"),
        ({"estimator": StandardScaler()}, "no number of components"),
        ({"estimator": lt.KernelPCA(), "by": "cv"}, "no likelihood"),
        ({"X": pd.DataFrame(planted(50, 6, 1)).assign(gone=np.nan)}, "'gone'"),
    ],
)
def test_select_names_what_is_wrong(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lt.select(**{"estimator": lt.FactorAnalysis(), "X": planted(50, 6, 1), **arguments})


@pytest.mark.parametrize("kind", KINDS)
def test_advice_names_the_planted_kind(kind):
    advice = lt.advise(of_kind(kind, n=600, d=10, k=2))
    assert advice.model == KINDS[kind]
    assert len(advice.flags) == (kind != "plain")
    assert repr(advice).startswith(f"Try {KINDS[kind]}.")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_advice_holds_over_seeds_and_with_gaps(kind):
    seeds = range(100 if kind == "plain" else 10)
    found = [lt.advise(of_kind(kind, seed, n=600, d=12)).model for seed in seeds]
    assert found.count(KINDS[kind]) >= (0.95 if kind == "plain" else 0.9) * len(seeds)
    X = of_kind(kind, n=800, d=10, k=2)
    X[np.random.default_rng(0).random(X.shape) < 0.05] = np.nan
    assert lt.advise(X).model == KINDS[kind].replace("KernelPCA", "VAE")


def test_rating_scales_are_neither_sources_nor_curves_but_a_stray_code_is_an_outlier():
    X = np.clip(np.round(4 + planted(600, 10, 2, equal_noise=True)), 1, 5)
    assert set(lt.advise(X).flags) <= {"unequal_noise"}
    X[:5, 0] = 99
    assert lt.advise(X).model == "RobustPCA"
    with pytest.raises(ValueError, match="30 rows"):
        lt.advise(X[:10])


def test_repeated_rows_are_no_curve_and_no_noise_is_not_unequal():
    X = of_kind("plain", n=200, d=8, k=2)
    assert lt.advise(np.repeat(X, 5, axis=0)).flags == []
    assert lt.advise(X[:, :3] @ X[:3]).flags == []


def test_a_comparison_holds_each_models_own_numbers():
    X, y = load_wine(return_X_y=True, as_frame=True)
    fits = {"fa": lt.FactorAnalysis(2).fit(X[::2]), "pca": lt.PCA(2).fit(X[::2])}
    new, y = X[1::2], y[1::2].map("class {}".format)
    result = lt.compare(fits, new.iloc[:, ::-1], y)
    for name, fit in fits.items():
        row, scores = result.table.loc[name], fit.transform(new)
        assert row["log_likelihood"] == pytest.approx(fit.score(new))
        error = new.to_numpy() - fit.inverse_transform(scores)
        assert row["rmse"] == pytest.approx(np.sqrt((error**2).mean()))
        assert row["silhouette"] == pytest.approx(silhouette_score(scores, y))
    assert result.table.loc["fa", "accuracy"] > result.table.loc["pca", "accuracy"] + 0.1
    assert result.components.loc["fa", "mutual_information"].min() > 0.3


def test_a_numeric_target_gives_correlations_and_r2():
    X, y = load_diabetes(return_X_y=True)
    fit = lt.PCA(4).fit(X)
    result = lt.compare([fit, fit], X, y)
    assert result.table.index.tolist() == ["PCA(4)", "PCA(4) #2"]
    expected = np.corrcoef(fit.transform(X).T, y)[-1, :-1]
    assert np.allclose(result.components.loc["PCA(4)", "correlation"], expected)
    assert 0.4 < result.table["r2"].min() < 0.55


def test_compare_takes_gaps_and_names_what_is_wrong():
    X, y = load_iris(return_X_y=True, as_frame=True)
    X.iloc[::7, 0] = np.nan
    fits = [lt.PPCA(2).fit(X)]
    with pytest.warns(lt.DataWarning, match="rows 3 have no target"):
        assert lt.compare(fits, X, y.where(y.index != 3)).table.notna().all(axis=None)
    for target, message in [(y[:10], "150 rows"), (y[::-1], "index"), (y * 0, "two different")]:
        with pytest.raises(ValueError, match=message):
            lt.compare(fits, X, target)
    with pytest.raises(ValueError, match="not fitted"):
        lt.compare([lt.PPCA()], X)


@pytest.mark.parametrize(
    ("model", "X", "by", "k"),
    [
        ("RobustPCA", planted(200, 40, 2, equal_noise=True), "bic", 2),
        ("SubspaceClustering", of_kind("three subspaces", n=150, d=8), "bic", 3),
        ("GeneralizedPCA", of_kind("three subspaces", n=300, d=6), "cv", 3),
        ("FastICA", np.random.default_rng(0).laplace(size=(500, 3)) * [1, 2, 4], "bic", 3),
        pytest.param(
            "ICA", of_kind("Laplace sources", n=400, d=8, k=2), "bic", 2, marks=pytest.mark.slow
        ),
        ("KernelPCA", make_blobs(100, 8, centers=3, random_state=0)[0], None, 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@quietly
def test_the_other_models_find_their_sizes(model, X, by, k):
    estimator = getattr(lt, model)(**{"noise": "auto"} if model == "RobustPCA" else {})
    if model == "RobustPCA":
        X = X + 40 * (np.random.default_rng(1).random(X.shape) < 0.03)
    chosen = lt.select(estimator, X, range(1, 5), by=by, cv=2)
    assert chosen.n_components == k and type(chosen.best) is type(estimator)
    assert chosen.table.notna().all(axis=None)


def test_the_tails_of_a_curve_are_no_outliers_but_gross_cells_on_it_are():
    rng = np.random.default_rng(0)
    t = rng.normal(size=800)
    X = np.column_stack([t, t**2, np.sin(2 * t), np.tanh(t)]) + rng.normal(0, 0.1, (800, 4))
    X[::4, 1] = np.nan
    assert lt.advise(X).model == "VAE"
    X[rng.random(X.shape) < 0.02] = 40
    assert lt.advise(X).model == "RobustPCA"
