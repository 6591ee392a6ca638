"""Sensitivity of the posterior to the prior."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_stats.base import array_stats, dataarray_stats
from pymc import Model

from pymc_inverse.diagnostics import inputs
from pymc_inverse.diagnostics.approximation.error import approximation_error
from pymc_inverse.diagnostics.inputs import SAMPLE_DIMS, get_spaced_indices
from pymc_inverse.model.variables import select_free_variables
from pymc_inverse.runtime.validation import check_count

# The threshold of Kallioinen et al. (2024).
_SENSITIVITY_THRESHOLD = 0.05
_POWERS = (0.99, 1.01)
_SHIFT_COUNT = 4
_MAX_NULL_VALUES = 4  # of each variable, in the estimate of `noise`
_NOISE_FACTOR = 1.5


def prior_sensitivity(
    idata: xr.DataTree,
    var_names: str | Sequence[str] | None = None,
    *,
    priors: str | Sequence[str] | None = None,
    max_values: int = 64,
    model: Model | None = None,
) -> xr.DataTree:
    """Measure, by ArviZ's power scaling, the sensitivity to the prior and to the likelihood.

    The log prior of a large field varies so much between draws that power scaling reports a
    sensitivity from noise alone. So that level is measured too, with the weights permuted among the
    draws. Potentials count as likelihood. It takes one solve per draw.

    Parameters
    ----------
    idata : DataTree
        A result with draws of every free variable.
    var_names : str or list of str, optional
        The variables to report on.
    priors : str or list of str, optional
        The variables whose priors are scaled; by default all. In a hierarchical model, name the
        hyperparameters.
    max_values : int
        A larger variable is examined at about this many evenly spaced values.
    model : Model, optional
        By default, the model in context.

    Returns
    -------
    DataTree
        With each variable in the groups ``prior`` and ``likelihood`` (ArviZ's `psense`), ``noise``
        (the maximum of ``prior`` under permuted weights) and ``sensitive`` (whether
        ``prior > 0.05 + 1.5 * noise``; 0.05 is ArviZ's threshold).

    References
    ----------
    Kallioinen, Paananen, Bürkner and Vehtari (2024), "Detecting and diagnosing prior and likelihood
    sensitivity with power-scaling", Statistics and Computing 34.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     y = pm.Normal("y", pm.Normal("u"), 1, observed=4)
    ...     result = pmi.diagnostics.prior_sensitivity(pmi.sample(random_seed=0, quiet=True))
    >>> bool(result["sensitive"]["u"])
    True
    """
    check_count("max_values", max_values)
    problem = inputs.read_model(idata, model)
    draws = inputs.get_posterior(idata, min_draws=20)
    model = problem.model
    names = inputs.to_name_list(var_names) or inputs.list_user_variables(draws)
    if missing := [name for name in names if name not in draws]:
        raise ValueError(f"var_names has {missing}, but the result has only {list(draws)}.")
    scaled = model.free_RVs if priors is None else select_free_variables(model, priors)
    evaluate = problem.compile_log_factors([scaled, model.observed_RVs + model.potentials])
    log_factors = evaluate(problem.read_points(draws))
    log_prior, log_likelihood = log_factors.T.reshape(2, *(draws.sizes[dim] for dim in SAMPLE_DIMS))
    values = _thin_dims(draws[names], max_values)

    prior_weights = _compute_power_weights(log_prior)
    null_values = _thin_dims(values, _MAX_NULL_VALUES)
    # A cyclic shift keeps the weights' autocorrelation, but makes them independent of the values.
    shifts = (np.arange(_SHIFT_COUNT) + 1) * log_prior.size // (_SHIFT_COUNT + 1) + 1
    null_weights = [[np.roll(w, shift) for w in prior_weights] for shift in shifts]
    null_sensitivities = [_compute_sensitivity(null_values, w).max() for w in null_weights]
    prior = _compute_sensitivity(values, prior_weights)
    noise = xr.concat(null_sensitivities, "shift").max("shift")
    likelihood = _compute_sensitivity(values, _compute_power_weights(log_likelihood))
    groups = {"prior": prior, "likelihood": likelihood, "noise": noise}
    groups["sensitive"] = prior > _SENSITIVITY_THRESHOLD + _NOISE_FACTOR * noise
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs={"solves": len(log_factors)})} | groups)


def swap_prior(
    idata: xr.DataTree, new_model: Model, *, model: Model | None = None, **kwargs: Any
) -> xr.DataTree:
    """Reweight a posterior to another prior, and measure the change.

    This is `approximation_error` with the old posterior as an approximation to the new, so it also
    looks for mass that the old prior excluded, and has the same keywords and result. ``posterior``
    has the draws under the new prior, and ``mean_shift`` is old minus new.

    Parameters
    ----------
    idata : DataTree
        Draws of `model`.
    new_model : Model
        The same free variables and data, with other priors.
    model : Model, optional
        By default, the model in context.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> def build(sd):
    ...     with pm.Model() as model:
    ...         pm.Normal("y", pm.Normal("u", 0, sd), 1, observed=2)
    ...     return model
    >>> idata = pmi.sample(model=build(1), random_seed=0, quiet=True)
    >>> swapped = pmi.diagnostics.swap_prior(idata, build(2), model=build(1))
    >>> round(float(swapped.posterior["u"].mean()), 1)
    1.6
    """
    if new_model is None:  # None would select the model in context, which is the old one
        raise TypeError("new_model must be a PyMC model, not None.")
    old_model = inputs.get_model(model)
    return approximation_error(idata, approximate_model=old_model, model=new_model, **kwargs)


def _compute_power_weights(log_density: np.ndarray) -> list[np.ndarray]:
    if np.ptp(log_density) < 1e-9:  # a flat density has no tail to smooth
        return [np.ones(log_density.shape)] * 2
    labeled = xr.DataArray(log_density, dims=SAMPLE_DIMS)
    fits = (dataarray_stats.power_scale_lw(labeled, power, SAMPLE_DIMS) for power in _POWERS)
    return [np.exp(log_weights.values) for log_weights, _ in fits]


def _compute_sensitivity(values: xr.Dataset, weights: list[np.ndarray]) -> xr.Dataset:
    """Return `arviz.psense`, from weights that several calls share."""

    def apply_psense(x: np.ndarray) -> np.ndarray:
        lower, upper = (np.broadcast_to(w, x.shape) for w in weights)
        return array_stats.power_scale_sense(x, lower, upper, *_POWERS)

    with np.errstate(invalid="ignore"):  # a constant has no sensitivity
        return xr.apply_ufunc(
            apply_psense, values.astype(float), input_core_dims=[SAMPLE_DIMS], keep_attrs=False
        )


def _thin_dims(draws: xr.Dataset, count: int) -> xr.Dataset:
    """Thin each dim so that no variable keeps much more than `count` values."""
    sizes: dict[Any, int] = {}
    for array in draws.values():
        dims, remaining = sorted(array.dims[2:], key=array.sizes.__getitem__), float(count)
        for index, dim in enumerate(dims):
            length = min(array.sizes[dim], max(1, round(remaining ** (1 / (len(dims) - index)))))
            sizes[dim], remaining = min(length, sizes.get(dim, length)), remaining / length
    return draws.isel({dim: get_spaced_indices(draws.sizes[dim], n) for dim, n in sizes.items()})
