"""The cross-sections and the standard atmosphere that ship with the package."""

from collections.abc import Mapping
from functools import cache
from importlib import resources

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy.interpolate import PchipInterpolator

from pymc_inverse.ozone.physics.geometry import read_altitudes

AEROSOL_WAVELENGTH = 500.0
# A table that begins above this is in ångströms or wavenumbers.
_MAX_FIRST_WAVELENGTH = 1500


def get_units(species: str) -> tuple[str, str]:
    """Return the units of a species' profile and of its integral along a ray."""
    return ("km-1", "1") if species == "aerosol" else ("cm-3", "cm-2")


def cross_sections() -> dict[str, xr.DataArray]:
    """Return the cross-sections that ship, in cm², from 248 to 690 nm.

    O3 (Malicet et al. 1995, Brion et al. 1998) and NO2 (JPL 2006) depend on temperature. NO3 is
    from JPL 2011, and air is Rayleigh scattering (Bates 1984). That of aerosol is its extinction
    relative to 500 nm.

    Examples
    --------
    >>> from pymc_inverse import ozone
    >>> ozone.cross_sections()["O3"].temperature.values
    array([218., 228., 243., 295.])
    """
    table = _read_csv("cross_sections.csv")
    wavelength = {"wavelength": ("wavelength", table["wavelength"].copy(), {"units": "nm"})}

    def build_spectrum(values: np.ndarray, units: str = "cm2") -> xr.DataArray:
        return xr.DataArray(values.copy(), wavelength, "wavelength", attrs={"units": units})

    def stack_temperatures(gas: str, *kelvins: int) -> xr.DataArray:
        temperature = xr.DataArray(np.array(kelvins, float), dims="temperature", name="temperature")
        return xr.concat(
            [build_spectrum(table[f"{gas}_{kelvin}K"]) for kelvin in kelvins], temperature
        )

    return {
        "O3": stack_temperatures("O3", 218, 228, 243, 295).assign_attrs(resolution=0.8),
        "NO2": stack_temperatures("NO2", 220, 294),
        "NO3": build_spectrum(table["NO3_298K"]),
        "aerosol": build_spectrum(AEROSOL_WAVELENGTH / table["wavelength"], "1"),
        "air": build_spectrum(table["air"]),
    }


def standard_atmosphere(altitude: ArrayLike | None = None) -> xr.Dataset:
    """Return the U.S. Standard atmosphere (Anderson et al. 1986), with NO3 and aerosol added.

    The NO3 layer and the aerosol's extinction at 500 nm are synthetic, with typical amounts.

    Parameters
    ----------
    altitude : array, optional
        In km; by default every kilometre to 120.

    Examples
    --------
    >>> from pymc_inverse import ozone
    >>> float(ozone.standard_atmosphere([20.0]).temperature[0].round(1))
    216.7
    """
    altitudes = np.arange(121.0) if altitude is None else read_altitudes(altitude)
    table = _read_csv("us_standard.csv")
    clipped = np.clip(altitudes, 0.0, table["altitude"][-1])

    def interpolate_log(values: np.ndarray) -> np.ndarray:
        return np.exp(PchipInterpolator(table["altitude"], np.log(values))(clipped))

    air = interpolate_log(table["air"]) * np.exp((clipped - altitudes) / 8.0)
    profiles = {
        "O3": 1e-6 * interpolate_log(table["O3_ppmv"]) * air,
        "NO2": 1e-6 * interpolate_log(table["NO2_ppmv"]) * air,
        "NO3": 2e7 / np.cosh((clipped - 40.0) / 5.0),
        "aerosol": 1e-3 / (1 + np.exp((clipped - 22.5) / 3.0)),
        "air": air,
    }
    data = {name: ("altitude", x, {"units": get_units(name)[0]}) for name, x in profiles.items()}
    data["temperature"] = ("altitude", interpolate_log(table["temperature"]), {"units": "K"})
    return xr.Dataset(data, {"altitude": ("altitude", altitudes, {"units": "km"})})


def read_cross_sections(overrides: Mapping[str, xr.DataArray] | None) -> dict[str, xr.DataArray]:
    """Return the shipped tables updated with `overrides`, on (temperature, wavelength)."""
    shipped = cross_sections()
    if not isinstance(overrides, Mapping | None):
        raise TypeError(
            f"`cross_sections` must be a dict by species, not {type(overrides).__name__}."
        )
    tables = {name: _read_table(name, x) for name, x in (shipped | dict(overrides or {})).items()}
    for name in shipped.keys() & (overrides or {}).keys():
        _check_magnitude(f"The cross-section of {name!r}", tables[name], shipped[name])
    return tables


def _read_table(name: str, table: xr.DataArray) -> xr.DataArray:
    label = f"The cross-section of {name!r}"
    dims = set(table.dims) if isinstance(table, xr.DataArray) else set()
    numeric = all(dim in table.coords and table[dim].dtype.kind in "fiu" for dim in dims)
    if dims - {"temperature"} != {"wavelength"} or not numeric or table.dtype.kind not in "fiu":
        raise ValueError(
            f"{label} must be a DataArray of numbers, with the numeric coordinate `wavelength` "
            "(nm) and, if it depends on that, `temperature` (K)."
        )
    if "temperature" not in dims:
        table = table.drop_vars("temperature", errors="ignore").expand_dims(temperature=[250.0])
    table = table.isel(wavelength=np.isfinite(table["wavelength"].values)).dropna("wavelength")
    table = table.sortby(["temperature", "wavelength"])
    table = table.transpose("temperature", "wavelength").astype(float)
    wavelength = table["wavelength"].values
    if len(wavelength) < 2 or not (wavelength[-1] > 50 and wavelength[0] < _MAX_FIRST_WAVELENGTH):
        raise ValueError(
            f"{label} needs two or more wavelengths with values, in nanometres (nm), and from "
            f"below {_MAX_FIRST_WAVELENGTH} nm."
        )
    if not all(index.is_unique for index in table.indexes.values()):
        raise ValueError(f"{label} has a wavelength or a temperature twice.")
    if not (table["temperature"] >= 100).all():
        raise ValueError(f"{label} has temperatures below 100; they must be in kelvin.")
    # A measured table may dip a little below zero, but a fill value such as -999 is far below.
    if not np.isfinite(table).all() or table.min() < -table.max():
        raise ValueError(
            f"{label} runs from {table.min().item():g} to {table.max().item():g}. Make any fill "
            "values NaN."
        )
    return table


def _check_magnitude(label: str, table: xr.DataArray, shipped: xr.DataArray) -> None:
    common = slice(*map(float, table.wavelength[[0, -1]]))
    shipped_values, given_values = (
        shipped.sel(wavelength=common),
        table.sel(wavelength=slice(248, 690)),
    )
    if not (shipped_values.size and given_values.size and shipped_values.max() > 0):
        return
    if not 0.01 < (ratio := float(given_values.max() / shipped_values.max())) < 100:
        raise ValueError(
            f"{label} is {ratio:.2g} times the one that ships, so its unit seems wrong. Give cm² "
            "per molecule; for aerosol, the extinction relative to that at 500 nm."
        )


@cache
def _read_csv(name: str) -> np.ndarray:
    with (resources.files("pymc_inverse.ozone") / "data" / name).open() as file:
        return np.genfromtxt(file, delimiter=",", names=True)
