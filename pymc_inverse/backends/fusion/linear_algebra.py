"""Lowers linear algebra on small matrices, where calling a library costs more than the work."""

import math
from functools import partial

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.tensor.blockwise import Blockwise

from pymc_inverse.backends.fusion.arrays import (
    Array,
    ArrayBuilder,
    get_loops,
    map_elements,
)
from pymc_inverse.backends.fusion.expressions import (
    Expression,
)


def is_small_float_matrix(node: Apply) -> bool:
    """Return whether all of a node's arrays are unrolled, in float64, and at most matrices."""
    kinds = [x.type for x in (*node.inputs, *node.outputs)]
    return all(x.dtype == "float64" and x.ndim <= 2 and not get_loops(x.shape) for x in kinds)


def get_core_op(node: Apply) -> Op:
    """Return the op that a `Blockwise` without batch axes wraps, or else the node's own op."""
    is_unbatched = isinstance(node.op, Blockwise) and not node.op.batch_ndim(node)
    return node.op.core_op if is_unbatched else node.op


def lower_extract_diagonal(builder: ArrayBuilder, node: Apply, x: Array) -> Array:
    """Return a diagonal of `x`."""
    op = get_core_op(node)
    elements = builder.read_elements(x).diagonal(op.offset, op.axis1, op.axis2)
    return Array(elements.shape, x.dtype, elements)


def lower_diagonal_matrix(builder: ArrayBuilder, node: Apply, x: Array) -> Array:
    """Return a matrix with `x` on a diagonal."""
    op = get_core_op(node)
    positions = np.diag(1 + np.arange(x.shape[0]), op.offset)
    entries = np.array([builder.create_constant(0), *builder.read_elements(x)], dtype=object)
    return Array(positions.shape, x.dtype, entries[positions].transpose(op.axis1, op.axis2))


def lower_cholesky(builder: ArrayBuilder, node: Apply, x: Array) -> Array:
    """Return the Cholesky factor; as in PyTensor, all NaN unless `x` is positive definite."""
    is_lower, zero = get_core_op(node).lower, builder.create_constant(0)
    matrix = builder.read_elements(x) if is_lower else builder.read_elements(x).T
    factor, conditions = np.full(x.shape, zero, dtype=object), []
    for j in range(len(matrix)):
        pivot = _subtract_products(builder, matrix[j, j], factor[j, :j], factor[j, :j])
        conditions.append(builder.apply(">", pivot, zero))
        factor[j, j] = builder.apply("sqrt", pivot)
        for i in range(j + 1, len(matrix)):
            remainder = _subtract_products(builder, matrix[i, j], factor[i, :j], factor[j, :j])
            factor[i, j] = builder.apply("div", remainder, factor[j, j])
    return _mask_failure(builder, factor if is_lower else factor.T, conditions)


def lower_triangular_solve(builder: ArrayBuilder, node: Apply, a: Array, b: Array) -> Array:
    """Return the solution of ``a @ x = b``; as in PyTensor, all NaN if `a` is singular."""
    op, zero = get_core_op(node), builder.create_constant(0)
    order = slice(None, None, 1 if op.lower else -1)  # reversing makes an upper matrix lower
    matrix, solution = builder.read_elements(a)[order, order], builder.read_elements(b).copy()
    for x in solution.reshape(len(matrix), -1)[order].T:
        for i, row in enumerate(matrix):
            remainder = _subtract_products(builder, x[i], row[:i], x[:i])
            x[i] = remainder if op.unit_diagonal else builder.apply("div", remainder, row[i])
    pivots = () if op.unit_diagonal else matrix.diagonal()
    return _mask_failure(builder, solution, [builder.apply("!=", x, zero) for x in pivots])


def is_small_sparse_product(node: Apply) -> bool:
    """Return whether a `SparseProduct` has an unrolled vector and result."""
    return not get_loops((*node.inputs[0].type.shape, *node.outputs[0].type.shape))


def lower_sparse_product(builder: ArrayBuilder, node: Apply, x: Array) -> Array:
    """Return the product of a CSR matrix, or of its transpose, with `x`."""
    data, columns, starts, _ = node.op.tables
    rows = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    targets, sources = (columns, rows) if node.op.transposed else (rows, columns)
    vector = builder.read_elements(builder.cast_array(x, "float64"))
    result = np.full(node.op.output_shape, builder.create_constant(0), dtype=object)
    for index, (target, source) in enumerate(zip(targets, sources, strict=True)):
        entry = builder.load(builder.create_data(data), builder.create_offset(index))
        product = builder.apply("mul", builder.cast(entry, "float64"), vector[source])
        result[target] = builder.apply("add", result[target], product)
    return Array(result.shape, "float64", result)


def _subtract_products(
    builder: ArrayBuilder, x: Expression, left: np.ndarray, right: np.ndarray
) -> Expression:
    products = (builder.apply("mul", *pair) for pair in zip(left, right, strict=True))
    return builder.combine("sub", [x, *products])


def _mask_failure(builder: ArrayBuilder, result: np.ndarray, conditions: list[Expression]) -> Array:
    """Return `result` if all `conditions` hold, and NaN in every entry otherwise."""
    is_valid = builder.combine("and", conditions or [builder.create_constant(True, "bool")])
    factor = builder.select(is_valid, builder.create_constant(1), builder.create_constant(math.nan))
    elements = map_elements(partial(builder.apply, "mul", factor), result)
    return Array(result.shape, "float64", elements)
