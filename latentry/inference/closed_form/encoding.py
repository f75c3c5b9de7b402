"""Finding the sparse codes of rows that have none yet.

A row has many local optima, one for each plausible set of atoms. The search starts from a lasso
and lowers the noise step by step. Each row goes its own way, whatever others share its block.
"""

from typing import NamedTuple

from latentry.core import Array
from latentry.data.devices import namespace
from latentry.inference.closed_form.spike_slab import Codes, Coding, row_last
from latentry.methods.dictionary import lasso


class Attempt(NamedTuple):
    threshold: float  # of the lasso, as a share of the row's largest correlation with an atom
    lasso_steps: int
    caution: float  # the noise is taken to be this many times the mean squared residual
    sweeps: int


# The later ones are only for rows that the earlier ones explain badly.
ATTEMPTS = (Attempt(0.1, 30, 2.0, 60), Attempt(0.02, 150, 4.0, 60), Attempt(0.5, 30, 1.0, 60))
SLOWEST_COOLING = 0.7
# A row has settled when a sweep moves no code by this many of its standard deviations.
SETTLED = 1e-2


def encode(coding: Coding) -> Codes:
    xp = namespace(coding.values)
    best = coding.sweep(mean := attempt(coding, ATTEMPTS[0]))[0]
    for how in ATTEMPTS[1:]:
        if not len(poor := xp.nonzero(_surprising(coding, best))[0]):
            break
        again = coding.rows(poor)
        other = attempt(again, how)
        better = again.height(again.sweep(other)[0]) > coding.height(best)[poor] + 1e-6
        mean[:, poor[better]] = other[:, better]
        best = coding.sweep(mean)[0]
    return best


def attempt(coding: Coding, how: Attempt) -> Array:
    """The (K, n) means of the codes."""
    xp = namespace(coding.values)
    lengths = xp.sqrt((coding.atoms**2).sum(axis=1, keepdims=True)) + 1e-100
    atoms, rows = coding.atoms / lengths, coding.values.T
    largest = xp.max(abs(rows @ atoms.T), axis=1, keepdims=True)
    mask = None if coding.mask is None else coding.mask.T
    threshold = xp.clip(how.threshold * largest, min=1.0)
    here = mean = row_last(lasso(atoms, rows, mask, threshold, how.lasso_steps)) / lengths

    live, heat = xp.arange(len(rows), device=mean.device), xp.full_like(mean[0], xp.inf)
    for _ in range(how.sweeps):
        misfit = (coding.residual(here) ** 2).sum(axis=0) / coding.n_cells
        heat = xp.clip(xp.minimum(how.caution * misfit, SLOWEST_COOLING * heat), min=1.0)
        codes, there = coding.sweep(here, heat)
        moved = xp.max((there - here) ** 2 / codes.slab_variance, axis=0)
        mean[:, live] = there
        if not len(going := xp.nonzero((moved > SETTLED**2) | (heat > 1))[0]):
            break
        live, heat, coding = live[going], heat[going], coding.rows(going)
        here = row_last(there.T[going])
    return mean


def _surprising(coding: Coding, q: Codes) -> Array:
    """The rows with a larger residual, or more atoms, than the model would often give."""
    cells, usual = coding.n_cells, coding.prior.rates.sum()
    misfit = (coding.residual(q.mean) ** 2).sum(axis=0)
    return (misfit > cells + 2 * (2 * cells) ** 0.5) | (q.active.sum(axis=0) > usual + usual**0.5)
