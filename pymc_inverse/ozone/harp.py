"""Reads and writes netCDF in the conventions of HARP, the toolset for atmospheric products."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pymc_inverse.ozone.occultation import DIMS, assign_refraction, mask_invalid, read_scene_type
from pymc_inverse.ozone.physics.tables import AEROSOL_WAVELENGTH, get_units

_TRANSMITTANCE = "wavelength_photon_transmittance"
_PROFILES = {gas: f"{gas}_number_density" for gas in ("O3", "NO2", "NO3", "OClO")} | {
    "aerosol": "aerosol_extinction_coefficient",
    "air": "number_density",
}
_LABELS = ("datetime", "datetime_start", "latitude", "longitude", "orbit_index")
# For each of our units, the factors from those that HARP may use. The first is HARP's default.
_FACTORS = {
    "km": {"m": 1e-3, "km": 1.0},
    "nm": {"nm": 1.0, "um": 1e3, "m": 1e9},
    "cm-3": {"molec/cm3": 1.0, "molec/cm^3": 1.0, "molec/m3": 1e-6, "molec/m^3": 1e-6}
    | {"cm-3": 1.0, "m-3": 1e-6},
    "km-1": {"1/km": 1.0, "km^-1": 1.0, "1/m": 1e3, "m^-1": 1e3},
    "K": {"K": 1.0},
}


def read_harp(path: str | os.PathLike[str]) -> xr.Dataset:
    """Read one occultation from a file that HARP has written, as netCDF-3 or HDF5.

    Returns
    -------
    Dataset
        From Level 1, an input for `retrieve`, whose rays are marked as refracted. From Level 2,
        profiles such as `O3` and `O3_sd`. Either is on increasing `altitude` in km, with any time
        and location, and the `scene_type`, as coordinates. A value whose `_validity` flag is not
        zero is NaN.

    Examples
    --------
    >>> import pathlib, tempfile, xarray as xr
    >>> from pymc_inverse import ozone
    >>> path = pathlib.Path(tempfile.mkdtemp(), "profile.nc")
    >>> ozone.write_harp(ozone.standard_atmosphere([20.0, 30.0]), path)
    >>> ozone.read_harp(path).altitude.values
    array([20., 30.])
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        # From a path, the netCDF library reads the missing end of a truncated file as zeros.
        product = xr.load_dataset(path.read_bytes(), decode_timedelta=False)
        return _read_spectra(product) if _TRANSMITTANCE in product else _read_profiles(product)
    except (ValueError, OSError, IndexError, RuntimeError) as error:
        raise ValueError(
            f"{path} cannot be read as HARP's netCDF of one occultation, which `harpconvert` "
            f"makes from a GOMOS product: {error}"
        ) from error


def write_harp(profiles: xr.DataTree | xr.Dataset, path: str | os.PathLike[str]) -> None:
    """Write a result's means and sds as a HARP Level 2 product, to a file that must be new.

    `profiles` may also be a Dataset in the form of a result's `summary`.
    """
    is_tree = isinstance(profiles, xr.DataTree)
    summary: Any = profiles.children.get("summary", profiles).dataset if is_tree else profiles
    if "altitude" not in summary.dims or not _PROFILES.keys() & summary.keys():
        raise ValueError(
            f"`profiles` needs some of {list(_PROFILES)} on `altitude`, as a result of `retrieve` "
            f"has them, but it has {list(summary)} on {list(summary.dims)}."
        )
    dims = ("time", "vertical")
    variables = {"altitude": (dims, 1e3 * summary["altitude"].values[None], {"units": "m"})}
    for name, harp_name in _PROFILES.items():
        unit = next(iter(_FACTORS[get_units(name)[0]]))
        for package_name, suffix in ((name, ""), (f"{name}_sd", "_uncertainty")):
            if package_name in summary:
                variables[harp_name + suffix] = (
                    dims,
                    summary[package_name].values[None],
                    {"units": unit},
                )
    product = xr.Dataset(variables, attrs={"Conventions": "HARP-1.0"})
    if "aerosol" in summary:
        product["wavelength"] = ((), AEROSOL_WAVELENGTH, {"units": "nm"})
    for name in (name for name in _LABELS if name in summary.coords):
        label = summary[name].variable
        if label.dtype.kind == "M":  # HARP has one time for a profile
            seconds = np.mean((label.values - np.datetime64("2000-01-01")) / np.timedelta64(1, "s"))
            product["datetime"] = ("time", [seconds], {"units": "seconds since 2000-01-01"})
        else:
            product[name] = (dims, label.values[None], label.attrs) if label.ndim else label
    if "scene_type" in summary.coords:
        product["scene_type"] = read_scene_type(summary["scene_type"]).set_dims("time")
    encoding = {name: {"_FillValue": None} for name in product.variables}
    content = product.to_netcdf(format="NETCDF3_64BIT", encoding=encoding)
    with Path(path).expanduser().open("xb") as file:
        file.write(content)


