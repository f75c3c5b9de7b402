"""Several views of a row that share its latents, each with its own loadings and noise."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from latentry.core import Array, listing


class Views:
    """For a linear model with the argument ``views``, which maps a name to columns."""

    views: Mapping[Any, Any] | None
    _labels: Any
    scaling_: Any
    loadings_: Any
    noise_variance_: Any

    @property
    def view_loadings_(self) -> dict[Any, pd.DataFrame]:
        """The rows of ``loadings_`` that belong to each view."""
        numbers = self._view_numbers()
        return {name: self.loadings_[numbers == v] for v, name in enumerate(self._view_names())}

    @property
    def view_noise_variance_(self) -> pd.Series:
        """The noise variance that each view's columns share."""
        largest = pd.Series(self.noise_variance_).groupby(self._view_numbers()).max()
        return pd.Series(largest.to_numpy(), self._view_names(), name="noise_variance")

    def _view_names(self) -> list[Any]:
        if self.views is None:
            raise AttributeError("this model was given no views")
        return list(self.views)

    def _view_numbers(self) -> Array:
        """The view of each of the user's columns; zero for all where there are no views."""
        if self.views is None:
            return np.zeros(len(self._labels), np.intp)
        if not isinstance(self.views, Mapping):
            raise TypeError(f"views must map each view's name to its columns, not {self.views!r}")
        numbers = np.full(len(self._labels), -1)
        for number, members in enumerate(parts(self.views, self._labels, "view", "column")):
            numbers[list(members)] = number
        if left := [name for name, v in zip(self._labels, numbers, strict=True) if v < 0]:
            raise ValueError(f"column {listing(left)} is in no view")
        return numbers

    def _view_groups(self) -> Array:
        """The same for the modelled columns, numbered without gaps."""
        return np.unique(self._view_numbers()[self.scaling_.kept], return_inverse=True)[1]


def parts(
    named: Mapping[Any, Any], names: list[Any], part: str, member: str
) -> list[tuple[int, ...]]:
    """The positions of each part's members, which are given by name, position or slice."""
    place, taken, found = {name: i for i, name in enumerate(names)}, set(), []
    for title, members in named.items():
        if isinstance(members, slice):
            members = names[members]
        elif isinstance(members, str) or not isinstance(members, Iterable):
            members = [members]
        positions = []
        for name in members:
            if isinstance(name, bool | np.bool_):
                raise TypeError(f"{part} {title!r} must list its {member}s, not mark them")
            if name not in place and not (
                isinstance(name, Integral) and 0 <= int(name) < len(names)
            ):
                raise ValueError(
                    f"{part} {title!r} has {member} {listing([name])}, "
                    f"which is not one of {listing(names)}"
                )
            positions.append(int(place.get(name, name)))
            if positions[-1] in taken:
                raise ValueError(f"{member} {listing([name])} is listed in a {part} twice")
            taken.add(positions[-1])
        if not positions:
            raise ValueError(f"{part} {title!r} has no {member}s")
        found.append(tuple(sorted(positions)))
    return found
