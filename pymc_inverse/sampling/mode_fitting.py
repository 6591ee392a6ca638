"""The mode fit that `least_squares` and `laplace` share."""

from functools import cached_property
from typing import Any

import numpy as np
from pymc import Model

from pymc_inverse.gaussian.reference import build_reference
from pymc_inverse.mcmc.adaptation.initialization import jitter_position, search_modes
from pymc_inverse.model.linearization.misfit import MisfitEvaluator
from pymc_inverse.model.linearization.sum_of_squares import ResidualForm
from pymc_inverse.model.posterior import Problem
from pymc_inverse.model.solver_precision import SolverProbe, choose_scale, mask_flat_priors
from pymc_inverse.model.variables import is_improper
from pymc_inverse.optimize.least_squares import minimize_sum_of_squares
from pymc_inverse.optimize.newton import Mode, Objective, evaluate_point, find_mode, fit_curvature
from pymc_inverse.optimize.objective import GaussNewtonObjective
from pymc_inverse.optimize.stochastic import MAX_PREDICTION_COUNT, fit_marginal_mode

# In units of the scale: a coordinate that moves less than the first is perturbed by the second.
_STATIONARY_CHANGE, _PERTURBATION = 1e-4, 0.03
# Calibration takes solves for each unknown, and a fit is repeated while it changes the scale.
_MAX_CALIBRATED_SIZE, _MAX_REFIT_COUNT = 512, 4
_MAX_STALLED_DISTANCE = 1.0  # in sds


def has_start(model: Model, initvals: dict[str, Any] | None) -> bool:
    """Return whether the user has set the start, by `initvals` or every variable's `initval`."""
    values = model.rvs_to_initial_values.values()
    return bool(initvals) or not any(x is None or isinstance(x, str) for x in values)


def describe_failure_causes(problem: Problem) -> str:
    """Return the causes of a failed fit that can apply to this model, each with its remedy."""
    block, misfit, causes = problem.block, MisfitEvaluator(problem), []
    improper = [rv.name for rv in block.rvs if is_improper(rv)]
    others = [rv.name for rv in block.rvs if rv not in block.priors and rv.name not in improper]
    if misfit.has_unknown_noise:
        causes.append("The unknown noise level may go to zero; fix it with pm.do.")
    if improper:
        causes.append(f"The data may not determine {improper}; replace their flat priors.")
    if others:
        causes.append(f"The priors of {others} may be unbounded or not differentiable at the mode.")
    if misfit.has_other_terms:
        causes.append("A potential or likelihood may be unbounded or not differentiable.")
    if problem.precision.is_low_precision:
        causes.append("The solver's outputs may be too imprecise; return more digits if possible.")
    causes.append("The model may be constant or not differentiable where the search stopped.")
    return " ".join([*causes, "Try other initvals, or use pmi.sample."])


