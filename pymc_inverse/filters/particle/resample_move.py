"""Resample-move in the prior's coordinates, with moves under all data so far (Chopin 2002)."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pymc_inverse.filters.angles import find_window
from pymc_inverse.filters.base import FilterMethod, FilterState, InputHistory
from pymc_inverse.filters.update_data import Inputs
from pymc_inverse.gaussian.mixture import GaussianMixture
from pymc_inverse.gaussian.reference import Reference
from pymc_inverse.graph.dependencies import build_gradient
from pymc_inverse.runtime.parallel import RowFunction
from pymc_inverse.runtime.window import Window
from pymc_inverse.smc.density import DensityTerms
from pymc_inverse.smc.mutation import MutationKernel
from pymc_inverse.smc.tempering import run_tempering
from pymc_inverse.smc.weights import Weights


class ResampleMove:
    """Reweights by each new observation, and tempers with MCMC moves if the ESS falls below half.

    A move evaluates every past update again, but moves become rarer as the data grow.
    """

    def __init__(self, method: FilterMethod) -> None:
        self.method, self.space = method, method.space

    def initialize(self, rng: np.random.Generator) -> FilterState:
        """Return draws from the prior."""
        z = self.method.draw_prior(rng, self.method.draws)
        is_finite = np.isfinite(z.sum(axis=1))
        z[~is_finite] = self.space.problem.prior.mean
        states = self.method.compute_initial_states(z)
        state = {"z": z, "states": states, "parents": None, "mutation_kernel": None}
        return state | {"log_weights": np.where(is_finite, 0.0, -np.inf)}

    def update(
        self, state: FilterState, history: InputHistory, rng: np.random.Generator
    ) -> tuple[FilterState, dict[str, float]]:
        """Assimilate the observation that the context holds."""
        method, z, states = self.method, state["z"], state["states"]
        if history and self.space.dynamics:
            states = method.apply_transition(states)
        previous = Weights(state["log_weights"])
        scalars, _ = method.workers(self._likelihood_function, states, 1.0, 0)
        values = DensityTerms(0 * states.sum(axis=1), scalars[1], z[:, :0])
        weights = Weights(previous.log + method.failures.mask_failures(states, values).log_ratio)
        stats = {"log_likelihood": weights.log_mean - previous.log_mean, "ess": weights.ess}
        if weights.ess > method.draws / 2:
            return state | {"states": states, "log_weights": weights.log}, stats

        updates = [*history, method.context.values]
        # Outside one period the density counts as zero, or the moves would drift across periods.
        block = self.space.problem.block
        window = find_window(block.find_indices(block.is_periodic), z, weights.normalized)
        z = window.wrap(z)

        def evaluate_density(points: np.ndarray, ancestors: object, beta: float) -> DensityTerms:
            return self._evaluate_density(points, updates, beta, window)

        kernel = self._restore_kernel(state["mutation_kernel"])
        terms = evaluate_density(z, None, 0.0)
        result = run_tempering(evaluate_density, z, previous, terms, kernel, rng)
        state = {
            "z": result.points,
            "states": self.compute_trajectory(result.points, updates, keep_all=False)[-1],
            "log_weights": result.weights.log,
            "parents": None,
            "mutation_kernel": (kernel.step_size, kernel.half_clusters),
        }
        return state, stats | {"log_likelihood": result.log_evidence}

    def compute_trajectory(
        self, z: np.ndarray, updates: Sequence[Inputs], keep_all: bool = True
    ) -> list[np.ndarray]:
        """Return the states at each update, or only at the last unless `keep_all`."""
        trajectory = [states := self.method.compute_initial_states(z)]
        for inputs in updates[1:]:
            self.method.context.set(inputs)
            states = self.method.apply_transition(states) if self.space.dynamics else states
            trajectory = [*trajectory, states] if keep_all else [states]
        return trajectory

    def _evaluate_density(
        self, z: np.ndarray, updates: Sequence[Inputs], beta: float, window: Window
    ) -> DensityTerms:
        method, width = self.method, z.shape[1] if self._has_gradient else 0
        scalars, gradients = method.workers(self._prior_function, z, 1.0, width)
        scalars[0, ~window.contains(z)] = -np.inf
        # A solver is not called where the prior density is zero.
        rows = np.flatnonzero(scalars[0] > -np.inf)
        states = method.compute_initial_states(z[rows])
        for time, inputs in enumerate(updates):
            method.context.set(inputs)
            if time and self.space.dynamics:
                states = method.apply_transition(states)
            (_, terms), term_gradients = method.workers(self._gradient_function, states, 1.0, width)
            is_last = time == len(updates) - 1
            scalars[int(is_last), rows] += terms
            gradients[rows] += beta * term_gradients if is_last else term_gradients
        return method.failures.mask_failures(z, DensityTerms(scalars[0], scalars[1], gradients))

    def _restore_kernel(self, saved: tuple[float, list[GaussianMixture]] | None) -> MutationKernel:
        kernel = MutationKernel(self.space.problem.prior)
        if saved is not None:
            kernel.step_size = saved[0]
            kernel.half_clusters = [
                GaussianMixture([Reference(*r) for r in x], w) for x, w in saved[1]
            ]
        return kernel

    @cached_property
    def _has_gradient(self) -> bool:
        space = self.space
        terms = (sum(space.problem.block.log_terms[0]), space.log_likelihood)
        return space.dynamics is None and all(build_gradient(y, space.x) is not None for y in terms)

    @cached_property
    def _prior_function(self) -> RowFunction:
        z, density = self.space.problem.block.z, sum(self.space.problem.block.log_terms[0])
        prior_gradient = build_gradient(density, z) if self._has_gradient else None
        return self.method.compile_rows(z, (density, 0.0), prior_gradient)

    @cached_property
    def _likelihood_function(self) -> RowFunction:
        return self.method.compile_rows(self.space.x, (0.0, self.space.log_likelihood))

    @cached_property
    def _gradient_function(self) -> RowFunction:
        x, likelihood = self.space.x, self.space.log_likelihood
        if not self._has_gradient:
            return self._likelihood_function
        return self.method.compile_rows(x, (0.0, likelihood), build_gradient(likelihood, x))
