"""Simulated occultations, for trials and for tests."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from pymc.util import get_random_generator

from pymc_inverse.ozone.fitting.correction import select_components
from pymc_inverse.ozone.fitting.correlated_noise import BACKGROUND, CorrelatedNoise
from pymc_inverse.ozone.fitting.dilution import compute_dilution
from pymc_inverse.ozone.occultation import DIMS, get_scene_name
from pymc_inverse.ozone.optics import Optics, Options
from pymc_inverse.ozone.physics.geometry import read_vector
from pymc_inverse.ozone.physics.priors import Prior, interpolate_profile, read_priors
from pymc_inverse.ozone.physics.tables import get_units, standard_atmosphere
from pymc_inverse.runtime.validation import as_float_array, check_allocation

_FINE_LEVELS = np.linspace(0.0, 150.0, 1501)
# The sd of the background that remains, as a multiple of the typical one in a retrieval's prior.
_BACKGROUND_SCALES = {
    "bright": 10.0,
    "twilight": 1.0,
    "straylight": 1.0,
    "twilight_straylight": 2.0,
}


def simulate(
    atmosphere: xr.Dataset | Literal["prior"] | None = None,
    *,
    altitude: ArrayLike | None = None,
    wavelength: ArrayLike | None = None,
    noise: ArrayLike = 0.01,
    reference_transmission: ArrayLike | None = None,
    dilution: bool = False,
    scintillation: bool = False,
    scene_type: str | None = None,
    invalid_fraction: float = 0.0,
    random_seed: Any = None,
    **options: Any,
) -> xr.Dataset:
    """Simulate an occultation, on levels 0.1 km apart: finer than those of a retrieval.

    Parameters
    ----------
    atmosphere : Dataset or "prior", optional
        Any of the variables of `standard_atmosphere`, which supplies the others and extends them
        beyond their ends. "prior" draws every species from the retrieval's prior.
    altitude : array, optional
        The tangent altitudes in km; by default 70 from 10 to 100.
    wavelength : array, optional
        In nm; by default 1,416 from 248 to 690.
    noise : float or array
        The sd of the transmission; it broadcasts to (altitude, wavelength). A bright star gives
        about 0.01 and a dim one 0.1.
    reference_transmission : float or array, optional
        A known factor on the transmission, which the result holds too; it broadcasts likewise.
    dilution : bool
        Add refractive dilution and chromatic refraction, as seen from 800 km. The factor at 500 nm
        is in `true_dilution`.
    scintillation : bool
        Add a flat factor and spectrally correlated noise to each ray. With this or `dilution`,
        `refraction` is "traced" by default.
    scene_type : str, optional
        "dark", "bright", "twilight", "straylight" or "twilight_straylight". All but the first add
        a smooth background, with an sd of 0.1, 0.01, 0.01 and 0.02.
    invalid_fraction : float
        The probability that a pixel is corrupted by a spike, and flagged in
        `transmission_validity`.
    random_seed
        As in `pm.sample`.
    **options
        As in `model`.

    Returns
    -------
    Dataset
        An input for `retrieve`, with the truth at the rays in `true_O3`, `true_O3_line_density`
        and so on. It has the true `temperature`, but no `air`, which is then retrieved.

    Examples
    --------
    >>> from pymc_inverse import ozone
    >>> ozone.simulate("prior", noise=0.05, random_seed=1).transmission.shape
    (70, 1416)
    """
    rng = get_random_generator(random_seed)
    options.setdefault("levels", _FINE_LEVELS)
    if dilution or scintillation:
        options.setdefault("refraction", "traced")
    parsed_options = Options(dilution=bool(dilution), scintillation=bool(scintillation), **options)
    if not 0 <= invalid_fraction < 1:
        raise ValueError(f"`invalid_fraction` must be in [0, 1), not {invalid_fraction!r}.")
    coords = {
        "altitude": np.linspace(10, 100, 70) if altitude is None else altitude,
        "wavelength": np.linspace(248, 690, 1416) if wavelength is None else wavelength,
    }
    coords = {dim: read_vector(x, f"`{dim}`") for dim, x in coords.items()}
    ray_count, pixel_count = shape = tuple(np.size(x) for x in coords.values())
    check_allocation("The spectra", 8 * ray_count * pixel_count)
    variables = {
        "transmission": np.zeros(shape),
        "transmission_sd": _broadcast_argument(noise, "`noise`", shape),
    }
    if reference_transmission is not None:
        variables["reference_transmission"] = _broadcast_argument(
            reference_transmission, "`reference_transmission`", shape
        )
    data = xr.Dataset({name: (DIMS, x) for name, x in variables.items()}, coords)
    data = parsed_options.read_occultation(
        data if scene_type is None else data.assign(scene_type=scene_type)
    )

    truth = _build_truth(atmosphere, parsed_options, rng)
    fixed_priors = {name: Prior(truth[name]) for name in parsed_options.tables}
    optics = Optics(data, replace(parsed_options, priors=fixed_priors), truth["temperature"])
    clear = data["reference_transmission"].values * optics.compute_transmission(optics.medians)
    if components := select_components(data, parsed_options):
        refraction = compute_dilution(data, optics, optics.medians)
        if dilution:
            clear *= np.exp(refraction.log_reference)
            data["true_dilution"] = ("altitude", refraction.factor, {"units": "1"})
        errors = CorrelatedNoise.build_typical(refraction, data["wavelength"].values, components)
        values = errors.draw(rng)
        values[BACKGROUND] *= _BACKGROUND_SCALES.get(get_scene_name(data), 0.0)
        log_factor = values[:BACKGROUND].sum(axis=0) if scintillation else 0.0
        clear = clear * np.exp(log_factor) + values[BACKGROUND]
    data["transmission"].values = rng.normal(clear, data["transmission_sd"].values)
    if invalid_fraction:
        is_invalid = rng.random(clear.shape) < invalid_fraction
        data["transmission"].values += is_invalid * rng.exponential(1.0, clear.shape)
        data["transmission_validity"] = (DIMS, is_invalid.astype(np.int8))
    if not data.attrs.pop("has_reference") and (dilution or scintillation):
        data = data.drop_vars("reference_transmission")  # as in a Level 1 file
    at_rays = truth.interp(altitude=data["altitude"])
    data["temperature"] = at_rays["temperature"].assign_attrs(units="K")
    for name, density, scale in zip(optics.species, optics.medians, optics.scales, strict=True):
        unit, line_unit = get_units(name)
        data[f"true_{name}"] = at_rays[name].assign_attrs(units=unit)
        line = scale * optics.paths @ density
        data[f"true_{name}_line_density"] = ("altitude", line, {"units": line_unit})
    return data.assign_attrs(source="simulated by pymc-inverse")


def _broadcast_argument(values: ArrayLike, name: str, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.broadcast_to(as_float_array(name, values), shape)
    except ValueError:
        raise ValueError(
            f"{name} has shape {np.shape(values)}, but must be numbers that broadcast to the "
            f"{shape} of (altitude, wavelength)."
        ) from None


def _build_truth(atmosphere: Any, options: Options, rng: np.random.Generator) -> xr.Dataset:
    """Return every species and the temperature, at the levels."""
    standard = standard_atmosphere(options.grid)
    priors = read_priors(options.priors, list(options.tables), None)
    profiles = {name: prior.median for name, prior in priors.items()} | {"temperature": None}
    is_drawn = isinstance(atmosphere, str) and atmosphere == "prior"
    if isinstance(atmosphere, xr.Dataset):
        if unknown := [name for name in atmosphere.data_vars if name not in profiles]:
            raise ValueError(f"`atmosphere` has {unknown}, but takes only {list(profiles)}.")
        if not len(atmosphere):
            raise ValueError(f"`atmosphere` has no variables; it takes any of {list(profiles)}.")
        profiles |= {str(name): profile for name, profile in atmosphere.data_vars.items()}
    elif not (atmosphere is None or is_drawn):
        raise TypeError(f"`atmosphere` must be a Dataset, 'prior' or None, not {atmosphere!r}.")
    values = {
        name: interpolate_profile(name, profile, standard) for name, profile in profiles.items()
    }
    for name, prior in priors.items():
        if is_drawn and prior.sd:
            white = rng.standard_normal(len(options.grid))
            values[name] = values[name] * np.exp(
                replace(prior, spacing=0.0).compute_root(options.grid) @ white
            )
    return xr.Dataset({name: ("altitude", x) for name, x in values.items()}, standard.coords)
