"""Simulated swaths, in the geometry of ERS or ASCAT."""

from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr

from pymc_inverse.runtime.validation import check_count, check_positive
from pymc_inverse.wind.cmod import cmod5n
from pymc_inverse.wind.prior import Prior
from pymc_inverse.wind.swath import (
    BACKGROUND,
    BEAMS,
    EARTH_RADIUS,
    GRID,
    compute_frames,
    read_gridded,
    read_layout,
    read_winds,
)

_SPACING = 25.0
_MAX_ROWS = 20_000
_ANTENNA_VARIANCE_FRACTION = 0.8
_FOURIER_TERM_COUNT = 200
_WIND = Prior(sd=8.0, length=215.0, divergent=0.22, nugget=0.5)
_FORECAST_ERROR = Prior(sd=1.9, length=70.0, divergent=0.38, nugget=0.5)


class _Instrument(NamedTuple):
    altitude: float
    # Each cell's distance to the right of the ground track, in km.
    offsets: np.ndarray


_HALF_SWATH_OFFSETS = 385 + _SPACING * np.arange(21)
INSTRUMENTS = {
    "ers": _Instrument(785.0, 230 + _SPACING * np.arange(19)),
    "ascat": _Instrument(830.0, np.concatenate([-_HALF_SWATH_OFFSETS[::-1], _HALF_SWATH_OFFSETS])),
}


def simulate(
    winds: xr.Dataset | None = None,
    *,
    instrument: Literal["ers", "ascat"] = "ers",
    rows: int = 19,
    cells: Any = None,
    start: tuple[float, float] = (45.0, -30.0),
    heading: float = 345.0,
    prior: Prior = _WIND,
    forecast: bool = True,
    noise: float = 0.06,
    kp: float = 0.02,
    calibration_error: float = 0.0,
    correlated_error: float = 0.0,
    correlation_length: float = 100.0,
    forward: Any = cmod5n,
    random_seed: Any = None,
) -> xr.Dataset:
    """Simulate a swath that `retrieve` can read, with the true wind as `u` and `v`.

    Parameters
    ----------
    winds : Dataset, optional
        `u`, `v`, `lat` and `lon` on (row, cell), and perhaps a forecast. The satellite flies along
        the rows, with the cells' numbers rising to its right. By default a swath is laid out and
        its wind is drawn from `prior`.
    instrument : {"ers", "ascat"}
        ERS has 19 cells to the right of the track; ASCAT has 21 on each side.
    rows : int
        The number of rows, 25 km apart, if there are no `winds`; at most 20,000.
    cells : sequence of int, optional
        The instrument's cells to use, numbered from 1 on the left. By default all, or those in
        the `cell` coordinate of `winds`.
    start, heading : (float, float), float
        The latitude and longitude at which the track starts, and its direction in degrees.
    prior : Prior
        The distribution of the drawn wind. The default is like the open ocean's at mid latitudes.
    forecast : bool
        Whether the swath has `u_background` and `v_background`.
    noise : float
        The sd of the normal error in the backscatter, as a fraction of it.
    kp : float
        The part of that error which the swath reports as `kp`.
    calibration_error : float, default 0
        The sd in dB of the gain of each beam in each column of cells. Of its variance, 80% is
        shared by an antenna's columns, and the rest is independent.
    correlated_error : float, default 0
        The sd of a spatially correlated error in each beam's log backscatter.
    correlation_length : float, default 100
        The distance in km at which that error's correlation is 1/e. It decays exponentially.
    forward : callable
        `cmod5n`, a `CosineSeries` or another function of speed, phi and incidence.
    random_seed : int or Generator, optional

    Examples
    --------
    >>> from pymc_inverse import wind
    >>> wind.simulate(instrument="ascat", rows=10, random_seed=1)["sigma0"].shape
    (10, 42, 3)
    """
    if str(instrument).lower() not in INSTRUMENTS:
        raise ValueError(f"instrument must be 'ers' or 'ascat', not {instrument!r}.")
    check_count("rows", rows)
    check_positive("rows", rows, maximum=_MAX_ROWS)
    if np.shape(start) != (2,) or not (abs(start[0]) <= 90 and np.isfinite(start[1] + heading)):
        raise ValueError(
            f"start must be a latitude and a longitude, and heading a number, all in degrees, not "
            f"{start!r} and {heading!r}."
        )
    if not (0 <= noise < 1 and 0 <= kp < 1):
        raise ValueError(f"noise and kp must be fractions below 1, not {noise!r} and {kp!r}.")
    check_positive("calibration_error (in dB)", calibration_error or None, maximum=10)
    check_positive("correlated_error", correlated_error or None, maximum=1)
    check_positive("correlation_length (in km)", correlation_length, EARTH_RADIUS, required=True)
    altitude, offsets = INSTRUMENTS[instrument.lower()]
    rng, numbers = np.random.default_rng(random_seed), np.arange(1, len(offsets) + 1)
    if winds is not None:
        read_winds(winds, ["u", "v"])
    if cells is None and winds is not None:
        cells = winds["cell"].values if "cell" in winds.coords else numbers[: winds.sizes["cell"]]
    cells = numbers if cells is None else np.asarray(cells)
    count = max(cells.size, 1) if winds is None else winds.sizes["cell"]
    if cells.shape != (count,) or len(np.intersect1d(cells, numbers)) != count:
        raise ValueError(
            f"`cells` must give each cell its own number from 1 to {len(numbers)}, as on "
            f"{instrument!r}. Pass `cells`, or another `instrument`."
        )
    offsets = offsets[cells.astype(int) - 1]
    if winds is None:
        winds = _build_track(rows, offsets, start, heading).assign_coords(cell=cells)
        winds = _draw_winds(winds, prior, rng)

    names = ["u", "v", "lat", "lon", *(BACKGROUND if forecast and BACKGROUND[0] in winds else ())]
    fields = dict(zip(names, read_gridded(winds, names), strict=True))
    beam_angles = np.sign(offsets)[:, None] * [45, 90, 135]
    azimuth = (
        _compute_headings(fields["lat"], fields["lon"], offsets, heading)[..., None]
        + beam_angles
        + 180
    ) % 360
    arc = np.abs(offsets)[:, None] / np.abs(np.sin(np.radians(beam_angles))) / EARTH_RADIUS
    incidence = np.arctan2(np.sin(arc), np.cos(arc) - EARTH_RADIUS / (EARTH_RADIUS + altitude))
    incidence = np.degrees(incidence) + np.zeros_like(azimuth)
    u, v = fields["u"][..., None], fields["v"][..., None]
    sigma0 = forward(np.hypot(u, v), np.degrees(np.arctan2(u, v)) - azimuth, incidence)
    sigma0 = sigma0 * (1 + noise * rng.standard_normal(sigma0.shape))
    if calibration_error:
        sigma0 *= 10 ** (calibration_error / 10 * _draw_calibration(offsets, rng))
    if correlated_error:
        field = _draw_correlated_field(fields["lat"], fields["lon"], correlation_length, rng)
        sigma0 *= np.exp(correlated_error * field)
    beams = {"sigma0": sigma0, "incidence": incidence, "azimuth": azimuth, "kp": kp + 0 * sigma0}
    return xr.Dataset(
        {name: (BEAMS, value) for name, value in beams.items()}
        | {name: (GRID, value) for name, value in fields.items()},
        coords={dim: winds[dim].values for dim in GRID} | {"beam": ["fore", "mid", "aft"]},
        attrs={"source": f"simulated {instrument.upper()} backscatter"},
    )


