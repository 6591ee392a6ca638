"""Every representation gives the kernel's covariance, to the documented tolerance."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.gp import cov as gp

from pymc_inverse.priors import GaussianField
from tests.priors.covariances import (
    PYTHON,
    compile_covariance_columns,
    compile_function,
    get_latent_size,
)

TOLERANCE = 1e-7
rng = np.random.default_rng(0)
LINE = np.linspace(-1, 2, 40)
UNEVEN = rng.uniform(0, 3, 25)
PLANE = (np.linspace(0, 1, 9), np.linspace(3, 1, 12))
GRID_3D = (np.linspace(0, 1, 4), np.linspace(0, 2, 5), rng.permutation(np.linspace(0, 1, 3)))
SCATTERED = rng.uniform(size=(30, 2))
MASKED = pm.math.cartesian(*PLANE)[rng.permutation(108)[:70]]


def list_points(points):
    if isinstance(points, tuple):
        return pm.math.cartesian(*points)
    return points.reshape(len(points), -1)


def choose_columns(points):
    n = len(list_points(points))
    return sorted({0, n // 3, n // 2, n - 1})


def assert_covariance(actual, cov, points, rough=False):
    """Compare with PyMC, whose distance offset of 1e-6 affects non-smooth kernels."""
    rows, columns = list_points(points), choose_columns(points)
    expected = cov(rows).eval(mode=PYTHON)
    sd = np.sqrt(np.diag(expected))
    error = np.abs(actual - expected[:, columns]) / np.outer(sd, sd[columns])
    assert error.max() < TOLERANCE + 1e-6 * rough


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE)


def compute_scaling(x):
    return 1 + x[:, 0] ** 2


CASES = {
    "matern32": (gp.Matern32(1, 0.4), LINE, "cholesky kl fft markov"),
    "matern52 uneven": (4 * gp.Matern52(1, 0.7), UNEVEN, "kl markov"),
    "rough": (gp.Matern12(1, 0.4) + gp.Exponential(1, 2.0), LINE[::-1], "kl fft markov"),
    "repeated points": (gp.Matern32(1, 1.0) + gp.WhiteNoise(0.1), LINE.round(), "auto markov"),
    "damped wave": (gp.Cosine(1, 0.7) * gp.ExpQuad(1, 0.5) + gp.WhiteNoise(0.1), LINE, "kl fft"),
    "power": (gp.Matern52(1, 0.3) ** 2, LINE, "kl fft"),
    "periodic": (gp.Periodic(1, 0.9, 0.5), LINE, "auto"),
    "trend": (gp.Matern32(1, 0.4) + 2 * gp.Linear(1, 0.3) + 3.0, LINE, "auto markov"),
    "gibbs": (gp.Gibbs(1, lambda x: 0.2 + x**2), UNEVEN, "auto cholesky"),
    "scaled": (gp.ScaledCov(1, gp.Matern32(1, 0.4), compute_scaling), LINE, "kl markov"),
    "matrix term": (gp.Matern32(1, 0.4) + np.diag(UNEVEN), UNEVEN, "auto"),
    "gaussian plane": (2 * gp.ExpQuad(2, [0.3, 1.5]), PLANE, "kl kronecker fft"),
    "anisotropic": (gp.Matern32(2, [0.1, 0.5]), PLANE, "auto fft"),
    "heavy tail": (gp.RatQuad(2, 0.7, 0.3), PLANE, "fft"),
    "kron": (gp.Kron([gp.Matern32(1, 0.3), 2 * gp.Matern52(1, 1.0)]), PLANE, "auto kronecker"),
    "product": (
        gp.Matern32(2, 0.3, active_dims=[1]) * (gp.ExpQuad(2, 1.0, active_dims=[0]) + 1),
        PLANE,
        "kronecker",
    ),
    "one axis": (
        gp.Matern32(2, 0.3, active_dims=[1]) + gp.WhiteNoise(0.3),
        PLANE,
        "auto kronecker",
    ),
    "gaussian 3-D": (gp.ExpQuad(3, [0.3, 1.0, 0.5]), GRID_3D, "kronecker"),
    "matern 3-D": (gp.Matern52(3, 0.15), GRID_3D, "auto fft"),
    "scattered": (gp.Matern52(2, 0.4), SCATTERED, "auto cholesky"),
    "masked": (gp.Matern52(2, 0.1), MASKED, "fft"),
    "one point": (2 * gp.Matern32(1, 0.4), np.array([0.5]), "auto"),
}


@pytest.mark.parametrize(
    ("case", "method"), [(case, method) for case in CASES for method in CASES[case][2].split()]
)
def test_fixed_kernels(case, method):
    cov, points, _ = CASES[case]
    with pm.Model() as model:
        field = GaussianField("u", points, cov, method=method)
    assert method == "auto" or method in field.tag.method
    assert_covariance(
        compile_covariance_columns(model, choose_columns(points))(), cov, points, case == "rough"
    )


def evaluate_matern(order, distance):
    r = np.sqrt(2 * order + 1) * distance
    return np.exp(-r) * [1, 1 + r, 1 + r + r**2 / 3][order]


FORMULAS = {
    gp.Matern12: lambda r: evaluate_matern(0, r),
    gp.Matern32: lambda r: evaluate_matern(1, r),
    gp.Matern52: lambda r: evaluate_matern(2, r),
    gp.ExpQuad: lambda r: np.exp(-(r**2) / 2),
}


def compute_exact_columns(kernel, points, ls):
    rows = list_points(points)
    lags = rows[:, None] - rows[choose_columns(points)]
    return FORMULAS[kernel](np.linalg.norm(lags / ls, axis=-1))


@pytest.mark.parametrize(
    ("kernel", "points", "method"),
    [
        (gp.Matern12, UNEVEN, "markov"),
        (gp.Matern32, LINE, "markov"),
        (gp.Matern52, UNEVEN, "markov"),
        (gp.ExpQuad, LINE, "fft"),
        (gp.ExpQuad, np.linspace(0, 1, 3000), "fft"),
        (gp.Matern12, PLANE, "fft"),
        (gp.Matern52, PLANE, "fft"),
        (gp.ExpQuad, PLANE, "kronecker"),
        (gp.Matern12, SCATTERED, "cholesky"),
        pytest.param(gp.Matern32, GRID_3D, "fft", marks=pytest.mark.slow),
    ],
)
def test_covariance_is_exact_at_every_random_length_scale(kernel, points, method):
    ndim = list_points(points).shape[1]
    with pm.Model() as model:
        GaussianField("u", points, kernel(ndim, pm.HalfFlat("ls", shape=ndim)), method=method)
    columns = compile_covariance_columns(model, choose_columns(points))
    for scale in np.geomspace(1e-4, 1e6, 41 if kernel is gp.ExpQuad else 8):
        ls = scale * np.array([1, 30, 0.2])[:ndim]
        assert_close(columns(ls), compute_exact_columns(kernel, points, ls))


@pytest.mark.parametrize("ls", [1e-3, 3.0, 1e4])
@pytest.mark.parametrize(
    ("points", "method"),
    [(1e7 + np.geomspace(1e-6, 1, 200), "markov"), (1e7 + UNEVEN, "kl"), (PLANE, "fft")],
)
def test_extreme_fixed_length_scales_and_distant_origins(points, method, ls):
    with pm.Model() as model:
        GaussianField("u", points, gp.Matern52(list_points(points).shape[1], ls), method=method)
    actual = compile_covariance_columns(model, choose_columns(points))()
    assert_close(actual, compute_exact_columns(gp.Matern52, points, ls))


def test_smooth_kernel_on_scattered_points_has_low_rank():
    points = np.random.default_rng(1).uniform(size=(20_000, 2))
    with pm.Model() as model:
        GaussianField("u", points, gp.ExpQuad(2, 1.0))
    assert get_latent_size(model) < 60
    actual = compile_covariance_columns(model, choose_columns(points))()
    assert_close(actual, compute_exact_columns(gp.ExpQuad, points, 1.0))


def test_random_amplitudes_keep_the_fixed_factors():
    def kernel(first, second):
        return first**2 * gp.ExpQuad(1, 2.0) + gp.Matern32(1, 0.1) * second

    with pm.Model() as model:
        field = GaussianField("u", LINE, kernel(pm.HalfFlat("a"), pm.HalfFlat("b")))
    assert "cholesky" not in field.tag.method
    assert_covariance(
        compile_covariance_columns(model, choose_columns(LINE))(2.0, 0.3), kernel(2.0, 0.3), LINE
    )


def test_set_data_changes_length_scale():
    with pm.Model() as model:
        GaussianField("u", LINE, gp.Matern32(1, pm.Data("ls", 0.1)))
        columns = compile_covariance_columns(model, choose_columns(LINE))
        pm.set_data({"ls": 50.0})
    assert_close(columns(), compute_exact_columns(gp.Matern32, LINE, 50.0))


@pytest.mark.parametrize(
    ("kernel", "points", "method"),
    [
        (gp.Matern52, UNEVEN, "markov"),
        (gp.Matern32, LINE, "markov"),
        (gp.Matern32, PLANE, "fft"),
        (gp.Matern12, SCATTERED, "cholesky"),
    ],
)
@pytest.mark.slow
def test_gradient_in_the_length_scale_matches_differences(kernel, points, method):
    with pm.Model() as model:
        ls = pm.HalfFlat("ls")
        field = GaussianField("u", points, kernel(list_points(points).shape[1], ls), method=method)
    loss = pt.sin(field).sum()
    function = compile_function(model, [loss, pt.grad(loss, ls)])
    white = np.random.default_rng(2).normal(size=get_latent_size(model))
    for value in (0.05, 0.4, 20.0):
        step = 1e-4 * value
        expected = (function(value + step, white)[0] - function(value - step, white)[0]) / (
            2 * step
        )
        np.testing.assert_allclose(function(value, white)[1], expected, rtol=1e-4)
