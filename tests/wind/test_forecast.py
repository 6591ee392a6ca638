"""Gridded forecasts in the layouts of ERA5 and GFS files, against the analytic wind they hold."""

import tracemalloc

import numpy as np
import pytest
import xarray as xr

from pymc_inverse import wind
from pymc_inverse.wind.swath import read_cells

START = np.datetime64("2024-03-01T00", "ns")
HOUR = np.timedelta64(3600, "s")
# The error of linear interpolation is at most step ** 2 / 8 times the second derivative.
TOLERANCE = np.radians(2) ** 2 / 8 * (10 * 3**2 + 8 * 2**2)


def compute_wind(lat, lon, time):
    hours, lat, lon = (time - START) / HOUR, np.radians(lat), np.radians(lon)
    u = 10 * np.sin(3 * lon + 1) + 8 * np.cos(2 * lat) + hours / 2
    return u, 10 * np.cos(3 * lon) - 8 * np.sin(2 * lat) - hours / 3


def build_forecast(hours=(6, 9, 12, 15)):
    coords = {
        "time": START + np.array(hours) * HOUR,
        "latitude": np.arange(90.0, -91, -2),
        "longitude": np.arange(0.0, 360, 2),
    }
    grid = xr.Dataset(coords=coords)
    u, v = compute_wind(grid["latitude"], grid["longitude"], grid["time"])
    fields = {"u10": u.assign_attrs(units="m s**-1"), "v10": v.assign_attrs(units="m s**-1")}
    return xr.Dataset(fields).transpose(*coords)


def build_swath(longitude):
    """Return a swath that crosses `longitude`, and the forecast time of 12:00."""
    swath = wind.simulate(
        instrument="ascat", rows=4, start=(45, longitude), forecast=False, random_seed=0
    )
    return swath.assign_coords(time=("row", START + (11.9 + 0.06 * np.arange(4)) * HOUR))


def assert_matches_wind(swath, forecast, time=None):
    cells = read_cells(swath, forecast=forecast)
    expected = compute_wind(swath["lat"], swath["lon"], swath["time"] if time is None else time)
    for actual, component in zip(cells.layout.scatter(cells.background.T), expected, strict=True):
        np.testing.assert_allclose(actual, component, atol=TOLERANCE)


def rename_wind(forecast, template, **attrs):
    renamed = {template.format(c=c, C=c.upper()): forecast[f"{c}10"] for c in "uv"}
    return xr.Dataset({name: x.drop_attrs().assign_attrs(attrs) for name, x in renamed.items()})


def center_longitudes(forecast):
    return forecast.assign_coords(longitude=(forecast["longitude"] + 180) % 360 - 180)


def add_levels(forecast, dim, levels):
    scale = xr.DataArray(np.array(levels) / 10, {dim: levels})
    return forecast * scale


def build_old_era5(forecast):
    is_final = forecast["time"] < START + 11 * HOUR
    parts = [forecast.where(is_final), forecast.where(~is_final)]
    forecast = xr.concat(parts, xr.DataArray([1, 5], dims="expver"))
    for field in forecast.values():
        field.encoding = {
            "dtype": "i2",
            "scale_factor": 1e-3,
            "add_offset": 2,
            "_FillValue": -32767,
        }
    return forecast


def build_new_era5(forecast):
    forecast = forecast.rename(time="valid_time")
    return forecast.assign_coords(number=0, expver=("valid_time", ["0001"] * 3 + ["0005"]))


def build_cfgrib(forecast):
    forecast = forecast.rename(time="valid_time").assign_coords(time=START, heightAboveGround=10.0)
    forecast = forecast.assign_coords(step=forecast["valid_time"] - START)
    return forecast.swap_dims(valid_time="step")


def build_two_runs(forecast):
    """The first run is wrong wherever the second is valid."""
    runs = [forecast.isel(time=[0, 1, 2]) * 0, forecast.isel(time=[1, 2, 3])]
    runs = [run.rename(time="step").assign_coords(step=np.array([0, 3, 6]) * HOUR) for run in runs]
    return xr.concat(runs, forecast["time"][:2])


def build_nomads(forecast):
    days = START.astype("datetime64[D]").item().toordinal() + 1 + forecast["time"].dt.hour / 24
    time = ("time", days.values, {"units": "days since 1-1-1 00:00:0.0"})
    forecast = rename_wind(forecast, "{c}grd10m").rename(latitude="lat", longitude="lon")
    return forecast.assign_coords(time=time).sortby("lat")


