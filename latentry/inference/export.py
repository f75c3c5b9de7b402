"""Bare arrays to ArviZ data."""

import os
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from latentry.core import Array
from latentry.data.atomic import atomic_path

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
) -> xr.DataTree:
    """The arrays of ``groups`` hold chain after chain along their first axis."""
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
    return xr.DataTree.from_dict(datasets)


def write(data: xr.DataTree, path: str | os.PathLike[str]) -> None:
    """Write a netCDF file, whole or not at all. Draws barely compress, so they are left plain."""
    with atomic_path(path) as draft:
        data.to_netcdf(draft, engine="h5netcdf")


def _coordinate(given: Any) -> Array:
    """Labels that netCDF can hold and that pick one entry each; failing that, positions."""
    index = given if isinstance(given, pd.Index) else pd.Index(given, tupleize_cols=False)
    plain = isinstance(index.dtype, np.dtype) and index.dtype.kind in "iufM"
    values = index.to_numpy() if plain else np.array([str(label) for label in index], dtype=object)
    return values if pd.Index(values).is_unique else np.arange(len(values))
