"""Rotation of bare loadings: against R, against a general optimiser, and its invariances."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import orthogonal_procrustes
from scipy.optimize import minimize
from scipy.stats import ortho_group

from latentry.methods.rotation import OBLIQUE, ORTHOGONAL, Rotation, factor_correlation

NAMES = [name for name in ORTHOGONAL + OBLIQUE if name != "target"]


def clustered(d=12, k=3, seed=0):
    """Loadings near simple structure, and the same loadings turned at random."""
    rng = np.random.default_rng(seed)
    simple = np.eye(k)[np.arange(d) % k] * np.linspace(0.8, 0.5, k)
    simple += 0.08 * rng.standard_normal((d, k))
    return simple, simple @ np.linalg.qr(rng.standard_normal((k, k)))[0]


@pytest.mark.parametrize("name", ["bfi", "holzinger", "harman74"])
@pytest.mark.parametrize("method", ["varimax", "promax", "quartimax", "oblimin", "geomin"])
def test_matches_r(reference, name, method):
    answer = reference[name]
    raw = np.array(answer["loadings_raw"])
    loadings = raw / np.sqrt((raw**2).sum(axis=1) + answer["noise_variance"])[:, None]
    matrix, r = Rotation(method).solve(loadings), answer["rotations"][method]
    phi = r.get("phi_converged", r.get("phi", np.eye(len(matrix))))
    assert np.allclose(loadings @ matrix, r.get("loadings_converged", r["loadings"]), atol=1e-5)
    assert np.allclose(factor_correlation(matrix), phi, atol=1e-5)


def orthomax(gamma):
    return lambda L: gamma / len(L) * ((L**2).sum(0) ** 2).sum() - (L**4).sum()


def cross_products(L):
    return np.triu((L**2).T @ L**2, 1).sum()


def oblimin(L, gamma=0.3):
    sums = (L**2).sum(0)
    return cross_products(L) - gamma / len(L) * np.triu(np.outer(sums, sums), 1).sum()


FREE = np.where(np.eye(3)[np.arange(12) % 3] > 0, np.nan, 0.0)


@pytest.mark.parametrize(
    ("rotation", "formula"),
    [
        (Rotation("equamax"), orthomax(3 / 2)),
        (Rotation("parsimax"), orthomax(12 * 2 / 13)),
        (Rotation("varimax", normalize=False), orthomax(1)),
        (Rotation("cf", kappa=0.4), lambda L: 0.6 * cross_products(L) + 0.4 * cross_products(L.T)),
        (Rotation("oblimin", gamma=0.3), oblimin),
        (Rotation("bifactor"), lambda L: cross_products(L[:, 1:])),
        (
            Rotation("geomin", oblique=False, delta=0.05),
            lambda L: ((L**2 + 0.05).prod(1) ** (1 / 3)).sum(),
        ),
        (Rotation("target", target=FREE), lambda L: np.nansum((L - FREE) ** 2)),
    ],
    ids=lambda value: "" if callable(value) else repr(value),
)
def test_no_general_optimiser_beats_it_on_the_textbook_formula(rotation, formula):
    loadings = clustered()[1]

    def objective(flat):
        free = flat.reshape(3, 3)
        if rotation.is_oblique:
            return formula(loadings @ np.linalg.inv(free / np.linalg.norm(free, axis=0)).T)
        return formula(loadings @ np.linalg.qr(free)[0])

    starts = ortho_group.rvs(3, size=3, random_state=0)
    best = min(minimize(objective, start.ravel()).fun for start in starts)
    assert formula(loadings @ rotation.solve(loadings)) <= best + 1e-8


def test_a_full_orthogonal_target_is_procrustes_and_keeps_its_order_and_signs():
    simple, turned = clustered()
    target = simple[:, ::-1] * [-1, 1, 1]
    matrix = Rotation("target", target=target, oblique=False, n_starts=0).solve(turned)
    assert np.allclose(matrix, orthogonal_procrustes(turned, target)[0], atol=1e-7)


def test_bifactor_recovers_a_general_factor_and_puts_it_first():
    planted = np.column_stack([np.full(12, 0.3), np.repeat(np.diag([0.8, 0.7, 0.6]), 4, axis=0)])
    planted[:, 0] += np.tile([-0.1, 0, 0.1, 0.15], 3)
    turned = planted @ ortho_group.rvs(4, random_state=0)
    assert np.allclose(turned @ Rotation("bifactor").solve(turned), planted, atol=1e-5)


@given(st.sampled_from(NAMES), st.integers(1, 4), st.integers(0, 1000))
def test_the_common_part_is_kept_and_the_input_orientation_is_forgotten(method, k, seed):
    simple, turned = clustered(16, k, seed)
    rotation = Rotation(method)
    matrix = rotation.solve(turned)
    pattern, phi = turned @ matrix, factor_correlation(matrix)
    assert np.allclose(pattern @ phi @ pattern.T, simple @ simple.T)
    assert np.allclose(np.diag(phi), 1)
    assert rotation.is_oblique or np.allclose(phi, np.eye(k))
    assert (pattern.sum(axis=0) > 0).all()
    assert np.allclose((simple[::-1] @ rotation.solve(simple[::-1]))[::-1], pattern, atol=1e-6)


@pytest.mark.parametrize("method", NAMES)
def test_empty_rows_and_factors_stay_empty(method):
    loadings = clustered()[1]
    padded = np.pad(loadings, ((0, 1), (0, 1)))
    pattern = padded @ Rotation(method).solve(padded)
    assert np.allclose(pattern[-1], 0) and np.allclose(pattern[:, -1], 0)
    assert np.isfinite(pattern).all()
    assert np.isfinite(Rotation(method).solve(np.zeros((5, 2)))).all()


@pytest.mark.parametrize("method", ["varimax", "promax", "geomin"])
def test_draws_follow_the_fit_however_they_are_turned(method):
    rotation, loadings = Rotation(method), clustered()[1]
    matrix = rotation.solve(loadings)
    draws = loadings + 0.01 * np.random.default_rng(0).standard_normal((5, 12, 3))
    draws = draws @ ortho_group.rvs(3, size=5, random_state=0)
    followed = draws @ rotation.follow(draws, loadings, matrix)
    assert np.allclose(followed, [draw @ rotation.solve(draw) for draw in draws], atol=2e-4)


@pytest.mark.parametrize("method", NAMES)
def test_the_tangent_is_right_to_first_order(method):
    rotation, loadings = Rotation(method), clustered()[1]
    nearby = loadings + 1e-5 * np.random.default_rng(0).standard_normal(loadings.shape)
    tangent = rotation.tangent(loadings, rotation.solve(loadings))
    assert np.allclose(tangent(nearby[None])[0], rotation.solve(nearby), rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("varymax", {}, "unknown rotation 'varymax'"),
        ("varimax", {"kappa": 0.5}, "kappa belongs to"),
        ("cf", {"kappa": 2}, "between 0 and 1"),
        ("geomin", {"delta": 0}, "positive"),
        ("geomin", {"delta": np.nan}, "finite"),
        ("geomin", {"n_starts": 2.5}, "whole number"),
        ("promax", {"oblique": False}, "promax"),
        ("target", {}, "go together"),
        ("target", {"target": np.zeros((3, 3))}, r"shape \(3, 3\)"),
        ("target", {"target": np.full((12, 3), np.nan)}, "finite"),
        ("oblimin", {"gamma": 5}, "merges factors"),
    ],
)
def test_bad_options_are_named(method, options, message):
    with pytest.raises(ValueError, match=message):
        Rotation(method, **options).solve(clustered()[1])
