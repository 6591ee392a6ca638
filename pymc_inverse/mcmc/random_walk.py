"""Random-walk Metropolis, with optional delayed rejection.

Target: a density π(x).
Proposal: x' = x + s S ξ with ξ ~ N(0, I), where SS' is the covariance of the Gaussian reference.
Acceptance: min(1, π(x') / π(x)). After a rejection, stage k proposes again with scale s_k, and its
ratio includes the probabilities of the earlier rejections along the forward and reverse paths.
Adaptation: s, to the optimal acceptance rate for Gaussians; and S (see `Transition`).

Mira (2001), "On Metropolis-Hastings algorithms with delayed rejection", Metron 59.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numba import njit

from pymc_inverse.gaussian.reference import Reference, replace_mean
from pymc_inverse.gaussian.widths import fit_coordinate_scales
from pymc_inverse.mcmc.adaptation.step_size import StepSize
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.proposal_noise import draw_noise_block
from pymc_inverse.mcmc.transition import Transition, TransitionInfo
from pymc_inverse.runtime.evaluation import evaluate_log_densities
from pymc_inverse.runtime.rng import Stream, get_stream, to_generator
from pymc_inverse.runtime.target import (
    LOG_DENSITY,
    State,
    Target,
    compute_acceptance,
    evaluate_target,
    set_position,
)
from pymc_inverse.runtime.vectors import axpby, dot


@njit(cache=True)
def run_random_walk(
    target: Target,
    reference: Reference,
    state: State,
    scales: np.ndarray,
    n_steps: int,
    stream: Stream,
) -> tuple[int, float]:
    """Take steps whose stage k proposes N(x, scales[k]² SS') if all before it were rejected.

    Returns the number of steps that moved, and the sum of the first stage's probabilities.
    """
    rng = to_generator(stream)
    size, n_stages = len(state.position), len(scales)
    proposal, difference = np.empty(size), np.empty(size)
    # Point 0 of a step is the current one, and point k is the proposal of stage k.
    path = np.zeros((n_stages + 1, size))
    log_densities = np.empty(n_stages + 1)
    distances = np.zeros((n_stages + 1, n_stages + 1))
    probabilities = np.zeros((n_stages + 1, n_stages + 1))
    noise = offsets = np.empty((0, size))
    n_accepted, acceptance_sum, noise_index = 0, 0.0, 0
    for step in range(n_steps):
        log_densities[0] = state.values[LOG_DENSITY]
        for stage in range(1, n_stages + 1):
            if noise_index == len(noise):
                noise, offsets = draw_noise_block(reference, n_steps - step, rng)
                noise_index = 0
            axpby(proposal, 1.0, state.position, scales[stage - 1], offsets[noise_index])
            log_densities[stage], log_likelihood = evaluate_target(target, proposal, state.gradient)
            if n_stages > 1:
                axpby(path[stage], scales[stage - 1], noise[noise_index], 0.0, noise[noise_index])
                for other in range(stage):
                    axpby(difference, 1.0, path[stage], -1.0, path[other])
                    distances[stage, other] = distances[other, stage] = dot(difference, difference)
            noise_index += 1
            acceptance = compute_stage_acceptance(
                stage, log_densities, distances, scales, probabilities
            )
            acceptance_sum += acceptance if stage == 1 else 0.0
            if rng.random() < acceptance:
                set_position(state, proposal, log_densities[stage], log_likelihood)
                n_accepted += 1
                break
    return n_accepted, acceptance_sum


@njit(cache=True)
def compute_stage_acceptance(
    stage: int,
    log_densities: np.ndarray,
    distances: np.ndarray,
    scales: np.ndarray,
    probabilities: np.ndarray,
) -> float:
    """Return the acceptance probability of point `stage`, given the earlier points' rejection.

    ``probabilities[a, b]`` is that probability for a chain at point a that proposes the points up
    to b in turn, in either direction. Earlier calls filled it for earlier points; this one extends
    it.
    """
    for start in range(stage - 1, -1, -1):
        log_ratio = log_densities[stage] - log_densities[start]
        for k in range(1, stage - start):
            log_reverse_rejection = np.log1p(-probabilities[stage, stage - k])
            log_ratio += log_reverse_rejection - np.log1p(-probabilities[start, start + k])
            distance_change = distances[stage, stage - k] - distances[start, start + k]
            log_ratio -= 0.5 * distance_change / scales[k - 1] ** 2
        probabilities[start, stage] = compute_acceptance(log_ratio)
        probabilities[stage, start] = compute_acceptance(-log_ratio)
    return probabilities[0, stage]


class LocalTransition(Transition):
    """A transition that proposes from the current point with the reference's covariance."""

    state_keys = ["reference", "step_size"]

    def _build_fallback_reference(self, origin: np.ndarray) -> Reference:
        log_density = partial(evaluate_log_densities, self.target)
        return fit_coordinate_scales(log_density, origin, self.posterior.prior.scale)


class RandomWalkTransition(LocalTransition):
    """Runs `run_random_walk` with the scales ``scale * stage_scales``.

    With ``policy="prior"``, the covariance of `initial_shape`, if given, replaces the prior's.
    """

    state_keys = ["stage_scales"]
    state_defaults = {"initial_shape": None}

    def __init__(
        self,
        posterior: Posterior,
        policy: str | Reference,
        scale: float | None,
        stage_scales: Sequence[float] = (1.0,),
        initial_shape: Reference | None = None,
    ) -> None:
        super().__init__(posterior, policy)
        self.initial_shape = initial_shape
        # The optimal scale and acceptance rate for Gaussians (Gelman, Roberts and Gilks 1996).
        optimal_scale = 2.38 / np.sqrt(posterior.size)
        target_accept = 0.234 + 0.206 / posterior.size
        self.step_size = StepSize(scale or optimal_scale, target_accept, is_fixed=scale is not None)
        self.stage_scales = np.array(stage_scales, dtype=float)

    @property
    def step_cost(self) -> float:
        """The maximum evaluations per step."""
        return len(self.stage_scales)

    def advance(self, state: State, n_steps: int, rng: np.random.Generator) -> TransitionInfo:
        """Take random-walk steps."""
        scales = self.step_size.value * self.stage_scales
        n_accepted, acceptance_sum = run_random_walk(
            self.target, self.reference, state, scales, n_steps, get_stream(rng)
        )
        return TransitionInfo(n_steps, n_accepted, acceptance_sum / n_steps)

    def guess_thin(self, will_tune: bool) -> float:
        """Guess the steps per stored draw: a well-scaled walk needs about three per unknown."""
        return (3 if will_tune else 10) * (self.posterior.size + 2)

    def get_stats(self, info: TransitionInfo) -> dict[str, Any]:
        """Return the scale."""
        return {"scale": self.step_size.value}

    def _build_fallback_reference(self, origin: np.ndarray) -> Reference:
        if self.initial_shape is None:
            return super()._build_fallback_reference(origin)
        return replace_mean(self.initial_shape, origin)
