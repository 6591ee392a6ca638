"""`pmi.sample` against nutpie and BlackJAX, in minimum bulk ESS per CPU second.

    python examples/benchmarks/posteriors.py [GROUP or PROBLEM ...] [--samplers NAME ...]
    python examples/benchmarks/posteriors.py startup [GROUP or PROBLEM ...]

Each sampler runs four chains on one core, with its default settings. The time includes search and
warm-up, but not compilation. With `startup` it is the time from a script's start to its result.
Runs are appended to --results and are not repeated, and the tables show every sampler in that file.
In the tables, † marks fewer than three seeds, and ? a rate whose moments have no reference.
Run on Linux, with OPENBLAS_NUM_THREADS=1.
"""

import argparse
import ctypes
import multiprocessing
import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from pathlib import Path

import arviz as az
import numpy as np
import peers
import results
import startup
import xarray as xr
from catalog import GROUPS, POSTERIORS
from catalog.posterior import Posterior
from measure import QUIET, compute_moment_score, get_cpu_seconds, select_unknowns, summarize_draws
from results import MAIN_SAMPLER, Record, Run

import pymc_inverse as pmi


def compile_pmi(posterior: Posterior) -> peers.Sampler:
    compiled = pmi.compile_model(posterior.model)
    return lambda seed: pmi.sample(model=compiled, random_seed=seed, **QUIET)


def warm_up_nutpie(posterior: Posterior, adaptation: str) -> peers.Sampler:
    """Return nutpie's sampler after a short run, which compiles its initial-point function."""
    sample = partial(peers.compile_nutpie(posterior), adaptation=adaptation)
    sample(0, draws=10, tune=20)
    return sample


SAMPLERS: dict[str, Callable[[Posterior], peers.Sampler]] = {
    MAIN_SAMPLER: compile_pmi,
    "nutpie": partial(warm_up_nutpie, adaptation="diag"),
    "nutpie-low-rank": partial(warm_up_nutpie, adaptation="low_rank"),
    "blackjax-nuts": partial(peers.compile_blackjax, adapt=peers.adapt_nuts),
    "blackjax-mclmc": partial(peers.compile_blackjax, adapt=peers.adapt_mclmc),
}
GRADIENT_FREE_GROUP = "black-box"


def concatenate_variables(idata: xr.DataTree, names: list[str]) -> np.ndarray:
    parts = [idata.posterior[name].values for name in names]
    return np.concatenate([x.reshape(*x.shape[:2], -1) for x in parts], axis=-1)


def score_against_reference(idata: xr.DataTree, posterior: Posterior) -> float:
    """Return the largest difference from a published mean or sd, in standard errors."""
    draws = concatenate_variables(idata, list(posterior.reference))
    moments = posterior.reference.values()
    sd = np.concatenate([x.sd for x in moments])
    draw_count = min(x.draw_count for x in moments)
    # The error of a published sd depends on the kurtosis, which only this run can supply.
    centred = draws - draws.mean(axis=(0, 1))
    kurtosis = (centred**4).mean(axis=(0, 1)) / centred.var(axis=(0, 1)) ** 2
    reference = {
        "mean": np.concatenate([x.mean for x in moments]),
        "sd": sd,
        "mean_error": sd / np.sqrt(draw_count),
        "sd_error": sd * np.sqrt((kurtosis - 1) / (4 * draw_count)),
    }
    return compute_moment_score(summarize_draws(draws, max_count=len(sd)), reference)


def summarize_run(idata: xr.DataTree, posterior: Posterior) -> Record:
    draws = concatenate_variables(idata, posterior.variable_names)
    record = summarize_draws(draws)
    record["tail_ess"] = float(az.ess(select_unknowns(draws), method="tail")["x"].min())
    if "sample_stats" in idata.children and "diverging" in idata.sample_stats:
        record["divergent_fraction"] = float(idata.sample_stats["diverging"].mean())
    if "method" in idata.posterior.attrs:
        record["method"] = idata.posterior.attrs["method"]
    if posterior.reference:
        record["reference_score"] = score_against_reference(idata, posterior)
    return record


def call_with_timeout[T](function: Callable[[], T], timeout: float) -> T:
    """Call `function`. After `timeout` CPU seconds SIGPROF ends the process, in any code."""
    signal.setitimer(signal.ITIMER_PROF, timeout)
    result = function()
    signal.setitimer(signal.ITIMER_PROF, 0)
    return result


