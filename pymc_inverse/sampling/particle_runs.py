"""Independent runs of a particle method, and their result."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import closing
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from pymc import Model, modelcontext
from pymc.exceptions import SamplingError
from pymc.progress_bar import create_simple_progress
from pymc.util import get_random_generator

from pymc_inverse.backends.numba_batch import Backend
from pymc_inverse.model.densities import PopulationDensity, check_population_size, create_workers
from pymc_inverse.model.results import (
    build_chain_dataset,
    build_data_tree,
    build_dataset,
    check_memory,
)
from pymc_inverse.model.transforms import make_no_valid_point_error
from pymc_inverse.runtime.blas import limit_blas_threads
from pymc_inverse.runtime.validation import check_count
from pymc_inverse.sampling.full_problem import build_full_problem
from pymc_inverse.sampling.warmup_monitor import WarmupMonitor
from pymc_inverse.smc.tempering import NoParticleError
from pymc_inverse.smc.weights import MAX_PARETO_K, MIN_ESS, Weights


class CollapsedWeightsError(SamplingError):
    """The weights are degenerate. `result` holds the particles and their statistics."""

    result: xr.DataTree


class ParticleRun(NamedTuple):
    """One run's sample. If `weights` is None, the points are equally weighted posterior draws."""

    points: np.ndarray
    weights: Weights | None
    log_evidence: float
    error: float
    stages: dict[str, Sequence[Any]]


type ParticleMethod = Callable[
    [PopulationDensity, np.random.Generator, Callable[[float], None]], ParticleRun
]


def run_particle_method(
    name: str,
    method: ParticleMethod,
    draws: int,
    chains: int,
    cores: int | None,
    executor: Executor | None,
    backend: Backend,
    var_names: Sequence[str] | None,
    random_seed: Any,
    progressbar: bool,
    model: Model | None,
    min_draws: int = 2 * MIN_ESS,
) -> xr.DataTree:
    """Run `method` for each chain, with a callback that takes the fraction completed."""
    check_count("draws", draws, min_draws, required=True)
    check_count("chains", chains, required=True)
    model = modelcontext(model)
    problem = build_full_problem(model)
    check_population_size(draws, problem.size)
    check_memory(model, problem.block.example_point, var_names, chains * draws)
    *streams, rng = get_random_generator(random_seed).spawn(chains + 1)
    runs: list[ParticleRun] = []
    counts = [(0, 0)]
    progress = create_simple_progress(bool(progressbar))
    workers = create_workers(cores, executor, backend)
    with limit_blas_threads(), closing(workers), progress:
        densities = PopulationDensity(problem, workers, backend)
        task = progress.add_task(name, completed=0, total=100 * chains)

        monitor = WarmupMonitor(lambda text: progress.update(task, refresh=False, description=text))

        def report_progress(fraction: float) -> None:
            completed = int(100 * (len(runs) + fraction))
            progress.update(task, refresh=False, completed=completed, description=name)

        for stream in streams:
            try:
                with problem.evaluator.attach_monitor(monitor):
                    runs.append(method(densities, stream, report_progress))
            except NoParticleError:
                failures = densities.failures
                details = failures.n_evals, failures.n_failed, failures.failed_point
                raise make_no_valid_point_error(problem, *details) from None
            counts.append((densities.failures.n_evals, densities.failures.n_failed))
            report_progress(0)
        points = np.array([_mask_zero_weights(run) for run in runs])
        values = densities.evaluate_quantities(points, var_names)
    densities.warn_about_failures(*counts[-1])

    n_evals, n_failed = np.diff(counts, axis=0).T
    stats: dict[str, Any] = {"n_evals": n_evals, "n_failed": n_failed}
    stats["log_marginal_likelihood"] = [run.log_evidence for run in runs]
    stats["log_marginal_likelihood_error"] = [run.error for run in runs]
    groups = {"stages": _collect_stages(runs)}
    weights = [run.weights for run in runs if run.weights is not None]
    if weights:
        stats |= {"weight_ess": [w.ess for w in weights], "pareto_k": [w.pareto_k for w in weights]}
        groups["particles"] = build_dataset(model, values, ("chain", "draw"))
        log_weights = [w.log for w in weights]
        groups["particle_stats"] = build_chain_dataset({"log_weight": log_weights}, "draw")
        # Duplicates stay adjacent, so that ArviZ's ESS accounts for their correlation.
        rows = np.arange(chains)[:, None], np.array([w.resample(rng) for w in weights])
        values = {key: value[rows] for key, value in values.items()}
    result = build_data_tree(model, values, {}, sample_stats=build_chain_dataset(stats), **groups)
    result["posterior"].attrs["method"] = name
    for chain, run_weights in enumerate(weights):
        _raise_if_collapsed(result, chain, run_weights)
    return result


def _mask_zero_weights(run: ParticleRun) -> np.ndarray:
    """Set the points of weight zero to NaN, so that the solver is not called there again."""
    if run.weights is None:
        return run.points
    return np.where(run.weights.log[:, None] > -np.inf, run.points, np.nan)


def _collect_stages(runs: list[ParticleRun]) -> xr.Dataset:
    """Return each stage's statistics, padded with NaN after a run's last stage."""
    padded = {
        name: np.transpose(list(zip_longest(*(run.stages[name] for run in runs), fillvalue=np.nan)))
        for name in runs[0].stages
    }
    stages = {name: x.reshape(len(runs), x.size // len(runs)) for name, x in padded.items()}
    return build_chain_dataset(stages, "stage")


def _raise_if_collapsed(result: xr.DataTree, chain: int, weights: Weights) -> None:
    if weights.has_collapsed:
        error = CollapsedWeightsError(
            f"The weights of chain {chain} have collapsed: their ESS is "
            f"{weights.ess:.1f} of {len(weights.log)} and Pareto k is {weights.pareto_k:.2f}, "
            f"where at least {MIN_ESS} and at most {MAX_PARETO_K} are needed. Use "
            "sample_smc, a wider proposal or more draws. This error's `result` has the particles."
        )
        error.result = result.drop_nodes("posterior")
        raise error
