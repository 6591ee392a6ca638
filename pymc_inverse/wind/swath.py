"""Reads a swath's Dataset into a list of sea cells, and validates it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from scipy.spatial import KDTree

from pymc_inverse.wind.cmod import cmod5n
from pymc_inverse.wind.cone import BackscatterModel
from pymc_inverse.wind.flags import FLAG_DTYPE, FLAG_VARIABLE, ScreeningFlag, format_flag_counts
from pymc_inverse.wind.forecast import Forecast, interpolate_forecast
from pymc_inverse.wind.screening import Screen, compute_screening_flags

GRID = ("row", "cell")
BEAMS = (*GRID, "beam")
BACKGROUND = ("u_background", "v_background")
EARTH_RADIUS = 6371.0
# A step across the swath this many times the median is the gap between two half-swaths.
_NADIR_GAP_RATIO = 8.0
# Consecutive rows of data that are farther apart, in km or in time, are in different segments.
_MAX_ROW_DISTANCE = 500.0
_MAX_ROW_INTERVAL = np.timedelta64(10, "m")
_MAX_FORECAST_DISTANCE = 150.0
_OTHER_SPEED_UNITS = re.compile(r"kn|kt|km|kilo|mph|mile|cm|centi", re.IGNORECASE)


@dataclass(frozen=True)
class SiteLayout:
    """The cells that hold data: one half-swath after the other, and row by row in each.

    Attributes
    ----------
    grid : Dataset
        The swath's coordinates, with `lat`, `lon` and, if it has one, `time`.
    row, cell : ndarray
        Each site's indices in the grid.
    segment : ndarray
        Each site's segment, in increasing order. A segment is a half-swath, or its part between
        two along-track gaps. Sites in different segments are not neighbours.
    """

    grid: xr.Dataset
    row: np.ndarray
    cell: np.ndarray
    segment: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the grid."""
        return self.grid["lat"].shape

    @property
    def frames(self) -> np.ndarray:
        """Each site's unit vectors east, north and up, as (n, 3, 3)."""
        return compute_frames(
            *(self.grid[name].values[self.row, self.cell] for name in ("lat", "lon"))
        )

    @property
    def time(self) -> np.ndarray | None:
        """Each site's time, if the swath has one."""
        if "time" not in self.grid.coords:
            return None
        time = self.grid["time"].variable.set_dims(self.grid["lat"].sizes)
        return time.values[self.row, self.cell]

    def scatter(self, values: np.ndarray) -> np.ndarray:
        """Put the last axis, of sites, on the grid, with NaN elsewhere."""
        grid_values = np.full((*values.shape[:-1], *self.shape), np.nan, values.dtype)
        grid_values[..., self.row, self.cell] = values
        return grid_values


@dataclass(frozen=True)
class Cells:
    """The measurements as (site, beam), with NaN for a missing beam, and an (n, 2) forecast.

    `flags` holds the `ScreeningFlag` bits on the (row, cell) grid, and is 0 at the sites.
    """

    layout: SiteLayout
    sigma0: np.ndarray
    incidence: np.ndarray
    azimuth: np.ndarray
    kp: np.ndarray
    background: np.ndarray | None
    flags: np.ndarray | None = None


def compute_frames(lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    """Return the unit vectors east, north and up, stacked on the last axis but one."""
    lat, lon = np.radians(lat), np.radians(lon)
    east = np.stack([-np.sin(lon), np.cos(lon), 0 * lon], axis=-1)
    up = np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)
    return np.stack([east, np.cross(up, east), up], axis=-2)


