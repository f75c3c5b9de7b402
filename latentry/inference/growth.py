"""EM that finds its own number of components: add some, climb, drop the dead, and repeat.

Variational EM never revives a component, and one that is weak beside the noise of an early fit
dies at once. So components are offered in rounds, each on the residuals of the last.
"""

from dataclasses import replace

import numpy as np

from latentry.core import Elbo, Rows, Run, Settings
from latentry.data.threads import single_threaded
from latentry.inference import em
from latentry.inference.closed_form.growing import GrowingForm

# In nats a row. A round has only to show which components live.
ROUND_TOL = 1e-4


def fit(form: GrowingForm, rows: Rows, settings: Settings, rng: np.random.Generator) -> Run:
    """``max_iter`` covers all rounds. The history follows the best point so far."""
    trail: list[Elbo] = []
    spent, height = 0, -np.inf
    with single_threaded():
        params = form.initialize(rows, rng)
        while spent + 1 < settings.max_iter and (start := form.widened(params, rows, rng)):
            brief = replace(
                settings, max_iter=settings.max_iter - spent - 1, tol=max(settings.tol, ROUND_TOL)
            )
            run = em.climb(form, rows, start, brief)
            spent += len(run.history)
            if run.elbo <= height:
                break
            trail += [elbo for elbo in run.history if elbo.total > height]
            rank, params, height = params.rank, form.trimmed(run.params), run.elbo
            if params.rank <= rank:
                break
        run = em.climb(form, rows, params, replace(settings, max_iter=settings.max_iter - spent))
    below = [elbo for elbo in trail if elbo.total <= run.history[0].total]
    return replace(run, history=below + run.history)
