import numpy as np
import pymc as pm
import pytest

import pymc_inverse as pmi
from pymc_inverse.optimize.finite_differences import LocalDerivative, differentiate
from pymc_inverse.optimize.precision import estimate_density_noise, measure_precision
from pymc_inverse.sampling.full_problem import build_full_problem
from tests.optimize.solvers import COARSE_SOLVERS, CountingSolver

MATRIX = np.random.default_rng(0).normal(size=(12, 3))
DATA = np.exp(MATRIX @ [0.3, -0.2, 0.4] / 2)


def predict(u):
    return np.exp(MATRIX @ u / 2)


def compute_jacobian(u):
    return MATRIX.T * predict(u) / 2


def vectorize_rows(function):
    return lambda points: np.array([function(u) for u in points])


def measure_solver(function):
    return measure_precision(vectorize_rows(function), np.zeros(3), np.ones(3))


@pytest.mark.parametrize(
    "function",
    [
        predict,
        lambda u: np.sin(200 * MATRIX @ u),
        lambda u: np.abs(MATRIX @ u),
        lambda u: np.fft.irfft(np.fft.rfft(np.pad(np.exp(u), (0, 13)))),
    ],
    ids=["smooth", "oscillating", "kinked", "cancelling"],
)
def test_float64_solver_is_not_coarse(function):
    solver = CountingSolver(function)
    precision = measure_solver(solver)
    assert precision.is_deterministic
    assert not precision.is_low_precision
    assert solver.solve_count < 40


@pytest.mark.parametrize("decimal_count", [1, 2, 4, 7])
def test_noise_of_rounded_output_equals_quantization_error(decimal_count):
    precision = measure_solver(lambda u: np.round(280 + u, decimal_count))
    # The slope along the measured line is between 0.5 and 1.5, and 4 residuals give each sd.
    assert 1 / 4 < precision.relative_noise / (10.0**-decimal_count / 12**0.5) < 4


def test_warm_start_is_not_deterministic():
    assert not measure_solver(COARSE_SOLVERS["warm-start"](predict)).is_deterministic
    assert measure_solver(COARSE_SOLVERS["loose-tolerance"](predict)).is_deterministic


def test_noise_of_log_density():
    rng = np.random.default_rng(0)

    def evaluate(points):
        return -50 * (points**2).sum(axis=1) + 0.01 * rng.standard_normal(len(points))

    precision = measure_solver(lambda u: evaluate(u[None]))
    estimates = [estimate_density_noise(evaluate, np.ones(3), precision) for _ in range(200)]
    # Each variance has 5 degrees of freedom.
    assert np.mean(np.square(estimates)) == pytest.approx(1e-4, rel=5 * np.sqrt(2 / 1000))


@pytest.mark.parametrize("name", COARSE_SOLVERS)
@pytest.mark.parametrize("point", [[0.0, 0.0, 0.0], [1.0, -0.7, 0.2]])
def test_jacobian_of_coarse_solver(name, point):
    solver, point = COARSE_SOLVERS[name](predict), np.array(point)
    jacobian = LocalDerivative(vectorize_rows(solver), point, measure_solver(solver)).evaluate(
        np.eye(3), 1e-6
    )
    # Central differences with noise 3e-4 have a relative error of about (3e-4)^(2/3) = 0.5%.
    expected = compute_jacobian(point)
    assert np.linalg.norm(jacobian - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize(("central", "batch_sizes"), [(False, [12, 1]), (True, [21])])
def test_differences_are_batched_and_use_the_side_that_succeeds(central, batch_sizes):
    sizes = []

    def evaluate(points):
        sizes.append(len(points))
        return np.where(points[:, :1] > 1, np.nan, vectorize_rows(predict)(points))

    points = np.array([[0.0, 0.5, 0.0], [1.0, 0.0, 0.3], [2.0, 0.0, 0.0]])
    _, derivatives = differentiate(evaluate, points, np.eye(3), 1e-7, central=central)
    assert sizes == batch_sizes
    np.testing.assert_allclose(derivatives[:2], vectorize_rows(compute_jacobian)(points[:2]), 1e-5)
    assert np.isnan(derivatives[2]).all()


@pytest.mark.parametrize("form", ["graph", "predictions", "density", "rounded"])
def test_batched_derivatives_of_each_objective(form):
    def solve(u):
        y = np.full(12, np.nan) if u[0] > 5 else predict(u)
        return -0.5 * ((y - DATA) ** 2).sum() if form == "density" else y

    solver = CountingSolver(COARSE_SOLVERS["six-digits"](solve) if form == "rounded" else solve)
    with pm.Model() as model:
        u = pm.Normal("u", shape=3)
        if form == "density":
            pm.Potential("y", pmi.ForwardModel(solver, ())(u))
        elif form == "graph":
            pm.Normal(
                "y", pm.math.where(u[0] > 5, np.nan, pm.math.exp(MATRIX @ u / 2)), 1, observed=DATA
            )
        else:
            pm.Normal("y", pmi.ForwardModel(solver, 12)(u), 1, observed=DATA)
    problem = build_full_problem(model)
    objective = problem.get_objective()
    assert problem.precision.is_low_precision == (form == "rounded")
    assert problem.evaluator.solve_count == solver.solve_count < 40

    points = np.array([[0.1, 0.2, 0.3], [-1.0, 0.5, 0.0], [9.0, 0.0, 0.0]])
    gradients = np.array([compute_jacobian(u) @ (DATA - predict(u)) - u for u in points])
    gradients[2] = 0
    directions = np.array([[0.6, 0.8, 0.0], [0.0, 0.0, 1.0]])
    before = problem.evaluator.solve_count
    log_densities, derivatives = objective.evaluate_derivatives(points, directions)
    solves_per_point = {"graph": 1, "rounded": 5}.get(form, 3)
    assert problem.evaluator.solve_count - before == 3 * solves_per_point
    np.testing.assert_allclose(log_densities, objective.evaluate_log_densities(points))
    tolerance = 2e-3 if form == "rounded" else 1e-5
    np.testing.assert_allclose(derivatives, gradients @ directions.T, tolerance, tolerance)
    full = objective.evaluate_derivatives(points, None)[1]
    np.testing.assert_allclose(full, gradients, tolerance, tolerance)
