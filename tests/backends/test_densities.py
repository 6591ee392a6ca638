"""The compiled densities of ordinary models: their values, loops, temporaries and code reuse."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_inverse.backends import numba
from pymc_inverse.backends.fusion.codegen import _schedule_stores
from pymc_inverse.sampling.full_problem import build_full_problem
from tests.backends.cases import Comparison


def build_model(kind, count=200, prior_sd=2.5, noise_sd=0.3):
    rng = np.random.default_rng(0)
    times, design = rng.uniform(0, 3, count), rng.normal(size=(count, 3))
    y = design.sum(axis=1) + rng.normal(size=count)
    with pm.Model() as model:
        b = pm.Normal("b", 0.1, prior_sd, shape=3)
        sigma = pm.HalfNormal("sigma", prior_sd, default_transform=None)
        match kind:
            case "regression":
                pm.Normal("y", design @ b + noise_sd, sigma, observed=y)
            case "weighted regression":
                pm.Normal("y", b[0] + pt.exp(b[1]) * times, noise_sd * (1 + times), observed=y)
            case "curve":
                pm.Normal("y", b[0] * pt.exp(-b[1] * times) + noise_sd, sigma, observed=y)
            case "counts":
                pm.Poisson("y", sigma * pt.exp(noise_sd * design @ b), observed=rng.poisson(times))
            case "unfused":
                mean = (
                    pt.cumsum(pt.exp(b[0] * pt.as_tensor(times)[: 5 + (b[1] > 100)])).sum()
                    * noise_sd
                )
                pm.Normal("y", mean, noise_sd, observed=y)
    return model


def compare_density(model):
    problem = build_full_problem(model)
    return Comparison(problem.block.z, problem.log_prior_and_likelihood, problem.gradient)


def list_loop_lengths(comparison):
    [op] = comparison.ops
    return [loop.length for loops, _ in _schedule_stores(op.program.expressions) for loop in loops]


@pytest.mark.parametrize(
    ("kind", "loop_count"),
    [("regression", 0), ("weighted regression", 0), ("curve", 1), ("counts", 2)],
)
def test_density_matches_plain_graph_without_temporaries(kind, loop_count):
    comparison = compare_density(build_model(kind, 50_000))
    assert len(list_loop_lengths(comparison)) <= loop_count
    assert not comparison.ops[0].program.heap_buffers
    comparison.assert_agreement(np.array([0.3, 0.2, -0.1, 0.8]))
    comparison.assert_agreement(np.array([-1.0, 0.1, 0.4, 30.0]))
    for index, value in [(3, -1.0), (3, 0.0), (3, np.nan), (0, np.nan), (3, 1e-200), (0, np.inf)]:
        point = np.array([0.3, 0.2, -0.1, 0.8])
        point[index] = value
        actual, expected = comparison.evaluate_both(point)
        np.testing.assert_allclose(actual[:2], expected[:2], rtol=1e-11, err_msg=str(point))


def test_sufficient_statistics_are_accurate_for_collinear_columns_and_small_noise():
    """The normal equations would lose every digit: the data are 1e9 times their noise."""
    rng = np.random.default_rng(0)
    times = 2000 + rng.uniform(0, 1, 500)
    design, coefficients = np.vander(times, 3), np.array([1e-3, -2.0, 3e3])
    y = design @ coefficients + 3e-6 * rng.normal(size=500)
    x = pt.vector(shape=(3,))
    comparison = Comparison.from_scalar(x, pt.sqr((y - design @ x) / 3e-6).sum())
    assert not list_loop_lengths(comparison)
    actual, _ = comparison.evaluate_both(coefficients)
    residuals = (y - design.astype(np.longdouble) @ coefficients) / 3e-6
    # Backward stability: each residual's error is a few roundings of the data.
    error_norm = 10 * np.finfo(float).eps * np.linalg.norm(y) / 3e-6
    assert abs(actual[0] - residuals @ residuals) < 2 * np.linalg.norm(residuals) * error_norm
    gradient_errors = np.abs(actual[2:] + 2 * residuals @ design / 3e-6)
    assert np.all(gradient_errors < 2 * np.linalg.norm(design, axis=0) / 3e-6 * error_norm)


@pytest.mark.parametrize(
    "square",
    [lambda r, sd: (r / sd) ** 2, lambda r, sd: r**2 / sd**2],
    ids=["standard deviations", "variances"],
)
@pytest.mark.parametrize("decade_count", [1, 8, 14])
def test_weighted_data_of_many_magnitudes_are_accurate(square, decade_count):
    """Errors relative to the norm of the data would swamp the small rows, whose weight is large."""
    rng, times = np.random.default_rng(0), np.logspace(0, decade_count, 200)
    y = 2 * times + 1 + 0.01 * times * rng.normal(size=200)
    x = pt.vector(shape=(2,))
    comparison = Comparison.from_scalar(x, square(y - x[0] * times - x[1], 0.01 * times).sum())
    assert decade_count > 1 or not list_loop_lengths(comparison)
    comparison.assert_agreement(np.array([2.001, 0.999]), rtol=1e-10)


@pytest.mark.parametrize(("count", "noise_sd"), [(10**6, 7e-12), (100, 2e-14)])
def test_precise_data_do_not_shift_the_posterior(count, noise_sd):
    """The subtraction in the loop is exact, while a factorization shifts the mean by about 1 sd."""
    y = 7.3 + noise_sd * np.random.default_rng(0).normal(size=count)
    x = pt.vector(shape=(1,))
    comparison = Comparison.from_scalar(x, pt.sqr((y - x[0]) / noise_sd).sum())
    comparison.assert_agreement(np.array([7.3]), rtol=1e-9)


@pytest.mark.parametrize("entry", [np.nan, np.inf])
def test_non_finite_data_keep_the_loop(entry):
    x, times = pt.vector(shape=(2,)), np.linspace(0, 1, 50)
    y = np.where(times == 1, entry, times**2)
    comparison = Comparison(x, (pt.sqr(y - x[0] - x[1] * times).sum(), 0.0), 2 * x)
    assert list_loop_lengths(comparison) == [50]
    comparison.assert_agreement(np.array([0.2, 0.3]))


@pytest.mark.parametrize(
    "kind", ["regression", "curve", pytest.param("unfused", marks=pytest.mark.slow)]
)
def test_other_constants_reuse_the_code(kind):
    compare_density(build_model(kind, prior_sd=2.6, noise_sd=0.31))
    loaded_count = len(numba._loaded)
    for prior_sd, noise_sd in [(7.25, 0.125), (3, 1e-3), (1000, 17.3)]:
        comparison = compare_density(build_model(kind, prior_sd=prior_sd, noise_sd=noise_sd))
        comparison.assert_agreement(np.array([0.003, 0.0002, -0.001, 0.8]), rtol=1e-6)
    assert len(numba._loaded) == loaded_count
