"""Input errors common to all ops. Checks specific to one op are in its own test file."""

import numpy as np
import pytest

from pymc_inverse import ForwardModel, ops
from tests.ops.cases import evaluate

X, LONG, INDEX = np.linspace(0, 1, 5), np.arange(1e6), np.arange(10**6)
MASKED = np.ma.array(X, mask=X == 0.5)
CASES = [
    (lambda: ops.darcy(1.0, X, source=np.nan), "`source` contains NaN"),
    (lambda: ops.darcy(1.0, X, source=MASKED), "`source` contains NaN"),
    (lambda: ops.darcy(1.0, X, boundary={"left": np.inf}), "'left'.* contains NaN or infinity"),
    (lambda: ops.darcy(1.0, X, boundary=None), "`boundary` must be numbers"),
    (lambda: ops.darcy("a", X), "`coefficient` must be numbers"),
    (lambda: ops.darcy(1.0, []), "at least two coordinates"),
    (lambda: ops.darcy(1.0, (LONG, LONG)), "`grid` would take"),
    (lambda: ops.darcy(1.0, (LONG[:40_000],) * 2), "`grid`.* would take"),
    (lambda: ops.heat(np.nan, X, 1.0), "`initial` contains NaN"),
    (lambda: ops.heat(1.0, X, 1.0, steps=10**13), "`steps` would take"),
    (lambda: ops.heat(1.0, X, np.array([1], "m8[D]")), "`times` must be .* real numbers"),
    (lambda: ops.observe(X, X, []), "`points` has shape"),
    (lambda: ops.observe(X, X, [1j]), "`points` must be .* real numbers"),
    (lambda: ops.observe(X, X, MASKED), "`points` contains NaN"),
    (lambda: ops.convolve([], [1.0]), "`signal` is empty"),
    (lambda: ops.convolve(X, MASKED), "`kernel` contains NaN"),
    (lambda: ops.parallel_beams((X, X), [], 3), "`angles` must be one or more"),
    (lambda: ops.parallel_beams((X, X), [0, 45, 90], 3), "np.radians"),
    (lambda: ops.parallel_beams((X, X), [0], 10**13), "`detectors` would take"),
    (lambda: ops.ray_matrix(X, LONG[:, None, None], LONG), "`ends` would take"),
    (lambda: ops.SparseSolver([0, 10**9], [0, 10**9]), "a row is empty"),
    (lambda: ops.SparseSolver(np.r_[INDEX, 0 * INDEX], np.r_[INDEX, INDEX]), "wide, would take"),
    (lambda: ops.solve_banded((10**10, 0), np.ones((1, 3)), np.ones(3)), "`bands` has shape"),
    (lambda: ForwardModel(np.sin, 10**13), "would take"),
    (lambda: ForwardModel(np.sin, 3, vjp="yes"), "vjp must be"),
    (lambda: ForwardModel(np.sin, 3, jvp=True), "jvp must be"),
    (lambda: ForwardModel(np.sin, 3, finite_differences=np.nan), "step must be"),
    (lambda: ForwardModel(np.sin, 3, finite_differences=True, executor=2), "executor must be"),
    (lambda: ForwardModel(np.fft.fft, 5, jvp=np.add).check_gradient(X), "must return real"),
]


@pytest.mark.parametrize(("call", "message"), CASES, ids=[message for _, message in CASES])
def test_invalid_input_error_names_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_masked_values_become_nan():
    assert np.isnan(evaluate(ops.observe(MASKED, X, [0.45]))).all()
