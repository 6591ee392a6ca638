"""Reads ASCAT backscatter from BUFR files, through ecCodes, and joins granules into one swath."""

import glob
import re
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_inverse.wind.flags import FLAG_DTYPE, FLAG_VARIABLE, ScreeningFlag, build_flag_attributes
from pymc_inverse.wind.swath import BEAMS, EARTH_RADIUS, GRID, compute_frames

type PathOrPattern = str | PathLike[str]
# Columns with one record for each BUFR subset, which is one cell of one row.
type Records = dict[str, np.ndarray]

_CELL_KEYS = {
    "cell": "crossTrackCellNumber",
    "lat": "latitude",
    "lon": "longitude",
    "satellite": "satelliteIdentifier",
    "spacing": "pixelSizeOnHorizontal1",
}
_TIME_KEYS = ("year", "month", "day", "hour", "minute", "second")
# Template 312058 lacks these.
_WIND_PRODUCT_KEYS = {
    "speed": "modelWindSpeedAt10M",
    "direction": "modelWindDirectionAt10M",
    "quality": "windVectorCellQuality",
}
_BEAM_KEYS = {
    "decibels": "backscatter",
    "incidence": "radarIncidenceAngle",
    "azimuth": "antennaBeamAzimuth",
    "kp_percent": "radiometricResolutionNoiseValue",
    "kp_quality": "ascatKpEstimateQuality",
    "usability": "ascatSigma0Usability",
    "land_fraction": "landFraction",
}
# WMO code tables 021158 and 021159.
_KP_NOT_ACCEPTABLE = 1
_SIGMA0_NOT_USABLE = 2
# WMO flag table 021155. KNMI writes the table's entry n as 2 ** (23 - n).
_PRODUCT_FLAG_MASKS = {
    ScreeningFlag.PRODUCT_ICE: 2**14,
    ScreeningFlag.PRODUCT_VARIATIONAL_QC: 2**16,
    ScreeningFlag.PRODUCT_KNMI_QC: 2**17,
    ScreeningFlag.PRODUCT_MONITORING: 2**18,
}
# ecCodes can return this encoding of a missing value as it is.
_MISSING_PRODUCT_FLAGS = 2**24 - 1
_SATELLITE_NAMES = {3: "Metop-B", 4: "Metop-A", 5: "Metop-C"}
# Compressed files match, so that they raise an error and are not skipped.
_BUFR_FILE_NAME = re.compile(r"[^.].*[._](bufr?|bfr|bin)(\.(gz|bz2|zip))?", re.IGNORECASE)
_GROUND_SPEED = 6667.0  # m/s: rows 25 km apart are 3.75 s apart
_MAX_DUPLICATE_DISTANCE = 25.0  # km


def read_bufr(
    path: PathOrPattern | Iterable[PathOrPattern],
    *,
    most_land: float = 0.02,
    product_flags: bool = True,
) -> xr.Dataset:
    """Read ASCAT files (template 312061 or 312058) into one swath for `retrieve`.

    Rows are sorted by time, and a row that several files hold is returned once. A beam is NaN if
    its Level 1 flags mark the backscatter as not usable or the Kp as not acceptable.

    Parameters
    ----------
    path : path-like or iterable of path-like
        Files, glob patterns or directories, in any order, from one satellite at one grid spacing.
        A directory stands for its files whose names end in bufr, buf, bfr or bin.
    most_land : float, default 0.02
        A beam with a larger land fraction, or none given, is NaN.
    product_flags : bool, default True
        Whether a cell is NaN if a wind product flags it for sea ice, KNMI quality control,
        variational quality control or product monitoring.

    Returns
    -------
    Dataset
        The swath, with the `time` of each row. `screening_flag` gives the reasons for each cell
        that has no valid beam. A wind product's forecast is `u_background` and `v_background`.

    Examples
    --------
    >>> swath = wind.read_bufr("granules/h101_20170220_*.buf")  # doctest: +SKIP
    """
    if not 0 <= most_land <= 1:
        raise ValueError(f"most_land must be a fraction from 0 to 1, not {most_land!r}.")
    try:
        import eccodes
    except (ImportError, RuntimeError) as error:  # the second, if its library is missing
        raise ImportError(
            "read_bufr needs ecCodes, which is the `bufr` extra: `pip install eccodes`, or with uv "
            "`uv pip install eccodes eccodeslib`."
        ) from error
    granules = {file: _read_granule(eccodes, file) for file in _expand_paths(path)}
    _check_compatible(granules)
    records = _concatenate(list(granules.values()))
    beam_flags = _compute_beam_flags(records, most_land, product_flags)
    cell_numbers, cell = np.unique(records["cell"].astype(int), return_inverse=True)
    row, row_times = _assign_rows(records)
    selected = _select_unique_records(records, row * len(cell_numbers) + cell, beam_flags)

    def scatter(values: np.ndarray, fill_value: float = np.nan) -> tuple[Any, ...]:
        shape = (len(row_times), len(cell_numbers), *values.shape[1:])
        grid = np.full(shape, fill_value, values.dtype)
        grid[row[selected], cell[selected]] = values[selected]
        return BEAMS if values.ndim == 2 else GRID, grid

    columns = {name: records[name] for name in ("incidence", "azimuth", "lat", "lon")}
    is_rejected = beam_flags & ~ScreeningFlag.NO_DATA
    columns["sigma0"] = np.where(is_rejected, np.nan, 10 ** (records["decibels"] / 10))
    columns["kp"] = records["kp_percent"] / 100
    if np.isfinite(records["speed"]).any():
        # BUFR gives the direction that the wind comes from.
        columns["u_background"] = -records["speed"] * np.sin(np.radians(records["direction"]))
        columns["v_background"] = -records["speed"] * np.cos(np.radians(records["direction"]))
    variables = {name: scatter(values) for name, values in columns.items()}
    cell_flags = np.bitwise_or.reduce(beam_flags, axis=1) * beam_flags.all(axis=1)
    variables[FLAG_VARIABLE] = (
        *scatter(cell_flags, ScreeningFlag.NO_DATA),
        build_flag_attributes(),
    )
    coords = {
        "row": np.arange(len(row_times)),
        "cell": cell_numbers,
        "beam": ["fore", "mid", "aft"],
        "time": ("row", row_times),
    }
    return xr.Dataset(variables, coords)


