"""Arrays of scalar expressions, whose short axes are unrolled and whose long axes are loops."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.type import DenseTensorType

from pymc_inverse.backends.fusion.expressions import (
    BufferLayout,
    Expression,
    ExpressionBuilder,
    Loop,
    StoreMode,
    sort_expressions,
)

MAX_UNROLLED_LENGTH = 16
MAX_UNROLLED_SIZE = 256
# A loop recomputes an earlier loop's values if that takes at most this many operations. The limit
# is higher for arrays that are too large for the CPU's cache.
_MAX_RECOMPUTED_COST, _MAX_RECOMPUTED_COST_IF_LARGE, _MIN_LARGE_SIZE = 16, 256, 2**15
_CALL_COST = 20
# The entries of smaller constants are scalars, which the builder may simplify.
_MIN_DATA_SIZE = 2

type Shape = tuple[int, ...]


class View(NamedTuple):
    """The position of an array in memory. The offset and strides count entries."""

    memory: Expression
    offset: int
    strides: Shape


@dataclass(frozen=True)
class Array:
    """An array, as either a `view` of memory or `elements` that are not stored anywhere.

    `elements` is an object array of length 1 along each looped axis, and its expressions depend on
    the indices of `get_loops(shape)`.
    """

    shape: Shape
    dtype: str
    elements: np.ndarray | None = None
    view: View | None = None

    @property
    def own_buffer(self) -> Expression | None:
        """The buffer, if this array is the whole of one in C order."""
        if self.view is None or self.view.memory.kind != "buffer":
            return None
        memory, offset, strides = self.view
        is_whole = memory.attribute.size == math.prod(self.shape) and not offset
        return memory if is_whole and is_contiguous(self.shape, strides) else None


def is_looped(length: int) -> bool:
    """Return whether an axis of this length is a loop instead of being unrolled."""
    return length > MAX_UNROLLED_LENGTH


def get_loops(shape: Shape) -> tuple[Loop, ...]:
    """Return the loop nest over an array of `shape`."""
    return tuple(Loop(*pair) for pair in enumerate(filter(is_looped, shape)))


def get_unrolled_shape(shape: Shape) -> Shape:
    """Return the shape of the `elements` of an array of `shape`."""
    return tuple(1 if is_looped(length) else length for length in shape)


def has_supported_type(x: Variable) -> bool:
    """Return whether `x` is a real tensor of a static shape, which is not empty."""
    if not isinstance(x.type, DenseTensorType) or not all(x.type.shape):
        return False
    is_real = x.dtype not in ("float16", "uint64") and not x.dtype.startswith("complex")
    return is_real and math.prod(get_unrolled_shape(x.type.shape)) <= MAX_UNROLLED_SIZE


def compute_strides(shape: Shape) -> Shape:
    """Return the strides of C order."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    """Return whether `strides` are those of C order, ignoring axes of length 1."""
    axes = zip(shape, strides, compute_strides(shape), strict=True)
    return all(length == 1 or stride == expected for length, stride, expected in axes)


def map_elements(function: Callable[..., Expression], *elements: Any) -> np.ndarray:
    """Apply `function` to object arrays, with broadcasting."""
    return np.asarray(np.frompyfunc(function, len(elements), 1)(*elements), dtype=object)


class ArrayBuilder(ExpressionBuilder):
    """Moves arrays between memory and expressions."""

    def __init__(self) -> None:
        super().__init__()
        self._depths: dict[Expression, int] = {}
        # For each loop nest, the loads that replace expressions whose values are stored.
        self._loads = defaultdict[tuple[Loop, ...], dict[Expression, Expression]](dict)

    def view_memory(self, memory: Expression, shape: Shape) -> Array:
        """Return the array that `memory` holds in C order."""
        return Array(shape, memory.dtype, view=View(memory, 0, compute_strides(shape)))

    def view_constant(self, value: np.ndarray) -> Array:
        """Return a constant array, laid out so that loops read consecutive entries."""
        if value.size < _MIN_DATA_SIZE:
            scalar = self.create_constant(value.item(), value.dtype.name)
            return Array(value.shape, value.dtype.name, np.full(value.shape, scalar, dtype=object))
        order = np.argsort([is_looped(length) for length in value.shape], kind="stable")
        stored = value.transpose(order)
        strides = tuple(compute_strides(stored.shape)[axis] for axis in np.argsort(order))
        return Array(value.shape, value.dtype.name, view=View(self.create_data(stored), 0, strides))

    def compute_offsets(self, shape: Shape, start: int, strides: Shape) -> np.ndarray:
        """Return the elements of the array of offsets ``start + indices @ strides``."""
        looped_strides = [s for length, s in zip(shape, strides, strict=True) if is_looped(length)]
        terms = [
            self.apply("mul", self.create("index", "int64", (), loop), self.create_offset(stride))
            for loop, stride in zip(get_loops(shape), looped_strides, strict=True)
            if stride
        ]
        grid = np.indices(get_unrolled_shape(shape), sparse=True)
        starts = start + sum(index * stride for index, stride in zip(grid, strides, strict=True))
        return map_elements(lambda x: self.combine("add", [*terms, self.create_offset(x)]), starts)

    def read_elements(self, array: Array, shape: Shape | None = None) -> np.ndarray:
        """Return the elements of `array`, broadcast to `shape`."""
        shape = array.shape if shape is None else shape
        if shape != array.shape and np.broadcast_shapes(array.shape, shape) != shape:
            raise ValueError(f"An array of shape {array.shape} does not broadcast to {shape}.")
        if array.elements is not None and (
            get_loops(array.shape) == get_loops(shape) or not is_variant(array)
        ):
            loads = self._loads[get_loops(shape)]
            elements = map_elements(lambda x: loads.get(x) or x, array.elements)
            return np.broadcast_to(elements, get_unrolled_shape(shape))
        # Storing an array before broadcasting it in a loop also avoids recomputing it.
        memory, start, strides = self.store_array(array)
        strides = tuple(0 if n == 1 else s for n, s in zip(array.shape, strides, strict=True))
        strides = (0,) * (len(shape) - len(strides)) + strides
        return map_elements(partial(self.load, memory), self.compute_offsets(shape, start, strides))

    def store_array(self, array: Array) -> View:
        """Return a view of `array`, storing it in a buffer if it is not in memory."""
        return array.view or self.store_contiguous(array)

    def store_contiguous(self, array: Array) -> View:
        """Return a view of `array` in C order."""
        if array.view and is_contiguous(array.shape, array.view.strides):
            return array.view._replace(strides=compute_strides(array.shape))
        return View(self.copy_to_buffer(array), 0, compute_strides(array.shape))

    def copy_to_buffer(self, array: Array, output_index: int | None = None) -> Expression:
        """Return a buffer with the entries of `array` in C order."""
        if buffer := array.own_buffer:
            layout = buffer.attribute._replace(output_index=output_index)
            return self.create_buffer(array.dtype, buffer.operands, layout)
        layout = BufferLayout(math.prod(array.shape), None, output_index)
        elements = self.read_elements(array)
        first = elements.flat[0]
        if first.is_equal_to(0) and all(x is first for x in elements.flat):
            return self.create_buffer(array.dtype, [], layout._replace(fill_value=0))
        offsets = self.compute_offsets(array.shape, 0, compute_strides(array.shape))
        store = self.create_store(offsets.flat, elements.flat, StoreMode(get_loops(array.shape)))
        return self.create_buffer(array.dtype, [store], layout)

    def prevent_recomputation(self, array: Array) -> None:
        """Make later calls of `read_elements` load the entries of `array` from a buffer.

        With fast math, two loops may round the same expression differently.
        """
        elements = self.read_elements(array)
        loads = self.read_elements(self.view_memory(self.copy_to_buffer(array), array.shape))
        for x, load in zip(elements.flat, loads.flat, strict=True):
            if x.is_variant and x.kind != "load":
                self._loads[get_loops(array.shape)][x] = load

    def store_if_reused(self, operands: Sequence[Array], is_shared: Sequence[bool]) -> list[Array]:
        """Store each costly shared operand that an earlier loop than the others' can compute."""
        depths = [self._compute_depth(x) for x in operands]
        return [
            Array(x.shape, x.dtype, view=self.store_array(x))
            if shared and depth < max(depths) and _is_costly(x)
            else x
            for x, depth, shared in zip(operands, depths, is_shared, strict=True)
        ]

    def _compute_depth(self, array: Array) -> int:
        """Return the number of loops that must run, one after another, before `array` is known."""
        roots = [array.view.memory] if array.view else list(self.read_elements(array).flat)
        for x in sort_expressions(roots, self._depths.__contains__):
            depth = max((self._depths[y] for y in x.operands), default=0)
            self._depths[x] = depth + (x.kind == "store" and bool(x.attribute.loops))
        return max(self._depths[x] for x in roots)

    def cast_array(self, array: Array, dtype: str) -> Array:
        """Return `array` converted to `dtype`."""
        if array.dtype == dtype:
            return array
        elements = map_elements(lambda x: self.cast(x, dtype), self.read_elements(array))
        return Array(array.shape, dtype, elements)

    def shuffle_axes(self, array: Array, order: Sequence[int | str]) -> Array:
        """Return `array` with the axes in `order`; "x" is a new axis. Omitted axes are dropped."""
        shape = tuple(1 if isinstance(axis, str) else array.shape[axis] for axis in order)
        kept = [axis for axis in order if isinstance(axis, int)]
        looped = [axis for axis in kept if is_looped(array.shape[axis])]
        if array.elements is not None and (looped == sorted(looped) or not is_variant(array)):
            dropped = [axis for axis in range(len(array.shape)) if axis not in kept]
            elements = array.elements.transpose(kept + dropped)
            return Array(shape, array.dtype, elements.reshape(get_unrolled_shape(shape)))
        view = self.store_array(array)
        strides = tuple(0 if isinstance(axis, str) else view.strides[axis] for axis in order)
        return Array(shape, array.dtype, view=view._replace(strides=strides))


def is_variant(array: Array) -> bool:
    """Return whether some of an array's `elements` depend on a loop's index."""
    assert array.elements is not None
    return any(x.is_variant for x in array.elements.flat)


def _is_costly(array: Array) -> bool:
    if array.elements is None or not is_variant(array):
        return False
    terms = sort_expressions(array.elements.flat, lambda x: not x.is_variant or x.kind == "load")
    cost = sum(_CALL_COST if x.kind == "call" else 1 for x in terms) / array.elements.size
    is_large = math.prod(array.shape) >= _MIN_LARGE_SIZE
    return cost > (_MAX_RECOMPUTED_COST_IF_LARGE if is_large else _MAX_RECOMPUTED_COST)