def measure_rates(runs: list[Run], timeout: float) -> Iterator[tuple[Run, Record]]:
    """Yield the measurements of `runs`, which share one problem."""
    posterior = POSTERIORS[runs[0].problem]()
    compile_sampler = cache(lambda name: SAMPLERS[name](posterior))
    get_solve_count = posterior.get_solve_count or (lambda: 0)
    for run in runs:
        sample = compile_sampler(run.sampler)
        if run.sampler == MAIN_SAMPLER:
            # Functions are compiled when first needed, and which are needed can depend on the seed.
            call_with_timeout(partial(sample, run.seed), timeout)
        start, initial_solve_count = get_cpu_seconds(), get_solve_count()
        idata = call_with_timeout(partial(sample, run.seed), timeout)
        record = {"seconds": get_cpu_seconds() - start} | summarize_run(idata, posterior)
        if posterior.get_solve_count:
            record["solve_count"] = get_solve_count() - initial_solve_count
        yield run, record


def record_run(path: Path, run: Run, record: Record) -> None:
    results.append_record(path, run, record)
    numbers = ", ".join(f"{key} {x:.4g}" for key, x in record.items() if isinstance(x, int | float))
    summary = record.get("failure", numbers)
    print(f"{run.problem}, {run.sampler}, seed {run.seed}: {summary}", flush=True)


def run_rates(runs: list[Run], path: Path, timeout: float) -> None:
    """Measure `runs` in a child process on one core, and start another after each failure."""
    context = multiprocessing.get_context("fork")
    finished_count = context.RawValue(ctypes.c_int, 0)

    def record_remaining_runs() -> None:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        for run, record in measure_rates(runs[finished_count.value :], timeout):
            record_run(path, run, record)
            finished_count.value += 1

    while finished_count.value < len(runs):
        child = context.Process(target=record_remaining_runs)
        child.start()
        child.join()
        if finished_count.value < len(runs):
            is_timeout = child.exitcode == -signal.SIGPROF
            failure = f"timeout at {timeout:g} s" if is_timeout else "error"
            record_run(path, runs[finished_count.value], {"failure": failure})
            finished_count.value += 1


def run_startup(runs: list[Run], path: Path, timeout: float) -> None:
    for run in runs:
        try:
            record = startup.measure_startup(run.problem, run.sampler, run.seed, timeout)
        except subprocess.TimeoutExpired:
            record = {"failure": f"timeout at {timeout:g} s"}
        except subprocess.CalledProcessError:
            record = {"failure": "error"}
        record_run(path, run, record)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "names",
        nargs="*",
        choices=["startup", *GROUPS, *POSTERIORS],
        metavar="NAME",
        help=f"`startup`, problems, or groups ({', '.join(GROUPS)}); by default all groups",
    )
    parser.add_argument(
        "--samplers",
        nargs="*",
        choices=SAMPLERS,
        default=list(SAMPLERS),
        help="the samplers to run; with none, only the tables are printed",
    )
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds")
    parser.add_argument("--results", type=Path, default=Path("build/benchmarks/posteriors.jsonl"))
    parser.add_argument("--rerun", action="store_true", help="repeat runs that have a result")
    parser.add_argument("--details", action="store_true", help="print ESS, R-hat and seconds too")
    parser.add_argument(
        "--timeout",
        type=float,
        default=300,
        help="the CPU seconds of one sampling call, or the wall-clock seconds of a startup script",
    )
    arguments = parser.parse_args()
    for name in ("seeds", "timeout"):
        if not (value := getattr(arguments, name)) > 0:
            parser.error(f"--{name} must be positive, not {value}")
    return arguments


def is_applicable(mode: str, problem: str, sampler: str) -> bool:
    if mode == "startup" and sampler not in startup.CALLS:
        return False
    return sampler == MAIN_SAMPLER or problem not in GROUPS[GRADIENT_FREE_GROUP]


def print_tables(path: Path, mode: str, problems: list[str], has_details: bool) -> None:
    records = results.read_records(path)
    for group, members in GROUPS.items():
        selected = {x: results.group_runs(records, mode, x) for x in members if x in problems}
        if not any(selected.values()):
            continue
        if mode == "startup":
            results.print_startup(group, selected)
            continue
        if has_details:
            results.print_details(group, selected)
        samplers = [x for x in SAMPLERS if any(x in runs for runs in selected.values())]
        results.print_rates(group, selected, samplers)


def main() -> None:
    arguments = parse_arguments()
    mode = "startup" if "startup" in arguments.names else "rate"
    names = [name for name in arguments.names if name != "startup"] or list(GROUPS)
    problems = list(dict.fromkeys(x for name in names for x in GROUPS.get(name, [name])))
    path = arguments.results
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    finished = {} if arguments.rerun else results.read_records(path)
    measure_runs = run_startup if mode == "startup" else run_rates
    for problem in problems:
        samplers = [name for name in arguments.samplers if is_applicable(mode, problem, name)]
        runs = [Run(mode, problem, *pair) for pair in product(samplers, range(arguments.seeds))]
        measure_runs([run for run in runs if run not in finished], path, arguments.timeout)
    print_tables(path, mode, problems, arguments.details)


if __name__ == "__main__":
    main()
