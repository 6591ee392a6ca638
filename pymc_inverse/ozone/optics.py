"""The forward model's fixed arrays: from profiles at the levels to spectra on the rays."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from pymc_inverse.ozone.occultation import read_occultation
from pymc_inverse.ozone.physics.geometry import (
    CM_PER_KM,
    EARTH_RADIUS,
    Refraction,
    path_weights,
    read_levels,
    read_refraction,
)
from pymc_inverse.ozone.physics.priors import LEVELS, Prior, interpolate_profile, read_priors
from pymc_inverse.ozone.physics.response import Response, gaussian_response
from pymc_inverse.ozone.physics.tables import read_cross_sections, standard_atmosphere

MAX_LEVELS = 5000
_MAX_LOG_TRANSMISSION = 50.0
_TINY = 1e-100


@dataclass(frozen=True, eq=False)
class Options:
    """The physics and priors that the user has chosen; `ozone.model` describes them."""

    priors: Mapping[str, Prior] | None = None
    cross_sections: Mapping[str, xr.DataArray] | None = None
    refraction: Refraction | None = None
    resolution: float | None = None
    levels: ArrayLike | None = None
    earth_radius: float = EARTH_RADIUS
    dilution: bool | None = None
    scintillation: bool | None = None
    bright_limb: bool = False
    mask_outliers: bool = True

    def __post_init__(self) -> None:
        if self.refraction is not None:
            object.__setattr__(self, "refraction", read_refraction(self.refraction))
        for name in ("dilution", "scintillation", "bright_limb", "mask_outliers"):
            if not isinstance(value := getattr(self, name), bool | np.bool_ | None):
                raise TypeError(f"`{name}` must be True, False or None, not {value!r}.")
            object.__setattr__(self, name, None if value is None else bool(value))
        if len(self.grid) > MAX_LEVELS:
            raise ValueError(f"`levels` has {len(self.grid)} values; the maximum is {MAX_LEVELS}.")
        if not self.band[0] < self.band[1]:
            raise ValueError(
                f"The cross-sections share no wavelength: one ends at {self.band[1]:g} nm, and "
                f"another begins at {self.band[0]:g} nm."
            )
        table_resolution = float(self.tables["O3"].attrs.get("resolution", 0.0))
        if self.resolution is not None and not table_resolution <= self.resolution < 100:
            raise ValueError(
                f"`resolution` is a width in nm, and cannot be finer than the "
                f"{table_resolution:g} nm of the O3 cross-section, but it is {self.resolution!r}."
            )
        read_priors(self.priors, list(self.tables), None)

    @cached_property
    def grid(self) -> np.ndarray:
        """The levels."""
        return LEVELS if self.levels is None else read_levels(self.levels)

    @cached_property
    def tables(self) -> dict[str, xr.DataArray]:
        """Every species' cross-section."""
        return read_cross_sections(self.cross_sections)

    @property
    def band(self) -> tuple[float, float]:
        """The wavelengths that all cross-sections cover."""
        ends = np.array([table["wavelength"].values[[0, -1]] for table in self.tables.values()])
        return float(ends[:, 0].max()), float(ends[:, 1].min())

    def read_occultation(self, occultation: xr.Dataset) -> xr.Dataset:
        """Return an occultation as it is to be used."""
        return read_occultation(occultation, self.grid[-1], self.band, self.refraction)

    def build_response(self, pixels: np.ndarray) -> Response | None:
        """Return what the instrument blurs beyond the smoothing of the O3 cross-section."""
        table_resolution = self.tables["O3"].attrs.get("resolution", 0.0)
        if self.resolution is None or self.resolution == table_resolution:
            return None
        grids = [
            table["wavelength"].sel(wavelength=slice(*self.band)) for table in self.tables.values()
        ]
        finest = max(grids, key=len).values
        return gaussian_response(pixels, finest, np.sqrt(self.resolution**2 - table_resolution**2))

    @classmethod
    def pop_from(cls, keywords: dict[str, Any]) -> Options:
        """Remove the options from a call's keywords, and return them."""
        names = [name for name in cls.__dataclass_fields__ if name in keywords]
        return cls(**{name: keywords.pop(name) for name in names})


