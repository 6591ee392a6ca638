"""Preconditioned Crank-Nicolson (pCN): gradient-free MCMC about a Gaussian reference.

Target: a density π(x). The reference q = N(m, SS') is the prior or a fit to the posterior, and
w = S⁻¹(x - m) are its whitened coordinates.
Proposal: w' = sqrt(1 - β²) w + β ξ with ξ ~ N(0, I), which is reversible with respect to q.
Acceptance: min(1, [π(x') / q(x')] / [π(x) / q(x)]); the likelihood ratio if q is the prior.
Tail moves: if π may have heavier tails than q, some steps replace q by a Student t with 2 degrees
of freedom, along at most 12 data-informed directions or else in all coordinates. Such a step draws
the t's latent scale given w, and multiplies ξ by it. Unless β is fixed, 25% of the steps also
multiply β by U(0.1, 0.5).
Adaptation: β, to an acceptance rate of 0.3, or 0.4 with tail moves. With ``reference="auto"``,
`Transition` also refits m and S to the tuning draws.

Cotter, Roberts, Stuart and White (2013), "MCMC methods for functions", Statistical Science 28.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from pymc_inverse.gaussian.reference import Reference, unwhiten
from pymc_inverse.mcmc.adaptation.step_size import StepSize
from pymc_inverse.mcmc.kernel import DrawBlock, is_block_finished, record_draw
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
from pymc_inverse.runtime.target import (
    LOG_DENSITY,
    State,
    Target,
    compute_acceptance,
    evaluate_target,
    set_position,
)
from pymc_inverse.runtime.vectors import axpby, dot

_MAX_HEAVY_AXES = 12
_SHORT_STEP_PROBABILITY = 0.25
_TARGET_ACCEPT = 0.3
_TAIL_TARGET_ACCEPT = 0.4  # the short steps raise the mean acceptance rate
# The minimum thinning reaches `_MAX_TAIL_THIN` at this rejection rate, a moving average.
_MAX_TAIL_THIN = 24
_SATURATING_REJECTION_RATE = 0.3
_REJECTION_SMOOTHING = 0.05


class TailMoveOptions(NamedTuple):
    """The steps that let a chain enter and leave tails that the reference lacks."""

    heavy_probability: float  # of a step that preserves a Student t instead of the Gaussian
    heavy_axes: np.ndarray  # orthonormal whitened axes that have t tails; empty means all
    heavy_offsets: np.ndarray  # S applied to each of `heavy_axes`
    short_probability: float  # of a step with beta reduced by a factor of 0.1 to 0.5


@njit(cache=True, nogil=True)
def run_pcn(
    target: Target,
    reference: Reference,
    state: State,
    beta: float,
    tail_options: TailMoveOptions,
    n_steps: int,
    stream: Stream,
) -> tuple[int, float]:
    """Take pCN steps; return the number accepted and the sum of acceptance probabilities."""
    rng = to_generator(stream)
    heavy_probability, axes, axis_offsets, short_probability = tail_options
    size = len(state.position)
    white = to_white(reference, state.position)
    norm_sq = dot(white, white)
    proposal, proposed_white = np.empty(size), np.empty(size)
    n_accepted, acceptance_sum, n_done = 0, 0.0, 0
    while n_done < n_steps:
        noise, offsets = draw_noise_block(reference, n_steps - n_done, rng)  # rows of ξ and of S ξ
        n_done += len(noise)
        for k in range(len(noise)):
            step = beta
            if short_probability > 0 and rng.random() < short_probability:
                step *= 0.1 + 0.4 * rng.random()
            contraction = np.sqrt(1.0 - step**2)
            tail_log_ratio = 0.0
            if is_heavy := heavy_probability > 0 and rng.random() < heavy_probability:
                tail_log_ratio, tail_scale = _draw_tail_scale(axes, white, rng)
                if len(axes):
                    for j in range(len(axes)):
                        coefficient = (tail_scale - 1.0) * dot(axes[j], noise[k])
                        _add_scaled(noise[k], coefficient, axes[j])
                        _add_scaled(offsets[k], coefficient, axis_offsets[j])
                else:
                    step *= tail_scale
            axpby(proposed_white, contraction, white, step, noise[k])
            # x' = m + contraction (x - m) + β S ξ
            set_ellipse_point(
                proposal, reference.mean, contraction, state.position, step, offsets[k]
            )
            proposed_norm_sq = dot(proposed_white, proposed_white)
            correction = 0.5 * (proposed_norm_sq - norm_sq)  # log q(x) - log q(x')
            if is_heavy:  # only the log ratio is used, which is not random
                correction += _draw_tail_scale(axes, proposed_white, rng)[0] - tail_log_ratio
            log_density, log_likelihood = evaluate_target(target, proposal, state.gradient)
            acceptance = compute_acceptance(log_density - state.values[LOG_DENSITY] + correction)
            acceptance_sum += acceptance
            if rng.random() < acceptance:
                set_position(state, proposal, log_density, log_likelihood)
                white, proposed_white, norm_sq = proposed_white, white, proposed_norm_sq
                n_accepted += 1
    return n_accepted, acceptance_sum


@njit(cache=True, nogil=True)
def _fill_block(
    block: DrawBlock,
    target: Target,
    reference: Reference,
    state: State,
    beta: float,
    tail_options: TailMoveOptions,
    n_steps: int,
    stream: Stream,
) -> int:
    row = 0
    while not is_block_finished(block, row, stream):
        n_accepted, _ = run_pcn(target, reference, state, beta, tail_options, n_steps, stream)
        record_draw(block, row, target, state, n_accepted, 0)
        row += 1
    return row


@njit(cache=True)
def _draw_tail_scale(
    axes: np.ndarray, white: np.ndarray, rng: np.random.Generator
) -> tuple[float, float]:
    """Return log(Gaussian density / t density) at `white`, and a draw of the t's latent scale."""
    projected = axes @ white if len(axes) else white
    norm_sq, size = dot(projected, projected), len(projected)
    log_ratio = compute_energy(norm_sq, size, True) - 0.5 * norm_sq
    return log_ratio, np.sqrt(draw_tail_variance(norm_sq, size, rng))


