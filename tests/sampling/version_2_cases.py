"""The runs in `runs_version_2.tar.xz`, which commit b7bf91b wrote in checkpoint format 2.

The layout is that of `version_1_cases`. These runs cover what format 1 lacks: defensive proposals,
periodic windows, density probes and the exploration journal. The models must not change.
"""

import numpy as np
import pymc as pm

import pymc_inverse as pmi
from tests.sampling.version_1_cases import GRID, Case, build_separable, compute_mean


def build_periodic():
    with pm.Model() as model:
        u, angle = pm.Normal("u", shape=1), pm.VonMises("angle", 0, 0.1)
        pm.Normal("y", u + pm.math.cos(angle), 1.0, observed=[1.0])
    angles = np.linspace(-np.pi, np.pi, 200, endpoint=False)
    joint = np.exp(0.1 * np.cos(angles) - (GRID + np.cos(angles) - 1) ** 2 / 2 - GRID**2 / 2)
    return model, compute_mean(np.log(joint.sum(axis=1, keepdims=True)))


def build_linear():
    """The second variable's name is also a renamed state key, and must not be migrated."""
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("u", shape=1) + pm.Normal("done"), 1.0, observed=[3.0])
    return model, np.ones(1)


def build_compound_step():
    return [pmi.ParallelTempering(["u"], n_replicas=2), pm.Slice([pm.modelcontext(None)["done"]])]


RUNS = {
    "plan-mode-jump": Case(lambda: build_separable(2, 1), method="ModeJump"),
    "plan-periodic": Case(build_periodic, method="ModeJump"),
    "plan-hmc": Case(lambda: build_separable(2, 0), method="HilbertHMC"),
    "plan-exact": Case(build_linear, method="exact draws"),
    "compound-tempering": Case(build_linear, build_compound_step),
}
PILOTS = {"pilot-mode-jump": Case(lambda: build_separable(2, 1), method="ModeJump")}
# Interrupted during exploration, in the directory "journal".
JOURNAL = Case(lambda: build_separable(2, 1, black_box=True), method="ModeJump")
