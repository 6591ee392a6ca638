"""Compiles graphs to Numba functions of one fixed signature, which the kernels call by address.

Arrays and float constants are passed through a table of addresses instead of being compiled in. So
a model with new data of the same shapes, or with other constants, reuses the code that is already
loaded or in Numba's disk cache. A compiled function keeps no state, so threads can share it; its
output vector must not overlap its input.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from hashlib import sha256
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import get_mode
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_funcify_ensure_cache
from pytensor.tensor.basic import TensorFromScalar
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.type import DenseTensorType

from pymc_inverse.backends import rewrites
from pymc_inverse.backends.base import CHECKS_TO_SWITCHES, INVERSE_TEMPERATURE, Context
from pymc_inverse.backends.constants import lift_constants, share_small_constants
from pymc_inverse.backends.entry_graph import VECTOR_POSITION, EntryGraph
from pymc_inverse.graph.cloning import find_shared
from pymc_inverse.graph.dependencies import find_dependents
from pymc_inverse.ops.black_box.python_call import CallByAddress, PythonCall
from pymc_inverse.runtime.intrinsics import SIGNATURE, as_pointer, get_address
from pymc_inverse.runtime.target import CompiledFunction

# Compiled code by key. Numba never frees code, so keeping it costs nothing.
_loaded: dict[str, Any] = {}

# glibc returns each large block to the system, so that a temporary array would cause page faults at
# every evaluation. Once a block of up to 32 MiB has been freed, it keeps smaller ones for reuse
# (M_MMAP_THRESHOLD in mallopt(3)). This block is never written, so it takes no memory.
np.empty(2**25 - 2**16, dtype=np.uint8)


class CompiledGraph:
    """Two scalar graphs and an optional vector graph in `x`, compiled.

    Shared variables are read once, here. Subgraphs that depend on the context but not on `x` are
    recomputed only when it changes, unless `hoist` is false. Python routines are skipped, and give
    NaN, where `guard` is false.
    """

    def __init__(
        self,
        x: Variable,
        context: Context,
        scalars: Sequence[Any] = (0.0, 0.0),
        vector: Variable | None = None,
        guard: Variable | None = None,
        hoist: bool = True,
    ) -> None:
        outputs = [pt.as_tensor(scalar).astype("float64") for scalar in scalars]
        outputs += [] if vector is None else [vector.astype("float64")]
        self.context = context
        self._version = 0
        context_inputs = list(context.variables.values())
        self._code, current = context.cache.get_by_structure(
            ("numba", len(outputs), hoist),
            [x, INVERSE_TEMPERATURE, *context_inputs],
            outputs if guard is None else [*outputs, guard],
            partial(_Code, x, context_inputs, outputs, guard, hoist),
        )
        code = self._code
        self._data = code.fold_data([current.get(y, y) for y in code.shared])
        self._arrays = [np.empty(0)] * code.hoisted_count + self._data + code.constants
        self._table = np.zeros(1 + code.starts[-1], dtype=np.int64)
        for slot in range(code.hoisted_count, len(self._arrays)):
            self._set_slot(slot, self._arrays[slot])
        self._function = CompiledFunction(code.address, self._table.ctypes.data)

    def __reduce__(self) -> Any:
        raise TypeError("A CompiledGraph holds addresses in one process, and cannot be pickled.")

    def get_function(self) -> CompiledFunction:
        """Return the function at the context's current values. It is valid while `self` lives."""
        if self._code.hoisted_count and self._version != self.context.version:
            for slot, value in enumerate(self._code.prepare(*self.context.values, *self._data)):
                if self._version and np.shape(value) == self._arrays[slot].shape:
                    self._arrays[slot][...] = value
                else:
                    self._set_slot(slot, np.array(value, order="C"))
            self._version = self.context.version
        return self._function

    def _set_slot(self, slot: int, array: np.ndarray) -> None:
        expected = self._code.table_shapes[slot]
        # Compiled code reads the array by its static shape, without bounds checks.
        sizes = zip(expected, array.shape, strict=False)
        if array.ndim != len(expected) or any(n not in (None, size) for n, size in sizes):
            raise ValueError(
                f"A variable or an op's result has shape {array.shape}, but its declared shape is "
                f"{expected}."
            )
        self._arrays[slot] = array
        start, stop = self._code.starts[slot : slot + 2]
        self._table[start:stop] = [array.ctypes.data, *array.shape]


