"""The diagnostics: `measure_speed` on 10,000 unknowns, and the `false-alarms` of `diagnose`."""

import sys
import tracemalloc

import numpy as np
import pymc as pm
import xarray as xr
from measure import QUIET, Clock
from scipy import signal

import pymc_inverse as pmi
from pymc_inverse.diagnostics.autocorrelation import AutocorrelationTest


def measure_speed():
    """Time each diagnostic against the sampling, and trace its peak memory in a second call."""
    tools = pmi.diagnostics
    print("| Problem | Call | CPU seconds | Over sampling | New solves | Peak MB |")
    for name, build in {
        "Darcy": lambda size: pmi.problems.darcy_1d(size, noise=0.05, seed=1),
        "Deconvolution": pmi.problems.deconvolution,
    }.items():
        coarse = pmi.sample(model=build(1000), random_seed=0, **QUIET)
        with build(10_000):
            idata, sampling_seconds, _ = Clock.time(lambda: pmi.sample(random_seed=0, **QUIET))
            print(f"| {name} | `sample` | {sampling_seconds:.2f} | 1 | | |", flush=True)
            calls = {
                "diagnose": (tools.diagnose, idata),
                "chi_square": (tools.chi_square, idata),
                "information": (tools.information, idata),
                "averaging_kernel": (tools.averaging_kernel, idata, "u"),
                "well_posedness": (tools.well_posedness, idata),
                "information_gain": (tools.information_gain, idata),
                "prior_sensitivity": (tools.prior_sensitivity, idata),
                "mesh_convergence": (tools.mesh_convergence, [coarse, idata]),
                "approximation_error": (tools.approximation_error, pmi.laplace(10, random_seed=0)),
            }
            for label, (function, *arguments) in calls.items():
                report, seconds, _ = Clock.time(lambda f=function, a=arguments: f(*a))
                tracemalloc.start()
                function(*arguments)
                peak = tracemalloc.get_traced_memory()[1] / 2**20
                tracemalloc.stop()
                solve_count = report.attrs.get("solves", 0)
                figures = f"{seconds:.2f} | {seconds / sampling_seconds:.2f} | {solve_count:,}"
                print(f"| {name} | `{label}` | {figures} | {peak:.0f} |", flush=True)


def count_false_alarms():
    """Count the problems that `diagnose` finds in correct chains with an ESS of 400."""
    rng, rho = np.random.default_rng(0), 2 / 3

    def draw_chains(size):
        noise = rng.standard_normal((4, 500, size))
        noise[:, 1:] *= np.sqrt(1 - rho**2)
        return signal.lfilter([1], [1, -rho], noise, axis=1)

    def build_result(draws):
        posterior = xr.Dataset({"u": (("chain", "draw", "x"), draws)})
        return xr.DataTree.from_dict({"posterior": posterior})

    print("| Unknowns | Checks | Runs | False alarms | Runs with R-hat over 1.01 |")
    for size, runs, with_model in [(10, 200, True), (10_000, 100, False)]:
        alarm_count = naive_count = 0
        for _ in range(runs):
            draws, model = draw_chains(size), None
            if with_model:  # new data from the prior and the noise, and their exact posterior
                noise = np.geomspace(0.01, 3, size)
                data = rng.normal(0, np.hypot(1, noise))
                draws = (data + draws * noise * np.hypot(1, noise)) / (1 + noise**2)
                with pm.Model() as model:
                    pm.Normal("y", pm.Normal("u", shape=size), noise, observed=data)
            report = pmi.diagnose(build_result(draws), model=model, random_seed=rng)
            alarm_count += not report["trusted"]
            naive_count += float(report["finding"].values[0].split("reaches ")[1].split()[0]) > 1.01
        checks = "all" if with_model else "mixing"
        print(f"| {size:,} | {checks} | {runs} | {alarm_count} | {naive_count} |", flush=True)


def count_autocorrelation_false_alarms(run_count=10_000):
    """Count p-values under 0.001 for exact posterior draws of a level under independent noise."""
    rng, model = np.random.default_rng(0), pm.Model()
    print("| Data shape | Runs | False alarms |")
    for shape in [(30,), (300,), (20, 5)]:
        alarm_count, precision = 0, 1 + np.prod(shape)
        for _ in range(run_count):
            data = rng.normal(rng.normal(), 1, shape)
            levels = rng.normal(data.sum() / precision, precision**-0.5, (20, *[1] * len(shape)))
            test = AutocorrelationTest(model, {"y": np.zeros(shape, bool)})
            test.add_draws({"y": data - levels})
            alarm_count += test.get_most_significant().p_value < 0.001
        print(f"| {shape} | {run_count:,} | {alarm_count} |", flush=True)


PARTS = {
    "speed": measure_speed,
    "false-alarms": count_false_alarms,
    "autocorrelation": count_autocorrelation_false_alarms,
}
for part in sys.argv[1:] or PARTS:
    PARTS[part]()
