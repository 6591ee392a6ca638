"""`sample`: selects steps and initial points for a model, and runs the chains."""

import logging
import math
import os
from pathlib import Path
from typing import Any

import pymc as pm
import xarray as xr
from pymc.util import get_random_generator

from pymc_inverse.model.block import Block
from pymc_inverse.model.coordinates import assign_model_coords, encode_model_coords
from pymc_inverse.model.posterior import Problem
from pymc_inverse.model.results import Quantities, build_data_tree, check_memory
from pymc_inverse.model.variables import is_continuous, select_free_variables
from pymc_inverse.runtime.blas import limit_blas_threads
from pymc_inverse.runtime.processes import WorkerContext, select_start_method
from pymc_inverse.runtime.validation import check_count, check_positive
from pymc_inverse.sampling.checkpoint.store import CheckpointStore, lock_checkpoint
from pymc_inverse.sampling.convergence import warn_of_poor_mixing
from pymc_inverse.sampling.discrete_steps import complete_steps
from pymc_inverse.sampling.driver.recorders import is_complete_step
from pymc_inverse.sampling.driver.run import RunOptions, run_chains
from pymc_inverse.sampling.driver.stopping import get_draw_limits
from pymc_inverse.sampling.full_problem import compute_initial_point
from pymc_inverse.sampling.gaussian_draws import draw_quantities
from pymc_inverse.sampling.keywords import (
    DRIVER_KEYWORDS,
    NUTS_KEYWORDS,
    check_keywords,
    list_step_keywords,
)
from pymc_inverse.sampling.method_selection import (
    Plan,
    build_joint_problem,
    build_step,
    select_label_gibbs,
    start_nuts_at_mode,
)
from pymc_inverse.sampling.warmup import run_warmup
from pymc_inverse.steps.base import TUNE_AFTER_PILOT

# A child of PyMC's logger, so that it is shown and silenced with PyMC's own messages.
_log = logging.getLogger("pymc.inverse")

# The seconds that PyMC's worker processes add to each draw, and to a run.
_DRAW_OVERHEAD, _STARTUP_OVERHEAD = 2e-4, 1.0
# With only these keywords, exact draws need nothing from `pm.sample`.
_SIMPLE_KEYWORDS = {"var_names", "initvals", "quiet", "progressbar", "compute_convergence_checks"}


def sample(
    draws: int | None = None,
    *,
    ess: float | None = None,
    tune: int | None = None,
    chains: int | None = None,
    cores: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    step: Any = None,
    random_seed: Any = None,
    model: pm.Model | None = None,
    **kwargs: Any,
) -> xr.DataTree:
    """Sample a posterior with an automatically selected method, and log the selection.

    Linear-Gaussian models get exact draws. Otherwise an exploration of the posterior and a pilot
    run choose among `ModeJump`, `HilbertHMC`, `EmulatedHMC`, `PCN` and PyMC's NUTS. The chains
    start from dispersed points, and share the pilot's tuning.

    Parameters
    ----------
    draws : int, optional
        The draws of each chain; by default 1,000. With `ess` it is their limit, which by default
        allows 50 draws for each effective one.
    ess : float, optional
        Sample until the chains agree and every free variable that is kept has this bulk effective
        sample size, in all chains together.
    chains, cores, random_seed, model
        As in `pm.sample`, but with four chains by default, and on one core if the pilot shows that
        more would not be faster. A seed gives the same draws on any number of cores.
    tune : int, optional
        The draws that each chain discards; by default 50 after a pilot. A large value also
        lengthens the pilot.
    checkpoint : path, optional
        A directory to stream the draws to. Repeating the call resumes an interrupted run, with
        exactly the draws of an uninterrupted one, and a call for more draws extends it.
    step : step or list of steps, optional
        The steps to use instead of an automatic selection.
    **kwargs
        As for `pm.sample`. Those for NUTS apply if it is chosen; `target_accept` also applies to
        `HilbertHMC`.

    Returns
    -------
    DataTree
        As from `pm.sample`. ``posterior.attrs["method"]`` holds the method and the reason.

    Examples
    --------
    >>> import pymc_inverse as pmi
    >>> idata = pmi.sample(model=pmi.problems.nile(), quiet=True)
    >>> idata.posterior.attrs["method"]
    'exact draws: the model is linear and Gaussian'
    """
    check_count("draws", draws)
    check_positive("ess", ess)
    check_count("chains", chains)
    check_count("cores", cores)
    check_count("tune", tune, minimum=0)
    check_keywords(kwargs, "a checkpoint" if checkpoint is not None else "ess" if ess else None)
    model = pm.modelcontext(model)
    options = RunOptions(draws, ess, tune, chains or 4, cores, random_seed)
    with lock_checkpoint(checkpoint):
        return _run_sample(model, step, options, checkpoint, kwargs)


