"""Writes GOMOS Level 1 files in HARP's layout, from physics that shares no code with the package.

Only the cross-section and standard atmosphere tables are the package's. Rays are traced by
integrating the ray equation at four wavelengths. Gravity waves perturb the bending on a phase
screen, and a pixel's flux is the measure of the rays that reach the sensor during its exposure, so
dilution, anisotropic scintillation and caustics all follow from counting rays. Turbulence adds a
weak-scattering intensity pattern, which each wavelength crosses on its own track.
"""

from importlib import resources

import numpy as np
import pandas as pd
import xarray as xr
from scipy.interpolate import CubicSpline

SPECIES = ["O3", "NO2", "NO3", "aerosol", "air"]
EARTH_RADIUS = 6371.0
LEVELS = np.arange(0.0, 150.01, 0.1)
# The sd and correlation length in km of each log profile, as the manual gives them.
VARIABILITY = {
    "O3": (0.7, 12),
    "NO2": (1, 12),
    "NO3": (1, 12),
    "aerosol": (1, 12),
    "air": (0.2, 30),
}
TRACED_WAVELENGTHS = np.array([690.0, 500.0, 340.0, 248.0])
TANGENTS = np.concatenate([np.arange(6.0, 60.0, 0.2), np.arange(60.0, 112.0, 0.4)])
SCREEN_STEP = 0.004  # km


def read_table(name):
    return pd.read_csv(resources.files("pymc_inverse") / "ozone" / "data" / name)


def compute_refractivity(wavelength):
    """Return n - 1 per molecule in a cm³ (Peck and Reeder 1972)."""
    squared = (1e3 / wavelength) ** 2
    return 1e-8 * (5791817 / (238.0185 - squared) + 167909 / (57.362 - squared)) / 2.547e19


def draw_process(rng, size, step, spectrum):
    """Return a stationary Gaussian process of unit variance, with a spectrum in rad/km."""
    power = spectrum(2 * np.pi * np.fft.fftfreq(size, step))
    return np.fft.ifft(np.fft.fft(rng.normal(size=size)) * np.sqrt(power / power.mean())).real


def draw_atmosphere(rng):
    table = read_table("us_standard.csv")

    def interpolate(values):  # log-linear, with the corners rounded over about a kilometre
        padded = np.arange(-3.0, 153.01, 0.1)
        logs = np.interp(padded, table["altitude"], np.log(values))
        window = np.hanning(21)
        return np.exp(np.convolve(logs, window / window.sum(), "same")[30:-30])

    air = interpolate(table["air"]) * np.exp(-np.maximum(LEVELS - 120, 0) / 8)
    profiles = {
        "O3": 1e-6 * interpolate(table["O3_ppmv"]) * air,
        "NO2": 1e-6 * interpolate(table["NO2_ppmv"]) * air,
        "NO3": 2e7 / np.cosh((LEVELS - 40) / 5),
        "aerosol": 1e-3 / (1 + np.exp((LEVELS - 22.5) / 3)),
        "air": air,
    }
    for name, (sd, length) in VARIABILITY.items():
        field = draw_process(rng, 8192, 0.1, lambda k, length=length: (3 / length**2 + k**2) ** -2)
        profiles[name] = profiles[name] * np.exp(sd * field[: len(LEVELS)])
    return profiles | {"temperature": interpolate(table["temperature"])}


def tabulate_absorbers(atmosphere, wavelength):
    """Return the amount per km on (absorber, level) and the cross-section on (absorber, pixel)."""
    table, amounts = read_table("cross_sections.csv"), {"air": 1e5 * atmosphere["air"]}
    for gas, kelvins in {"O3": [218, 228, 243, 295], "NO2": [220, 294], "NO3": [298]}.items():
        for kelvin in kelvins:
            weight = np.interp(atmosphere["temperature"], kelvins, np.equal(kelvins, kelvin))
            amounts[f"{gas}_{kelvin}K"] = 1e5 * weight * atmosphere[gas]
    sections = [np.interp(wavelength, table["wavelength"], table[name]) for name in amounts]
    return (
        np.array([*amounts.values(), atmosphere["aerosol"]]),
        np.array([*sections, 500 / wavelength]),
    )


