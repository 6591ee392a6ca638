"""The base of transitions whose proposals leave the Gaussian reference invariant."""

import numpy as np

from pymc_inverse.mcmc.transition import Transition


class ReferencePreservingTransition(Transition):
    """A transition that preserves the reference or, in some steps, a Student t of its shape."""

    state_keys = ["reference", "step_size", "has_gaussian_tails"]

    def _initialize_adaptation(self, origin: np.ndarray) -> None:
        # No bounded likelihood gives the posterior heavier tails than a Gaussian prior has.
        is_prior = self.reference_policy == "prior"
        self.has_gaussian_tails = self.posterior.has_gaussian_prior if is_prior else self.is_exact

    def _get_heavy_probability(self, size: int) -> float:
        """Return the probability of a Student t step; for a large `size` all would be rejected."""
        if self.has_gaussian_tails or size > 64:
            return 0.0
        return 0.7 if size <= 4 else 0.5 if size <= 16 else 0.1
