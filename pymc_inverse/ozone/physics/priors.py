"""The prior on each profile, and the levels that hold the profiles."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.tensor import TensorVariable

from pymc_inverse.ops import interpolation_matrix, observe
from pymc_inverse.ozone.physics.geometry import read_altitudes
from pymc_inverse.ozone.physics.tables import get_units, standard_atmosphere
from pymc_inverse.priors import GaussianField

# Closer than the rays wherever ozone is well measured, so that the intervals include what
# lies between the rays. They do not depend on the rays, and so neither does the prior.
LEVELS = np.concatenate(
    [
        np.arange(0, 30, 2) / 3,
        np.arange(30, 210) / 3,
        np.arange(210, 258, 2) / 3,
        np.arange(86.0, 110.0, 1.5),
        [110.0, 112.5, 115.0, 120.0, 130.0, 150.0],
    ]
)


@dataclass(frozen=True, eq=False)
class Prior:
    """A log-normal prior on a profile, smooth in altitude. Omitted fields keep their defaults.

    The log density is a Gaussian process with a Matérn-3/2 covariance. Its slope changes over a
    layer by an sd that grows as the root of the layer's thickness, so any two grids agree.

    Parameters
    ----------
    median : DataArray on `altitude` (km), optional
        Beyond its ends it follows the shape of the standard atmosphere.
    sd : float, optional
        Of the log density. Zero fixes the profile at its median.
    length : float, optional
        The correlation length, in km.
    spacing : float, optional
        To save unknowns, the process is drawn only at levels this far apart, in km, and is linear
        between them. Zero uses every level.

    Examples
    --------
    >>> from pymc_inverse import ozone
    >>> priors = {"aerosol": ozone.Prior(sd=2.0), "NO3": ozone.Prior(sd=0.0)}
    """

    median: xr.DataArray | None = None
    sd: float | None = None
    length: float | None = None
    spacing: float | None = None

    def __post_init__(self) -> None:
        for name, value in {"sd": self.sd, "spacing": self.spacing}.items():
            if value is not None and not 0 <= value < np.inf:
                raise ValueError(f"A prior's `{name}` must be zero or more, not {value!r}.")
        if self.length is not None and not 0 < self.length < 1000:
            raise ValueError(f"A prior's `length` must be positive and in km, not {self.length!r}.")

    def add_log_ratio(self, name: str, levels: np.ndarray) -> TensorVariable:
        """Add the log of the profile over its median to the model in context."""
        if not self.sd:
            return pt.zeros(len(levels), dtype="float64")
        nodes, covariance = _select_nodes(levels, self.spacing), pm.gp.cov.Matern32(1, self.length)
        field = GaussianField(f"{name}_log_ratio", nodes, self.sd**2 * covariance, method="markov")
        return field if len(nodes) == len(levels) else observe(field, nodes, levels)

    def compute_root(self, levels: np.ndarray) -> np.ndarray:
        """Return the matrix by which `add_log_ratio` turns white noise into the field."""
        return (self.sd or 0.0) * _compute_unit_root(levels.tobytes(), self.length, self.spacing)


def _select_nodes(levels: np.ndarray, spacing: float | None) -> np.ndarray:
    nodes = [levels[0]]
    for level in levels[1:-1]:
        if level - nodes[-1] >= (spacing or 0.0):
            nodes.append(level)
    return np.array([*nodes, levels[-1]])


@lru_cache(maxsize=16)
def _compute_unit_root(packed_levels: bytes, length: float, spacing: float | None) -> np.ndarray:
    levels = np.frombuffer(packed_levels)
    nodes = _select_nodes(levels, spacing)
    distance = np.sqrt(3) / length * np.abs(nodes - nodes[:, None])
    # The field's Markov form, with one latent for each node, is this Cholesky factor.
    root = np.linalg.cholesky((1 + distance) * np.exp(-distance) + 1e-13 * np.eye(len(nodes)))
    return interpolation_matrix(nodes, levels) @ root


DEFAULTS = {
    "O3": Prior(sd=0.7, length=12.0, spacing=0.0),
    "NO2": Prior(sd=1.0, length=12.0, spacing=0.9),
    "NO3": Prior(sd=1.0, length=12.0, spacing=1.2),
    "aerosol": Prior(sd=1.0, length=12.0, spacing=0.6),
    "air": Prior(sd=0.2, length=30.0, spacing=1.2),
}
# About the error of a weather analysis, which also covers interpolation between the rays.
_SD_OF_GIVEN_AIR = 0.02
# Multiples of the standard profile. Beyond those of a gas lie mixing ratios, and densities in m⁻³.
_PLAUSIBLE_RATIOS = {"air": (0.2, 5.0), "temperature": (0.5, 2.0)}
_PLAUSIBLE_RATIOS |= dict.fromkeys(("O3", "NO2", "NO3"), (1e-7, 1e5))


def read_priors(
    overrides: Mapping[str, Prior] | None, species: list[str], air: xr.DataArray | None
) -> dict[str, Prior]:
    """Return each species' prior, with the defaults filled in. `air` is the occultation's own."""
    if not isinstance(overrides, Mapping | None):
        raise TypeError(f"`priors` must be a dict by species, not {type(overrides).__name__}.")
    priors = DEFAULTS.copy()
    if air is not None:
        priors["air"] = replace(priors["air"], median=air, sd=_SD_OF_GIVEN_AIR)
    for name, prior in (overrides or {}).items():
        if name not in species:
            raise ValueError(f"`priors` has {name!r}, but the cross-sections are of {species}.")
        if not isinstance(prior, Prior):
            raise TypeError(f"The prior of {name!r} must be an ozone.Prior, not {prior!r}.")
        given: dict[str, Any] = {key: x for key, x in vars(prior).items() if x is not None}
        priors[name] = replace(priors.get(name, DEFAULTS["NO2"]), **given)
    for name in species:
        if name not in DEFAULTS and (name not in priors or priors[name].median is None):
            raise ValueError(
                f"{name!r} has a cross-section but no prior. The species that ship are "
                f"{list(DEFAULTS)}; for another, pass priors={{{name!r}: Prior(median=...)}}."
            )
    return {name: priors[name] for name in species}


def interpolate_profile(
    name: str, profile: xr.DataArray | None, standard: xr.Dataset
) -> np.ndarray:
    """Return a profile at the levels of `standard`, whose shape fills its gaps and extends it."""
    levels = standard["altitude"].values
    if profile is None:
        return standard[name].values
    if getattr(profile, "dims", None) != ("altitude",) or "altitude" not in profile.coords:
        raise ValueError(f"{name!r} must be a DataArray on the coordinate `altitude` alone.")
    if not {profile.dtype.kind, profile["altitude"].dtype.kind} <= set("fiu"):
        raise ValueError(f"{name!r} and its altitudes must be numbers, not text or objects.")
    is_known = np.isfinite(profile.values) & np.isfinite(profile["altitude"].values)
    if not is_known.any():
        return standard[name].values
    profile = profile[is_known].sortby("altitude")
    altitude = read_altitudes(profile["altitude"].values, f"The altitude of {name!r}")
    shape = name if name in standard else "air"
    ratio = profile.values / standard_atmosphere(altitude)[shape].values
    _check_magnitude(name, profile, ratio)
    return np.interp(levels, altitude, ratio) * standard[shape].values


def _check_magnitude(name: str, profile: xr.DataArray, ratio: np.ndarray) -> None:
    """Raise if `ratio` to the standard profile indicates another unit, or a fill value."""
    altitude, unit = (
        profile["altitude"].values,
        "K" if name == "temperature" else get_units(name)[0],
    )
    if ratio.min() < 0:
        raise ValueError(f"{name!r} is negative at {altitude[ratio.argmin()]:g} km.")
    if name == "aerosol" and profile.attrs.get("units") in ("m-1", "m^-1", "1/m"):
        raise ValueError(f"{name!r} is in {profile.attrs['units']}, but must be in {unit}.")
    if name not in _PLAUSIBLE_RATIOS:
        return
    (low, high), typical = _PLAUSIBLE_RATIOS[name], np.median(ratio)
    if 0 < typical < low or typical > high:
        raise ValueError(
            f"{name!r} is {typical:.2g} times that of the standard atmosphere, so its unit or its "
            f"altitudes seem wrong. It must be in {unit}."
        )
    is_implausible = (ratio > high**2) | ((ratio < low**2) & (name in ("air", "temperature")))
    if is_implausible.any():
        raise ValueError(
            f"{name!r} is {profile.values[is_implausible][0]:g} {unit} at "
            f"{altitude[is_implausible][0]:g} km. If that is a fill value, make it NaN."
        )
