"""Hamiltonian Monte Carlo on a Hilbert space: HMC that integrates a Gaussian reference exactly.

Target: π(x) = q(x) L(x), for the reference q = N(m, SS'), with w = S⁻¹(x - m).
Proposal: draw a velocity v ~ N(0, I), and take leapfrog steps. Each is a half step of v along the
gradient of log L, an exact rotation of (w, v) by the step size, and another half step. Only L, the
departure from the reference, limits the step size.
Acceptance: min(1, exp(H - H')), with H = |v|² / 2 - log π(x).
Adaptation: the step size, the trajectory length, and m and S from the draws and their gradients.

Beskos, Pinski, Sanz-Serna and Stuart (2011), "Hybrid Monte Carlo on Hilbert spaces", Stochastic
Processes and their Applications 121.
"""

from typing import Any

import numpy as np
from numba import njit

from pymc_inverse.gaussian.estimation import compute_principal_axes, refit_from_scores
from pymc_inverse.gaussian.reference import Reference, pull_back, whiten
from pymc_inverse.mcmc.adaptation.history import StateBatch
from pymc_inverse.mcmc.adaptation.step_size import StepSize
from pymc_inverse.mcmc.integrators import MAX_ENERGY_ERROR, compute_force, kick_and_rotate
from pymc_inverse.mcmc.kernel import DrawBlock, is_block_finished, record_draw
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.proposal_noise import draw_normal, from_white, to_white
from pymc_inverse.mcmc.transition import Transition, TransitionInfo
from pymc_inverse.runtime.rng import Stream, get_stream, to_generator
from pymc_inverse.runtime.target import (
    LOG_DENSITY,
    State,
    Target,
    compute_acceptance,
    evaluate_target,
    set_position,
)
from pymc_inverse.runtime.vectors import axpby, copy_vector, dot

# Some trajectories use a much smaller step size, to escape regions of high curvature.
_SHORT_STEP_PROBABILITY = 0.08

# In radians. A rotation by π/2 gives an independent draw from the reference; the excess compensates
# for rejections, and for directions in which the posterior is wider than the reference.
TRAJECTORY_LENGTH = 0.58 * np.pi
MAX_LEAPFROG_STEPS = 256.0
# An acceptance rate of 0.65 is optimal for long trajectories (Beskos and others 2013). Short or
# divergent ones use a higher target, which keeps the chain from stalling in a curved tail.
_TARGET_ACCEPT, _LONG_TARGET_ACCEPT = 0.9, 0.65


@njit(cache=True, nogil=True)
def run_hilbert_hmc(
    target: Target,
    reference: Reference,
    state: State,
    step_size: float,
    leapfrog_range: tuple[float, float],
    jitter: float,
    n_steps: int,
    stream: Stream,
) -> tuple[int, float, int]:
    """Take HMC steps; return the number accepted, the acceptance sum and the divergence count.

    To avoid resonance, each trajectory multiplies `step_size` by a random factor within ``1 ±
    jitter``, and draws its number of leapfrog steps from `leapfrog_range`.
    """
    rng = to_generator(stream)
    size = len(state.position)
    white = to_white(reference, state.position)
    force = compute_force(reference, white, state.gradient)
    gradient = np.empty(size)
    n_accepted, acceptance_sum, n_divergences = 0, 0.0, 0
    for _ in range(n_steps):
        angle = step_size * (1.0 + jitter * (2.0 * rng.random() - 1.0))
        if jitter > 0 and rng.random() < _SHORT_STEP_PROBABILITY:
            angle *= 0.1 + 0.4 * rng.random()
        # With this coefficient, one leapfrog step is the Langevin proposal of Cotter et al. (2013).
        half_step = np.tan(0.5 * angle)
        velocity = draw_normal(rng, 1, size)[0]
        energy = 0.5 * dot(velocity, velocity) - state.values[LOG_DENSITY]
        new_white, new_force, position = white.copy(), force, state.position
        log_density = log_likelihood = log_ratio = -np.inf
        for _ in range(int(rng.uniform(leapfrog_range[0], leapfrog_range[1]) + rng.random())):
            kick_and_rotate(new_white, velocity, new_force, half_step, np.cos(angle), np.sin(angle))
            position = from_white(reference, new_white)
            log_density, log_likelihood = evaluate_target(target, position, gradient)
            new_force = compute_force(reference, new_white, gradient)
            axpby(velocity, 1.0, velocity, half_step, new_force)
            log_ratio = energy - 0.5 * dot(velocity, velocity) + log_density
            if not log_ratio > -MAX_ENERGY_ERROR:
                n_divergences += log_density > -np.inf  # leaving the support is not one
                break
        acceptance = compute_acceptance(log_ratio)
        acceptance_sum += acceptance
        if rng.random() < acceptance:
            set_position(state, position, log_density, log_likelihood)
            copy_vector(state.gradient, gradient)
            white, force = new_white, new_force
            n_accepted += 1
    return n_accepted, acceptance_sum, n_divergences


