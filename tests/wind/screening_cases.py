"""Backscatter of open water and sea ice on a fixed polar geometry."""

from functools import cache

import numpy as np

from pymc_inverse import wind

# Winter slopes in dB per degree, from doi:10.1109/TGRS.2023.3315056, and dB at 40 degrees.
ICE_TYPES = {
    "first-year": (-0.235, -19.0),
    "second-year": (-0.208, -15.0),
    "multi-year": (-0.167, -11.0),
}


@cache
def build_geometry(instrument):
    """Return a swath at 62°N, whose `u` and `v` are smooth perturbations of 1.5 m/s."""
    prior = wind.Prior(sd=1.5, length=215, divergent=0.22, nugget=0.3)
    swath = wind.simulate(
        instrument=instrument, rows=20, start=(62, 0), prior=prior, forecast=False, random_seed=0
    )
    return swath[["incidence", "azimuth", "kp", "lat", "lon", "u", "v"]]


def compute_water_sigma0(geometry, speed, direction):
    u, v = geometry["u"] + speed * np.sin(direction), geometry["v"] + speed * np.cos(direction)
    u, v = u.values[..., None], v.values[..., None]
    phi = np.degrees(np.arctan2(u, v)) - geometry["azimuth"].values
    return wind.cmod5n(np.hypot(u, v), phi, geometry["incidence"].values)


def compute_ice_sigma0(geometry, ice_type):
    slope, level = ICE_TYPES[ice_type]
    texture = geometry["u"].values[..., None]
    return 10 ** ((level + texture + slope * (geometry["incidence"].values - 40)) / 10)


def build_swath(geometry, sigma0, rng, calibration_sd=0.3, noise=0.06):
    """Add each beam's calibration error in dB, and independent relative noise."""
    gain = 10 ** (calibration_sd * rng.standard_normal(3) / 10)
    sigma0 = sigma0 * gain * (1 + noise * rng.standard_normal(sigma0.shape))
    return geometry.assign(sigma0=(("row", "cell", "beam"), sigma0))
