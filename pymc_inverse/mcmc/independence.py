"""The independence sampler: Metropolis-Hastings with a proposal that ignores the current point.

For a target π and a fixed proposal x' ~ q, it accepts with min(1, π(x') q(x) / (π(x) q(x'))).
Only the thinning is adapted. If q is the Gaussian reference, the step uses `pcn` with β = 1.

Tierney (1994), "Markov chains for exploring posterior distributions", Annals of Statistics 22.
"""

from typing import Protocol

import numpy as np
from numba import njit

from pymc_inverse.mcmc.adaptation.step_size import StepSize
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.transition import Transition, TransitionInfo
from pymc_inverse.runtime.rng import Stream, get_stream, to_generator
from pymc_inverse.runtime.target import (
    LOG_DENSITY,
    CompiledFunction,
    State,
    Target,
    call_function,
    compute_acceptance,
    evaluate_state,
    evaluate_target,
    set_position,
)


@njit(cache=True)
def run_independence(
    target: Target,
    state: State,
    proposals: np.ndarray,
    log_proposal: CompiledFunction,
    stream: Stream,
) -> tuple[int, float]:
    """Propose each row in turn; return the number accepted and the acceptance sum."""
    rng = to_generator(stream)
    log_q = call_function(log_proposal, state.position, state.gradient, 1.0)[0]
    n_accepted, acceptance_sum = 0, 0.0
    for k in range(len(proposals)):
        proposed_log_q = call_function(log_proposal, proposals[k], state.gradient, 1.0)[0]
        if not np.isfinite(proposed_log_q):  # a draw outside the variable's domain
            continue
        log_density, log_likelihood = evaluate_target(target, proposals[k], state.gradient)
        log_ratio = log_density - proposed_log_q - state.values[LOG_DENSITY] + log_q
        acceptance = compute_acceptance(log_ratio)
        acceptance_sum += acceptance
        if rng.random() < acceptance:
            set_position(state, proposals[k], log_density, log_likelihood)
            log_q = proposed_log_q
            n_accepted += 1
    return n_accepted, acceptance_sum


class Proposal(Protocol):
    """A distribution over the flat vector."""

    def draw(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Return independent draws as rows."""

    def get_log_density(self) -> CompiledFunction:
        """Return the compiled log density."""


class IndependenceTransition(Transition):
    """Runs `run_independence` on draws from `proposal`."""

    state_keys = ["reference", "step_size"]

    def __init__(self, posterior: Posterior, proposal: Proposal) -> None:
        super().__init__(posterior, "prior")
        self.proposal = proposal
        self.step_size = StepSize(1.0, 0.5, is_fixed=True)

    def start(self, position: np.ndarray, is_tuning: bool, rng: np.random.Generator) -> State:
        """Start at `position`, which must be in the proposal's support."""
        self.reference = self.posterior.prior
        state = evaluate_state(self.target, position)
        if not np.isfinite(
            call_function(self.proposal.get_log_density(), position, state.gradient, 1.0)[0]
        ):
            raise ValueError(
                "The proposal has no density at the starting point, where the posterior has. "
                "An independence proposal must cover the whole posterior."
            )
        return state

    def advance(self, state: State, n_steps: int, rng: np.random.Generator) -> TransitionInfo:
        """Propose `n_steps` draws."""
        proposals = np.ascontiguousarray(self.proposal.draw(rng, n_steps), dtype=float)
        log_q, stream = self.proposal.get_log_density(), get_stream(rng)
        n_accepted, acceptance_sum = run_independence(self.target, state, proposals, log_q, stream)
        return TransitionInfo(n_steps, n_accepted, acceptance_sum / n_steps)
