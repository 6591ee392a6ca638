"""Runs the chains of `sample` and labels their draws. Seeds and starts are those of `pm.sample`."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import xarray as xr
from pymc.initial_point import make_initial_point_fns_per_chain
from pymc.sampling.mcmc import assign_step_methods, get_default_tune_steps, instantiate_steppers
from pymc.stats.convergence import log_warning_stats
from pymc.step_methods import NUTS, CompoundStep
from pymc.util import get_random_generator

from pymc_inverse.model.results import build_data_tree, build_dataset, check_memory
from pymc_inverse.model.variables import Point
from pymc_inverse.runtime.blas import limit_blas_threads
from pymc_inverse.runtime.processes import select_core_count
from pymc_inverse.sampling.checkpoint.store import CheckpointStore
from pymc_inverse.sampling.convergence import select_free_draws, warn_of_poor_mixing
from pymc_inverse.sampling.driver.progress import SliceProgress
from pymc_inverse.sampling.driver.recorders import is_complete_step, select_recorder
from pymc_inverse.sampling.driver.runner import ChainRunner, Slice
from pymc_inverse.sampling.driver.scheduler import Scheduler
from pymc_inverse.sampling.driver.stopping import get_draw_limits, select_next_length
from pymc_inverse.sampling.driver.traces import CheckpointTrace, MemoryTrace
from pymc_inverse.sampling.driver.workers import can_use_threads, start_workers

_log = logging.getLogger("pymc.inverse")

MAX_LOADED_BYTES = 2**28
# Worker processes are started by default only for a run that is expected to take longer.
_MIN_SECONDS_FOR_PROCESSES = 1.0
_STAT_NAMES = {"model_logp": "lp", "mean_tree_accept": "acceptance_rate"}
_STAT_NAMES |= {"depth": "tree_depth", "tree_size": "n_steps"}


class RunOptions(NamedTuple):
    """The arguments of `sample` that the driver takes."""

    draws: int | None
    ess: float | None
    tune: int | None
    chains: int
    cores: int | None
    random_seed: Any
    var_names: Sequence[str] | None = None
    initvals: Any = None
    target_accept: float | None = None
    init: str = "auto"
    progressbar: Any = True
    progressbar_theme: Any = None
    quiet: bool = False
    mp_ctx: Any = None
    compute_convergence_checks: bool = True


def run_chains(
    model: pm.Model,
    step: Any,
    point: Point,
    options: RunOptions,
    store: CheckpointStore | None,
    seconds_per_draw: float,
) -> xr.DataTree:
    """Run the chains, or extend those of `store`. Without one, Ctrl-C returns the draws so far."""
    run = _Run(model, step, point, options, store, seconds_per_draw)
    draws, max_draws = get_draw_limits(options.draws, options.ess, options.chains)
    chains: Any = slice(None)
    start = time.perf_counter()
    try:
        with limit_blas_threads(), run.progress:
            run.extend_chains(draws)
            while options.ess is not None and (
                length := select_next_length(run.read_free_draws(draws), options.ess, max_draws)
            ):
                run.extend_chains(draws := length)
    except KeyboardInterrupt:
        chains, draws = _select_longest_chains(np.subtract(run.scheduler.draw_counts, run.tune))
        if store is not None or draws <= 0:
            raise
    seconds = time.perf_counter() - start
    result = run.build_result(draws, chains)
    for group in ("posterior", "sample_stats"):
        result[group].attrs |= {"sampling_time": seconds, "tuning_steps": run.tune}
    is_loaded = store is None or options.chains * draws * run.runner.draw_bytes <= MAX_LOADED_BYTES
    if store is not None and is_loaded:
        result.load()
    if not options.quiet:
        message = "Sampling %d chains for %d tuning draws and %d draws each took %.1f seconds."
        _log.info(message, result["posterior"].sizes["chain"], run.tune, draws, seconds)
        log_warning_stats(run.warning_stats)
        if options.compute_convergence_checks and is_loaded:
            warn_of_poor_mixing(result, model, checks_ess=options.ess is None)
    return result


class _Run:
    """The parts of the driver, connected for one call of `sample`."""

    def __init__(
        self,
        model: pm.Model,
        step: Any,
        point: Point,
        options: RunOptions,
        store: CheckpointStore | None,
        seconds_per_draw: float,
    ) -> None:
        self.model, self.point, self.options, self.store = model, point, options, store
        self.seconds_per_draw, chains = seconds_per_draw, options.chains
        rngs = get_random_generator(options.random_seed).spawn(chains)
        seeds = [rng.integers(2**30) for rng in rngs]
        step, points = _initialize_steps(model, step, point, seeds, options)
        self.tune: int = get_default_tune_steps(step, options.tune)
        recorder = select_recorder(model, step, options.var_names, points[0])
        starts = list(zip(rngs, points, strict=True))
        self.runner = ChainRunner(step, recorder, starts, self.tune, store is not None)
        self.use_threads = can_use_threads(self.runner)
        self.runner.needs_state = not (self.use_threads and store is None and options.ess is None)
        columns = [*self.runner.variables, *((name, (), x) for _, name, x in recorder.stats)]
        self.trace = (
            MemoryTrace(columns, chains, self.tune)
            if store is None
            else CheckpointTrace(store, columns, chains, self.tune, points[0])
        )
        states = [store.load_chain(chain) if store else None for chain in range(chains)]
        self.scheduler = Scheduler(states, self.trace.slice_seconds)
        self.progress = SliceProgress(
            step,
            chains,
            self.tune,
            progressbar=False if options.quiet else options.progressbar,
            progressbar_theme=options.progressbar_theme,
        )
        self.warning_stats: list[dict[str, Any]] = []

    def extend_chains(self, draws: int) -> None:
        """Advance every chain to `draws` draws after tuning."""
        options, stop_count = self.options, self.tune + draws
        if options.ess is not None:  # each check loads the draws
            check_memory(self.model, self.point, options.var_names, options.chains * draws)
        self.trace.resize(draws)
        self.warning_stats = []  # a step sums up all its draws in a warning at its last

        def record(chain: int, result: Slice) -> None:
            self.trace.record(chain, result)
            self.warning_stats += result.warning_stats
            self.progress.show(chain, result.draw_count, stop_count, result.last_stats)

        for chain, draw_count in enumerate(self.scheduler.draw_counts):
            self.progress.show(chain, min(draw_count, stop_count), stop_count)
        if tasks := self.scheduler.list_tasks(stop_count):
            seconds = self.seconds_per_draw * sum(stop_count - task.draw_count for task in tasks)
            is_short = not self.use_threads and seconds < _MIN_SECONDS_FOR_PROCESSES
            count = min(select_core_count(options.cores or (1 if is_short else None)), len(tasks))
            with start_workers(
                self.runner, tasks, count, self.use_threads, options.mp_ctx
            ) as submit:
                self.scheduler.run_until(stop_count, submit, count, record)

    def read_free_draws(self, draws: int) -> xr.Dataset:
        """Return the first `draws` draws of the variables whose convergence is checked."""
        columns = zip(self.runner.variables, self.trace.read(draws), strict=False)
        values = {name: np.asarray(column) for (name, _, _), column in columns}
        return select_free_draws(build_dataset(self.model, values, ("chain", "draw")), self.model)

    def build_result(self, draws: int, chains: Any) -> xr.DataTree:
        """Label the first `draws` draws of `chains`, without loading those of a checkpoint."""
        columns = [column[chains] for column in self.trace.read(draws)]
        names = [name for name, _, _ in self.runner.variables]
        by_name = defaultdict(list)
        for (_, name, _), x in zip(self.runner.recorder.stats, columns[len(names) :], strict=True):
            by_name[_STAT_NAMES.get(name, name)].append(np.asarray(x))
        stats = {name: np.stack(x, -1) if len(x) > 1 else x[0] for name, x in by_name.items()}
        values = dict(zip(names, columns, strict=False))
        if self.store is None:
            return build_data_tree(self.model, values, stats)
        placeholders = {name: np.broadcast_to(0.0, x.shape) for name, x in values.items()}
        result = build_data_tree(self.model, placeholders, stats)
        for name, variable in values.items():
            variable = variable.copy(deep=False)
            variable.dims, variable.attrs, variable.encoding = result.posterior[name].dims, {}, {}
            result["posterior"][name] = variable
        return result


def _select_longest_chains(lengths: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the chains, and a common length, that keep the most draws."""
    order = np.argsort(-lengths, kind="stable")
    count = 1 + int(np.argmax(lengths[order] * np.arange(1, len(order) + 1)))
    return np.sort(order[:count]), int(lengths[order[count - 1]])


