"""The smoothness and edge-preserving priors have their documented distributions on any grid."""

import numpy as np
import pymc as pm
import pytest
import scipy.stats

from pymc_inverse.priors import EdgePreservingPrior, SmoothnessPrior
from tests.priors.covariances import compile_covariance_columns, compile_function, get_latent_size


def compute_root(points, **arguments):
    """Return S, for a prior that is linear in its latent."""
    with pm.Model() as model:
        field = SmoothnessPrior("u", points, **arguments)
    function = compile_function(model, field.ravel())
    return np.array([function(unit) for unit in np.eye(get_latent_size(model))]).T


@pytest.mark.parametrize(
    "x", [[3, 1], [1, 3, 1.2], [2.9, 1, 1.01, 3, 2, 1.3], np.linspace(3, 1, 9)]
)
def test_1d_covariance_matches_continuous_process(x):
    t = np.asarray(x) - 1.0
    low, high, length = np.minimum.outer(t, t), np.maximum.outer(t, t), 2.0
    root = compute_root(x, sigma=0.7, level_sigma=3.0)
    np.testing.assert_allclose(root @ root.T, 9 + 0.49 * (length / 4 - (high - low) / 2))

    root = compute_root(x, sigma=0.7, order=2, level_sigma=3.0, slope_sigma=2.0)
    # Integrated Brownian motion, minus the chord through its ends.
    integrated = low**2 * (3 * high - low) / 6
    detrend = np.eye(len(t)) - np.outer(t / length, t == length)
    expected = 9 + 4 * np.outer(t - 1, t - 1) + 0.49 * detrend @ integrated @ detrend.T
    np.testing.assert_allclose(root @ root.T, expected)
    assert root.shape == (len(x), len(x))


def test_first_order_on_a_grid_penalizes_the_squared_gradient():
    x, y = np.array([0.0, 0.1, 0.5, 1.0]), np.array([2.0, 1.5, 0.0])
    root = compute_root((x, y), sigma=0.7, level_sigma=3.0)
    white = np.random.default_rng(0).normal(size=12)
    u = (root @ white).reshape(4, 3)[:, ::-1]
    y = y[::-1]
    energy = np.trapezoid((np.diff(u, axis=0) ** 2).T @ (1 / np.diff(x)), y)
    energy += np.trapezoid(np.diff(u, axis=1) ** 2 @ (1 / np.diff(y)), x)
    average = np.trapezoid(np.trapezoid(u, y), x) / 2
    np.testing.assert_allclose(energy / 0.49 + average**2 / 9, white @ white)


@pytest.mark.parametrize("power", [1.0, 1.5])
def test_second_order_on_a_grid_converges_to_the_continuous_field(power):
    kx, ky = np.meshgrid(np.arange(2000), np.arange(2000), sparse=True)
    weights = (2 - (kx == 0)) * (2 - (ky == 0)) / 2
    eigenvalues = np.pi**2 * (kx**2 + ky**2 / 4)
    eigenvalues[0, 0] = np.inf
    at_corner = 0.01 + 0.04 * (0.25 + 1) + (weights / eigenvalues**2).sum()
    errors = []
    for n in (41, 161):
        axis = np.linspace(0, 1, n) ** power
        with pm.Model() as model:
            SmoothnessPrior("u", (axis, 2 * axis), 1.0, order=2, level_sigma=0.1, slope_sigma=0.2)
        errors.append(abs(compile_covariance_columns(model, [0])()[0, 0] / at_corner - 1))
    # Second order up to a logarithm: a quarter of the spacing gives about a sixteenth.
    assert errors[1] < errors[0] / 10 < 1e-3


@pytest.mark.parametrize("order", [1, 2])
def test_3d_covariance_is_independent_of_point_order(order):
    axes = (np.array([0.0, 0.3, 1.0]), np.array([0.0, 2.0]), np.array([1.0, 2.0, 2.5]))
    ascending = compute_root(axes, sigma=1.0, order=order)
    descending = compute_root(tuple(axis[::-1] for axis in axes), sigma=1.0, order=order)[::-1]
    np.testing.assert_allclose(ascending @ ascending.T, descending @ descending.T)
    assert np.linalg.matrix_rank(ascending) == 18


@pytest.mark.parametrize(
    "axes",
    [
        ([0, 0.5, 2],),
        ([2, 0.1, 0.5, 0, 1.9, 0.3],),
        ([0, 0.5, 2], [0, 1]),
        ([2, 1, 0.5, 0], [0.2, 5, 1, 0]),
    ],
)
def test_differences_are_cauchy_on_every_grid(axes):
    with pm.Model() as model:
        field = EdgePreservingPrior("u", axes, scale=3.0, mean=1.0, level_sigma=2.0)
    function, size = compile_function(model, field), get_latent_size(model)
    np.testing.assert_allclose(function(np.zeros(size)), 1.0)
    # The upper quartile of a standard Cauchy is 1, and the scales of independent terms add.
    responses = np.array([function(z) - 1 for z in scipy.stats.norm.ppf(0.75) * np.eye(size)])
    np.testing.assert_allclose(responses[0], 2 * scipy.stats.norm.ppf(0.75))
    for position, axis in enumerate(axes, 1):
        scales = np.abs(np.diff(responses, axis=position)).sum(0)
        expected = 3 * np.abs(np.diff(axis)) / np.ptp(axis)
        np.testing.assert_allclose(np.moveaxis(scales, position - 1, -1) / expected, 1)


def test_jumps_have_cauchy_quantiles_and_a_gradient_at_zero():
    with pm.Model() as model:
        field = EdgePreservingPrior("u", [0, 1], scale=1.0)
    jump = field[1] - field[0]
    function = compile_function(model, [jump, pm.pytensorf.gradient(jump, model.free_RVs)[1]])
    for z in (0.3, 2.0, 9.0):
        quantile = scipy.stats.cauchy.isf(scipy.stats.norm.sf(z))
        np.testing.assert_allclose([function([0, z])[0], -function([0, -z])[0]], quantile)
    np.testing.assert_allclose(function([0, 0])[1], np.sqrt(np.pi / 2))


@pytest.mark.parametrize("prior", [SmoothnessPrior, EdgePreservingPrior])
@pytest.mark.parametrize(
    ("points", "scale", "message"),
    [
        (np.eye(3), 1.0, "needs a grid"),
        ([0, 1, 1], 1.0, "all different"),
        ([0], 1.0, "at least two"),
        ([0, 1], 0.0, "must be positive"),
        ([0, 1], [1.0, 2.0], "must be a scalar"),
    ],
)
def test_bad_input(prior, points, scale, message):
    with pm.Model(), pytest.raises(ValueError, match=f"'u': .*{message}"):
        prior("u", points, scale)


def test_bad_order():
    with pm.Model():
        with pytest.raises(ValueError, match="1 or 2, not 3"):
            SmoothnessPrior("u", [0, 1], 1.0, order=3)
        with pytest.raises(ValueError, match="only to order=2"):
            SmoothnessPrior("u", [0, 1], 1.0, slope_sigma=1.0)
