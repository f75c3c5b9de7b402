"""The cross-check: EM's closed forms against the Pyro pair, which is written apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from latentry.core import Elbo, Settings
from latentry.data.devices import to_host
from latentry.estimators.base import check_choice
from latentry.estimators.linear import LinearModel
from latentry.estimators.progress import progress_line
from latentry.inference import svi
from latentry.inference.isolation import isolated
from latentry.inference.terms import trace_terms

TERMS = ["t1", "t2", "t3", "total"]
# A share of the sum of the terms' sizes.
EXACT = 1e-8
# In nats a row.
GRADIENT_GAIN = 1e-5
SVI_GAP = 0.01
GRADIENT_STEPS = 15
SVI_STARTS = 4


@dataclass(frozen=True, repr=False)
class CrossCheck:
    """``terms`` has a row for each engine, and ``checks`` one for each comparison."""

    terms: pd.DataFrame
    checks: pd.DataFrame

    @property
    def passed(self) -> bool:
        return bool(self.checks["passed"].all())

    def __repr__(self) -> str:
        terms = self.terms.loc[:, self.terms.any() | self.terms.columns.isin(TERMS)]
        return "\n\n".join(
            [
                terms.to_string(float_format="{:.4f}".format),
                self.checks.to_string(float_format="{:.2g}".format),
                f"cross-check {'passed' if self.passed else 'FAILED'}",
            ]
        )


def crosscheck(
    fit: LinearModel, X: Any, engines: Sequence[str] = ("svi",), random_state: Any = 0, **side: Any
) -> CrossCheck:
    """Check a fit against its Pyro pair, on the rows that it was fitted to.

    ``engines=()`` runs only the exact checks.
    """
    if not isinstance(fit, LinearModel):
        raise TypeError(f"{type(fit).__name__} has no Pyro pair to be checked against")
    engines = [engines] if isinstance(engines, str) else engines
    for engine in engines:
        check_choice("engine", engine, ("svi",))
    rng, table = np.random.default_rng(random_state), fit._table(X, **side)
    program, data, n_rows = fit._program(), fit._tensors(table), table.rows.n_rows
    seen = (
        np.full(data.values.shape[1], n_rows)
        if data.observed is None
        else to_host(data.observed.sum(0))
    )
    in_data_units = fit.scaling_.log_volume(seen) * np.array([-1, 0, 0, -1])

    em = np.array(fit.elbo(X, **side))
    with isolated(rng), progress_line("cross-check") as show:
        free = fit._free(program, data)
        pyro, errors = trace_terms(program, program.bind(free), data)
        rows = {"em": (em, np.zeros(4)), "pyro": (pyro + in_data_units, np.array(errors))}
        size = np.abs(em[:3]).sum()
        allowed = EXACT + 4 * max(errors) / size
        nearby = svi.ascend(program, free, data, GRADIENT_STEPS, 0)[0]
        gain = [svi.value_and_gradient(program, point, data)[0] for point in (nearby, free)]
        recorded = fit.history_["elbo"].to_numpy()
        checks = {
            "terms equal Pyro's": (np.abs(em - rows["pyro"][0]).max() / size, allowed),
            "fit's own ELBO equals Pyro's": (
                abs(recorded[-1] - rows["pyro"][0][3]) / size,
                allowed,
            ),
            "zero gradient": (max(gain[0] - gain[1], 0), GRADIENT_GAIN),
        }
        if fit.engine == "em":
            checks["ELBO never falls"] = (np.max(-np.diff(recorded), initial=0) / size, EXACT)
        if engines:
            settings = Settings(tol=1e-5, report=lambda run: show(f"SVI stage {len(run.history)}"))
            best = Elbo.of(-np.inf, 0, 0)
            for _ in range(SVI_STARTS):  # a random start may end at a local optimum
                ended = fit._svi(table, settings, rng, None).history[-1]
                best = max(best, ended, key=lambda elbo: elbo.total)
                if pyro.total - best.total < SVI_GAP * n_rows:
                    break
            rows["svi"] = (best + in_data_units, np.array(errors))
            checks["SVI reaches EM"] = (abs(pyro.total - best.total) / n_rows, SVI_GAP)

    columns = [*TERMS, *(f"{term}_se" for term in TERMS)]
    terms = pd.DataFrame([np.concatenate(row) for row in rows.values()], list(rows), columns)
    outcomes = pd.DataFrame(list(checks.values()), list(checks), ["value", "tolerance"])
    return CrossCheck(terms, outcomes.assign(passed=outcomes["value"] <= outcomes["tolerance"]))
