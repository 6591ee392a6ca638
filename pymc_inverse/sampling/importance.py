"""Self-normalized importance sampling, and expectations under its weights."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
import xarray as xr
from pymc import Model

from pymc_inverse.backends.numba_batch import Backend
from pymc_inverse.model.densities import PopulationDensity
from pymc_inverse.model.user_proposal import UserProposal
from pymc_inverse.sampling.particle_runs import ParticleRun, run_particle_method
from pymc_inverse.sampling.proposals import build_mixture, draw_weighted_sample, explore_once

# The prior is used as the proposal if a trial of this many draws has this relative ESS.
_TRIAL_DRAWS, _MIN_ESS_FRACTION = 100, 0.3


def sample_importance(
    draws: int = 4000,
    *,
    proposal: Any = "auto",
    chains: int = 2,
    cores: int | None = None,
    executor: Executor | None = None,
    backend: Backend = "numba",
    var_names: Sequence[str] | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    model: Model | None = None,
) -> xr.DataTree:
    """Sample by weighting independent draws from a proposal with the posterior-to-proposal ratio.

    Parameters
    ----------
    draws : int
        The number of particles in each run.
    proposal : {"auto", "prior", "laplace"}, distribution or dict
        ``"laplace"`` is the mixture of Gaussians that exploration finds, with Student t tails and a
        tenth of the prior. ``"auto"`` is the prior if there is one mode and a trial run has an ESS
        above 30%, and ``"laplace"`` otherwise. A custom proposal is a distribution for each free
        variable, such as ``{"u": pm.StudentT.dist(nu=4, mu=1, sigma=0.5)}``.
    chains : int
        The number of independent runs.
    cores, executor, backend
        Where the particles are evaluated; see `sample_smc`.
    var_names, random_seed, progressbar, model
        As in `pm.sample`.

    Returns
    -------
    DataTree
        ``posterior`` holds resampled draws, ``particles`` the raw ones and ``particle_stats`` their
        ``log_weight``. ``sample_stats`` has, for each run, ``log_marginal_likelihood`` and its
        ``_error``, ``weight_ess``, ``pareto_k``, ``n_evals`` and ``n_failed``.

    Raises
    ------
    CollapsedWeightsError
        If the weights' ESS is under 25, or their Pareto k is over 0.7.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     u = pm.Normal("u", 3, 1)
    ...     y = pm.Normal("y", u, 1, observed=1)
    ...     idata = pmi.sample_importance(random_seed=0, progressbar=False)
    >>> round(float(idata.sample_stats["log_marginal_likelihood"].mean()), 1)
    -2.3
    """
    if isinstance(proposal, str) and proposal not in ("auto", "prior", "laplace"):
        choices = "'auto', 'prior', 'laplace' or distributions"
        raise ValueError(f"proposal must be {choices}, not {proposal!r}.")

    def run_chain(densities: PopulationDensity, rng: np.random.Generator, _: Any) -> ParticleRun:
        selected: Any = None
        if not isinstance(proposal, str):
            selected = densities.problem.get_or_build(densities, UserProposal, proposal)
        elif proposal != "prior" and not (proposal == "auto" and _can_use_prior(densities, rng)):
            selected = build_mixture(densities, rng)
        return draw_weighted_sample(densities, selected, rng, draws).to_run()

    options = chains, cores, executor, backend, var_names, random_seed, progressbar, model
    return run_particle_method("importance sampling", run_chain, draws, *options)


def _can_use_prior(densities: PopulationDensity, rng: np.random.Generator) -> bool:
    if densities.problem.is_gaussian or not densities.prior.can_sample:
        return False
    # Uniform weights do not rule out a narrow mode that no prior draw has reached.
    if (exploration := explore_once(densities, rng)) and len(exploration.modes) > 1:
        return False
    trial = draw_weighted_sample(densities, None, rng, _TRIAL_DRAWS)
    return trial.weights.ess > _MIN_ESS_FRACTION * _TRIAL_DRAWS


def expectation(
    idata: xr.DataTree, quantity: str | Callable[[xr.Dataset], xr.DataArray]
) -> xr.Dataset:
    """Return the posterior mean of a quantity from weighted particles, with its standard error.

    This is more precise than a mean over ``posterior``, whose draws have been resampled.

    Parameters
    ----------
    idata : DataTree
        A result of `sample_importance` or `sample_pmc`.
    quantity : str or callable
        A variable's name, or a function from the Dataset of particles to a DataArray.

    Returns
    -------
    Dataset
        With ``mean`` and ``standard_error``, over all runs together.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     u = pm.Normal("u", 3, 1)
    ...     y = pm.Normal("y", u, 1, observed=1)
    ...     idata = pmi.sample_importance(random_seed=0, progressbar=False)
    >>> round(float(pmi.expectation(idata, lambda p: p["u"] > 2)["mean"]), 1)
    0.5
    """
    if "particles" not in idata.children:
        raise ValueError(
            "expectation needs the weighted particles of sample_importance or sample_pmc. For "
            "other results take the mean of the posterior, and its error from arviz.mcse."
        )
    particles, dims = idata["particles"].to_dataset(), ("chain", "draw")
    values = particles[quantity] if isinstance(quantity, str) else quantity(particles)
    if not isinstance(values, xr.DataArray) or not set(dims) <= set(values.dims):
        raise ValueError("quantity must return a DataArray with the dims 'chain' and 'draw'.")
    log_weights = idata["particle_stats"]["log_weight"]
    weights = np.exp(log_weights - log_weights.max())
    weights = weights / weights.sum()
    values = values.astype(float).where(weights > 0, 0.0)
    mean = (weights * values).sum(dims, skipna=False)
    variance = ((weights * (values - mean)) ** 2).sum(dims, skipna=False)
    return xr.Dataset({"mean": mean, "standard_error": np.sqrt(variance)})
