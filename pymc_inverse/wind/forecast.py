"""Interpolates the 10 m wind of a (time, latitude, longitude) grid to a swath's cells."""

import re
from collections.abc import Hashable
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

type Forecast = xr.Dataset | str | PathLike[str]

# Lower-case names of the (east, north) components, whose names imply a height of 10 m.
_NAMES_AT_10_M = (
    ("u10", "v10"),  # ERA5, cfgrib
    ("10u", "10v"),  # CDO
    ("ugrd_10maboveground", "vgrd_10maboveground"),  # wgrib2
    ("ugrd10m", "vgrd10m"),  # NOMADS
    ("u10m", "v10m"),
    ("uas", "vas"),
)
# These are at any height, which their coordinates give.
_NAMES_AT_ANY_HEIGHT = (
    ("u-component_of_wind_height_above_ground", "v-component_of_wind_height_above_ground"),
    ("eastward_wind", "northward_wind"),
    ("u", "v"),
)
# Names such as u100, 100u, U50M, ugrd80m and UGRD_850mb.
_NAME_AT_OTHER_LEVEL = re.compile(r"(?!\D*10(?!\d))([uv](grd_?)?\d+(m\w*)?|\d+[uv])", re.IGNORECASE)
_STANDARD_NAMES = ("eastward_wind", "northward_wind")
_METRES_PER_SECOND = re.compile(r"(m|met(er|re)s?)((/|per|p)s(ec|econds?)?|s(ec|econds?)?-1)")
_HEIGHT_NAME = re.compile(r"height.*|z|alt(itude)?", re.IGNORECASE)
_LEVEL_NAME = re.compile(r"p?lev(el)?|isobaric.*|(pressure|model)_level|hybrid", re.IGNORECASE)
# ERA5's `expver` has data in one entry and NaN in the other. The rest index ensemble members.
_AVERAGED_DIMS = ("expver", "number", "member", "realization", "ens")
# NOMADS counts days from this Julian date, which NumPy's calendar lacks.
_GRADS_TIME_UNITS = re.compile(r"days since 0*1-0?1-0?1\b")
_GRADS_UNIX_EPOCH = 719164
_MAX_TIME_OFFSET = 3 * 3600.0  # s
# An interval of this many grid steps is outside a regional grid.
_MAX_GRID_STEPS = 2.5


class _Stencil(NamedTuple):
    """Linear interpolation along one axis: (2, n) indices and weights, and an (n,) mask."""

    indices: np.ndarray
    weights: np.ndarray
    is_covered: np.ndarray


def interpolate_forecast(
    forecast: Forecast, lat: np.ndarray, lon: np.ndarray, time: np.ndarray | None
) -> np.ndarray:
    """Return the (n, 2) east and north wind at n points, linear in each coordinate.

    Only the time steps that bracket `time` are read, one at a time. Grid nodes that are NaN have
    no weight, and a point with no other node is NaN.
    """
    if isinstance(forecast, str | PathLike):
        with _open_forecast(Path(forecast).expanduser()) as dataset:
            return interpolate_forecast(dataset, lat, lon, time)
    if not isinstance(forecast, xr.Dataset):
        raise TypeError(
            f"`forecast` must be an xarray Dataset or a path, not {type(forecast).__name__}. "
            "Combine several files with xarray first."
        )
    dataset = xr.decode_cf(forecast, decode_times=False, decode_timedelta=False)
    if "valid_time" in dataset.data_vars:
        dataset = dataset.set_coords("valid_time")
    components = [_interpolate_field(field, lat, lon, time) for field in _find_components(dataset)]
    return np.stack(components, axis=-1)


def _open_forecast(path: Path) -> xr.Dataset:
    if not path.exists():
        raise FileNotFoundError(f"The `forecast` file {path} does not exist.")
    try:
        return xr.open_dataset(path, decode_cf=False, cache=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"xarray cannot open the `forecast` file {path}. It must be netCDF: unpack an archive "
            "first, and open GRIB with cfgrib and pass the Dataset."
        ) from error


