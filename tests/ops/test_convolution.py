import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytensor.graph.traversal import apply_ancestors
from scipy import ndimage

from pymc_inverse import ops
from pymc_inverse.ops.fourier import Hartley
from tests.ops.cases import evaluate, seeded

MODES = ["constant", "reflect", "mirror", "nearest", "wrap"]


@pytest.mark.parametrize("mode", MODES)
@seeded
@given(
    sizes=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=2),
    fixed=st.booleans(),
)
def test_matches_scipy(mode, sizes, fixed):
    rng = np.random.default_rng(0)
    signal, kernel = (rng.normal(size=shape) for shape in zip(*sizes, strict=True))
    result = ops.convolve(signal, kernel if fixed else pt.constant(kernel).copy(), mode=mode)
    assert result.type.shape == signal.shape
    expected = ndimage.convolve(signal, kernel, mode=mode)
    np.testing.assert_allclose(evaluate(result), expected, atol=1e-12)


@pytest.mark.parametrize("mode", MODES)
def test_separable_kernel_with_long_tails_matches_scipy(mode):
    row, column = np.exp(-((np.arange(40) - 18.5) ** 2)), np.exp(-((np.arange(31) - 15) ** 2) / 2)
    signal, kernel = np.random.default_rng(0).normal(size=(33, 45)), np.outer(column, row)
    expected = ndimage.convolve(signal, kernel, mode=mode)
    np.testing.assert_allclose(
        evaluate(ops.convolve(signal, kernel, mode=mode)), expected, atol=1e-13
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("shape", "taps"), [((700,), (400,)), ((300,), (701,)), ((40, 33), (30, 35))], ids=str
)
def test_large_kernel_uses_fft_and_matches_scipy(mode, shape, taps):
    rng = np.random.default_rng(0)
    signal, kernel = rng.normal(size=shape), rng.normal(size=taps)
    result = ops.convolve(signal, kernel, mode=mode)
    assert any(isinstance(node.op, Hartley) for node in apply_ancestors([result]))
    expected = ndimage.convolve(signal, kernel, mode=mode)
    np.testing.assert_allclose(evaluate(result), expected, atol=1e-11)


def test_shape_is_inferred_from_dims():
    with pm.Model(coords={"x": range(7)}):
        assert ops.convolve(pm.Normal("u", dims="x"), [1.0, 2.0]).type.shape == (7,)


@pytest.mark.parametrize(
    ("signal", "kernel", "mode", "message"),
    [
        (np.ones(4), np.ones(2), "same", "`mode` must be one of"),
        (np.ones(4), 1.0, "wrap", "vector or a matrix"),
        (np.ones(4), [], "wrap", "vector or a matrix"),
        (np.ones(4), np.ones((2, 2)), "wrap", "at least 2 dimension"),
        (np.ones(4), [1, np.nan], "wrap", "NaN"),
        (pt.vector(), np.ones(2), "wrap", "specify_shape"),
    ],
)
def test_bad_input(signal, kernel, mode, message):
    with pytest.raises(ValueError, match=message):
        ops.convolve(signal, kernel, mode=mode)
