"""The autoencoder with binary latents: the binary-feature model with a nonlinear decoder."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from latentry.core import Block, Linear
from latentry.models.networks import Weights, network, new_network, random_normal
from latentry.models.program import Nodes
from latentry.models.vae import TOP_WIDTH, Autoencoder, noise_of


class BinaryAutoencoder(Autoencoder):
    """``q`` is a logit for each feature. ``Block.extra`` may label the first ones 0, 1 or NaN.

    ``params["prior_logits"]`` is (3, K): given the label 0, the label 1, and no label.
    """

    @property
    def q_size(self) -> int:
        return self.k

    def start(self, linear: Linear) -> Weights:
        params = super().start(linear) | {"prior_logits": linear.mean.new_zeros(3, self.k)}
        if self.n_top:
            params["top_logits"] = linear.mean.new_zeros(self.n_top)
            params["link"] = 0.3 * random_normal(self.n_top, self.k)
            params |= new_network("down", [self.n_top, TOP_WIDTH, self.k])
            params |= new_network("up", [self.k, TOP_WIDTH, self.n_top])
        return params

    def top_prior(self, params: Weights) -> Any:
        return dist.Bernoulli(logits=params["top_logits"], validate_args=False)

    def prior(self, params: Weights, batch: Block | None, top: Tensor | None) -> Any:
        no, yes, logits = params["prior_logits"]
        if batch is not None and batch.extra is not None:
            unlabelled = (0, self.k - batch.extra.shape[1])
            labels = torch.nn.functional.pad(batch.extra, unlabelled, value=torch.nan)
            logits = yes.where(labels == 1, no.where(labels == 0, logits))
        if top is not None:
            logits = logits + (top - 0.5) @ params["link"] + network(params, "down", top)
        return dist.Bernoulli(logits=logits, validate_args=False)

    def top_guide(self, params: Weights, z: Tensor) -> Any:
        logits = params["top_logits"] + (z - 0.5) @ params["link"].T + network(params, "up", z)
        return dist.Bernoulli(logits=logits, validate_args=False)

    def encode(self, params: Weights, batch: Block) -> tuple:
        """Treat the features as Gaussian for a first guess, then take a mean-field step."""
        reader, prior = self.reader(params), self.prior(params, batch, None).logits
        weights = 1 / reader.noise if batch.observed is None else batch.observed / reader.noise
        gram = (weights[..., None, :] * reader.loadings.T) @ reader.loadings
        pull = ((batch.values - reader.mean) * weights) @ reader.loadings
        rate = prior.sigmoid().clamp(0.01, 0.99)
        precision = 1 / (rate * (1 - rate))
        covariance = torch.linalg.inv(gram + precision.diag_embed())
        mean = (covariance @ (pull + rate * precision)[..., None])[..., 0]
        # Dividing out the stand-in prior leaves each feature's own Gaussian evidence.
        evidence = (mean - 0.5) / covariance.diagonal(dim1=-2, dim2=-1) - (rate - 0.5) * precision
        guess, own = (prior + evidence).sigmoid(), gram.diagonal(dim1=-2, dim2=-1)
        logits = prior + pull - (gram @ guess[..., None])[..., 0] + own * (guess - 0.5)
        return (
            logits + 4 * self.correction(params, batch, reader, guess) if self.hidden else logits,
        )

    def distribution(self, q: tuple) -> Any:
        return dist.Bernoulli(logits=q[0], validate_args=False).to_event(1)

    def pushed(self, distribution: Any, noise: Tensor) -> Tensor:
        return (torch.special.ndtr(noise) < distribution.mean).to(noise.dtype)

    def training_nodes(self, params: Weights, q: tuple) -> Nodes:
        """A draw and each of its one-bit flips, so that every bit's expectation is taken exactly.

        A flip's weight is zero, but has the gradient of that flip's probability.
        """
        k, size = self.k, self.k + self.n_top
        noise = random_normal(1, len(q[0]), size)
        flips = torch.eye(size + 1, dtype=noise.dtype)[:, None, 1:]
        z = (self.pushed(self.distribution(q), noise[..., :k]) - flips[..., :k]).abs()
        values, logits, drawn = {"z": z}, q[0], z[0]
        if self.n_top:
            above = self.top_guide(params, z)
            values["u"] = (self.pushed(above, noise[..., k:]) - flips[..., k:]).abs()
            logits = torch.cat([logits, above.logits[0]], dim=1)
            drawn = torch.cat([drawn, values["u"][0]], dim=1)
        chances = ((1 - 2 * drawn) * logits).sigmoid().T
        weights = chances - chances.detach()
        return Nodes(values, torch.cat([1 - weights.sum(dim=0, keepdim=True), weights]), False)

    def refined(self, params: Weights, batch: Block, q: tuple) -> tuple:
        """Update one feature at a time, from the decoder with it on and off."""
        logits, prior = q[0].clone(), self.prior(params, batch, None).logits
        weights = batch.observed / noise_of(params)
        for j in list(range(self.k)) * 2:
            z = logits.sigmoid().repeat(2, 1, 1)
            z[0, :, j], z[1, :, j] = 0, 1
            off, on = ((batch.values - self.decode(params, z)) ** 2 * weights).sum(dim=-1)
            logits[:, j] = prior[..., j] + (off - on) / 2
        return (logits,)

    def around(self, z: Tensor) -> tuple:
        return (10 * (z - 0.5),)
