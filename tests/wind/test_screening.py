"""Screening of sea ice and rain, on simulated backscatter."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from matplotlib.colors import to_rgba

from pymc_inverse import wind
from pymc_inverse.wind.cone import SIGMA0_OFFSET, fit_cone
from pymc_inverse.wind.flags import ScreeningFlag
from pymc_inverse.wind.swath import read_cells
from tests.support import mark_slow_except
from tests.wind.screening_cases import (
    ICE_TYPES,
    build_geometry,
    build_swath,
    compute_ice_sigma0,
    compute_water_sigma0,
)

ICE_ROW_COUNT = 8
RAIN_INDEX = (16, 30)


def compute_flags(swath, screen=True):
    return read_cells(swath, screen=screen).flags


def build_ice_edge(instrument="ascat", ice_type="first-year", seed=0, **errors):
    """Return a swath with ice in its first rows, and 9 m/s of wind in the rest."""
    geometry = build_geometry(instrument)
    sigma0 = compute_water_sigma0(geometry, 9, 0.5)
    sigma0[:ICE_ROW_COUNT] = compute_ice_sigma0(geometry, ice_type)[:ICE_ROW_COUNT]
    return build_swath(geometry, sigma0, np.random.default_rng(seed), **errors)


@pytest.fixture
def mixed_swath():
    swath = build_ice_edge(calibration_sd=0)
    swath["sigma0"][*RAIN_INDEX, 1] *= 4
    swath["sigma0"][19, 30] = np.nan
    return swath


def test_cone_fit_matches_quadrature():
    swath = build_swath(
        geometry := build_geometry("ers"),
        compute_water_sigma0(geometry, 8, 1.0),
        np.random.default_rng(0),
    )
    beams = [swath[name].values[0, ::3] for name in ("sigma0", "incidence", "azimuth", "kp")]
    fit = fit_cone(wind.cmod5n, *beams)
    sigma0, incidence, azimuth, kp = (values[:, None, None] for values in beams)
    speed, direction = np.arange(2, 20, 0.05)[:, None], np.arange(0, 360, 2)
    predicted = wind.cmod5n(speed[..., None], direction[:, None] - azimuth, incidence)
    variance = 0.06**2 + (kp * sigma0 / (sigma0 + SIGMA0_OFFSET)) ** 2
    residual = np.log((sigma0 + SIGMA0_OFFSET) / (predicted + SIGMA0_OFFSET))
    distance = (residual**2 / variance).sum(axis=-1)
    min_distance = distance.min(axis=(1, 2))
    # Steps of 5 degrees and 2.5% in speed leave a residual of under one sd.
    np.testing.assert_allclose(fit.squared_distance, min_distance, atol=1)
    prior = sum(
        w * speed / s**2 * np.exp(-((speed / s) ** 2) / 2) for w, s in ((0.9, 7), (0.1, 20))
    )
    integral = (prior * np.exp(-distance / 2)).mean(axis=2).sum(axis=1) * 0.05
    expected = np.log(integral) - np.log(2 * np.pi * variance).sum(axis=(1, 2, 3)) / 2
    np.testing.assert_allclose(fit.log_peak_density - fit.squared_distance / 2, expected, atol=0.2)


@pytest.mark.parametrize(
    ("instrument", "direction_count"),
    [("ers", 2), *(pytest.param(x, 8, marks=pytest.mark.slow) for x in ("ers", "ascat"))],
)
def test_open_water_is_retained_with_calibration_errors(instrument, direction_count):
    """A scene's cells share its calibration, so a rare scene loses many of them together."""
    geometry, rng = build_geometry(instrument), np.random.default_rng(0)
    screened_fractions = []
    for speed in (0, 3, 6, 10, 15, 20, 30, 40, 55):
        for direction in rng.uniform(0, 2 * np.pi, direction_count):
            swath = build_swath(geometry, compute_water_sigma0(geometry, speed, direction), rng)
            screened_fractions.append((compute_flags(swath) != 0).mean())
    assert np.mean(screened_fractions) < 0.02
    assert np.quantile(screened_fractions, 0.9) < 0.01


@pytest.mark.parametrize("instrument", ["ascat", "ers"])
@pytest.mark.parametrize("ice_type", ICE_TYPES)
@pytest.mark.parametrize("seed_count", mark_slow_except([1, 10], [1]))
def test_ice_edge_is_located(instrument, ice_type, seed_count):
    swaths = [build_ice_edge(instrument, ice_type, seed) for seed in range(seed_count)]
    flags = np.array([compute_flags(swath) for swath in swaths])
    assert (flags[:, :ICE_ROW_COUNT] == ScreeningFlag.ICE).mean() > 0.95
    assert (flags[:, ICE_ROW_COUNT + 1 :] != 0).mean() < 0.02


def test_coastal_cells_with_missing_beams_follow_their_neighbours():
    swath = build_ice_edge(calibration_sd=0)
    swath["sigma0"][[0, -2], :, 1:] = swath["sigma0"][[1, -1], :, 1] = np.nan
    flags = compute_flags(swath)
    assert (flags[:2] == ScreeningFlag.ICE).all()
    assert not flags[-2:].any()


