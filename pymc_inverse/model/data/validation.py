"""Validates new values of a model's `pm.Data`, for compiled models and for filter updates."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import DTypeLike
from pymc import Model

from pymc_inverse.runtime.validation import as_float_array

type Coords = Mapping[str, Any]

_DEFAULT_DIM = re.compile(r"dim_\d+")  # xarray's name for an unnamed axis


def get_dims(model: Model, name: str) -> tuple[str, ...]:
    """Return the named dims of a model's variable."""
    return tuple(model.named_vars_to_dims.get(name, ()))


def to_float_array(name: str, value: Any) -> np.ndarray:
    """Return a float64 copy of the data `name`, with NaN for masked entries."""
    try:
        return as_float_array("it", value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name!r} must be an array of numbers: {error}") from None


def cast_array(name: str, array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return `array` as `dtype`, or raise ValueError if an integer dtype cannot represent it."""
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype, copy=False)
    if cast.dtype.kind != "f" and np.any(array != cast):
        raise ValueError(f"{name!r} has an integer dtype ({dtype}), but the new value is {array}.")
    return cast


def infer_dim_lengths(
    model: Model, shapes: Mapping[str, tuple[int, ...]], fixed_lengths: Mapping[str, int]
) -> dict[str, int]:
    """Return `fixed_lengths`, and the length of each other dim that data of `shapes` have."""
    lengths, sources = dict(fixed_lengths), dict.fromkeys(fixed_lengths, "the coords have")
    for name, shape in shapes.items():
        for dim, length in zip(get_dims(model, name), shape, strict=False):
            source = sources.setdefault(dim, f"{name!r} has")
            if dim and lengths.setdefault(dim, length) != length:
                raise ValueError(
                    f"{name!r} has {length} values along {dim!r}, where {source} {lengths[dim]}."
                )
    return lengths


def align_labels(
    name: str,
    value: Any,
    dims: Sequence[str],
    coords: Coords,
    select_order: Callable[[str, pd.Index], pd.Index],
) -> Any:
    """Return pandas or xarray data as an array on `dims`, and any other `value` unchanged.

    `coords` has the labels, or None, of every dim of the model. Each labeled axis is put in the
    order ``select_order(dim, labels)``; absent labels become NaN.
    """
    if not isinstance(value, xr.DataArray | pd.Series | pd.DataFrame) or np.iscomplexobj(value):
        return value
    if isinstance(value, xr.DataArray):
        array, axes = value.values, [_read_xarray_axis(value, dim, dims) for dim in value.dims]
    else:
        array, axes = value.to_numpy(float, na_value=np.nan), [*map(_read_pandas_axis, value.axes)]
    if array.ndim != len(dims):
        return array
    permutation = _match_axes(name, axes, dims, coords)
    array = array.transpose(permutation)
    for index, dim in enumerate(dims):
        _, labels, may_be_positions = axes[permutation[index]]
        if labels is None or dim is None:
            continue
        order = select_order(dim, labels)
        is_subset = labels.isin(order).all()
        if labels.equals(order) or (may_be_positions and not is_subset):
            continue
        if not (labels.is_unique and order.is_unique and is_subset):
            raise ValueError(
                f"{name!r} has the labels {labels.tolist()[:8]} along {dim!r}, which do not "
                f"match {order.tolist()[:8]}. Relabel it, or pass a plain array in order."
            )
        padding = [(0, int(axis == index)) for axis in range(array.ndim)]
        padded = np.pad(to_float_array(name, array), padding, constant_values=np.nan)
        array = padded.take(labels.get_indexer(order), axis=index)  # -1 selects the padding
    return array


class _Axis(NamedTuple):
    name: Hashable | None
    labels: pd.Index | None = None
    may_be_positions: bool = False  # whether the labels could be a default numbering


def _read_xarray_axis(array: xr.DataArray, dim: Hashable, model_dims: Sequence[str]) -> _Axis:
    """Return an axis, preferring a coordinate along it that has the name of a model's dim."""
    names = [x for x in (*model_dims, dim) if x in array.coords and array[x].dims == (dim,)]
    name = names[0] if names and dim not in model_dims else dim
    axis_name = None if name not in model_dims and _DEFAULT_DIM.fullmatch(str(name)) else name
    if name not in array.coords:
        return _Axis(axis_name)
    labels = array[name].to_index().to_flat_index()
    return _Axis(axis_name, labels, labels.equals(pd.RangeIndex(len(labels))))


def _read_pandas_axis(index: pd.Index) -> _Axis:
    """Return an axis. A `RangeIndex` may be the default, a slice of it, or evenly spaced labels."""
    is_unnamed_range = isinstance(index, pd.RangeIndex) and index.name is None
    starts_at_zero = index.equals(pd.RangeIndex(len(index)))
    if is_unnamed_range and starts_at_zero:
        return _Axis(None)
    return _Axis(index.name, index.to_flat_index(), is_unnamed_range or starts_at_zero)


def _match_axes(
    name: str, axes: Sequence[_Axis], dims: Sequence[str], coords: Coords
) -> tuple[int, ...]:
    """Return the index of the axis for each dim: by name, or else by labels.

    Unnamed axes that their labels do not identify keep their order.
    """

    def match_name(axis: _Axis, dim: str) -> bool:
        return axis.name == dim or axis.name not in coords

    def match_labels(axis: _Axis, dim: str) -> bool:
        if axis.name == dim or axis.labels is None or not coords.get(dim):
            return True
        return bool(axis.labels.isin(pd.Index(coords[dim]).to_flat_index()).all())

    candidates = list(permutations(range(len(axes))))
    for match in (match_name, match_labels):
        candidates = [
            p for p in candidates if all(match(axes[k], dims[i]) for i, k in enumerate(p))
        ]
        if len(candidates) == 1:
            return candidates[0]
    if all(dim is None or axis.name in (None, dim) for axis, dim in zip(axes, dims, strict=True)):
        return tuple(range(len(axes)))
    raise ValueError(
        f"{name!r} has the dims {tuple(dims)}, but the new value has "
        f"{tuple(axis.name for axis in axes)}, which neither their names nor their labels match "
        "uniquely to those. Rename them, or pass a plain array in order."
    )
