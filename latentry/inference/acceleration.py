"""Two ways to hurry EM: extrapolating its steps, and following the gradient where it crawls."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import Bounds, minimize

from latentry.core import Array
from latentry.inference.closed_form.form import Form

MEMORY = 6
ROUND = 80


class Anderson:
    """Extrapolates to the fixed point that the last few steps point at."""

    def __init__(self) -> None:
        self._ends: list[Array] = []
        self._steps: list[Array] = []
        self._products = np.empty((0, 0))

    def forget(self) -> None:
        """Keep only the last step, as the earlier ones have misled."""
        self._keep(1)

    def _keep(self, count: int) -> None:
        del self._ends[:-count], self._steps[:-count]
        self._products = self._products[-count:, -count:]

    def extrapolate(self, start: Array, end: Array) -> Array | None:
        """Note a step, and give a point beyond it; None until there are two to go by."""
        self._keep(MEMORY - 1)
        self._ends.append(end)
        self._steps.append(end - start)
        count = len(self._steps)
        products = np.empty((count, count))
        products[:-1, :-1] = self._products
        products[-1] = products[:, -1] = [step @ self._steps[-1] for step in self._steps]
        self._products = products
        if count == 1 or not products.diagonal().all():
            return None
        # The mix of the steps that is shortest, with weights that add to one.
        weights = np.linalg.solve(products + np.diag(1e-10 * products.diagonal()), np.ones(count))
        weights /= weights.sum()
        mixed = weights[0] * self._ends[0]
        for weight, earlier in zip(weights[1:], self._ends[1:], strict=True):
            mixed += weight * earlier
        return mixed


def quasi_newton(
    form: Form,
    evaluate: Callable[[Any], Any],
    best: Any,
    enough: float,
    budget: int,
    record: Callable[[Any], Any],
) -> Any:
    """A round of L-BFGS-B from the point ``best``, recording at most ``budget`` gains.

    A round is short, as the curvature that sets its units changes when a noise nears zero.
    """
    gains: list[float] = []

    def slope_at(point: Any) -> tuple[Array, Array, Array]:
        slope = form.slope(point.params, point.statistics)
        assert slope is not None
        return slope

    def cost(scaled: Array) -> tuple[float, Array]:
        nonlocal best
        point = evaluate(form.unpack(scaled * unit, best.params))
        if point.height > best.height and len(gains) < budget:
            gains.append(point.height - best.height)
            best = point
            record(point)
        return -point.height, -slope_at(point)[0] * unit

    def stop_if_settled(_: Array) -> None:
        if len(gains) >= budget or (len(gains) >= 5 and sum(gains[-5:]) < enough / 10):
            raise StopIteration

    _, curvature, lower = slope_at(best)
    unit = curvature**-0.5
    minimize(
        cost,
        form.pack(best.params) / unit,
        method="L-BFGS-B",
        jac=True,
        bounds=Bounds(lower / unit, np.inf),
        callback=stop_if_settled,
        options={"maxiter": ROUND, "maxcor": 20, "ftol": 0, "gtol": np.sqrt(enough) / 1e3},
    )
    return best
