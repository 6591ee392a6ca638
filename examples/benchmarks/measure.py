"""Benchmark measurements: CPU seconds without compilation, and the minimum bulk ESS."""

import contextlib
import functools
import os
import time
from pathlib import Path

import arviz as az
import numba.core.dispatcher
import numpy as np
import pymc as pm
import pymc.initial_point
import pymc.sampling.mcmc
import pytensor.compile.maker
import xarray as xr

import pymc_inverse.backends.numba
import pymc_inverse.model.block
import pymc_inverse.model.posterior
import pymc_inverse.model.results

QUIET = {"cores": 1, "quiet": True, "compute_convergence_checks": False}
MAX_RHAT = 1.05
# The largest difference between two estimates of a mean or an sd, in standard errors.
MAX_SCORE = 5


def get_cpu_seconds():
    """Return the CPU time of this process and of its terminated children."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def get_peak_gib():
    """Return this process's peak memory on Linux. `getrusage` would count its parent's too."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20


class Clock:
    """Splits CPU time into building graphs and compiling them, and everything else."""

    compiling = 0.0
    depth = 0

    @classmethod
    @contextlib.contextmanager
    def compilation(cls):
        cls.depth += 1
        start = time.process_time()
        try:
            yield
        finally:
            cls.depth -= 1
            cls.compiling += 0 if cls.depth else time.process_time() - start

    @classmethod
    def time(cls, run):
        """Return what `run` returns, its seconds of sampling and its seconds of compiling."""
        cls.compiling, start = 0.0, get_cpu_seconds()
        result = run()
        return result, get_cpu_seconds() - start - cls.compiling, cls.compiling


def _count_as_compilation(owner, name):
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args, **kwargs):
        with Clock.compilation():
            return original(*args, **kwargs)

    setattr(owner, name, wrapped)


for _owner, _name in [
    (numba.core.dispatcher.Dispatcher, "compile"),
    (pytensor.compile.maker.FunctionMaker, "__init__"),
    (pytensor.compile.maker.FunctionMaker, "create"),
    (pm.Model, "logp"),
    (pm.Model, "logp_dlogp_function"),
    (pm.Model, "replace_rvs_by_values"),
    (pymc.initial_point, "make_initial_point_expression"),
    (pymc.sampling.mcmc, "assign_step_methods"),
    (pymc_inverse.model.posterior, "build_gradient"),
    (pymc_inverse.model.posterior.Problem, "__init__"),
    (pymc_inverse.model.block.Block, "__init__"),
    (pymc_inverse.backends.numba.CompiledGraph, "__init__"),
    (pymc_inverse.model.results.Quantities, "__init__"),
]:
    _count_as_compilation(_owner, _name)


def concatenate_unknowns(posterior):
    """Return the user-facing variables, concatenated, as (chain, draw, value)."""
    names = [
        name for name in posterior.data_vars if not name.endswith(("_white_", "__", "predicted"))
    ]
    parts = [posterior[name].values for name in sorted(names)]
    return np.concatenate([x.reshape(*x.shape[:2], -1) for x in parts], axis=-1)


def select_unknowns(draws, max_count=300):
    """Return up to `max_count` evenly spaced unknowns and the first two, as the variable "x"."""
    size = draws.shape[-1]
    indices = np.union1d(np.linspace(0, size - 1, max_count).astype(int), range(min(size, 2)))
    return xr.DataArray(draws[..., indices], dims=("chain", "draw", "value"), name="x").to_dataset()


def summarize_draws(draws, max_count=300):
    """Return the moments, the minimum ESS and the maximum R-hat of the `select_unknowns`."""
    data = select_unknowns(draws, max_count)
    mean = data["x"].mean(("chain", "draw"))
    return {
        "mean": mean.values,
        "sd": data["x"].std(("chain", "draw")).values,
        "mean_error": az.mcse(data)["x"].values,
        "sd_error": az.mcse(data, method="sd")["x"].values,
        "ess": float(az.ess(data)["x"].min()),
        "rhat": float(az.rhat(data)["x"].max()),
    }


def compute_moment_score(run, reference):
    """Return the largest difference between two sets of means and sds, in standard errors."""
    scores = [
        np.abs(run[k] - reference[k]) / np.hypot(run[f"{k}_error"], reference[f"{k}_error"])
        for k in ("mean", "sd")
    ]
    return float(np.max(scores))


def matches_reference(run, reference):
    """Return whether a run has converged, with moments within `MAX_SCORE` of `reference`."""
    return run["rhat"] < MAX_RHAT and compute_moment_score(run, reference) < MAX_SCORE
