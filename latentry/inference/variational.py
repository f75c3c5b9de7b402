"""SVI over the parameters of any `Joint`. Call it inside `isolated`.

The guide is normal, and independent in whitened coordinates. In the sites it therefore has the
correlations of the Laplace approximation, from which it starts.
"""

from collections.abc import Callable

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import ClippedAdam

from latentry.core import Array, ConvergenceWarning, warn
from latentry.inference.coordinates import Coordinates
from latentry.inference.slopes import differentiable
from latentry.models.joint import Joint

STEPS = 1000
FIRST_RATE = 0.05
LAST_RATE = 1e-3
# The largest mean gradient at the end, in standard deviations of the guide, that counts as zero.
SETTLED = 0.5
PROBES = 50


def sample(
    joint: Joint,
    chains: int,
    draws: int,
    steps: int | None = None,
    report: Callable[[str], None] = lambda status: None,
) -> dict[str, Array]:
    """Independent draws from the fitted guide, with the model's log-density at each."""
    steps = STEPS if steps is None else steps
    with pyro.get_param_store().scope():
        space = Coordinates(joint)
        zeros = torch.zeros_like(space.center)

        def model() -> None:
            u = pyro.sample("u", dist.Normal(zeros, 1.0).to_event(1).mask(False))
            pyro.factor("joint", -differentiable(space.slope, u))

        def q() -> dist.Distribution:
            log_scale = pyro.param("log_scale", zeros - (2.0 if space.root is None else 0.0))
            return dist.Normal(pyro.param("loc", zeros.clone()), log_scale.exp()).to_event(1)

        decay = (LAST_RATE / FIRST_RATE) ** (1 / max(steps, 1))
        optimizer = ClippedAdam({"lr": FIRST_RATE, "lrd": decay})
        svi = SVI(model, lambda: pyro.sample("u", q()), optimizer, Trace_ELBO())
        for step in range(steps):
            svi.step()
            report(f"SVI step {step + 1} of {steps}")
        guide = q()
        _warn_if_unsettled(space, guide)
        points = guide.sample((chains * draws,))
        lp = -torch.stack([space.slope(point)[0] for point in points])
    return space.draws(points) | {"lp": lp.numpy()}


def _warn_if_unsettled(space: Coordinates, guide: dist.Distribution) -> None:
    """R-hat says nothing of independent draws, so look at the ELBO's gradient instead."""
    slopes = torch.stack([space.slope(point)[1] for point in guide.sample((PROBES,))])
    slopes *= guide.stddev.detach()
    beyond_noise = slopes.mean(0).abs() - 5 * slopes.std(0) / PROBES**0.5
    if not beyond_noise.max() < SETTLED:
        warn("SVI had not converged; raise warmup, which counts its steps", ConvergenceWarning)