def trace_rays(refractivity, amounts, step=4.0):
    """Return the impact parameter, bending angle and line densities of the rays at `TANGENTS`."""
    log_index = np.log1p(refractivity)
    gradient = np.gradient(log_index, LEVELS)
    # In polar coordinates, along the arc length: altitude, elevation angle and total bending.
    state = np.stack([TANGENTS, np.zeros(len(TANGENTS)), np.zeros(len(TANGENTS))])

    def compute_rates(state):
        curvature = np.interp(state[0], LEVELS, gradient, right=0.0) * np.cos(state[1])
        rotation = np.cos(state[1]) / (EARTH_RADIUS + state[0])
        return np.stack([np.sin(state[1]), rotation + curvature, -curvature])

    midpoints = []
    for _ in range(int(1400 / step)):
        midpoints.append(state + step / 2 * compute_rates(state))
        state = state + step * compute_rates(midpoints[-1])
    altitudes = np.array(midpoints)[:, 0]
    columns = [2 * step * np.interp(altitudes, LEVELS, x, right=0.0).sum(axis=0) for x in amounts]
    impact = (EARTH_RADIUS + TANGENTS) * np.exp(np.interp(TANGENTS, LEVELS, log_index))
    return impact, 2 * state[2], np.array(columns)


def simulate_level_1(
    seed,
    *,
    noise=None,
    ray_step=None,
    pixel_count=1416,
    scintillation=1.0,
    temperature_sd=0.0,
):
    """Return a HARP product, and the true profiles and dilution on increasing altitudes in km.

    By default the star's brightness, the obliquity and the strength of the waves and the turbulence
    are random. `scintillation` multiplies both strengths.
    """
    rng = np.random.default_rng([2010, seed])
    atmosphere = draw_atmosphere(rng)
    anomaly = draw_process(rng, 8192, 0.1, lambda k: (3 / 12**2 + k**2) ** -2)[: len(LEVELS)]
    atmosphere["temperature"] += temperature_sd * anomaly
    wavelength = np.linspace(248.0, 690.0, pixel_count)
    amounts, sections = tabulate_absorbers(atmosphere, wavelength)
    sensor_altitude, obliquity = rng.uniform(780, 820), np.radians(rng.uniform(2, 55))
    exposure = 1.7 * np.cos(obliquity)  # km that the straight line of sight descends
    wave_sd, turbulence_sd = scintillation * np.array([0.03, 0.01]) * 2 ** rng.uniform(-1, 1, 2)
    random_noise, top = 10 ** rng.uniform(-2, -1), rng.uniform(95, 100)
    bottom = rng.uniform(12, 16)

    refractivities = compute_refractivity(TRACED_WAVELENGTHS)
    impacts, angles, columns = map(
        np.array,
        zip(*(trace_rays(x * atmosphere["air"], amounts) for x in refractivities), strict=True),
    )
    sensor_radius = EARTH_RADIUS + sensor_altitude
    # The impact parameter of the straight line from the sensor to the star.
    sight = sensor_radius * np.sin(np.arcsin(impacts / sensor_radius) - angles)
    lowest = np.interp(bottom, TANGENTS, sight[1])
    # Consecutive exposures in the stratosphere, and every second one above 55 km.
    centres = np.arange(lowest, EARTH_RADIUS + top, ray_step or exposure)
    centres = centres[(centres < EARTH_RADIUS + 55) | (np.arange(len(centres)) % 2 == 0)]

    def interpolate_chromatically(values):
        return CubicSpline(refractivities, values)(compute_refractivity(wavelength))

    log_columns = [
        [CubicSpline(y, np.log(x + 1e-30))(centres) for x in rows]
        for y, rows in zip(sight, columns, strict=True)
    ]
    depth = np.einsum("pkr,kp->rp", np.exp(interpolate_chromatically(log_columns)), sections)

    # Waves with a temperature spectrum of k⁻³ perturb the bending with one of k⁻².
    screen = EARTH_RADIUS + 6 + SCREEN_STEP * np.arange(2**15)
    waves = draw_process(
        rng, len(screen), SCREEN_STEP, lambda k: np.exp(-((0.005 * k) ** 2)) / (1.5**2 + k**2)
    )
    displacement = np.array(
        [np.interp(screen, a, a - y) for a, y in zip(impacts, sight, strict=True)]
    )
    edges = centres + np.array([[-0.5], [0.5]]) * exposure

    def count_rays(displacement):
        arrivals = np.sort(screen - displacement)
        first, last = np.interp(edges, arrivals, screen**2 / 2)  # an annulus has the area a da
        return (last - first) / (centres * exposure)

    perturbed = CubicSpline(refractivities, displacement * (1 + wave_sd * waves))
    # At the lowest ray, neighbouring nodes cross the screen a few metres apart.
    nodes = np.linspace(refractivities[0], refractivities[-1], min(pixel_count, 300))
    fluxes = np.transpose([count_rays(perturbed(x)) for x in nodes])
    flux = np.array([np.interp(compute_refractivity(wavelength), nodes, row) for row in fluxes])

    altitude = np.interp(centres, sight[1], TANGENTS)
    shifts = np.outer(
        np.interp(altitude, TANGENTS, impacts[1] - sight[1]) * np.sin(obliquity),
        compute_refractivity(wavelength) / refractivities[1] - 1,
    )
    pattern_step, fresnel_scale = 5e-5, 5e-4  # km
    for ray, shift in enumerate(shifts):
        pattern = draw_process(
            rng,
            2**15,
            pattern_step,
            lambda k: np.sin((k * fresnel_scale) ** 2 / 2) ** 2 * (1 + k**2) ** (-11 / 6),
        )
        track = np.interp(shift / pattern_step, np.arange(2**15), pattern, period=2**15)
        sd = turbulence_sd * np.exp(-0.5 * ((altitude[ray] - 32) / 10) ** 2)
        flux[ray] *= 1 + sd * (500 / wavelength) ** (1 / 3) * track

    signal = flux * np.exp(-depth)
    # Photon noise above a floor of dark current. The star is dimmer in the ultraviolet.
    sd = (noise or random_noise) * np.sqrt(0.5 + 0.5 * signal) * np.sqrt(500 / wavelength)
    truth = {name: np.interp(altitude, LEVELS, atmosphere[name]) for name in SPECIES}
    truth["dilution"] = count_rays(displacement[1])
    return (
        build_product(altitude, wavelength, rng.normal(signal, sd), sd, sensor_altitude),
        xr.Dataset({name: ("altitude", x) for name, x in truth.items()}, {"altitude": altitude}),
    )