class _Code:
    """The part of a `CompiledGraph` that does not depend on the values of data and context.

    The table holds, in order: the hoisted subgraphs of the context, which `prepare` computes; the
    subgraphs of the `shared` variables alone; and `constants`, including the routines' addresses.
    """

    def __init__(
        self,
        x: Variable,
        context_inputs: list[Variable],
        outputs: list[Variable],
        guard: Variable | None,
        hoist: bool,
    ) -> None:
        outputs, routines = _call_by_address(outputs, x, guard)
        self._routines = list(routines.values())  # keeps their addresses valid
        varying = [x, INVERSE_TEMPERATURE, *routines]
        self.shared = find_shared(outputs)
        outputs, folded = _hoist_invariants(outputs, varying + context_inputs, self.shared)
        if folded:  # they are evaluated once for each data set, which does not repay Numba
            inputs = {y: y.type() for y in self.shared}
            graphs = graph_replace(list(folded.values()), inputs, strict=False)
            mode = get_mode("FAST_COMPILE").including(CHECKS_TO_SWITCHES)
            self._fold = pytensor.function(
                [*inputs.values()], graphs, mode, on_unused_input="ignore"
            )
        self.prepare: Callable[..., Any] = lambda *values: values[: len(context_inputs)]
        hoisted = {y: y for y in context_inputs}
        if hoist:
            outputs, hoisted = _hoist_invariants(outputs, varying, context_inputs)
        if hoist and hoisted:
            options = {"mode": "NUMBA", "on_unused_input": "ignore", "trust_input": True}
            self.prepare = pytensor.function(
                [*context_inputs, *folded], share_small_constants([*hoisted.values()]), **options
            )
        graph = EntryGraph(x, [*hoisted, *folded, *routines], outputs)
        _optimize_graph(graph)
        self.hoisted_count = len(hoisted)
        self.constants = [np.array(id(routine)) for routine in self._routines]
        self.constants += graph.constants
        self.table_shapes = [y.type.shape for y in (*hoisted, *folded)]
        self.table_shapes += [value.shape for value in self.constants]
        self.starts = np.cumsum([0] + [1 + y.ndim for y in graph.inputs[3:]]).tolist()
        self.address = _compile_to_address(graph)

    def fold_data(self, shared: list[Variable]) -> list[np.ndarray]:
        """Return the subgraphs of the data alone, for the counterparts of `self.shared`."""
        with np.errstate(all="ignore"):
            values = self._fold(*(y.get_value(borrow=True) for y in shared)) if shared else []
        return [np.asarray(value, order="C") for value in values]


def _call_by_address(
    outputs: list[Variable], x: Variable, guard: Variable | None
) -> tuple[list[Variable], dict[Variable, Any]]:
    """Replace each Python call that depends on `x` by a call to an address that is an input."""
    routines: dict[Variable, Any] = {}
    while True:
        dependents = find_dependents(outputs, [x])
        calls = [n for n in toposort(outputs) if isinstance(n.op, PythonCall)]
        calls = [node for node in calls if node.outputs[0] in dependents]
        if not calls:
            return outputs, routines
        node, address = calls[0], pt.lscalar()
        routines[address] = node.op.routine
        guarded = address if guard is None else address * guard.astype("int64")
        new = CallByAddress(node.op.shapes)(guarded, *node.inputs, return_list=True)
        outputs = graph_replace(outputs, dict(zip(node.outputs, new, strict=True)), strict=False)


