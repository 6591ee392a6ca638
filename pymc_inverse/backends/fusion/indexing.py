"""Lowers the ops that select, rearrange or update entries."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor import subtensor

from pymc_inverse.backends.fusion.arrays import (
    MAX_UNROLLED_SIZE,
    Array,
    ArrayBuilder,
    Shape,
    View,
    compute_strides,
    get_loops,
    get_unrolled_shape,
    is_looped,
    map_elements,
)
from pymc_inverse.backends.fusion.expressions import (
    BufferLayout,
    StoreMode,
)


def has_valid_indices(node: Apply) -> bool:
    """Return whether the constant indices of `node` are in bounds, and select a supported shape."""
    try:
        shape = np.broadcast_to(False, node.inputs[0].type.shape)[_get_indices(node)].shape
    except IndexError:
        return False
    return all(shape) and math.prod(get_unrolled_shape(shape)) <= MAX_UNROLLED_SIZE


def is_supported_update(node: Apply) -> bool:
    """Return whether `node` updates numbers, with a result that does not depend on their order."""
    if not has_valid_indices(node) or getattr(node.op, "ignore_duplicates", False):
        return False
    if not node.op.set_instead_of_inc:
        return bool(node.outputs[0].dtype != "bool")
    is_basic = isinstance(node.op, subtensor.IncSubtensor)
    return is_basic or bool(np.bincount(_find_offsets(node).ravel()).max() == 1)


def splits_whole_axis(node: Apply) -> bool:
    """Return whether the sizes of a `Split` sum to the length of its axis."""
    return bool(node.inputs[1].data.sum() == node.inputs[0].type.shape[node.op.axis])


def keeps_size(node: Apply) -> bool:
    """Return whether the output of `node` has as many entries as its first input."""
    return bool(math.prod(node.inputs[0].type.shape) == math.prod(node.outputs[0].type.shape))


def _get_indices(node: Apply) -> tuple[Any, ...]:
    is_update = isinstance(node.op, subtensor.IncSubtensor | subtensor.AdvancedIncSubtensor)
    values = [np.asarray(x.data)[()] for x in node.inputs[1 + is_update :]]
    return tuple(subtensor.unflatten_index_variables(values, node.op.idx_list))


def _find_offsets(node: Apply) -> np.ndarray:
    """Return the positions in C order of the entries that `node` indexes."""
    shape = node.inputs[0].type.shape
    return np.asarray(np.arange(math.prod(shape)).reshape(shape)[_get_indices(node)])


def lower_empty(builder: ArrayBuilder, node: Apply) -> Array:
    """Return zeros for an uninitialized array."""
    shape, dtype = node.outputs[0].type.shape, node.outputs[0].dtype
    zero = builder.create_constant(0, dtype)
    return Array(shape, dtype, np.full(get_unrolled_shape(shape), zero, dtype=object))


def lower_dimshuffle(builder: ArrayBuilder, node: Apply, x: Array) -> Array:
    """Return `x` with its axes rearranged."""
    return builder.shuffle_axes(x, node.op.new_order)


def lower_alloc(builder: ArrayBuilder, node: Apply, x: Array) -> Array:
    """Return `x` broadcast to the output's shape."""
    shape = node.outputs[0].type.shape
    return x if shape == x.shape else Array(shape, x.dtype, builder.read_elements(x, shape))


def lower_reshape(builder: ArrayBuilder, node: Apply, x: Array) -> Array:
    """Return `x` in the output's shape."""
    shape = node.outputs[0].type.shape
    if x.elements is not None and not any(map(is_looped, (*shape, *x.shape))):
        return Array(shape, x.dtype, x.elements.reshape(shape))
    view = builder.store_contiguous(x)._replace(strides=compute_strides(shape))
    return Array(shape, x.dtype, view=view)


def lower_subtensor(builder: ArrayBuilder, node: Apply, x: Array) -> Array:
    """Return the result of basic indexing."""
    return _slice_array(builder, x, _get_indices(node))


def lower_split(builder: ArrayBuilder, node: Apply, x: Array) -> list[Array]:
    """Return consecutive slices of `x`."""
    prefix, stops = (slice(None),) * node.op.axis, np.cumsum(node.inputs[1].data).tolist()
    bounds = zip([0, *stops], stops, strict=False)
    return [_slice_array(builder, x, (*prefix, slice(*pair))) for pair in bounds]


def _slice_array(builder: ArrayBuilder, x: Array, indices: tuple[Any, ...]) -> Array:
    shape, _, _ = _slice_layout(x.shape, compute_strides(x.shape), indices)
    if x.elements is not None and _keeps_loops(x.shape, indices):
        return Array(shape, x.dtype, x.elements[*indices, ...])
    view = builder.store_array(x)
    _, offset, strides = _slice_layout(x.shape, view.strides, indices)
    return Array(shape, x.dtype, view=View(view.memory, view.offset + offset, strides))


