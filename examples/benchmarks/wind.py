"""Skill and speed of `wind.retrieve`.

    python examples/benchmarks/wind.py skill|granules|real-orbit|orbit|mode [--seeds N]

skill:      backscatter simulated from real winds with calibration and correlated errors, with and
            without the forecast; first the held-out scenes, then those tuned on.
granules:   real granules, retrieved one by one: the agreement at their boundaries.
real-orbit: a real orbit from one default call: wall and CPU time, peak memory and a map.
orbit:      a quarter, a half and all of a simulated orbit: wall time, peak memory and ESS.
mode:       minimum bulk ESS per CPU second within one mode of a simulated scene, beside nutpie.

Run with OPENBLAS_NUM_THREADS=1. All but the last need the files that wind_scenes.py describes.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import arviz as az
import numpy as np
import psutil
import pymc as pm
import wind_scenes
import xarray as xr
from measure import QUIET, Clock, get_peak_gib, matches_reference, summarize_draws

import pymc_inverse as pmi
from pymc_inverse import wind

OPTIONS = {"chains": 2, "progressbar": False, "quiet": True}
SHORT = {"draws": 100, "tune": 20}
REAL_ORBIT = "ascat_20170220_041500_metopa_orbit.bufr"


def measure_skill(arguments):
    print("Scene | Seed | dB | Forecast rms | With it: skill, rms, confident, correct | Without")
    tuned, held_out = wind_scenes.load_scenes(arguments.directory)
    for index, (name, scene) in enumerate((held_out | tuned).items()):
        error = wind_scenes.compute_rms(*(scene[f"{c}_background"] - scene[c] for c in "uv"))
        for repeat in range(arguments.seeds):
            seed, decibels = 100 * (repeat + 1) + index, (0.1, 0.2, 0.3)[(index + repeat) % 3]
            cells = [name, str(seed), str(decibels), f"{error:.2f}"]
            for forecast in (True, False):
                swath = wind_scenes.simulate_with_errors(scene, decibels, forecast, seed)
                result = wind.retrieve(swath, **SHORT, random_seed=seed, **OPTIONS)
                scores = wind_scenes.score_retrieval(result["retrieval"], swath).values()
                cells.append("{:.1%}, {:.2f}, {:.0%}, {:.1%}".format(*scores))
            print(" | ".join(cells), flush=True)


def compare_granules(arguments):
    for series in arguments.series:
        retrievals = []
        for path in sorted((arguments.directory / "granules").glob(f"{series}_*")):
            try:
                result = wind.retrieve(wind.read_bufr(path), **SHORT, random_seed=0, **OPTIONS)
            except ValueError as error:  # a granule without open sea
                print(f"{path.name}: {error}")
                result = None
            retrievals.append(result and result["retrieval"])
        for index, pair in enumerate(pairwise(retrievals)):
            if all(pair):
                print(series, index, wind_scenes.count_boundary_cells(pair), flush=True)


def measure_process_tree(cpu_seconds):
    """Return the GiB of this process and its workers, with shared pages counted once (Linux).

    Updates `cpu_seconds`, a dict by process id.
    """
    process, total = psutil.Process(), 0
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += member.memory_full_info().pss
            cpu_seconds[member.pid] = sum(member.cpu_times()[:2])
    return total / 2**30


def retrieve_real_orbit(arguments):
    wind.retrieve(wind.simulate(rows=2, forecast=False), cores=1, **OPTIONS)  # fills Numba's cache
    samples, cpu_seconds, is_finished = [0.0], {}, threading.Event()

    def record_usage():
        while not is_finished.wait(0.5):
            samples.append(measure_process_tree(cpu_seconds))

    threading.Thread(target=record_usage, daemon=True).start()
    start, cpu_start = time.perf_counter(), time.thread_time()
    result = wind.retrieve(wind.read_bufr(arguments.bufr or arguments.directory / REAL_ORBIT))
    seconds, main_seconds = time.perf_counter() - start, time.thread_time() - cpu_start
    is_finished.set()
    workers = [round(value) for pid, value in cpu_seconds.items() if pid != os.getpid()]
    print(f"CPU seconds: {main_seconds:.0f} in the main process, and {workers} in the workers")
    retrieval, (chains, draws, sites, _) = result["retrieval"], result["posterior"]["wind"].shape
    print(
        f"{sites} cells, {chains} chains of {draws} draws: {seconds:.0f} s; peak "
        f"{max(*samples, get_peak_gib()):.2f} GiB with the workers; probability over 95% in "
        f"{int((retrieval['probability'][..., 0] > 0.95).sum()) / sites:.1%} of cells; the chains "
        f"disagree in {int((retrieval['disagreement'] > 0.5).sum()) / sites:.1%}"
    )
    path = arguments.map.with_suffix(".nc")
    xr.DataTree.from_dict({"retrieval": retrieval.dataset}).to_netcdf(path)
    wind.plot_winds(result).get_viz("figure").savefig(arguments.map, dpi=200)
    print(f"The map is {arguments.map}, and its data are in {path}")


def retrieve_orbit_fraction(directory, fraction):
    """Retrieve the first `fraction` of the orbit's sea cells."""
    winds = wind_scenes.read_winds(wind_scenes.ORBIT, directory)
    cumulative_count = winds["u"].notnull().sum("cell").cumsum()
    swath = wind.simulate(
        winds.sel(row=cumulative_count <= fraction * cumulative_count[-1]),
        instrument="ascat",
        random_seed=0,
    )
    start = time.perf_counter()
    result = wind.retrieve(swath, cores=2, random_seed=0, mp_ctx="fork", **OPTIONS)
    seconds = time.perf_counter() - start
    parent, worker = get_peak_gib(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    # Every cell's ESS would take minutes, so every fifth is used.
    draws = result["posterior"]["wind"].values
    ess = az.ess(draws[:, :, ::5], chain_axis=0, draw_axis=1).min(axis=-1)
    return (
        f"{draws[0, 0].size} unknowns: {seconds:.0f} s; peak {parent:.2f} GiB, and {worker:.2f} in "
        f"a worker with shared pages; ESS of 100 in {float((ess >= 100).mean()):.2%} of cells, "
        f"median {np.median(ess):.0f}; {wind_scenes.score_retrieval(result['retrieval'], swath)}"
    )


def measure_orbit_scaling(arguments):
    wind.retrieve(wind.simulate(rows=2), cores=1, **OPTIONS)  # fills Numba's cache
    for fraction in arguments.fractions:
        # A process each, since peak memory cannot be reset.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(
                pool.submit(retrieve_orbit_fraction, arguments.directory, fraction).result(),
                flush=True,
            )