class Optics:
    """One occultation's geometry, cross-sections and priors.

    A cross-section is linear in temperature between its tables, so the integral along a ray is
    exactly a sum over *absorbers*, each a species at one of those temperatures.

    Attributes
    ----------
    paths
        (ray, level), in km.
    owners
        The position of each absorber's species.
    membership
        (species, absorber): the same, as zeros and ones.
    fractions
        (absorber, level): the absorber's fraction of its species, times the cm in a km for a gas.
    sections
        (absorber, wavelength), at the wavelengths of any `response`, else at the pixels.
    medians
        (species, level).
    dilution_weights
        (ray, level), or None. With them, `owners`, `membership` and `sections` have dilution as one
        more species, with a flat cross-section.
    """

    def __init__(
        self, occultation: xr.Dataset, options: Options, temperature: xr.DataArray | None
    ) -> None:
        self.levels, tables = options.grid, options.tables
        self.species = list(tables)
        self.priors = read_priors(options.priors, self.species, occultation.get("air"))
        standard = standard_atmosphere(self.levels)
        medians = {
            name: interpolate_profile(name, p.median, standard) for name, p in self.priors.items()
        }
        self.medians = np.array(list(medians.values()))
        kelvins = interpolate_profile("temperature", temperature, standard)
        self.altitude, self.earth_radius = occultation["altitude"].values, options.earth_radius
        self.refraction = occultation.attrs["refraction"]
        self.trace_paths(medians["air"])
        self.air_index = self.species.index("air")
        self.dilution_weights: np.ndarray | None = None
        pixels = occultation["wavelength"].values
        self.response = options.build_response(pixels)
        wavelength = pixels if self.response is None else self.response.wavelength
        self.scales = np.array([1.0 if name == "aerosol" else CM_PER_KM for name in tables])
        absorbers = [
            (
                owner,
                np.interp(kelvins, table["temperature"].values, hat) * self.scales[owner],
                np.interp(wavelength, table["wavelength"].values, row),
            )
            for owner, table in enumerate(tables.values())
            for hat, row in zip(np.eye(len(table)), table.values, strict=True)
        ]
        self.owners, self.fractions, self.sections = map(np.array, zip(*absorbers, strict=True))
        self.membership = np.eye(len(tables))[:, self.owners]

    def trace_paths(self, air: np.ndarray) -> None:
        """Set `paths`; refracted rays bend in `air`, which is on the levels."""
        self.paths = path_weights(
            self.altitude,
            self.levels,
            air=air if self.refraction else None,
            traced=self.refraction == "traced",
            earth_radius=self.earth_radius,
        )

    def set_dilution_weights(self, weights: np.ndarray) -> None:
        """Make dilution a last absorber, whose optical depth is `weights` times the air."""
        if self.dilution_weights is None:
            self.owners = np.append(self.owners, len(self.species))
            self.sections = np.vstack([self.sections, np.ones(self.sections.shape[1])])
            self.membership = np.eye(len(self.species) + 1)[:, self.owners]
        self.dilution_weights = weights

    def compute_absorbers(self, densities: np.ndarray) -> np.ndarray:
        """Return the amount per km on (absorber, level), without dilution."""
        return densities[self.owners[: len(self.fractions)]] * self.fractions

    def compute_columns(self, densities: np.ndarray) -> np.ndarray:
        """Return the line density of each absorber on each ray, from (species, level) profiles."""
        columns = self.paths @ self.compute_absorbers(densities).T
        if self.dilution_weights is None:
            return columns
        return np.column_stack([columns, self.dilution_weights @ densities[self.air_index]])

    def pull_back(self, cotangents: np.ndarray, rays: np.ndarray, species_index: int) -> np.ndarray:
        """Return the derivatives of ``cotangents[i] @ columns[rays[i]]`` in one profile."""
        absorbers = np.flatnonzero(self.owners == species_index)
        derivatives = (cotangents[:, absorbers] @ self.fractions[absorbers]) * self.paths[rays]
        if self.dilution_weights is not None and species_index == self.air_index:
            derivatives += cotangents[:, -1:] * self.dilution_weights[rays]
        return derivatives

    def compute_units(self, columns: np.ndarray) -> np.ndarray:
        """Return, for each absorber, the size of its species' total line density."""
        return np.maximum(np.abs(columns @ self.membership.T), _TINY)[:, self.owners]

    def compute_prior_scales(self, columns: np.ndarray, factor: float) -> np.ndarray:
        """Return (ray, absorber, species): `factor` times the change for one sd of each prior."""
        sds = np.array([*(prior.sd for prior in self.priors.values()), 0.0])[self.owners]
        scales = factor * sds * np.maximum(columns, self.compute_columns(self.medians))
        return scales[..., None] * self.membership[: len(self.species)].T

    def compute_pixel_sections(self, columns: np.ndarray) -> np.ndarray:
        """Return minus the derivative of the log transmission, on ([ray,] pixel, absorber)."""
        if self.response is None:
            return self.sections.T
        transmission = np.exp(-columns @ self.sections) + _TINY
        blurred = [self.blur(transmission * row) for row in self.sections]
        return np.stack(blurred, axis=-1) / self.blur(transmission)[..., None]

    def blur(self, spectra: np.ndarray) -> np.ndarray:
        """Take rows from the cross-sections' wavelengths to the pixels."""
        return spectra if self.response is None else (self._matrix @ spectra.T).T

    def compute_transmission(self, densities: np.ndarray) -> np.ndarray:
        """Return the transmission on (ray, pixel)."""
        return self.attenuate(self.compute_columns(densities))

    def attenuate(self, columns: np.ndarray) -> np.ndarray:
        """Return the transmission on (ray, pixel) of the absorbers' line densities."""
        return self.blur(np.exp(np.minimum(-columns @ self.sections, _MAX_LOG_TRANSMISSION)))

    @cached_property
    def _matrix(self) -> Any:
        return self.response and self.response.matrix
