"""The Fisher information of the data, with the forward model linearized about a point."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import MergeOptimizer

from pymc_inverse.backends.numba import CompiledGraph
from pymc_inverse.graph.dependencies import build_gradient, find_dependents
from pymc_inverse.graph.polynomial_degree import compute_degrees
from pymc_inverse.graph.split import GraphSplit
from pymc_inverse.graph.tensors import as_tensor, cast_like, concatenate_flat, sum_scalars
from pymc_inverse.model import likelihood
from pymc_inverse.model.block import Block
from pymc_inverse.model.full_model import FullModel
from pymc_inverse.model.likelihood import GAUSSIAN_FAMILIES, Observation, read_observation
from pymc_inverse.model.predictions import MAX_JACOBIAN_ENTRIES, compile_adjoint
from pymc_inverse.model.results import Quantities
from pymc_inverse.model.solver_precision import find_solver_outputs
from pymc_inverse.model.solvers.noise import measure_solver_noise
from pymc_inverse.optimize.finite_differences import LocalDerivative
from pymc_inverse.optimize.precision import Precision
from pymc_inverse.optimize.stochastic import average_solves
from pymc_inverse.runtime.arrays import split_vector
from pymc_inverse.runtime.evaluation import RowEvaluator

_BLOCK_ENTRIES = 2**21
_STEP = 1e-4  # in prior sds
_REPEAT_COUNT = 128  # the solves in each mean prediction of a stochastic solver


class Sensitivity:
    """Selected factors of the density as functions of x: z, then a perturbation of `name`.

    Derivatives with respect to the perturbation are those with respect to the constrained variable.
    Derivatives in z cannot give them, since a prior's square root need not be invertible.
    """

    def __init__(
        self, problem: FullModel, factors: Sequence[Variable], name: str | None = None
    ) -> None:
        block, model, context = problem.block, problem.model, problem.context
        self.problem = problem
        by_rv = {rv: read_observation(block, rv) for rv in factors if rv in model.observed_RVs}
        self.observations = observations = [o for o in by_rv.values() if o is not None]
        self.other_factors = others = [factor for factor in factors if by_rv.get(factor) is None]
        terms = block.substitute(model.logp(vars=others, sum=False)) if others else []
        graphs = [o.prediction for o in observations]
        graphs.append(sum_scalars(as_tensor(t).sum() for t in terms))
        inputs = [block.z]
        if name is not None:
            graphs, perturbation = _add_perturbation(block, graphs, name)
            inputs.append(perturbation)
        split = GraphSplit(block.simplify(graphs), inputs)
        *predictions, other_term = split.graphs
        self.size, self.n_data = split.size, likelihood.count_data(observations)
        degree = compute_degrees(split.graphs, {split.x: 1})
        self.precision = problem.precision
        solver_outputs = self.precision.is_stochastic and find_solver_outputs(split.graphs, split.x)
        self.is_stochastic = bool(solver_outputs)
        if self.is_stochastic:
            _check_gaussian_noise(factors, by_rv)
            relative_noise = self.precision.relative_noise / math.sqrt(_REPEAT_COUNT)
            self.precision = self.precision._replace(relative_noise=relative_noise)
        self.is_linear = (
            not self.is_stochastic
            and degree.get(other_term, 0) <= 2
            and all(degree.get(p, 0) <= 1 for p in predictions)
        )
        self.predict: RowEvaluator | None = None
        self.adjoint: RowEvaluator | None = None
        self.other_gradient: RowEvaluator | None = None
        if self.observations:
            flat = pt.specify_shape(concatenate_flat(predictions), (self.n_data,))
            compiled = CompiledGraph(split.x, context, vector=flat)
            self.predict = self._count_solves(compiled, self.n_data)
            vjp = not self.is_stochastic and compile_adjoint(flat, self.n_data, split.x, context)
            if vjp:
                self.adjoint = self._count_solves(vjp, self.size)
            noise = [o.noise_scale for o in self.observations]
            self.evaluate_noise = problem.compile_graphs(noise)
            self.noise_shapes = list(map(block.infer_shape, noise))
            self.is_linear &= find_dependents(noise, [block.z]).isdisjoint(noise)
        if self.other_factors:
            if (gradient := build_gradient(other_term, split.x)) is None:
                raise ValueError(
                    f"The density of {[x.name for x in others]} has no gradient and no known "
                    "family. Give the ForwardModel a vjp, or let it return the mean of an "
                    "observed Normal, MvNormal, LogNormal, StudentT, Laplace or count variable."
                )
            compiled = CompiledGraph(split.x, context, vector=gradient)
            self.other_gradient = self._count_solves(compiled, self.size)
        if observations and not self.adjoint and self.size * self.n_data > MAX_JACOBIAN_ENTRIES:
            raise ValueError(
                f"The Jacobian of {self.n_data:,} data by {self.size:,} unknowns is too large to "
                "store. Give the ForwardModel a vjp."
            )

    def _count_solves(self, compiled: CompiledGraph, size: int) -> RowEvaluator:
        evaluator = self.problem.evaluator
        return lambda points: evaluator.evaluate_outputs(compiled.get_function(), points, size)


class Linearization:
    """A `Sensitivity` at one point. Predictions are in units of their noise there.

    Without an adjoint it takes finite differences, with steps in proportion to `units`. A
    stochastic solver's mean is differenced, and its covariance is added to the data's noise.
    """

    def __init__(self, sensitivity: Sensitivity, z: np.ndarray, units: np.ndarray) -> None:
        self._sensitivity, self._units = sensitivity, units
        self._x = np.concatenate([z, np.zeros(sensitivity.size - len(z))])
        self._step = 1.0 if sensitivity.is_linear else _STEP
        self._jacobian: np.ndarray | None = None
        self._weights: list[np.ndarray] = []
        self._whitening: np.ndarray | None = None
        precision = sensitivity.precision
        scale = np.concatenate([precision.scale * np.ones(len(z)), units[len(z) :]])
        precision = precision._replace(scale=np.where(units > 0, scale, 0))
        if sensitivity.other_gradient is not None:
            self._hessian = LocalDerivative(sensitivity.other_gradient, self._x, precision)
        if sensitivity.predict is None:
            return
        scales = split_vector(sensitivity.evaluate_noise(z[None])[0], sensitivity.noise_shapes)
        for observation, sd in zip(sensitivity.observations, scales, strict=True):
            if observation.family == "multivariate_normal":
                self._weights.append(np.linalg.inv(sd))
            else:
                self._weights.append(np.divide(1, sd, where=sd > 0, out=np.asarray(0 * sd)))
        predict, n = sensitivity.predict, sensitivity.n_data
        if sensitivity.is_stochastic:
            solve = predict
            noise = measure_solver_noise(lambda x: self.scale_by_noise(solve(x)), self._x, n)
            self._whitening = noise.whitening
            predict = partial(average_solves, solve, output_count=n, repeat_count=_REPEAT_COUNT)
        self._derivative = LocalDerivative(predict, self._x, precision)
        if sensitivity.adjoint is None:
            self._jacobian = self._compute_jacobian()

    def apply_jacobian(self, rows: np.ndarray) -> np.ndarray:
        """Return the change in the predictions for each change in x."""
        if self._jacobian is not None:
            return self._whiten(self.scale_by_noise(rows @ self._jacobian))
        return self.scale_by_noise(self._differentiate(self._derivative, rows))

    def apply_transpose(self, rows: np.ndarray) -> np.ndarray:
        """Apply the transpose of `apply_jacobian`."""
        rows = self.scale_by_noise(self._whiten(rows), transposed=True)
        if self._jacobian is not None:
            return rows @ self._jacobian.T
        assert self._sensitivity.adjoint is not None
        inputs = np.hstack([np.tile(self._x, (len(rows), 1)), rows])
        return _require_finite(self._sensitivity.adjoint(inputs))

    def apply_curvature(self, rows: np.ndarray) -> np.ndarray:
        """Multiply by the Fisher information, and the negative Hessian of any other factors."""
        result = np.zeros(rows.shape)
        count = max(1, _BLOCK_ENTRIES // (self._sensitivity.size + self._sensitivity.n_data))
        for block in (slice(start, start + count) for start in range(0, len(rows), count)):
            if self._sensitivity.observations:
                result[block] = self.apply_transpose(self.apply_jacobian(rows[block]))
            if self._sensitivity.other_factors:
                result[block] -= self._differentiate(self._hessian, rows[block])
        return result

    def scale_by_noise(
        self, rows: np.ndarray, transposed: bool = False, inverse: bool = False
    ) -> np.ndarray:
        """Divide changes in the predictions by their noise or, if `inverse`, multiply them."""
        observations, parts = self._sensitivity.observations, []
        changes = split_vector(rows, [observation.shape for observation in observations])
        for observation, weight, part in zip(observations, self._weights, changes, strict=True):
            if observation.family == "multivariate_normal":
                weight = np.linalg.inv(weight) if inverse else weight
                part = np.einsum("...ji,...j" if transposed else "...ij,...j", weight, part)
            else:
                part = part / np.where(weight, weight, np.inf) if inverse else part * weight
            parts.append(part.reshape(len(part), math.prod(observation.shape)))
        return np.hstack(parts)

    def _whiten(self, rows: np.ndarray) -> np.ndarray:
        return rows if self._whitening is None else rows @ self._whitening

    def _differentiate(self, derivative: LocalDerivative, rows: np.ndarray) -> np.ndarray:
        return _require_finite(derivative.evaluate(rows, self._step, central=True))

    def _compute_jacobian(self) -> np.ndarray:
        size, indices = len(self._x), np.flatnonzero(self._units)
        jacobian, count = np.zeros((size, self._sensitivity.n_data)), max(1, _BLOCK_ENTRIES // size)
        for start in range(0, len(indices), count):
            entries = indices[start : start + count]
            units = self._units[entries, None]
            axes = (np.arange(size) == entries[:, None]) * units
            jacobian[entries] = self._derivative.evaluate(axes, self._step) / units
        return _require_finite(jacobian)


def differentiate_quantities(quantities: Quantities, z: np.ndarray) -> LocalDerivative:
    """Return the derivative of `quantities` at z, with steps set by their solvers' precision."""
    problem = quantities.problem
    has_solver = find_solver_outputs([quantities.graph], problem.block.z)
    precision = problem.precision if has_solver else Precision()
    return LocalDerivative(quantities.evaluate_flat, z, precision)