def retrieve(swath, start, seed):
    return wind.retrieve(swath, draws=1000, cores=1, random_seed=seed, **OPTIONS)


def sweeps_only(swath, start, seed):
    with wind.model(swath):
        step = pmi.steps.LabelGibbs(jumps=0, search=False)
        options = {"initvals": start, "var_names": ["wind"], "random_seed": seed}
        return pm.sample(1000, tune=20, chains=2, step=step, **options, **QUIET)


def hilbert_hmc(swath, start, seed):
    with wind.model(swath):
        step = pmi.HilbertHMC(reference=pmi.laplace(1, form="banded", initvals=start))
        options = {"initvals": start, "var_names": ["wind"], "random_seed": seed}
        return pm.sample(1000, chains=2, step=step, **options, **QUIET)


def nutpie(swath, start, seed):
    import nutpie

    model = wind.model(swath)
    with Clock.compilation():
        compiled = nutpie.compile_pymc_model(
            model, initial_points=start, jitter_rvs=set(), var_names=["wind"]
        )
    return nutpie.sample(compiled, chains=2, cores=1, seed=seed, progress_bar=False)


def compare_within_mode(arguments):
    """Strong winds leave one mode. All but `retrieve` are started in it, at the true wind."""
    steady, rates = wind.Prior(2.5, 215, 0.22, 0.5, mean=(9.0, 6.0)), {}
    methods = [
        m for m in (retrieve, sweeps_only, hilbert_hmc, nutpie) if m.__name__ not in arguments.skip
    ]
    for seed in range(arguments.seeds):
        swath, reference = wind.simulate(prior=steady, random_seed=seed), None
        start = {"wind": np.stack([swath["u"].values.ravel(), swath["v"].values.ravel()], axis=1)}
        for method in methods:
            result, seconds, compiling = Clock.time(partial(method, swath, start, seed))
            run = summarize_draws(
                result["posterior"]["wind"].values.reshape(2, 1000, -1), at_most=722
            )
            reference = reference or run
            rates.setdefault(method.__name__, []).append(run["ess"] / seconds)
            print(
                f"{method.__name__}, seed {seed}: minimum ESS {run['ess']:.0f} in {seconds:.1f} s "
                f"(+{compiling:.1f} compiling), R-hat {run['rhat']:.3f}, "
                f"converged and agrees with the first: {matches_reference(run, reference)}",
                flush=True,
            )
    for name, values in rates.items():
        ratios = np.divide(values, rates.get("nutpie", np.nan))
        print(f"{name}: {statistics.median(values):.1f} a second, {np.median(ratios):.1f} x nutpie")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {
        "skill": measure_skill,
        "granules": compare_granules,
        "real-orbit": retrieve_real_orbit,
    }
    parts |= {"orbit": measure_orbit_scaling, "mode": compare_within_mode}
    parser.add_argument("part", choices=parts)
    parser.add_argument("--series", nargs="*", default=["h101", "h16"], help="for `granules`")
    parser.add_argument("--bufr", type=Path, nargs="*", help="other files for `real-orbit`")
    parser.add_argument("--map", type=Path, default=Path("orbit.png"), help="for `real-orbit`")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--fractions", type=float, nargs="*", default=[0.25, 0.5, 1])
    parser.add_argument(
        "--skip", nargs="*", default=[], help="methods that `compare_within_mode` leaves out"
    )
    parser.add_argument("--directory", type=Path, default=wind_scenes.DATA_DIRECTORY)
    arguments = parser.parse_args()
    parts[arguments.part](arguments)
