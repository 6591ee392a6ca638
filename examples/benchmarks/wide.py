"""Times every public function and step, in each configuration, on the problems of `fresh.py`.

    python examples/benchmarks/wide.py [PART ...] [--peer-python PATH]

With no PART it runs them all. Run with OPENBLAS_NUM_THREADS=1, on a machine that is otherwise idle.
"""

import argparse
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from functools import cache, partial
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from black_boxes import add_peer_option
from catalog.fields import build_model
from fresh import FRESH_SOLVERS
from measure import Clock, summarize_draws

import pymc_inverse as pmi
from pymc_inverse import diagnostics, ozone, plots, wind

SCRIPT_DIRECTORY, TIMEOUT = Path(__file__).parent, 20
SIZES = ("kinetics-5", "gravity-256")
CONFIGURATIONS = [
    (name, graph, cores) for name in SIZES for graph in (True, False) for cores in (1, 2)
]
OPTIONS = {"random_seed": 0, "progressbar": False}
FORKED = {"mp_ctx": "fork"}  # as this package's own calls are by default


@cache
def get_model(name, graph, coarse=False):
    solver = FRESH_SOLVERS[name]()
    data, solver.coarse = solver.simulate_data(), coarse
    return build_model(solver, data, as_graph=graph)


def time_call(call):
    """Return a call's result and its seconds without compilation, or why it has no result."""

    def raise_on_timeout(*_):
        if Clock.depth or time.perf_counter() - start - Clock.compiling < TIMEOUT:
            return signal.alarm(1)
        raise TimeoutError

    signal.signal(signal.SIGALRM, raise_on_timeout)
    signal.alarm(TIMEOUT)
    Clock.compiling, start = 0.0, time.perf_counter()
    try:
        return call(), time.perf_counter() - start - Clock.compiling
    except TimeoutError:
        return f"over {TIMEOUT} s", None
    except pmi.CollapsedWeightsError:
        return "collapses", None
    finally:
        signal.alarm(0)
        plt.close("all")


def print_rows(calls, format_cell):
    """Print a row for each call. A call takes a configuration, and is false if inapplicable."""
    headings = (
        f"{n}, {'graph' if graph else 'black box'}, {cores}" for n, graph, cores in CONFIGURATIONS
    )
    print("\n| |", " | ".join(headings), "|")
    for label, prepare in calls.items():
        cells = []
        for configuration in CONFIGURATIONS:
            with get_model(*configuration[:2]):
                call = prepare(*configuration)
                result, seconds = time_call(call) if call else ("", None)
            cells.append(result if seconds is None else format_cell(result, seconds))
        print(f"| `{label}` |", " | ".join(cells), "|", flush=True)


def time_steps(_):
    """ESS per second of two chains, through `pm.sample` and `pmi.sample`."""

    def prepare_step(step, graphs=(True, False), draws=500, **options):
        def prepare(name, graph, cores):
            coarse = [get_model(name, graph, True)] if step is pmi.DelayedAcceptance else []
            keywords = {"chains": 2, "cores": cores, "quiet": True} | OPTIONS | FORKED | options
            run = partial(pm.sample if step else pmi.sample, compute_convergence_checks=False)
            return graph in graphs and (lambda: run(draws, step=step and step(*coarse), **keywords))

        return prepare

    def format_rate(idata, seconds):
        result = summarize_draws(idata.posterior["u"].values, 60)
        return f"{result['ess'] / seconds:,.0f}" if result["rhat"] < 1.05 else "not converged"

    calls = {
        "pm.NUTS": prepare_step(pm.NUTS, [True], tune=500),
        "pm.DEMetropolisZ": prepare_step(pm.DEMetropolisZ, draws=10_000, tune=5000),
        "pmi.sample": prepare_step(None),
        "HilbertHMC": prepare_step(pmi.HilbertHMC, [True]),
        "EmulatedHMC": prepare_step(pmi.EmulatedHMC, [False]),
    }
    others = "PCN EllipticalSlice Independence DelayedAcceptance ModeJump ParallelTempering SCAM"
    names = [*others.split(), "AdaptiveMetropolis", "RandomWalk"]
    print_rows(calls | {name: prepare_step(getattr(pmi, name)) for name in names}, format_rate)


def time_functions(_):
    """Seconds of each function on its default settings."""

    def prepare_serial(call):
        return lambda name, graph, cores: cores == 1 and call

    def prepare_parallel(function, **options):
        return lambda name, graph, cores: partial(function, cores=cores, **OPTIONS | options)

    def update_once(cores, progressbar, **options):
        tracker = pmi.Filter(cores=cores, **options)
        tracker.update({"data": pm.modelcontext(None)["data"].get_value()})
        return tracker.result()

    calls = {
        "pm.find_MAP": prepare_serial(partial(pm.find_MAP, progressbar=False)),
        "least_squares": prepare_serial(pmi.least_squares),
        "laplace": prepare_serial(pmi.laplace),
        "pm.sample_smc": prepare_parallel(pm.sample_smc, draws=1000, chains=2, **FORKED),
    }
    for name in ("sample_smc", "sample_importance", "sample_pmc", "ensemble_inversion"):
        calls[name] = prepare_parallel(getattr(pmi, name))
    calls["Filter, kalman"] = prepare_parallel(update_once, method="kalman", linearise=True)
    for method in ("ensemble", "particle"):
        calls[f"Filter, {method}"] = prepare_parallel(update_once, method=method)
    print_rows(calls, lambda _, seconds: f"{seconds:.2f}")