def read_gridded(data: Any, names: Sequence[str], dims: Sequence[str] = GRID) -> list[np.ndarray]:
    """Return variables as doubles on `dims`, in that order, broadcasting those that lack some."""
    if not isinstance(data, xr.Dataset):
        raise TypeError(f"Expected an xarray Dataset, not {type(data).__name__}.")
    if missing := [name for name in names if name not in data]:
        raise ValueError(
            f"The Dataset lacks {', '.join(missing)}. It has {', '.join(map(str, data.variables))}."
        )
    if missing := [dim for dim in dims if dim not in data.sizes]:
        raise ValueError(
            f"The Dataset needs the dimensions {tuple(dims)}, but lacks {', '.join(missing)}. "
            f"It has {tuple(data.sizes)}: use .rename() or .expand_dims()."
        )
    arrays = []
    for name in names:
        variable = data[name].variable
        extra_dims = [dim for dim in variable.dims if dim not in dims]
        if any(data.sizes[dim] > 1 for dim in extra_dims) or variable.dtype.kind not in "iuf":
            raise ValueError(
                f"`{name}` must hold numbers on {tuple(dims)}, but has {variable.dtype} on "
                f"{variable.dims}."
            )
        variable = variable.squeeze(extra_dims).set_dims({dim: data.sizes[dim] for dim in dims})
        arrays.append(np.array(variable.values, dtype=float))
    return arrays


def read_layout(data: xr.Dataset, present: np.ndarray) -> SiteLayout:
    """Sort the cells that are `present` and have a position."""
    lat, lon = read_gridded(data, ["lat", "lon"])
    present = present & np.isfinite(lat + lon)
    if not present.any():
        raise ValueError("No cell has both a position and data: all are NaN.")
    _check_values(np.abs(lat[present]) <= 90, "lat", lat[present], "degrees from -90 to 90")
    _check_values(np.abs(lon[present]) <= 720, "lon", lon[present], "degrees")
    points = compute_frames(lat[present], lon[present])[:, 2]
    if (spacing := EARTH_RADIUS * np.median(KDTree(points).query(points, [2])[0])) < 2:
        raise ValueError(
            f"The cells are {spacing:.2g} km apart, which is finer than any scatterometer. "
            "`lat` and `lon` must be in degrees, and different for each cell."
        )
    # Numbered rows and cells may come in any order.
    rows, cells = (
        np.argsort(data[dim].values, kind="stable")
        if data[dim].dtype.kind in "iufM"
        else np.arange(data.sizes[dim])
        for dim in GRID
    )
    up = compute_frames(lat, lon)[..., 2, :]
    column_halves = _find_half_swaths(up[:, cells])
    row, cell = np.nonzero(present[np.ix_(rows, cells)])
    order = np.argsort(column_halves[cell], kind="stable")
    coords = {dim: data[dim].values for dim in GRID} | {"lat": (GRID, lat), "lon": (GRID, lon)}
    grid = xr.Dataset(coords=coords | _read_time(data))
    layout = SiteLayout(grid, rows[row[order]], cells[cell[order]], column_halves[cell[order]])
    return replace(layout, segment=_find_segments(layout, up))


def _read_time(data: xr.Dataset) -> dict[str, xr.Variable]:
    """Return the `time` coordinate, from a datetime `time` or `row`, or an empty dict."""
    for name in ("time", "row"):
        if name in data.variables and data[name].dtype.kind == "M":
            time = data[name].variable.to_base_variable()
            extra_dims = [dim for dim in time.dims if dim not in GRID]
            if all(time.sizes[dim] == 1 for dim in extra_dims):
                time = time.squeeze(extra_dims)
                return {"time": xr.Variable(time.dims, time.values)}
    return {}


def _find_half_swaths(points: np.ndarray) -> np.ndarray:
    """Return each column's half-swath, from (row, cell, 3) positions."""
    is_half_start = np.zeros(points.shape[1], int)
    columns = np.flatnonzero(np.isfinite(points).all(axis=-1).any(axis=0))
    steps = np.linalg.norm(np.diff(points[:, columns], axis=1), axis=-1) / np.diff(columns)
    if len(columns) > 3:
        median_steps = np.ma.median(np.ma.masked_invalid(steps), axis=0).filled(0)
        is_half_start[columns[1:]] = median_steps > _NADIR_GAP_RATIO * np.median(median_steps)
    return np.cumsum(is_half_start)