def _find_components(dataset: xr.Dataset) -> list[xr.DataArray]:
    """Return the east and north wind at 10 m."""
    all_names = list(map(str, dataset.data_vars))
    other_levels = list(filter(_NAME_AT_OTHER_LEVEL.fullmatch, all_names))
    fields = {str(name).lower(): x for name, x in dataset.items() if name not in other_levels}
    for names in (*_NAMES_AT_10_M, *_NAMES_AT_ANY_HEIGHT):
        if all(name in fields for name in names):
            return [_select_10_m(fields[name], names in _NAMES_AT_10_M) for name in names]
    matches = [
        [field for field in fields.values() if field.attrs.get("standard_name") == standard_name]
        for standard_name in _STANDARD_NAMES
    ]
    if all(len(candidates) == 1 for candidates in matches):
        return [_select_10_m(candidates[0], False) for candidates in matches]
    for names in _NAMES_AT_10_M:
        for name, missing_name in (names, names[::-1]):
            if name in fields:
                raise ValueError(
                    f"`forecast` has {fields[name].name} but no {missing_name}. Download both "
                    "components of the 10 m wind, and combine separate files with xarray.merge."
                )
    if other_levels:
        raise ValueError(
            f"`forecast` has {', '.join(other_levels)}, but the wind must be at a height of 10 m, "
            "where its speed and direction differ. Download that level (u10 and v10 in ERA5)."
        )
    raise ValueError(
        "`forecast` needs the 10 m wind as u10 and v10, under GFS's names, or as one pair with the "
        "standard names eastward_wind and northward_wind. It has "
        f"{', '.join(all_names) or 'no variable'}: if two of them are that wind, use .rename()."
    )


def _select_10_m(field: xr.DataArray, is_named_10_m: bool) -> xr.DataArray:
    for name, coordinate in field.coords.items():
        # A merged Dataset attaches the scalar levels of its other variables to this one.
        if coordinate.ndim > 1 or (is_named_10_m and coordinate.size == 1):
            continue
        is_height = _HEIGHT_NAME.fullmatch(str(name)) or coordinate.attrs.get("units") == "m"
        if is_height and (coordinate == 10).any():
            field = field.isel({dim: np.argmax(coordinate.values == 10) for dim in coordinate.dims})
        elif is_height or _LEVEL_NAME.fullmatch(str(name)):
            raise ValueError(
                f"`forecast` has {field.name} at {name} = {coordinate.values}, but the wind must "
                "be at a height of 10 m."
            )
    return field


def _interpolate_field(
    field: xr.DataArray, lat: np.ndarray, lon: np.ndarray, time: np.ndarray | None
) -> np.ndarray:
    units = str(field.attrs.get("units", "")) or "m/s"
    if not _METRES_PER_SECOND.fullmatch(re.sub(r"[\s*^._{}()]", "", units.lower())):
        raise ValueError(
            f"`forecast` has {field.name} in {units}. Convert it to m/s, and set its `units`."
        )
    grid_lat, grid_lon = _find_axis(field, "latitude", "N"), _find_axis(field, "longitude", "E")
    grid_time = _find_valid_time(field)
    lat_dim, lon_dim = grid_lat.dims[0], grid_lon.dims[0]
    if lat_dim == lon_dim:
        raise ValueError(
            f"`forecast` has latitude and longitude on the same dimension, {lat_dim}. Regrid it to "
            "a latitude-longitude grid."
        )
    averaged_dims = [dim for dim in field.dims if dim not in (lat_dim, lon_dim, *grid_time.dims)]
    for dim in averaged_dims:
        if field.sizes[dim] > 1 and dim not in _AVERAGED_DIMS:
            raise ValueError(
                f"`forecast` has {field.name} on the dimension {dim} of size {field.sizes[dim]}, "
                "which is not a position, a decoded time or an ensemble. Select one entry."
            )
    lat_stencil = _build_space_stencil(grid_lat.values, lat)
    lon_stencil = _build_space_stencil(grid_lon.values, lon, period=360)
    if (is_outside := ~(lat_stencil.is_covered & lon_stencil.is_covered)).any():
        raise ValueError(
            f"`forecast` does not cover {is_outside.sum()} of {len(lat)} sea cells, such as that "
            f"at latitude {lat[is_outside][0]:.2f}, longitude {lon[is_outside][0]:.2f}. Its "
            f"latitudes run from {grid_lat.values[0]:g} to {grid_lat.values[-1]:g}, and its "
            f"longitudes from {grid_lon.values[0]:g} to {grid_lon.values[-1]:g}."
        )
    time_stencil = _build_time_stencil(grid_time.values.ravel(), time, len(lat))

    weighted_sum, weight_sum = np.zeros((2, len(lat)))
    for time_index in np.unique(time_stencil.indices[time_stencil.weights > 0]):
        time_weights = (time_stencil.weights * (time_stencil.indices == time_index)).sum(axis=0)
        points = np.flatnonzero(time_weights)
        rows, columns = lat_stencil.indices[:, points], lon_stencil.indices[:, points]
        unique_columns, columns = np.unique(columns, return_inverse=True)
        indexers: dict[Hashable, Any] = dict(
            zip(grid_time.dims, np.unravel_index(time_index, grid_time.shape), strict=True)
        )
        indexers |= {lat_dim: slice(rows.min(), rows.max() + 1), lon_dim: unique_columns}
        window = field.variable.isel(indexers).compute().astype(float).mean(averaged_dims)
        corners = window.transpose(lat_dim, lon_dim).values[(rows - rows.min())[:, None], columns]
        if (np.abs(corners) > 150).any():
            raise ValueError(
                f"`forecast` has {field.name} up to {np.nanmax(np.abs(corners)):.4g}. It must be "
                "m/s, with NaN for gaps."
            )
        weights = lat_stencil.weights[:, None, points] * lon_stencil.weights[:, points]
        weights = weights * time_weights[points] * np.isfinite(corners)
        weighted_sum[points] += np.nansum(weights * corners, axis=(0, 1))
        weight_sum[points] += weights.sum(axis=(0, 1))
    return weighted_sum / np.where(weight_sum > 0, weight_sum, np.nan)