def time_postprocessing(_):
    """Seconds to convert, save, diagnose and plot 4,000 draws."""

    @cache
    def get_draws(model):
        times = []
        record_time = lambda **_: times.append(time.perf_counter())  # noqa: E731
        idata = pmi.sample(cores=1, callback=record_time, quiet=True, **OPTIONS)
        print(f"(From the last draw to the result: {time.perf_counter() - times[-1]:.2f} s)")
        return idata

    def prepare_on_draws(function):
        return lambda name, graph, cores: (
            cores == 1 and partial(function, get_draws(get_model(name, graph)))
        )

    directory = tempfile.TemporaryDirectory()
    calls = {
        "az.summary": az.summary,
        "to_netcdf": lambda idata: idata.posterior.to_dataset().to_netcdf(f"{directory.name}/u.nc"),
        "approximation_error": lambda _: pmi.approximation_error(pmi.laplace(), random_seed=0),
        "averaging_kernel": lambda idata: diagnostics.averaging_kernel(idata, "u"),
        "plot_field": lambda idata: plots.plot_field(idata, "u"),
        "plot_fit": plots.plot_fit,
    }
    names = "diagnose chi_square information information_gain well_posedness prior_sensitivity"
    calls |= {name: getattr(diagnostics, name) for name in names.split()}
    print_rows(
        {name: prepare_on_draws(call) for name, call in calls.items()}, lambda _, s: f"{s:.2f}"
    )


def time_applications(_):
    """Seconds of each retrieval, on one core and on two."""
    cases = {
        "ozone, 15 rays": (ozone, {"altitude": np.arange(15, 60, 3)}),
        "ozone, 70 rays": (ozone, {}),
        "wind, 8 rows": (wind, {"rows": 8}),
        "wind, 80 rows": (wind, {"rows": 80}),
    }
    print("\n| | 1 | 2 |")
    for label, (module, options) in cases.items():
        data = module.simulate(random_seed=7, **options)
        runs = (time_call(partial(module.retrieve, data, cores=n, **OPTIONS)) for n in (1, 2))
        print(f"| {label} |", " | ".join(f"{s:.1f}" if s else reason for reason, s in runs), "|")


SUBPROCESS_CODE = """
import time, pymc as pm
start = time.perf_counter()
import pymc_inverse as pmi
imported = time.perf_counter() - start
from catalog.fields import build_model
from fresh import Sounder
from measure import get_peak_gib
solver = Sounder({size})
with build_model(solver, solver.simulate_data(), {graph}):
    start = time.perf_counter()
    {call}
print(f"{{imported:.3f}} | {{time.perf_counter() - start:.1f}} | {{get_peak_gib():.2f}} |")
"""
SAMPLE = "{}.sample(chains=2, cores=1, quiet=True, random_seed=0, compute_convergence_checks=False)"


def run_in_subprocess(label, call, size, graph, env=None):
    code = SUBPROCESS_CODE.format(size=size, graph=graph, call=call)
    print(f"| {label} | {size} | {'graph' if graph else 'black box'} | ", end="", flush=True)
    subprocess.run(
        [sys.executable, "-W", "ignore", "-c", code], cwd=SCRIPT_DIRECTORY, env=env, check=True
    )


def time_startup(_):
    """A complete small run in a new process, with empty caches and then with full ones."""
    print("\n| Call | Unknowns | Model | Import (s) | Run (s) | Peak GiB |")
    for library, graph in [("pm", True), ("pmi", True), ("pmi", False)]:
        with tempfile.TemporaryDirectory() as directory:
            caches = {
                "NUMBA_CACHE_DIR": directory,
                "PYTENSOR_FLAGS": f"base_compiledir={directory}",
            }
            for state in ("cold", "cached"):
                label = f"`{library}.sample`, {state}"
                run_in_subprocess(label, SAMPLE.format(library), 32, graph, os.environ | caches)


def measure_memory(_):
    """Peak memory at the large size and at ten times that, compilation included."""
    print("\n| Call | Unknowns | Model | Import (s) | Run (s) | Peak GiB |")
    for label, call, graph in [
        ("`pmi.sample`", SAMPLE.format("pmi"), True),
        ("`pmi.sample`", SAMPLE.format("pmi"), False),
        ("`laplace`", "pmi.laplace()", True),
        ("`ensemble_inversion`", "pmi.ensemble_inversion(cores=1, progressbar=False)", False),
    ]:
        for size in (256, 2560):
            run_in_subprocess(label, call, size, graph)


def compare_peers(arguments):
    """`pmi.sample` against the other libraries."""
    peer_arguments = ["--peer-python", arguments.peer_python]
    run_script("posteriors.py", "fresh")
    run_script("black_boxes.py", "--problems", *FRESH_SOLVERS, *peer_arguments)


def time_components(_):
    """Ops and priors."""
    run_script("ops.py")
    run_script("priors.py")


def run_script(name, *arguments):
    subprocess.run([sys.executable, SCRIPT_DIRECTORY / name, *arguments], check=True)


if __name__ == "__main__":
    known = {
        "steps": time_steps,
        "functions": time_functions,
        "results": time_postprocessing,
        "applications": time_applications,
        "startup": time_startup,
        "memory": measure_memory,
        "parts": time_components,
        "peers": compare_peers,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=known, metavar="PART", help=", ".join(known))
    add_peer_option(parser)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("pymc").setLevel(logging.CRITICAL)
    for name in arguments.parts or known:
        print(f"\n{known[name].__doc__}", flush=True)
        known[name](arguments)