def _check_gaussian_noise(
    factors: Sequence[Variable], observations: dict[Variable, Observation | None]
) -> None:
    for factor in factors:
        observation = observations.get(factor)
        if observation is None or observation.family not in GAUSSIAN_FAMILIES:
            raise ValueError(
                "The solver is stochastic, and its variance can be added only to Gaussian noise, "
                f"but {factor.name!r} is not an observed Normal, MvNormal or LogNormal. Fix the "
                "solver's random seed, and include its variance in the likelihood."
            )


def _require_finite(x: np.ndarray) -> np.ndarray:
    if not np.isfinite(x).all():
        raise ValueError(
            "The model fails, or has no derivative, at the point where it is to be linearized. "
            "If that is a mean between modes, select the draws of one mode."
        )
    return x


def _add_perturbation(
    block: Block, graphs: list[Variable], name: str
) -> tuple[list[Variable], Variable]:
    """Return the graphs with a perturbation added to the variable `name`, and that new input."""
    [variable] = block.express_in_z([block.model[name]])
    perturbation = pt.tensor(dtype="float64", shape=block.infer_shape(as_tensor(variable)))
    # Each graph was cloned separately, so their common subgraphs must be merged.
    merged = FunctionGraph(outputs=[variable, *graphs], clone=True, copy_inputs=False)
    MergeOptimizer().rewrite(merged)
    variable, *graphs = merged.outputs
    while variable.owner and isinstance(variable.owner.op, ViewOp):
        variable = variable.owner.inputs[0]
    perturbed = variable + cast_like(variable, perturbation)
    shifted = graph_replace(graphs, {variable: perturbed}, strict=False)
    if find_dependents(shifted, [perturbation]).isdisjoint(shifted):
        raise ValueError(
            f"The predictions are not computed from {name!r}, so it has no averaging kernel. "
            "Name a variable that the forward model takes."
        )
    return shifted, perturbation
