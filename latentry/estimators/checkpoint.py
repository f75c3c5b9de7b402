"""The state of a long fit on disk, so that a fit that is stopped can go on."""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from latentry.core import Elbo, Run
from latentry.data.summary import Summary
from latentry.estimators.storage import load, save

# These may change between a fit and its resumption.
FREE_ARGUMENTS = {"max_iter", "tol", "progress", "checkpoint", "device", "rotation", "scores"}
# Writing takes at most one part in this many of the time.
WRITE_EVERY = 20


class Checkpoint:
    """``resumed`` is the run that the file holds, if there is a file."""

    def __init__(self, path: str | os.PathLike[str], model: Any, summary: Summary) -> None:
        arguments = {
            n: v for n, v in model.get_params(deep=False).items() if n not in FREE_ARGUMENTS
        }
        if not isinstance(arguments.get("random_state"), int):
            arguments.pop("random_state", None)
        self._path, self._due = Path(path).expanduser(), 0.0
        self._job = f"{type(model).__name__}({arguments})"
        self._data = np.stack([summary.counts, summary.mean, np.sqrt(summary.variance)])
        self.resumed = self._read() if self._path.exists() else None

    def note(self, run: Run, last: bool = False) -> None:
        """Write ``run``, unless the last write was too recent to be worth another."""
        if last or time.monotonic() >= self._due:
            now = time.monotonic()
            state = {"job": self._job, "data": self._data, "params": run.params}
            save(state | {"history": np.array(run.history)}, self._path)
            self._due = now + WRITE_EVERY * (time.monotonic() - now)

    def _read(self) -> Run:
        state, way_out = load(self._path), "delete it, or choose another path"
        if not isinstance(state, dict):
            raise ValueError(
                f"{self._path} is a saved model, not a checkpoint; choose another path"
            )
        if state["job"] != self._job:
            raise ValueError(f"{self._path} is the checkpoint of {state['job']}; {way_out}")
        allowed = 1e-9 * self._data[2] + 1e-12 * np.abs(self._data[1])
        if state["data"].shape != self._data.shape or not (
            (state["data"][0] == self._data[0]).all()
            and (np.abs(state["data"] - self._data) <= allowed).all()
        ):
            raise ValueError(f"{self._path} is the checkpoint of a fit to other data; {way_out}")
        return Run(state["params"], [Elbo(*terms) for terms in state["history"].tolist()], False)
