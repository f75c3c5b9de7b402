"""The Pyro pair for sparse ratings: a latent ``z`` for each user and ``w`` for each item.

A rating is normal about ``[z; user's features]' B [w; item's features]``, where the last feature
is 1. Of the K + 1 latents, the last meets only the other side's 1: it is a bias.
"""

from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from latentry.core import NOISE_FLOOR

# The plate of each latent site.
PLATES = {"z": "users", "w": "items"}


class Pairs(NamedTuple):
    """The ratings. Each dict has an entry for each latent site."""

    values: Tensor
    owners: dict[str, Tensor]  # the position of each rating's user, and of its item
    features: dict[str, Tensor]  # (n, E)


class Params(NamedTuple):
    coupling: Tensor
    noise: Tensor  # a variance
    loc: dict[str, Tensor]  # of the guide, (n, K + 1)
    scale_tril: dict[str, Tensor]


def model(params: Params, data: Pairs, subsample: Tensor | None = None) -> Tensor:
    sides = []
    for site, plate in PLATES.items():
        features = data.features[site]
        with pyro.plate(plate, len(features), dim=-1):
            prior = dist.Normal(features.new_zeros(params.loc[site].shape[1]), 1.0)
            latent = pyro.sample(site, prior.to_event(1))
        sides.append(torch.cat([latent, features.expand(*latent.shape[:-1], -1)], -1))
    with pyro.plate("ratings", len(data.values), subsample=subsample, dim=-1) as chosen:
        users = (sides[0] @ params.coupling).index_select(-2, data.owners["z"][chosen])
        items = sides[1].index_select(-2, data.owners["w"][chosen])
        mean = torch.einsum("...nk,...nk->...n", users, items)
        return pyro.sample("x", dist.Normal(mean, params.noise.sqrt()), obs=data.values[chosen])


def guide(params: Params, data: Pairs, subsample: Tensor | None = None) -> dict[str, Tensor]:
    draws = {}
    for site, plate in PLATES.items():
        with pyro.plate(plate, len(data.features[site]), dim=-1):
            q = dist.MultivariateNormal(params.loc[site], scale_tril=params.scale_tril[site])
            draws[site] = pyro.sample(site, q)
    return draws


def nodes(params: Params) -> dict[str, Tensor]:
    """(S, 1, users, .) and (1, S, items, .) values, over which any term's mean is exact.

    The corners of a regular simplex have a normal's mean and covariance, and each term is
    quadratic in either side.
    """
    size = params.loc["z"].shape[1]
    centring = torch.eye(size + 1, dtype=params.noise.dtype) - 1 / (size + 1)
    corners = torch.linalg.qr(centring[:, :size]).Q * (size + 1) ** 0.5
    z, w = (params.loc[s] + (params.scale_tril[s] @ corners.T).movedim(-1, 0) for s in PLATES)
    return {"z": z[:, None], "w": w[None]}


def at(params: Params, steps: dict[str, Tensor], n_ratings: int) -> Params:
    """``params`` moved by unconstrained ``steps``, in units that give them like curvatures."""
    unit, bias = (params.noise / n_ratings).sqrt(), params.loc["z"].shape[1] - 1
    moves = torch.ones_like(params.coupling)
    moves[bias, :-1] = moves[:-1, bias] = 0
    # The noise is the floor plus a square, so a noise at its floor has no gradient.
    root = (params.noise - NOISE_FLOOR).clamp(min=1e-10 * NOISE_FLOOR).sqrt()
    loc, scale_tril = {}, {}
    for site in PLATES:
        old, step = params.scale_tril[site], steps[f"{site}_scale"]
        loc[site] = params.loc[site] + (old * steps[site][:, None]).sum(-1)
        scale_tril[site] = old @ (step.tril(-1) + step.diagonal(0, 1, 2).exp().diag_embed())
    coupling = params.coupling + unit * moves * steps["coupling"]
    return Params(coupling, NOISE_FLOOR + (root + unit * steps["noise"]) ** 2, loc, scale_tril)


def no_steps(params: Params) -> dict[str, Tensor]:
    like = {"coupling": params.coupling, "noise": params.noise, **params.loc}
    like |= {f"{site}_scale": root for site, root in params.scale_tril.items()}
    return {name: value.new_zeros(value.shape) for name, value in like.items()}


def random_start(like: Params) -> Params:
    """Values of the same shapes that owe nothing to a fit."""
    size = like.loc["z"].shape[1]
    coupling = torch.zeros_like(like.coupling)
    coupling[: size - 1, : size - 1] = torch.eye(size - 1) * 0.7 / max(size - 1, 1) ** 0.5
    coupling[size - 1, -1] = coupling[-1, size - 1] = 0.4
    loc = {site: 0.3 * torch.randn_like(value) for site, value in like.loc.items()}
    root = 0.3 * torch.eye(size, dtype=coupling.dtype)
    scale_tril = {site: root.expand(value.shape) for site, value in like.scale_tril.items()}
    return Params(coupling, torch.full_like(like.noise, 0.5), loc, scale_tril)