def _expand_paths(paths: PathOrPattern | Iterable[PathOrPattern]) -> list[Path]:
    """Return the distinct files that the paths, patterns and directories name, sorted."""
    files: set[Path] = set()
    for entry in [paths] if isinstance(paths, str | PathLike) else paths:
        path = Path(entry).expanduser()
        matches = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)
        if not matches:
            raise FileNotFoundError(f"No file matches {path}.")
        expanded = [
            file
            for match in map(Path, matches)
            for file in (_list_bufr_files(match) if match.is_dir() else [match])
        ]
        if not expanded:
            raise FileNotFoundError(
                f"{path} has no file whose name ends in bufr, buf, bfr or bin. For other names, "
                f"pass a pattern such as {str(path / '*')!r}."
            )
        files.update(expanded)
    if not files:
        raise ValueError("`path` is empty. It must name at least one BUFR file.")
    return sorted(files)


def _list_bufr_files(directory: Path) -> list[Path]:
    return [
        file
        for file in directory.iterdir()
        if _BUFR_FILE_NAME.fullmatch(file.name) and not file.is_dir()
    ]


def _concatenate(parts: list[Records]) -> Records:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _read_granule(eccodes: Any, path: Path) -> Records:
    messages = []
    try:
        with path.open("rb") as file:
            while (handle := eccodes.codes_bufr_new_from_file(file)) is not None:
                try:
                    messages.append(_read_message(eccodes, handle))
                finally:
                    eccodes.codes_release(handle)
    except eccodes.CodesInternalError as error:
        raise ValueError(
            f"Message {len(messages) + 1} of {path} is damaged or is not ASCAT backscatter: {error}"
        ) from error
    if not messages:
        raise ValueError(f"{path} holds no BUFR message. If it is compressed, unpack it first.")
    records = _concatenate(messages)
    if np.isnan(records["cell"]).any():
        raise ValueError(f"Some cells in {path} have no crossTrackCellNumber.")
    time_fields = pd.DataFrame({key: records.pop(key) for key in _TIME_KEYS})
    times = pd.to_datetime(time_fields, errors="coerce").where(time_fields.notna().all(axis=1))
    records["quality"][records["quality"] == _MISSING_PRODUCT_FLAGS] = np.nan
    return records | {"time": times.to_numpy("datetime64[ns]")}


def _read_message(eccodes: Any, handle: Any) -> Records:
    eccodes.codes_set(handle, "skipExtraKeyAttributes", 1)
    eccodes.codes_set(handle, "unpack", 1)
    subset_count = eccodes.codes_get(handle, "numberOfSubsets")
    is_compressed = eccodes.codes_get(handle, "compressedData")

    def read_column(key: str, rank: int = 1) -> np.ndarray:
        if key in _WIND_PRODUCT_KEYS.values() and not eccodes.codes_is_defined(handle, key):
            return np.full(subset_count, np.nan)
        if is_compressed:  # a constant column is stored as one value
            values = eccodes.codes_get_array(handle, f"#{rank}#{key}")
        else:
            values = eccodes.codes_get_array(handle, key).reshape(subset_count, -1)[:, rank - 1]
        missing = (values == eccodes.CODES_MISSING_DOUBLE) | (values == eccodes.CODES_MISSING_LONG)
        return np.broadcast_to(np.where(missing, np.nan, values), subset_count)

    cell_keys = _CELL_KEYS | _WIND_PRODUCT_KEYS | {key: key for key in _TIME_KEYS}
    return {name: read_column(key) for name, key in cell_keys.items()} | {
        name: np.stack([read_column(key, beam) for beam in (1, 2, 3)], axis=-1)
        for name, key in _BEAM_KEYS.items()
    }


