"""Checks an occultation, and converts it to the one form that the models read."""

import warnings

import numpy as np
import xarray as xr

from pymc_inverse.ozone.physics.geometry import Refraction, read_altitudes, read_refraction

DIMS = ("altitude", "wavelength")
# In the order of HARP's codes.
SCENE_TYPES = ("dark", "bright", "twilight", "straylight", "twilight_straylight")
_PROFILES = ("air", "temperature")
_OPTIONAL = (*_PROFILES, "reference_transmission", "transmission_validity", "sensor_altitude")
_MAX_SENSOR_ALTITUDE = 50_000.0  # above a geostationary orbit; any orbit in metres exceeds it
_UNITS = {"altitude": "km", "wavelength": "nm", "air": "cm-3", "temperature": "K"}


def read_occultation(
    occultation: xr.Dataset, top: float, band: tuple[float, float], refraction: Refraction | None
) -> xr.Dataset:
    """Return the rays below `top` and the pixels in `band`, in increasing order.

    All three spectra are on both dimensions. A pixel that cannot be used has a NaN transmission.
    The attribute `refraction` is the one given or, failing that, the occultation's own, and
    `has_reference` says whether it had a `reference_transmission`.
    """
    _check_layout(occultation)
    selected = _select_in_range(occultation, top, band)
    measured = mask_invalid(selected["transmission"], selected.get("transmission_validity"))
    measured = measured.transpose(*DIMS)
    data, sd, reference = (
        np.array(xr.DataArray(x).broadcast_like(measured).transpose(*DIMS), dtype=float)
        for x in (
            measured,
            selected["transmission_sd"],
            selected.get("reference_transmission", 1.0),
        )
    )
    is_usable = np.isfinite(data) & np.isfinite(sd) & np.isfinite(reference)
    coords = {dim: selected[dim].values.astype(float) for dim in DIMS}
    for name, rule, is_invalid in [
        ("transmission_sd", "must be positive", is_usable & (sd <= 0)),
        ("reference_transmission", "cannot be negative", is_usable & (reference < 0)),
    ]:
        if is_invalid.any():
            ray, pixel = np.argwhere(is_invalid)[0]
            raise ValueError(
                f"`{name}` {rule}, but {is_invalid.sum()} of its values violate that, the first at "
                f"{coords['altitude'][ray]:g} km and {coords['wavelength'][pixel]:g} nm. To mask a "
                "pixel, make its transmission NaN."
            )
    if not is_usable.any():
        raise ValueError(
            "Every pixel is masked: `transmission` or its sd is NaN throughout, or "
            "`transmission_validity` is not zero."
        )
    if np.mean((data > 2 * reference + 5 * sd)[is_usable]) > 0.25:
        raise ValueError(
            f"`transmission` has a median of {np.median(data[is_usable]):.3g}, far above its "
            "reference. It must be a fraction between 0 and 1, not a percentage or a count."
        )
    spectra = {
        "transmission": np.where(is_usable, data, np.nan),
        "transmission_sd": sd,
        "reference_transmission": reference,
    }
    checked = xr.Dataset({name: (DIMS, x) for name, x in spectra.items()}, coords)
    for name in _PROFILES:
        if name in selected.variables and np.isfinite(selected[name]).any():
            checked[name] = ("altitude", selected[name].values.astype(float))
    for key, variable in checked.variables.items():
        variable.attrs["units"] = _UNITS.get(str(key), "1")
    labels = {  # such as the time and location
        name: x.variable
        for name, x in selected.coords.items()
        if name not in checked.variables and x.dims in ((), ("altitude",))
    }
    if "scene_type" in selected.variables:
        labels["scene_type"] = read_scene_type(selected["scene_type"])
    if "sensor_altitude" in selected.variables and selected["sensor_altitude"].notnull().any():
        labels["sensor_altitude"] = _read_sensor_altitude(selected["sensor_altitude"], top)
    labels.pop("refraction", None)
    refraction = get_refraction(occultation) if refraction is None else refraction
    checked = checked.assign_coords(labels)
    checked.attrs["has_reference"] = int("reference_transmission" in selected.variables)
    return assign_refraction(checked, refraction or False)


def get_refraction(occultation: xr.Dataset) -> Refraction | None:
    """Return the attribute `refraction` or, without it, the variable; None if there is neither."""
    if "refraction" in occultation.attrs:
        return read_refraction(occultation.attrs["refraction"])
    if "refraction" in occultation.variables:
        values = np.unique(occultation["refraction"]).tolist()
        return read_refraction(values[0] if len(values) == 1 else values)
    return None


def assign_refraction(occultation: xr.Dataset, refraction: Refraction) -> xr.Dataset:
    """Set the attribute `refraction`, and for refracted rays a coordinate with the same value.

    Many xarray operations drop attributes, but keep scalar coordinates.
    """
    value = refraction if refraction == "traced" else int(refraction)  # netCDF has no booleans
    coords = {"refraction": value} if refraction else {}
    return occultation.assign_coords(coords).assign_attrs(refraction=value)


