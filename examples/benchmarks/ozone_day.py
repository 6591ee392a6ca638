"""The cost of the ozone model's gradient, and of a day's retrievals. All spectra are simulated.

    python examples/benchmarks/ozone_day.py gradient
    python examples/benchmarks/ozone_day.py day [--count 450] [--cores 2] [--with-air]

A day's occultations have 60 to 80 uneven rays by 1,416 wavelengths, truths from the prior, and
noise from 1% to 10%. Simulating them is part of the time. A smaller `--count` runs the first so
many of them. Run with OPENBLAS_NUM_THREADS=1.
"""

import argparse
import os
import tempfile
import threading
import time
import timeit
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from pymc_inverse import ozone
from pymc_inverse.optimize.objective import evaluate_gradients
from pymc_inverse.ozone.models import Inversion
from pymc_inverse.ozone.optics import Options
from pymc_inverse.ozone.sampler import load_model
from pymc_inverse.sampling.full_problem import build_full_problem

SPECIES = ["O3", "NO2", "NO3", "aerosol", "air"]


def measure_microseconds(function, number):
    return 1e6 * min(timeit.repeat(function, number=number, repeat=7)) / number


def measure_gradient(arguments):
    occultation = ozone.simulate(random_seed=0)
    for resolution in (None, 1.2):
        inversion = Inversion(occultation, "joint", Options(resolution=resolution))
        problem = build_full_problem(load_model(inversion))
        target, points = problem.get_target(True), np.zeros((50, problem.size))
        cost = measure_microseconds(partial(evaluate_gradients, target, points), 1) / len(points)
        print(f"Value and gradient, resolution={resolution}: {cost:.0f} µs")
    optics = inversion.optics
    exponents = -np.minimum(optics.compute_columns(optics.medians) @ optics.sections, 500)
    alone = measure_microseconds(partial(np.exp, exponents, out=np.empty_like(exponents)), 50)
    print(f"NumPy's exp of {exponents.size:,} depths alone: {alone:.0f} µs")


def simulate_occultation(index, with_air, truths=None):
    rng = np.random.default_rng([450, index])
    steps = np.linspace(1.0, rng.uniform(1.5, 3), rng.integers(60, 81)).cumsum()
    altitude = np.interp(steps, steps[[0, -1]], [rng.uniform(8, 16), rng.uniform(85, 105)])
    noise = 10 ** rng.uniform(-2, -1)
    data = ozone.simulate("prior", altitude=altitude, noise=noise, random_seed=rng)
    if truths is not None:
        np.savez(truths / f"{index}", noise=noise, **{x: data[f"true_{x}"] for x in SPECIES})
    return data.assign(air=data["true_air"]) if with_air else data


def get_cpu_seconds():
    return sum(os.times()[:4])


@contextmanager
def get_peak_memory():
    """Sample the memory of this process and its workers; on Linux, shared pages count once."""
    samples, done = [], threading.Event()

    def watch():
        while not done.wait(2):
            with suppress(psutil.Error):  # a worker may end meanwhile
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                infos = [process.memory_full_info() for process in family]
                samples.append(sum(getattr(info, "pss", info.rss) for info in infos))

    threading.Thread(target=watch, daemon=True).start()
    yield samples
    done.set()


def measure_day(arguments):
    scratch = tempfile.TemporaryDirectory()
    truths = Path(scratch.name)
    sources = [
        partial(simulate_occultation, i, arguments.with_air, truths) for i in range(arguments.count)
    ]
    ozone.retrieve_many(sources[:1], progressbar=False)  # compiles, or loads the cache
    start, used = time.perf_counter(), get_cpu_seconds()
    with tempfile.TemporaryDirectory() as folder, get_peak_memory() as peak:
        result = ozone.retrieve_many(sources, folder, cores=arguments.cores, random_seed=0)
    each = (get_cpu_seconds() - used) / arguments.count
    minutes = (time.perf_counter() - start) / 60
    print(
        f"{arguments.count} occultations in {minutes:.1f} minutes, which is "
        f"{minutes * 450 / arguments.count:.1f} for 450, and {each:.2f} CPU seconds each\n"
        f"{int((result.error != '').sum())} failed and {int((result.warning != '').sum())} are "
        f"with a warning; minimum ESS {result.least_ess.min():.0f}; draws a chain: median "
        f"{result.draws.median():.0f}, most {result.draws.max():.0f}"
        f"\nPeak memory of all processes together: {max(peak, default=np.nan) / 1e9:.2f} GB"
    )
    print_coverage(result, [dict(np.load(truths / f"{i}.npz")) for i in range(arguments.count)])


def print_coverage(result, truths):
    """Print the share of 90% intervals that hold the truth."""
    bright = np.array([truth["noise"] < 10**-1.5 for truth in truths])
    for name in SPECIES:
        bounds = zip(result[f"{name}_lower"].values, result[f"{name}_upper"].values, strict=True)
        fractions = np.array(
            [
                np.mean((low[: len(x)] < x) & (x < high[: len(x)]))
                for (low, high), x in zip(bounds, (own[name] for own in truths), strict=True)
            ]
        )
        print(
            f"{name}: {fractions[bright].mean():.1%} bright, {fractions[~bright].mean():.1%} dim, "
            f"{fractions.mean():.1%} ± {fractions.std(ddof=1) / np.sqrt(len(fractions)):.1%} in all"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["gradient", "day"])
    parser.add_argument("--count", type=int, default=450)
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--with-air", action="store_true", help="give each retrieval the air")
    arguments = parser.parse_args()
    {"gradient": measure_gradient, "day": measure_day}[arguments.part](arguments)
