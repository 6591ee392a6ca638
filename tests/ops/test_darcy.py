import numpy as np
import pytensor.tensor as pt
import pytest

from pymc_inverse import ops
from tests.ops.cases import X, Y, estimate_orders, evaluate


def make_graded_grid(cells):
    return np.expm1(np.linspace(0, 1, cells + 1)) / np.expm1(1)


def test_second_order_in_1d():
    errors = []
    for cells in 16, 32, 64:
        x = make_graded_grid(cells)
        source = np.exp(x) * (9 * np.cos(3 * x) + 3 * np.sin(3 * x))
        u = ops.darcy(np.exp(x), x, source=source, boundary={"left": 1, "right": np.cos(3)})
        errors.append(abs(evaluate(u) - np.cos(3 * x)).max())
    np.testing.assert_allclose(estimate_orders(errors), 2, atol=0.1)


def test_second_order_in_2d_with_no_flux_side():
    errors = []
    for cells in 12, 24, 48:
        grid = make_graded_grid(cells), 2 * make_graded_grid(cells + cells // 2)
        x, y = np.meshgrid(*grid, indexing="ij")
        a, exact = np.exp(x - y), np.cos(2 * x) * np.sin(y + 1)
        source = a * (5 * exact + 2 * np.sin(2 * x) * np.sin(y + 1) + np.cos(2 * x) * np.cos(y + 1))
        boundary = {"right": exact[-1], "bottom": exact[:, 0], "top": exact[:, -1]}
        u = ops.darcy(a, grid, source=source, boundary=boundary)
        errors.append(abs(evaluate(u) - exact).max())
    np.testing.assert_allclose(estimate_orders(errors), 2, atol=0.1)


@pytest.mark.parametrize("boundary", [{"left": 1.5}, {"right": -2}, {"left": 1.5, "right": -2}])
def test_1d_solution_matches_2d_solution_of_layered_medium(boundary):
    a, source = np.random.default_rng(0).lognormal(size=(2, len(X)))
    line = ops.darcy(a, X, source=source, boundary=boundary)
    strip = ops.darcy(a[:, None], (X, Y), source=source[:, None], boundary=boundary)
    np.testing.assert_allclose(*np.broadcast_arrays(*evaluate([line[:, None], strip])), rtol=1e-11)


def test_layers_of_high_contrast_are_exact():
    x = np.linspace(0, 1, 10)
    u = ops.darcy(np.where(x < 0.5, 1e-8, 1)[:, None], (x, Y), boundary={"left": 1, "right": 0})
    resistance = 1e8 * (0.5 - x).clip(0) + (1 - x).clip(0, 0.5)
    np.testing.assert_allclose(evaluate(u)[:, 2], resistance / resistance[0], rtol=1e-10)


@pytest.mark.parametrize("grid", [(X,), (X, Y)], ids=["1-D", "2-D"])
@pytest.mark.parametrize("bad", [-100.0, 0.0, np.nan, np.inf])
def test_invalid_coefficient_gives_nan(grid, bad):
    a = np.ones([len(axis) for axis in grid])
    a[(2,) * len(grid)] = bad
    coefficient = pt.tensor(shape=a.shape, dtype="float64")
    with np.errstate(all="ignore"):
        u = evaluate(ops.darcy(coefficient, grid, source=1.0), [coefficient], [a])
    assert np.isnan(u[(slice(1, -1),) * len(grid)]).all()


@pytest.mark.parametrize(
    ("coefficient", "grid", "boundary", "message"),
    [
        (np.ones((5, 6)), (X, Y), 0, r"`coefficient` has shape \(5, 6\).*\(6, 5\)"),
        (1.0, X, {}, "at least one side"),
        (1.0, X, {"top": 1}, "names the side 'top'"),
        (1.0, X, (0, 1), "scalar, or a dict"),
        (1.0, (X, Y), {"left": X}, r"`boundary\['left'\]` has shape \(6,\)"),
        (1.0, (X, X, X), 0, "one or two axes"),
        (1.0, [0, 1], 0, "fixes every node"),
    ],
)
def test_bad_input(coefficient, grid, boundary, message):
    with pytest.raises(ValueError, match=message):
        ops.darcy(coefficient, grid, boundary=boundary)


def test_source_on_no_flux_side_acts_as_flux():
    source = np.zeros((len(X), 1))
    source[0] = 2 * 3.0 / (X[1] - X[0])
    u = ops.darcy(1.5, (X, Y), source=source, boundary={"right": 0.0})
    np.testing.assert_allclose(evaluate(u)[:, 1], 3.0 / 1.5 * (X[-1] - X))