def build_product(altitude, wavelength, transmission, sd, sensor_altitude):
    """Return the variables of HARP's GOMOS_L1_TRANSMISSION, from the highest ray to the lowest."""
    index, ones = np.arange(len(altitude), dtype=np.int32), np.ones(len(altitude))
    fraction, dims = {"units": "(count/s/cm2/nm)/(count/s/cm2/nm)"}, ("time", "spectral")
    scene_attrs = {
        "flag_values": np.arange(5, dtype=np.int8),
        "flag_meanings": "dark bright twilight straylight twilight_straylight",
    }
    variables = {
        "datetime_start": ("time", 1e8 + 0.5 * index, {"units": "seconds since 2000-01-01"}),
        "datetime_length": ((), 0.5, {"units": "s"}),
        "orbit_index": ((), np.int32(5300)),
        "latitude": ("time", 45 * ones, {"units": "degree_north"}),
        "longitude": ("time", 10 * ones, {"units": "degree_east"}),
        "altitude": ("time", 1e3 * altitude[::-1], {"units": "m"}),
        "wavelength_photon_transmittance": (dims, transmission[::-1], fraction),
        "wavelength_photon_transmittance_uncertainty": (dims, sd[::-1], fraction),
        "wavelength": ("spectral", wavelength, {"units": "nm"}),
        "sensor_latitude": ("time", 18 * ones, {"units": "degree_north"}),
        "sensor_longitude": ("time", 10 * ones, {"units": "degree_east"}),
        "sensor_altitude": ("time", 1e3 * sensor_altitude * ones, {"units": "m"}),
        "scene_type": ((), np.int8(0), scene_attrs),
        "index": ("time", index),
    }
    return xr.Dataset(variables, attrs={"Conventions": "HARP-1.0"})


def add_spikes(product, fraction, seed):
    """Add unflagged spikes to `fraction` of the pixels, and three hot columns; return them in sds.

    The sizes are log-uniform from 1 to 1,000 sds, and three quarters are positive.
    """
    rng, name = np.random.default_rng([2011, seed]), "wavelength_photon_transmittance"
    shape = product[name].shape
    sizes = rng.choice([1, 1, 1, -1], shape) * 10 ** rng.uniform(0, 3, shape)
    spikes = sizes * (rng.random(shape) < fraction)
    spikes[:, rng.choice(shape[1], 3, replace=False)] += sizes[0, :3]
    product[name].values = product[name].values + spikes * product[f"{name}_uncertainty"].values
    return spikes


def write_product(product, path):
    encoding = {name: {"_FillValue": None} for name in product.variables}
    product.to_netcdf(path, format="NETCDF3_64BIT", encoding=encoding)
    return path


def compute_coverage(batch, truths, name, max_altitude=np.inf):
    """Return, for each occultation of `retrieve_many`, the fraction of intervals with the truth."""
    fractions = []
    for index, truth in enumerate(truths):
        values = truth[name].values[truth["altitude"].values < max_altitude]
        lower, upper = (
            batch[f"{name}_{x}"].values[index, : len(values)] for x in ("lower", "upper")
        )
        fractions.append(np.mean((lower < values) & (values < upper)))
    return np.array(fractions)
