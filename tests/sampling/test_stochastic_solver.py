"""A solver that adds noise of its own. The posterior is that of the summed noise variances."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_inverse as pmi
from pymc_inverse.runtime.evaluation import evaluate_log_densities
from pymc_inverse.sampling.full_problem import build_full_problem
from tests.optimize.solvers import CountingSolver
from tests.support import GRADIENT_FREE, assert_moments, mark_slow_except, sample_step

DATA, NOISE = np.array([1.0, -0.5, 0.3, 1.5]), 0.2


def build_model(solver_sd, seed=0, data=DATA, prior_sd=1.0, **options):
    rng = np.random.default_rng(seed)
    solver = CountingSolver(lambda u: u + solver_sd * rng.standard_normal(len(u)))
    with pm.Model() as model:
        u = pm.Normal("u", 0, prior_sd, shape=len(data))
        pm.Normal("y", pmi.ForwardModel(solver, len(data), **options)(u), NOISE, observed=data)
    return model, solver


def compute_posterior(solver_sd, data=DATA, prior_sd=1.0):
    variance = 1 / (prior_sd**-2 + 1 / (NOISE**2 + solver_sd**2))
    return data * variance / (NOISE**2 + solver_sd**2), variance


@pytest.mark.parametrize(("solver_sd", "is_stochastic"), [(1e-5, False), (0.1, True)])
def test_only_significant_noise_is_stochastic(solver_sd, is_stochastic):
    precision = build_full_problem(build_model(solver_sd)[0]).precision
    assert not precision.is_deterministic
    assert precision.is_stochastic == is_stochastic


def test_averaged_likelihood_is_unbiased_and_counts_its_solves():
    model, solver = build_model(0.4)
    problem = build_full_problem(model)
    assert problem.precision.is_stochastic
    target, (mean, variance) = problem.get_target(), compute_posterior(0.4)
    point = mean + np.sqrt(variance)
    target.counts[:] = solver.solve_count = 0
    estimates = evaluate_log_densities(target, np.tile(point, (1000, 1)))
    assert target.counts[0] == solver.solve_count == 1000 * problem.repeat_count
    assert 0.1 < estimates.var() < 1.5
    expected = stats.norm.logpdf(point).sum() + stats.norm.logpdf(DATA, point, 0.2**0.5).sum()
    ratios = np.exp(estimates - expected)
    assert abs(ratios.mean() - 1) < 5 * ratios.std() / np.sqrt(1000)


@pytest.mark.parametrize("seed", mark_slow_except(range(10), quick=[0]))
@pytest.mark.parametrize("solver_sd", mark_slow_except([0.1, 0.4], quick=[0.1]))
def test_pcn_gives_the_marginal_posterior(solver_sd, seed):
    with build_model(solver_sd, seed)[0]:
        idata = sample_step(pmi.PCN(), draws=400, tune=200, random_seed=seed)
    assert_moments(idata.posterior["u"], *compute_posterior(solver_sd))


@pytest.mark.slow
def test_pcn_with_a_posterior_far_from_the_start():
    with build_model(0.2, data=20 * DATA, prior_sd=20.0)[0]:
        idata = sample_step(pmi.PCN(), draws=500, tune=500)
    assert_moments(idata.posterior["u"], *compute_posterior(0.2, 20 * DATA, 20.0))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scam", "adaptive", "dram", "walk", "independence"])
def test_other_steps_give_the_marginal_posterior(name):
    with build_model(0.25, data=DATA[:2])[0]:
        idata = sample_step(GRADIENT_FREE[name](), draws=1000, tune=300)
    assert_moments(idata.posterior["u"], *compute_posterior(0.25, DATA[:2]))


@pytest.mark.parametrize(
    "name",
    mark_slow_except(
        ["EllipticalSlice", "EmulatedHMC", "HilbertHMC", "ParallelTempering"], ["EllipticalSlice"]
    ),
)
def test_inexact_steps_raise(name):
    options = {"vjp": lambda u, cotangent: cotangent} if name == "HilbertHMC" else {}
    with build_model(0.1, **options)[0], pytest.raises(ValueError, match=f"stochastic, and {name}"):
        sample_step(getattr(pmi, name)())


@pytest.mark.slow
def test_compound_step_raises():
    with build_model(0.1)[0] as model, pytest.raises(ValueError, match=r"but \['other'\] are not"):
        pm.Normal("other")
        sample_step(pmi.PCN([model["u"]]))


@pytest.mark.slow
def test_excessive_noise_raises():
    with build_model(2.0, data=np.ones(10))[0], pytest.raises(ValueError, match="over 1,024"):
        sample_step(pmi.PCN())


@pytest.mark.parametrize(
    "case", mark_slow_except([(0.1, 4), (0.4, 4), (0.4, 20)], quick=[(0.4, 4)])
)
def test_fits_add_the_variance_of_the_solver(case):
    solver_sd, size = case
    data = np.resize(DATA, size)
    model, solver = build_model(solver_sd, data=data)
    fit = pmi.laplace(10, model=model, random_seed=0)
    assert solver.solve_count < 30_000 * size
    mean, variance = compute_posterior(solver_sd, data)
    # Five standard errors of a mean of 128 solves, and of a variance from 2,048.
    mean_tolerance = 5 * solver_sd / np.sqrt(128)
    np.testing.assert_allclose(fit["mode"]["u"], mean, atol=mean_tolerance)
    np.testing.assert_allclose(fit["sd"]["u"] ** 2, variance, rtol=5 * np.sqrt(2 / 2048) + 0.1)
    expected = stats.norm.logpdf(data, 0, np.sqrt(1 + NOISE**2 + solver_sd**2)).sum()
    evidence = fit.sample_stats["log_marginal_likelihood"].item()
    assert evidence == pytest.approx(expected, abs=mean_tolerance * np.linalg.norm(data) + 0.1)
    np.testing.assert_allclose(pmi.least_squares(model=model)["u"], mean, atol=mean_tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_default_sampler_gives_the_marginal_posterior(seed):
    model, solver = build_model(0.1, seed)
    idata = pmi.sample(500, chains=2, cores=1, progressbar=False, random_seed=seed, model=model)
    assert_moments(idata.posterior["u"], *compute_posterior(0.1))
    assert solver.solve_count < 200_000