def lower_gather(builder: ArrayBuilder, node: Apply, x: Array) -> Array:
    """Return the result of advanced indexing."""
    offsets = _find_offsets(node)
    if not get_loops((*x.shape, *offsets.shape)):
        elements = np.asarray(builder.read_elements(x).take(offsets), dtype=object)
        return Array(offsets.shape, x.dtype, elements)
    memory, start, _ = builder.store_contiguous(x)
    elements = map_elements(partial(builder.load, memory), _read_offsets(builder, start + offsets))
    return Array(offsets.shape, x.dtype, elements)


def _read_offsets(builder: ArrayBuilder, offsets: np.ndarray) -> np.ndarray:
    return builder.read_elements(builder.view_constant(np.asarray(offsets, dtype="int64")))


def lower_scatter(builder: ArrayBuilder, node: Apply, x: Array, y: Array) -> Array:
    """Return `x` with `y` set or added at advanced indices."""
    offsets = _find_offsets(node)
    if get_loops((*x.shape, *offsets.shape)):
        return _update_buffer(builder, node, x, y, offsets.shape, _read_offsets(builder, offsets))
    elements = builder.read_elements(x).flatten()
    values = builder.read_elements(builder.cast_array(y, x.dtype), offsets.shape)
    for offset, value in zip(offsets.flat, values.flat, strict=True):
        is_set = node.op.set_instead_of_inc
        elements[offset] = value if is_set else builder.apply("add", elements[offset], value)
    return Array(x.shape, x.dtype, elements.reshape(x.shape))


def lower_inc_subtensor(builder: ArrayBuilder, node: Apply, x: Array, y: Array) -> Array:
    """Return `x` with `y` set or added at basic indices."""
    indices = _get_indices(node)
    shape, start, strides = _slice_layout(x.shape, compute_strides(x.shape), indices)
    if not _keeps_loops(x.shape, indices):
        return _update_buffer(
            builder, node, x, y, shape, builder.compute_offsets(shape, start, strides)
        )
    elements = builder.read_elements(x).copy()
    values = builder.read_elements(builder.cast_array(y, x.dtype), shape)
    if not node.op.set_instead_of_inc:
        values = map_elements(partial(builder.apply, "add"), elements[*indices, ...], values)
    elements[*indices, ...] = values
    return Array(x.shape, x.dtype, elements)


def _update_buffer(
    builder: ArrayBuilder, node: Apply, x: Array, y: Array, shape: Shape, offsets: np.ndarray
) -> Array:
    """Return a copy of `x` in which `y`, broadcast to `shape`, updates entries at `offsets`."""
    buffer, combiner = builder.copy_to_buffer(x), None if node.op.set_instead_of_inc else "add"
    rank = 0
    if buffer.operands:
        previous = buffer.operands[-1].attribute
        rank = previous.rank + (not combiner or previous.combiner != combiner)
    values = builder.read_elements(builder.cast_array(y, x.dtype), shape)
    mode = StoreMode(get_loops(shape), combiner, rank)
    stores = [*buffer.operands, builder.create_store(offsets.flat, values.flat, mode)]
    return builder.view_memory(builder.create_buffer(x.dtype, stores, buffer.attribute), x.shape)


def lower_make_vector(builder: ArrayBuilder, node: Apply, *scalars: Array) -> Array:
    """Return a vector of `scalars`."""
    return _concatenate(builder, node, [builder.shuffle_axes(x, ["x"]) for x in scalars], 0)


def lower_join(builder: ArrayBuilder, node: Apply, *parts: Array) -> Array:
    """Return `parts` concatenated."""
    return _concatenate(builder, node, parts, node.op.axis)


def _concatenate(builder: ArrayBuilder, node: Apply, parts: Sequence[Array], axis: int) -> Array:
    shape, dtype = node.outputs[0].type.shape, node.outputs[0].dtype
    elements = [builder.read_elements(builder.cast_array(x, dtype)) for x in parts]
    if not is_looped(shape[axis]):
        return Array(shape, dtype, np.concatenate(elements, axis))
    stores, start, strides = [], 0, compute_strides(shape)
    for part, values in zip(parts, elements, strict=True):
        offsets = builder.compute_offsets(part.shape, start * strides[axis], strides)
        mode = StoreMode(get_loops(part.shape))
        stores.append(builder.create_store(offsets.flat, values.flat, mode))
        start += part.shape[axis]
    buffer = builder.create_buffer(dtype, stores, BufferLayout(math.prod(shape)))
    return builder.view_memory(buffer, shape)


def _keeps_loops(shape: Shape, indices: tuple[Any, ...]) -> bool:
    """Return whether basic `indices` take the whole of each looped axis."""
    pairs = zip(shape, indices, strict=False)
    return all(not is_looped(length) or index == slice(None) for length, index in pairs)


def _slice_layout(
    shape: Shape, strides: Shape, indices: tuple[Any, ...]
) -> tuple[Shape, int, Shape]:
    """Return the shape, offset and strides that result from basic `indices`."""
    offset, new_shape, new_strides = 0, [], []
    for axis, (length, stride) in enumerate(zip(shape, strides, strict=True)):
        index = indices[axis] if axis < len(indices) else slice(None)
        if isinstance(index, slice):
            selected = range(length)[index]
            new_shape.append(len(selected))
            new_strides.append(stride * selected.step)
            index = selected.start
        offset += stride * (int(index) % length)
    return tuple(new_shape), offset, tuple(new_strides)
