"""Integrals along rays through the limb of a spherically symmetric atmosphere."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pytensor.tensor import TensorVariable

from pymc_inverse.ops import matvec
from pymc_inverse.ops.operands import as_fixed
from pymc_inverse.runtime.validation import check_allocation

type Refraction = bool | Literal["traced"]

EARTH_RADIUS = 6371.0
CM_PER_KM = 1e5
# The refractivity n - 1 of air at 500 nm, 15 °C and 1013 hPa, over its number density in cm⁻³.
REFRACTIVITY = 2.79e-4 / 2.547e19


def path_weights(
    altitude: ArrayLike,
    levels: ArrayLike,
    *,
    air: ArrayLike | None = None,
    traced: bool = False,
    earth_radius: float = EARTH_RADIUS,
) -> np.ndarray:
    """Return the path in km of each ray at each level, for densities linear between them.

    Parameters
    ----------
    altitude : array
        The rays' tangent altitudes in km, in any order.
    levels : array
        Increasing altitudes in km. There is nothing above the last.
    air : array, optional
        The air's density at the levels, in cm⁻³. If it is given, the rays are refracted.
    traced : bool
        With refraction, whether `altitude` is that of the bent ray. By default it is that of the
        straight line along which the instrument looks, and the ray passes lower.
    earth_radius : float
        In km.

    Examples
    --------
    >>> from pymc_inverse import ozone
    >>> ozone.path_weights([20.0], [10.0, 20.0, 30.0]).round(1)
    array([[  0. , 476.8, 238.5]])
    """
    altitude, levels = read_altitudes(altitude), read_levels(levels)
    check_allocation("The paths' weights", 8 * altitude.size * levels.size)
    air = np.zeros(len(levels)) if air is None else as_fixed(air, "`air`")
    if air.shape != levels.shape or air.min() < 0:
        raise ValueError(f"`air` must be {len(levels)} densities, one for each of the `levels`.")
    if not 1000 < earth_radius < 1e5:
        raise ValueError(f"`earth_radius` is {earth_radius:g}, but must be in km.")
    radius, tangent = earth_radius + levels, earth_radius + altitude[:, None]
    # Along a bent ray, x = n r obeys the geometry of a straight one (Bouguer's formula).
    x = radius * (1 + REFRACTIVITY * air)
    if (np.diff(x) <= 0).any():
        raise ValueError(
            f"`air` decreases so steeply above {levels[np.diff(x).argmin()]:g} km that rays are "
            "ducted. It must be in cm⁻³."
        )
    if traced:
        tangent = np.interp(tangent, radius, x, left=0.0)
    if (tangent < x[0]).any():
        raise ValueError(
            f"The ray at an altitude of {altitude.min():g} km passes below the lowest level, "
            f"{levels[0]:g} km. Drop that ray, or lower `levels`."
        )
    entry = np.maximum(x, tangent)
    half_chord = np.sqrt((entry - tangent) * (entry + tangent))
    moment = (entry * half_chord + tangent**2 * np.arcsinh(half_chord / tangent)) / 2
    length = np.diff(half_chord)
    upper = (np.diff(moment) - x[:-1] * length) / np.diff(x)
    path_factors = 2 * np.diff(radius) / np.diff(x)
    weights = np.zeros(entry.shape)
    weights[:, :-1] += path_factors * (length - upper)
    weights[:, 1:] += path_factors * upper
    return weights


def limb_integral(
    density: Any, altitude: ArrayLike, levels: ArrayLike, **geometry: Any
) -> TensorVariable:
    """Integrate a profile along each ray: cm⁻³ at the levels become cm⁻² on the rays.

    Parameters
    ----------
    density : tensor of shape (..., level)
    altitude, levels, **geometry
        As in `path_weights`.

    Examples
    --------
    >>> from pymc_inverse import ozone
    >>> f"{ozone.limb_integral([0.0, 4e12, 2e12], [20.0], [10.0, 20.0, 30.0]).eval()[0]:.3g}"
    '2.38e+20'
    """
    return matvec(CM_PER_KM * path_weights(altitude, levels, **geometry), density)


def read_refraction(refraction: Any) -> Refraction:
    """Return how the rays bend. A netCDF attribute has 0 and 1 for False and True."""
    if np.ndim(refraction) or refraction not in (False, True, "traced"):
        raise ValueError(f"`refraction` must be True, False or 'traced', not {refraction!r}.")
    return "traced" if refraction == "traced" else bool(refraction)


def read_vector(values: ArrayLike, name: str) -> np.ndarray:
    """Return one or more finite numbers along one axis."""
    array = np.atleast_1d(as_fixed(values, name))
    if array.ndim != 1 or not array.size:
        raise ValueError(
            f"{name} must be one or more numbers in a 1-D array, not shape {array.shape}."
        )
    return array


def read_altitudes(altitude: ArrayLike, name: str = "`altitude`") -> np.ndarray:
    """Return altitudes as an array, unless they can only be metres."""
    array = read_vector(altitude, name)
    if array.max() > 1000:
        raise ValueError(
            f"{name} reaches {array.max():g}, so it seems to be in metres, but it must be in "
            "kilometres (km). Divide it by 1000."
        )
    return array


def read_levels(levels: ArrayLike) -> np.ndarray:
    """Return the levels as an array, if they can be altitudes in km."""
    array = read_altitudes(levels, "`levels`")
    if len(array) < 2 or (np.diff(array) <= 0).any():
        raise ValueError("`levels` must be two or more altitudes that increase strictly.")
    return array
