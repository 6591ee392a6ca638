"""The PyMC models of an occultation."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from pymc_inverse.ops import interpolation_matrix
from pymc_inverse.ozone.fitting.correction import check_undiluted
from pymc_inverse.ozone.fitting.fisher_scoring import Fit, WeightedSpectra, find_mode
from pymc_inverse.ozone.fitting.outliers import fit_occultation
from pymc_inverse.ozone.fitting.two_step import fit_line_densities
from pymc_inverse.ozone.likelihood.spectra import Spectra, transmission
from pymc_inverse.ozone.occultation import DIMS, get_refraction, get_scene_name, unpack_spectra
from pymc_inverse.ozone.optics import Optics, Options
from pymc_inverse.runtime.blas import limit_blas_threads

type Method = Literal["joint", "two_step"]

# A zero with this sd has a density of one, so a masked pixel adds nothing to the log density.
_NEUTRAL_SD = (2 * np.pi) ** -0.5
# The arrays that the deterministics read, with their dimensions.
_RECORDED = {
    "paths": ("altitude", "level"),
    "medians": ("species", "level"),
    "to_rays": ("altitude", "level"),
}


def model(occultation: xr.Dataset, method: Method = "joint", **options: Any) -> pm.Model:
    """Return the PyMC model of an occultation, to sample or to change.

    Parameters
    ----------
    occultation : Dataset
        `transmission` and `transmission_sd` on `altitude` (km) and `wavelength` (nm), in any
        order. NaN masks a pixel. It may also have `reference_transmission`,
        `transmission_validity` and `scene_type`, and `air` (cm⁻³), `temperature` (K) and
        `sensor_altitude` (km) on `altitude`.
    method : "joint" or "two_step"
        The likelihood of all spectra, or the Gaussian one of line densities fitted ray by ray.
    priors : dict of Prior, optional
        By species.
    cross_sections : dict of DataArray, optional
        By species, in the form of `cross_sections()`. They replace or add to those that ship.
    refraction : bool or "traced", optional
        Whether the rays bend. With True, `altitude` is that of the straight line along which the
        instrument looks; with "traced", that of the bent ray. By default it is the occultation's
        attribute or, without it, coordinate `refraction`, which `read_harp` and `simulate` set.
        With neither the rays are straight, and spectra that hold dilution raise an error.
    dilution : bool, optional
        Whether the spectra hold refractive dilution, which is then computed from the air and the
        geometry. By default refracted rays are tested for it.
    scintillation : bool, optional
        Whether to allow for spectrally correlated noise, whose size is estimated from the spectra.
        By default it is allowed for if the rays are refracted.
    bright_limb : bool
        Whether to accept an occultation whose `scene_type` is bright.
    mask_outliers : bool
        Whether to detect and mask outlying pixels, such as cosmic-ray hits and hot columns. True
        by default.
    resolution : float, optional
        The full width at half maximum of the instrument's Gaussian response, in nm. By default it
        is that of the cross-sections, which is 0.8 nm for those that ship.
    levels : array, optional
        The altitudes that hold the profiles, in km; by default 241 from 0 to 150.
    earth_radius : float
        In km.

    Returns
    -------
    Model
        Its `O3`, `NO2`, `NO3`, `aerosol` and `air` are on `altitude`, as are their integrals
        along the rays, such as `O3_line_density`. `densities` is on `species` and `level`.

    Examples
    --------
    >>> import pymc as pm
    >>> from pymc_inverse import ozone
    >>> occultation = ozone.simulate(altitude=[20, 30, 40], random_seed=0)
    >>> with ozone.model(occultation) as model:  # add a lidar's reading at 30 km
    ...     lidar = pm.Normal("lidar", model["O3"][1], 1e11, observed=2.5e12)
    """
    return Inversion(occultation, method, Options(**options)).build_model()


def check_method(method: str) -> None:
    """Raise if `method` is unknown."""
    if method not in ("joint", "two_step"):
        raise ValueError(f"`method` must be 'joint' or 'two_step', not {method!r}.")


class Inversion:
    """An occultation, checked, with all that its model is made from.

    `arrays` holds whatever can differ between occultations that share their `graph_key`.
    """

    def __init__(self, occultation: xr.Dataset, method: Method, options: Options) -> None:
        check_method(method)
        self.method = method
        data = self.unmasked_data = options.read_occultation(occultation)
        if get_scene_name(data) == "bright" and not options.bright_limb:
            raise ValueError(
                "The occultation's `scene_type` is bright: scattered sunlight makes its "
                "transmissions unreliable. Pass bright_limb=True to retrieve it anyway."
            )
        optics = Optics(data, options, data.get("temperature"))
        self.free = {f"{name}_log_ratio_white_": name for name, p in optics.priors.items() if p.sd}
        if not self.free:
            raise ValueError("Every prior has an `sd` of zero, so there is nothing to retrieve.")
        self.coords = {dim: data[dim].values for dim in DIMS}
        with limit_blas_threads():
            fit = fit_occultation(data, optics, options)
            if options.refraction is options.dilution is get_refraction(occultation) is None:
                check_undiluted(fit.data, options)
        self.data, self.is_outlier, self.joint_mode = fit.data, fit.is_outlier, fit.mode
        self.optics, self.correction = optics, correction = fit.optics, fit.correction
        self.arrays = {
            "paths": optics.paths,
            "medians": optics.medians,
            "to_rays": interpolation_matrix(optics.levels, self.coords["altitude"]).toarray(),
        }
        if optics.dilution_weights is not None:
            self.arrays["dilution_weights"] = optics.dilution_weights
        self.lines = None
        if method == "two_step":
            self.lines = fit_line_densities(fit)
            self.arrays |= {"roots": self.lines.roots, "whitened": self.lines.whitened}
            return
        measured, sd, reference = unpack_spectra(self.data)
        self.arrays |= {
            "fractions": optics.fractions,
            "sections": optics.sections,
            "measured": measured,
            "sd": np.where(np.isfinite(sd), sd, _NEUTRAL_SD),
            "reference": reference,
        }
        if correction is not None:
            self.arrays |= {
                "measured": np.where(np.isfinite(sd), measured - correction.errors.background, 0.0),
                "reference": correction.errors.gain,
                "column_matrix": correction.errors.column_map.matrix,
                "column_offset": correction.errors.column_map.offset,
            }
        if optics.response is not None:
            self.arrays |= {"sources": optics.response.sources, "weights": optics.response.weights}

    def build_fit(self, names: Sequence[str]) -> Fit:
        """Return the model in NumPy, with the free variables in the order of `names`."""
        species = [self.free[name] for name in names]
        if self.lines is not None:
            return Fit(self.optics, self.lines, species)
        data, gain = (self.arrays[key] / self.arrays["sd"] for key in ("measured", "reference"))
        column_map = None if self.correction is None else self.correction.errors.column_map
        return Fit(self.optics, WeightedSpectra(data, gain, column_map), species)

    def find_mode(self) -> dict[str, np.ndarray]:
        """Return the posterior mode as values of the model's free variables."""
        fit = self.build_fit(list(self.free))
        mode = find_mode(fit, self.joint_mode)
        return dict(zip(self.free, np.split(mode, fit.ends[:-1]), strict=True))

    def predict_spectra(self, densities: np.ndarray) -> np.ndarray:
        """Return the mean spectra given (species, level) profiles, with the fitted errors."""
        columns, correction = self.optics.compute_columns(densities), self.correction
        if correction is None:
            return self.data["reference_transmission"].values * self.optics.attenuate(columns)
        transmission = self.optics.attenuate(correction.errors.column_map.apply(columns))
        spectra = correction.errors.gain * transmission + correction.errors.background
        return np.where(self.data["transmission"].notnull(), spectra, np.nan)

    @property
    def graph_key(self) -> Hashable:
        """What decides the model's graph."""
        optics = self.optics
        priors = tuple((name, p.sd, p.length, p.spacing) for name, p in optics.priors.items())
        return tuple(self.arrays), priors, optics.levels.tobytes(), optics.owners.tobytes()

    def build_model(self, reusable: bool = False) -> pm.Model:
        """Build the model; if it is to be `reusable`, with all the arrays as `pm.Data`."""
        optics = self.optics
        coords = self.coords | {"level": optics.levels, "species": np.array(optics.species)}
        with pm.Model(coords=coords, model=None) as pymc_model:
            # Constants let NUTS fold the noise's logarithm away. But PyMC would also build them
            # into the function that records a draw, and compile it again for each occultation.
            tensors = {
                name: pm.Data(name, x, dims=_RECORDED.get(name))
                if reusable or name in _RECORDED
                else x
                for name, x in self.arrays.items()
            }
            ratios = [
                prior.add_log_ratio(name, optics.levels) for name, prior in optics.priors.items()
            ]
            densities = tensors["medians"] * pt.exp(pt.stack(ratios))
            densities = pm.Deterministic("densities", densities, dims=("species", "level"))
            profiles = densities @ tensors["to_rays"].T
            lines = (densities * optics.scales[:, None]) @ tensors["paths"].T
            for index, name in enumerate(optics.species):
                pm.Deterministic(name, profiles[index], dims="altitude")
                pm.Deterministic(f"{name}_line_density", lines[index], dims="altitude")
            if self.lines is None:
                self._observe_spectra(densities, tensors)
            else:
                pymc_model.add_coord("component", np.arange(len(optics.membership)))
                columns = self._append_dilution(lines.T, densities, tensors)
                mean = (tensors["roots"] * columns[:, None]).sum(axis=-1)
                dims = ("altitude", "component")
                pm.Normal("whitened_line_density", mean, observed=tensors["whitened"], dims=dims)
        return pymc_model

    def _append_dilution(self, columns: Any, densities: Any, tensors: dict[str, Any]) -> Any:
        if "dilution_weights" not in tensors:
            return columns
        depth = tensors["dilution_weights"] @ densities[self.optics.air_index]
        return pt.concatenate([columns, depth[:, None]], axis=1)

    def _observe_spectra(self, densities: Any, tensors: dict[str, Any]) -> None:
        membership = self.optics.membership[
            : len(self.optics.species), : len(self.optics.fractions)
        ]
        absorbers = (membership.T @ densities) * tensors["fractions"]
        response = self.optics.response
        if response is not None:
            response = response._replace(sources=tensors["sources"], weights=tensors["weights"])
        columns = self._append_dilution(tensors["paths"] @ absorbers.T, densities, tensors)
        if self.correction is not None:
            columns = tensors["column_offset"] + (tensors["column_matrix"] * columns[:, None]).sum(
                -1
            )
        mean = transmission(columns, tensors["sections"], tensors["reference"], response)
        observed, is_masked = tensors["measured"], self.data["transmission"].isnull().values
        if isinstance(observed, np.ndarray) and is_masked.any():
            # PyMC evaluates this graph to the zeros, but records it as a masked array.
            observed = pt.constant(observed)[is_masked.nonzero()].set(0.0)
        Spectra("transmission", mean, tensors["sd"], observed=observed, dims=DIMS)
