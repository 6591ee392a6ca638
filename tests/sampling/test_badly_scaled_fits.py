"""Fits with a four-digit solver, where the priors do not indicate the unknowns' scales."""

import numpy as np
import pymc as pm
import pytest
from scipy import optimize

import pymc_inverse as pmi
from pymc_inverse.optimize.scaling import calibrate_scale
from tests.optimize.solvers import CountingSolver, round_to_digits
from tests.support import mark_slow_except

TIMES, NOISE = np.linspace(0, 5e-6, 50), 1e6


def predict(u):
    return u[0] * np.exp(-u[1] * TIMES) + u[2]


DATA = predict([3e8, 8e5, 2e6]) + np.random.default_rng(8).normal(0, NOISE, 50)
MODE, COVARIANCE = optimize.curve_fit(
    lambda _, *u: predict(u), TIMES, DATA, [3e8, 8e5, 2e6], np.full(50, NOISE), absolute_sigma=True
)
SDS = np.sqrt(np.diag(COVARIANCE))
FAR_START, NEAR_START = (1e8, 3e5, 0.0), (3e8, 8e5, 0.0)
# Rounding adds noise with an sd of 0.1 to the log density. A gain of 0.1 is a distance of 0.45 sds.
DENSITY_TOLERANCE = 0.45


def build_model(prior_sd=None, units=1.0, form="normal"):
    def solve(u):
        with np.errstate(over="ignore", invalid="ignore"):
            return round_to_digits(predict(u / units), 4)

    def evaluate_log_likelihood(u):
        with np.errstate(over="ignore"):
            return -0.5 * np.sum(((solve(u) - DATA) / NOISE) ** 2)

    solver = CountingSolver(solve)
    with pm.Model() as model:
        u = pm.Flat("u", shape=3) if prior_sd is None else pm.Normal("u", 0, prior_sd, shape=3)
        if form == "density":
            pm.Potential("y", pmi.ForwardModel(evaluate_log_likelihood, ())(u))
            return model, solver
        predicted = pm.Deterministic("predicted", pmi.ForwardModel(solver, 50)(u))
        if form == "normal":
            pm.Normal("y", predicted, NOISE, observed=DATA)
        else:
            pm.StudentT("y", nu=1e4, mu=predicted, sigma=NOISE, observed=DATA)
    return model, solver


def assert_exact_fits(model, start, units=1.0):
    """Rounding errors are up to 5% of NOISE, and move the mode by up to that fraction of an sd."""
    initvals = None if start is None else {"u": np.multiply(start, units)}
    solution = pmi.least_squares(initvals=initvals, model=model)
    fit = pmi.laplace(10, initvals=initvals, model=model, random_seed=0)
    for mode in (solution["u"], fit["mode"]["u"]):
        np.testing.assert_allclose(mode / units / SDS, MODE / SDS, rtol=0, atol=0.05)
    np.testing.assert_allclose(fit["sd"]["u"] / units, SDS, rtol=0.02)
    return solution, fit


