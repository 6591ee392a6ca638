import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import integrate

from pymc_inverse import ozone
from pymc_inverse.ozone.physics.priors import LEVELS
from tests.support import get_shared_file

RADIUS = 6371.0


def load_mipas():
    table = pd.read_csv(get_shared_file("ozone/mipas_reference_atmospheres.csv"))
    return table[table.atmosphere == "midlatitude_night"]


def simulate_noise_free(atmosphere=None, **options):
    """Simulate with noise far below rounding."""
    return ozone.simulate(atmosphere, noise=1e-300, random_seed=0, **options)


def test_line_densities_match_sasktran2():
    air, oracle = (
        load_mipas(),
        pd.read_csv(get_shared_file("ozone/oracle_sasktran2_slant_columns.csv")),
    )
    actual = ozone.limb_integral(
        air[["air_cm3", "o3_cm3", "no2_cm3"]].values.T, oracle.tangent_km, air.z_km
    )
    expected = oracle[["air_cm2", "o3_cm2", "no2_cm2"]].values.T
    np.testing.assert_allclose(actual.eval(mode="FAST_COMPILE"), expected, rtol=1e-6)


def test_optical_depths_match_sasktran2():
    air, oracle = (
        load_mipas(),
        pd.read_csv(get_shared_file("ozone/oracle_sasktran2_optical_depth.csv")),
    )
    # Those depths are for O3 at 228 K and NO2 at 220 K, which is where its table ends.
    tables = ozone.cross_sections()
    custom = {"O3": tables["O3"].sel(temperature=228), "NO2": tables["NO2"].sel(temperature=220)}
    # Scaled down, so that the deepest ray does not underflow.
    scale, dims = 0.1, "altitude"
    gases = {"O3": (dims, scale * air.o3_cm3), "NO2": (dims, scale * air.no2_cm3)}
    gases |= {name: (dims, 0 * air.z_km) for name in ("NO3", "aerosol")}
    custom["air"] = scale * tables["air"]
    actual = simulate_noise_free(
        xr.Dataset(gases | {"air": (dims, air.air_cm3)}, {"altitude": air.z_km.values}),
        altitude=np.unique(oracle.tangent_km),
        wavelength=tables["O3"].wavelength.values[np.unique(oracle.row_in_cross_sections)],
        levels=air.z_km,
        cross_sections=custom,
    )
    expected = oracle.pivot(index="tangent_km", columns="wavelength_nm", values="optical_depth")
    np.testing.assert_allclose(-np.log(actual.transmission) / scale, expected, rtol=1e-6)


@pytest.mark.parametrize("tangent", [0.0, 12.3, 20.0, 59.9])
def test_path_weights_match_quadrature_on_uneven_levels(tangent):
    levels = np.array([0.0, 7.0, 11.5, 20.0, 21.0, 38.0, 60.0])
    density = np.random.default_rng(0).uniform(1, 2, len(levels))
    crossings = np.sqrt((RADIUS + levels[levels > tangent]) ** 2 - (RADIUS + tangent) ** 2)
    along = lambda s: np.interp(np.hypot(s, RADIUS + tangent) - RADIUS, levels, density)
    expected = 2 * integrate.quad(along, 0, crossings[-1], points=crossings[:-1])[0]
    assert ozone.path_weights([tangent], levels) @ density == pytest.approx(expected, rel=1e-8)


def test_limb_integral_converges_at_second_order():
    def column(step):
        levels = np.arange(0, 200, step)
        return (ozone.path_weights([20.0], levels) @ np.exp(-levels / 6)).item()

    assert (column(2) - column(1)) / (column(1) - column(0.5)) == pytest.approx(4, rel=0.1)


