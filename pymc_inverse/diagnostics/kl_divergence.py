"""The Kullback-Leibler divergence from the prior to the posterior."""

from typing import Any

import numpy as np
import xarray as xr
from arviz_stats.base import array_stats
from pymc import Model
from pymc.util import get_random_generator
from scipy import special

from pymc_inverse.diagnostics import inputs
from pymc_inverse.diagnostics.approximation import gaussians
from pymc_inverse.diagnostics.approximation.bridge import estimate_log_mass_ratio
from pymc_inverse.diagnostics.approximation.budget import SolveBudget
from pymc_inverse.gaussian import reference as gaussian
from pymc_inverse.gaussian.mixture import GaussianMixture
from pymc_inverse.model.stored_reference import read_reference, read_whitening
from pymc_inverse.runtime.target import evaluate_state
from pymc_inverse.runtime.validation import check_count

_MIN_OVERLAP = 10


def information_gain(
    idata: xr.DataTree,
    *,
    draws: int = 2000,
    max_solves: int = 50_000,
    random_seed: Any = 0,
    model: Model | None = None,
) -> xr.Dataset:
    """Return the Kullback-Leibler divergence of the posterior from the prior, in nats.

    It is in closed form for a linear-Gaussian model, and for a Laplace fit with Gaussian priors.
    Otherwise it is the mean log likelihood minus the log evidence, which is estimated by bridge
    sampling between half of the draws and a Gaussian fitted to the other half. Potentials count as
    likelihood.

    Parameters
    ----------
    idata : DataTree
        A result with draws of every free variable.
    draws : int
        The maximum number of draws in each of the bridge's two samples, at one solve each.
    max_solves : int
        The maximum number of solves. Above 16 unknowns, a black box takes one more per unknown.
    random_seed, model
        As in `pm.sample`.

    Returns
    -------
    Dataset
        ``information_gain`` and its ``mcse``. Both are NaN if the posterior is so far from a
        Gaussian that the two samples do not overlap.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     y = pm.Normal("y", pm.Normal("u"), 1, observed=2)
    ...     result = pmi.diagnostics.information_gain(pmi.laplace())
    >>> round(float(result["information_gain"]), 4)
    0.5966
    """
    check_count("draws", draws, minimum=20)
    check_count("max_solves", max_solves, minimum=2 * draws)
    problem, rng = inputs.read_model(idata, model), get_random_generator(random_seed)
    budget = SolveBudget(problem, max_solves - 2 * draws)

    def make_result(gain: float, error: float, method: str) -> xr.Dataset:
        attrs = {"method": method, "solves": budget.solve_count}
        return xr.Dataset({"information_gain": gain, "mcse": error}, attrs=attrs)

    if problem.improper_mask.any():
        return make_result(np.inf, 0.0, "the prior is improper")
    if not (problem.continuous_prior.scale > 0).all():
        raise ValueError("The information gain needs continuous variables; marginalize the others.")
    is_whitened_fit = inputs.is_laplace_fit(idata) and read_whitening(idata) == "all"
    if problem.has_gaussian_prior and is_whitened_fit:
        return make_result(_compute_kl(read_reference(idata, problem.layout)), 0.0, "Laplace fit")
    is_conjugate = problem.has_gaussian_prior and problem.is_gaussian
    if is_conjugate and (exact := budget.fit_exact_gaussian(rng)):
        return make_result(_compute_kl(exact), 0.0, "closed form")
    if inputs.is_approximate(idata) and not problem.is_gaussian:
        raise ValueError("These draws are from an approximation; pass a result of pmi.sample.")
    posterior = inputs.get_posterior(idata, min_draws=20)
    half = posterior.sizes["draw"] // 2
    fit_points = problem.read_points(posterior.isel(draw=slice(half)))
    fit = gaussians.fit_moment_gaussian(fit_points, budget, rng, correlated=False)
    held_out = inputs.thin_draws(posterior.isel(draw=slice(half, None)), draws)
    count = len(points := problem.read_points(held_out))
    points = np.vstack([points, gaussian.draw_samples(fit, rng, count)])
    states = (evaluate_state(problem.get_target(), z) for z in points)
    log_density, log_likelihood = np.transpose([state.values for state in states])
    log_fit = GaussianMixture([fit], np.ones(1)).compute_log_densities(points)
    log_evidence = estimate_log_mass_ratio(log_density, log_fit, count)
    responsibilities = special.expit(log_density - log_evidence - log_fit)
    if not responsibilities[count:].sum() >= _MIN_OVERLAP:
        return make_result(np.nan, np.nan, "bridge, without enough overlap")
    # Delta method: a draw's influence is its responsibility over the bridge equation's derivative.
    derivative = (responsibilities * (1 - responsibilities)).sum() / count
    influence = log_likelihood[:count] - responsibilities[:count] / derivative
    error = array_stats.mcse(influence.reshape(held_out.sizes["chain"], -1), 0, 1)
    error = np.hypot(error, responsibilities[count:].std() / derivative / np.sqrt(count))
    return make_result(log_likelihood[:count].mean() - log_evidence, float(error), "bridge")


def _compute_kl(fit: gaussian.Reference) -> float:
    """Return the Kullback-Leibler divergence of `fit` from N(0, I)."""
    squares = (gaussian.compute_variances(fit) - 1).sum() + fit.mean @ fit.mean
    return float(squares / 2 - gaussian.compute_log_determinant(fit))
