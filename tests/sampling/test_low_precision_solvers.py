"""Fits and diagnostics on solvers whose outputs are rounded, float32 or loosely converged."""

import numpy as np
import pymc as pm
import pytest
from scipy import optimize, stats

import pymc_inverse as pmi
from pymc_inverse.gaussian.reference import replace_mean
from pymc_inverse.optimize.newton import find_mode
from pymc_inverse.sampling.full_problem import build_full_problem
from tests.optimize.solvers import COARSE_SOLVERS, CountingSolver, round_to_digits
from tests.support import assert_moments, mark_slow_except, sample_step

TIMES, NOISE = np.linspace(0.2, 3, 12), 0.05


def predict(u):
    return 3 + np.exp(u[0] / 2 - np.exp(u[1] / 2) * TIMES) + u[2] * np.sin(TIMES) / 2


DATA = predict([0.8, -0.5, 0.6]) + NOISE * np.random.default_rng(0).standard_normal(12)


def compute_exact_fit(prior_sd=1.0, has_hessian=False):
    """Return the mode, covariance (by default Gauss-Newton's) and log evidence, unrounded."""

    def compute_residuals(u):
        return np.append((predict(u) - DATA) / NOISE, u / prior_sd)

    def compute_gradient(u):
        return optimize.approx_fprime(u, compute_residuals).T @ compute_residuals(u)

    fit = optimize.least_squares(compute_residuals, np.zeros(3), "3-point")
    hessian = optimize.approx_fprime(fit.x, compute_gradient, 1e-3)
    covariance = np.linalg.inv(hessian if has_hessian else fit.jac.T @ fit.jac)
    normalizer = 12 * np.log(NOISE * np.sqrt(2 * np.pi)) + 3 * np.log(prior_sd)
    return fit.x, covariance, np.linalg.slogdet(covariance)[1] / 2 - fit.cost - normalizer


def build_model(solver, prior_sd=1.0, **options):
    with pm.Model() as model:
        predicted = pmi.ForwardModel(solver, 12, **options)(pm.Normal("u", 0, prior_sd, shape=3))
        pm.Normal("y", pm.Deterministic("predicted", predicted), NOISE, observed=DATA)
    return model


def assert_exact_fit(fit, prior_sd=1.0, has_hessian=False):
    """Four digits have noise of 0.6% of NOISE, and Jacobians with errors of about 0.5%."""
    mode, covariance, log_evidence = compute_exact_fit(prior_sd, has_hessian)
    sds = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose(fit["mode"]["u"] / sds, mode / sds, atol=0.05)
    np.testing.assert_allclose(fit["sd"]["u"], sds, rtol=0.025)
    assert fit.sample_stats["log_marginal_likelihood"].item() == pytest.approx(
        log_evidence, abs=0.1
    )


@pytest.mark.parametrize("decimal_count", mark_slow_except([1, 2, 4], quick=[2]))
def test_rounded_output_with_a_large_offset(decimal_count):
    with pm.Model():
        solver = pmi.ForwardModel(lambda u: np.round(280 + u, decimal_count), 2)
        pm.Normal("y", solver(pm.Normal("u", shape=2)), 0.3, observed=[281, 278])
        solution, fit = pmi.least_squares(), pmi.laplace(10, random_seed=0)
        information = pmi.diagnostics.information(fit)
    # Each output is within half a quantum, and each derivative is over about one prior sd.
    quantum = 10.0**-decimal_count
    np.testing.assert_allclose(solution["u"], np.array([1, -2]) / 1.09, atol=max(quantum, 1e-3))
    np.testing.assert_allclose(fit["sd"]["u"], 0.3 / np.sqrt(1.09), rtol=max(quantum, 1e-3))
    assert information["degrees_of_freedom"] == pytest.approx(2 / 1.09, abs=max(quantum, 1e-3))