def _check_compatible(granules: dict[Path, Records]) -> None:
    """Raise ValueError unless the granules can be parts of one swath."""
    for column, description, format_value in (
        ("satellite", "satellites", lambda code: _SATELLITE_NAMES.get(code, f"satellite {code:g}")),
        ("spacing", "grid spacings", lambda metres: f"{metres / 1000:g} km"),
    ):
        example_paths = {
            value: path
            for path, records in reversed(granules.items())
            for value in np.unique(records[column])
            if np.isfinite(value)
        }
        if len(example_paths) > 1:
            examples = (f"{format_value(value)} in {path}" for value, path in example_paths.items())
            raise ValueError(
                f"One swath cannot hold different {description}: {', '.join(examples)}. "
                "Call read_bufr once for each."
            )
    for path, records in granules.items():
        if len(granules) > 1 and np.isnat(records["time"]).any():
            raise ValueError(
                f"Some cells in {path} have no valid time, so its rows cannot be sorted among "
                "those of other files. Read it in a separate call."
            )


def _compute_beam_flags(records: Records, max_land: float, product_flags: bool) -> np.ndarray:
    """Return the `ScreeningFlag` bits of each (record, beam)."""
    measurements = sum(records[name] for name in ("decibels", "incidence", "azimuth", "kp_percent"))
    has_data = np.isfinite(measurements)
    conditions = {
        ScreeningFlag.NO_DATA: ~has_data,
        ScreeningFlag.LAND: (records["land_fraction"] > max_land)
        | (np.isnan(records["land_fraction"]) & has_data),
        ScreeningFlag.UNUSABLE_SIGMA0: records["usability"] >= _SIGMA0_NOT_USABLE,
        ScreeningFlag.UNACCEPTABLE_KP: records["kp_quality"] == _KP_NOT_ACCEPTABLE,
    }
    if product_flags:
        quality = np.nan_to_num(records["quality"]).astype(int)[:, None]
        conditions |= {flag: quality & mask > 0 for flag, mask in _PRODUCT_FLAG_MASKS.items()}
    flags = np.zeros(has_data.shape, FLAG_DTYPE)
    for flag, condition in conditions.items():
        flags |= condition * FLAG_DTYPE(flag)
    return flags


def _assign_rows(records: Records) -> tuple[np.ndarray, np.ndarray]:
    """Return the row index of each record, and the time of each row."""
    times = records["time"]
    if np.isnat(times).any():  # one file, whose records are in row-major order
        is_row_start = np.append(True, np.diff(records["cell"]) <= 0)
        return np.cumsum(is_row_start) - 1, times[is_row_start]
    unique_times, time_index = np.unique(times, return_inverse=True)
    # Times are integer seconds, which two products may round differently for the same row.
    row_period = np.nan_to_num(records["spacing"]).max() / _GROUND_SPEED
    time_steps = np.diff(unique_times) / np.timedelta64(1, "s")
    is_row_start = np.append(True, time_steps > row_period / 2)
    return (np.cumsum(is_row_start) - 1)[time_index], unique_times[is_row_start]


def _select_unique_records(
    records: Records, grid_index: np.ndarray, beam_flags: np.ndarray
) -> np.ndarray:
    """Return one record index for each distinct `grid_index`.

    Among duplicates, a wind product's record has priority, and then the one with more valid beams.
    """
    invalid_beam_count = np.count_nonzero(beam_flags, axis=1)
    order = np.lexsort((invalid_beam_count, np.isnan(records["quality"]), grid_index))
    is_duplicate = np.diff(grid_index[order]) == 0
    pairs = np.stack([order[:-1][is_duplicate], order[1:][is_duplicate]])
    first, second = compute_frames(records["lat"][pairs], records["lon"][pairs])[..., 2, :]
    distance = EARTH_RADIUS * np.linalg.norm(first - second, axis=-1)
    if (distance > _MAX_DUPLICATE_DISTANCE).any():
        record = pairs[0, np.nanargmax(distance)]
        raise ValueError(
            f"Cell {records['cell'][record]:.0f} at {records['time'][record].astype('M8[s]')} has "
            f"two positions {np.nanmax(distance):.0f} km apart, so the data are not one swath."
        )
    return order[np.append(True, ~is_duplicate)]