class ModeFitter:
    """Fits modes: by least squares where the model has that form, and then by Newton steps.

    With `needs_curvature` the Newton stage always runs, so that a mode has the objective's own
    curvature and counts as converged only if that is positive.

    For a low-precision solver it replaces `problem.precision` with one calibrated at the current
    point, so that all later derivatives of the problem use suitable steps.
    """

    def __init__(
        self,
        problem: Problem,
        start: np.ndarray,
        rng: np.random.Generator,
        tolerance: float,
        max_rank: int | None = None,
        needs_curvature: bool = False,
    ) -> None:
        self.problem, self.start, self.rng = problem, start, rng
        self.tolerance, self.max_rank, self.needs_curvature = tolerance, max_rank, needs_curvature
        self._scale = choose_scale(problem.block, start, problem.prior)
        self._form = ResidualForm.from_problem(problem, start)

    def fit_first(self, objective: Objective, inverse_temperature: float, is_local: bool) -> Mode:
        """Return the mode reached from the start if `is_local`, else the one of largest mass."""
        problem, rng = self.problem, self.rng
        if problem.precision.is_stochastic:
            return self._fit_stochastic(objective)
        if not is_local:
            self._calibrate_precision(objective, self.start)
            target = problem.get_target(problem.has_gradient)
            start = jitter_position(problem, target, self.start, rng)
            best = search_modes(problem, objective, start, rng)[0]
            return self.fit_from(objective, inverse_temperature, best.reference.mean)
        mode = self.fit_from(objective, inverse_temperature, self.start)
        # A coordinate that has not moved may be at a saddle, as between mirrored modes.
        point = mode.reference.mean
        scale = np.minimum(self._scale, problem.precision.scale) if self._probe else self._scale
        is_stationary = np.abs(point - self.start) < _STATIONARY_CHANGE * scale
        if not is_stationary.any():
            return mode
        offset = _PERTURBATION * scale * is_stationary * rng.choice([-1, 1], len(point))
        other = self.fit_from(objective, inverse_temperature, point + offset)
        min_gain = max(3 * objective.estimate_noise(point), 1e-6) if mode.converged else 0.0
        return other if other.log_density > mode.log_density + min_gain else mode

    def fit_from(self, objective: Objective, inverse_temperature: float, start: np.ndarray) -> Mode:
        """Return the mode reached from `start`; `inverse_temperature` is that of `objective`."""
        self._calibrate_precision(objective, start)
        mode = self._fit_once(objective, inverse_temperature, start)
        for _ in range(_MAX_REFIT_COUNT):
            if not self._calibrate_precision(objective, mode.reference.mean):
                break
            mode = self._fit_once(objective, inverse_temperature, mode.reference.mean)
        is_sum_of_squares = self._form and self._form.is_exact
        if mode.stalled and not mode.converged and self._probe and is_sum_of_squares:
            # A stall far from a stationary point is then due to noise, not to a kink.
            _, distance = fit_curvature(
                objective, mode.reference, self.rng, self.tolerance, self.max_rank
            )
            return mode._replace(stalled=distance < _MAX_STALLED_DISTANCE)
        return mode

    @cached_property
    def _probe(self) -> SolverProbe | None:
        """The probe of a solver that needs calibration, or None."""
        problem, precision = self.problem, self.problem.precision
        is_too_large = problem.size > _MAX_CALIBRATED_SIZE
        if precision.is_stochastic or not precision.is_low_precision or is_too_large:
            return None
        return SolverProbe.from_block(problem.block, problem.solver_guard)

    def _calibrate_precision(self, objective: Objective, point: np.ndarray) -> bool:
        """Adapt the problem's precision to `point`, and return whether it has changed."""
        problem, evaluate = self.problem, objective.evaluate_log_densities
        if self._probe is None:
            return False
        precision = self._probe.calibrate(
            problem.evaluator, evaluate, point, problem.prior, problem.precision
        )
        if precision is None:
            return False
        problem.precision = precision
        self._scale = np.where(mask_flat_priors(problem.block), precision.scale, self._scale)
        return True

    def _fit_once(
        self, objective: Objective, inverse_temperature: float, start: np.ndarray
    ) -> Mode:
        precision = self.problem.precision
        reference, is_optimized = build_reference(start, self._scale), False
        initial = evaluate_point(objective, start)
        if self._form is not None and initial > -np.inf:
            cost = self._form.build_cost(inverse_temperature, start)
            fit, converged = minimize_sum_of_squares(cost, start, self._scale, precision)
            log_density = evaluate_point(objective, fit.mean)
            if converged and self._form.is_exact and not self.needs_curvature:
                return Mode(fit, log_density, converged=True)
            if log_density >= initial or self._form.is_exact:
                reference, is_optimized = fit, self._form.is_exact
        arguments = objective, reference, self.rng, self.tolerance
        return find_mode(*arguments, is_optimized=is_optimized, max_rank=self.max_rank)

    def _fit_stochastic(self, objective: Objective) -> Mode:
        if (
            not isinstance(objective, GaussNewtonObjective)
            or objective.n_predictions > MAX_PREDICTION_COUNT
            or not MisfitEvaluator(self.problem).is_complete
        ):
            raise ValueError(
                "The solver is stochastic. A fit can add its variance to the data's only for "
                f"observed variables with a fixed noise level and at most {MAX_PREDICTION_COUNT:,} "
                "values, and no potentials. Use pmi.sample, or fix the solver's random seed."
            )
        reference = build_reference(self.start, self._scale)
        return fit_marginal_mode(objective, reference, self.rng, self.max_rank)