def _run_sample(
    model: pm.Model,
    step: Any,
    options: RunOptions,
    checkpoint: str | os.PathLike[str] | None,
    kwargs: dict[str, Any],
) -> xr.DataTree:
    tune, chains, random_seed = options.tune, options.chains, options.random_seed
    draws, _ = get_draw_limits(options.draws, options.ess, chains)
    var_names, point = kwargs.get("var_names"), compute_initial_point(model, kwargs.get("initvals"))
    if checkpoint is None and "trace" not in kwargs:
        check_memory(model, point, var_names, chains * draws)

    plan = problem = store = None
    if step is None:
        plan, step = select_label_gibbs(model)
    if any(map(is_continuous, model.free_RVs)) and (step is None or checkpoint is not None):
        problem = Problem(Block(model, select_free_variables(model), "all", point))
    if checkpoint is not None:
        settings = kwargs | {"tune": tune, "chains": chains}
        store = CheckpointStore(Path(checkpoint), model, problem, step, random_seed, settings)
        random_seed = store.seed

    needs_driver = store is not None or options.ess is not None
    joint = build_joint_problem(model, point) if step is None else None
    if step is None and (explored := joint or problem) is not None:
        rng = get_random_generator(random_seed)
        plan = run_warmup(explored, tune, options.cores, rng, store, kwargs)
        problem = explored if plan.method.startswith("ModeJump") else problem or explored
        kwargs = start_nuts_at_mode(plan, _apply_plan(plan, kwargs), needs_driver)
        is_simple = not needs_driver and kwargs.keys() <= _SIMPLE_KEYWORDS
        if plan.reference is not None and is_simple:
            with limit_blas_threads():
                quantities = Quantities(problem, var_names)
                values = draw_quantities(quantities, plan.reference, chains, draws, rng)
            return _record_method(build_data_tree(model, values, {}), plan)
        step = build_step(plan, problem)
        if tune is None and step is not None and step.pilot is not None:
            tune = TUNE_AFTER_PILOT if plan.reference is None else 0
        if step is not None:
            step.is_pilot_final = True
    elif plan is not None:
        kwargs = _apply_plan(plan, kwargs)

    step, kwargs = complete_steps(model, step, point, kwargs)
    options = options._replace(tune=tune, random_seed=random_seed)
    seconds_per_draw = plan.seconds_per_draw if plan else math.inf
    is_supported = (
        is_complete_step(step, model) and kwargs.keys() <= DRIVER_KEYWORDS - NUTS_KEYWORDS
    )
    if is_supported or needs_driver:
        options = options._replace(**kwargs)
        result = run_chains(model, step, point, options, store, seconds_per_draw)
    else:
        is_cheap = seconds_per_draw < _DRAW_OVERHEAD + _STARTUP_OVERHEAD / (chains * draws)
        options = options._replace(draws=draws, cores=options.cores or (1 if is_cheap else None))
        result = _run_pymc_sample(model, step, options, kwargs)
    return _record_method(result, plan)


def _run_pymc_sample(
    model: pm.Model, step: Any, options: RunOptions, kwargs: dict[str, Any]
) -> Any:
    """Run `pm.sample`, which serves compound steps and the keywords that only it has."""
    names = "draws", "tune", "chains", "cores", "random_seed"
    kwargs = kwargs | {name: getattr(options, name) for name in names}
    if not kwargs.keys() & {"backend", "compile_kwargs"}:  # PyMC handles backends that cannot fork
        kwargs["mp_ctx"] = kwargs.get("mp_ctx") or select_start_method()
    context = kwargs["mp_ctx"] = WorkerContext(kwargs.get("mp_ctx"))
    should_check = kwargs.pop("compute_convergence_checks", True)
    # A raw trace carries PyMC's checks in its report. They fail if no free variable is kept.
    is_raw_trace = not kwargs.get("return_inferencedata", True)
    keeps_all = kwargs.get("var_names") is None
    kwargs["compute_convergence_checks"] = should_check and keeps_all and is_raw_trace
    idata_kwargs = kwargs.get("idata_kwargs") or {}
    coords = encode_model_coords(model) | idata_kwargs.get("coords", {})
    kwargs["idata_kwargs"] = idata_kwargs | {"coords": coords}
    with context.report_exits():
        result = pm.sample(step=step, model=model, **kwargs)
    if _has_draws(result) and "coords" not in idata_kwargs:
        assign_model_coords(result, model)
    if should_check and _has_draws(result) and not kwargs.get("quiet"):
        warn_of_poor_mixing(result, model)
    return result


def _apply_plan(plan: Plan, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Log the selected method, and return the keywords that apply to it."""
    if not kwargs.get("quiet"):
        _log.info("Sampling by %s, because %s.", plan.method, plan.reason)
    unused = set() if plan.method == "NUTS" else NUTS_KEYWORDS
    if plan.method.startswith("ModeJump"):  # it also samples the discrete variables
        unused = unused | list_step_keywords()
    return {name: value for name, value in kwargs.items() if name not in unused}


def _has_draws(result: Any) -> bool:
    """Return False for a raw trace, and for a run that was interrupted during tuning."""
    return isinstance(result, xr.DataTree) and "posterior" in result


def _record_method(result: Any, plan: Plan | None) -> xr.DataTree:
    if plan is not None and _has_draws(result):
        result.posterior.attrs["method"] = f"{plan.method}: {plan.reason}"
    return result  # type: ignore[no-any-return]
