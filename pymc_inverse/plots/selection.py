"""Selects the variables to plot from a result, with ArviZ's arguments."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_base import rcParams
from arviz_plots.plots.utils import get_group, process_group_variables_coords

from pymc_inverse.diagnostics.inputs import get_spaced_indices, list_user_variables, to_name_list

type Names = str | Sequence[Any] | None
type Coords = Mapping[str, Any] | None

# A larger field is summarized from fewer draws, but from enough to hide the Monte Carlo error.
_MAX_ENTRIES = 2**24
_MIN_DRAWS = 500


def select_variables(
    dt: Any,
    group: str,
    var_names: Names,
    filter_vars: str | None,
    coords: Coords,
    accepts_dims: Callable[[list[Hashable]], bool],
    sample_dims: Names = None,
    dim: str | None = None,
) -> xr.Dataset:
    """Return the selected variables, by default those whose dims pass `accepts_dims`.

    Any sample dims become the one dim ``sample``. If `dim` names a non-dimension coordinate, such
    as a pressure along the altitude, it replaces that dimension.
    """
    if not isinstance(dt, xr.DataTree | xr.Dataset | xr.DataArray):
        raise TypeError(f"Pass a DataTree, a Dataset or a DataArray, not a {type(dt).__name__}.")
    dt = dt.to_dataset(name=dt.name or "value") if isinstance(dt, xr.DataArray) else dt
    if (source := get_group(dt, group, allow_missing=True)) is None:
        raise ValueError(f"The result has no group {group!r}, only {list(dt.children)}.")
    names = to_name_list(var_names)
    data = process_group_variables_coords(source.sel(coords or {}), group, names, filter_vars, None)
    if dim is not None and dim not in data.dims:
        if dim not in data.coords or data[dim].ndim != 1:
            raise ValueError(f"dim={dim!r} is not one of the dims {list(data.dims)}.")
        data = data.swap_dims({data[dim].dims[0]: dim})
    sample_dims = rcParams["data.sample_dims"] if sample_dims is None else sample_dims
    sample_dims = [sample_dims] if isinstance(sample_dims, str) else sample_dims
    stacked = [d for d in sample_dims if d in data.dims]
    if var_names is None:
        dims = {name: [d for d in data[name].dims if d not in stacked] for name in data}
        names = [name for name in list_user_variables(data) if accepts_dims(dims[name])]
        if not names:
            raise ValueError(f"No variable in {group!r} has dims that suit this plot: {dims}.")
        data = data[names]
    for name, array in data.items():
        if not array.size:
            raise ValueError(f"{name!r} has no values to draw; its dims are {dict(array.sizes)}.")
    if not stacked:
        return data.copy()
    max_size = max(x.size for x in data.values())
    count = max(_MIN_DRAWS, _MAX_ENTRIES * _count_entries(data, stacked) // max_size)
    last, count = stacked[-1], max(1, count // _count_entries(data, stacked[:-1]))
    data = data.isel({last: get_spaced_indices(data.sizes[last], count)})
    if stacked == ["sample"]:
        return data.drop_vars(["sample", "chain", "draw"], errors="ignore")
    return data.drop_vars(stacked, errors="ignore").stack(sample=stacked, create_index=False)


def require_item(result: Any, name: str, advice: str) -> Any:
    """Return the group or variable `name` of `result`, or raise ValueError with `advice`."""
    if not isinstance(result, xr.DataTree) or name not in result:
        raise ValueError(f"This plot needs a result with {name!r}. {advice}")
    return result[name]


def read_truth(truth: Any, dt: Any, data: xr.Dataset, coords: Coords) -> dict[str, xr.DataArray]:
    """Return true values by variable. Labeled ones may lie on a different grid."""
    if truth is None:
        return {}
    if isinstance(truth, str):
        constants = get_group(dt, "constant_data", allow_missing=True)
        if constants is None or truth not in constants:
            raise ValueError(f"truth={truth!r} is not in the result's constant_data.")
        truth = constants[truth]
    if not isinstance(truth, Mapping):
        if len(data) > 1:
            raise ValueError(f"With the variables {list(data)}, give truth as a dict by name.")
        truth = dict.fromkeys(data, truth)
    truths = {}
    for name in (name for name in data if name in truth):
        template, value = data[name].isel(sample=0, drop=True, missing_dims="ignore"), truth[name]
        if isinstance(value, xr.DataArray):
            value = value.sel({d: x for d, x in (coords or {}).items() if d in value.dims})
        if not (isinstance(value, xr.DataArray) and set(value.dims) == set(template.dims)):
            if np.shape(value) != template.shape:
                raise ValueError(
                    f"The truth for {name!r} has shape {np.shape(value)}, not {template.shape}. "
                    f"For another grid, give a DataArray on {template.dims}."
                )
            value = template.copy(data=np.asarray(value))
        elif value.sizes == template.sizes:
            absent = [d for d in template.dims if d not in value.coords]
            value = value.assign_coords({d: template[d] for d in absent})
        truths[str(name)] = value
    if not truths:
        raise ValueError(f"truth has {list(truth)}, but the plot shows {list(data)}.")
    return truths


def _count_entries(data: xr.Dataset, dims: Sequence[Hashable]) -> int:
    return int(np.prod([data.sizes[dim] for dim in dims]))