def _build_track(
    rows: int, offsets: np.ndarray, start: tuple[float, float], heading: float
) -> xr.Dataset:
    """Lay out cells beside a great circle."""
    east, north, up = compute_frames(*np.asarray(start, float))
    ahead = np.sin(np.radians(heading)) * east + np.cos(np.radians(heading)) * north
    along_track = (_SPACING * np.arange(rows) / EARTH_RADIUS)[:, None, None]
    across_track = (offsets / EARTH_RADIUS)[:, None]
    nadir = np.cos(along_track) * up + np.sin(along_track) * ahead
    x, y, z = np.moveaxis(
        np.cos(across_track) * nadir + np.sin(across_track) * np.cross(ahead, up), -1, 0
    )
    lat, lon = np.degrees(np.arctan2(z, np.hypot(x, y))), np.degrees(np.arctan2(y, x))
    return xr.Dataset({"lat": (GRID, lat), "lon": (GRID, lon)})


def _draw_winds(grid: xr.Dataset, prior: Prior, rng: np.random.Generator) -> xr.Dataset:
    layout = read_layout(grid, np.ones(grid["lat"].shape, bool))
    wind = prior.on(layout, None).draw(rng, 1)[0]
    forecast = _FORECAST_ERROR.on(layout, wind).draw(rng, 1)[0]
    fields = layout.scatter(np.concatenate([wind, forecast], axis=1).T)
    names = ("u", "v", *BACKGROUND)
    return grid.assign({name: (GRID, field) for name, field in zip(names, fields, strict=True)})


def _draw_calibration(offsets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return (cell, beam) errors of unit variance. Each side of the track has three antennas."""
    by_antenna = rng.normal(0, np.sqrt(_ANTENNA_VARIANCE_FRACTION), (2, 3))
    by_column = rng.normal(0, np.sqrt(1 - _ANTENNA_VARIANCE_FRACTION), (len(offsets), 3))
    return by_antenna[(offsets > 0).astype(int)] + by_column


def _draw_correlated_field(
    lat: np.ndarray, lon: np.ndarray, length: float, rng: np.random.Generator
) -> np.ndarray:
    """Return a (row, cell, beam) field of unit variance, as a random Fourier series."""
    points = compute_frames(lat, lon)[..., 2, :] * EARTH_RADIUS / length
    field = np.zeros((*lat.shape, 3))
    for _ in range(_FOURIER_TERM_COUNT):
        # The spectral density of exp(-distance) is the multivariate Cauchy distribution.
        wavenumbers = rng.standard_normal((3, 3)) / rng.standard_normal(3)
        field += np.cos(points @ wavenumbers + rng.uniform(0, 2 * np.pi, 3))
    return field * np.sqrt(2 / _FOURIER_TERM_COUNT)


def _compute_headings(
    lat: np.ndarray, lon: np.ndarray, offsets: np.ndarray, default: float
) -> np.ndarray:
    """Return the direction of flight at each cell, from its column's other cells."""
    local, headings = compute_frames(lat, lon), np.full(lat.shape, float(default))
    for cell in range(lat.shape[1]):
        valid_rows = np.flatnonzero(np.isfinite(lat[:, cell] + lon[:, cell]))
        if len(valid_rows) > 1:
            ahead = np.gradient(local[valid_rows, cell, 2], valid_rows, axis=0)
            east, north = np.einsum("nak,nk->an", local[valid_rows, cell, :2], ahead)
            headings[valid_rows, cell] = np.degrees(np.arctan2(east, north))
    # A grid whose cells run the other way is flown from its last row to its first.
    angle = np.radians(headings[:, :-1, None])
    right = np.cos(angle) * local[:, :-1, 0] - np.sin(angle) * local[:, :-1, 1]
    sides = (right * np.diff(local[:, :, 2], axis=1)).sum(axis=-1) * np.diff(offsets)
    return headings + 180 * (np.nansum(np.sign(sides)) < 0)
