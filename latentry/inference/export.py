"""Bare arrays to ArviZ data, for version 0.23 and for 1.x. No other file imports ArviZ."""

from __future__ import annotations

import os
import warnings
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from latentry.core import Array
from latentry.data.atomic import atomic_path

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces 1.x once a day
    import arviz

# Each variable's dimensions after chain and draw.
DIMS: dict[str, tuple[str, ...]] = {
    "loadings": ("feature", "component"),
    "noise_variance": ("feature",),
    "mean": ("feature",),
    "communality": ("feature",),
    "scores": ("row", "component"),
    "x": ("row", "feature"),
}


def to_arviz(
    groups: dict[str, dict[str, Array]],
    observed: Array,
    chains: int,
    dims: dict[str, tuple[str, ...]],
    coords: dict[str, Any],
    about: dict[str, Any],
) -> Any:
    """An ``InferenceData`` on ArviZ 0.23, and a ``DataTree`` on 1.x.

    The arrays of ``groups`` hold chain after chain along their first axis.
    """
    labels = {name: _coordinate(given) for name, given in coords.items() if given is not None}

    def dataset(variables: dict[str, Any]) -> xr.Dataset:
        data = xr.Dataset(variables, attrs={"inference_library": "latentry"} | about)
        return data.assign_coords(
            {str(dim): labels.get(str(dim), np.arange(size)) for dim, size in data.sizes.items()}
        )

    def by_chain(name: str, values: Array) -> tuple[tuple[str, ...], Array]:
        own = dims.get(name, ())[: values.ndim - 1]
        return ("chain", "draw", *own), values.reshape(chains, -1, *values.shape[1:])

    datasets = {
        group: dataset({name: by_chain(name, values) for name, values in variables.items()})
        for group, variables in groups.items()
    }
    datasets["observed_data"] = dataset({"x": (DIMS["x"], observed)})
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    return xr.DataTree.from_dict(datasets)


def write(data: Any, path: str | os.PathLike[str]) -> None:
    """Write a netCDF file, whole or not at all. Draws barely compress, so they are left plain."""
    with atomic_path(path) as draft:
        if isinstance(data, xr.DataTree):
            data.to_netcdf(draft, engine="h5netcdf")
        else:
            data.to_netcdf(str(draft), compress=False)


def _coordinate(given: Any) -> Array:
    """Labels that netCDF can hold and that pick one entry each; failing that, positions."""
    index = given if isinstance(given, pd.Index) else pd.Index(given, tupleize_cols=False)
    plain = isinstance(index.dtype, np.dtype) and index.dtype.kind in "iufM"
    values = index.to_numpy() if plain else np.array([str(label) for label in index], dtype=object)
    return values if pd.Index(values).is_unique else np.arange(len(values))
