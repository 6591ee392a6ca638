"""The problems of `fresh.py` as graphs, and those of `pmi.problems`, all with whitened priors.

All data but Aristoff and Bangerth's are simulated.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from fresh import FRESH_SOLVERS
from solvers import Solver

import pymc_inverse as pmi
from catalog.posterior import DATA_DIRECTORY, Posterior


def build_model(solver: Solver, data: np.ndarray, as_graph: bool = False) -> pm.Model:
    with pm.Model(model=None) as model:
        u = pm.Normal("u", shape=solver.size)
        fit = solver.solve(u, pt) if as_graph else pmi.ForwardModel(solver, data.shape)(u)
        pm.Normal("y", fit, solver.noise, observed=pm.Data("data", data))
    return model


def build_fresh(create_solver: Callable[[], Solver]) -> Posterior:
    solver = create_solver()
    return Posterior(build_model(solver, solver.simulate_data(), as_graph=True))


def build_simulated(function_name: str, *arguments: int, **options: float) -> Posterior:
    # The samplers were developed on the data of another seed.
    return Posterior(getattr(pmi.problems, function_name)(*arguments, seed=1, **options))


def build_aristoff_bangerth() -> Posterior:
    path = DATA_DIRECTORY / "aristoff_bangerth_measurements.csv"
    measurements = np.loadtxt(path, delimiter=",", skiprows=1)[:, -1]
    return Posterior(pmi.problems.aristoff_bangerth(measurements))


FRESH_BUILDERS = {name: partial(build_fresh, create) for name, create in FRESH_SOLVERS.items()}
DEVELOPMENT_BUILDERS = {
    "deconvolution-128": partial(build_simulated, "deconvolution", 128),
    "deconvolution-1024": partial(build_simulated, "deconvolution", 1024),
    "tomography-32x32": partial(build_simulated, "tomography"),
    "darcy-1024-weak": partial(build_simulated, "darcy_1d", noise=0.05),
    "darcy-1024-sharp": partial(build_simulated, "darcy_1d", noise=0.01),
    "darcy-33x33": partial(build_simulated, "darcy_2d"),
    "counts-256": partial(build_simulated, "photon_counts"),
    "hierarchical-256": partial(build_simulated, "hierarchical"),
    "spikes-128": partial(build_simulated, "sparse_spikes"),
    "aristoff-bangerth": build_aristoff_bangerth,
}
