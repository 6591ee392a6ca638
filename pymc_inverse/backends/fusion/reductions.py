"""Lowers reductions along axes, and matrix products."""

import math
from functools import partial

import numpy as np
from pytensor.graph.basic import Apply, Constant, Variable

from pymc_inverse.backends.fusion import scalar_ops
from pymc_inverse.backends.fusion.arrays import (
    Array,
    ArrayBuilder,
    compute_strides,
    get_loops,
    get_unrolled_shape,
    is_looped,
    map_elements,
)
from pymc_inverse.backends.fusion.expressions import (
    BufferLayout,
    Expression,
    StoreMode,
)
from pymc_inverse.backends.fusion.sufficient_statistics import SumReducer

_MIN_INNER_LENGTH = 64  # of a loop that amortizes its own setup
_MAX_UNROLLED_PRODUCT_COUNT = 2048
_IDENTITIES = {"add": 0, "mul": 1, "and": 1, "or": 0, "max": -math.inf, "min": math.inf}


def is_supported_reduction(node: Apply) -> bool:
    """Return whether `node` is a logical reduction of booleans or an arithmetic one of floats."""
    combiner = scalar_ops.COMBINERS.get(type(node.op.scalar_op))
    dtype = "bool" if combiner in ("and", "or") else "float64"
    return combiner is not None and node.inputs[0].dtype == node.outputs[0].dtype == dtype


def is_supported_product(node: Apply) -> bool:
    """Return whether a matrix product is small or has a vector. BLAS is faster for the others."""
    lengths = (*node.inputs[0].type.shape, node.inputs[1].type.shape[1])
    is_small = not get_loops(lengths) and math.prod(lengths) <= _MAX_UNROLLED_PRODUCT_COUNT
    return node.outputs[0].dtype == "float64" and (is_small or 1 in lengths)


def lower_cumulative(builder: ArrayBuilder, node: Apply, x: Array) -> Array:
    """Return the cumulative sum or product along an unrolled axis."""
    combine = np.frompyfunc(partial(builder.apply, node.op.mode), 2, 1)
    return Array(x.shape, x.dtype, combine.accumulate(builder.read_elements(x), node.op.axis))


def lower_reduction(builder: ArrayBuilder, node: Apply, x: Array) -> Array:
    """Return `x` reduced along the op's axes."""
    axes = range(len(x.shape)) if node.op.axis is None else node.op.axis
    combiner = scalar_ops.COMBINERS[type(node.op.scalar_op)]
    result = _reduce_array(builder, x, {axis % len(x.shape) for axis in axes}, combiner)
    if combiner in ("max", "min") and get_loops(result.shape) != get_loops(x.shape):
        # Softmax, logsumexp and the gradient of max need an entry that equals the result exactly.
        builder.prevent_recomputation(x)
    return result


def lower_dot(builder: ArrayBuilder, node: Apply, left: Array, right: Array) -> Array:
    """Multiply over the axes (row, inner, column), in the order that reads memory best."""
    (row_count, inner_count), column_count = left.shape, right.shape[1]
    order = [0, 1, 2]
    if is_looped(inner_count) and is_looped(row_count):
        left, is_transposed = _orient_matrix(builder, left, node.inputs[0])
        order = [1, 0, 2] if is_transposed else order
    elif is_looped(inner_count) and is_looped(column_count):
        right, is_transposed = _orient_matrix(builder, right, node.inputs[1])
        order = [0, 2, 1] if is_transposed else order
    shape = tuple((row_count, inner_count, column_count)[axis] for axis in order)
    factors = []
    layouts: list[tuple[int | str, ...]] = [(0, 1, "x"), ("x", 0, 1)]
    for x, axes in zip((left, right), layouts, strict=True):
        expanded = builder.shuffle_axes(builder.cast_array(x, "float64"), [axes[i] for i in order])
        factors.append(builder.read_elements(expanded, shape))
    products = Array(shape, "float64", map_elements(partial(builder.apply, "mul"), *factors))
    return _reduce_array(builder, products, {order.index(1)}, "add")


def _orient_matrix(builder: ArrayBuilder, matrix: Array, variable: Variable) -> tuple[Array, bool]:
    """Return `matrix`, and whether its columns instead of its rows are contiguous."""
    if not isinstance(variable, Constant):
        strides = matrix.view.strides if matrix.view else (1, 0)
        return matrix, abs(strides[0]) < abs(strides[1])
    value = variable.data
    is_transposed = value.flags.f_contiguous
    if min(value.shape) < _MIN_INNER_LENGTH and value.shape[0] != value.shape[1]:
        is_transposed = value.shape[0] > value.shape[1]
    if not is_transposed:
        return builder.view_constant(value), False
    return builder.shuffle_axes(builder.view_constant(value.T), [1, 0]), True


def _reduce_array(builder: ArrayBuilder, x: Array, axes: set[int], combiner: str) -> Array:
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape = tuple(x.shape[axis] for axis in kept)
    groups = (
        builder.read_elements(x)
        .transpose([*kept, *sorted(axes)])
        .reshape(*get_unrolled_shape(shape), -1)
    )
    combine = np.frompyfunc(partial(builder.apply, combiner), 2, 1)
    elements = np.asarray(combine.reduce(groups, axis=-1), dtype=object)
    loops, fill_value = get_loops(x.shape), _IDENTITIES[combiner]
    if len(loops) == len(get_loops(shape)):
        return Array(shape, x.dtype, elements)
    mode = StoreMode(loops, combiner)
    if not get_loops(shape):
        return Array(shape, x.dtype, map_elements(partial(_accumulate, builder, mode), elements))
    strides = dict(zip(kept, compute_strides(shape), strict=True))
    space = tuple(n if axis in kept or is_looped(n) else 1 for axis, n in enumerate(x.shape))
    offsets = builder.compute_offsets(space, 0, tuple(strides.get(i, 0) for i in range(len(space))))
    store = builder.create_store(offsets.flat, elements.flat, mode)
    layout = BufferLayout(math.prod(shape), fill_value)
    return builder.view_memory(builder.create_buffer(x.dtype, [store], layout), shape)


def _accumulate(builder: ArrayBuilder, mode: StoreMode, term: Expression) -> Expression:
    """Return the reduction of `term` over all the loops of `mode`."""
    assert mode.combiner is not None
    length = math.prod(loop.length for loop in mode.loops)
    if not term.is_variant and mode.combiner == "add":
        return builder.apply("mul", term, builder.create_constant(length))
    if mode.combiner == "add" and len(mode.loops) == 1:
        total = SumReducer(builder, length).reduce_sum(term)
        if total is not None:
            return total
    zero = builder.create_offset(0)
    layout = BufferLayout(1, _IDENTITIES[mode.combiner])
    store = builder.create_store([zero], [term], mode)
    return builder.load(builder.create_buffer(term.dtype, [store], layout), zero)
