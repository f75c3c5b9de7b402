"""Saved models: one uncompressed ``.npz`` of arrays, with JSON that says what they are.

Reading builds only listed types and never unpickles, so a file cannot run code.
"""

import inspect
import json
import os
import zipfile
from dataclasses import fields
from datetime import date, datetime
from importlib import import_module
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd

from latentry.core import STORED_TYPES, Array
from latentry.data.atomic import atomic_path
from latentry.data.devices import is_tensor, to_host
from latentry.estimators.base import Estimator

FORMAT = "latentry-model"
VERSION = 1
_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "MT19937", "Philox", "SFC64")}
# Names and ids that JSON has no type for. A datetime is also a date, so it comes first.
_AS_TEXT: dict[str, tuple[type, Any, Any]] = {
    "timestamp": (datetime, lambda moment: moment.isoformat(), pd.Timestamp),
    "date": (date, date.isoformat, date.fromisoformat),
    "uuid": (UUID, str, UUID),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
}


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write an estimator, or any other value that the format can hold."""
    arrays: list[Array] = []
    header = {"format": FORMAT, "version": VERSION, "model": _encode(model, arrays)}
    with atomic_path(path) as draft, open(draft, "wb") as file:
        np.savez(file, *arrays, header=np.frombuffer(json.dumps(header).encode(), np.uint8))


def load(path: str | os.PathLike[str]) -> Any:
    """Read a model that ``save`` wrote."""
    with open(path, "rb") as file:
        try:
            if any(entry.compress_type for entry in zipfile.ZipFile(file).infolist()):
                raise ValueError("it is compressed")
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                header = json.loads(archive["header"].tobytes())
                if header["format"] != FORMAT:
                    raise ValueError("it holds something else")
                if header["version"] <= VERSION:
                    return _decode(header["model"], archive)
        except (
            ValueError,
            TypeError,
            LookupError,
            EOFError,
            MemoryError,
            RuntimeError,
            AttributeError,
            OSError,
            zipfile.BadZipFile,
        ) as error:
            raise ValueError(f"{path} is damaged or is not a Latentry model: {error}") from None
    raise ValueError(
        f"{path} has format version {header['version']}, and this release reads up to {VERSION}: "
        "upgrade Latentry"
    )


def _encode(value: Any, arrays: list[Array]) -> Any:
    """Plain JSON for scalars and lists, and ``{kind: contents}`` for all else."""

    def parts(*values: Any) -> list[Any]:
        return [_encode(part, arrays) for part in values]

    kind = type(value)
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return parts(*value)
    if isinstance(value, tuple | range):
        return {"tuple": parts(*value)}
    if isinstance(value, dict):
        return {"dict": parts(*map(list, value.items()))}
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return {"objects": parts(value.ravel().tolist(), list(value.shape))}
    if isinstance(value, np.ndarray) or is_tensor(value):
        arrays.append(to_host(value))
        return {"array": [len(arrays) - 1]}
    for name, (scalar, to_text, _) in _AS_TEXT.items():
        if isinstance(value, scalar):
            return {name: [to_text(value)]}
    if isinstance(value, pd.Index):
        return {"index": parts(value.tolist(), list(value.names))}
    if isinstance(value, pd.Series):
        return {"series": parts(value.to_numpy(), value.index, value.name)}
    if isinstance(value, pd.DataFrame):
        return {
            "frame": parts([c.to_numpy() for _, c in value.items()], value.index, value.columns)
        }
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return {"generator": parts(np.random.default_rng(value).bit_generator.state)}  # type: ignore[arg-type]
    if isinstance(value, os.PathLike) or (kind.__module__, kind.__name__) == ("torch", "device"):
        return str(value)
    if isinstance(value, Estimator) and _public(kind.__name__) is kind:
        return {"estimator": parts(kind.__name__, value.__getstate__())}
    for name, stored in STORED_TYPES.items():
        if stored is kind:
            return {"value": parts(name, {f.name: getattr(value, f.name) for f in fields(value)})}
    raise TypeError(f"cannot save a {kind.__name__}: a model file holds only data, never code")


def _decode(node: Any, archive: Any) -> Any:
    if isinstance(node, list):
        return [_decode(part, archive) for part in node]
    if not isinstance(node, dict):
        return node
    ((kind, contents),) = node.items()
    if kind == "estimator":
        _public(contents[0])  # importing it registers the stored types that it holds
    match kind, _decode(contents, archive):
        case "tuple", items:
            return tuple(items)
        case "dict", items:
            return dict(items)
        case "objects", [items, shape]:
            return np.fromiter(items, object).reshape(shape)
        case "array", [int(number)]:
            return archive[f"arr_{number}"]
        case name, [str(text)] if name in _AS_TEXT:
            return _AS_TEXT[name][2](text)
        case "index", [items, names]:
            return pd.Index(items, tupleize_cols=len(names) > 1).set_names(names)
        case "series", [values, index, name]:
            return pd.Series(values, index, name=name)
        case "frame", [values, index, columns]:
            return pd.DataFrame(dict(enumerate(values)), index).set_axis(columns, axis=1)
        case "generator", [state]:
            bits = _GENERATORS[state["bit_generator"]]()
            bits.state = state
            return np.random.Generator(bits)
        case "value", [name, state]:
            return STORED_TYPES[name](**state)
        case "estimator", [name, state]:
            return _estimator(name, state)
    raise ValueError(f"it holds an unknown kind of value, {kind!r}")


def _public(name: str) -> Any:
    return getattr(import_module("latentry"), name, None)


def _estimator(name: str, state: dict[str, Any]) -> Estimator:
    kind = _public(name)
    if not (isinstance(kind, type) and issubclass(kind, Estimator)):
        raise ValueError(f"there is no estimator named {name!r}")
    model: Estimator = object.__new__(kind)
    # Arguments that were added after the file was written take their defaults.
    defaults = {n: p.default for n, p in inspect.signature(kind).parameters.items()}
    model.__dict__.update(defaults | state)
    return model
