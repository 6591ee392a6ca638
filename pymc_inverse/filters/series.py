"""Splits a series of data into its updates."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_inverse.filters.update_data import UpdateData
from pymc_inverse.model.data.validation import get_dims
from pymc_inverse.model.transforms import get_name

_TIME_DIM = "(time)"


def split_series(
    data: Mapping[Any, Any], times: Sequence[Any] | None, update_data: UpdateData
) -> tuple[list[dict[str, Any]], list[Any] | None]:
    """Return each update's data, and their times if they have any.

    Labeled values are matched by their times and sorted.
    """
    if not hasattr(data, "items"):
        raise TypeError(f"A series is a dict like {{name: values}}, not {type(data).__name__}.")
    columns = {get_name(key): values for key, values in data.items()}
    labeled = {
        name: _move_time_first(name, values, update_data)
        for name, values in columns.items()
        if isinstance(values, xr.DataArray | pd.Series | pd.DataFrame)
    }
    if labeled and all(_TIME_DIM in values.indexes for values in labeled.values()):
        other_dims = {dim for values in labeled.values() for dim in values.dims} - {_TIME_DIM}
        aligned = xr.align(*labeled.values(), join="outer", exclude=other_dims)
        index = aligned[0].indexes[_TIME_DIM]
        is_ordered = index.dtype.kind in "iufmM" or isinstance(index, pd.PeriodIndex)
        if is_ordered and not index.is_monotonic_increasing:
            if len(labeled) < len(columns) or times is not None:
                raise ValueError(
                    f"The times of {list(labeled)} are out of order, so they cannot be matched "
                    "with values that have none. Sort the series, or label all of it."
                )
            aligned = tuple(values.sortby(_TIME_DIM) for values in aligned)
        labeled = dict(zip(labeled, aligned, strict=True))
        times = list(aligned[0].indexes[_TIME_DIM]) if times is None else times
    columns |= {name: x if x.ndim > 1 else x.values for name, x in labeled.items()}
    columns |= {} if times is None else {_TIME_DIM: times}
    lengths = {
        name: len(x) if isinstance(x, Sized) and np.iterable(x) else None
        for name, x in columns.items()
    }
    if len(set(lengths.values())) != 1 or None in lengths.values():
        raise ValueError(f"A series needs one entry for each time in each value, not {lengths}.")
    columns.pop(_TIME_DIM, None)
    updates = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return updates, None if times is None else list(times)


def _move_time_first(
    name: str, values: xr.DataArray | pd.Series | pd.DataFrame, update_data: UpdateData
) -> xr.DataArray:
    """Return labeled values with their time axis first: the one that the `pm.Data` lacks."""
    update_data.get_input_index(name)
    dims = get_dims(update_data.model, name)
    if not isinstance(values, xr.DataArray):
        has_dims = len(dims) == values.ndim - 1
        axes = [_TIME_DIM, *(dims if has_dims else (f"dim_{k}" for k in range(values.ndim - 1)))]
        indexes = [index.to_flat_index().rename(None) for index in values.axes]
        dtype = complex if np.iscomplexobj(values) else float  # an update rejects it by name
        coords = dict(zip(axes, indexes, strict=True))
        return xr.DataArray(values.to_numpy(dtype, na_value=np.nan), coords, axes)
    extra_dims = [dim for dim in values.dims if dim not in dims]
    if not extra_dims:
        raise ValueError(f"{name!r} has dims {values.dims}, of which none can be its time.")
    values = values.rename({"time" if "time" in extra_dims else extra_dims[0]: _TIME_DIM})
    return values.transpose(_TIME_DIM, ...)
