"""Splits a log density into a quadratic and a function of affine maps of the block."""

import math
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.type import DenseTensorType

from pymc_inverse.backends.base import Context
from pymc_inverse.backends.numba import CompiledGraph
from pymc_inverse.graph.dependencies import build_gradient, find_dependents, find_python_outputs
from pymc_inverse.graph.polynomial_degree import compute_degrees
from pymc_inverse.graph.split import GraphSplit
from pymc_inverse.graph.tensors import sum_scalars
from pymc_inverse.mcmc.posterior import LinearForm
from pymc_inverse.model.block import Block
from pymc_inverse.runtime.evaluation import evaluate_outputs
from pymc_inverse.runtime.target import create_target

_MAX_ENTRIES = 2**24


class LinearSplit:
    """The compiled parts of a `LinearForm`. Build one with `from_block`."""

    def __init__(self, block: Block, context: Context, gradient: Any, split: GraphSplit) -> None:
        [remainder] = split.graphs
        self._term_count = split.size
        self._gradient_size = 0 if gradient is None else block.layout.size
        self._size = block.layout.size
        parts = [split.flat_variables] * bool(split.size) + [gradient] * (gradient is not None)
        self._affine_map = CompiledGraph(block.z, context, vector=pt.concatenate(parts))
        self._remainder = self._affine_map
        if split.size:
            self._remainder = CompiledGraph(split.x, context, (0.0, remainder))
        dependents = find_dependents([remainder], [split.x])
        self._is_cheap = all(
            isinstance(node.op, Elemwise | CAReduce | DimShuffle)
            or type(node.op).__name__ in ("Subtensor", "Reshape", "SpecifyShape", "MakeVector")
            for node in toposort([remainder])
            if node.outputs[0] in dependents
        )
        self._form: LinearForm | None = None

    @classmethod
    def from_block(cls, block: Block, context: Context) -> LinearSplit | None:
        """Return the split, unless it would save nothing or take too much memory."""
        size, terms = block.layout.size, [term for part in block.log_terms for term in part]
        # Context variables count in the degree, so the matrices cannot depend on them.
        inputs = [block.z, *block.context_variables.values()]
        degree = compute_degrees(terms, dict.fromkeys(inputs, 1))
        dependents = find_dependents(terms, [block.z])
        terms = [term for term in terms if term in dependents]
        quadratic = [t for t in terms if degree.get(t, 0) <= 2 and size**2 <= _MAX_ENTRIES]
        gradient = build_gradient(sum_scalars(quadratic), block.z) if quadratic else None
        remainder = sum_scalars(term for term in terms if gradient is None or term not in quadratic)
        linear_terms = {
            y: None
            for node in toposort([remainder])
            if degree.get(node.outputs[0], 0) > 1
            for y in node.inputs
            if y in dependents and degree.get(y, 0) <= 1
        }
        linear_terms |= {t: None for t in terms if degree.get(t, 0) <= 1 and gradient is None}
        types = [y.type for y in linear_terms]
        if not all(isinstance(t, DenseTensorType) and None not in t.shape for t in types):
            return None
        if size * sum(math.prod(t.shape) for t in types) > _MAX_ENTRIES:
            return None
        split = GraphSplit([remainder], list(linear_terms))
        if find_python_outputs(split.graphs, split.x) or block.z in ancestors(split.graphs):
            return None
        return cls(block, context, gradient, split)

    def get_form(self) -> LinearForm:
        """Return the form at the context's current values."""
        affine_map, remainder = self._affine_map.get_function(), self._remainder.get_function()
        if self._form is None:
            # Differences of an affine map are exact; a large step minimizes rounding by the offset.
            step, width = 2.0**40, self._term_count + self._gradient_size
            points = step * np.eye(self._size + 1, self._size, -1)
            values = evaluate_outputs(affine_map, points, width)
            matrix, gradients = np.hsplit((values[1:] - values[0]) / step, [self._term_count])
            precision = -(gradients + gradients.T) / 2 if self._gradient_size else np.empty((0, 0))
            target = create_target(remainder, self._term_count)
            self._form = LinearForm(matrix.copy(), precision, affine_map, target, self._is_cheap)
        return self._form
