"""One small, asymmetric use of each op, for the checks that every op must pass."""

from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytensor
import pytensor.tensor as pt
from hypothesis import settings
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator

from pymc_inverse import ops

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=25)


def evaluate(outputs, inputs=(), values=(), mode="FAST_COMPILE"):
    return pytensor.function(list(inputs), outputs, mode=mode, on_unused_input="ignore")(*values)


def estimate_orders(errors):
    return np.log2(np.divide(errors[:-1], errors[1:]))


@dataclass
class Case:
    function: Callable
    shapes: list
    # Inputs from this index on take no batch dimensions.
    batchable_count: int | None = None

    def draw_values(self, rng):
        return [rng.uniform(0.5, 1.5, shape) for shape in self.shapes]

    def make_variables(self):
        return [pt.tensor(shape=shape, dtype="float64") for shape in self.shapes]


_rng = np.random.default_rng(0)
X, Y = np.cumsum(_rng.uniform(0.5, 1, 6)), np.cumsum(_rng.uniform(0.5, 1, 5))
MATRIX = sparse.random_array((7, 9), density=0.25, rng=_rng)
POINTS = _rng.uniform([X[0], Y[0]], [X[-1], Y[-1]], (4, 2))
ROWS, COLUMNS = np.array([[0, 1, 2, 3, 4, 0, 4, 2, 2, 3], [1, 0, 2, 4, 3, 3, 2, 1, 2, 3]])
DOMINANT = np.array([5.0] * 5 + [0.0] * 5)
LOWER_ROWS, LOWER_COLUMNS = np.array(
    [[0, 1, 2, 3, 4, 3, 4, 2, 2, 1], [0, 1, 2, 3, 4, 0, 2, 1, 2, 2]]
)
BLUR = np.outer(_rng.random(4), _rng.random(5))


def convolve_by_fft(signal, kernel):
    with mock.patch("pymc_inverse.ops.convolution.FFT_OVERHEAD", -np.inf):
        return ops.convolve(signal, kernel, mode="nearest")


CASES = {
    "sparse matrix": Case(lambda u: ops.matvec(MATRIX, u), [(9,)]),
    "dense matrix": Case(lambda u: ops.matvec(BLUR, u), [(5,)]),
    "linear operator": Case(lambda u: ops.matvec(aslinearoperator(MATRIX), u), [(9,)]),
    "observation": Case(lambda u: ops.observe(u, (X, Y), POINTS), [(6, 5)]),
    "tomography": Case(
        lambda u: ops.ray_transform(u, (X, Y), *ops.parallel_beams((X, Y), [0.3, 2.0], 4)), [(6, 5)]
    ),
    "convolution 1-D": Case(lambda u, k: ops.convolve(u, k, mode="reflect"), [(9,), (4,)], 1),
    "convolution 2-D": Case(lambda u, k: ops.convolve(u, k, mode="wrap"), [(6, 5), (2, 3)], 1),
    "separable convolution": Case(lambda u: ops.convolve(u, BLUR), [(6, 5)]),
    "convolution by FFT": Case(convolve_by_fft, [(9,), (4,)], 1),
    "general solve": Case(
        lambda a, b: ops.SparseSolver(ROWS, COLUMNS)(a + DOMINANT, b), [(10,), (5,)]
    ),
    "positive definite solve": Case(
        lambda a, b: ops.SparseSolver(LOWER_ROWS, LOWER_COLUMNS, positive_definite=True)(
            a + DOMINANT, b
        ),
        [(10,), (5,)],
    ),
    "banded solve": Case(
        lambda a, b: ops.solve_banded((2, 1), a + np.array([[0], [5], [0], [0]]), b), [(4, 6), (6,)]
    ),
    "darcy 1-D": Case(
        lambda a, f, g: ops.darcy(a, X, source=f, boundary={"left": g, "right": 2.0}),
        [(6,), (6,), ()],
    ),
    "darcy 2-D": Case(
        lambda a, f, g: ops.darcy(a, (X, Y), source=f, boundary={"left": g, "top": 2.0}),
        [(6, 5), (6, 5), (5,)],
    ),
    "heat 1-D": Case(
        lambda u, a, g: ops.heat(u, X, 0.7, coefficient=a, boundary={"right": g}, steps=3),
        [(6,), (6,), ()],
    ),
    "heat 2-D": Case(
        lambda u, a, f: ops.heat(u, (X, Y), [0.3, 0.7], coefficient=a, source=f, steps=3),
        [(6, 5), (6, 5), (6, 5)],
    ),
}
