"""Ensemble Kalman inversion."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from pymc import Model
from pymc.exceptions import SamplingError

from pymc_inverse.backends.numba_batch import Backend
from pymc_inverse.filters import ensemble_size
from pymc_inverse.filters.angles import DiffuseAngleError
from pymc_inverse.filters.base import MethodConfig
from pymc_inverse.filters.ensemble import EnsembleMethod
from pymc_inverse.filters.ensemble_size import get_sufficient_size, make_size_error
from pymc_inverse.filters.state_space import StateSpace, UnsupportedModelError
from pymc_inverse.model.densities import MAX_POPULATION_ENTRIES, PopulationDensity
from pymc_inverse.model.initialization import diagnose_invalid_density
from pymc_inverse.runtime.validation import check_count
from pymc_inverse.sampling.particle_runs import ParticleRun, run_particle_method
from pymc_inverse.smc.kalman_analysis import (
    compute_analysis,
    compute_mean_and_factor,
    replace_failed_members,
)

_METHOD_NAME = "ensemble Kalman inversion"
_MIN_SIZE = 200
# Up to this size the default ensemble spans the unknowns, whatever the data determine.
_MAX_INITIAL_SIZE = 512


class _EvaluatedEnsemble(NamedTuple):
    members: np.ndarray
    residuals: np.ndarray  # whitened, of the members that succeeded
    is_successful: np.ndarray


def ensemble_inversion(
    draws: int | None = None,
    *,
    max_stages: int = 30,
    chains: int = 1,
    cores: int | None = None,
    executor: Executor | None = None,
    backend: Backend = "numba",
    var_names: Sequence[str] | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    model: Model | None = None,
) -> xr.DataTree:
    """Approximate the posterior with a few ensemble Kalman updates, which need no gradient.

    Each stage solves the model once for each member, as one batch. The result is exact only for a
    linear-Gaussian model with more members than unknowns; `approximation_error` measures its error.
    The observations' noise must be Gaussian, with a known level.

    Parameters
    ----------
    draws : int, optional
        The number of members in each ensemble. By default 200 or more: enough to span the unknowns,
        or 50 for each direction that the data determine. A size too small for the data raises
        ValueError.
    max_stages : int, default 30
        The maximum number of stages. Their step lengths adapt to the misfit, and the last stage
        applies the remainder of the likelihood.
    chains : int
        The number of independent ensembles.
    cores, executor, backend
        Where the members are evaluated; see `sample_smc`.
    var_names, random_seed, progressbar, model
        As in `pm.sample`.

    Returns
    -------
    DataTree
        With the members in ``posterior``, which has the attribute ``approximation``.
        ``sample_stats`` has each run's ``n_stages``, ``n_evals`` and ``n_failed``, and
        ``stages`` the ``power`` of the likelihood after each stage.

    References
    ----------
    Iglesias and Yang (2021), "Adaptive regularisation for ensemble Kalman inversion", Inverse
    Problems 37.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     u = pm.Normal("u", 3, 1)
    ...     y = pm.Normal("y", u, 1, observed=1)
    ...     idata = pmi.ensemble_inversion(progressbar=False)
    >>> round(float(idata.posterior["u"].mean()), 6)
    2.0
    """
    check_count("max_stages", max_stages)
    check_count("draws", draws, minimum=2)
    member_count = draws  # the first chain selects the default for all

    @cache
    def get_method(densities: PopulationDensity) -> EnsembleMethod:
        space = StateSpace(densities.problem, None)
        config = MethodConfig(space, draws or _MIN_SIZE, densities.workers, backend)
        try:
            method = EnsembleMethod(config, inflation=None, localization=None)
        except UnsupportedModelError as error:
            raise ValueError(
                f"ensemble_inversion needs Gaussian noise of a known level, but {error}. Use "
                "pmi.sample or pmi.sample_smc, which take any likelihood."
            ) from None
        method.failures = densities.failures
        return method

    def run_chain(
        densities: PopulationDensity,
        rng: np.random.Generator,
        report_progress: Callable[[float], None],
    ) -> ParticleRun:
        nonlocal member_count
        method = get_method(densities)
        try:
            initial = _evaluate_prior(method, member_count, rng)
            member_count = len(initial.members)
            return _run_stages(method, initial, max_stages, rng, report_progress)
        except ensemble_size.EnsembleSizeError, DiffuseAngleError:
            raise
        except (ValueError, SamplingError) as error:
            error.add_note(diagnose_invalid_density(densities.problem.block))
            raise

    result = run_particle_method(
        _METHOD_NAME,
        run_chain,
        draws or _MIN_SIZE,
        min_draws=2,
        chains=chains,
        cores=cores,
        executor=executor,
        backend=backend,
        var_names=var_names,
        random_seed=random_seed,
        progressbar=progressbar,
        model=model,
    )
    counts = result["sample_stats"].to_dataset()[["n_evals", "n_failed"]]
    result["sample_stats"] = counts.assign(n_stages=result["stages"]["power"].count("stage"))
    result["posterior"].attrs["approximation"] = _METHOD_NAME
    return result


def _evaluate_members(method: EnsembleMethod, members: np.ndarray) -> _EvaluatedEnsemble:
    observation_count = method.space.count_observations(method.space.data.initial_inputs)
    return _EvaluatedEnsemble(members, *method.evaluate_residuals(members, observation_count)[1:])


def _evaluate_prior(
    method: EnsembleMethod, member_count: int | None, rng: np.random.Generator
) -> _EvaluatedEnsemble:
    """Solve at draws from the prior. With no `member_count`, draw more until they are enough."""
    space, max_count = method.space, MAX_POPULATION_ENTRIES // method.space.size
    count = member_count or _MIN_SIZE
    if member_count is None and method.spanning_size <= _MAX_INITIAL_SIZE:
        count = max(count, int(method.spanning_size))
    while True:
        members = method.draw_members(rng, count)
        method.failures.n_evals -= count  # drawing from the prior takes no solves
        evaluated = _evaluate_members(method, members)
        innovation, predicted = compute_mean_and_factor(evaluated.residuals)
        degrees_of_freedom = compute_analysis(predicted, innovation).degrees_of_freedom
        usable_count = int(evaluated.is_successful.sum())
        # Failures make the members' moments inexact; doubling the size compensates.
        factor = 1 if usable_count == count else 2 * count / usable_count
        required_count = min(get_sufficient_size(space, degrees_of_freedom, factor), max_count)
        if member_count is not None or required_count <= count:
            break
        # The 10% margin avoids another iteration due to the estimate's Monte Carlo error.
        count = min(get_sufficient_size(space, 1.1 * degrees_of_freedom, factor**1.1), max_count)
    is_collapsing = degrees_of_freedom > ensemble_size.MAX_VARIANCE_LOSS * (usable_count - 1)
    if is_collapsing and usable_count < method.spanning_size:
        raise make_size_error(space, count, degrees_of_freedom, "pmi.laplace or pmi.sample", factor)
    return evaluated


def _run_stages(
    method: EnsembleMethod,
    initial: _EvaluatedEnsemble,
    max_stages: int,
    rng: np.random.Generator,
    report_progress: Callable[[float], None],
) -> ParticleRun:
    members, remaining = initial.members, 1.0
    betas: list[float] = []  # the inverse temperature after each stage
    while remaining > 0:
        _, residuals, is_ok = _evaluate_members(method, members) if betas else initial
        is_last = len(betas) + 1 == max_stages
        step = remaining if is_last else min(_select_step_length(residuals), remaining)
        mean, anomalies = compute_mean_and_factor(members[is_ok])
        innovation, predicted = compute_mean_and_factor(np.sqrt(step) * residuals)
        increment, anomalies = compute_analysis(-predicted, innovation).apply(anomalies)
        members = mean + increment + np.sqrt(len(anomalies) - 1) * anomalies
        members = replace_failed_members(members, is_ok, rng)
        remaining -= step
        betas.append(1 - remaining)
        report_progress(1 - remaining)
    return ParticleRun(members, None, np.nan, np.nan, {"power": betas})


def _select_step_length(residuals: np.ndarray) -> float:
    """Return the increment of the inverse temperature that the data misfit controller allows."""
    misfits, count = np.vecdot(residuals, residuals) / 2, max(residuals.shape[1], 1) / 2
    return float(max(count / (misfits.mean() + 1e-300), np.sqrt(count / (misfits.var() + 1e-300))))