@njit(cache=True, nogil=True)
def _fill_block(
    block: DrawBlock,
    target: Target,
    reference: Reference,
    state: State,
    step_size: float,
    leapfrog_range: tuple[float, float],
    jitter: float,
    n_steps: int,
    stream: Stream,
) -> int:
    row = 0
    while not is_block_finished(block, row, stream):
        n_accepted, _, n_divergences = run_hilbert_hmc(
            target, reference, state, step_size, leapfrog_range, jitter, n_steps, stream
        )
        record_draw(block, row, target, state, n_accepted, n_divergences)
        row += 1
    return row


class HilbertHMCTransition(Transition):
    """Runs `run_hilbert_hmc` with trajectories of `TRAJECTORY_LENGTH`, or of `n_leapfrog_steps`."""

    state_keys = [
        *("reference", "step_size", "n_leapfrog_steps"),
        *("is_target_fixed", "max_sd_ratio", "non_gaussian_axes"),
    ]
    needs_gradient = can_fill_blocks = True

    def __init__(
        self,
        posterior: Posterior,
        policy: str | Reference,
        step_size: float | None,
        n_leapfrog_steps: int | None,
        target_accept: float | None,
    ) -> None:
        super().__init__(posterior, policy)
        # Low-dimensional non-Gaussian targets accept large steps, which then stall in the tails.
        max_value = 0.6 if posterior.size <= 16 else TRAJECTORY_LENGTH / 1.5
        rate, is_fixed = target_accept or _TARGET_ACCEPT, step_size is not None
        self.step_size = StepSize(step_size or 0.6, rate, max_value=max_value, is_fixed=is_fixed)
        self.n_leapfrog_steps = n_leapfrog_steps or 0
        self.is_target_fixed = target_accept is not None
        self.max_sd_ratio = 1.0  # the largest ratio of posterior sd to reference sd
        self.non_gaussian_axes = np.empty((0, posterior.size))  # whitened

    @property
    def step_cost(self) -> float:
        """The mean number of leapfrog steps per trajectory."""
        return sum(self._get_leapfrog_range()) / 2

    def guess_thin(self, will_tune: bool) -> float:
        """Guess the trajectories per stored draw."""
        return 1 if will_tune and not self.n_leapfrog_steps else 5

    def advance(self, state: State, n_steps: int, rng: np.random.Generator) -> TransitionInfo:
        """Take HMC steps."""
        arguments = self._get_arguments(state, n_steps, rng)
        n_accepted, acceptance_sum, n_divergences = run_hilbert_hmc(*arguments)
        acceptance = acceptance_sum / n_steps
        return TransitionInfo(n_steps, n_accepted, acceptance, n_divergences=n_divergences)

    def fill_block(
        self, block: DrawBlock, state: State, n_steps: int, rng: np.random.Generator
    ) -> int:
        """Take `n_steps` HMC steps for each row of `block`."""
        return _fill_block(block, *self._get_arguments(state, n_steps, rng))

    def get_stats(self, info: TransitionInfo) -> dict[str, Any]:
        """Return the step size, and whether a trajectory diverged."""
        return {"step_size": self.step_size.value, "diverging": info.n_divergences > 0}

    def project_informed(self, positions: np.ndarray) -> np.ndarray:
        """Return the coordinates along the informed directions and `non_gaussian_axes`."""
        white = whiten(self.reference, positions - self.reference.mean)
        return white @ np.vstack([self.reference.directions, self.non_gaussian_axes]).T

    def _get_arguments(
        self, state: State, n_steps: int, rng: np.random.Generator
    ) -> tuple[Any, ...]:
        jitter = 0.0 if self.step_size.is_fixed else 0.25
        options = float(self.step_size.value), self._get_leapfrog_range(), jitter
        return self.target, self.reference, state, *options, n_steps, get_stream(rng)

    def _get_leapfrog_range(self) -> tuple[float, float]:
        """Return the range of leapfrog counts, centered on the count for the widest direction."""
        if self.n_leapfrog_steps:
            return float(self.n_leapfrog_steps), float(self.n_leapfrog_steps)
        low = min(max(TRAJECTORY_LENGTH / float(self.step_size.value), 1.0), MAX_LEAPFROG_STEPS)
        return low, min(low * (2 * self.max_sd_ratio - 1), MAX_LEAPFROG_STEPS)

    def _tune_step_size(self, info: TransitionInfo) -> None:
        # A divergence indicates a region that the chain cannot enter, so it has an extra penalty.
        if info.n_divergences and not self.is_target_fixed:
            self.step_size.target_accept = _TARGET_ACCEPT
        self.step_size.update(info.acceptance - min(4 * info.n_divergences / info.n_proposed, 1.5))

    def _refit_reference(self, draws: StateBatch) -> Reference:
        positions, scores = draws.positions, draws.gradients
        reference = refit_from_scores(self.reference, positions, scores)
        white = whiten(reference, positions - reference.mean)
        departures, axes = compute_principal_axes(white + pull_back(reference, scores))
        self.non_gaussian_axes = axes[departures > 0.2][:6]
        sds = (white @ self.non_gaussian_axes.T).std(axis=0)
        self.max_sd_ratio = float(np.clip(sds.max(initial=1), 1, 4))
        if not self.is_target_fixed:
            is_long = self.step_cost > 20
            self.step_size.target_accept = _LONG_TARGET_ACCEPT if is_long else _TARGET_ACCEPT
        return reference
