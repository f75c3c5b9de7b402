"""A replay against autograd on the function itself."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from latentry.inference.recording import recorded
from latentry.inference.slopes import slope_of

WEIGHTS = torch.linspace(-1, 2, 12, dtype=torch.float64).view(3, 4)


def in_place(x):
    total, step = torch.tensor([1.0, 2.0, 3.0], dtype=x.dtype), torch.ones_like(x[:3])
    total += x[:3] * step.clone()
    step += 1
    total[1] = 0
    return (total * x[3:6] + step).unsqueeze(0).squeeze_(0).square().sum()


def sums(x):
    m = x.view(3, 4).T
    parts = m.sum(-1, keepdim=True) * m.sum(0) + m.sum((0, 1), keepdim=True) + m[0, 0].sum(0)
    return (parts.sin() * (m > 0).sum(1)[:, None]).sum()


def arithmetic(x):
    y = torch.add(x, x.abs().sqrt(), alpha=3) - 2**x / (1 + x**2)
    return y[:3] @ WEIGHTS @ y[8:] + (WEIGHTS @ y[:4]).div(0.3, rounding_mode="floor").sum()


def factored(x):
    matrix = x.view(3, 4) @ WEIGHTS.T * 0.01 + torch.eye(3, dtype=x.dtype)
    return torch.linalg.cholesky(matrix @ matrix.T).diagonal().log().sum() + matrix.slogdet()[1]


def moves(x):
    m = x.view(3, 4).T
    picked = torch.cat([m.tril(-1)[[2, 0, 2]].flip(1), m[0].diag_embed(), WEIGHTS[:, :3]])
    by_size = x.gather(0, x.argsort())  # other places at each point
    return (picked[1:].exp() * picked[:-1]).diagonal().sum() + by_size @ WEIGHTS.flatten()


def triangles(x):
    matrix = x[:9].view(3, 3).exp() + 1
    left = torch.linalg.solve_triangular(matrix, WEIGHTS * x[9], upper=False)
    right = torch.linalg.solve_triangular(
        matrix, left.T, upper=True, left=False, unitriangular=True
    )
    return torch.xlogy(x[10], right.abs()).sum() * 1e-3


@pytest.mark.parametrize("function", [in_place, sums, arithmetic, factored, moves, triangles])
@given(seed=st.integers(0, 999))
def test_a_replay_equals_autograd_at_new_points(function, seed):
    generator = torch.Generator().manual_seed(seed)
    example, *points = torch.randn(3, 12, dtype=torch.float64, generator=generator)
    replay = slope_of(function, example)
    results = [replay(point) for point in points]
    expected = [slope_of(function)(point) for point in points]
    torch.testing.assert_close(results, expected, rtol=1e-12, atol=1e-12)


def test_a_constant_is_read_as_it_was_at_the_time():
    def function(x):
        scale = torch.ones_like(x)
        first = x * scale
        return first + scale.add_(1) * x

    replay = recorded(function, torch.zeros(2, dtype=torch.float64))
    assert replay(torch.tensor([1.0, 2.0])).tolist() == [3, 6]


def test_a_matrix_without_a_factor_has_infinite_potential_and_spoils_nothing():
    def function(x):
        return torch.linalg.cholesky(torch.diag(x)).sum()

    good = torch.tensor([1.0, 4.0], dtype=torch.float64)
    replay = slope_of(function, good)
    assert replay(-good)[0] == torch.inf
    assert replay(good)[0] == 3