def _find_axis(field: xr.DataArray, standard_name: str, direction: str) -> xr.DataArray:
    for name, coordinate in field.coords.items():
        if (
            str(name).lower() in (standard_name, standard_name[:3])
            or coordinate.attrs.get("standard_name") == standard_name
            or re.match(f"degrees?_?{direction}", str(coordinate.attrs.get("units")), re.IGNORECASE)
        ):
            if coordinate.ndim != 1 or coordinate.size < 2 or coordinate.isnull().any():
                raise ValueError(
                    f"`forecast` must have a one-dimensional {name} of at least 2 values and no "
                    f"NaN, but its shape is {coordinate.shape}. Pass a latitude-longitude grid."
                )
            return coordinate
    raise ValueError(
        f"`forecast` has no {standard_name} among the coordinates of {field.name}: "
        f"{', '.join(map(str, field.coords)) or 'none'}. Use .rename() or .assign_coords()."
    )


def _find_valid_time(field: xr.DataArray) -> xr.Variable:
    """Return the valid times on their dimensions, or a scalar NaT if `field` has none."""
    times: dict[Hashable, xr.Variable] = {}
    for name, coordinate in field.coords.items():
        if coordinate.dtype.kind == "M" or " since " in str(coordinate.attrs.get("units")):
            times[name] = _decode_time(name, coordinate.variable)
    if "valid_time" in times:
        return times["valid_time"]
    if "time" in times and "step" in field.coords:
        step = xr.coders.CFTimedeltaCoder(decode_via_units=True).decode(field["step"].variable)
        if step.dtype.kind == "m":
            return times["time"].to_base_variable() + step.to_base_variable()
    # THREDDS names its axes time, time1, ..., and attaches the run's start as reftime.
    ranked = sorted(times, key=lambda name: ("ref" in str(name), name not in field.dims))
    return times[ranked[0]] if ranked else xr.Variable((), np.datetime64("NaT", "ns"))


def _decode_time(name: Hashable, variable: xr.Variable) -> xr.Variable:
    units = str(variable.attrs.get("units"))
    if _GRADS_TIME_UNITS.match(units) and variable.attrs.get("calendar") != "proleptic_gregorian":
        seconds = np.round((variable.values - _GRADS_UNIX_EPOCH) * 86400)
        return xr.Variable(variable.dims, seconds.astype("datetime64[s]"))
    try:
        return xr.coders.CFDatetimeCoder(use_cftime=False).decode(variable).compute()
    except (ValueError, OverflowError) as error:
        raise ValueError(
            f"`forecast` has {name} in {units!r}, which cannot be decoded in the standard calendar."
        ) from error


