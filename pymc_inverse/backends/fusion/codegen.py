"""Emits LLVM IR for a program of scalar expressions, as a function that Numba code can call."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from hashlib import sha256
from typing import Any

import numba
import numpy as np
import pytensor
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pymc_inverse.backends.fusion.expressions import (
    Expression,
    Loop,
    sort_expressions,
    split_store,
)

# Threads have stacks of 512 KiB on macOS. Buffers beyond this total are on the heap.
_MAX_STACK_BYTES = 2**17
_ALIGNMENT = 64
_MAX_TILE_LENGTH = 128
_MAX_TILED_COUNT = 2**13  # the entries in all tiles of a loop, which are also on the stack
_JAMMED_ROW_COUNT, _MAX_JAMMED_SIZE = 4, 16
# Those of PyTensor. They keep infinities and NaN, by which densities report zeros and failures.
_FAST_MATH_FLAGS = ("arcp", "contract", "afn", "reassoc", "nsz")
_INTEGER_INSTRUCTIONS = {"add": "add", "mul": "mul", "and": "and_", "or": "or_", "not": "not_"}
_INDEX_TYPE = ir.IntType(64)

type Scope = dict[Expression, ir.Value]
type Task = tuple[Expression, Expression]  # a buffer and one of its stores


class Program:
    """The code that fills `outputs`, which are buffers.

    Its arguments are the addresses of `memories`, of the values of `parameters`, and of the heap
    buffers. `key` identifies the code, which depends on the values of neither data nor parameters.
    """

    def __init__(self, outputs: Sequence[Expression]) -> None:
        self.expressions = sort_expressions(outputs)
        self.sources = [x for x in self.expressions if x.kind in ("input", "data")]
        self.parameters = [x for x in self.expressions if x.is_parameter]
        self.outputs = list(outputs)
        buffers = [x for x in self.expressions if x.kind == "buffer" and x not in self.outputs]
        buffers.sort(key=_count_bytes)
        totals = itertools.accumulate(map(_count_bytes, buffers))
        self.stack_buffers = buffers[: sum(total <= _MAX_STACK_BYTES for total in totals)]
        self.heap_buffers = buffers[len(self.stack_buffers) :]
        numbers = {x: number for number, x in enumerate(self.expressions)}
        description = [
            (
                x.kind,
                x.dtype,
                [numbers[y] for y in x.operands],
                None if x.is_parameter or x.kind in ("input", "data") else x.attribute,
            )
            for x in self.expressions
        ]
        self.key = sha256(repr(description).encode()).hexdigest()

    def create_intrinsic(self) -> Any:
        """Return a Numba function of a tuple of C-contiguous arrays, which returns the scalars.

        The tuple holds the parameters' values, `sources`, `outputs` and `heap_buffers`. A source
        may be a scalar. An output that is a scalar is only a placeholder for the result.
        """

        def define_signature(typing_context: Any, arguments: Any) -> Any:
            def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                pointers, scalar_slots = [], []
                for index, (kind, value) in enumerate(
                    zip(arguments, cgutils.unpack_tuple(builder, values[0]), strict=True)
                ):
                    if isinstance(kind, types.Array):
                        pointers.append(context.make_array(kind)(context, builder, value).data)
                        continue
                    pointers.append(cgutils.alloca_once(builder, context.get_data_type(kind)))
                    context.pack_value(builder, kind, value, pointers[-1])
                    if index > len(self.sources):
                        scalar_slots.append((kind, pointers[-1]))
                self._emit_call(context, builder, pointers)
                results = [context.unpack_value(builder, *slot) for slot in scalar_slots]
                return context.make_tuple(builder, signature.return_type, results)

            results = arguments.types[1 + len(self.sources) :]
            scalars = [kind for kind in results if not isinstance(kind, types.Array)]
            return types.BaseTuple.from_types(scalars)(arguments), generate_code

        return intrinsic(define_signature)

    def _emit_call(self, context: Any, builder: Any, pointers: list[ir.Value]) -> None:
        """Emit the program as a function of its own, so that its pointers can be `noalias`."""
        convention, memories = context.call_conv, [*self.sources, *self.outputs, *self.heap_buffers]
        dtypes = ["float64", *(x.dtype for x in memories)]
        kinds = [types.CPointer(_get_numba_type(dtype)) for dtype in dtypes]
        name = builder.module.get_unique_name("fused")
        function = ir.Function(
            builder.module, convention.get_function_type(types.none, kinds), name
        )
        function.linkage = "internal"
        parameters, *addresses = convention.get_arguments(function)
        for argument in (parameters, *addresses):
            argument.add_attribute("noalias")
        emitter = _Emitter(context, ir.IRBuilder(function.append_basic_block()))
        emitter.emit_program(self, parameters, dict(zip(memories, addresses, strict=True)))
        convention.return_native_none(emitter.builder)
        status, _ = convention.call_function(builder, function, types.none, kinds, pointers)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)


class _Emitter:
    """Writes the body of a program's function."""

    def __init__(self, context: Any, builder: ir.IRBuilder) -> None:
        self.context, self.builder = context, builder
        self.invariants: Scope = {}
        self.flags = _FAST_MATH_FLAGS if pytensor.config.numba__fastmath else ()

    def emit_program(self, program: Program, parameters: ir.Value, addresses: Scope) -> None:
        self.invariants |= addresses
        for buffer in program.stack_buffers:
            self.invariants[buffer] = self._allocate(buffer.dtype, buffer.attribute.size)
        for index, x in enumerate(program.parameters):
            value = self._load("float64", parameters, _INDEX_TYPE(index))
            self.invariants[x] = self._cast(value, "float64", x.dtype)
        for buffer in program.expressions:
            if buffer.kind == "buffer" and buffer.attribute.fill_value is not None:
                value = self._emit_constant(buffer.dtype, buffer.attribute.fill_value)
                with cgutils.for_range(self.builder, _INDEX_TYPE(buffer.attribute.size)) as loop:
                    self._store(buffer.dtype, self.invariants[buffer], loop.index, value)
        for loops, tasks in _schedule_stores(program.expressions):
            if loops:
                self._emit_loops(loops, tasks)
                continue
            for task in tasks:
                self._emit_store(task, self.invariants)

    def _emit_loops(self, loops: tuple[Loop, ...], tasks: list[Task]) -> None:
        stores = [store for _, store in tasks]
        roots = [x for store in stores for x in store.operands]
        body = sort_expressions(roots, lambda x: not x.is_variant)
        operands = [*roots, *(y for x in body for y in x.operands)]
        self._emit_values([x for x in operands if not x.is_variant], self.invariants)
        indices = {x.attribute: x for x in body if x.kind == "index"}
        if flat_index := _find_flat_index(loops, roots, body):
            loops = (Loop(0, math.prod(loop.length for loop in loops)),)
            indices = {loops[0]: flat_index}
        *outer_loops, inner_loop = loops
        states = {x: self.invariants[tasks[0][0]] for x in body if x.kind == "state"}
        phases = _assign_phases([*body, *stores]) if inner_loop.depth >= 0 else {}

        def create_scope(*values: ir.Value) -> Scope:
            pairs = zip(loops, values, strict=True)
            return states | {indices[loop]: value for loop, value in pairs if loop in indices}

        is_product = len(body) <= _MAX_JAMMED_SIZE and all(x.attribute.combiner for x in stores)
        if len(loops) == 2 and is_product and not any(phases.values()):
            self._emit_jammed(loops[0], inner_loop, tasks, create_scope)
            return
        with ExitStack() as stack:
            outer = [stack.enter_context(self._open_loop(x.length)).index for x in outer_loops]
            if any(phases.values()):
                self._emit_tiles(inner_loop.length, tasks, phases, partial(create_scope, *outer))
                return
            with self._open_loop(inner_loop.length, is_nested=bool(outer)) as inner:
                scope = create_scope(*outer, inner.index)
                for task in tasks:
                    self._emit_store(task, scope)

    def _open_loop(self, length: int, is_nested: bool = False) -> Any:
        """Return a context for a loop's body.

        LLVM would unroll a nested loop of known length and vectorize the outer one, which is slow
        both to compile and to run. An empty assembly statement hides the length.
        """
        count = _INDEX_TYPE(length)
        if is_nested:
            signature = ir.FunctionType(_INDEX_TYPE, [_INDEX_TYPE])
            count = self.builder.asm(signature, "", "=r,0", [count], side_effect=False)
        return cgutils.for_range(self.builder, count)

    def _emit_jammed(
        self, rows: Loop, columns: Loop, tasks: list[Task], create_scope: Callable[..., Scope]
    ) -> None:
        """Emit a matrix-vector product, in which a few rows share each pass over the vector."""

        def emit_rows(first: ir.Value, count: int) -> None:
            with self._open_loop(columns.length, is_nested=True) as inner:
                for row in range(count):
                    index = self.builder.add(first, _INDEX_TYPE(row), flags=["nsw"])
                    scope = create_scope(index, inner.index)
                    for task in tasks:
                        self._emit_store(task, scope)

        block_count, remainder = divmod(rows.length, _JAMMED_ROW_COUNT)
        with self._open_loop(block_count, is_nested=True) as block:
            first = self.builder.mul(block.index, _INDEX_TYPE(_JAMMED_ROW_COUNT), flags=["nsw"])
            emit_rows(first, _JAMMED_ROW_COUNT)
        if remainder:
            emit_rows(_INDEX_TYPE(rows.length - remainder), remainder)

    def _emit_tiles(
        self,
        length: int,
        tasks: list[Task],
        phases: dict[Expression, int],
        create_scope: Callable[[ir.Value], Scope],
    ) -> None:
        """Emit a loop over tiles, with an inner loop for each phase."""
        spills = {
            y: None
            for x, phase in phases.items()
            for y in x.operands
            if phases.get(y, phase) < phase
            and (phases[y] or not (y.kind == "load" or y.dtype == "int64"))
        }
        tile_length = min(_MAX_TILE_LENGTH, 1 + _MAX_TILED_COUNT // max(len(spills), 1))
        builder, end, step = self.builder, _INDEX_TYPE(length), _INDEX_TYPE(tile_length)
        tiles = {x: self._allocate(x.dtype, tile_length) for x in spills}
        with cgutils.for_range_slice(builder, _INDEX_TYPE(0), end, step) as (start, _):
            remaining = builder.sub(end, start)
            count = builder.select(builder.icmp_signed("<", remaining, step), remaining, step)
            for phase in sorted(set(phases.values())):
                with cgutils.for_range(builder, count) as inner:
                    scope = create_scope(builder.add(start, inner.index, flags=["nsw"]))
                    for x, tile in tiles.items():
                        if phases[x] < phase:
                            scope[x] = self._load(x.dtype, tile, inner.index)
                    for x, tile in tiles.items():
                        if phases[x] == phase:
                            self._store(x.dtype, tile, inner.index, *self._emit_values([x], scope))
                    for task in tasks:
                        if phases[task[1]] == phase:
                            self._emit_store(task, scope)

    def _emit_store(self, task: Task, scope: Scope) -> None:
        buffer, store = task
        address, combiner = self.invariants[buffer], store.attribute.combiner
        self._emit_values(store.operands, scope)  # a sequential loop must read before it writes
        for pair in split_store(store):
            offset, value = self._emit_values(pair, scope)
            if combiner:
                previous = self._load(buffer.dtype, address, offset)
                value = self._emit_arithmetic(combiner, buffer.dtype, previous, value)
            self._store(buffer.dtype, address, offset, value)

    def _emit_values(self, roots: Sequence[Expression], scope: Scope) -> list[ir.Value]:
        """Return the values of `roots`, and add those that are new to `scope`."""

        def get_value(x: Expression) -> ir.Value:
            return (scope if x.is_variant else self.invariants)[x]

        for x in sort_expressions(roots, lambda x: x in scope or x in self.invariants):
            scope[x] = self._emit_expression(x, list(map(get_value, x.operands)))
        return list(map(get_value, roots))

    def _emit_expression(self, x: Expression, operands: list[ir.Value]) -> ir.Value:
        match x.kind:
            case "constant":
                return self._emit_constant(x.dtype, x.attribute)
            case "load":
                return self._load(x.dtype, *operands)
            case "cast":
                return self._cast(operands[0], x.operands[0].dtype, x.dtype)
            case "select":
                return self.builder.select(*operands)
            case "call":
                function = types.Dispatcher(x.attribute.dispatcher)
                kinds = [_get_numba_type(y.dtype) for y in x.operands]
                signature = self.context.typing_context.resolve_function_type(function, kinds, {})
                result = self.context.get_function(function, signature)(self.builder, operands)
                dtype = _get_numba_type(x.dtype)
                return self.context.cast(self.builder, result, signature.return_type, dtype)
        return self._emit_arithmetic(x.kind, x.operands[0].dtype, *operands)

    def _emit_arithmetic(self, kind: str, dtype: str, *operands: ir.Value) -> ir.Value:
        builder, is_float = self.builder, dtype.startswith("float")
        if kind in ("max", "min"):  # NaN propagates, as in NumPy
            first, second = operands
            is_first = self._emit_arithmetic(">" if kind == "max" else "<", dtype, first, second)
            is_nan = self._emit_arithmetic("!=", dtype, first, first)
            return builder.select(builder.or_(is_first, is_nan), first, second)
        if kind == "!=" and is_float:
            return builder.fcmp_unordered(kind, *operands)
        if not kind[0].isalpha():
            if is_float:
                return builder.fcmp_ordered(kind, *operands)
            is_signed = dtype.startswith("int")
            return (builder.icmp_signed if is_signed else builder.icmp_unsigned)(kind, *operands)
        if not is_float:
            return getattr(builder, _INTEGER_INSTRUCTIONS[kind])(*operands)
        if kind in ("add", "sub", "mul", "div", "neg"):
            return getattr(builder, f"f{kind}")(*operands, flags=self.flags)
        value_type = operands[0].type
        signature = ir.FunctionType(value_type, [value_type])
        if kind == "log1p":  # LLVM has no intrinsic for it
            function = cgutils.get_or_insert_function(builder.module, signature, kind)
        else:
            function = builder.module.declare_intrinsic(f"llvm.{kind}", [value_type], signature)
        return builder.call(function, operands)

    def _emit_constant(self, dtype: str, value: Any) -> ir.Value:
        value_type = self.context.get_value_type(_get_numba_type(dtype))
        return value_type(float(value) if dtype.startswith("float") else int(value))

    def _cast(self, value: ir.Value, source: str, target: str) -> ir.Value:
        return self.context.cast(self.builder, value, *map(_get_numba_type, (source, target)))

    def _allocate(self, dtype: str, size: int) -> ir.Value:
        entry_type = self.context.get_data_type(_get_numba_type(dtype))
        with self.builder.goto_entry_block():
            memory = self.builder.alloca(ir.ArrayType(entry_type, size))
            memory.align = _ALIGNMENT if size > 1 else None
            return self.builder.bitcast(memory, entry_type.as_pointer())

    def _load(self, dtype: str, address: ir.Value, offset: ir.Value) -> ir.Value:
        pointer = self.builder.gep(address, [offset], inbounds=True)
        return self.context.unpack_value(self.builder, _get_numba_type(dtype), pointer)

    def _store(self, dtype: str, address: ir.Value, offset: ir.Value, value: ir.Value) -> None:
        pointer = self.builder.gep(address, [offset], inbounds=True)
        self.context.pack_value(self.builder, _get_numba_type(dtype), value, pointer)


def _schedule_stores(expressions: list[Expression]) -> list[tuple[tuple[Loop, ...], list[Task]]]:
    """Group the stores that can share a loop nest, each as early as its operands allow."""
    levels: dict[Expression, int] = {}  # the number of loops to run before each is known
    groups = defaultdict[tuple[int, tuple[Loop, ...]], list[Task]](list)
    for x in expressions:
        if x.kind != "buffer":
            levels[x] = max((levels[y] for y in x.operands), default=0)
            continue
        end = 0
        for _, stores in itertools.groupby(x.operands, lambda store: store.attribute.rank):
            start = end
            for store in stores:
                level, loops = max(levels[store], start), store.attribute.loops
                groups[level, loops].append((x, store))
                end = max(end, level + bool(loops))
        levels[x] = end
    return [(loops, groups[level, loops]) for level, loops in sorted(groups)]


def _find_flat_index(
    loops: tuple[Loop, ...], roots: list[Expression], body: list[Expression]
) -> Expression | None:
    """Return the offset in C order, if a nest of two loops uses its indices through that alone."""
    if len(loops) != 2:
        return None
    for x in body:
        match x:
            case Expression("add", _, (Expression("mul", _, (row, stride)), column)) if (
                row.attribute == loops[0]
                and column.attribute == loops[1]
                and stride.is_equal_to(loops[1].length)
            ):
                others = sort_expressions(roots, lambda y, x=x: y is x or not y.is_variant)  # type: ignore[misc]
                return None if row in others or column in others else x
    return None


def _assign_phases(body: list[Expression]) -> dict[Expression, int]:
    """Split a loop's body so that operations that do not vectorize do not hinder those that do.

    Even phases vectorize. All phases are zero unless the body has costly operations of both kinds.
    """
    phases = dict.fromkeys(body, 0)
    if not any(x.kind == "call" and x.attribute.is_vectorizable for x in body):
        return phases
    indirect: set[Expression] = set()  # those that depend on a load in the loop
    for x in body:
        if x.is_variant and (x.kind == "load" or not indirect.isdisjoint(x.operands)):
            indirect.add(x)
        if x.kind == "store":
            has_indirect_offset = any(offset in indirect for offset, _ in split_store(x))
            is_serial = has_indirect_offset or x.attribute.combiner in ("max", "min")
        elif x.kind == "load":
            is_serial = x.operands[1] in indirect
        else:
            is_serial = x.kind == "call" and not x.attribute.is_vectorizable
        phase = max((phases.get(y, 0) for y in x.operands), default=0)
        phases[x] = phase + (phase % 2 != is_serial)
    return phases


def _count_bytes(buffer: Expression) -> int:
    return int(buffer.attribute.size * np.dtype(buffer.dtype).itemsize)


def _get_numba_type(dtype: str) -> types.Type:
    return numba.from_dtype(np.dtype(dtype))
