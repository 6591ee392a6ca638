"""Turns a graph's constants into inputs, so that its compiled code serves any of their values."""

from collections.abc import Sequence

import numpy as np
import pytensor
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.basic import scalar_from_tensor
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.type import DenseTensorType

from pymc_inverse.backends.entry_graph import EntryGraph
from pymc_inverse.backends.fusion.expressions import is_literal

_MAX_SHAPE_LENGTH = 8  # shorter integer vectors are shapes, which ops may need to be constant
_UPCASTING_OPS = (ps.Add, ps.Sub, ps.Mul, ps.TrueDiv)


def lift_elementwise_scalars(graph: EntryGraph) -> None:
    """Lift the scalars of elementwise ops, before PyTensor's fusion copies them into new ops."""
    inputs: dict[tuple[Variable, str], Variable] = {}
    for node in graph.toposort():
        for index, x in enumerate(node.inputs if isinstance(node.op, Elemwise) else ()):
            if not isinstance(x, Constant) or x.data.size != 1:
                continue
            # PyTensor gives a Python number the smallest dtype that holds it.
            is_upcast = isinstance(node.op.scalar_op, _UPCASTING_OPS)
            value = x.data.astype(node.outputs[0].dtype if is_upcast else x.dtype)
            if _should_lift(value):
                if (key := (x, value.dtype.name)) not in inputs:
                    inputs[key] = graph.add_constant(value)
                graph.change_node_input(node, index, inputs[key], reason="lift", check=False)


def lift_constants(graph: EntryGraph) -> None:
    """Lift all remaining constants except shapes, indices and literals such as 0 and 1."""
    nodes: list[Apply] = graph.toposort()
    variables = [*(x for node in nodes for x in node.inputs), *graph.outputs]
    for x in dict.fromkeys(variables):
        is_numeric = isinstance(x.type, DenseTensorType | ps.ScalarType)
        if isinstance(x, Constant) and is_numeric and _should_lift(value := np.asarray(x.data)):
            new = graph.add_constant(value)
            graph.replace(x, scalar_from_tensor(new) if isinstance(x.type, ps.ScalarType) else new)


def share_small_constants(graphs: Sequence[Variable]) -> list[Variable]:
    """Return `graphs` with their few-valued float constants shared, for `pytensor.function`."""
    replacements = {
        x: pytensor.shared(np.array(x.data), shape=x.type.shape)
        for x in graph_inputs(graphs)
        if isinstance(x, Constant) and isinstance(x.type, DenseTensorType)
        if x.data.size <= _MAX_SHAPE_LENGTH and _should_lift(x.data)
    }
    return list(graph_replace(list(graphs), replacements, strict=False))


def _should_lift(value: np.ndarray) -> bool:
    if value.dtype.kind != "f":
        return value.size > _MAX_SHAPE_LENGTH
    return value.size > 1 or (value.size == 1 and not is_literal(value.item()))
