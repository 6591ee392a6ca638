"""The CPU time of one evaluation on 100,000 and on 1,000,000 simulated data points.

    python examples/benchmarks/data_scaling.py [MODEL ...] [--compiled]

The functions are the log density, its gradient, and the residuals of a Gauss-Newton fit. With
`--compiled`, the models go through `compile_model`, whose data may have any length.
"""

import argparse
import time

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pymc_inverse as pmi
from pymc_inverse.model.linearization.sum_of_squares import ResidualForm
from pymc_inverse.runtime.target import call_function
from pymc_inverse.sampling.full_problem import build_full_problem

MODELS = ["regression", "curve", "unknown-noise", "counts"]


def build_model(name, count):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        b = pm.Normal("b", 0, 2.5, shape=3)
        if name in ("regression", "counts"):
            mean = pm.Data("design", rng.normal(0, 0.3, (count, 3))) @ b
        else:
            mean = b[0] * pt.exp(-b[1] * pm.Data("times", rng.uniform(0, 3, count))) + b[2]
        if name == "counts":
            pm.Poisson("y", pt.exp(mean), observed=pm.Data("data", rng.poisson(1, count)))
        else:
            sigma = 0.3 if name == "curve" else pm.HalfNormal("sigma", 2.5)
            pm.Normal("y", mean, sigma, observed=pm.Data("data", rng.normal(size=count)))
    return model


def time_functions(model, count):
    """Return the median microseconds of each function that the model has."""
    problem = build_full_problem(model)
    z, out = np.full(problem.size, 0.1), np.zeros(count)
    functions = {"density": problem.get_target().function}
    functions["gradient"] = problem.get_target(True).function
    if form := ResidualForm.from_problem(problem, z):
        functions["residuals"] = form._compiled.get_function()
    medians = {}
    for name, function in functions.items():
        clock = []
        for _ in range(16):
            call_function(function, z, out, 1.0)
            clock.append(time.process_time())
        medians[name] = 1e6 * np.median(np.diff(clock))
    return medians


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=MODELS)
    parser.add_argument("--compiled", action="store_true")
    arguments = parser.parse_args()
    prepare = pmi.compile_model if arguments.compiled else lambda model: model
    print("| Model | Function | µs for 100,000 | µs for 1,000,000 | Ratio |")
    for name in arguments.models or MODELS:
        small, large = (time_functions(prepare(build_model(name, n)), n) for n in (10**5, 10**6))
        for key, cost in small.items():
            cells = f"{cost:,.0f} | {large[key]:,.0f} | {large[key] / cost:.1f}"
            print(f"| {name} | {key} | {cells} |", flush=True)
