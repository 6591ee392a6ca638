"""Refractive dilution and chromatic refraction, from the air profile and the geometry."""

from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import sparse

from pymc_inverse.ops import interpolation_matrix
from pymc_inverse.ozone.optics import Optics
from pymc_inverse.ozone.physics.geometry import REFRACTIVITY, path_weights
from pymc_inverse.ozone.physics.tables import standard_atmosphere

ENVISAT_ALTITUDE = 800.0
# The line of sight descends by up to 1.7 km during one GOMOS exposure of 0.5 s.
_HALF_EXPOSURE = 0.85
_FINE_LEVELS = np.linspace(0.0, 150.0, 1501)
_QUADRATURE_NODES = (np.arange(200) + 0.5) / 200
# The relative change in refractivity for finite differences; about that from 500 to 360 nm.
_DISPERSION_STEP = 0.02
# A larger chromatic correction needs an optical depth at which the pixel is dark.
_MAX_LOG_CORRECTION = 0.5


class Dilution(NamedTuple):
    """What refraction does to the spectra of an occultation, apart from bending its paths.

    Attributes
    ----------
    factor
        (ray,): the dilution at 500 nm.
    displacement
        (ray,): the bending angle times the distance to the sensor, in km.
    log_reference
        (ray, pixel): the log of the dilution at each wavelength, plus the change in the log
        transmission because each wavelength has its own tangent altitude.
    air_weights
        (ray, level): the derivative of minus the log of `factor` in the air's density.
    """

    factor: np.ndarray
    displacement: np.ndarray
    log_reference: np.ndarray
    air_weights: np.ndarray


def compute_dispersion(wavelength: np.ndarray) -> np.ndarray:
    """Return the refractivity of air relative to that at 500 nm, minus one (Edlén 1966)."""
    # The formula has a pole at 160 nm, and holds from 200 nm.
    squares = (1000 / np.append(np.maximum(wavelength, 200.0), 500.0)) ** 2
    refractivity = 8342.13 + 2406030 / (130 - squares) + 15997 / (38.9 - squares)
    return refractivity[:-1] / refractivity[-1] - 1


def compute_dilution(occultation: xr.Dataset, optics: Optics, densities: np.ndarray) -> Dilution:
    """Return the dilution in the atmosphere `densities`, on (species, level).

    A ray with impact parameter a is bent by α(a), and reaches a sensor at the distance L where a
    straight line with the impact parameter y = a - L α would. The dilution is (a / y) da/dy.
    """
    if not optics.refraction:
        ray_count, pixel_count = occultation["transmission"].shape
        zeros = np.zeros(ray_count), np.zeros((ray_count, pixel_count)), 0 * optics.paths
        return Dilution(np.ones(ray_count), *zeros)
    radius, air = optics.earth_radius, densities[optics.air_index]
    to_refractivity = _build_refractivity_matrix(optics.levels)
    refractivity = to_refractivity @ air
    optical_radius = (radius + _FINE_LEVELS) * (1 + refractivity)
    altitude = occultation["altitude"].values
    impact = radius + altitude
    if optics.refraction == "traced":
        impact = np.interp(altitude, _FINE_LEVELS, optical_radius)
    sensor_altitude = occultation.coords.get("sensor_altitude", xr.DataArray(ENVISAT_ALTITUDE))
    distance = np.sqrt((radius + sensor_altitude.values) ** 2 - impact**2)

    def trace(impact: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        below, centre, above = (
            _build_bending_matrix(
                impact + offset, (radius + _FINE_LEVELS) * (1 + scale * refractivity)
            )
            for offset in (-_HALF_EXPOSURE, 0.0, _HALF_EXPOSURE)
        )
        weights = distance[:, None] * ((below - above) @ to_refractivity).toarray()
        weights *= scale / (2 * _HALF_EXPOSURE)
        displacement = distance * (centre @ (scale * refractivity))
        spreading = 1 + np.maximum(weights @ air, 0.0)
        factor = impact / (impact - displacement) / spreading
        return factor, displacement, weights / spreading[:, None]

    factor, displacement, air_weights = trace(impact, 1.0)
    # At one instant all wavelengths share y, so one that bends more has a larger impact parameter.
    shifted = impact + _DISPERSION_STEP * displacement * factor
    factor_change = np.log(trace(shifted, 1 + _DISPERSION_STEP)[0] / factor)
    paths, shifted_paths = (
        path_weights(x - radius, optics.levels, air=scale * air, earth_radius=radius)
        for x, scale in ((impact, 1.0), (shifted, 1 + _DISPERSION_STEP))
    )
    column_change = (shifted_paths - paths) @ optics.compute_absorbers(densities).T
    sections = optics.blur(optics.sections[: column_change.shape[1]])
    log_change = factor_change[:, None] - column_change @ sections
    log_change *= compute_dispersion(occultation["wavelength"].values) / _DISPERSION_STEP
    chromatic = np.clip(log_change, -_MAX_LOG_CORRECTION, _MAX_LOG_CORRECTION)
    return Dilution(factor, displacement, np.log(factor)[:, None] + chromatic, air_weights)


def _build_refractivity_matrix(levels: np.ndarray) -> sparse.csr_array:
    """Return the map from the air on `levels` to n - 1 on the fine levels.

    Between and beyond `levels` the air has the standard atmosphere's shape.
    """
    standard = standard_atmosphere(_FINE_LEVELS)["air"].values
    standard_on_levels = np.exp(np.interp(levels, _FINE_LEVELS, np.log(standard)))
    matrix = interpolation_matrix(levels, np.clip(_FINE_LEVELS, levels[0], levels[-1]))
    return sparse.csr_array(
        sparse.diags_array(REFRACTIVITY * standard) @ matrix / standard_on_levels
    )


def _build_bending_matrix(impact: np.ndarray, optical_radius: np.ndarray) -> sparse.csr_array:
    """Return the map from n - 1 on the fine levels to the bending angles of the rays.

    The angle is -2 a ∫ (dn/dx) / √(x² - a²) dx, where x = n r; the substitution is x = a cosh u.
    """
    steps, size = np.diff(optical_radius), len(optical_radius)
    gradient = sparse.diags_array([-1 / steps, 1 / steps], offsets=[0, 1], shape=(size - 1, size))
    midpoints = optical_radius[:-1] + steps / 2
    upper_limit = np.arccosh(np.maximum(optical_radius[-1] / impact, 1.0))
    nodes = impact[:, None] * np.cosh(upper_limit[:, None] * _QUADRATURE_NODES)
    at_nodes = interpolation_matrix(midpoints, np.clip(nodes.ravel(), *midpoints[[0, -1]]))
    mean = np.full((1, len(_QUADRATURE_NODES)), 1 / len(_QUADRATURE_NODES))
    quadrature = sparse.kron(sparse.diags_array(-2 * impact * upper_limit), mean, format="csr")
    return sparse.csr_array(quadrature @ at_nodes @ gradient)
