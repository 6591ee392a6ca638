"""Copies graphs and shared variables."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import DenseTensorType
from pytensor.xtensor.type import XTensorType

from pymc_inverse.graph.tensors import cast_like


def clone_graphs(graphs: Sequence[Variable], clones: dict[Variable, Variable]) -> list[Variable]:
    """Return copies of `graphs` that read `clones`, and add each copied variable to `clones`.

    Each clone must have its original's type, so no type is inferred again.
    """
    for node in list(toposort(graphs, blockers=list(clones))):
        outputs = [y.clone() for y in node.outputs]
        Apply(node.op, [clones.get(x, x) for x in node.inputs], outputs)
        for old, new in zip(node.outputs, outputs, strict=True):
            clones.setdefault(old, new)
    return [clones.get(y, y) for y in graphs]


def clone_shared(shared: SharedVariable, value: Any) -> SharedVariable:
    """Return a shared variable of the same type, name and tag, with separate storage."""
    clone = type(shared)(type=shared.type, value=value, strict=False, name=shared.name)
    clone.tag = copy(shared.tag)
    return clone


def find_shared(graphs: Sequence[Variable]) -> list[SharedVariable]:
    """Return the shared variables that `graphs` read, including random generators."""
    return [x for x in graph_inputs(graphs) if isinstance(x, SharedVariable)]


def is_dense(variable: Variable) -> bool:
    """Return whether a variable's value is a NumPy array."""
    return isinstance(variable.type, DenseTensorType | XTensorType)


def freeze_shared(shared: SharedVariable) -> Variable:
    """Return a shared variable's current value as a constant."""
    if not is_dense(shared):
        return shared.type.make_constant(shared.get_value())
    return cast_like(shared, pt.constant(np.asarray(shared.get_value()), dtype=shared.type.dtype))


def infer_static_shapes(graphs: Sequence[Variable]) -> list[Variable]:
    """Rebuild `graphs` with their shared data as constants, which makes their shapes static.

    An op raises an exception if the shapes of its operands are incompatible.
    """
    data = [x for x in find_shared(graphs) if not isinstance(x.type, RandomType)]
    constants = {x: freeze_shared(x) for x in data}
    return clone_replace(list(graphs), constants, rebuild_strict=False)  # type: ignore[no-any-return]