def _find_segments(layout: SiteLayout, up: np.ndarray) -> np.ndarray:
    """Split the half-swaths of `layout` at along-track gaps. `up` has (row, cell, 3) positions."""
    is_segment_start = np.diff(layout.segment, prepend=layout.segment[0]) != 0
    row_starts = 1 + np.flatnonzero(np.diff(layout.row))
    previous, current = up[layout.row[row_starts - 1]], up[layout.row[row_starts]]
    # The distance between two rows is the smallest over the columns where both have a position.
    distance = EARTH_RADIUS * np.fmin.reduce(np.linalg.norm(current - previous, axis=-1), axis=1)
    is_segment_start[row_starts] |= distance > _MAX_ROW_DISTANCE
    if (time := layout.time) is not None:
        is_segment_start[row_starts] |= np.abs(np.diff(time)[row_starts - 1]) > _MAX_ROW_INTERVAL
    return np.cumsum(is_segment_start)


def read_winds(data: xr.Dataset, names: Sequence[str], index: Any = ...) -> np.ndarray:
    """Return an east and a north wind, at some of the (row, cell) grid, on a last axis."""
    winds = [values[index] for values in read_gridded(data, names)]
    for name, values in zip(names, winds, strict=True):
        if _OTHER_SPEED_UNITS.search(units := str(data[name].attrs.get("units", ""))):
            raise ValueError(f"`{name}` is in {units}. Convert it to m/s, and set its `units`.")
        _check_values(~(np.abs(values) > 150), name, values, "m/s, with NaN for gaps")
    return np.stack(winds, axis=-1)


def read_background(data: xr.Dataset, layout: SiteLayout) -> np.ndarray | None:
    """Return the forecast at each site. Its gaps take the nearest value."""
    # The pattern also matches misspelt names, for which `read_winds` raises an error.
    if not any(
        re.fullmatch(r"\W*[uv][\W_]*background\W*", str(name).lower()) for name in data.variables
    ):
        return None
    values = read_winds(data, BACKGROUND, (layout.row, layout.cell))
    if not np.isfinite(values).all(axis=1).any():
        return None
    return _fill_forecast_gaps(values, layout, "`u_background` and `v_background` are")


def _fill_forecast_gaps(values: np.ndarray, layout: SiteLayout, error_subject: str) -> np.ndarray:
    """Replace each NaN row of the (n, 2) `values` with that of the nearest valid site."""
    is_valid = np.isfinite(values).all(axis=1)
    if not is_valid.all():
        points = layout.frames[:, 2]
        distance, nearest = KDTree(points[is_valid]).query(points[~is_valid])
        if distant_count := np.count_nonzero(distance * EARTH_RADIUS > _MAX_FORECAST_DISTANCE):
            raise ValueError(
                f"{error_subject} NaN at {distant_count} sea cells more than "
                f"{_MAX_FORECAST_DISTANCE:.0f} km from any forecast. Fill them, drop the forecast, "
                "or retrieve those rows separately."
            )
        values[~is_valid] = values[is_valid][nearest]
    return values


def read_cells(
    swath: xr.Dataset,
    *,
    forecast: Forecast | None = None,
    screen: Screen = False,
    forward: BackscatterModel = cmod5n,
) -> Cells:
    """Validate a swath, and list its sea cells.

    `forecast` and `screen` are as in `retrieve`. Screening takes `forward` for open water.
    """
    if not isinstance(swath, xr.Dataset):
        raise TypeError(
            f"`swath` must be an xarray Dataset, not {type(swath).__name__}. Read BUFR files with "
            "wind.read_bufr(path), and netCDF files with xarray.open_dataset(path)."
        )
    beams = np.stack(read_gridded(swath, ["sigma0", "incidence", "azimuth", "kp"], BEAMS))
    is_valid = np.isfinite(beams).all(axis=0)
    flags = _read_flags(swath, is_valid.any(axis=-1))
    if not is_valid.any():
        raise ValueError(
            "No beam has all of sigma0, incidence, azimuth and kp: all are NaN. "
            f"The screened cells by reason are {format_flag_counts(flags) or 'none'}."
        )
    _check_units(beams, is_valid)
    layout = read_layout(swath, flags == 0)
    beams = np.where(is_valid, beams, np.nan)
    _check_look_direction(layout, *beams[1:3, layout.row, layout.cell])
    has_position = np.isfinite(layout.grid["lat"].values + layout.grid["lon"].values)
    flags[(flags == 0) & ~has_position] = ScreeningFlag.NO_DATA
    points = EARTH_RADIUS * layout.frames[:, 2]
    flags[layout.row, layout.cell] = compute_screening_flags(
        screen, forward, beams[:, layout.row, layout.cell], points, layout.segment
    )
    if flags.all():
        raise ValueError(
            f"Every cell is screened, so there is no wind to retrieve. The cells by reason are "
            f"{format_flag_counts(flags)}. Pass screen=False to keep those of ice and rain."
        )
    if flags[layout.row, layout.cell].any():
        layout = read_layout(swath, flags == 0)
    if forecast is None:
        background = read_background(swath, layout)
    else:
        lat, lon = (layout.grid[name].values[layout.row, layout.cell] for name in ("lat", "lon"))
        background = interpolate_forecast(forecast, lat, lon, layout.time)
        background = _fill_forecast_gaps(background, layout, "`forecast` is")
    sigma0, incidence, azimuth, kp = beams[:, layout.row, layout.cell]
    return Cells(layout, sigma0, incidence, azimuth, kp, background, flags)


