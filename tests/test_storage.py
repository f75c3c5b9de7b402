import json
import pickle

import numpy as np
import pandas as pd
import pytest
from oracles import planted

import latentry as lt
from latentry.data.atomic import atomic_path

NAMES = {
    "text": list("abcdefgh"),
    "numbers": range(10, 18),
    "pairs": pd.MultiIndex.from_product([["x", "y"], range(4)]),
    "dates": pd.date_range("2020-01-01", periods=8),
}


@pytest.fixture
def saved(tmp_path):
    lt.FactorAnalysis(2).fit(planted()).save(tmp_path / "model")
    return tmp_path / "model"


def rewrite(path, change):
    with np.load(path) as archive:
        arrays = dict(archive)
    arrays["header"] = np.frombuffer(change(arrays["header"].tobytes().decode()).encode(), np.uint8)
    with open(path, "wb") as file:
        np.savez(file, **arrays)


@pytest.mark.parametrize("model", [lt.PPCA, lt.FactorAnalysis, lt.PCA])
@pytest.mark.parametrize("names", NAMES)
def test_a_model_comes_back_whole(model, names, tmp_path):
    X = pd.DataFrame(planted(), columns=NAMES[names])
    fit = model(2).fit(X)
    fit.save(tmp_path / "model")
    loaded = lt.load(tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert loaded.get_params() == fit.get_params()
    pd.testing.assert_frame_equal(loaded.loadings_, fit.loadings_)
    np.testing.assert_array_equal(
        loaded.score_samples(X.iloc[:, ::-1]), fit.score_samples(X.iloc[:, ::-1])
    )


@pytest.mark.parametrize("generator", [np.random.default_rng, np.random.RandomState])
def test_a_generator_is_saved_with_its_state(generator, tmp_path):
    fit = lt.PPCA(2, random_state=generator(1)).fit(planted())
    fit.save(tmp_path / "model")
    np.testing.assert_array_equal(lt.load(tmp_path / "model").sample(3), fit.sample(3))


def test_a_newer_version_asks_for_an_upgrade(saved):
    rewrite(saved, lambda header: json.dumps(json.loads(header) | {"version": 2}))
    with pytest.raises(ValueError, match=r"version 2.*upgrade"):
        lt.load(saved)


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "pickle", "function"])
def test_a_damaged_or_foreign_file_is_refused(saved, damage):
    data = saved.read_bytes()
    if damage == "function":
        rewrite(saved, lambda header: header.replace("FactorAnalysis", "read_table"))
    else:
        flipped = data[:200] + bytes([data[200] ^ 1]) + data[201:]
        saved.write_bytes(
            {"empty": b"", "cut": data[:-99], "flipped": flipped, "pickle": pickle.dumps(1)}[damage]
        )
    with pytest.raises(ValueError, match="damaged or is not a Latentry model"):
        lt.load(saved)


def test_a_failed_write_leaves_the_old_file(saved):
    before = saved.read_bytes()
    with pytest.raises(KeyboardInterrupt), atomic_path(saved) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in saved.parent.iterdir()] == [before]
