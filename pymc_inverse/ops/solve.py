"""Linear systems whose entries depend on unknowns, with a fixed sparsity pattern."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.tensor import TensorVariable
from scipy import sparse
from scipy.sparse.csgraph import structural_rank

from pymc_inverse.ops.compiled import banded, cholesky, stepping
from pymc_inverse.ops.kernel_op import KernelOp, Tables
from pymc_inverse.ops.operands import as_operand, as_real, flatten_core, get_static_shape
from pymc_inverse.ops.ordering import plan_banded, plan_cholesky


class SparsityPattern(Tables):
    """The positions of a matrix's entries, and the plan for factorizing it.

    A positive definite matrix is described by its lower triangle.
    """

    def __init__(self, rows: Any, columns: Any, size: int, positive_definite: bool) -> None:
        super().__init__(rows, columns, np.array([size, positive_definite]))
        self.rows, self.columns = self.arrays[:2]
        self.size, self.positive_definite = size, positive_definite
        self.plan = (plan_cholesky if positive_definite else plan_banded)(rows, columns, size)

    def multiply(self, values: Any, vector: Any, transposed: bool) -> TensorVariable:
        """Multiply the last dimension of `vector` by the matrix."""
        return sum(
            pt.zeros_like(vector)[..., rows].inc(weight * values * vector[..., columns])
            for rows, columns, weight in self.list_entries(transposed)
        )

    def differentiate_form(self, left: Any, right: Any, transposed: bool) -> TensorVariable:
        """Return the derivative of ``left @ matrix @ right`` with respect to the values."""
        return sum(
            weight * left[..., rows] * right[..., columns]
            for rows, columns, weight in self.list_entries(transposed)
        )

    def list_entries(self, transposed: bool) -> list[tuple]:
        """List the rows, columns and weights with which the values enter the matrix."""
        rows, columns = self.rows.astype(np.uint32), self.columns.astype(np.uint32)
        if self.positive_definite:
            return [(rows, columns, 1.0), (columns, rows, (rows != columns).astype(np.float64))]
        return [(columns, rows, 1.0) if transposed else (rows, columns, 1.0)]


class Factorise(KernelOp):
    """Factorize a matrix. The factor has no derivative: `Solve` differentiates the values."""

    __props__ = ("pattern",)
    constant_inputs = (0,)

    def __init__(self, pattern: SparsityPattern) -> None:
        self.pattern, self.tables = pattern, pattern.plan
        if pattern.positive_definite:
            length = pattern.plan[2][-1, 2]
        else:
            lower, upper = pattern.plan[3]
            length = pattern.size * (2 * lower + upper + 3)
        self.operand_shapes, self.output_shape = (pattern.rows.shape,), (int(length),)

    @property
    def kernel(self) -> Any:
        """The Numba function that computes the output."""
        return cholesky.factorize if self.pattern.positive_definite else banded.factorize


class Solve(KernelOp):
    """Solve a system, given its right-hand side, the values of its matrix and their factor.

    With `stages`, the system is that of this many implicit time stages, all with this matrix.
    """

    __props__ = ("pattern", "transposed", "stages")
    linear_inputs: tuple[int, ...] = (0,)
    unread_inputs = (1,)
    constant_inputs = (2,)

    def __init__(self, pattern: SparsityPattern, transposed: bool = False, stages: int = 0) -> None:
        self.pattern, self.transposed, self.stages = pattern, transposed, stages
        self.tables = pattern.plan[1:4] if pattern.positive_definite else pattern.plan[2:]
        self.output_shape = (stages, pattern.size) if stages else (pattern.size,)
        factor_shape = Factorise(pattern).output_shape
        self.operand_shapes = (self.output_shape, pattern.rows.shape, factor_shape)

    @property
    def kernel(self) -> Any:
        """The Numba function that computes the output."""
        if self.stages:
            return stepping.solve_stages_transposed if self.transposed else stepping.solve_stages
        if self.pattern.positive_definite:
            return cholesky.solve_factored
        return banded.solve_factored_transposed if self.transposed else banded.solve_factored

    @property
    def adjoint(self) -> Solve:
        """The op that solves the transposed system."""
        return Solve(self.pattern, not self.transposed, self.stages)

    def solve(self, rhs: Any, values: Any) -> TensorVariable:
        """Factorize the matrix and solve."""
        return self.apply(rhs, values, Factorise(self.pattern).apply(values))

    def vjp(self, index: int, operands: list, output: Any, cotangent: Any) -> TensorVariable:
        """Return the derivative for the right-hand side (0) or the values (1)."""
        adjoint = self.adjoint.apply(cotangent, *operands[1:])
        if index == 0:
            return adjoint
        products = self.pattern.differentiate_form(-adjoint, output, self.transposed)
        return products.sum(axis=0) if self.stages else products

    def jvp(self, index: int, operands: list, output: Any, tangent: Any) -> TensorVariable:
        """Return the change of the solution with the right-hand side (0) or the values (1)."""
        rhs = tangent if index == 0 else -self.pattern.multiply(tangent, output, self.transposed)
        return self.apply(rhs, *operands[1:])


class SparseSolver:
    """A solver for sparse systems whose entries change while their positions stay fixed.

    The ordering and the layout of the factor are computed once, here. Each evaluation factorizes
    once, and derivatives reuse that factor. The solution is NaN where the matrix is singular, has
    an entry that is not finite, or is declared positive definite and is not.

    Parameters
    ----------
    rows, columns : array_like of int, shape (entries,)
        The position of each entry, as in SciPy's COO format. Entries at the same position add up,
        so element matrices need no assembly.
    positive_definite : bool
        Whether the matrix is symmetric and positive definite. If so, only entries on and below
        the diagonal are read, and the solver is a sparse Cholesky factorization. If not, it is a
        banded LU factorization with pivoting, which is slower.

    Attributes
    ----------
    size : int
        The number of unknowns.

    Examples
    --------
    >>> solver = SparseSolver(rows=[0, 0, 1], columns=[0, 1, 1])
    >>> solver([2.0, 1.0, 4.0], rhs=[4.0, 8.0]).eval()
    array([1., 2.])
    """

    def __init__(
        self, rows: ArrayLike, columns: ArrayLike, *, positive_definite: bool = False
    ) -> None:
        rows, columns = np.asarray(rows), np.asarray(columns)
        if rows.ndim != 1 or rows.shape != columns.shape or rows.size == 0:
            raise ValueError(
                "`rows` and `columns` must be non-empty vectors of the same length, but have "
                f"shapes {rows.shape} and {columns.shape}."
            )
        if any(index.dtype.kind not in "iu" or index.min() < 0 for index in (rows, columns)):
            raise ValueError("`rows` and `columns` must contain non-negative integers.")
        rows, columns = rows.astype(np.int64), columns.astype(np.int64)
        self.size = int(max(rows.max(), columns.max())) + 1
        _check_pattern(rows, columns, self.size, positive_definite)
        self._entry_count = len(rows)
        self._used_entries = used = np.flatnonzero((rows >= columns) | (not positive_definite))
        rows, columns = rows[used], columns[used]
        self._pattern = SparsityPattern(rows, columns, self.size, bool(positive_definite))

    def __call__(self, values: Any, rhs: Any) -> TensorVariable:
        """Solve the system.

        Parameters
        ----------
        values : tensor_like, shape (..., entries)
            The entries of the matrix, in the order of `rows` and `columns`.
        rhs : tensor_like, shape (..., size)
            Batch dimensions broadcast, and right-hand sides of one matrix share its factor.

        Returns
        -------
        TensorVariable, shape (..., size)
        """
        values = as_operand(values, (self._entry_count,), "`values`")
        if len(self._used_entries) < self._entry_count:
            values = values[..., self._used_entries]
        return Solve(self._pattern).solve(as_operand(rhs, (self.size,), "`rhs`"), values)


def solve_banded(
    bandwidths: tuple[int, int], bands: Any, rhs: Any, *, positive_definite: bool = False
) -> TensorVariable:
    """Solve a banded system, stored as for ``scipy.linalg.solve_banded``.

    Parameters
    ----------
    bandwidths : (int, int)
        The numbers ``lower`` and ``upper`` of diagonals below and above the main one.
    bands : tensor_like, shape (..., lower + upper + 1, n)
        Entry (i, j) of the matrix is ``bands[upper + i - j, j]``.
    rhs : tensor_like, shape (..., n)
    positive_definite : bool
        Whether the matrix is symmetric and positive definite. If so, only the main diagonal and
        those below it are read, and ``upper`` may be 0.

    Returns
    -------
    TensorVariable, shape (..., n)
        NaN where the factorization breaks down, as for `SparseSolver`.

    Examples
    --------
    >>> solve_banded((0, 1), [[0.0, 1.0], [2.0, 4.0]], [4.0, 8.0]).eval()
    array([1., 2.])
    """
    is_pair = np.shape(bandwidths) == (2,)
    if not is_pair or not all(isinstance(x, int | np.integer) and x >= 0 for x in bandwidths):
        raise ValueError(f"`bandwidths` must be two non-negative integers, not {bandwidths!r}.")
    lower, upper = map(int, bandwidths)
    bands = as_real(bands, "`bands`")
    shape = lower + upper + 1, get_static_shape(bands, 2, "`bands`")[1]
    values = flatten_core(as_operand(bands, shape, "`bands`"), shape)
    band, columns = np.indices(shape).reshape(2, -1)
    rows = band - upper + columns
    inside = np.flatnonzero((rows >= 0) & (rows < shape[1]))
    solver = SparseSolver(rows[inside], columns[inside], positive_definite=positive_definite)
    return solver(values[..., inside], rhs)


def _check_pattern(rows: Any, columns: Any, size: int, positive_definite: bool) -> None:
    """Raise ValueError if the pattern is structurally singular, or lacks a lower triangle."""
    if len(rows) < size:
        raise ValueError(
            f"`rows` and `columns` reach index {size - 1:,} with only {len(rows):,} entries, so a "
            "row is empty and the matrix is singular."
        )
    pattern = sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(size, size)) > 0
    if not positive_definite:
        if structural_rank(pattern) < size:
            raise ValueError(
                f"Every {size} x {size} matrix with entries at these `rows` and `columns` is "
                "singular. Look for an empty row or column."
            )
    elif not pattern.diagonal().all():
        raise ValueError(
            "A positive definite matrix has a full diagonal, but row "
            f"{pattern.diagonal().argmin()} has no diagonal entry."
        )
    elif sparse.triu(pattern > pattern.T).nnz:
        raise ValueError(
            "A positive definite matrix is read from its lower triangle, but some entries above "
            "the diagonal have no transposed entry. Give the lower triangle or the full matrix."
        )
