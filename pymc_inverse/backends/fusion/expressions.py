"""Scalar expressions, and the buffers that loops over them fill."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

# Values that come from the formulas of densities and gradients, and that LLVM can simplify.
_LITERALS = frozenset([0.0, 0.5, 1.0, 2.0, math.inf])
_PREDICATES = frozenset(["<", "<=", ">", ">=", "==", "!="])


def is_literal(value: float) -> bool:
    """Return whether compiled code contains `value` itself, instead of reading it from memory."""
    return abs(value) in _LITERALS or math.isnan(value)


class Loop(NamedTuple):
    """A loop by its nesting depth and length. Stores with equal loops can share them.

    A loop whose iterations depend on one another has a negative `depth` that no other loop has.
    """

    depth: int
    length: int


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Expression:
    """A node of a program. Equal expressions of one `ExpressionBuilder` are the same object.

    Besides arithmetic, `kind` is one of:

    - "constant": `attribute` is its value.
    - "index": `attribute` is its `Loop`.
    - "input" or "data": read-only memory, numbered by `attribute`.
    - "buffer": memory that its operands, which are stores, fill. `attribute` is a `BufferLayout`.
    - "store": its operands are offsets and then as many values. `attribute` is a `StoreMode`.
    - "state": the buffer that a sequential loop fills, as read by that loop.
    - "load": its operands are memory and an offset.
    - "call": `attribute` is a `ScalarFunction`.
    """

    kind: str
    dtype: str
    operands: tuple[Expression, ...]
    attribute: Any
    is_variant: bool  # whether it depends on a loop's index

    def is_equal_to(self, value: float) -> bool:
        """Return whether this is the constant `value`."""
        return self.kind == "constant" and self.attribute == value

    @property
    def is_parameter(self) -> bool:
        """Whether this is a constant that is read at run time, so that the code omits its value."""
        is_float = self.kind == "constant" and isinstance(self.attribute, float)
        return is_float and not is_literal(self.attribute)


class BufferLayout(NamedTuple):
    """A buffer's size and initial value. If `output_index` is set, the caller provides it."""

    size: int
    fill_value: float | None = None
    output_index: int | None = None


class StoreMode(NamedTuple):
    """How a store runs. A buffer's stores run in order of `rank`, and in any order within one."""

    loops: tuple[Loop, ...]
    combiner: str | None = None  # the operation that accumulates; None overwrites
    rank: int = 0


@dataclass(frozen=True, repr=False)
class ScalarFunction:
    """A Numba function of scalars, and a key that identifies its code."""

    dispatcher: Any
    key: str
    is_vectorizable: bool = False

    def __repr__(self) -> str:
        return self.key