@pytest.mark.parametrize(
    ("start", "is_possible"),
    [
        ((5, 0), False),
        ((48, -25), False),
        ((45, -170), False),
        ((48, 145), True),
        ((-65, -30), True),
    ],
)
def test_ice_is_flagged_only_where_it_can_occur(start, is_possible):
    geometry = wind.simulate(rows=4, start=start, random_seed=0)
    sigma0 = compute_ice_sigma0(geometry, "multi-year")
    sigma0[-1] = compute_water_sigma0(geometry, 3, 0)[-1]
    swath = build_swath(geometry, sigma0, np.random.default_rng(0))
    assert compute_flags(swath, "ice").any() == is_possible


def test_cells_south_of_all_open_ocean_are_ice():
    swath = wind.simulate(rows=12, start=(-78, 180), heading=180, random_seed=0)
    is_ice = compute_flags(swath) == ScreeningFlag.ICE
    np.testing.assert_array_equal(is_ice, swath["lat"] < -78.8)


@pytest.mark.parametrize("noise", [0.1, 0.15])
def test_threshold_adapts_to_a_noisy_swath(noise):
    swath = wind.simulate(rows=30, noise=noise, random_seed=0)
    assert (compute_flags(swath) != 0).mean() < 0.02


def test_screen_selects_the_tests(mixed_swath):
    for screen, has_ice, has_rain in (
        (True, True, True),
        ("ice", True, False),
        ("rain", False, True),
        (False, False, False),
    ):
        flags = compute_flags(mixed_swath, screen)
        assert (flags == ScreeningFlag.ICE).any() == has_ice
        assert (flags[RAIN_INDEX] == ScreeningFlag.RAIN) == has_rain
        assert len(wind.model(mixed_swath, screen=screen).coords["site"]) == (flags == 0).sum()


def test_screening_uses_the_forward_model_of_the_likelihood():
    def compute_sigma0(speed, phi, incidence):
        return wind.cmod5n(speed, phi, incidence) * 10 ** ((40 - incidence) / 25)

    series = wind.CosineSeries.fit(compute_sigma0)
    swath = wind.simulate(rows=2, forward=series, random_seed=0)
    model = wind.model(swath, likelihood=wind.ForwardLikelihood(series))
    assert len(model.coords["site"]) == swath["lat"].size
    assert len(wind.model(swath).coords["site"]) < swath["lat"].size


def test_fully_screened_swath_raises(mixed_swath):
    with pytest.raises(ValueError, match=r"Every cell is screened.*ice: 210\b.*screen=False"):
        wind.retrieve(mixed_swath.isel(row=slice(5)))
    land = mixed_swath.assign(sigma0=mixed_swath["sigma0"] * np.nan, screening_flag=2)
    with pytest.raises(ValueError, match="land: 840"):
        wind.retrieve(land)


@pytest.mark.parametrize("screen", ["snow", None, 0.5, ["ice"]])
def test_invalid_screen_raises(mixed_swath, screen):
    with pytest.raises(ValueError, match="screen must be True, False, 'ice' or 'rain'"):
        wind.model(mixed_swath, screen=screen)


def test_result_stores_and_maps_flags(mixed_swath, tmp_path):
    time = np.datetime64("2024-03-01T10:30", "ns") + np.arange(20) * np.timedelta64(4, "s")
    swath = mixed_swath.assign_coords(time=("row", time)).isel(cell=slice(27, 33))
    options = {"draws": 10, "tune": 5, "chains": 1, "cores": 1, "random_seed": 0}
    wind.retrieve(swath, progressbar=False, quiet=True, **options).to_netcdf(tmp_path / "wind.nc")
    result = xr.load_datatree(tmp_path / "wind.nc")
    flags = result["retrieval"]["screening_flag"]
    masks = dict(zip(flags.flag_meanings.split(), flags.flag_masks, strict=True))
    assert flags.values[[0, 16, 19], 3].tolist() == [masks[x] for x in ("ice", "rain", "no_data")]
    assert (result["retrieval"]["u_mean"].isnull() == (flags != 0)).all()
    np.testing.assert_array_equal(result["retrieval"]["time"], time)

    figure = wind.plot_winds(result).get_viz("figure")
    (legend,) = figure.legends
    handles = {t.get_text(): h for t, h in zip(legend.texts, legend.legend_handles, strict=True)}
    assert list(handles) == ["Screened:", "ice", "rain", "no data"]
    for axes in figure.axes[:3]:
        is_ice = axes.collections[1].get_facecolor() == to_rgba(handles["ice"].get_color())
        np.testing.assert_array_equal(is_ice.all(axis=1), flags.values[flags != 0] == masks["ice"])
    figure = wind.plot_winds(result, visuals={"screened": False}).get_viz("figure")
    assert len(figure.axes[0].collections) == 1


def test_stored_result_without_flags_is_mapped():
    result = xr.load_datatree(Path(__file__).with_name("retrieval_version_1.nc"))
    assert "screening_flag" not in result["retrieval"]
    figure = wind.plot_winds(result).get_viz("figure")
    assert not figure.legends
    assert len(figure.axes[1].collections[0].get_offsets()) == result["retrieval"]["u_sd"].count()
