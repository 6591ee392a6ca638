import numpy as np
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytensor.gradient import NullTypeGradError
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from pymc_inverse import ops
from tests.ops.cases import evaluate, seeded

FORMS = [
    sparse.csr_array,
    sparse.csc_matrix,
    sparse.coo_array,
    sparse.lil_array,
    sparse.dok_array,
    sparse.bsr_array,
    sparse.dia_matrix,
    np.asarray,
    aslinearoperator,
]


@seeded
@given(
    shape=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    batch=st.lists(st.integers(1, 3), max_size=2).map(tuple),
    density=st.sampled_from([0.0, 0.2, 1.0]),
    form=st.sampled_from(FORMS),
)
def test_product_and_gradient_match_numpy(shape, batch, density, form):
    rng = np.random.default_rng(0)
    matrix = sparse.random_array(shape, density=density, rng=rng).toarray()
    value, weights = rng.normal(size=(*batch, shape[1])), rng.normal(size=(*batch, shape[0]))
    vector = pt.tensor(shape=value.shape, dtype="float64")
    product = ops.matvec(form(matrix), vector)
    assert product.type.shape == weights.shape
    results = evaluate([product, pt.grad((product * weights).sum(), vector)], [vector], [value])
    np.testing.assert_allclose(results[0], value @ matrix.T, atol=1e-13)
    np.testing.assert_allclose(results[1], weights @ matrix, atol=1e-13)


def test_matvec_copies_matrix_and_distinguishes_values():
    matrix, vector = sparse.eye_array(8, format="csr"), pt.vector(dtype="float64")
    first = ops.matvec(matrix, vector)
    matrix.data *= 3
    results = evaluate([first, ops.matvec(matrix, vector)], [vector], [np.ones(8)])
    np.testing.assert_array_equal(results, [np.ones(8), np.full(8, 3)])


def test_operator_without_rmatvec_has_no_gradient():
    vector = pt.tensor(shape=(3,), dtype="float64")
    product = ops.matvec(LinearOperator((3, 3), matvec=np.cumsum, dtype=float), vector)
    np.testing.assert_array_equal(evaluate(product, [vector], [np.ones(3)]), [1, 2, 3])
    with pytest.raises(NullTypeGradError):
        pt.grad(product.sum(), vector)


def test_dynamic_length_is_checked_at_run_time():
    vector = pt.vector(dtype="float64")
    with pytest.raises(AssertionError, match="SpecifyShape"):
        evaluate(ops.matvec(sparse.eye_array(8), vector), [vector], [np.ones(5)])


@pytest.mark.parametrize(
    ("matrix", "vector", "error", "message"),
    [
        (np.eye(3), pt.tensor("u", shape=(4,)), ValueError, r"'u'.*\(4,\).*\(3,\)"),
        (np.ones(3), np.ones(3), ValueError, "two dimensions"),
        (sparse.eye_array(3) * np.nan, np.ones(3), ValueError, "NaN"),
        (sparse.eye_array(3) * 1j, np.ones(3), TypeError, "`matrix` is complex"),
        (np.eye(3), np.ones(3) * 1j, TypeError, "`vector` is complex"),
        (pt.matrix(), np.ones(3), TypeError, "fixed array"),
    ],
)
def test_bad_input(matrix, vector, error, message):
    with pytest.raises(error, match=message):
        ops.matvec(matrix, vector)
