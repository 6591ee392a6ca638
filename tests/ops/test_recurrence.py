import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.gradient import pushforward, verify_grad

from pymc_inverse.ops.recurrence import Recurrence
from tests.priors.covariances import PYTHON

N, ORDER = 5, 3


def draw_inputs(steps):
    rng = np.random.default_rng(0)
    return rng.normal(size=(ORDER, ORDER, steps)), rng.normal(size=(2, ORDER, N))


def solve_densely(transitions, forcing, transposed):
    system = np.eye(ORDER * N).reshape(ORDER, N, ORDER, N)
    for k in range(N - 1):
        system[:, k + 1, :, k] = -np.triu(transitions[..., k % transitions.shape[2]])
    matrix = system.reshape(ORDER * N, -1)
    solution = np.linalg.solve(matrix.T if transposed else matrix, forcing.reshape(2, -1).T)
    return solution.T.reshape(forcing.shape)


@pytest.mark.filterwarnings("error:Numba will use object mode")
@pytest.mark.parametrize("mode", [PYTHON, "NUMBA", pytest.param("JAX", marks=pytest.mark.slow)])
def test_every_backend_matches_a_dense_solve(mode):
    if mode == "JAX":
        pytest.importorskip("jax")
    symbols = pt.tensor3s(2)
    outputs = [Recurrence(ORDER, transposed)(*symbols) for transposed in (False, True)]
    function = pytensor.function(symbols, outputs, mode=mode)
    for steps in (1, N - 1):
        for transposed, result in enumerate(function(*draw_inputs(steps))):
            np.testing.assert_allclose(result, solve_densely(*draw_inputs(steps), transposed))


@pytest.mark.parametrize("steps", [1, N - 1])
@pytest.mark.parametrize("transposed", [False, True])
def test_derivatives(transposed, steps):
    op, values = Recurrence(ORDER, transposed), draw_inputs(steps)
    rng = np.random.default_rng(1)
    verify_grad(op, values, rng=rng, mode=PYTHON)

    symbols = [pt.tensor(shape=value.shape) for value in values]
    tangents = [rng.normal(size=value.shape) for value in values]
    change = pushforward(
        op(*symbols), symbols, list(map(pt.as_tensor, tangents)), use_op_pushforward=True
    )
    above, below = (
        solve_densely(*(v + step * t for v, t in zip(values, tangents, strict=True)), transposed)
        for step in (1e-6, -1e-6)
    )
    actual = pytensor.function(symbols, change, mode=PYTHON)(*values)
    np.testing.assert_allclose(actual, (above - below) / 2e-6, atol=1e-6)