class ExpressionBuilder:
    """Creates expressions, merging equal ones. `data` holds the constant arrays that they read."""

    def __init__(self) -> None:
        self.data: list[np.ndarray] = []
        self.factorizations: dict[Any, tuple[np.ndarray, np.ndarray]] = {}  # of data columns
        self._sequential_loop_count = 0
        self._expressions: dict[Any, Expression] = {}
        self._stored_values: dict[Expression, dict[Expression, Expression]] = {}

    def create(
        self, kind: str, dtype: str, operands: Sequence[Expression] = (), attribute: Any = None
    ) -> Expression:
        """Return an expression without simplifying it."""
        key = kind, dtype, tuple(operands), attribute
        if key not in self._expressions:
            is_variant = kind in ("index", "state") or any(x.is_variant for x in operands)
            self._expressions[key] = Expression(*key, is_variant and kind != "buffer")
        return self._expressions[key]

    def create_constant(self, value: Any, dtype: str = "float64") -> Expression:
        """Return the scalar `value`, converted to `dtype`."""
        with np.errstate(all="ignore"):
            number = np.asarray(value).astype(dtype).item()
        return self.create("constant", dtype, (), number if number == number else math.nan)

    def create_offset(self, value: int) -> Expression:
        """Return an integer constant."""
        return self.create("constant", "int64", (), int(value))

    def create_sequential_loop(self, length: int) -> Loop:
        """Return a new loop, whose iterations may depend on one another."""
        self._sequential_loop_count += 1
        return Loop(-self._sequential_loop_count, length)

    def create_data(self, array: np.ndarray) -> Expression:
        """Return memory that holds `array` in C order. Equal arrays share it."""
        array = np.ascontiguousarray(array).reshape(-1)
        for index, other in enumerate(self.data):
            is_candidate = other.dtype == array.dtype and other.size == array.size
            if is_candidate and other[-1] == array[-1] and np.array_equal(other, array):
                return self.create("data", array.dtype.name, (), index)
        self.data.append(array)
        return self.create("data", array.dtype.name, (), len(self.data) - 1)

    def create_store(
        self, offsets: Iterable[Expression], values: Iterable[Expression], mode: StoreMode
    ) -> Expression:
        """Return a store of `values` at `offsets`, to pass to `create_buffer`."""
        return self.create("store", "", [*offsets, *values], mode)

    def create_buffer(
        self, dtype: str, stores: Sequence[Expression], layout: BufferLayout
    ) -> Expression:
        """Return memory that `stores` fill."""
        buffer = self.create("buffer", dtype, stores, layout)
        if len(stores) == 1 and stores[0].attribute == StoreMode(()):
            pairs = list(split_store(stores[0]))
            if all(offset.kind == "constant" for offset, _ in pairs):
                self._stored_values[buffer] = dict(pairs)
        return buffer

    def load(self, memory: Expression, offset: Expression) -> Expression:
        """Return the entry of `memory` at `offset`."""
        known = self._stored_values.get(memory, {}).get(offset)
        return known or self.create("load", memory.dtype, (memory, offset))

    def cast(self, x: Expression, dtype: str) -> Expression:
        """Return `x` converted to `dtype`."""
        if x.dtype == dtype:
            return x
        if x.kind == "constant":
            return self.create_constant(x.attribute, dtype)
        return self.create("cast", dtype, [x])

    def apply(self, kind: str, *operands: Expression) -> Expression:
        """Return an operation on operands of one dtype."""
        first, last = operands[0], operands[-1]
        if kind in ("add", "mul"):
            identity = int(kind == "mul")
            if first.is_equal_to(identity) or last.is_equal_to(identity):
                return last if first.is_equal_to(identity) else first
            if first.dtype == "int64" and first.kind == last.kind == "constant":
                combine = np.add if kind == "add" else np.multiply
                return self.create_offset(combine(first.attribute, last.attribute))
        if kind in ("sub", "neg") and last.is_equal_to(0):
            return first
        return self.create(kind, "bool" if kind in _PREDICATES else first.dtype, operands)

    def combine(self, kind: str, operands: Iterable[Expression]) -> Expression:
        """Return the binary operation `kind`, applied from left to right."""
        return reduce(lambda x, y: self.apply(kind, x, y), operands)

    def select(self, condition: Expression, x: Expression, y: Expression) -> Expression:
        """Return `x` where the boolean `condition` holds, and `y` elsewhere."""
        if condition.kind == "constant" or x is y:
            return x if x is y or condition.attribute else y
        return self.create("select", x.dtype, (condition, x, y))


def split_store(store: Expression) -> Iterable[tuple[Expression, Expression]]:
    """Return a store's (offset, value) pairs."""
    count = len(store.operands) // 2
    return zip(store.operands[:count], store.operands[count:], strict=True)


def sort_expressions(
    roots: Iterable[Expression], is_excluded: Callable[[Expression], bool] = lambda _: False
) -> list[Expression]:
    """Return `roots` and their operands in topological order, stopping at excluded ones."""
    ordered: dict[Expression, None] = {}
    stack = [(x, False) for x in roots][::-1]
    while stack:
        x, is_expanded = stack.pop()
        if is_expanded:
            ordered[x] = None
        elif x not in ordered and not is_excluded(x):
            stack.append((x, True))
            stack += [(operand, False) for operand in reversed(x.operands)]
    return list(ordered)
