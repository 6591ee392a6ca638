import numpy as np
import pytensor.tensor as pt
import pytest
import scipy.linalg
from hypothesis import example, given
from hypothesis import strategies as st
from pytensor.gradient import verify_grad
from scipy import sparse

from pymc_inverse import ops
from tests.ops.cases import CASES, evaluate, seeded

parametrize_methods = pytest.mark.parametrize("positive_definite", [False, True])


def solve(matrix, rhs, positive_definite):
    rows, columns = np.nonzero(np.not_equal(matrix, 0))
    solver = ops.SparseSolver(rows, columns, positive_definite=positive_definite)
    return solver(np.asarray(matrix)[rows, columns], rhs)


@parametrize_methods
@seeded
@given(size=st.integers(1, 150), density=st.sampled_from([0.0, 0.01, 0.04, 0.3]))
@example(size=1, density=0.0)
@example(size=100, density=1.0)
def test_solution_and_adjoint_match_numpy(positive_definite, size, density):
    rng = np.random.default_rng(size)
    matrix = sparse.random_array((size, size), density=density, rng=rng).toarray()
    matrix = matrix + matrix.T if positive_definite else matrix
    matrix += np.diag(matrix.sum(axis=1) + rng.uniform(0.1, 1, size))
    if not positive_definite:
        matrix = rng.permutation(matrix)  # zeros on the diagonal force pivoting
    value, weights = rng.normal(size=(2, size))
    rhs = pt.tensor(shape=(size,), dtype="float64")
    solution = solve(matrix, rhs, positive_definite)
    results = evaluate([solution, pt.grad(solution @ weights, rhs)], [rhs], [value])
    np.testing.assert_allclose(results[0], np.linalg.solve(matrix, value), atol=1e-11)
    np.testing.assert_allclose(results[1], np.linalg.solve(matrix.T, weights), atol=1e-11)


@seeded
@given(size=st.integers(1, 20), lower=st.integers(0, 4), upper=st.integers(0, 4))
def test_banded_storage_matches_scipy(size, lower, upper):
    rng = np.random.default_rng(size)
    bands, rhs = rng.uniform(-1, 1, (lower + upper + 1, size)), rng.normal(size=size)
    bands[upper] += 9
    expected = scipy.linalg.solve_banded((lower, upper), bands, rhs)
    result = ops.solve_banded((lower, upper), bands, rhs)
    np.testing.assert_allclose(evaluate(result), expected, atol=1e-13)
    expected = scipy.linalg.solveh_banded(bands[upper:][:size], rhs, lower=True)
    result = ops.solve_banded((lower, 0), bands[upper:], rhs, positive_definite=True)
    np.testing.assert_allclose(evaluate(result), expected, atol=1e-13)


@parametrize_methods
def test_duplicate_entries_are_summed(positive_definite):
    solver = ops.SparseSolver([0, 1, 0], [0, 1, 0], positive_definite=positive_definite)
    np.testing.assert_allclose(evaluate(solver([1, 2, 3], [8, 8])), [2, 4])


@parametrize_methods
@pytest.mark.parametrize("scale", [1e-150, 1e30])
def test_badly_scaled_system_is_solved(positive_definite, scale):
    units = np.array([1, scale, 1])
    matrix = np.array([[2.0, -1, 0], [-1, 2, -1], [0, -1, 2]]) * units[:, None]
    exact = 1 / units if positive_definite else np.ones(3)
    matrix = matrix / exact
    np.testing.assert_allclose(evaluate(solve(matrix, units * [1, 0, 1], positive_definite)), exact)


def make_singular_stiffness():
    """Return a 1-D Neumann stiffness matrix: singular, but its last pivot rounds to nonzero."""
    difference = np.diff(np.eye(30), axis=0)
    return difference.T @ np.diag(np.random.default_rng(0).uniform(0.5, 2, 29)) @ difference


@parametrize_methods
@pytest.mark.parametrize(
    "matrix",
    [
        [[1, 1], [1, 1]],
        make_singular_stiffness(),
        [[np.nan, 0], [0, 1]],
        [[1, 0], [0, np.inf]],
        [[1, np.inf], [np.inf, 1]],
        [[1, np.nan], [np.nan, 1]],
    ],
)
def test_factorization_failure_gives_all_nan(positive_definite, matrix):
    rhs = pt.zeros(len(matrix)).copy()
    solution = solve(matrix, rhs, positive_definite)
    assert np.isnan(evaluate([solution, pt.grad(solution.sum(), rhs)])).all()


def test_indefinite_matrix_gives_nan_only_in_its_batch_entry():
    solver = ops.SparseSolver([0, 1, 1], [0, 0, 1], positive_definite=True)
    result = evaluate(solver([[1, 2, 1], [2, 1, 2]], [3, 3]))
    np.testing.assert_allclose(result, [[np.nan, np.nan], [1, 1]])


@pytest.mark.parametrize("name", ["general solve", "positive definite solve"])
def test_second_derivatives(name):
    def gradient(values, rhs):
        return pt.grad((CASES[name].function(values, rhs) ** 2).sum(), values)

    rng = np.random.default_rng(0)
    verify_grad(
        gradient,
        CASES[name].draw_values(rng),
        n_tests=1,
        rng=rng,
        mode="FAST_COMPILE",
        no_debug_ref=False,
    )


@pytest.mark.parametrize(
    ("rows", "columns", "positive_definite", "message"),
    [
        ([0, 1], [0], False, "same length"),
        ([0.0, 1.0], [0, 1], False, "integers"),
        ([0, -1], [0, 1], False, "non-negative"),
        ([0, 1], [0, 0], False, "singular"),
        ([0, 1], [0, 0], True, "row 1 has no diagonal"),
        ([0, 0, 1], [0, 1, 1], True, "lower triangle"),
    ],
)
def test_bad_pattern(rows, columns, positive_definite, message):
    with pytest.raises(ValueError, match=message):
        ops.SparseSolver(rows, columns, positive_definite=positive_definite)


def test_bad_shapes():
    with pytest.raises(ValueError, match=r"`values` has shape \(3,\)"):
        ops.SparseSolver([0, 1], [0, 1])(np.ones(3), np.ones(2))
    with pytest.raises(ValueError, match=r"`rhs` has shape \(2, 1\)"):
        ops.SparseSolver([0, 1], [0, 1])(np.ones(2), np.ones((2, 1)))
    with pytest.raises(ValueError, match=r"`bands` has shape \(2, 4\).*\(3, 4\)"):
        ops.solve_banded((1, 1), np.ones((2, 4)), np.ones(4))
    with pytest.raises(ValueError, match="`bandwidths`"):
        ops.solve_banded(1, np.ones((3, 4)), np.ones(4))