def _read_spectra(product: xr.Dataset) -> xr.Dataset:
    wavelength = _convert_units(product, "wavelength", "nm")
    if "time" in wavelength.dims:
        if (wavelength.max("time") - wavelength.min("time")).max() > 1e-3:
            raise ValueError("its `wavelength` changes from ray to ray. Put it on one grid.")
        wavelength = wavelength.max("time")
    validity = product.get(f"{_TRANSMITTANCE}_validity")
    product = product.assign({_TRANSMITTANCE: mask_invalid(product[_TRANSMITTANCE], validity)})
    variables = {
        package_name: (DIMS, _read_fractions(product, harp_name), {"units": "1"})
        for package_name, harp_name in [
            ("transmission", _TRANSMITTANCE),
            ("transmission_sd", f"{_TRANSMITTANCE}_uncertainty"),
        ]
    }
    spectra = xr.Dataset(
        variables, {"wavelength": ("wavelength", wavelength.values, {"units": "nm"})}
    )
    if "reference_transmission" in product:
        reference = product["reference_transmission"].broadcast_like(product[_TRANSMITTANCE])
        fractions = _read_fractions(product.assign(reference=reference), "reference")
        spectra["reference_transmission"] = (DIMS, fractions, {"units": "1"})
    if "sensor_altitude" in product:
        sensor_altitude = _convert_units(product, "sensor_altitude", "km")
        dims = DIMS[: sensor_altitude.ndim]
        spectra.coords["sensor_altitude"] = (dims, sensor_altitude.values, {"units": "km"})
    # Real rays bend, and GOMOS's tangent points come from tracing them.
    return assign_refraction(_add_altitude(spectra, product, "time", ["air"]), "traced")


def _read_profiles(product: xr.Dataset) -> xr.Dataset:
    if not any(name in product for name in _PROFILES.values()):
        raise ValueError(
            f"it has neither `{_TRANSMITTANCE}` nor `O3_number_density`, but {list(product)}."
        )
    if product.sizes.get("time", 1) > 1:
        raise ValueError(f"it holds {product.sizes['time']} profiles. Split it by `index`.")
    product = product.isel(time=0, missing_dims="ignore")
    return _add_altitude(xr.Dataset(), product, "vertical", list(_PROFILES))


def _add_altitude(
    data: xr.Dataset, product: xr.Dataset, dim: str, species: list[str]
) -> xr.Dataset:
    """Add the altitude, and the profiles and labels that the product has along `dim`."""
    altitude = _convert_units(product, "altitude", "km")
    if altitude.dims != (dim,):
        raise ValueError(f"its `altitude` is on {altitude.dims}, not on `{dim}`.")
    if "units" not in product["altitude"].attrs and altitude.max() < 1:
        raise ValueError("its `altitude` has no `units`, and is too low for HARP's metres.")
    data = data.assign_coords(altitude=("altitude", altitude.values, {"units": "km"}))
    names = {"temperature": ("temperature", "K")}
    for name in species:
        names[name] = (_PROFILES[name], get_units(name)[0])
        names[f"{name}_sd"] = (f"{_PROFILES[name]}_uncertainty", get_units(name)[0])
    for package_name, (harp_name, unit) in names.items():
        if harp_name in product and product[harp_name].dims == (dim,):
            validity = product.get(f"{harp_name.removesuffix('_uncertainty')}_validity")
            values = mask_invalid(_convert_units(product, harp_name, unit), validity).values
            data[package_name] = ("altitude", values, {"units": unit})
    if "scene_type" in product:
        data.coords["scene_type"] = read_scene_type(product["scene_type"])
    for name in _LABELS:
        if name in product and (label := product[name]).dims in ((), (dim,)):
            data.coords[name] = (("altitude",)[: label.ndim], label.values, label.attrs)
    return data.isel(altitude=np.isfinite(altitude.values)).sortby("altitude")


def _get_required(product: xr.Dataset, name: str) -> xr.DataArray:
    if name not in product:
        raise ValueError(f"it has no `{name}`.")
    return product[name]


def _read_fractions(product: xr.Dataset, name: str) -> np.ndarray:
    variable = _get_required(product, name)
    if (unit := variable.attrs.get("units")) in ("%", "percent"):  # of one, or of the value?
        raise ValueError(f"its `{name}` is in {unit!r}, but must be a plain fraction.")
    return variable.transpose("time", "spectral").values


def _convert_units(product: xr.Dataset, name: str, unit: str) -> xr.DataArray:
    variable, factors = _get_required(product, name), _FACTORS[unit]
    given = str(variable.attrs.get("units", next(iter(factors)))).strip()
    if given not in factors:
        raise ValueError(f"its `{name}` is in {given!r}, and not in one of {list(factors)}.")
    return variable.astype(float) * factors[given]
