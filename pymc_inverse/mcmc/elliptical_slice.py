"""Elliptical slice sampling: a gradient-free step with no step size and no rejection.

Target: π(x) = q(x) L(x), for the Gaussian reference q = N(m, SS').
Proposal: x' = m + (x - m) cos θ + S ξ sin θ with ξ ~ N(0, I), and θ uniform in a bracket.
Acceptance: the first x' with L(x') > u L(x), for u ~ U(0, 1); each failure shrinks the bracket.
Adaptation: m and S only (see `Transition`).

Murray, Adams and MacKay (2010), "Elliptical slice sampling", AISTATS.
"""

import numpy as np
from numba import njit

from pymc_inverse.gaussian.reference import Reference
from pymc_inverse.mcmc.adaptation.step_size import StepSize
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.proposal_noise import (
    compute_energy,
    draw_noise_block,
    draw_tail_variance,
    set_ellipse_point,
    to_white,
)
from pymc_inverse.mcmc.reference_preserving import ReferencePreservingTransition
from pymc_inverse.mcmc.transition import TransitionInfo
from pymc_inverse.runtime.rng import Stream, get_stream, to_generator
from pymc_inverse.runtime.target import LOG_DENSITY, State, Target, evaluate_target, set_position
from pymc_inverse.runtime.vectors import axpby, dot

# Only a density that is zero or noisy around the current point shrinks a bracket this often.
_MAX_SHRINKS = 100


@njit(cache=True)
def run_elliptical_slice(
    target: Target,
    reference: Reference,
    state: State,
    heavy_probability: float,
    n_steps: int,
    stream: Stream,
) -> tuple[int, int]:
    """Take slice steps; return the number that moved and the number of evaluations.

    With `heavy_probability`, a step uses a Student t as q (Nishihara, Murray and Adams 2014).
    """
    rng = to_generator(stream)
    size = len(state.position)
    white = to_white(reference, state.position)
    proposal, proposed_white = np.empty(size), np.empty(size)
    n_accepted, n_evaluations, n_done = 0, 0, 0
    while n_done < n_steps:
        noise, offsets = draw_noise_block(reference, n_steps - n_done, rng)
        n_done += len(noise)
        for k in range(len(noise)):
            norm_sq = dot(white, white)
            is_heavy = heavy_probability > 0 and rng.random() < heavy_probability
            variance = draw_tail_variance(norm_sq, size, rng) if is_heavy else 1.0
            energy = compute_energy(norm_sq, size, is_heavy)
            log_threshold = state.values[LOG_DENSITY] + energy + np.log(rng.random())
            angle = 2 * np.pi * rng.random()
            low, high = angle - 2 * np.pi, angle
            for _ in range(_MAX_SHRINKS):
                cos, sin = np.cos(angle), np.sin(angle) * np.sqrt(variance)
                axpby(proposed_white, cos, white, sin, noise[k])
                set_ellipse_point(proposal, reference.mean, cos, state.position, sin, offsets[k])
                log_density, log_likelihood = evaluate_target(target, proposal, state.gradient)
                n_evaluations += 1
                energy = compute_energy(dot(proposed_white, proposed_white), size, is_heavy)
                if log_density + energy > log_threshold:
                    set_position(state, proposal, log_density, log_likelihood)
                    white, proposed_white = proposed_white, white
                    n_accepted += 1
                    break
                low, high = (angle, high) if angle < 0 else (low, angle)
                angle = low + (high - low) * rng.random()
    return n_accepted, n_evaluations


class EllipticalSliceTransition(ReferencePreservingTransition):
    """Runs `run_elliptical_slice`, and tracks its cost."""

    state_keys = ["evaluations_per_step", "_latest_cost"]

    def __init__(self, posterior: Posterior, policy: str | Reference) -> None:
        super().__init__(posterior, policy)
        self.step_size = StepSize(1.0, 0.5, is_fixed=True)
        self.evaluations_per_step = 4.0
        self._latest_cost = 4.0

    @property
    def step_cost(self) -> float:
        """The mean evaluations per step during tuning."""
        return self.evaluations_per_step

    def advance(self, state: State, n_steps: int, rng: np.random.Generator) -> TransitionInfo:
        """Take slice steps."""
        heavy_probability = self._get_heavy_probability(self.posterior.size)
        n_accepted, n_evaluations = run_elliptical_slice(
            self.target, self.reference, state, heavy_probability, n_steps, get_stream(rng)
        )
        self._latest_cost = n_evaluations / n_steps
        return TransitionInfo(n_steps, n_accepted, n_accepted / n_steps)

    def update_adaptation(self, state: State, info: TransitionInfo) -> None:
        """Update the moving average of the evaluations per step."""
        self.evaluations_per_step += 0.05 * (self._latest_cost - self.evaluations_per_step)
