import numpy as np
import pytest

from pymc_inverse import ops
from tests.ops.cases import X, Y, estimate_orders, evaluate


def test_second_order_in_time():
    x, times, errors = np.linspace(0, 1, 21), np.array([0.05, 0.2]), []
    # A sine is an eigenvector of the discrete operator, so there is no error in space.
    rate = 0.7 * (2 * np.sin(np.pi * x[1] / 2) / x[1]) ** 2
    exact = np.exp(-rate * times)[:, None] * np.sin(np.pi * x)
    for steps in 8, 16, 32:
        u = ops.heat(np.sin(np.pi * x), x, times, coefficient=0.7, steps=steps)
        errors.append(abs(evaluate(u) - exact).max())
    np.testing.assert_allclose(estimate_orders(errors), 2, atol=0.1)


def test_second_order_in_space_and_time_in_2d():
    errors = []
    for cells in 8, 16, 32:
        x, y = np.linspace(0, 1, cells + 1), np.linspace(0, 2, cells + 1)
        mode, steady = np.outer(np.sin(np.pi * x), np.cos(np.pi * y / 2)), (2 - x**2)[:, None]
        boundary = {"left": 2, "right": 1}
        u = ops.heat(steady + mode, (x, y), 0.1, source=2.0, boundary=boundary, steps=cells)
        errors.append(abs(evaluate(u) - steady - np.exp(-0.125 * np.pi**2) * mode).max())
    np.testing.assert_allclose(estimate_orders(errors), 2, atol=0.1)


def test_insulated_domain_conserves_heat():
    initial, a, source = np.random.default_rng(0).lognormal(size=(3, len(X), len(Y)))
    times = np.array([0.37, 0.0, 1.0])
    u = evaluate(ops.heat(initial, (X, Y), times, coefficient=a, source=source, boundary={}))

    def integrate(field):
        return np.trapezoid(np.trapezoid(field, Y), X)

    np.testing.assert_allclose(u[1], initial)
    np.testing.assert_allclose(
        integrate(u), integrate(initial) + times * integrate(source), rtol=1e-12
    )


def test_one_long_step_reaches_the_steady_state():
    initial, a, source = np.random.default_rng(0).lognormal(size=(3, len(X), len(Y)))
    problem = {"coefficient": a, "grid": (X, Y), "source": source, "boundary": {"top": 3.0}}
    late = ops.heat(initial, times=1e12, steps=1, **problem)
    np.testing.assert_allclose(*evaluate([late, ops.darcy(**problem)]), rtol=1e-9)


def test_negative_coefficient_gives_nan():
    assert np.isnan(evaluate(ops.heat(1.0, X, 0.01, coefficient=-1.0))[1:-1]).all()


@pytest.mark.parametrize(
    ("times", "steps", "message"),
    [(0, 5, "`times`"), ([-1, 1], 5, "`times`"), ([], 5, "`times`"), (1, 0, "`steps`")],
)
def test_bad_input(times, steps, message):
    with pytest.raises(ValueError, match=message):
        ops.heat(1.0, X, times, steps=steps)


def test_early_times_are_as_accurate_as_late_ones():
    x, times = np.linspace(0, 1, 65), np.array([1.0, 2e-4, 0.0, 0.2, 3e-3, 0.03])
    waves = np.array([1, 4, 16])
    modes, rates = np.sin(np.pi * np.outer(waves, x)), (128 * np.sin(np.pi * waves / 128)) ** 2
    actual = evaluate(ops.heat(np.stack([modes.sum(axis=0), x * 0]), x, times))
    # Interpolating between steps errs by up to (h k)² exp(-k t) / 8, which is 0.003 at t = 5 h.
    np.testing.assert_allclose(actual[0], np.exp(-np.outer(times, rates)) @ modes, atol=0.01)
    assert not actual[1].any()
