"""A graph's polynomial degree, which identifies linear maps and Gaussian log densities."""

import math
from collections.abc import Sequence

import pytensor.scalar as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import Elemwise

from pymc_inverse.graph.dependencies import is_constant_equal

# Op names, with the inputs in which each is jointly linear. Its other inputs must be constant.
_ALL = slice(None)

_LINEAR_OPS: dict[str, slice] = (
    dict.fromkeys(["Add", "Sub", "MakeVector", "Join"], _ALL)
    | dict.fromkeys(["IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1"], slice(2))
    | dict.fromkeys(["Solve", "SolveTriangular", "CholeskySolve", "Second"], slice(1, 2))
    | {"Switch": slice(1, 3)}
    | dict.fromkeys(
        """Neg Identity TrueDiv Sum DimShuffle Reshape Subtensor AdvancedSubtensor Split Alloc
        Repeat AdvancedSubtensor1 SpecifyShape CheckAndRaise ExtractDiag ViewOp DeepCopyOp JoinDims
        SplitDims ScalarFromTensor TensorFromScalar""".split(),  # noqa: SIM905
        slice(1),
    )
)
_PRODUCTS = {"Mul", "Dot", "BatchedDot", "StructuredDot", "Convolve1d", "Convolve2d"}


def compute_degrees(
    outputs: Sequence[Variable], input_degrees: dict[Variable, float]
) -> dict[Variable, float]:
    """Return an upper bound on each variable's polynomial degree; inf if it may be no polynomial.

    Constants are omitted. An unrecognized op counts as nonlinear, which is always safe.
    """
    result = dict(input_degrees)
    for node in toposort(outputs, blockers=input_degrees):
        degrees = [result.get(x, 0) for x in node.inputs]
        if any(degrees) and node.outputs[0] not in input_degrees:
            result.update(zip(node.outputs, _compute_node_degrees(node, degrees), strict=True))
    return result


def _compute_node_degrees(node: Apply, degrees: list[float]) -> list[float]:
    op = getattr(node.op, "scalar_op" if isinstance(node.op, Elemwise) else "core_op", node.op)
    if isinstance(node.op, OpFromGraph):
        inner = compute_degrees(op.inner_outputs, dict(zip(op.inner_inputs, degrees, strict=True)))
        return [inner.get(y, 0) for y in op.inner_outputs]
    return [_compute_op_degree(op, node, degrees)] * len(node.outputs)


def _compute_op_degree(op: Op, node: Apply, degrees: list[float]) -> float:
    name = type(op).__name__ if type(op).__module__.startswith("pytensor.") else ""
    if name in ("Shape", "Shape_i"):
        return 0 if degrees[0] < math.inf else math.inf
    if name in _PRODUCTS:
        return sum(degrees)
    if name == "Sqr":
        return 2 * degrees[0]
    if name == "Pow":
        return 2 * degrees[0] if is_constant_equal(node.inputs[1], 2) else math.inf
    positions = range(len(degrees))
    linear = getattr(op, "linear_inputs", positions[_LINEAR_OPS.get(name, slice(0))])
    is_upcast = isinstance(op, ps.Cast) and op.o_type == ps.float64
    if is_upcast or (name == "CumOp" and op.mode == "add"):
        linear = (0,)
    return math.inf if any(degrees[i] for i in positions if i not in linear) else max(degrees)
