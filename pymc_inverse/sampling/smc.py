"""Sequential Monte Carlo from the prior to the posterior."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
import xarray as xr
from pymc import Model

from pymc_inverse.backends.numba_batch import Backend
from pymc_inverse.mcmc.adaptation.exploration import Exploration
from pymc_inverse.model.densities import PopulationDensity
from pymc_inverse.runtime.validation import check_count, check_positive
from pymc_inverse.sampling.particle_runs import ParticleRun, run_particle_method
from pymc_inverse.sampling.proposals import explore_once
from pymc_inverse.smc.density import DensityTerms
from pymc_inverse.smc.mutation import MutationInfo, MutationKernel
from pymc_inverse.smc.population_fit import FitContext
from pymc_inverse.smc.tempering import run_tempering
from pymc_inverse.smc.weights import Weights

# The exploration budget in solves per particle, with and without a gradient.
_EXPLORATION_GRADIENTS, _EXPLORATION_SOLVES = 20, 10
_MIXTURE_FRACTION = 0.25


def sample_smc(
    draws: int = 1000,
    *,
    threshold: float = 0.5,
    moves: int | None = None,
    chains: int = 2,
    cores: int | None = None,
    executor: Executor | None = None,
    backend: Backend = "numba",
    var_names: Sequence[str] | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    model: Model | None = None,
) -> xr.DataTree:
    """Sample by sequential Monte Carlo, tempering the likelihood from the prior to the posterior.

    Each stage reweights, resamples and moves the particles: by Hilbert HMC if the model has a
    gradient and by pCN if not, with a Gaussian reference that is refitted at every stage.

    Parameters
    ----------
    draws : int
        The number of particles in each run.
    threshold : float in (0, 1), default 0.5
        The fraction of the ESS that each stage keeps. A higher value takes more stages.
    moves : int, optional
        The number of moves in each stage. By default they continue until the particles have mixed.
    chains : int
        The number of independent runs.
    cores : int, optional
        The maximum number of threads or processes for a batch of particles; by default up to
        four. The draws do not depend on it.
    executor : concurrent.futures.Executor, optional
        Evaluates the batches instead, such as ``client.get_executor()`` of a Dask cluster.
    backend : {"numba", "jax"}
        ``"jax"`` evaluates each batch on JAX's default device.
    var_names, random_seed, progressbar, model
        As in `pm.sample`.

    Returns
    -------
    DataTree
        ``sample_stats`` has, for each run, ``log_marginal_likelihood`` and its ``_error``,
        ``n_evals`` and ``n_failed``. ``stages`` has each stage's ``power`` (inverse temperature),
        ``ess``, ``n_moves``, ``accepted``, and the ``correlation`` that remains after its moves.

    References
    ----------
    Del Moral, Doucet and Jasra (2006), "Sequential Monte Carlo samplers", Journal of the Royal
    Statistical Society B 68.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     u = pm.Normal("u", 3, 1)
    ...     y = pm.Normal("y", u, 1, observed=1)
    ...     idata = pmi.sample_smc(random_seed=0, progressbar=False)
    >>> round(float(idata.posterior["u"].mean()), 1)
    2.0
    """
    check_positive("threshold", threshold, maximum=0.99, required=True)
    check_count("moves", moves)
    ess_by_chain: list[float] = []

    def run_chain(
        densities: PopulationDensity, rng: np.random.Generator, report: Callable[..., None]
    ) -> ParticleRun:
        problem = densities.problem

        def evaluate(points: np.ndarray, _: Any, inverse_temperature: float) -> DensityTerms:
            return densities(points, inverse_temperature, problem.has_gradient)

        # Exploration is serial, so it must stay a small fraction of the run.
        solves_per_draw = _EXPLORATION_GRADIENTS if problem.has_gradient else _EXPLORATION_SOLVES
        max_solves = solves_per_draw * draws
        exploration = None if problem.is_gaussian else explore_once(densities, rng, max_solves)
        modes = [mode.reference for mode in exploration.modes] if exploration else []
        points, weights = _draw_first_population(densities, exploration, rng, draws)
        context = FitContext(problem.prior, problem.get_objective, modes if len(modes) > 1 else [])
        kernel, terms = MutationKernel(problem.prior, context, moves), evaluate(points, None, 0.0)
        result = run_tempering(evaluate, points, weights, terms, kernel, rng, threshold, report)
        inverse_temperatures, sizes, infos = zip(*result.stages, strict=True)
        stages: dict[str, Any] = {"power": inverse_temperatures, "ess": sizes}
        stages |= {name: [getattr(info, name) for info in infos] for name in MutationInfo._fields}
        ess_by_chain.append(result.effective_size)
        return ParticleRun(result.points, None, result.log_evidence, result.error, stages)

    options = chains, cores, executor, backend, var_names, random_seed, progressbar, model
    result = run_particle_method("sequential Monte Carlo", run_chain, draws, *options)
    if min(ess_by_chain) < min(100, draws / 4):
        warnings.warn(
            "The moves did not mix the particles along some direction, where a run's ESS is only "
            f"about {min(ess_by_chain):.0f}. Compare the chains, and raise `draws` or `moves`.",
            stacklevel=2,
        )
    return result


def _draw_first_population(
    densities: PopulationDensity,
    exploration: Exploration | None,
    rng: np.random.Generator,
    count: int,
) -> tuple[np.ndarray, Weights]:
    """Return a weighted sample of the prior.

    With a likelihood plateau, tempering would end in one stage with no particle at the mode. Some
    particles are then drawn from the exploration's mixture.
    """
    points = densities.draw_prior(rng, count)
    if exploration is None or len(exploration.modes) == exploration.maximum_count:
        return points, Weights(np.zeros(count))
    mixture = exploration.mixture._replace(defensive=None)
    is_replaced = rng.random(count) < _MIXTURE_FRACTION
    points[is_replaced] = mixture.draw(rng, int(is_replaced.sum()))
    with np.errstate(invalid="ignore"):
        log_ratios = mixture.compute_log_densities(points) - densities(points).log_base
        log_prior_fraction = np.log1p(-_MIXTURE_FRACTION)
        log_weights = -np.logaddexp(log_prior_fraction, np.log(_MIXTURE_FRACTION) + log_ratios)
    # A point that fails or lies outside the prior loses its weight at the first stage.
    is_invalid = ~np.isfinite(log_weights)
    log_weights[is_invalid] = np.where(is_replaced[is_invalid], -np.inf, -log_prior_fraction)
    return points, Weights(log_weights)
