import json

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import latentry as lt
from benchmarks import ratings

pytestmark = pytest.mark.filterwarnings("ignore::latentry.IdentificationWarning")


def planted(n_users=150, n_items=60, share=0.4, seed=0):
    """Rank two with biases and a noise of 0.3, and ids that are text."""
    rng = np.random.default_rng(seed)
    table = rng.normal(size=(n_users, 2)) @ rng.normal(0, 0.6, (2, n_items))
    table += rng.normal(3, 0.4, (n_users, 1)) + rng.normal(0, 0.4, n_items)
    users, items = np.nonzero(rng.random(table.shape) < share)
    stars = table[users, items] + rng.normal(0, 0.3, len(users))
    return pd.DataFrame({"user": [f"u{u}" for u in users], "item": items + 100, "rating": stars})


TRAIN, TEST = ratings.split(planted(), 0)


@pytest.fixture(scope="module")
def fit():
    return lt.MatrixFactorization().fit(TRAIN)


def test_it_finds_the_rank_and_the_noise_and_its_intervals_cover(fit):
    assert fit.n_components_ == 2 and fit.noise_variance_**0.5 == pytest.approx(0.3, abs=0.02)
    assert ratings.rmse(fit.predict(TEST), TEST) < 0.36
    assert TEST["rating"].between(*fit.predict_interval(TEST)).mean() == pytest.approx(
        0.9, abs=0.03
    )
    assert np.diff(fit.history_["elbo"]).min() >= 0


def test_predictions_are_the_sum_of_the_public_parts(fit):
    users, items = TEST["user"], TEST["item"]
    expected = np.vecdot(
        fit.user_embeddings_.loc[users].values, fit.item_embeddings_.loc[items].values
    )
    expected += fit.mean_ + fit.user_bias_[users].to_numpy() + fit.item_bias_[items].to_numpy()
    np.testing.assert_allclose(fit.predict(users, items), expected, atol=1e-8)


def test_unseen_ids_get_the_prior_and_wider_intervals(fit):
    spreads = [
        fit.predict(*pair, return_std=True)[1] for pair in [("u0", 100), ("new", 100), ("new", -1)]
    ]
    assert spreads[0] < min(spreads[1:])
    assert fit.predict("new", -1) == pytest.approx(TRAIN["rating"].mean(), abs=0.15)


def test_recommendations_are_the_best_items_not_rated(fit):
    unrated = fit.items_.difference(TRAIN.query("user == 'u3'")["item"])
    best = unrated[np.argsort(-fit.predict("u3", unrated))]
    assert list(fit.recommend("u3", 5)["item"]) == list(best[:5])
    assert len(fit.recommend("u3", 1000)) == len(unrated)


def test_a_new_user_is_folded_in_as_well_as_by_a_refit(fit):
    own = TRAIN["user"] == "u7"
    model = lt.MatrixFactorization().fit(TRAIN[~own])
    before = model.predict("u8", model.items_)
    visitor = model.recommend(n=3, ratings=TRAIN[own].set_index("item")["rating"])
    model.fold_in(TRAIN[own])
    np.testing.assert_allclose(
        model.predict("u7", fit.items_), fit.predict("u7", fit.items_), atol=0.15
    )
    np.testing.assert_array_equal(model.predict("u8", model.items_), before)
    pd.testing.assert_frame_equal(visitor, model.recommend("u7", 3))


@pytest.mark.filterwarnings("ignore::latentry.DataWarning")
def test_repeats_are_never_summed_and_a_stored_zero_is_a_rating(fit):
    twice = pd.concat([TRAIN, TRAIN])
    np.testing.assert_allclose(lt.MatrixFactorization().fit(twice).predict(TEST), fit.predict(TEST))
    twice = twice.assign(user=twice["user"].str[1:].astype(int), rating=twice["rating"].round() - 3)
    matrix = sparse.coo_array((twice["rating"], (twice["user"], twice["item"])))
    from_matrix, from_frame = (lt.MatrixFactorization().fit(X) for X in (matrix, twice))
    assert from_matrix.n_samples_ == len(TRAIN) and matrix.nnz == 2 * len(TRAIN)
    assert from_matrix.log_likelihood_ == pytest.approx(from_frame.log_likelihood_, abs=0.5)


def test_any_hashable_id_survives_a_save(tmp_path):
    frame = TRAIN.assign(who=[(name, len(name)) for name in TRAIN["user"]]).drop(columns="user")
    model = lt.MatrixFactorization(2).fit(frame, user="who")
    model.save(tmp_path / "model")
    pd.testing.assert_frame_equal(
        lt.load(tmp_path / "model").recommend(("u3", 2)), model.recommend(("u3", 2))
    )


def test_a_bad_rating_is_named():
    with pytest.raises(ValueError, match=r"row 5.*'rating'.*inf"):
        lt.MatrixFactorization().fit(planted().assign(rating=lambda f: 1 / (f.index - 5.0)))


def test_the_terms_equal_pyros_and_the_check_can_fail(fit):
    assert (result := lt.crosscheck(fit, TRAIN, engines=())).passed, result
    assert fit.elbo(TRAIN).total == pytest.approx(fit.log_likelihood_)
    assert not lt.crosscheck(fit, TRAIN.assign(rating=TRAIN["rating"] + 0.2), engines=()).passed


@pytest.mark.slow
def test_the_full_cross_check(fit):
    assert (result := lt.crosscheck(fit, TRAIN)).passed, result
    assert list(result.terms.index) == ["em", "pyro", "svi", "nuts"]


@pytest.mark.slow
def test_movielens_and_its_embeddings_as_rows():
    train, test = ratings.split(ratings.real(), 11)
    model = lt.MatrixFactorization().fit(train)
    assert ratings.rmse(model.predict(test), test) < 0.88
    features = lt.BinaryFeatures(2).fit(model.item_embeddings_)
    assert list(features.loadings_.index) == list(model.item_embeddings_)


def test_the_command(fit, cli, tmp_path):
    TRAIN.to_csv(file := tmp_path / "ratings.csv", index=False, sep=";", decimal=",")
    for arguments in [(file, "--save", tmp_path / "model"), (tmp_path / "model",)]:
        status, text, _ = cli("recommend", *arguments, "--for", "u3", "-n", 4, "--json")
        found = [row["item"] for row in json.loads(text)["recommendations"]]
        assert status == 0 and found == list(fit.recommend("u3", 4)["item"])
