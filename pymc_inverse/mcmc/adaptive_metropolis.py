"""Adaptive Metropolis: a random walk whose covariance is estimated from the chain's own draws.

The proposal and the acceptance ratio are those of `random_walk`; with several stages this is DRAM.
Adaptation: the proposal covariance SS' is the running covariance, and the scale is tuned.

Haario, Saksman and Tamminen (2001), "An adaptive Metropolis algorithm", Bernoulli 7.
"""

from collections.abc import Sequence

import numpy as np

from pymc_inverse.gaussian.reference import Reference, whiten
from pymc_inverse.mcmc.adaptation.history import StateBatch
from pymc_inverse.mcmc.adaptation.moments import RunningMoments
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.random_walk import RandomWalkTransition
from pymc_inverse.mcmc.transition import TransitionInfo
from pymc_inverse.runtime.target import State


class AdaptiveMetropolisTransition(RandomWalkTransition):
    """A random walk whose reference is the running Gaussian, in `preconditioner`'s coordinates."""

    state_keys = ["moments", "preconditioner"]

    def __init__(
        self,
        posterior: Posterior,
        policy: str | Reference,
        scale: float | None,
        stage_scales: Sequence[float],
        initial_shape: Reference | None,
        moments: RunningMoments,
    ) -> None:
        super().__init__(posterior, policy, scale, stage_scales, initial_shape)
        self.moments = moments

    def update_adaptation(self, state: State, info: TransitionInfo) -> None:
        """Update the scale and the covariance."""
        super().update_adaptation(state, info)
        self.moments.update(whiten(self.preconditioner, state.position - self.preconditioner.mean))
        # A factorization costs as much as n updates, and the covariance changes little in n steps.
        if self.moments.count % (4 + self.posterior.size // 4) == 0:
            self.reference = self.moments.build_reference(self.preconditioner)

    def end_adaptation_window(self, draws: StateBatch, rng: np.random.Generator) -> None:
        """Let the scale adapt quickly to the changed covariance."""
        self.step_size.reset_learning_rate()

    def _initialize_adaptation(self, origin: np.ndarray) -> None:
        self.preconditioner = self.reference
        self.moments.reset()