def _hoist_invariants(
    outputs: list[Variable], varying_inputs: list[Variable], context_inputs: list[Variable]
) -> tuple[list[Variable], dict[Variable, Variable]]:
    """Replace the largest subgraphs that depend only on `context_inputs` by placeholders."""
    if not context_inputs:
        return outputs, {}
    varying = find_dependents(outputs, varying_inputs)
    invariant = find_dependents(outputs, context_inputs) - varying
    placeholders: dict[Variable, Variable] = {}
    nodes = [node for node in toposort(outputs) if node.outputs[0] in varying]
    pending = [*outputs, *(y for node in nodes for y in node.inputs)]
    while pending:
        y = pending.pop()
        if y not in invariant or y in placeholders:
            continue
        # A transpose is free, while its copy in the table would not be.
        is_transpose = y.owner and isinstance(y.owner.op, DimShuffle)
        if isinstance(y.type, DenseTensorType) and not is_transpose:
            placeholders[y] = y.type()
        else:
            pending.extend(y.owner.inputs)
    originals = {new: old for old, new in placeholders.items()}
    return graph_replace(outputs, placeholders, strict=False), originals


def _optimize_graph(graph: EntryGraph) -> None:
    mode, rewriter = _get_numba_mode()
    with pytensor.config.change_flags(mode=mode, traceback__limit=0):
        rewriter(graph)
    lift_constants(graph)
    for position, y in enumerate(graph.outputs[:VECTOR_POSITION]):
        if y.owner and isinstance(y.owner.op, TensorFromScalar):  # it would allocate an array
            client = graph.get_output_client(position)
            graph.change_node_input(*client, y.owner.inputs[0], check=False)


@cache
def _get_numba_mode() -> tuple[Any, Any]:
    mode = get_mode("NUMBA").including(CHECKS_TO_SWITCHES)
    return mode, mode.register(*rewrites.REWRITES).optimizer


def _compile_to_address(graph: EntryGraph) -> int:
    inner, key = numba_funcify_ensure_cache(graph)
    source = _generate_wrapper(graph)
    if key is not None:
        types = [x.type for x in graph.inputs]
        # Loading cached code imports this module by name, so the key must change if it moves.
        identity = f"{__name__}{key}{source}{types}{pytensor.config.numba__fastmath}"
        key = sha256(identity.encode()).hexdigest()
    if key not in _loaded:
        names = {"graph": inner, "np": np, "carray": numba.carray, "pointer": as_pointer}
        function = compile_numba_function_src(source, "entry", globals() | names, cache_key=key)
        entry = numba.njit(SIGNATURE, cache=key is not None, no_cfunc_wrapper=True)(function)
        key = key or f"uncached {id(entry)}"
        _loaded[key] = entry
    return get_address(_loaded[key])


def _generate_wrapper(graph: EntryGraph) -> str:
    x, _, destination, *table_inputs = graph.inputs
    is_written = bool(graph.clients[destination])
    length = graph.outputs[VECTOR_POSITION].type.shape[0] if is_written else 0
    arguments = [
        f"carray(pointer(x), {x.type.shape}, np.float64)",
        "power",
        f"carray(pointer(out), ({length},), np.float64)",
    ]
    slot = 0
    for y in table_inputs:
        shape = "".join(f"table[{slot + 1 + axis}], " for axis in range(y.ndim))
        dtype = "np.bool_" if y.dtype == "bool" else f"np.{y.dtype}"
        suffix = ".T" if getattr(y.tag, "transposed", False) else ""
        arguments.append(f"carray(pointer(table[{slot}]), ({shape}), {dtype}){suffix}")
        slot += 1 + y.ndim
    lines = [
        "def entry(x, out, table_address, power):",
        f"    table = carray(pointer(table_address), ({slot},), np.int64)",
        f"    result = graph({', '.join(arguments)})",
    ]
    if len(graph.outputs) > VECTOR_POSITION and not is_written:
        lines += [
            "    vector = carray(pointer(out), result[2].shape, np.float64)",
            "    for i in range(len(vector)):",
            "        vector[i] = result[2][i]",
        ]
    return "\n".join([*lines, "    return result[0].item(), result[1].item()"])
