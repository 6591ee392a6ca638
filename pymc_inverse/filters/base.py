"""The base class of the filtering methods, with batched evaluation of the model."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from pymc.exceptions import SamplingError
from pytensor.graph.basic import Variable

from pymc_inverse.backends.numba_batch import Backend, compile_batch
from pymc_inverse.filters.angles import concatenate_indices
from pymc_inverse.filters.state_space import StateSpace
from pymc_inverse.filters.update_data import Inputs
from pymc_inverse.model.prior_sampler import PriorSampler
from pymc_inverse.runtime.parallel import BatchExecutor, RowFunction
from pymc_inverse.smc.density import FailureCounter

# A method's distribution after an update, as arrays and numbers. It is never mutated, so a failed
# update has no effect. `storage` lists its keys.
type FilterState = dict[str, Any]
type InputHistory = Sequence[Inputs]  # of the earlier updates
# Rows of states, with their normalized weights unless those are equal.
type WeightedSample = tuple[np.ndarray, np.ndarray | None]


class MethodConfig(NamedTuple):
    """The constructor arguments that all filtering methods share."""

    space: StateSpace
    draws: int
    workers: BatchExecutor
    backend: Backend


class FilterMethod:
    """Base class of the filtering methods. `context` holds the inputs of the current update."""

    name: str
    is_exact = True  # in the limit of many draws
    keeps_history = False  # whether `smooth` will be called

    def __init__(self, config: MethodConfig) -> None:
        self.space, self.draws, self.workers, self.backend = config
        self.context = self.space.data.context
        self.draw_prior = PriorSampler(self.space.problem)
        self.failures = FailureCounter()
        self.angle_indices = concatenate_indices(self.space.periodic)

    @property
    def needs_input_history(self) -> bool:
        """Whether an update reads the inputs of all earlier ones."""
        return False

    def initialize(self, rng: np.random.Generator) -> FilterState:
        """Return the filter state of the prior."""
        raise NotImplementedError

    def update(
        self, state: FilterState, history: InputHistory, n_observed: int, rng: np.random.Generator
    ) -> tuple[FilterState, dict[str, float]]:
        """Return the next filter state, and statistics that include the ``log_likelihood``.

        `history` is empty at the first update, before which the state does not evolve.
        """
        raise NotImplementedError

    def compact_history(self, filter_states: list[FilterState]) -> None:
        """Replace entries of `filter_states` by smaller ones that are enough for `smooth`."""

    def get_weighted_sample(self, state: FilterState) -> WeightedSample:
        """Return states with the moments of `state`."""
        raise NotImplementedError

    def draw_posterior(self, state: FilterState, rng: np.random.Generator) -> np.ndarray:
        """Return equally weighted draws."""
        return self.get_weighted_sample(state)[0]

    def smooth(
        self, filter_states: Sequence[FilterState], history: InputHistory, rng: np.random.Generator
    ) -> Iterator[WeightedSample]:
        """Yield a sample of each state given all data, from the last to the first."""
        raise NotImplementedError

    def compile_rows(
        self,
        x: Variable,
        scalars: Sequence[Variable | float] = (0.0, 0.0),
        vector: Variable | None = None,
    ) -> RowFunction:
        """Compile graphs in `x` and the mutable data."""
        return compile_batch(self.backend, x, self.context, scalars, vector)

    def compute_initial_states(self, z: np.ndarray) -> np.ndarray:
        """Return the states at rows of the prior's coordinates."""
        if self.space.dynamics is None:
            return z
        return self.workers(self._initial_state_function, z, 1.0, self.space.size)[1]

    def apply_transition(self, states_and_noise: np.ndarray) -> np.ndarray:
        """Apply the transition to rows."""
        return self.workers(self._transition_function, states_and_noise, 1.0, self.space.size)[1]

    def whiten_residuals(
        self, function: RowFunction, states: np.ndarray, width: int
    ) -> tuple[float, np.ndarray]:
        """Return the log constant of a Gaussian likelihood, and each state's residuals."""
        scalars, residuals = self.workers(function, states, 1.0, width)
        if not np.isfinite(scalars[0, 0]):
            raise ValueError(
                "A noise sd is not positive, a noise covariance is not positive definite, or "
                "log-normal data are not positive."
            )
        return float(scalars[0, 0]), residuals

    def find_successful_rows(
        self, points: np.ndarray, outputs: np.ndarray, min_count: int
    ) -> np.ndarray:
        """Return which rows have finite outputs; raise if they are fewer than `min_count`."""
        is_successful = np.isfinite(outputs.sum(axis=1))
        self.failures.record_evaluations(points, ~is_successful)
        if is_successful.sum() < min_count:
            with np.printoptions(threshold=20):
                raise SamplingError(
                    f"{np.sum(~is_successful)} of {len(is_successful)} model evaluations failed "
                    f"(NaN, or an exception in fails_on), and method={self.name!r} needs "
                    f"{min_count} that do not. One was at the flat state "
                    f"{self.failures.failed_point}. A noise covariance with a negative eigenvalue "
                    "also gives NaN."
                )
        return np.asarray(is_successful)

    @cached_property
    def _initial_state_function(self) -> RowFunction:
        return self.compile_rows(self.space.problem.block.z, vector=self.space.initial_state)

    @cached_property
    def _transition_function(self) -> RowFunction:
        return self.compile_rows(self.space.transition.x, vector=self.space.transition.graphs[0])
