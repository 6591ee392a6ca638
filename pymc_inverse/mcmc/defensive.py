"""Defensive proposals: occasional independence steps that a chain adds to any transition.

The proposal q is the exploration's mixture, which includes a Gaussian as wide as the prior, and the
acceptance probability is min(1, π(x') q(x) / (π(x) q(x'))). These steps reach mass that exploration
underweighted or that a local kernel would not find. Nothing is adapted.
"""

import numpy as np

from pymc_inverse.gaussian.mixture import Mixture
from pymc_inverse.gaussian.reference import Reference
from pymc_inverse.mcmc.adaptation.exploration import Exploration
from pymc_inverse.mcmc.transition import Transition
from pymc_inverse.runtime.evaluation import evaluate_log_densities
from pymc_inverse.runtime.state import Stateful
from pymc_inverse.runtime.target import State
from pymc_inverse.runtime.window import NO_WINDOW, Window

# Proposals come in batches, since drawing one costs about as much as drawing many.
# The batches per stored draw and their size: by default, and with several modes or wide tails.
_SPARSE_SCHEDULE, _DENSE_SCHEDULE = (1 / 256, 48), (1 / 8, 12)
_MIN_WIDE_FRACTION = 0.02


class DefensiveProposals(Stateful):
    """Makes no proposal until it is configured."""

    state_keys = ["rate", "references", "masses", "window_indices", "window_centers"]
    state_defaults = {"batch_size": _DENSE_SCHEDULE[1]}

    def __init__(self) -> None:
        self.rate, self.batch_size = 0.0, 0
        self.references: list[Reference] = []  # the last is the mixture's defensive component
        self.masses = np.empty(0)
        self.window_indices, self.window_centers = NO_WINDOW

    def configure(self, exploration: Exploration) -> None:
        """Propose from the mixture of `exploration`, if it has a defensive Gaussian.

        A stochastic solver's mixture has none, since an accepted point is evaluated again.
        """
        references, masses, defensive = exploration.build_proposal()
        if not isinstance(defensive, Reference):
            return
        self.references, self.masses = [*references, defensive], masses
        self.window_indices, self.window_centers = exploration.window
        is_difficult = len(exploration.modes) > 1 or exploration.wide_fraction > _MIN_WIDE_FRACTION
        self.rate, self.batch_size = _DENSE_SCHEDULE if is_difficult else _SPARSE_SCHEDULE

    def advance(self, transition: Transition, state: State, rng: np.random.Generator) -> State:
        """Return the state after a batch of independence steps, if one is due."""
        is_due = self.rate and rng.random() < self.rate
        return self.propose_batch(transition, state, rng) if is_due else state

    def propose_batch(
        self, transition: Transition, state: State, rng: np.random.Generator
    ) -> State:
        """Return the state after a batch of independence steps."""
        mixture = Mixture(self.references[:-1], self.masses, self.references[-1])
        points = np.vstack([state.position, mixture.draw(rng, self.batch_size)])
        is_inside = Window(self.window_indices, self.window_centers).contains(points)
        if not is_inside[0]:  # the reverse proposal has density zero
            return state
        points = points[is_inside]
        log_weights = np.append(
            state.log_density, evaluate_log_densities(transition.target, points[1:])
        )
        log_weights -= mixture.compute_log_densities(points)
        current = 0
        for index, exponential in enumerate(rng.standard_exponential(len(points) - 1), start=1):
            if log_weights[index] + exponential > log_weights[current]:
                current = index
        return transition.build_state(points[current]) if current else state