def unpack_spectra(occultation: xr.Dataset) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the transmission, its sd and its reference; 0, infinity and 0 at a masked pixel."""
    is_used = occultation["transmission"].notnull().values
    return (
        np.where(is_used, occultation["transmission"].values, 0.0),
        np.where(is_used, occultation["transmission_sd"].values, np.inf),
        np.where(is_used, occultation["reference_transmission"].values, 0.0),
    )


def read_scene_type(scene_type: xr.DataArray | str | int) -> xr.Variable:
    """Return a name or a code of `SCENE_TYPES` as a scalar code, with the CF flag attributes."""
    values = np.unique(scene_type).tolist()
    codes = {name: code for code, name in enumerate(SCENE_TYPES)}
    code = codes.get(values[0], values[0]) if len(values) == 1 else None
    if code is None or code not in codes.values():
        raise ValueError(
            f"`scene_type` must be a single one of {SCENE_TYPES}, or its index, but it is {values}."
        )
    attrs = {
        "flag_values": np.arange(len(SCENE_TYPES), dtype=np.int8),
        "flag_meanings": " ".join(SCENE_TYPES),
    }
    return xr.Variable((), np.int8(code), attrs)


def get_scene_name(occultation: xr.Dataset) -> str:
    """Return the name of the `scene_type` of a checked occultation; without one, "dark"."""
    return SCENE_TYPES[int(occultation.get("scene_type", 0))]


def mask_invalid(values: xr.DataArray, validity: xr.DataArray | None) -> xr.DataArray:
    """Return `values` with NaN wherever `validity` is not zero."""
    return values if validity is None else values.where(validity == 0)


def _read_sensor_altitude(sensor_altitude: xr.DataArray, top: float) -> xr.Variable:
    """Return the sensor's altitude, with the mean of the other rays' in place of NaN."""
    values = sensor_altitude.fillna(sensor_altitude.mean()).astype(float)
    if not ((values > top) & (values < _MAX_SENSOR_ALTITUDE)).all():
        raise ValueError(
            f"`sensor_altitude` must be in km, between the top level of {top:g} and "
            f"{_MAX_SENSOR_ALTITUDE:g}, but it runs from {values.min():g} to {values.max():g}."
        )
    return xr.Variable(values.dims, values.values, {"units": "km"})


def _check_layout(occultation: xr.Dataset) -> None:
    if not isinstance(occultation, xr.Dataset):
        raise TypeError(
            f"The occultation must be an xarray Dataset, not {type(occultation).__name__}. "
            "`ozone.read_harp` makes one from a file."
        )
    names = list(map(str, occultation.variables))
    for name in ("transmission", "transmission_sd", *DIMS):
        if name not in names:
            raise ValueError(f"The occultation has no `{name}`; it has {names}.")
    for name in ("transmission", "transmission_sd", *DIMS, *_OPTIONAL):
        kinds = "fiub" if name == "transmission_validity" else "fiu"
        if name in names and occultation[name].dtype.kind not in kinds:
            raise ValueError(f"`{name}` must hold real numbers, not {occultation[name].dtype}.")
    for name in names:
        is_known = name.lower() in (*_OPTIONAL, "scene_type")
        if is_known and name.lower() not in names:
            raise ValueError(f"The occultation has `{name}`. Rename it to `{name.lower()}`.")
    allowed: dict[str, list[tuple[str, ...]]] = {"transmission": [DIMS, DIMS[::-1]]}
    allowed |= {name: [("altitude",)] for name in _PROFILES}
    allowed["sensor_altitude"] = [("altitude",), ()]
    for name in ("transmission_sd", "reference_transmission", "transmission_validity"):
        allowed[name] = [DIMS, DIMS[::-1], DIMS[:1], DIMS[1:], ()]
    for name, layouts in allowed.items():
        if name in names and occultation[name].dims not in layouts:
            raise ValueError(f"`{name}` is on {occultation[name].dims}, but needs {layouts[0]}.")


def _select_in_range(occultation: xr.Dataset, top: float, band: tuple[float, float]) -> xr.Dataset:
    altitude, wavelength = (occultation[dim].values.astype(float) for dim in DIMS)
    if np.isfinite(altitude).any():
        read_altitudes(altitude[np.isfinite(altitude)])
    rays = np.flatnonzero(altitude < top)
    if not len(rays):
        raise ValueError(f"No ray has an `altitude` below the top level, {top:g} km.")
    if len(np.unique(altitude[rays])) < len(rays):
        values, counts = np.unique(altitude[rays], return_counts=True)
        raise ValueError(
            f"`altitude` has {values[counts.argmax()]:g} km more than once. Keep one of those "
            "rays, or average them."
        )
    # The tolerance admits a table's end that was rounded to single precision.
    pixels = np.flatnonzero((wavelength > band[0] - 1e-3) & (wavelength < band[1] + 1e-3))
    band_description = f"the {band[0]:g} to {band[1]:g} nm that all the cross-sections cover"
    if not len(pixels):
        raise ValueError(
            f"No `wavelength` lies within {band_description}. It must be in nanometres (nm)."
        )
    if outside_count := np.isfinite(wavelength).sum() - len(pixels):
        warnings.warn(
            f"{outside_count} wavelengths lie outside {band_description}, and are dropped.",
            stacklevel=2,
        )
    return occultation.isel(
        altitude=rays[np.argsort(altitude[rays])],
        wavelength=pixels[np.argsort(wavelength[pixels], kind="stable")],
    )