def _read_flags(swath: xr.Dataset, has_data: np.ndarray) -> np.ndarray:
    """Return 0 where `has_data`, and elsewhere the swath's own flags or else `NO_DATA`."""
    flags = np.zeros(has_data.shape, FLAG_DTYPE)
    if FLAG_VARIABLE in swath:
        flags[:] = np.nan_to_num(read_gridded(swath, [FLAG_VARIABLE])[0])
    flags[flags == 0] = ScreeningFlag.NO_DATA
    return flags * ~has_data


def _check_units(beams: np.ndarray, is_valid: np.ndarray) -> None:
    sigma0, incidence, azimuth, kp = beams[:, is_valid]
    # Noise subtraction leaves a calm sea slightly negative, but never by this much.
    if (sigma0 < -0.1).any():
        raise ValueError(
            f"`sigma0` goes down to {sigma0.min():.3g}, so it seems to be in decibels (dB), or to "
            "hold a fill value. It must be linear, 10 ** (dB / 10), with NaN for gaps."
        )
    _check_values(sigma0 < 20, "sigma0", sigma0, "linear (not decibels), with NaN for gaps")
    _check_values(
        (incidence >= 10) & (incidence <= 70), "incidence", incidence, "degrees from 10 to 70"
    )
    _check_values(np.abs(azimuth) <= 720, "azimuth", azimuth, "degrees, with NaN for gaps")
    if np.median(kp) > 0.5:
        raise ValueError(
            f"`kp` has a median of {np.median(kp):.3g}, so it seems to be in percent. "
            "It must be a fraction: divide it by 100."
        )
    _check_values(kp >= 0, "kp", kp, "a fraction, with NaN for gaps")
    if is_valid.sum(axis=-1).max() > 1 and np.abs(azimuth).max() <= 2 * np.pi + 1e-3:
        raise ValueError("`azimuth` never exceeds 2 pi, so it seems to be in radians. Use degrees.")


def _check_look_direction(layout: SiteLayout, incidence: np.ndarray, azimuth: np.ndarray) -> None:
    """Reject azimuths from the satellite, which fit equally well and reverse every wind.

    Along a row, incidence falls toward the satellite's track.
    """
    local_frames, angle = layout.frames, np.radians(azimuth[:-1])
    steps = np.diff(local_frames[:, 2], axis=0)
    east, north = np.einsum("nak,nk->an", local_frames[:-1, :2], steps)[..., None]
    gradient = np.diff(incidence, axis=0) * (east * np.sin(angle) + north * np.cos(angle))
    gradient = gradient[(np.diff(layout.row) == 0) & (np.diff(layout.segment) == 0)]
    if (gradient > 0).sum() > 0.9 * np.isfinite(gradient).sum():
        raise ValueError(
            "`incidence` grows in the direction of `azimuth`, so that seems to point away from "
            "the satellite. It must point from the cell toward it: add 180 degrees."
        )


def _check_values(valid: np.ndarray, name: str, values: np.ndarray, expected: str) -> None:
    if not valid.all():
        raise ValueError(f"`{name}` must be {expected}, but holds {values[~valid].flat[0]:.4g}.")
