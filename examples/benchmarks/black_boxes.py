"""Gradient-free sampling against PyMC, CUQIpy and tinyDA, in minimum bulk ESS per CPU second.

python -m venv .venv-peers && .venv-peers/bin/pip install cuqipy tinyDA ray "matplotlib<3.10"
OPENBLAS_NUM_THREADS=1 python examples/benchmarks/black_boxes.py
"""

import subprocess
from pathlib import Path

import numpy as np
import pymc as pm
import table
from catalog.fields import build_model
from fresh import FRESH_SOLVERS
from measure import QUIET, Clock
from solvers import SOLVERS

import pymc_inverse as pmi


def sample_differential_evolution(seed):
    idata = pm.sample(
        40_000, tune=10_000, step=pm.DEMetropolisZ(), chains=2, random_seed=seed, **QUIET
    )
    return idata.isel(draw=slice(None, None, 10))


IN_PROCESS_SAMPLERS = {
    "pmi.sample": lambda seed: pmi.sample(random_seed=seed, **QUIET),
    "pymc-demetropolisz": sample_differential_evolution,
}


def run_method(problem, method, seed, arguments, samplers=IN_PROCESS_SAMPLERS):
    if method not in samplers:
        script, output = (
            Path(__file__).with_name("other_libraries.py"),
            arguments.output_directory / "run.npz",
        )
        command = [arguments.peer_python, script, method, problem, str(seed), output]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        with np.load(output) as saved:
            return saved["draws"], {key: float(saved[key]) for key in ("seconds", "solves")}
    solver = (SOLVERS | FRESH_SOLVERS)[problem]()
    with build_model(solver, solver.simulate_data()):
        idata, seconds, compile_seconds = Clock.time(lambda: samplers[method](seed))
    costs = {"seconds": seconds, "solves": solver.solves, "compiling": compile_seconds}
    return idata.posterior["u"].values, costs


def add_peer_option(parser):
    parser.add_argument("--peer-python", default=".venv-peers/bin/python")


if __name__ == "__main__":
    methods = [*IN_PROCESS_SAMPLERS, "cuqipy-pcn", "tinyda-pcn", "tinyda-adaptive"]
    table.main(
        __doc__,
        [*FRESH_SOLVERS, *list(SOLVERS)[:3]],
        methods,
        run_method,
        "pmi.sample",
        add_peer_option,
    )
