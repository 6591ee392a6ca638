"""A posterior in the terms of least squares: a misfit, a penalty and Gauss-Newton curvature."""

from functools import cached_property

import numpy as np
from pytensor.graph.replace import graph_replace

from pymc_inverse.backends.numba import CompiledGraph
from pymc_inverse.graph.dependencies import find_dependents
from pymc_inverse.graph.tensors import sum_scalars
from pymc_inverse.model.likelihood import count_data, read_observation
from pymc_inverse.model.posterior import Problem
from pymc_inverse.model.predictions import PredictionSplit
from pymc_inverse.optimize.newton import Objective
from pymc_inverse.runtime.target import call_function, evaluate_state


class MisfitEvaluator:
    """Evaluates the deviance of known likelihood families, plus -2 logp of any other term."""

    def __init__(self, problem: Problem) -> None:
        block, model = problem.block, problem.block.model
        self.problem = problem
        observations = [read_observation(block, rv) for rv in model.observed_RVs]
        known = [observation for observation in observations if observation is not None]
        priors, likelihoods = block.log_terms
        other_terms = [t for t, o in zip(likelihoods, observations, strict=False) if o is None]
        other_terms += likelihoods[len(observations) :]
        self.n_data = count_data(known)

        fitted = sum_scalars(o.log_likelihood for o in known)
        maximum = graph_replace(fitted, {o.placeholder: o.perfect_fit for o in known}, strict=False)
        graphs = [fitted, maximum, *(o.prediction for o in known)]
        fitted, maximum, *self._predictions = block.simplify(graphs)
        self.has_other_terms = bool(other_terms)
        self.has_unknown_noise = maximum in find_dependents([maximum], [block.z])
        self.is_complete = bool(known) and not (self.has_other_terms or self.has_unknown_noise)
        self._max_log_likelihood = CompiledGraph(block.z, problem.context, (maximum, 0.0))
        self._placeholders = [o.placeholder for o in known]
        self._log_terms = [sum_scalars(priors), fitted + sum_scalars(other_terms)]

    @cached_property
    def _split(self) -> PredictionSplit | None:
        problem, placeholders = self.problem, self._placeholders
        if not placeholders:
            return None
        return PredictionSplit.from_variables(
            problem.block, problem.context, self._log_terms, placeholders, self._predictions
        )

    def build_objective(self, power: float) -> Objective | None:
        """Return the tempered density, with Gauss-Newton curvature if predictions were found."""
        if self._split is None:
            return self.problem.build_exact_objective(power)
        problem = self.problem
        target = problem.get_single_solve_target()._replace(inverse_temperature=power)
        return self._split.build_objective(problem.evaluator, target, problem.get_precision)

    def evaluate_terms(self, z: np.ndarray) -> tuple[float, float]:
        """Return the misfit and the penalty."""
        target = self.problem.get_single_solve_target()
        log_density, log_likelihood = evaluate_state(target, z).values
        maximum = call_function(self._max_log_likelihood.get_function(), z, z, 1.0)[0]
        penalty = z @ z if self.problem.has_gaussian_prior else 2 * (log_likelihood - log_density)
        return float(2 * (maximum - log_likelihood)), float(penalty)
