"""The runs in `runs_version_1.tar.xz`, which release 0.2.0 (commit 316f686) wrote.

Each has a directory, and a file `<name>.npy` with the first `2 * SAVED_DRAWS` draws of that
release. The directory holds `SAVED_DRAWS` of them. A ``pilot-*`` run was interrupted during its
pilot, and has no draws. The models must not change, since a checkpoint identifies its model.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats

import pymc_inverse as pmi
from pymc_inverse.priors import Vecchia, VectorField, nearest_parents
from pymc_inverse.steps import LabelGibbs, SiteLikelihood

OPTIONS = {"chains": 2, "cores": 1, "random_seed": 3, "quiet": True}
SAVED_DRAWS = 3
GRID = np.linspace(-5, 5, 4001)[:, None]


def compute_mean(log_density, values=GRID):
    weights = np.exp(log_density - log_density.max(axis=0))
    return (weights * values).sum(axis=0) / weights.sum(axis=0)


def build_separable(size, n_squared, black_box=False):
    """Observe the squares of the first `n_squared` unknowns, and the sinh of the others."""
    is_squared = np.arange(size) < n_squared
    data = np.where(is_squared, 2.0, np.linspace(1, -2, size))

    def solve(u):
        return np.where(is_squared, u**2, np.sinh(u))

    with pm.Model() as model:
        u = pm.Normal("u", 0.3, 1, shape=size)
        graph = pt.where(is_squared, u**2, pt.sinh(u))
        pm.Normal("y", pmi.ForwardModel(solve, size)(u) if black_box else graph, 0.3, observed=data)
    return model, compute_mean(-((GRID - 0.3) ** 2) / 2 - ((solve(GRID) - data) / 0.3) ** 2 / 2)


def build_hierarchical():
    data, scales = np.linspace(-2, 3, 8), np.exp(GRID)
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.LogNormal("s", 0, 0.5), shape=8)
        pm.Normal("y", u, 0.5, observed=data)
    evidence = stats.norm.logpdf(data, 0, np.hypot(scales, 0.5)).sum(axis=1, keepdims=True)
    return model, compute_mean(evidence - 2 * GRID**2, data * scales**2 / (scales**2 + 0.25))


def build_funnel():
    data, scales = np.array([1.0, -2.0]), np.exp(np.linspace(-2, 2, 201))[:, None, None]
    with pm.Model() as model:
        u = pm.Laplace("u", 0, pm.LogNormal("s", 0, 0.3), shape=2)
        pm.Normal("y", u, 0.5, observed=data)
    joint = stats.laplace.pdf(GRID, 0, scales) * stats.norm.pdf(data, GRID, 0.5)
    evidence = joint.sum(axis=1)
    log_density = (
        np.log(evidence).sum(axis=1, keepdims=True) - (np.log(scales[:, 0]) / 0.3) ** 2 / 2
    )
    return model, compute_mean(log_density, (joint * GRID).sum(axis=1) / evidence)


def build_with_integer(black_box):
    with pm.Model() as model:
        u, n = pm.Normal("u", shape=1), pm.DiscreteUniform("n", 0, 2)
        prediction = pmi.ForwardModel(np.sinh, 1)(u) if black_box else pt.sinh(u)
        pm.Normal("y", prediction + n, 1.0, observed=[2.0])
    likelihood = stats.norm.pdf(2, np.sinh(GRID) + np.arange(3)).sum(axis=1, keepdims=True)
    return model, compute_mean(np.log(likelihood + 1e-300) - GRID**2 / 2)


TIMES = np.linspace(0, 1, 5)
VECTORS = np.column_stack([1 + TIMES, 2 * TIMES - 1])


def compute_site_log_likelihood(data, shared, x, y):
    return -((x - data[0]) ** 2 + (y - data[1]) ** 2) / 2


def build_vector_field():
    def compute_covariance(sites):
        return np.kron(np.exp(-abs(TIMES[sites, None] - TIMES[sites][:, None])), np.eye(2))

    parents = nearest_parents(TIMES[:, None], 1, 1)  # exact, since this covariance is Markov
    with pm.Model() as model:
        u = VectorField("u", Vecchia.build(np.zeros((5, 2)), parents, compute_covariance))
        pm.Normal("y", u, 1.0, observed=VECTORS)
    covariance = np.exp(-abs(TIMES - TIMES[:, None]))
    return model, covariance @ np.linalg.solve(covariance + np.eye(5), VECTORS)


def build_label_gibbs():
    likelihood = SiteLikelihood(compute_site_log_likelihood, VECTORS, np.empty(0), radius=20)
    return LabelGibbs(likelihood=likelihood)


class Case(NamedTuple):
    """`build_model` returns a model and the posterior mean of its `u`."""

    build_model: Callable
    build_step: Callable | None = None
    method: str | None = None  # of the saved plan or pilot

    def sample(self, model, draws, checkpoint):
        with model:
            options = {"step": self.build_step(), "tune": 100} if self.build_step else {}
            return pmi.sample(draws, checkpoint=checkpoint, **OPTIONS, **options)


RUNS = {
    "hierarchical-pcn": Case(build_hierarchical, pmi.PCN),
    "hierarchical-hmc": Case(build_hierarchical, pmi.HilbertHMC),
    "mode-jump-hmc": Case(lambda: build_separable(2, 1), lambda: pmi.ModeJump(local="hmc")),
    "label-gibbs": Case(build_vector_field, build_label_gibbs),
    "plan-mode-jump": Case(lambda: build_separable(2, 1), method="ModeJump"),
    "plan-mode-jump-hmc": Case(lambda: build_separable(33, 1), method="ModeJump with HMC"),
    "plan-hmc": Case(lambda: build_separable(2, 0), method="HilbertHMC"),
    "plan-hierarchical": Case(build_hierarchical, method="HilbertHMC"),
    "plan-pcn-integer": Case(lambda: build_with_integer(True), method="PCN"),
    "plan-nuts": Case(build_funnel, method="NUTS"),
    "plan-nuts-integer": Case(lambda: build_with_integer(False), method="NUTS"),
}
PILOTS = {
    "pilot-mode-jump": Case(lambda: build_separable(2, 1), method="ModeJump"),
    "pilot-hmc": Case(lambda: build_separable(2, 0), method="HilbertHMC"),
    "pilot-hierarchical": Case(build_hierarchical, method="HilbertHMC"),
    "pilot-black-box": Case(lambda: build_separable(2, 0, black_box=True), method="EmulatedHMC"),
}
