"""Splits a log density into the forward model's predictions and a function of them."""

from collections.abc import Callable, Sequence

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_inverse.backends.base import INVERSE_TEMPERATURE, Context
from pymc_inverse.backends.numba import CompiledGraph
from pymc_inverse.graph.dependencies import build_gradient, find_black_box_boundary
from pymc_inverse.graph.polynomial_degree import compute_degrees
from pymc_inverse.graph.split import GraphSplit
from pymc_inverse.graph.tensors import concatenate_flat, sum_scalars
from pymc_inverse.model.block import Block
from pymc_inverse.optimize.objective import GaussNewtonObjective
from pymc_inverse.optimize.precision import Precision
from pymc_inverse.runtime.evaluation import Evaluator
from pymc_inverse.runtime.target import Target, create_target

MAX_JACOBIAN_ENTRIES = 2**27


def compile_adjoint(
    vector: Variable, size: int, x: Variable, context: Context
) -> CompiledGraph | None:
    """Compile the vjp of `vector`, if it has one. It takes x and a cotangent, concatenated."""
    cotangent = pt.tensor(dtype="float64", shape=(size,))
    if (vjp := build_gradient(vector, x, cotangent)) is None:
        return None
    split = GraphSplit([vjp], [x, cotangent])
    return CompiledGraph(split.x, context, vector=split.graphs[0])


class PredictionSplit:
    """The compiled parts of a Gauss-Newton objective. Build one with `from_black_boxes`."""

    def __init__(
        self,
        block: Block,
        context: Context,
        predictions: Sequence[Variable],
        split: GraphSplit,
        outer_gradient: Variable,
        guard: Variable | None,
    ) -> None:
        size, flat = block.layout.size, concatenate_flat(predictions)
        self.size = split.size - size
        self.predict = CompiledGraph(block.z, context, vector=flat, guard=guard)
        self._outer = CompiledGraph(split.x, context, split.graphs, outer_gradient)
        self._adjoint = compile_adjoint(flat, self.size, block.z, context)

    @classmethod
    def from_black_boxes(
        cls, block: Block, context: Context, guard: Variable | None
    ) -> PredictionSplit | None:
        """Split at the ops without a gradient, if the density is nonlinear in their outputs."""
        log_terms = [sum_scalars(terms) for terms in block.log_terms]
        _, outputs = find_black_box_boundary(log_terms, block.z)
        degree = compute_degrees(log_terms, dict.fromkeys(outputs, 1))
        if not outputs or max(degree.get(term, 0) for term in log_terms) <= 1:
            return None
        split = cls.from_variables(block, context, log_terms, outputs, outputs, guard)
        size = block.layout.size
        if split is None or split.size * size > MAX_JACOBIAN_ENTRIES:
            return None
        return split if split.size > 1 or size == 1 else None

    @classmethod
    def from_variables(
        cls,
        block: Block,
        context: Context,
        log_terms: Sequence[Variable],
        split_variables: Sequence[Variable],
        predictions: Sequence[Variable],
        guard: Variable | None = None,
    ) -> PredictionSplit | None:
        """Split the log prior and likelihood, if the outer function has a gradient."""
        variables = [block.z, *split_variables]
        split = GraphSplit(log_terms, variables, [block.infer_shape(y) for y in variables])
        prior, likelihood = split.graphs
        if (gradient := build_gradient(prior + INVERSE_TEMPERATURE * likelihood, split.x)) is None:
            return None
        return cls(block, context, predictions, split, gradient, guard)

    def build_objective(
        self, evaluator: Evaluator, target: Target, get_precision: Callable[[], Precision]
    ) -> GaussNewtonObjective:
        """Return the objective at the context's current values."""
        outer = create_target(self._outer.get_function(), len(target.last_failure) + self.size)
        outer = outer._replace(inverse_temperature=target.inverse_temperature)
        adjoint = self._adjoint.get_function() if self._adjoint else None
        return GaussNewtonObjective(
            evaluator, target, get_precision, self.predict.get_function(), self.size, outer, adjoint
        )
