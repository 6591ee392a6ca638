"""Splits graphs at intermediate variables."""

import math
from collections.abc import Callable, Iterable, Sequence

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace

from pymc_inverse.graph.tensors import concatenate_flat


class GraphSplit:
    """`graphs` as functions of a new input `x`, which replaces the concatenated `variables`."""

    def __init__(
        self,
        graphs: Sequence[Variable],
        variables: Sequence[Variable],
        shapes: Sequence[tuple[int, ...]] | None = None,
    ) -> None:
        shapes = shapes or [y.type.shape for y in variables]
        self.size = sum(math.prod(shape) for shape in shapes)
        self.x = pt.tensor("x", dtype="float64", shape=(self.size,))
        self.flat_variables = concatenate_flat(variables) if variables else self.x
        replacements, start = {}, 0
        for y, shape in zip(variables, shapes, strict=True):
            stop = start + math.prod(shape)
            replacements[y] = self.x[start:stop].reshape(shape).astype(y.dtype)
            start = stop
        self.graphs = graph_replace(list(graphs), replacements, strict=False)


def apply_detached(
    function: Callable[[Variable], Variable], graph: Variable, variables: Iterable[Variable]
) -> Variable:
    """Return ``function(graph)`` with `variables` hidden, so that PyMC takes them as given."""
    placeholders = {x: x.type() for x in variables}
    result = function(graph_replace(graph, placeholders, strict=False))
    return graph_replace(result, {new: x for x, new in placeholders.items()}, strict=False)
