import numpy as np
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import RegularGridInterpolator

from pymc_inverse import ops
from tests.ops.cases import estimate_orders, evaluate, seeded


@seeded
@given(shape=st.lists(st.integers(2, 6), min_size=1, max_size=3))
def test_matches_scipy_inside_and_at_the_corners(shape):
    rng = np.random.default_rng(0)
    grid = [np.cumsum(rng.uniform(0.1, 1, n)) for n in shape]
    low, high = np.array([axis[[0, -1]] for axis in grid]).T
    points = np.vstack([rng.uniform(low, high, (5, len(shape))), low, high])
    field = rng.normal(size=shape)
    expected = RegularGridInterpolator(grid, field)(points)
    np.testing.assert_allclose(evaluate(ops.observe(field, grid, points)), expected, atol=1e-13)


def test_second_order():
    points, errors = np.linspace(0, 1, 1001), []
    for cells in 8, 16, 32:
        x = np.linspace(0, 1, cells + 1)
        errors.append(abs(evaluate(ops.observe(np.exp(x), x, points)) - np.exp(points)).max())
    np.testing.assert_allclose(estimate_orders(errors), 2, atol=0.1)


@pytest.mark.parametrize(
    ("points", "shape"),
    [(0.5, ()), ([0.5], (1,)), ([[0.5], [0.6]], (2,)), (np.ones((2, 3)), (2, 3))],
)
def test_result_has_shape_of_points(points, shape):
    assert evaluate(ops.observe(np.ones(3), [0, 1, 2], points)).shape == shape


@pytest.mark.parametrize(
    ("grid", "points", "error", "message"),
    [
        ([0, 1, 2], [1, 2.5], ValueError, r"Point 1 .*2\.5.* outside"),
        ([0, 2, 1], [1], ValueError, "increase"),
        ([0, 1], [1], ValueError, r"`field` has shape \(3,\)"),
        (np.ones((3, 2)), [1], ValueError, "tuple with one such vector"),
        (([0, 1], [0, 1]), np.zeros((2, 5)), ValueError, "rows of 2"),
        ([0, 1, 2], [np.nan], ValueError, "NaN"),
        ([0, 1, 2], pt.vector(), TypeError, "fixed array"),
    ],
)
def test_bad_input(grid, points, error, message):
    with pytest.raises(error, match=message):
        ops.observe(np.ones(3), grid, points)
