"""Shared helpers of the sampler tests. Every tolerance is a multiple of the Monte Carlo error."""

from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import pytest

import pymc_inverse as pmi

DATA = Path(__file__).parents[2] / "shared" / "data"

GRADIENT_FREE = {
    "pcn": pmi.PCN,
    "pcn-prior": lambda *a, **k: pmi.PCN(*a, reference="prior", **k),
    "scam": pmi.SCAM,
    "scam-textbook": lambda *a, **k: pmi.SCAM(*a, rotate=False, **k),
    "adaptive": pmi.AdaptiveMetropolis,
    "dram": lambda *a, **k: pmi.AdaptiveMetropolis(*a, stages=3, **k),
    "walk": pmi.RandomWalk,
    "independence": pmi.Independence,
    "slice": pmi.EllipticalSlice,
    "jump": pmi.ModeJump,
    "tempering": pmi.ParallelTempering,
}
STEPS = GRADIENT_FREE | {"hmc": pmi.HilbertHMC}


def parametrize_steps(steps, quick=None):
    """Parametrize over `steps`; those not in `quick` run in the slow tier only."""
    marks = {name: [] if quick is None or name in quick else [pytest.mark.slow] for name in steps}
    cases = [pytest.param(make, id=name, marks=marks[name]) for name, make in steps.items()]
    return pytest.mark.parametrize("make_step", cases)


def mark_slow_except(values, quick):
    """Return test parameters; those not in `quick` run in the slow tier only."""
    return [pytest.param(x, marks=[] if x in quick else [pytest.mark.slow]) for x in values]


def get_shared_file(name):
    if not (DATA / name).exists():
        pytest.skip(f"{name} may not ship with the project, and is not in ../shared/data")
    return DATA / name


def sample_step(step, draws=1000, **options):
    defaults = {"chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}
    return pm.sample(draws, step=step, compute_convergence_checks=False, **defaults | options)


def assert_mean(draws, expected, *, min_ess=100, reference_error=0.0):
    """Check the mean of (chain, draw, ...) values to five standard errors, and that they mix."""
    draws = np.asarray(draws, dtype=float)
    ess = az.ess(draws, chain_axis=0, draw_axis=1, method="mean")
    assert np.min(ess) >= min_ess, f"least ESS is {np.min(ess):.0f}"
    error = np.sqrt(draws.var(axis=(0, 1)) / ess + np.square(reference_error))
    scores = np.abs(draws.mean(axis=(0, 1)) - expected) / error
    assert np.max(scores) < 5, f"{draws.mean(axis=(0, 1))} is not {expected}: {np.max(scores):.1f}"


def assert_moments(draws, mean, variance, **options):
    assert_mean(draws, mean, **options)
    assert_mean((np.asarray(draws) - mean) ** 2, variance, **options)


def compute_linear_posterior(prior_mean, prior_cov, matrix, noise_sd, data):
    gain = np.linalg.solve(
        matrix @ prior_cov @ matrix.T + noise_sd**2 * np.eye(len(data)), matrix @ prior_cov
    ).T
    return prior_mean + gain @ (data - matrix @ prior_mean), prior_cov - gain @ matrix @ prior_cov


def build_black_box_model(log_density, size, prior_sd=None):
    """A model with any log density over `x`. All such models of one size share compiled code."""
    with pm.Model() as model:
        x = (
            pm.Flat("x", shape=size)
            if prior_sd is None
            else pm.Normal("x", 0, prior_sd, shape=size)
        )
        pm.Potential("density", pmi.ForwardModel(log_density, shape=())(x))
    return model