@pytest.mark.parametrize("prior_sd", mark_slow_except([None, 1e9, 1e15], quick=[None, 1e9]))
@pytest.mark.parametrize(
    "start",
    mark_slow_except([FAR_START, NEAR_START, (3e8, 8e5, 1.0), (1e8, 0.0, 0.0)], quick=[NEAR_START]),
)
def test_flat_and_wide_priors(prior_sd, start):
    model, solver = build_model(prior_sd)
    solution, fit = assert_exact_fits(model, start)
    expected_misfit = np.sum(((predict(MODE) - DATA) / NOISE) ** 2)
    assert solution.attrs["misfit"] == pytest.approx(expected_misfit, abs=0.6)  # 3 rounding sds
    assert solver.solve_count < 10_000
    jacobian = optimize.approx_fprime(MODE, predict, 1e-3 * SDS)
    expected_sds = np.sqrt(np.diag(jacobian @ COVARIANCE @ jacobian.T))
    np.testing.assert_allclose(fit["sd"]["predicted"], expected_sds, rtol=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("prior_sd", [None, 1e9])
def test_without_initvals(prior_sd):
    assert_exact_fits(build_model(prior_sd)[0], None)


@pytest.mark.parametrize(
    "start", mark_slow_except([FAR_START, (1e8, 0.0, 0.0)], quick=[(1e8, 0.0, 0.0)])
)
def test_flat_priors_on_unknowns_far_below_one(start):
    units = np.array([1e-17, 1e-15, 1e-17])
    assert_exact_fits(build_model(units=units)[0], start, units)


@pytest.mark.slow
@pytest.mark.parametrize("prior_sd", [None, 1e9])
def test_likelihood_that_is_not_a_sum_of_squares(prior_sd):
    assert_exact_fits(build_model(prior_sd, form="student_t")[0], FAR_START)


@pytest.mark.slow
@pytest.mark.parametrize("prior_sd", [None, 1e9])
@pytest.mark.parametrize("start", [FAR_START, NEAR_START])
def test_solver_that_returns_a_density(prior_sd, start):
    model, _ = build_model(prior_sd, form="density")
    fit = pmi.laplace(10, initvals={"u": np.array(start)}, model=model, random_seed=0)
    np.testing.assert_allclose(fit["mode"]["u"] / SDS, MODE / SDS, rtol=0, atol=DENSITY_TOLERANCE)
    # Second differences over one sd have an error of about the density's noise sd.
    np.testing.assert_allclose(fit["sd"]["u"], SDS, rtol=0.1)


@pytest.mark.slow
def test_search_that_stalls_in_noise_raises():
    """From this start the rate is negative, where the misfit falls only along a narrow valley."""
    with pytest.raises(ValueError, match="too imprecise"):
        pmi.least_squares(initvals={"u": np.array([-8e9, -6e3, 8.2e9])}, model=build_model()[0])


@pytest.mark.parametrize("initial_unit", [1e-3, 1.0, 1e9, 1e15])
def test_calibrated_steps_give_accurate_derivatives(initial_unit):
    def solve(points):
        with np.errstate(over="ignore"):
            return np.array([round_to_digits(predict(u), 4) for u in points])

    def evaluate_log_densities(points):
        with np.errstate(over="ignore"):
            return -0.5 * np.sum(((solve(points) - DATA) / NOISE) ** 2, axis=1)

    initial, max_scale = np.full(3, initial_unit), np.full(3, np.inf)
    steps = 0.1 * calibrate_scale(solve, evaluate_log_densities, MODE, initial, max_scale)
    derivatives = (solve(MODE + np.diag(steps)) - solve(MODE - np.diag(steps))) / (
        2 * steps[:, None]
    )
    expected = optimize.approx_fprime(MODE, predict, 1e-3 * SDS).T
    # The nonlinearity limit of 0.3 allows an exponential a truncation error of 0.6² / 6.
    errors = np.linalg.norm(derivatives - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 0.06


def test_error_names_only_causes_that_can_apply():
    with pm.Model(), pytest.raises(ValueError, match=r"may not determine \['u'\]") as error:
        pm.Normal("y", pm.math.exp(pm.Flat("u", shape=2)[0]), 1, observed=2)
        pmi.laplace(10, initvals={"u": np.zeros(2)})
    for cause in ("noise level", "imprecise", "potential", "The priors of"):
        assert cause not in str(error.value)


@pytest.mark.slow
def test_error_names_an_unknown_noise_level():
    with pm.Model(), pytest.raises(ValueError, match="unknown noise level") as error:
        pm.Normal("y", pm.Normal("u"), pm.math.exp(pm.Flat("log_sd")), observed=[1.0, 1.0, 1.0])
        pmi.laplace(10, initvals={"u": 0.0, "log_sd": 0.0})
    assert "imprecise" not in str(error.value)
