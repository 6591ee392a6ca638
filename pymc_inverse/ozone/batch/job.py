"""The work on each occultation of a batch, in a form that can be sent to another process."""

import gc
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
import xarray as xr

from pymc_inverse.ozone.batch.store import compute_fingerprint
from pymc_inverse.ozone.fitting.correction import select_components
from pymc_inverse.ozone.harp import read_harp
from pymc_inverse.ozone.models import Inversion, Method
from pymc_inverse.ozone.optics import Options
from pymc_inverse.ozone.physics.priors import Prior, read_priors
from pymc_inverse.ozone.results import collect_warnings
from pymc_inverse.ozone.retrieval import sample_inversion
from pymc_inverse.ozone.target_ess import estimate_draw_count
from pymc_inverse.runtime.blas import limit_blas_threads

type Source = xr.Dataset | str | os.PathLike[str] | Callable[[], xr.Dataset]


@dataclass(frozen=True)
class Job:
    """How to retrieve each occultation."""

    method: Method
    options: Options
    ess: float
    draws: int | None
    chains: int
    step: Any
    keep_draws: bool
    # Whether the results join those of a format 1 directory, whose model had no correction.
    is_uncorrected: bool = False

    def get_settings(self) -> dict[str, Any]:
        """Return everything that determines the results, as serializable values.

        `bright_limb` only decides whether an occultation is accepted, so it may change in a retry.
        """
        options = self.options
        tables = {name: _fingerprint_array(table) for name, table in options.tables.items()}
        priors = read_priors(options.priors, list(tables), None)
        return {
            "method": self.method,
            "ess": float(self.ess),
            "draws": self.draws and int(self.draws),
            "chains": int(self.chains),
            "step": _describe_step(self.step),
            "keep_draws": bool(self.keep_draws),
            "priors": {name: _serialize_prior(prior) for name, prior in priors.items()},
            "cross_sections": tables,
            "refraction": options.refraction,
            "resolution": options.resolution and float(options.resolution),
            "levels": compute_fingerprint(options.grid),
            "earth_radius": float(options.earth_radius),
            "dilution": options.dilution,
            "scintillation": options.scintillation,
            "mask_outliers": bool(options.mask_outliers),
        }

    def read_occultation(self, source: Source) -> xr.Dataset:
        """Return an occultation as it is to be used."""
        return self.options.read_occultation(_load_occultation(source))

    def needs_new_directory(self, data: xr.Dataset) -> bool:
        """Return whether `data` need a correction that the directory's results do not have."""
        return self.is_uncorrected and bool(select_components(data, self.options))

    def retrieve(self, name: str, source: Source, seed: int) -> xr.DataTree:
        """Return an occultation's summary, its outliers and, with `keep_draws`, its draws."""
        occultation = _load_occultation(source)
        if self.is_uncorrected and self.needs_new_directory(self.read_occultation(occultation)):
            raise ValueError(
                "The directory has format 1, whose model has no dilution, scintillation or "
                "background, and this occultation needs them. Give a new path; or, to continue "
                "with that model, drop any `scene_type` and pass dilution=False and "
                "scintillation=False."
            )
        inversion = Inversion(occultation, self.method, self.options)
        identity = self.compute_identity(inversion.unmasked_data)
        # From the data, so that neither the order nor the workers change a result.
        rng = np.random.default_rng([seed, int(identity, 16)])
        draws = self.draws or estimate_draw_count(self.ess, self.chains)
        target_ess = self.ess if self.step is None else None
        options = {"chains": self.chains, "cores": 1, "quiet": True}
        profiles = list(inversion.free.values())
        with limit_blas_threads():
            result = sample_inversion(
                inversion, draws, target_ess, self.step, None, rng, profiles, **options
            )
        summary, messages = result["summary"].to_dataset(), collect_warnings(result)
        min_ess = np.min([summary[f"{species}_ess"] for species in profiles])
        if min_ess < self.ess:
            messages.append(f"The minimum ESS is {min_ess:.0f}, below {self.ess:g}.")
        summary = summary.assign(
            least_ess=min_ess, draws=result.posterior.sizes["draw"], warning=" ".join(messages)
        )
        groups = {"/": xr.Dataset(attrs=result.attrs)}
        groups["summary"] = summary.assign_attrs(occultation=name, data=identity)
        groups["occultation"] = result["occultation"].to_dataset()[["outlier"]]
        if self.keep_draws:
            groups["posterior"] = result["posterior"].to_dataset()
        return xr.DataTree.from_dict(groups)

    def try_retrieve(self, name: str, source: Source, seed: int) -> xr.DataTree | str:
        """Return the result, or the error message."""
        try:
            return self.retrieve(name, source, seed)
        except Exception as error:
            return format_error(error)

    def compute_identity(self, data: xr.Dataset) -> str:
        """Return the fingerprint of an occultation from `read_occultation`."""
        arrays = [data[name].values for name in ("altitude", "wavelength", *data.data_vars)]
        if self.options.refraction is None and data.attrs["refraction"]:  # else it is a setting
            arrays.append(np.array(data.attrs["refraction"] == "traced"))
        if not self.is_uncorrected and select_components(data, self.options):
            arrays += [data.get(name, 0) for name in ("sensor_altitude", "scene_type")]
            arrays.append(data.attrs["has_reference"])
        return compute_fingerprint(*arrays)


def try_retrieve_pickled(work: bytes) -> xr.DataTree | str:
    """Run `Job.try_retrieve` in a worker. Cloudpickle allows local functions in `work`."""
    gc.collect()  # a DataTree is a cycle, so the draws of earlier occultations would accumulate
    job, *arguments = cloudpickle.loads(work)
    try:
        return job.try_retrieve(*arguments)  # type: ignore[no-any-return]
    except SystemExit as error:  # the executor would raise it in the calling process
        return format_error(error)


def format_error(error: BaseException) -> str:
    """Describe an error."""
    return f"{type(error).__name__}: {error}"


def _load_occultation(source: Source) -> xr.Dataset:
    if isinstance(source, str | os.PathLike):
        return read_harp(source)
    return source() if callable(source) else source


def _fingerprint_array(array: xr.DataArray) -> str:
    return compute_fingerprint(array.values, *(array[dim].values for dim in array.dims))


def _serialize_prior(prior: Prior) -> list[Any]:
    median = None if prior.median is None else _fingerprint_array(prior.median)
    return [
        median,
        *(x if x is None else float(x) for x in (prior.sd, prior.length, prior.spacing)),
    ]


def _describe_step(step: Any) -> str | None:
    if isinstance(step, partial):
        return f"{_describe_step(step.func)}{step.args}{sorted(step.keywords.items())}"
    return step and str(getattr(step, "__qualname__", type(step).__qualname__))