def _build_stencil(nodes: np.ndarray, node_indices: np.ndarray, points: np.ndarray) -> _Stencil:
    """Bracket `points` in the sorted `nodes`. A point beyond them takes the end node's value."""
    position = np.interp(points, nodes, np.arange(len(nodes)))
    bracket = np.stack([np.floor(position), np.ceil(position)]).astype(int)
    fraction = position - bracket[0]
    return _Stencil(
        node_indices[bracket], np.stack([1 - fraction, fraction]), np.ones(len(points), bool)
    )


def _compute_node_distance(nodes: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the distance from each point to the nearest of the sorted `nodes`."""
    nearest = np.round(np.interp(points, nodes, np.arange(len(nodes)))).astype(int)
    return np.abs(points - nodes[nearest])


def _build_space_stencil(axis: np.ndarray, points: np.ndarray, period: float = 0) -> _Stencil:
    """Return the stencil on a latitude axis, or on a longitude axis with a `period`."""
    axis = axis.astype(float)
    steps = np.diff(np.unique(axis))
    if period:
        axis, points, steps = axis % period, points % period, np.minimum(steps, period - steps)
    step = np.median(steps)
    nodes, node_indices = np.unique(axis, return_index=True)
    if period:
        nodes = np.concatenate([nodes[-1:] - period, nodes, nodes[:1] + period])
        node_indices = np.concatenate([node_indices[-1:], node_indices, node_indices[:1]])
    stencil = _build_stencil(nodes, node_indices, points)
    widths = np.diff(nodes, prepend=-np.inf, append=np.inf)[np.searchsorted(nodes, points)]
    is_interior = widths <= _MAX_GRID_STEPS * step
    # A node at the edge of the grid stands for its grid cell, half a step wide on each side.
    return stencil._replace(
        weights=np.where(is_interior, stencil.weights, stencil.weights.round()),
        is_covered=is_interior | (_compute_node_distance(nodes, points) <= step / 2),
    )


def _build_time_stencil(axis: np.ndarray, time: np.ndarray | None, point_count: int) -> _Stencil:
    """Return the stencil on the flattened valid times."""
    has_swath_time = time is not None and not np.isnat(time).any()
    if axis.size == 1 and (np.isnat(axis[0]) or not has_swath_time):
        return _build_stencil(np.zeros(1), np.zeros(1, int), np.zeros(point_count))
    if np.isnat(axis).all():
        raise ValueError("`forecast` has no valid time: its time coordinate is empty or NaT.")
    if time is None or not has_swath_time:
        raise ValueError(
            f"`forecast` has {axis.size} times, so the swath needs a datetime64 `time` at every "
            "sea cell: a scalar, or on `row`. Add one, or select one time of the forecast."
        )
    # Where several runs share a valid time, the last one in the file has priority.
    valid_indices = np.flatnonzero(~np.isnat(axis))[::-1]
    valid_times, first = np.unique(axis[valid_indices], return_index=True)
    nodes, points = ((x - valid_times[0]) / np.timedelta64(1, "s") for x in (valid_times, time))
    max_extrapolation = np.median(np.diff(nodes)) / 2 if len(nodes) > 1 else _MAX_TIME_OFFSET
    offset = _compute_node_distance(nodes, points)
    is_interior = (points >= 0) & (points <= nodes[-1])
    is_outside = (offset > _MAX_TIME_OFFSET) | (~is_interior & (offset > max_extrapolation))
    if is_outside.any():
        index = np.argmax(offset * is_outside)
        start, end, example = np.datetime_as_string([*valid_times[[0, -1]], time[index]], "m")
        raise ValueError(
            f"`forecast` does not cover the swath's time {example}, which is "
            f"{offset[index] / 3600:.1f} h from its nearest time. Its times run from {start} to "
            f"{end}, and must bracket the swath's in steps of at most 6 h."
        )
    return _build_stencil(nodes, valid_indices[first], points)
