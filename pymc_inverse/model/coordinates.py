"""Converts labels that netCDF cannot store into coordinates that it can."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pymc import Model

_NATIVE_TYPES = (str, bytes, int, float, np.generic)


def encode_labels(labels: Sequence[Any]) -> np.ndarray:
    """Return labels as a one-dimensional array of numbers, strings or naive times.

    A time with a zone becomes UTC, a period its start, and a tuple a comma-separated string.
    Labels that still share no dtype become strings.
    """
    index = pd.Index([_to_naive_utc(label) for label in labels], tupleize_cols=False)
    if isinstance(index.dtype, np.dtype) and index.dtype != object:
        return np.asarray(index)
    return np.array([", ".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in labels])


def build_coordinates(dim: str, labels: Sequence[Any]) -> xr.Coordinates:
    """Return the coordinates of `dim`. Tuples also give ``<dim>_level_<k>`` for each position k."""
    values, index = encode_labels(labels), pd.Index(list(labels))
    if isinstance(index, pd.MultiIndex):
        levels = {
            f"{dim}_level_{level}": (dim, encode_labels(index.get_level_values(level)))
            for level in range(index.nlevels)
        }
        return xr.Coordinates({dim: values} | levels)
    return xr.Coordinates({dim: values})


def encode_model_coords(model: Model) -> dict[str, np.ndarray]:
    """Return the model's labels by dim, in a form that PyMC and ArviZ accept."""
    return {dim: encode_labels(labels) for dim, labels in _find_object_coords(model).items()}


def assign_model_coords[T: (xr.Dataset, xr.DataTree)](result: T, model: Model) -> T:
    """Assign the coords that need encoding, in place, to a dataset or to each leaf of a tree."""
    for dim, labels in _find_object_coords(model).items():
        coordinates = build_coordinates(dim, labels)
        for group in result.leaves if isinstance(result, xr.DataTree) else [result]:
            if group.sizes.get(dim) == len(labels):
                group.coords.update(coordinates)
    return result


def _find_object_coords(model: Model) -> dict[str, Sequence[Any]]:
    """Return the coords that NumPy cannot store as a one-dimensional array of a native dtype."""
    return {
        dim: labels
        for dim, labels in model.coords.items()
        if labels and not all(issubclass(kind, _NATIVE_TYPES) for kind in set(map(type, labels)))
    }


def _to_naive_utc(label: Any) -> Any:
    if isinstance(label, pd.Period):
        return label.start_time
    return pd.Timestamp(label).tz_convert(None) if getattr(label, "tzinfo", None) else label
