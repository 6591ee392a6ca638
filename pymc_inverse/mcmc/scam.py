"""Single-component adaptive Metropolis (SCAM): one-dimensional random-walk updates in turn.

Target: a density π(x).
Proposal: a sweep visits each axis a, and proposes x' = x + s_a ξ a with ξ ~ N(0, 1).
Acceptance: min(1, π(x') / π(x)) for each axis separately, since the proposal is symmetric.
Adaptation: with ``rotate=False`` the axes are the coordinates, and s_a is 2.4 times the running sd.
With ``rotate=True`` they are the principal axes of the running covariance (above 2,048 unknowns,
the data-informed directions and the coordinates), and each s_a is tuned to accept 44%.
Cost: if log π(x) = quadratic(x) + remainder(A x + b), an update adds one precomputed vector to
A x + b and to the quadratic's gradient, so it needs no product with A.

Haario, Saksman and Tamminen (2005), "Componentwise adaptation for high dimensional MCMC",
Computational Statistics 20.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from pymc_inverse.gaussian.reference import MAX_DENSE_SIZE, Reference, unwhiten, whiten
from pymc_inverse.mcmc.adaptation.history import StateBatch
from pymc_inverse.mcmc.adaptation.moments import RunningMoments
from pymc_inverse.mcmc.adaptation.step_size import StepSize
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.random_walk import LocalTransition
from pymc_inverse.mcmc.transition import TransitionInfo
from pymc_inverse.runtime.evaluation import evaluate_outputs
from pymc_inverse.runtime.intrinsics import check_signals
from pymc_inverse.runtime.rng import Stream, get_stream, to_generator
from pymc_inverse.runtime.target import (
    EVALUATIONS,
    FAILURES,
    LOG_DENSITY,
    LOG_LIKELIHOOD,
    State,
    Target,
    compute_acceptance,
    evaluate_state,
    evaluate_target,
    set_position,
)
from pymc_inverse.runtime.vectors import axpby, copy_vector

# The optimal step for a one-dimensional Gaussian, in sds, and its acceptance rate.
_OPTIMAL_SCALE, _TARGET_ACCEPT = 2.4, 0.44


class AxisTerms(NamedTuple):
    """The effect of a unit step along each axis on ``quadratic(x) + remainder(A x + b)``.

    Any density has this form, with no quadratic and A = I.
    """

    # Row i is A times axis i. If A = I, the rows of the coordinate axes are omitted: an axis
    # i >= len(matrix_rows) is the unit vector of coordinate i - len(matrix_rows).
    matrix_rows: np.ndarray
    precision: np.ndarray  # the quadratic's negative Hessian between axes; empty if there is none


class SweepResult(NamedTuple):
    """The totals over all sweeps of one call, with one array entry per axis."""

    displacements: np.ndarray  # the sum of the accepted steps
    acceptance_sums: np.ndarray
    failed_displacements: np.ndarray  # `displacements` at the last failed evaluation
    n_accepted: int


@njit(cache=True)
def run_scam(
    remainder: Target,
    state: State,
    gradient: np.ndarray,
    terms: AxisTerms,
    scales: np.ndarray,
    n_sweeps: int,
    stream: Stream,
) -> SweepResult:
    """Take `n_sweeps` sweeps over the axes, with steps N(0, scales²).

    `state` holds the input and value of `remainder`, and `gradient` the quadratic's derivative
    along each axis. Both are updated in place after each accepted step, and never recomputed.
    """
    rng = to_generator(stream)
    n_axes, n_rows = len(scales), len(terms.matrix_rows)
    displacements, failed_displacements = np.zeros(n_axes), np.zeros(n_axes)
    acceptance_sums = np.zeros(n_axes)
    current, trial = state.position, state.position.copy()
    log_density, log_likelihood = state.values[LOG_DENSITY], state.values[LOG_LIKELIHOOD]
    n_accepted = 0
    # Sweeping forward or backward at random makes the call reversible, for delayed acceptance.
    is_reversed = rng.random() < 0.5
    for _ in range(n_sweeps):
        check_signals()
        for axis in range(n_axes - 1, -1, -1) if is_reversed else range(n_axes):
            step = scales[axis] * rng.standard_normal()
            log_ratio = 0.0
            if len(gradient):
                log_ratio = step * (gradient[axis] - 0.5 * step * terms.precision[axis, axis])
            if len(current):
                if axis < n_rows:
                    axpby(trial, 1.0, current, step, terms.matrix_rows[axis])
                else:
                    copy_vector(trial, current)
                    trial[axis - n_rows] += step
                n_failures = remainder.counts[FAILURES]
                log_density, log_likelihood = evaluate_target(remainder, trial, state.gradient)
                log_ratio += log_density - state.values[LOG_DENSITY]
                if remainder.counts[FAILURES] > n_failures:
                    copy_vector(failed_displacements, displacements)
                    failed_displacements[axis] += step
            acceptance = compute_acceptance(log_ratio)
            acceptance_sums[axis] += acceptance
            if rng.random() < acceptance:
                for other in range(len(gradient)):
                    gradient[other] -= step * terms.precision[axis, other]
                set_position(state, trial, log_density, log_likelihood)
                displacements[axis] += step
                n_accepted += 1
    return SweepResult(displacements, acceptance_sums, failed_displacements, n_accepted)


class SCAMTransition(LocalTransition):
    """Runs `run_scam` over `axes`, and then over the coordinates unless `is_dense`.

    `is_dense` means that the full covariance is estimated, so that `axes` span the whole space.
    """

    state_keys = ["rotate", "is_dense", "moments", "preconditioner", "axes", "axis_scales"]

    def __init__(self, posterior: Posterior, policy: str | Reference, rotate: bool) -> None:
        super().__init__(posterior, policy)
        self.rotate = rotate
        self.is_dense = rotate and posterior.size <= MAX_DENSE_SIZE
        self.moments = RunningMoments(posterior.size, diagonal=not self.is_dense)
        self.step_size = StepSize(_OPTIMAL_SCALE, _TARGET_ACCEPT, is_fixed=not rotate)
        self._cached_terms: tuple[np.ndarray, AxisTerms] | None = None

    @property
    def step_cost(self) -> float:
        """The cost of one sweep, in model evaluations."""
        form = self.posterior.get_linear_form()
        return 1.0 if form and form.is_cheap else self.posterior.size

    def compile(self) -> None:
        """Compile the linear form too."""
        super().compile()
        self.posterior.get_linear_form()

    def guess_thin(self, will_tune: bool) -> float:
        """Return 6 sweeps per stored draw if tuning will correct that, and otherwise 20."""
        return 6 if will_tune else 20

    def advance(self, state: State, n_steps: int, rng: np.random.Generator) -> TransitionInfo:
        """Take `n_steps` sweeps."""
        form, terms = self.posterior.get_linear_form(), self._get_axis_terms()
        scales, stream = self.step_size.value * self.axis_scales, get_stream(rng)
        if form is None:
            sweeps = run_scam(self.target, state, np.empty(0), terms, scales, n_steps, stream)
        else:
            # Recomputing A x + b in each call keeps rounding errors from accumulating.
            n_rows, n_derivs = form.matrix_rows.shape[1], len(form.precision)
            [outputs] = evaluate_outputs(form.linear_terms, state.position[None], n_rows + n_derivs)
            gradient = self._project_on_axes(outputs[n_rows:]) if n_derivs else np.empty(0)
            empty = State(np.empty(0), np.empty(0), np.zeros(2))
            inner_state = evaluate_state(form.remainder, outputs[:n_rows]) if n_rows else empty
            n_failures = form.remainder.counts[FAILURES]
            sweeps = run_scam(form.remainder, inner_state, gradient, terms, scales, n_steps, stream)
            if form.remainder.counts[FAILURES] > n_failures:
                self.target.counts[FAILURES] += form.remainder.counts[FAILURES] - n_failures
                offset = self._compute_offset(sweeps.failed_displacements)
                self.target.last_failure[:] = state.position + offset
            state.position[:] += self._compute_offset(sweeps.displacements)
            state.values[:] = evaluate_state(self.target, state.position).values
            self.target.counts[EVALUATIONS] += n_steps * len(scales) - 1  # one is counted above
        acceptance = sweeps.acceptance_sums / n_steps
        return TransitionInfo(n_steps * len(scales), sweeps.n_accepted, acceptance)

    def update_adaptation(self, state: State, info: TransitionInfo) -> None:
        """Update the step sizes and the running moments."""
        super().update_adaptation(state, info)
        offset = state.position - self.preconditioner.mean
        if self.is_dense:
            self.moments.update(whiten(self.preconditioner, offset))
        elif not self.rotate:
            self.moments.update(offset / self.preconditioner.scale)
            self.axis_scales = self.preconditioner.scale * np.sqrt(self.moments.covariance)

    def end_adaptation_window(self, draws: StateBatch, rng: np.random.Generator) -> None:
        """Set the axes to the principal axes of the running covariance."""
        if self.is_dense:
            self.reference = self.moments.build_reference(self.preconditioner)
            self._choose_axes()

    def _initialize_adaptation(self, origin: np.ndarray) -> None:
        self.preconditioner = self.reference
        # A fitted covariance gets more weight, since a few draws cannot improve on it.
        self.moments.reset(prior_weight=10 if self.is_fitted else 1)
        self._choose_axes()

    def _choose_axes(self) -> None:
        size, reference = self.posterior.size, self.reference
        if self.is_dense:
            is_full_rank = len(reference.direction_scales) == size
            self.axes = unwhiten(reference, reference.directions if is_full_rank else np.eye(size))
            self.axis_scales = np.ones(size)
        else:
            directions = reference.directions if self.rotate else np.empty((0, size))
            self.axes = unwhiten(reference, directions)
            self.axis_scales = np.concatenate([np.ones(len(self.axes)), reference.scale])
        geometric_mean = np.exp(np.mean(np.log(self.step_size.value)))
        self.step_size.value = np.full(len(self.axis_scales), geometric_mean)
        self.step_size.reset_learning_rate()

    def _get_axis_terms(self) -> AxisTerms:
        if self._cached_terms is None or self._cached_terms[0] is not self.axes:
            form = self.posterior.get_linear_form()
            rows, precision = self.axes, np.empty((0, 0))
            if form is not None:
                rows = self._project_on_axes(form.matrix_rows)
                if len(form.precision):
                    precision = self._project_on_axes(self._project_on_axes(form.precision).T)
            terms = AxisTerms(np.ascontiguousarray(rows), np.ascontiguousarray(precision))
            self._cached_terms = (self.axes, terms)
        return self._cached_terms[1]

    def _project_on_axes(self, per_coordinate: np.ndarray) -> np.ndarray:
        """Convert derivatives along the coordinates (one per row) to derivatives along the axes."""
        projected = self.axes @ per_coordinate
        return projected if self.is_dense else np.concatenate([projected, per_coordinate])

    def _compute_offset(self, displacements: np.ndarray) -> np.ndarray:
        n_axes = len(self.axes)
        offset = displacements[:n_axes] @ self.axes
        return offset if self.is_dense else offset + displacements[n_axes:]
