"""What the growing engine asks of a model's closed forms."""

from abc import abstractmethod
from typing import Any

import numpy as np

from latentry.core import Rows
from latentry.inference.closed_form.form import Form


class GrowingForm(Form):
    """Its parameters have a ``rank``."""

    @abstractmethod
    def widened(self, params: Any, rows: Rows, rng: np.random.Generator) -> Any | None:
        """A start with more components; None if there is no room or no sign of any."""

    @abstractmethod
    def trimmed(self, params: Any) -> Any:
        """Without components too weak to be real, though the ELBO may fall a little."""
