"""`retrieve`: profiles from one occultation."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.util import get_random_generator

from pymc_inverse import sample
from pymc_inverse.ozone.models import Inversion, Method
from pymc_inverse.ozone.optics import Options
from pymc_inverse.ozone.results import annotate_result, collect_warnings
from pymc_inverse.ozone.sampler import tune_sampler
from pymc_inverse.ozone.target_ess import (
    estimate_draw_count,
    sample_until_target_ess,
    sample_with_thinned_densities,
)
from pymc_inverse.runtime.validation import check_allocation, check_count, check_positive

_FIRST_DRAWS, _DEFAULT_ESS = 500, 400
_VALUES_IN_A_DRAW = 2000  # about, at full size
# With any other keyword, the occultation's own model goes to `pmi.sample`.
_COMPILED_MODEL_KEYWORDS = {"chains", "cores", "progressbar", "quiet", "tune", "target_accept"}


def retrieve(
    occultation: xr.Dataset,
    method: Method = "joint",
    *,
    draws: int | None = None,
    ess: float | None = None,
    chains: int = 4,
    cores: int | None = None,
    step: Any = None,
    model: pm.Model | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    **options: Any,
) -> xr.DataTree:
    """Retrieve the profiles of O3, NO2, NO3, aerosol and air from a stellar occultation.

    Parameters
    ----------
    occultation : Dataset
        As in `model`.
    method : "joint" or "two_step"
        "joint" samples the posterior given all spectra. "two_step" fits each ray's line densities,
        and samples the profiles given those and their covariance.
    draws : int, optional
        For each chain. By default as many as give a bulk ESS of 400, or 500 with `step` or
        `model`.
    ess : float, optional
        Continue beyond `draws` until every value of every profile has this bulk ESS, and an R-hat
        of at most 1 + 16 / `ess`. Not with `step` or `model`.
    chains, cores, random_seed, progressbar
        As in `pm.sample`.
    step : step class, callable or step, optional
        Such as ``pmi.SCAM`` or ``functools.partial(pmi.PCN, beta=0.2)``; it is called within the
        model. By default the chains are `HilbertHMC`, which for many pixels moves on binned
        spectra and has each move accepted or rejected by all of them.
    model : Model, optional
        What `model` returned for this occultation and these options, after your changes.
    **options
        Those of `model`; the others are passed to `pmi.sample`.

    Returns
    -------
    DataTree
        `posterior` has the profiles and line densities on increasing `altitude`. `summary` has
        each profile's mean, sd, 90% interval, ESS and R-hat, and each ray's reduced chi-square.
        `occultation` has the input as it was used, and the `predicted` spectra. For two steps,
        `spectral_fit` has the first one's results. Save it all with ``to_netcdf``.

    References
    ----------
    Haario, Laine, Lehtinen, Saksman and Tamminen (2004), "Markov chain Monte Carlo methods for high
    dimensional inversion in remote sensing", Journal of the Royal Statistical Society B 66.

    Examples
    --------
    >>> from pymc_inverse import ozone
    >>> occultation = ozone.simulate(altitude=[20, 30, 40, 50], random_seed=0)
    >>> result = ozone.retrieve(occultation, cores=1, random_seed=0, quiet=True)
    >>> result.posterior["O3"].attrs["units"]
    'cm-3'
    """
    inversion = Inversion(occultation, method, Options.pop_from(options))
    check_run(draws, ess, chains, cores)
    _check_keywords(options)
    options |= {"chains": chains, "cores": cores, "progressbar": progressbar}
    result = sample_inversion(inversion, draws, ess, step, model, random_seed, **options)
    for message in collect_warnings(result):
        warnings.warn(message, stacklevel=2)
    return result


def check_run(draws: int | None, ess: float | None, chains: int, cores: int | None) -> None:
    """Raise on invalid sampling options, before anything is compiled."""
    check_count("draws", draws, minimum=4)  # the minimum for an ESS
    check_positive("ess", ess)
    check_count("chains", chains)
    check_count("cores", cores)
    check_allocation(
        "The draws", _VALUES_IN_A_DRAW * max(chains * (draws or _FIRST_DRAWS), ess or 0)
    )


def _check_keywords(keywords: dict[str, Any]) -> None:
    """Raise on a misspelled option, which PyMC would take for a keyword of some step."""
    known = {*inspect.signature(pm.sample).parameters, "checkpoint", "target_accept", "nuts"}
    if unknown := [name for name in keywords if name not in known]:
        raise TypeError(
            f"{unknown[0]!r} is neither a keyword of `pmi.sample` nor one of the options "
            f"{list(Options.__dataclass_fields__)}."
        )
    check_count("tune", keywords.get("tune"), minimum=0)
    check_positive("target_accept", keywords.get("target_accept"), maximum=0.999)


def sample_inversion(
    inversion: Inversion,
    draws: int | None,
    ess: float | None,
    step: Any,
    model: pm.Model | None,
    random_seed: Any,
    var_names: list[str] | None = None,
    **options: Any,
) -> xr.DataTree:
    """Sample an occultation that has been checked, and describe the result."""
    if model is None and not callable(step):
        first = step[0] if isinstance(step, list | tuple) else step
        model = getattr(first, "model", None)
    select_var_names = partial(_select_var_names, inversion, var_names)
    # PyMC's checks would spend seconds on the white noise; the summary has those of the profiles.
    options["compute_convergence_checks"] = False
    is_supported = options.keys() - {"compute_convergence_checks"} <= _COMPILED_MODEL_KEYWORDS
    if step is None and model is None and is_supported:
        target_ess = _DEFAULT_ESS if ess is None and draws is None else ess
        if draws is None:
            draws = min(estimate_draw_count(ess or _DEFAULT_ESS, options["chains"]), _FIRST_DRAWS)
        rng = get_random_generator(random_seed)
        tuning_options = options.pop("tune", None), options.pop("target_accept", None)
        method, model, step, tune = tune_sampler(inversion, *tuning_options, rng)
        options |= {
            "model": model,
            "step": step,
            "tune": tune,
            "var_names": select_var_names(model),
        }
        sample_batch: Callable[..., xr.DataTree] = partial(sample, **options)
        if "densities" not in (var_names or ()):
            sample_batch = partial(sample_with_thinned_densities, sample_batch)
        result, convergence = sample_until_target_ess(
            sample_batch, draws, target_ess, inversion, rng
        )
        result.posterior.attrs["method"] = method
    elif ess is not None:
        raise ValueError("`ess` works only with the default sampler and model. Give `draws`.")
    else:
        model, convergence = (
            inversion.build_model() if model is None else _validate_model(model, inversion),
            None,
        )
        options |= {"var_names": select_var_names(model), "random_seed": random_seed}
        options.setdefault("initvals", _find_initial_values(inversion, model))
        with model:
            result = sample(
                draws or _FIRST_DRAWS, step=step() if callable(step) else step, **options
            )
    result = annotate_result(result, inversion, convergence)
    if "densities" not in (var_names or ()):
        posterior = result["posterior"].to_dataset()
        result["posterior"] = posterior[[name for name in posterior if name != "densities"]]
    return result


def _select_var_names(
    inversion: Inversion, var_names: list[str] | None, model: pm.Model
) -> list[str]:
    """Return the variables to keep, with the densities that the fit is made from."""
    internal = [f"{name}_log_ratio" for name in inversion.optics.species]
    names = var_names or [x.name for x in model.unobserved_RVs if x.name not in internal]
    return list(dict.fromkeys([*names, *["densities"] * ("densities" in model)]))


def _validate_model(model: pm.Model, inversion: Inversion) -> pm.Model:
    if not np.array_equal(model.coords.get("altitude", ()), inversion.coords["altitude"]):
        raise ValueError("The model's `altitude` is not the occultation's; it is of another one.")
    if len(model.coords.get("level", inversion.optics.levels)) != len(inversion.optics.levels):
        raise ValueError("The model has other `levels`. Give `retrieve` the model's options too.")
    return model


def _find_initial_values(inversion: Inversion, model: pm.Model) -> dict[str, np.ndarray]:
    """Return initial values, at the posterior mode, which shorten each chain's burn-in."""
    shapes = {rv.name: rv.type.shape for rv in model.free_RVs}
    return {name: x for name, x in inversion.find_mode().items() if shapes.get(name) == x.shape}
