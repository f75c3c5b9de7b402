"""Faults that users have met in other tools, for every estimator of dense rows."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from zoo import ARGUMENTS, fitted, make, rows, takes_gaps

import latentry as lt

pytestmark = pytest.mark.filterwarnings("ignore::latentry.LatentryWarning")
every = pytest.mark.parametrize("name", ARGUMENTS)
with_gaps = pytest.mark.parametrize("name", [name for name in ARGUMENTS if takes_gaps(name)])


def answer(fit, X):
    """What a fit says of rows, in a form that no order or sign of components changes."""
    if isinstance(fit, lt.Imputer):
        X = pd.DataFrame(np.asarray(X, float), columns=getattr(X, "columns", None))
        hidden = X.mask(np.arange(len(X))[:, None] % 3 == (X.mean().rank() % 3).to_numpy())
        scores = np.sort(np.asarray(fit.transform(hidden) - X), axis=1)
        return scores
    scores = np.asarray(fit.transform(X))
    scores = scores - scores.mean(axis=0)
    return scores @ scores.T


def assert_alike(one, other):
    assert np.linalg.norm(one - other) < 0.03 * np.linalg.norm(other)


@every
def test_a_large_offset_changes_nothing(name):
    X = rows(name)
    expected = answer(fitted(name), X)
    for moved in X + 1e8, (X + 1e4).astype(np.float32):
        assert_alike(answer(make(name).fit(moved), moved), expected)


@every
def test_the_kind_of_input_changes_nothing_and_is_not_changed(name):
    X = rows(name)
    expected, array = answer(fitted(name), X), np.ascontiguousarray(X)
    array.flags.writeable = False
    for kind in array, pl.from_pandas(X), torch.tensor(array), X.astype("Float64"):
        assert_alike(answer(make(name).fit(kind), X), expected)
    pd.testing.assert_frame_equal(X, rows(name))


@pytest.mark.parametrize("name", [name for name in ARGUMENTS if name not in ("VAE", "Imputer")])
def test_the_order_of_rows_and_columns_changes_nothing(name):
    X = rows(name)
    assert_alike(answer(make(name).fit(X.iloc[::-1, ::-1]), X), answer(fitted(name), X))


@every
def test_columns_are_matched_by_name(name):
    X, fit = rows(name)[:20], fitted(name)
    found, expected = fit.transform(X.iloc[:, ::-1]), fit.transform(X)
    found = found[X.columns] if isinstance(found, pd.DataFrame) else found
    np.testing.assert_allclose(found, expected, atol=1e-9)
    with pytest.raises(ValueError, match="missing: 'a'; not seen at fit: 'z'"):
        fit.transform(X.rename(columns={"a": "z"}))


@every
@pytest.mark.parametrize(("cell", "shown"), [(np.inf, "inf"), ("oops", "'oops'")])
def test_a_bad_cell_is_named(name, cell, shown):
    X = rows(name).astype({"d": object})
    X.loc[117, "d"] = cell
    for verb in make(name).fit, fitted(name).transform:
        with pytest.raises(ValueError, match=f"row 117, column 'd' holds {shown}"):
            verb(X)


@pytest.mark.parametrize("name", [name for name in ARGUMENTS if not takes_gaps(name)])
def test_a_gap_points_to_a_model_that_takes_it(name):
    X = rows(name)
    X.loc[117, "d"] = np.nan
    for verb in make(name).fit, fitted(name).transform:
        with pytest.raises(ValueError, match=r"row 117, column 'd' holds NaN.*use \w+"):
            verb(X)


@with_gaps
def test_a_column_with_nothing_observed_is_named(name):
    with pytest.raises(ValueError, match="nothing is observed in column 'c'"):
        make(name).fit(rows(name).assign(c=np.nan))


@with_gaps
def test_new_patterns_and_empty_rows_are_filled(name):
    whole, X = rows(name), rows(name, missing=0.25)
    X.iloc[0] = np.nan
    filled = fitted(name).impute(X)
    pd.testing.assert_frame_equal(filled.where(X.notna()), X)
    assert ((filled.iloc[0] - whole.mean()).abs() < 0.3 * whole.std()).all()
    assert np.linalg.norm(filled - whole) < 0.6 * np.linalg.norm(X.fillna(whole.mean()) - whole)


@pytest.mark.parametrize("name", [name for name in ARGUMENTS if "n_components" in ARGUMENTS[name]])
def test_a_constant_column_is_named_and_changes_nothing(name):
    X = rows(name)
    with pytest.warns(lt.DataWarning, match="'flat' is constant"):
        fit = make(name).fit(X.assign(flat=0.1))
    assert_alike(answer(fit, X.assign(flat=0.1)), answer(fitted(name), X))


@every
@pytest.mark.parametrize("case", ["rank one", "wide"])
def test_degenerate_rows_give_a_finite_answer_of_the_size_asked(name, case):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 30)) if case == "wide" else np.outer(*rng.laplace(size=(2, 60)))[:, :6]
    scores = make(name).fit(X).transform(X)
    assert np.isfinite(scores).all()
    assert scores.shape == (len(X), X.shape[1] if name == "Imputer" else 2)


@pytest.mark.parametrize("name", [name for name in ARGUMENTS if hasattr(make(name), "max_iter")])
def test_max_iter_warns(name):
    X = np.random.default_rng(0).laplace(size=(700, 8)).cumsum(axis=1)
    X[::7, 1] = np.nan if takes_gaps(name) else 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = make(name, max_iter=1).fit(X)
    assert not fit.converged_
    assert lt.ConvergenceWarning in [warning.category for warning in caught]
