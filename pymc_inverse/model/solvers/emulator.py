"""The density with its black-box ops replaced by an emulator, which gives it a gradient."""

import copy

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace

from pymc_inverse.backends.numba import CompiledGraph
from pymc_inverse.graph.dependencies import find_black_box_boundary
from pymc_inverse.graph.split import GraphSplit
from pymc_inverse.graph.tensors import concatenate_flat
from pymc_inverse.mcmc.emulator import SQUARED_WIDTH, Emulator, build_zero_emulator
from pymc_inverse.model.posterior import Problem
from pymc_inverse.optimize.precision import Precision
from pymc_inverse.runtime.evaluation import evaluate_outputs
from pymc_inverse.runtime.target import Target

# Limits on the unknowns, on the values stored per solve, and on the entries of a Jacobian.
MAX_SIZE, MAX_VALUES, MAX_ENTRIES = 4096, 16384, 2**22


class NoEmulatorError(ValueError):
    """The model cannot be emulated."""


class Emulation:
    """A model's black-box ops, and its density with an emulator substituted for them.

    The priors, the likelihood and the graphs before and after those ops are unchanged.
    """

    def __init__(self, problem: Problem) -> None:
        block = problem.block
        priors, likelihoods = block.log_terms
        inputs, outputs = find_black_box_boundary([*priors, *likelihoods], block.z)
        if not outputs:
            raise NoEmulatorError("The model has no black box to emulate. Use HilbertHMC.")
        shapes = [block.infer_shape(y) for y in outputs]
        split = GraphSplit([*priors, *likelihoods], outputs, shapes)
        self.problem = problem
        [self.n_inputs], self.n_outputs = block.infer_shape(concatenate_flat(inputs)), split.size
        n, m = self.n_inputs, self.n_outputs
        if problem.size > MAX_SIZE or n + m > MAX_VALUES or n * m > MAX_ENTRIES:
            raise NoEmulatorError(
                f"An emulator takes at most {MAX_SIZE:,} unknowns, {MAX_VALUES:,} inputs plus "
                f"outputs, and {MAX_ENTRIES:,} inputs times outputs. This model has "
                f"{problem.size:,} unknowns, {n:,} inputs and {m:,} outputs. Use PCN."
            )
        self._installed = build_zero_emulator(self.n_inputs, self.n_outputs)
        self._version = -1
        zeros = _name_arrays(self._installed)
        arrays = {name: pt.tensor(dtype="float64", shape=x.shape) for name, x in zeros.items()}
        emulated = _build_emulator_graph(concatenate_flat(inputs), *arrays.values())
        terms = graph_replace(split.graphs, {split.x: emulated})
        # The emulator's arrays are context variables, so a new fit needs no compilation.
        clone = copy.copy(block)
        clone.context_variables = block.context_variables | arrays
        clone.example_point = dict(block.example_point) | zeros
        clone.log_terms = terms[: len(priors)], terms[len(priors) :]
        self.emulated = Problem(clone)
        if not self.emulated.has_gradient:
            raise NoEmulatorError("The model has no gradient even without black boxes. Use PCN.")
        self.emulated.prior = problem.prior
        z, context, boundary = block.z, problem.context, concatenate_flat([*inputs, *outputs])
        scalars, guard = problem.log_prior_and_likelihood, problem.solver_guard
        self._recording = CompiledGraph(z, context, scalars, boundary, guard)
        self._inputs = CompiledGraph(z, context, vector=concatenate_flat(inputs))

    @property
    def precision(self) -> Precision:
        """The black boxes' precision."""
        return self.problem.precision

    def get_recording_target(self) -> Target:
        """Return the exact target, which also writes the black boxes' inputs and outputs."""
        return self.problem.base_target._replace(function=self._recording.get_function())

    def compute_inputs(self, points: np.ndarray) -> np.ndarray:
        """Return the black boxes' inputs for each row, without a solve."""
        return evaluate_outputs(self._inputs.get_function(), points, self.n_inputs)

    def set_emulator(self, fitted: Emulator) -> None:
        """Load the arrays of `fitted` and the current context into `emulated`."""
        context = self.problem.context
        if fitted is not self._installed or context.version != self._version:
            self.emulated.context.set([*context.values, *fitted])
            self._installed, self._version = fitted, context.version


def get_emulation(problem: Problem) -> Emulation:
    """Return the problem's emulation, which is built once."""
    return problem.get_or_build(Emulation, Emulation)


def _name_arrays(emulator: Emulator) -> dict[str, Variable]:
    return {f"emulator: {name}": array for name, array in emulator._asdict().items()}


def _build_emulator_graph(x: Variable, *arrays: Variable) -> Variable:
    center, rate, offset, jacobian, projection, knots, weights = arrays
    mapped = pt.expm1(rate * (x - center)) / rate
    projected = projection @ mapped
    knot_terms = SQUARED_WIDTH + pt.sqr(knots).sum(axis=1)
    squares = pt.sqr(projected).sum() - 2 * (knots @ projected) + knot_terms
    return offset + jacobian @ mapped + weights @ pt.sqrt(squares)
