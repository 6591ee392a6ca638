"""Fused programs against the plain graph, for each kind of op that is lowered."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.replace import graph_replace
from scipy import sparse

from pymc_inverse import ops
from pymc_inverse.backends.base import Context
from pymc_inverse.backends.numba import CompiledGraph
from pymc_inverse.backends.numba_batch import _evaluate_by_row
from tests.backends.cases import Comparison

SIZE = 60
RNG = np.random.default_rng(0)
DATA = RNG.normal(size=300)
GROUPS = RNG.integers(-SIZE, SIZE, 300)
TALL, WIDE, TABLE = (RNG.normal(size=shape) for shape in [(70, 20), (18, SIZE), (20, 30)])


def run_scan(step, **arguments):
    return pytensor.scan(step, return_updates=False, **arguments)


def build_covariance(x):
    root = x[:16].reshape((4, 4))
    return root @ root.T + pt.diag(pt.exp(x[16:20]))


def build_autoregression(x):
    return run_scan(
        lambda noise, older, old, a: pt.tanh(a * old) - 0.3 * older + noise,
        sequences=[x[3:]],
        outputs_info=[{"initial": x[:2], "taps": [-2, -1]}],
        non_sequences=[x[2]],
    )


def build_forward_algorithm(x):
    states, maxima = run_scan(
        lambda y, old, moves: (pt.logsumexp(old[:, None] + moves, axis=0) + y, old.max()),
        sequences=[DATA[:80].reshape(40, 2) * x[6]],
        outputs_info=[x[:2], None],
        non_sequences=[x[2:6].reshape((2, 2))],
    )
    return pt.concatenate([states[-1], maxima[-3:]]) / 10


FUSED = {
    "slices": lambda x: pt.exp(x)[::-2][:25] * x[5:30] + pt.diff(x**2)[3:28],
    "set and increment": lambda x: (x**2)[5:40].set(x[:35] ** 3)[::3].inc(x[7])[2].set(x[0]),
    "gather": lambda x: pt.softplus(x[GROUPS] * DATA) + pt.gammaln(2 + pt.sigmoid(x[0] * DATA)),
    "scatter": lambda x: pt.zeros(SIZE)[GROUPS].inc(pt.exp(x[1] * DATA) / 5),
    "short advanced indices": lambda x: (x[:5] ** 2)[[4, 0, 0]].inc(x[5:8])[[[1, 2], [0, 0]]],
    "join": lambda x: pt.concatenate([x[:3] ** 2, pt.stack([x[9], x[4]]), pt.exp(x), DATA[:20]]),
    "columns": lambda x: (
        pt.special.softmax(pt.stack([x, x**2, DATA[:SIZE]], axis=1), axis=1) * x[0]
    ),
    "outer product": lambda x: pt.exp(x[:20, None] * x[None, 30:] + TABLE).sum(axis=0) / 20,
    "transpose": lambda x: ((x[:20, None] * TABLE).T ** 2 @ x[20:40]) / 10,
    "flat nest": lambda x: pt.exp(x[0]) ** np.abs(TABLE) * TABLE,
    "reshape": lambda x: (x**2).reshape((3, 20)).T.ravel() * x,
    "matrix products": lambda x: pt.concatenate([TALL @ x[:20], WIDE @ x, x[:18] @ WIDE]),
    "extrema": lambda x: pt.stack([x.max(), pt.exp(x).min(), x[:4].max()]),
    "repeated normalization": lambda x: pt.special.softmax(pt.special.softmax(x) * x) * DATA[:SIZE],
    "cumulative sums": lambda x: pt.cumsum(x.reshape((20, 3)), axis=1) * pt.cumsum(x[:3] ** 2),
    "integers and booleans": lambda x: pt.switch(
        (x > 0).any() & ~(x[::-1] < 0.2), x * pt.floor(3 * x).astype("int32"), pt.abs(x) * (x <= 0)
    ),
    "cholesky": lambda x: pt.linalg.cholesky(build_covariance(x), lower=False),
    "triangular solves": lambda x: pt.linalg.solve_triangular(
        pt.linalg.cholesky(build_covariance(x)).T,
        pt.linalg.solve_triangular(build_covariance(x), x[20:28].reshape((4, 2)), lower=True),
    ),
    "sparse product": lambda x: ops.matvec(sparse.csr_array(TABLE[:5, :9].clip(0)), x[:9] ** 2),
    "scan with taps": build_autoregression,
    "scan of vectors": build_forward_algorithm,
}
PARTLY_FUSED = {
    "long cumulative sum": lambda x: pt.cumsum(pt.exp(x) * x[0]) / pt.exp(x).sum(),
    "matrix-matrix product": lambda x: ((x[:20] * TALL) @ (TABLE * x[30:])).T[3:] / 20 + x[0] ** 2,
    "matrix in Fortran order": lambda x: np.asfortranarray(TALL) @ pt.exp(x).reshape((20, 3)),
    "products": lambda x: pt.stack([pt.prod(1 + x / 9), x[:4].prod()]),
    "index that varies": lambda x: pt.exp(x)[pt.argmax(x**2)] * x,
}
QUICK = {"gather", "set and increment", "matrix products", "scan with taps", "long cumulative sum"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in FUSED | PARTLY_FUSED
    ],
)
def test_value_and_gradient_match_plain_graph(name):
    x = pt.vector(shape=(SIZE,))
    y = (FUSED | PARTLY_FUSED)[name](x).ravel()
    value = pt.sum(y * y * y) + y[-1]
    comparison = Comparison(x, (value, y[0]), pt.concatenate([pt.grad(value, x), y]))
    assert "FusedProgram" in comparison.op_names
    assert (comparison.op_names == ["FusedProgram"]) == (name in FUSED), comparison.op_names
    for point in np.random.default_rng(1).normal(0, 0.5, (3, SIZE)):
        comparison.assert_agreement(point)


@pytest.mark.slow
def test_scan_of_long_vectors_is_left_to_pytensor():
    x = pt.vector(shape=(SIZE,))
    states = run_scan(lambda old: 0.9 * pt.sin(old) + x, outputs_info=[x**2], n_steps=3)
    comparison = Comparison.from_scalar(x, states[-1].sum())
    assert "Scan" in comparison.op_names
    comparison.assert_agreement(DATA[:SIZE])


SPECIAL = np.array(
    [0, 1, -1, 0.3, -0.3, 2, -2, 3, -3, 2.5, -1e-9, 800, -800, np.inf, -np.inf, np.nan]
)


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, len(SPECIAL) ** 2], ids=["scalar", "loop"])
def test_special_values_match_numpy(length):
    x = pt.vector(shape=(2 * length,))
    a, b = x[:length], x[length:]
    functions = "exp expm1 log log1p log1mexp sigmoid softplus tanh isnan isinf"
    unary = [getattr(pt, name)(a) for name in functions.split()]
    binary = [a**b, a / b, pt.maximum(a, b), pt.minimum(a, b), pt.neq(a, b), pt.eq(a, b), a >= b]
    parts = [y.astype("float64") for y in unary + binary]
    comparison = Comparison(x, ((2 * a).max(), pt.sum(a * b)), pt.concatenate(parts))
    assert comparison.op_names == ["FusedProgram"]
    for first, second in zip(
        *np.reshape(np.meshgrid(SPECIAL, SPECIAL), (2, -1, length)), strict=True
    ):
        actual, expected = comparison.evaluate_both(np.concatenate([first, second]))
        np.testing.assert_allclose(actual, expected, rtol=2e-13, atol=1e-300)


def test_failed_factorization_and_singular_solve_give_nan():
    x = pt.vector(shape=(4,))
    matrix = x.reshape((2, 2))
    solution = pt.linalg.solve_triangular(matrix, np.array([1.0, 3.0]), lower=True)
    comparison = Comparison(
        x, (0.0, 0.0), pt.concatenate([pt.linalg.cholesky(matrix).ravel(), solution])
    )
    assert comparison.op_names == ["FusedProgram"]
    for point in ([1.0, 2.0, 2.0, 1.0], [1.0, 0.0, 0.0, 0.0], [4.0, 1.0, 1.0, 3.0]):
        comparison.assert_agreement(np.array(point))


def test_constant_index_out_of_bounds_raises():
    x = pt.vector(shape=(SIZE,))
    with pytest.raises(IndexError):
        Comparison(x, (0.0, 0.0), pt.exp(x)[np.array([0, SIZE])]).evaluate_both(np.zeros(SIZE))


def test_threads_share_one_function():
    """The buffers are on the stack for 20 groups, and on the heap for the 40,000 products."""
    x, matrix = pt.vector(shape=(20,)), np.random.default_rng(2).normal(size=(40_000, 20))
    value = pt.softplus(matrix @ pt.exp(x)).sum()
    compiled = CompiledGraph(x, Context({}), (value, 0.0), pt.grad(value, x))

    def evaluate_rows(points):
        gradients = np.empty(points.shape)
        _evaluate_by_row(
            *compiled.get_function(), points, 1.0, np.empty((2, len(points))), gradients
        )
        return gradients

    batches = np.random.default_rng(3).normal(size=(4, 20, 20))
    expected = list(map(evaluate_rows, batches))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(evaluate_rows, batches)), expected)


TIMES = np.random.default_rng(4).normal(size=(3, 203))


@pytest.mark.parametrize(
    "extremum",
    [
        pt.min,
        pytest.param(pt.max, marks=pytest.mark.slow),
        pytest.param(lambda y: y[None].max(), marks=pytest.mark.slow),
        pytest.param(lambda y: (y * TIMES[0, :20, None]).min(1).sum(), marks=pytest.mark.slow),
    ],
    ids=["min", "max", "row vector", "rows"],
)
def test_gradient_finds_the_extreme_entry(extremum):
    """It compares each entry with the extremum, so both must be rounded alike."""
    x = pt.vector(shape=(4,))
    y = (TIMES[0] - x[0]) / x[1] * TIMES[1] * x[2] + x[3] * TIMES[2]
    comparison = Comparison.from_scalar(x, extremum(y) ** 2)
    for point in np.random.default_rng(0).normal(size=(40, 4)):
        comparison.assert_agreement(point)


def test_logsumexp_and_softmax_of_huge_values_are_finite():
    """A rounding error in an entry of 1e20 would overflow the exponential."""
    x = pt.vector(shape=(2,))
    total = pt.logsumexp(-(((TIMES[0] - x[0]) * x[1]) ** 2))
    comparison = Comparison(x, (total, 0.0), pt.special.softmax(TIMES[1] * x[1] + x[0] * x[1]))
    for point in np.random.default_rng(0).normal(size=(20, 2)) * [1, 1e20]:
        comparison.assert_agreement(point)


def test_powers_of_integers_are_exact():
    bases, exponents = np.mgrid[-10:11, :12].reshape(2, -1)
    x = pt.vector(shape=(len(bases),))
    comparison = Comparison(x, (0.0, 0.0), bases.astype(float) ** x)
    actual, _ = comparison.evaluate_both(exponents.astype(float))
    np.testing.assert_array_equal(actual[2:], bases**exponents)


def index_by_itself(x):
    indices = pt.abs(9 * x).astype("int64") % SIZE
    return indices[indices] * x


EDGE_CASES = {
    "repeated indices in a set": lambda x: pt.zeros(20)[GROUPS[:SIZE].reshape(3, 20) % 20].set(
        x.reshape((3, 20)) ** 2
    ),
    "increment of booleans": lambda x: (x > 0)[GROUPS].inc(x[0] * DATA > 0) * x,
    "index that is its own operand": index_by_itself,
    "many tiles": lambda x: pt.gammaln(1 + pt.exp(x[:, None, None] * TABLE[:9, :9])).sum((1, 2)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EDGE_CASES)
def test_edge_cases_match_plain_graph(name):
    x = pt.vector(shape=(SIZE,))
    with pytensor.config.change_flags(on_opt_error="raise"):
        comparison = Comparison(x, (0.0, 0.0), EDGE_CASES[name](x))
    comparison.assert_agreement(DATA[:SIZE])


@pytest.mark.slow
def test_split_that_omits_entries_is_left_to_pytensor():
    x = pt.vector(shape=(SIZE,))
    _, second = pt.split(pt.exp(x), [20, 30], n_splits=2)
    assert "Split" in Comparison(x, (0.0, 0.0), second).op_names


def test_context_of_another_shape_raises():
    x, weights = pt.vector(shape=(SIZE,)), pt.vector(shape=(SIZE,))
    context = Context({"weights": weights})
    compiled = CompiledGraph(x, context, (pt.sum(x * weights), 0.0), hoist=False)
    context.update({"weights": np.ones(3)})
    with pytest.raises(ValueError, match=r"shape \(3,\), but its declared shape is \(60,\)"):
        compiled.get_function()


@pytest.mark.slow
def test_scan_whose_state_changes_shape_is_left_to_pytensor():
    x, initial = pt.vector(shape=(3,)), pt.vector()
    states = run_scan(lambda old: old[1:].sum() * old[-2:], outputs_info=[initial], n_steps=4)
    comparison = Comparison(x, (0.0, 0.0), graph_replace(states[-1], {initial: x}))
    assert "Scan" in comparison.op_names