def build_thredds(forecast):
    forecast = add_levels(forecast, "height_above_ground2", [80.0, 10.0, 100.0])
    forecast = rename_wind(forecast, "{c}-component_of_wind_height_above_ground", units="m/s")
    return forecast.rename(time="time1").assign_coords(reftime=START)


def build_cf(forecast):
    fields = {
        "zonal": forecast["u10"].assign_attrs(standard_name="eastward_wind", units="m s-1"),
        "meridional": forecast["v10"].assign_attrs(standard_name="northward_wind"),
    }
    forecast = xr.Dataset(fields).rename(latitude="y", longitude="x", time="t")
    forecast["y"].attrs, forecast["x"].attrs = {"units": "degrees_north"}, {"units": "degrees_east"}
    return forecast.expand_dims(height=[10]).transpose("x", "t", "height", "y")


LAYOUTS = {
    "old_era5": build_old_era5,
    "new_era5": build_new_era5,
    "ensemble": lambda x: x + xr.DataArray([-1, 3, -2], {"number": [0, 1, 2]}),
    "cfgrib": build_cfgrib,
    "two_runs": build_two_runs,
    "wgrib2": lambda x: rename_wind(x, "{C}GRD_10maboveground", units="m/s").sortby("latitude"),
    "nomads": build_nomads,
    "thredds": build_thredds,
    "cf": build_cf,
    "centered": lambda x: center_longitudes(x).sortby("longitude"),
    "centered_unsorted": center_longitudes,
    "descending": lambda x: x.sortby(["longitude", "time"], ascending=False),
    "repeated_seam": lambda x: xr.concat(
        [x, x.isel(longitude=[0]).assign_coords(longitude=[360.0])], "longitude"
    ),
    "merged_with_2_m": lambda x: x.assign_coords(heightAboveGround=2.0),
}
FORECAST = build_forecast()
SWATHS = {longitude: build_swath(longitude) for longitude in (0, 180)}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_as_dataset_and_as_file(layout, tmp_path):
    forecast = LAYOUTS[layout](FORECAST)
    forecast.to_netcdf(path := tmp_path / "forecast.nc")
    original = forecast.copy(deep=True)
    for swath in SWATHS.values():
        for source in (forecast, path, xr.load_dataset(path, decode_cf=False)):
            assert_matches_wind(swath, source)
    xr.testing.assert_identical(forecast, original)


def test_packed_netcdf3(tmp_path):
    build_old_era5(FORECAST).to_netcdf(path := tmp_path / "era5.nc", engine="scipy")
    assert_matches_wind(SWATHS[0].assign(lon=SWATHS[0]["lon"] % 360), str(path))


@pytest.mark.parametrize("longitude", [0, 180])
@pytest.mark.parametrize("convert", [lambda x: x, center_longitudes])
def test_regional_grid_across_the_seam(longitude, convert):
    region = FORECAST.sel(longitude=(longitude + np.arange(-16, 17, 2)) % 360)
    assert_matches_wind(SWATHS[longitude], convert(region))
    with pytest.raises(ValueError, match="does not cover 168 of 168 sea cells"):
        read_cells(SWATHS[180 - longitude], forecast=convert(region))


def test_single_time():
    swath, noon = SWATHS[0], START + 12 * HOUR
    for forecast in (FORECAST.sel(time=[noon]), FORECAST.sel(time=noon)):
        assert_matches_wind(swath, forecast, noon)
        assert_matches_wind(swath.drop_vars("time"), forecast, noon)
    assert_matches_wind(swath, FORECAST.sel(time=noon, drop=True), noon)


def test_swath_time_as_scalar_or_row_coordinate():
    swath = SWATHS[0]
    assert_matches_wind(swath.assign_coords(time=START + 7 * HOUR), FORECAST)
    by_row = swath.assign_coords(row=swath["time"].values).drop_vars("time")
    np.testing.assert_array_equal(
        read_cells(by_row, forecast=FORECAST).background,
        read_cells(swath, forecast=FORECAST).background,
    )


