"""Probabilistic PCA."""

from typing import Any

import numpy as np

from latentry.core import Array
from latentry.data.scaling import Scaling
from latentry.data.summary import Summary
from latentry.data.tables import Table
from latentry.estimators.factor_model import FactorModel
from latentry.methods.rotation import Rotation


class PPCA(FactorModel):
    """Probabilistic PCA: Gaussian latents and one noise variance. Cells may be missing.

    Parameters
    ----------
    n_components : int
    scale : bool
        Give each column unit variance first. Results stay in the data's units.
    rotation, scores, engine, max_iter, tol, n_init, accelerate, batch_size
        As for `FactorAnalysis`.
    device, checkpoint, progress, random_state
        As for `FactorAnalysis`.

    Examples
    --------
    >>> import latentry as lt
    >>> from sklearn.datasets import load_iris
    >>> lt.PPCA(2).fit(load_iris().data).components_.shape
    (2, 4)
    """

    _component_prefix = "PC"

    def __init__(
        self,
        n_components: int = 2,
        *,
        scale: bool = False,
        rotation: str | Rotation | None = None,
        scores: str = "regression",
        engine: str = "em",
        max_iter: int = 2000,
        tol: float = 1e-7,
        n_init: int | None = None,
        accelerate: bool = True,
        batch_size: int | None = None,
        device: Any = None,
        checkpoint: Any = None,
        progress: bool | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.scale = scale
        self.rotation = rotation
        self.scores = scores
        self.engine = engine
        self.max_iter = max_iter
        self.tol = tol
        self.n_init = n_init
        self.accelerate = accelerate
        self.batch_size = batch_size
        self.device = device
        self.checkpoint = checkpoint
        self.progress = progress
        self.random_state = random_state

    def _noise_groups(self) -> Array:
        return np.zeros(len(self.scaling_.kept), dtype=np.intp)

    def _scaling(self, summary: Summary, table: Table) -> Scaling:
        return Scaling.of(summary, None if self.scale else np.zeros(table.n_columns, np.intp))
