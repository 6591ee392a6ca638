"""Dependency analysis of graphs, and detection of ops without a gradient (black boxes)."""

from collections.abc import Iterable, Sequence

import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError, pullback
from pytensor.graph.basic import Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import ancestors, toposort
from pytensor.link.numba.dispatch.basic import numba_funcify, numba_funcify_and_cache_key

from pymc_inverse.ops.black_box.forward_model import ForwardModel
from pymc_inverse.ops.black_box.python_call import PythonCall


def find_dependents(outputs: Sequence[Variable], sources: Iterable[Variable]) -> set[Variable]:
    """Return `sources`, and the variables in the graph of `outputs` that depend on them."""
    dependents = set(sources)
    for node in toposort(outputs):
        if not dependents.isdisjoint(node.inputs):
            dependents.update(node.outputs)
    return dependents


def is_constant_equal(x: Variable, number: float) -> bool:
    """Return whether `x` is a constant whose entries all equal `number`."""
    value = pt.basic.get_underlying_scalar_constant_value(x, raise_not_constant=False)
    return not isinstance(value, Variable) and bool(value == number)


def build_gradient(
    output: Variable, x: Variable, cotangent: Variable | None = None
) -> Variable | None:
    """Return the gradient or the pullback of `cotangent`, or None if some op has none."""
    try:
        weight = pt.ones((), dtype="float64") if cotangent is None else cotangent
        return pullback(output, x, weight, disconnected_inputs="ignore")
    except NotImplementedError, NullTypeGradError:
        return None


def find_python_outputs(outputs: Sequence[Variable], x: Variable) -> list[Variable]:
    """Return the outputs of the Python calls between `x` and `outputs`."""
    dependents = find_dependents(outputs, [x])
    calls = [node for node in toposort(outputs) if isinstance(node.op, PythonCall)]
    return [y for node in calls for y in node.outputs if y in dependents]


def is_compiled(graphs: Sequence[Variable]) -> bool:
    """Return whether every op has a Numba implementation that calls no Python code."""
    for node in toposort(graphs):
        op = getattr(node.op, "core_op", node.op)
        if isinstance(op, HasInnerGraph):
            if not is_compiled(op.inner_outputs):
                return False
        elif isinstance(op, PythonCall) or not _has_numba_implementation(type(op)):
            return False
    return True


def _has_numba_implementation(op_class: type) -> bool:
    dispatchers = numba_funcify, numba_funcify_and_cache_key
    return any(x.dispatch(op_class) is not x.dispatch(object) for x in dispatchers)


def is_black_box(op: Op) -> bool:
    """Return whether an op lacks a reverse derivative."""
    if isinstance(op, ForwardModel):
        return not op.has_vjp
    methods = "pullback", "L_op", "grad"
    return all(getattr(type(op), name) is getattr(Op, name) for name in methods)


def find_black_box_boundary(graphs: Sequence[Variable], x: Variable) -> tuple[list[Variable], ...]:
    """Return the inputs and outputs of the gradient-free ops between `x` and `graphs`.

    Ops that depend on one another count as one black box.
    """
    dependents = find_dependents(graphs, [x])
    op_outputs = [y for node in toposort(graphs) if is_black_box(node.op) for y in node.outputs]
    op_outputs = [y for y in op_outputs if y in dependents and y.type.dtype.startswith("float")]
    used = set(ancestors(graphs, blockers=op_outputs))
    outputs = [y for y in op_outputs if y in used]
    internal = find_dependents(outputs, op_outputs)
    inputs = (y for node in toposort(outputs) if internal & set(node.outputs) for y in node.inputs)
    return [y for y in dict.fromkeys(inputs) if y in dependents and y not in internal], outputs