def _initialize_steps(
    model: pm.Model, step: Any, point: Point, seeds: list[Any], options: RunOptions
) -> tuple[Any, list[Point]]:
    """Return one step for all free variables, and each chain's initial point."""
    if (
        is_complete_step(step, model) and step.pilot is not None
    ):  # it starts at a draw from its reference
        return step, [point] * len(seeds)
    initvals, target_accept = options.initvals, options.target_accept
    nuts_options = {} if target_accept is None else {"target_accept": target_accept}
    given_steps, assigned = assign_step_methods(model, step)
    if not given_steps and list(assigned) == [NUTS]:
        keywords = nuts_options | {"random_seed": seeds, "initvals": initvals, "quiet": True}
        starts, step = pm.init_nuts(init=options.init, chains=len(seeds), model=model, **keywords)
        return step, list(starts)
    functions = make_initial_point_fns_per_chain(
        model=model, overrides=initvals, jitter_rvs=set(), chains=len(seeds)
    )
    starts = [function(seed) for function, seed in zip(functions, seeds, strict=True)]
    step_kwargs = {"nuts": nuts_options} if nuts_options else None
    step = instantiate_steppers(
        model, given_steps, assigned, step_kwargs=step_kwargs, initial_point=starts[0]
    )
    return CompoundStep(step) if isinstance(step, list) else step, starts