def test_refraction_matches_a_traced_ray():
    levels, height, tangent = np.arange(0, 150, 0.05), 7.0, 10.0
    index = lambda r: 1 + 2.79e-4 * np.exp((RADIUS - r) / height)

    def ray(_, state):  # the ray equation, with p = n * direction
        r = np.hypot(*state[:2])
        cotangents = -(index(r) - 1) / height * state[:2] / r
        return [*state[2:4] / index(r), *cotangents, np.exp((RADIUS - r) / height)]

    start = [0, RADIUS + tangent, index(RADIUS + tangent), 0, 0]
    expected = 2 * integrate.solve_ivp(ray, (0, 1300), start, rtol=1e-10, atol=1e-10).y[4, -1]
    density = np.exp(-levels / height)
    traced = ozone.path_weights([tangent], levels, air=2.547e19 * density, traced=True)
    apparent = index(RADIUS + tangent) * (RADIUS + tangent) - RADIUS
    looked = ozone.path_weights([apparent], levels, air=2.547e19 * density)
    np.testing.assert_allclose([traced @ density, looked @ density], expected, rtol=1e-4)


def test_refraction_adds_known_fraction_of_air():
    air, rays = load_mipas(), [10.0, 15.0, 20.0]
    refraction = ozone.path_weights(rays, air.z_km, air=air.air_cm3) @ air.air_cm3.values
    straight = ozone.path_weights(rays, air.z_km) @ air.air_cm3.values
    np.testing.assert_allclose(100 * (refraction / straight - 1), [14, 7, 3], atol=0.6)


def test_cross_sections_follow_the_temperature_along_the_ray():
    levels, pixel = np.linspace(0, 150, 1501), float(ozone.cross_sections()["O3"].wavelength[240])
    air, none = ozone.standard_atmosphere(levels), ozone.standard_atmosphere() * 0
    depth = lambda x: (
        -np.log(simulate_noise_free(x, altitude=[30], wavelength=[pixel]).transmission.item())
    )
    actual = depth(None) - depth(none[["O3"]])
    table = ozone.cross_sections()["O3"].sel(wavelength=pixel)
    local = np.interp(air.temperature, table.temperature, table) * air.O3.values
    assert actual == pytest.approx(1e5 * (ozone.path_weights([30], levels) @ local).item())
    assert (
        actual
        > 1.03 * float(table[0]) * simulate_noise_free(altitude=[30]).true_O3_line_density.item()
    )


@pytest.mark.parametrize("width", [0.05, 2.0])
def test_response_blurs_a_sine_as_a_gaussian_does(width):
    grid, pixels = np.arange(300, 400, 0.02), np.array([320.013, 351.7, 380.0])
    response = ozone.gaussian_response(pixels, grid, width)
    damping = np.exp(-((width / 2.35482) ** 2) / 2)
    actual = response.matrix @ np.sin(response.wavelength)
    np.testing.assert_allclose(actual, damping * np.sin(pixels), atol=1e-4)


def test_resolution_blurs_the_transmission_beyond_the_tables_own():
    sharp = simulate_noise_free(altitude=[25]).transmission[0]
    blurred = simulate_noise_free(
        altitude=[25], wavelength=[320.0, 662.0], resolution=4.0
    ).transmission[0]
    fine = np.arange(310, 680, 0.005)
    weights = np.exp(-4 * np.log(2) * (fine - [[320], [662]]) ** 2 / (4.0**2 - 0.8**2))
    expected = weights @ sharp.interp(wavelength=fine).values / weights.sum(axis=1)
    np.testing.assert_allclose(blurred, expected, rtol=1e-4)
    assert simulate_noise_free(altitude=[25], resolution=0.8).transmission[0].equals(sharp)


def test_the_prior_is_the_same_on_any_levels():
    prior = ozone.Prior(sd=0.7, length=12.0, spacing=0.0)
    fine, coarse = prior.compute_root(LEVELS), prior.compute_root(LEVELS[::7].copy())
    np.testing.assert_allclose((fine @ fine.T)[::7, ::7], coarse @ coarse.T, atol=1e-9)