@njit(cache=True, fastmath={"contract"})
def _add_scaled(total: np.ndarray, factor: float, x: np.ndarray) -> None:
    for i in range(len(total)):
        total[i] += factor * x[i]


class PCNTransition(ReferencePreservingTransition):
    """Runs `run_pcn`, and tunes `beta` unless it is given."""

    state_keys = ["rejection_rate"]
    can_fill_blocks = True

    def __init__(self, posterior: Posterior, policy: str | Reference, beta: float | None) -> None:
        super().__init__(posterior, policy)
        self.step_size = StepSize(
            float(beta or 1), _TARGET_ACCEPT, max_value=1.0, is_fixed=beta is not None
        )
        self._cached: tuple[Reference, TailMoveOptions] | None = None

    def _initialize_adaptation(self, origin: np.ndarray) -> None:
        super()._initialize_adaptation(origin)
        target_accept = _TARGET_ACCEPT if self.has_gaussian_tails else _TAIL_TARGET_ACCEPT
        self.step_size.target_accept = target_accept
        self.rejection_rate = 0.0

    def update_adaptation(self, state: State, info: TransitionInfo) -> None:
        """Tune beta, and raise `min_thin` with the rejection rate unless the tails are Gaussian."""
        super().update_adaptation(state, info)
        if not self.posterior.is_stochastic:  # otherwise noise causes the rejections
            self.rejection_rate += _REJECTION_SMOOTHING * (
                1 - info.acceptance - self.rejection_rate
            )
        # Large steps give a low autocorrelation in the bulk, which hides rare, long tail visits.
        fraction = min(self.rejection_rate / _SATURATING_REJECTION_RATE, 1) ** 2
        self.min_thin = 1 if self.has_gaussian_tails else round(_MAX_TAIL_THIN * fraction)

    def advance(self, state: State, n_steps: int, rng: np.random.Generator) -> TransitionInfo:
        """Take pCN steps."""
        n_accepted, acceptance_sum = run_pcn(*self._get_arguments(state, n_steps, rng))
        return TransitionInfo(n_steps, n_accepted, acceptance_sum / n_steps)

    def fill_block(
        self, block: DrawBlock, state: State, n_steps: int, rng: np.random.Generator
    ) -> int:
        """Take `n_steps` pCN steps for each row of `block`."""
        return _fill_block(block, *self._get_arguments(state, n_steps, rng))

    def get_stats(self, info: TransitionInfo) -> dict[str, Any]:
        """Return beta."""
        return {"beta": self.step_size.value}

    def _get_arguments(
        self, state: State, n_steps: int, rng: np.random.Generator
    ) -> tuple[Any, ...]:
        options = float(self.step_size.value), self._get_tail_options()
        return self.target, self.reference, state, *options, n_steps, get_stream(rng)

    def _get_tail_options(self) -> TailMoveOptions:
        if self._cached is None or self._cached[0] is not self.reference:
            size, reference = self.posterior.size, self.reference
            # The posterior departs from a Gaussian mostly along the best informed directions.
            axis_count = _MAX_HEAVY_AXES if size > _MAX_HEAVY_AXES else 0  # 0: all coordinates
            axes = reference.directions[:axis_count]
            heavy = self._get_heavy_probability(len(axes) or size)
            short = (
                0.0
                if self.has_gaussian_tails or self.step_size.is_fixed
                else _SHORT_STEP_PROBABILITY
            )
            self._cached = reference, TailMoveOptions(heavy, axes, unwhiten(reference, axes), short)
        return self._cached[1]