def test_coverage_is_required_at_sea_cells_only():
    swath = SWATHS[0].assign(sigma0=SWATHS[0]["sigma0"].where(SWATHS[0]["cell"] > 21))
    assert np.isfinite(
        read_cells(swath, forecast=FORECAST.sel(longitude=slice(0, 20))).background
    ).all()


def test_nan_nodes_have_no_weight():
    constant = xr.full_like(FORECAST, 7).where(FORECAST["longitude"] != 8)
    np.testing.assert_allclose(read_cells(SWATHS[0], forecast=constant).background, 7)


def test_memory_is_independent_of_the_file_size(tmp_path):
    forecast = build_forecast(np.arange(120))
    forecast.to_netcdf(path := tmp_path / "forecast.nc")
    assert_matches_wind(SWATHS[0], path)
    tracemalloc.start()
    read_cells(SWATHS[0], forecast=path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < forecast.nbytes / 20


def test_model_is_centered_on_the_forecast():
    swath = SWATHS[0].isel(cell=slice(3))
    swath = swath.assign(u_background=swath["u"], v_background=swath["v"])
    mean = wind.model(swath, forecast=FORECAST)["wind"].tag.distribution.mean
    np.testing.assert_array_equal(mean, read_cells(swath, forecast=FORECAST).background)
    assert not np.allclose(mean, read_cells(swath).background)


INVALID_FORECASTS = {
    "does not cover .* latitudes run from 40 to -90": FORECAST.sel(latitude=slice(40, -90)),
    "does not cover 84 of 168": FORECAST.sel(longitude=slice(0, 90)),
    r"time 2024-03-01T12:04, which is 6\.1 h": build_forecast([6]),
    r"2\.1 h from its nearest time": build_forecast([9, 10]),
    r"12\.0 h from its nearest time": build_forecast([0, 24]),
    "no valid time": FORECAST.isel(time=[]),
    "u10 in knots": FORECAST.assign(u10=FORECAST["u10"].assign_attrs(units="knots")),
    "v10 in km h-1": FORECAST.assign(v10=FORECAST["v10"].assign_attrs(units="km h-1")),
    "u10 in m s-2": FORECAST.assign(u10=FORECAST["u10"].assign_attrs(units="m s-2")),
    "u10 up to 9999": xr.full_like(FORECAST, -9999),
    "`forecast` is NaN at 168": FORECAST * np.nan,
    "has u10 but no v10. Download both": FORECAST[["u10"]],
    "has v10 but no u10": FORECAST[["v10"]].assign(u100=FORECAST["u10"], v100=FORECAST["v10"]),
    "It has u_wind, v_wind: if .*rename": rename_wind(FORECAST, "{c}_wind"),
    "has u100, v100, but .*u10 and v10 in ERA5": rename_wind(FORECAST, "{c}100"),
    "has 100u, 100v, but": rename_wind(FORECAST, "100{c}"),
    "has ugrd_80maboveground, .*, but": rename_wind(FORECAST, "{c}grd_80maboveground"),
    "pressure_level = .*10 m": rename_wind(FORECAST, "{c}").expand_dims(pressure_level=[850]),
    "height = 100.*10 m": rename_wind(FORECAST, "{c}").assign_coords(height=100),
    "has u100, v100, but the wind": build_cf(FORECAST).rename(zonal="u100", meridional="v100"),
    "dimension model of size 2": FORECAST.expand_dims(model=2),
    "dimension time of size 4": FORECAST.assign_coords(time=np.arange(4)),
    "no latitude among": FORECAST.rename(latitude="y"),
    "one-dimensional latitude": FORECAST.isel(latitude=0),
    "same dimension": FORECAST.stack(point=["latitude", "longitude"]).reset_index("point"),
    "cannot be decoded": FORECAST.assign_coords(
        time=("time", np.arange(4), {"units": "days since 2024-03-01", "calendar": "360_day"})
    ),
    "Dataset or a path, not list": [FORECAST],
    "absent.nc does not exist": "absent.nc",
    "must be netCDF": __file__,
}


@pytest.mark.parametrize("message", INVALID_FORECASTS)
def test_invalid_forecast_raises(message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        wind.retrieve(SWATHS[0], forecast=INVALID_FORECASTS[message])


def test_several_times_require_a_swath_time():
    with pytest.raises(ValueError, match="the swath needs a datetime64 `time`"):
        wind.model(SWATHS[0].drop_vars("time"), forecast=FORECAST)
