"""Population Monte Carlo."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
import xarray as xr
from pymc import Model

from pymc_inverse.backends.numba_batch import Backend
from pymc_inverse.model.densities import PopulationDensity
from pymc_inverse.runtime.validation import check_count
from pymc_inverse.sampling.particle_runs import ParticleRun, run_particle_method
from pymc_inverse.sampling.proposals import build_mixture, draw_weighted_sample
from pymc_inverse.smc.pmc import adapt_mixture

_MAX_ROUNDS = 20


def sample_pmc(
    draws: int = 4000,
    *,
    rounds: int | None = None,
    chains: int = 2,
    cores: int | None = None,
    executor: Executor | None = None,
    backend: Backend = "numba",
    var_names: Sequence[str] | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    model: Model | None = None,
) -> xr.DataTree:
    """Adapt a mixture to the posterior in rounds, then use it for importance sampling.

    The mixture starts as the one that exploration finds, and gains a component wherever
    the weights show missing mass. No component is dropped. Weights use the full mixture's density.
    The result comes from fresh draws of the final mixture.

    Parameters
    ----------
    draws : int
        The number of particles in each round.
    rounds : int, optional
        The number of adaptation rounds. By default they end when the weights' ESS exceeds half of
        `draws` or has stopped increasing, or after 20.
    chains : int
        The number of independent runs.
    cores, executor, backend
        Where the particles are evaluated; see `sample_smc`.
    var_names, random_seed, progressbar, model
        As in `pm.sample`.

    Returns
    -------
    DataTree
        As from `sample_importance`, with each round's ``ess`` and ``n_components`` in ``stages``.

    Raises
    ------
    CollapsedWeightsError
        As in `sample_importance`.

    References
    ----------
    Cappé, Douc, Guillin, Marin and Robert (2008), "Adaptive importance sampling in general mixture
    classes", Statistics and Computing 18.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     v = pm.Normal("v", 0.5, 2)
    ...     y = pm.Normal("y", v**2, 0.1, observed=4)
    ...     idata = pmi.sample_pmc(random_seed=0, progressbar=False)
    >>> round(float((idata.posterior["v"] > 0).mean()), 1)
    0.6
    """
    check_count("rounds", rounds, minimum=0)

    def run_chain(
        densities: PopulationDensity, rng: np.random.Generator, report_progress: Callable[..., None]
    ) -> ParticleRun:
        mixture = build_mixture(densities, rng)
        ess_history: list[float] = []
        counts: list[float] = []
        max_rounds = _MAX_ROUNDS if rounds is None else rounds
        while True:
            sample = draw_weighted_sample(densities, mixture, rng, draws)
            points, log_prior, weights = sample
            is_converged = rounds is None and _has_converged(np.array(ess_history) / draws)
            if len(ess_history) == max_rounds or (is_converged and not weights.has_collapsed):
                return sample.to_run(ess=ess_history, n_components=counts)
            ess_history.append(weights.ess)
            counts.append(len(mixture.masses))
            if weights.ess:
                mixture = adapt_mixture(mixture, points, log_prior, weights)
            report_progress(len(ess_history) / (max_rounds + 1))

    options = chains, cores, executor, backend, var_names, random_seed, progressbar, model
    return run_particle_method("population Monte Carlo", run_chain, draws, *options)


def _has_converged(fractions: np.ndarray) -> bool:
    """Return whether the ESS per draw of the latest rounds is high, or has stopped increasing."""
    if len(fractions) >= 2 and fractions[-2:].min() > 0.5:
        return True
    return len(fractions) >= 6 and 0.1 < fractions[-3:].min() < 1.1 * fractions[-6:-3].mean()
