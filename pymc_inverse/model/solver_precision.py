"""Finds the outputs of a model's solvers, and measures their precision."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from pymc.distributions.continuous import FlatRV
from pytensor.graph.basic import Variable

from pymc_inverse.backends.numba import CompiledGraph
from pymc_inverse.gaussian.reference import Reference, draw_samples
from pymc_inverse.graph.dependencies import (
    find_black_box_boundary,
    find_dependents,
    find_python_outputs,
)
from pymc_inverse.graph.tensors import concatenate_flat, sum_scalars
from pymc_inverse.model.block import Block
from pymc_inverse.model.variables import is_continuous
from pymc_inverse.optimize.precision import Precision, measure_precision
from pymc_inverse.optimize.scaling import calibrate_scale
from pymc_inverse.runtime.evaluation import Evaluator, RowEvaluator

# The number of points to try if the solver fails at the initial point.
_MAX_START_COUNT = 8


class SolverProbe:
    """The parts of a density that can be imprecise, compiled. Build one with `from_block`.

    It has its own context, so a measurement does not depend on the state of other steps.
    """

    def __init__(self, block: Block, outputs: Sequence[Variable], guard: Variable | None) -> None:
        self.block = block
        self.output_count = sum(math.prod(block.infer_shape(y)) for y in outputs)
        vector = concatenate_flat(outputs)
        self._compiled = CompiledGraph(block.z, block.create_context(), vector=vector, guard=guard)

    @classmethod
    def from_block(cls, block: Block, guard: Variable | None) -> SolverProbe | None:
        """Return the probe, or None if the density is a float64 graph without a solver."""
        log_terms = [sum_scalars(terms) for terms in block.log_terms]
        outputs = find_solver_outputs(log_terms, block.z)
        dtypes = {getattr(y.type, "dtype", None) for y in find_dependents(log_terms, [block.z])}
        if not outputs and "float32" in dtypes:
            outputs = log_terms
        return cls(block, outputs, guard) if outputs else None

    def measure(self, evaluator: Evaluator, start: np.ndarray, prior: Reference) -> Precision:
        """Measure near `start` or, if the solver fails there, near a draw from `prior`."""
        evaluate = partial(self._evaluate, evaluator)
        is_varied, rng = self.block.mask_variables(is_continuous), np.random.default_rng(0)
        scale = choose_scale(self.block, start, prior) * is_varied
        for _ in range(_MAX_START_COUNT):
            if (precision := measure_precision(evaluate, start, scale)) is not None:
                return precision
            start = np.where(is_varied, draw_samples(prior, rng, 1)[0], start)
        return Precision(0.0, scale)

    def calibrate(
        self,
        evaluator: Evaluator,
        log_densities: RowEvaluator,
        point: np.ndarray,
        prior: Reference,
        precision: Precision,
    ) -> Precision | None:
        """Return the precision on a scale calibrated at `point`, or None if it is unchanged.

        All variables must be continuous. It takes at least two solves per unknown.
        """
        evaluate = partial(self._evaluate, evaluator)
        max_scale = np.where(mask_flat_priors(self.block), np.inf, prior.scale)
        previous = np.broadcast_to(precision.scale, len(point))
        scale = calibrate_scale(evaluate, log_densities, point, previous, max_scale)
        if np.array_equal(scale, previous):
            return None
        return measure_precision(evaluate, point, scale, is_calibrated=True)

    def _evaluate(self, evaluator: Evaluator, points: np.ndarray) -> np.ndarray:
        return evaluator.evaluate_outputs(self._compiled.get_function(), points, self.output_count)


def find_solver_outputs(graphs: Sequence[Variable], z: Variable) -> list[Variable]:
    """Return the outputs of Python calls and gradient-free ops between z and `graphs`."""
    outputs = find_black_box_boundary(graphs, z)[1] + find_python_outputs(graphs, z)
    return list(dict.fromkeys(outputs))


def choose_scale(block: Block, start: np.ndarray, prior: Reference) -> np.ndarray:
    """Return each prior sd; for a flat prior, the magnitude of a nonzero starting value."""
    return np.where(mask_flat_priors(block) & (start != 0), np.abs(start), prior.scale)


def mask_flat_priors(block: Block) -> np.ndarray:
    """Return which coordinates have a `Flat` prior."""
    return block.mask_variables(lambda rv: isinstance(rv.owner.op, FlatRV))
