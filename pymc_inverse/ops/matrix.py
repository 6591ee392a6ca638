"""Products of a fixed matrix with a vector of the model."""

import functools
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import NDArray
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import Blockwise
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from pymc_inverse.ops.black_box.forward_model import ForwardModel
from pymc_inverse.ops.compiled import products
from pymc_inverse.ops.kernel_op import KernelOp, Tables
from pymc_inverse.ops.operands import as_fixed, as_operand

# BLAS multiplies by a dense matrix several times faster, per entry, than the sparse loop.
_MAX_SPARSE_DENSITY = 0.3


class SparseProduct(KernelOp):
    """The product with a CSR matrix, stored as data, columns, row starts and shape."""

    __props__ = ("matrix", "transposed")
    linear_inputs: tuple[int, ...] = (0,)

    def __init__(self, matrix: Tables, transposed: bool = False) -> None:
        self.matrix, self.transposed, self.tables = matrix, transposed, matrix.arrays
        n_out, n_in = matrix.arrays[3].tolist()[:: -1 if transposed else 1]
        self.operand_shapes, self.output_shape = ((n_in,),), (n_out,)

    @property
    def kernel(self) -> Any:
        """The Numba function that computes the output."""
        return products.multiply_csr_transposed if self.transposed else products.multiply_csr

    def vjp(self, index: int, operands: list, output: Any, cotangent: Any) -> TensorVariable:
        """Multiply by the transpose."""
        return SparseProduct(self.matrix, not self.transposed).apply(cotangent)


def matvec(matrix: Any, vector: Any) -> TensorVariable:
    """Multiply a vector by a fixed matrix.

    Parameters
    ----------
    matrix : sparse matrix, array or LinearOperator, shape (m, n)
        Any SciPy format. A ``LinearOperator`` is called as Python code, and needs ``rmatvec``
        for gradients.
    vector : tensor_like, shape (..., n)

    Returns
    -------
    TensorVariable, shape (..., m)

    Examples
    --------
    >>> from scipy import sparse
    >>> difference = sparse.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(2, 3))
    >>> matvec(difference, [1.0, 4.0, 9.0]).eval()
    array([3., 5.])
    """
    if np.iscomplexobj(matrix):
        raise TypeError("`matrix` is complex, but the ops take real values only.")
    if not (sparse.issparse(matrix) or isinstance(matrix, LinearOperator)):
        matrix = as_fixed(matrix, "`matrix`")
    if matrix.ndim != 2:
        raise ValueError(f"`matrix` must have two dimensions, but has shape {matrix.shape}.")
    vector = as_operand(vector, matrix.shape[1:], "`vector`")
    if isinstance(matrix, LinearOperator):
        model = _as_forward_model(matrix)
        return model(vector) if vector.ndim == 1 else Blockwise(model, "(n)->(m)")(vector)

    csr = sparse.csr_array(matrix, dtype=np.float64, copy=True)
    csr.check_format()
    csr.sum_duplicates()
    csr.eliminate_zeros()
    data = as_fixed(csr.data, "`matrix`")
    if csr.nnz > _MAX_SPARSE_DENSITY * csr.shape[0] * csr.shape[1]:
        return pt.dot(vector, pt.constant(csr.T.toarray(order="C"), dtype="float64"))
    indices = csr.indices.astype(np.uint32), csr.indptr.astype(np.uint32)
    return SparseProduct(Tables(data, *indices, np.array(csr.shape))).apply(vector)


def _as_forward_model(operator: LinearOperator) -> ForwardModel:
    try:
        operator.rmatvec(np.zeros(operator.shape[0]))
    except NotImplementedError:
        vjp = None
    else:
        vjp = functools.partial(_apply_to_direction, operator.rmatvec)
    jvp = functools.partial(_apply_to_direction, operator.matvec)
    return ForwardModel(operator.matvec, shape=operator.shape[:1], vjp=vjp, jvp=jvp, linear=True)


def _apply_to_direction(product: Any, point: NDArray, direction: NDArray) -> NDArray:
    return product(direction)
