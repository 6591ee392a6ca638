"""Reads a posterior with Gaussian noise as a sum of squared residuals."""

import math

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace

from pymc_inverse.backends.numba import CompiledGraph
from pymc_inverse.graph.dependencies import find_dependents
from pymc_inverse.graph.tensors import concatenate_flat
from pymc_inverse.model import likelihood
from pymc_inverse.model.likelihood import GAUSSIAN_FAMILIES, Observation, read_observation
from pymc_inverse.model.posterior import Problem
from pymc_inverse.model.solver_precision import find_solver_outputs, mask_flat_priors
from pymc_inverse.model.transforms import evaluate_at
from pymc_inverse.model.variables import is_improper
from pymc_inverse.optimize.least_squares import SumOfSquares

# A dense Jacobian costs one solve per unknown, so the limit is lower if there is an adjoint.
_MAX_SIZE, _MAX_SIZE_WITH_GRADIENT, _MAX_JACOBIAN_ENTRIES = 512, 64, 2**24


class ResidualForm:
    """The whitened residuals of a model, compiled. Build one with `from_problem`.

    An unknown noise level is fixed at its starting value, and a prior that is neither Gaussian nor
    flat becomes a Gaussian about the starting point. `is_exact` is false in both cases.
    """

    def __init__(self, problem: Problem, observations: list[Observation], z: np.ndarray) -> None:
        block, transforms = problem.block, problem.block.model.rvs_to_transforms
        noise = [o.noise_scale for o in observations]
        self.problem, self.size = problem, likelihood.count_data(observations)
        self._is_gaussian = block.mask_variables(lambda rv: rv in block.priors)
        self._is_improper = block.mask_variables(is_improper)
        self.is_exact = bool(
            np.all(self._is_gaussian | mask_flat_priors(block))
            and find_dependents(noise, [block.z]).isdisjoint(noise)
            and all(transforms[x] is None for x in block.rvs if x not in block.priors)
        )
        noise = graph_replace(noise, {block.z: pt.constant(z)}, strict=False)
        pairs = list(zip(observations, noise, strict=True))
        residuals = [o.whiten(o.prediction - o.perfect_fit, sd) for o, sd in pairs]
        data = concatenate_flat(o.whiten(o.perfect_fit, sd) for o, sd in pairs)
        self._data_norm = float(np.linalg.norm(evaluate_at(problem, [data], z)[0]))
        [vector] = block.simplify([concatenate_flat(residuals)])
        guard = problem.solver_guard
        self._compiled = CompiledGraph(block.z, problem.context, vector=vector, guard=guard)

    @classmethod
    def from_problem(cls, problem: Problem, z: np.ndarray) -> ResidualForm | None:
        """Return the form with the noise level at z, or None if unsupported or too large."""
        block, model = problem.block, problem.block.model
        max_size = _MAX_SIZE_WITH_GRADIENT if problem.has_gradient else _MAX_SIZE
        if problem.size > max_size or model.potentials or not model.observed_RVs:
            return None
        observations = [read_observation(block, rv) for rv in model.observed_RVs]
        gaussian = [o for o in observations if o is not None and o.family in GAUSSIAN_FAMILIES]
        noise = [o.noise_scale for o in gaussian]
        if len(gaussian) < len(observations) or find_solver_outputs(noise, block.z):
            return None
        is_small = 0 < likelihood.count_data(gaussian) * problem.size <= _MAX_JACOBIAN_ENTRIES
        return cls(problem, gaussian, z) if is_small else None

    def build_cost(self, power: float, start: np.ndarray) -> SumOfSquares:
        """Return the negative tempered log density, for a search from `start`."""
        problem, factor = self.problem, math.sqrt(power)

        def evaluate_residuals(points: np.ndarray) -> np.ndarray:
            function = self._compiled.get_function()
            return factor * problem.evaluator.evaluate_outputs(function, points, self.size)

        mean = np.where(self._is_gaussian, problem.prior.mean, start)
        weights = np.where(self._is_improper, 0.0, 1 / problem.prior.scale)
        return SumOfSquares(evaluate_residuals, factor * self._data_norm, mean, weights)
