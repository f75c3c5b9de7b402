"""PPCA and factor analysis with priors, and with ``z`` integrated out."""

from math import log, pi

import pyro
import pyro.distributions as dist
import torch
from scipy.linalg import qr
from torch import Tensor
from torch.distributions import AffineTransform, ComposeTransform, SoftplusTransform, Transform

from latentry.core import Array, Block, Linear
from latentry.models.joint import (
    Joint,
    linear_draws,
    linear_start,
    sample_mean_and_noise,
    with_prior,
)
from latentry.priors import Priors


class GaussianJoint(Joint):
    """Rotation is fixed by a lower triangle in the rows of K anchor columns.

    The density ``|w|^(K - j)`` on the j-th diagonal entry is the volume of the rotations that
    this removes, so the prior on everything that rotation leaves alone is exactly as it was.
    """

    def __init__(self, fitted: Linear, data: Block, priors: Priors) -> None:
        self.priors, self.n_rows, (d, k) = priors, len(data.values), fitted.loadings.shape
        # The posterior is most nearly normal when the anchors pin down different directions.
        precise = fitted.loadings / fitted.noise.clamp(min=0.1 * priors.scale**2).sqrt()[:, None]
        turn, _, pivots = qr(precise.T.numpy(), pivoting=True)
        anchors, steps = torch.tensor(pivots[:k]).long(), torch.arange(min(d, k))
        self.is_free = torch.ones(d, k, dtype=torch.bool)
        self.is_free[anchors] = torch.ones(len(anchors), k, dtype=torch.bool).tril()
        self.places = self.is_free.flatten().nonzero()[:, 0]
        self.diagonal = torch.searchsorted(self.places, anchors * k + steps)
        self.powers = (k - 1 - steps).double()
        self.fitted = Linear(fitted.loadings @ torch.tensor(turn), fitted.mean, fitted.noise)
        self.likelihood = MarginalLikelihood(data)

    def model(self) -> None:
        flat = dist.Normal(self.powers.new_zeros(len(self.places)), 1.0).to_event(1).mask(False)
        free = pyro.sample("loadings", flat)
        pyro.factor("rotations", self.powers @ free[self.diagonal].abs().log())
        loadings = free.new_zeros(self.is_free.numel()).scatter(0, self.places, free)
        loadings = with_prior(loadings.view(self.is_free.shape), self.priors)
        pyro.factor("x", self.likelihood(Linear(loadings, *sample_mean_and_noise(self.priors))))

    def start(self) -> dict[str, Tensor]:
        start = linear_start(self.fitted, self.priors)
        free = self.fitted.loadings[self.is_free]
        free[self.diagonal] += 1e-3 * free[self.diagonal].sign().add(0.5).sign()
        return start | {"loadings": free}

    def transforms(self) -> dict[str, Transform]:
        """A noise trades against its loadings along a straight line, which a log would bend.

        So it is linear down to about its standard error, and logarithmic below.
        """
        knee = 0.5 * self.n_rows**-0.5 * self.priors.noise_shape / self.priors.noise_rate
        return {"noise": ComposeTransform([SoftplusTransform(), AffineTransform(0.0, knee)])}

    def draws(self, sites: dict[str, Array]) -> dict[str, Array]:
        loadings = torch.zeros(len(sites["mean"]), *self.is_free.shape, dtype=torch.float64)
        loadings[:, self.is_free] = torch.tensor(sites["loadings"])
        return linear_draws(sites | {"loadings": loadings.numpy()}, self.priors)


class MarginalLikelihood:
    """The log-density of the observed cells. Rows with one pattern of gaps share their work."""

    def __init__(self, data: Block) -> None:
        values = data.values
        observed = torch.ones_like(values).bool() if data.observed is None else data.observed
        whole = observed.all(1)
        self.n_complete, self.counts = int(whole.sum()), observed.sum(0).double()
        self.constant = -log(2 * pi) / 2 * float(self.counts.sum())
        # These few rows have the same sums of products as all the complete ones.
        with_ones = torch.cat([values[whole], values.new_ones(self.n_complete, 1)], 1)
        reduced = torch.linalg.qr(with_ones, mode="r").R
        self.reduced, self.ones = reduced[:, :-1].contiguous(), reduced[:, -1:].contiguous()
        self.mask = observed[~whole].double()
        self.gapped = values.where(observed, 0.0)[~whole]
        if len(self.mask):
            found = self.mask.unique(dim=0, return_inverse=True, return_counts=True)
            self.patterns, self.pattern_of, self.repeats = found[0], found[1], found[2].double()

    def __call__(self, params: Linear) -> Tensor:
        scale = params.noise.rsqrt()
        loadings = params.loadings * scale[:, None]
        identity = torch.eye(loadings.shape[1], dtype=loadings.dtype)
        total = self.constant + self.counts @ scale.log()
        if self.n_complete:
            errors = (self.reduced - self.ones * params.mean) * scale
            root = torch.linalg.cholesky(identity + loadings.T @ loadings)
            explained = torch.linalg.solve_triangular(root, (errors @ loadings).T, upper=False)
            total = total + (explained.square().sum() - errors.square().sum()) / 2
            total = total - self.n_complete * root.diagonal().log().sum()
        if len(self.mask):
            errors = (self.gapped - self.mask * params.mean) * scale
            products = (loadings[:, :, None] * loadings[:, None]).flatten(1)
            precisions = identity + (self.patterns @ products).unflatten(1, identity.shape)
            linear = errors @ loadings
            means = (torch.linalg.inv(precisions)[self.pattern_of] * linear[:, None]).sum(2)
            total = total + ((means * linear).sum() - errors.square().sum()) / 2
            total = total - self.repeats @ torch.logdet(precisions) / 2
        return total