@pytest.mark.parametrize("name", mark_slow_except(COARSE_SOLVERS, quick=["four-digits"]))
def test_laplace_and_information(name):
    solver = CountingSolver(COARSE_SOLVERS[name](predict))
    model = build_model(solver)
    fit = pmi.laplace(10, model=model, initvals={"u": np.zeros(3)}, random_seed=0)
    assert solver.solve_count < 1000
    assert_exact_fit(fit)
    mode, covariance, _ = compute_exact_fit()
    jacobian = optimize.approx_fprime(mode, predict)
    expected = np.sqrt(np.diag(jacobian @ covariance @ jacobian.T))
    # Noise of 3e-4, over steps of about one sd, is 1.2% of these sds; allow five times that.
    np.testing.assert_allclose(fit["sd"]["predicted"], expected, rtol=0.06)
    information = pmi.diagnostics.information(fit, model=model)
    assert information["degrees_of_freedom"] == pytest.approx(3 - covariance.trace(), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", COARSE_SOLVERS)
@pytest.mark.parametrize("finite_differences", [False, True])
def test_laplace_without_initvals(name, finite_differences):
    model = build_model(COARSE_SOLVERS[name](predict), finite_differences=finite_differences)
    # An iteration is smooth between changes of its count, so it may get the full Hessian.
    has_hessian = finite_differences and not build_full_problem(model).precision.is_low_precision
    assert_exact_fit(pmi.laplace(10, model=model, random_seed=0), has_hessian=has_hessian)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["four-digits", "float32"])
def test_vague_prior(name):
    model = build_model(COARSE_SOLVERS[name](predict), prior_sd=100.0)
    assert_exact_fit(pmi.laplace(10, model=model, initvals={"u": np.full(3, 0.3)}), 100.0)


@pytest.mark.parametrize("name", mark_slow_except(COARSE_SOLVERS, quick=["four-digits"]))
@pytest.mark.parametrize("form", ["predictions", "density"])
def test_every_start_converges_to_one_mode(name, form):
    def evaluate_log_likelihood(u):
        return stats.norm.logpdf(DATA, solver(u), NOISE).sum()

    solver = CountingSolver(COARSE_SOLVERS[name](predict))
    model = build_model(solver)
    if form == "density":
        with pm.Model() as model:
            pm.Potential(
                "y", pmi.ForwardModel(evaluate_log_likelihood, ())(pm.Normal("u", shape=3))
            )
    problem, rng = build_full_problem(model), np.random.default_rng(0)
    expected, covariance, _ = compute_exact_fit()
    for start in rng.standard_normal((5, 3)):
        mode = find_mode(problem.get_objective(), replace_mean(problem.prior, start), rng)
        error = mode.reference.mean - expected
        assert mode.converged
        # The default tolerance is 0.3 sds, and the noise adds another 0.3.
        assert error @ np.linalg.solve(covariance, error) < 0.6**2
    assert solver.solve_count < 5 * (500 if form == "predictions" else 5000)


@pytest.mark.parametrize("name", COARSE_SOLVERS)
def test_finite_difference_jacobian(name):
    solver = pmi.ForwardModel(COARSE_SOLVERS[name](predict), 12, finite_differences=True).solver
    for u in np.array([[0.0, 0.0, 0.0], [0.8, -0.5, 0.6], [1e-3, 1e-9, -2.0]]):
        jacobian = solver.differences.compute_jacobian(solver.compute_flat_value, [u])
        expected = optimize.approx_fprime(u, predict)
        assert np.linalg.norm(jacobian - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.slow
def test_rank_of_a_rounded_rank_deficient_model():
    matrix = np.outer(np.linspace(1, 2, 8), [1.0, 0.5, -0.7])
    with pm.Model():
        solver = pmi.ForwardModel(lambda u: round_to_digits(matrix @ u, 4), 8)
        pm.Normal("y", solver(pm.Normal("u", shape=3)), 0.1, observed=matrix @ np.ones(3))
        report = pmi.diagnostics.well_posedness(pmi.laplace(random_seed=0))
    assert report["uniqueness"]["rank"] == 1


@pytest.mark.slow
def test_emulator_of_a_rounded_solver():
    matrix = np.random.default_rng(0).normal(size=(6, 4))
    with pm.Model():
        solver = pmi.ForwardModel(lambda u: np.round(280 + matrix @ u, 2), 6)
        pm.Normal("y", solver(pm.Normal("u", shape=4)), 0.3, observed=np.full(6, 280))
        idata = sample_step(pmi.EmulatedHMC(), draws=500)
    variances = np.diag(np.linalg.inv(np.eye(4) + matrix.T @ matrix / 0.09))
    assert_moments(idata.posterior["u"], 0, variances)
    assert idata.sample_stats["accepted"].mean() > 0.9
