"""Keeps a particle filter accurate along the directions that noise does not reach."""

import math
import warnings

import numpy as np

from pymc_inverse.filters.base import FilterMethod, FilterState
from pymc_inverse.filters.particle.jitter import draw_neighbors, redraw_fixed
from pymc_inverse.filters.particle.persistence import Persistence, find_persistence
from pymc_inverse.filters.particle.stratification import order_into_blocks, order_within_blocks
from pymc_inverse.filters.state_space import StateSpace
from pymc_inverse.smc.weights import Weights

# The number of particles per unit of accumulated error, unless `draws` is lower.
_PARTICLES_PER_ERROR = 500
_MIN_ERROR = 20
MAX_VALUE_COUNT = 2**24
# The fixed values are redrawn when the sum of all resampling errors has grown by this factor, or
# their variance has fallen to this fraction. Redrawing more often would erase a shape as it forms.
_REDRAW_GROWTH, _REDRAW_SHRINKAGE = 1.5, 0.5


def get_max_count(space: StateSpace) -> int:
    """Return the limit on the number of particles."""
    return MAX_VALUE_COUNT // (space.size + space.noise_size)


class PopulationControl:
    """Sets the number of particles, and redraws their fixed values, for one update."""

    def __init__(self, method: FilterMethod, state: FilterState) -> None:
        self._method = method
        stored = state.get("persistence")
        self.persistence = None if stored is None else Persistence(*stored)
        # The sum of N / ESS over the resamplings, now and at the last redraw.
        self._total_error = state.get("total_error", 0.0)
        self._error_at_redraw = state.get("error_at_redraw", 0.0)
        self._shrinkage = state.get("shrinkage", 1.0)  # of the variance, since the last redraw
        self._max_count = get_max_count(method.space)

    @property
    def has_fixed_directions(self) -> bool:
        """Whether the transition's noise misses a direction in which the particles differ."""
        return self.persistence is not None and len(self.persistence.fixed) > 0

    @property
    def min_count(self) -> int:
        """The smallest population. The errors of the first updates persist as well."""
        draws = self._method.draws
        count = _MIN_ERROR * min(draws, _PARTICLES_PER_ERROR) if self.has_fixed_directions else 0
        return max(draws, min(count, self._max_count))

    @property
    def particle_count(self) -> int:
        """The number of particles that the accumulated error requires, within the limit."""
        return max(self.min_count, min(self._required_count, self._max_count))

    def needs_resampling(self, count: int) -> bool:
        """Return whether `count` particles must be resampled regardless of their ESS."""
        return self.particle_count > 2 * count or (self.has_fixed_directions and self._needs_redraw)

    def add_resampling(self, states: np.ndarray, weights: np.ndarray) -> None:
        """Add the error of resampling `states` by normalized `weights`."""
        error = len(weights) * float(weights @ weights)
        previous_total, self._total_error = self._total_error, self._total_error + error
        # The directions are reclassified each time the total passes a power of two.
        if int(self._total_error).bit_length() > int(previous_total).bit_length():
            self.persistence = self._find_persistence(states)
        if self.persistence is None or not len(self.persistence.errors):
            return
        limit, previous_count = 4 * max(self._max_count, self._method.draws), self._required_count
        shrinkage = self.persistence.measure_shrinkage(states, weights)
        errors = self.persistence.errors * shrinkage + error
        self.persistence = self.persistence._replace(errors=errors)
        self._shrinkage *= float(shrinkage[: len(self.persistence.fixed)].min(initial=1))
        if previous_count <= limit < self._required_count:
            warnings.warn(
                f"The filter is at its limit of {self.particle_count:,} particles, so the Monte "
                "Carlo error of its fixed unknowns now grows with each update. Give them some "
                "noise in the transition, or use method='kalman' or 'ensemble'.",
                stacklevel=6,
            )

    def resample(
        self, states: np.ndarray, weights: Weights, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return equally weighted states, and the index in `states` of each one's parent."""
        self.add_resampling(states, weights.normalized)
        parents = weights.resample(rng, self.particle_count)
        resampled = states.take(parents, axis=0)
        if self.persistence is None or not (self.has_fixed_directions and self._needs_redraw):
            return resampled, parents
        effective_count = len(states) / (self._total_error - self._error_at_redraw)
        redrawn = redraw_fixed(resampled, self.persistence, max(effective_count, 2), rng)
        self._error_at_redraw, self._shrinkage = self._total_error, 1.0
        order = order_into_blocks(self.persistence.project(redrawn, self.persistence.fixed))
        redrawn, parents = redrawn[order], parents[order]
        if self._method.keeps_history:  # a path must keep its fixed values across the redraw
            match_rng = np.random.default_rng(len(parents))  # keeps `rng` independent of smooth
            rows = draw_neighbors(resampled[order], redrawn, self.persistence, match_rng)
            parents = parents[rows]
        return redrawn, parents

    def order_by_noisy_state(self, states: np.ndarray) -> np.ndarray:
        """Return indices that sort neighboring particles along the main noisy direction."""
        assert self.persistence is not None
        directions = np.vstack([self.persistence.slow, self.persistence.noisy])
        return order_within_blocks(self.persistence.project(states, directions[-1:]).sum(axis=1))

    def get_state(self) -> FilterState:
        """Return the entries for the next filter state."""
        return {
            "persistence": self.persistence,
            "total_error": self._total_error,
            "error_at_redraw": self._error_at_redraw,
            "shrinkage": self._shrinkage,
        }

    @property
    def _needs_redraw(self) -> bool:
        has_grown = self._total_error > _REDRAW_GROWTH * self._error_at_redraw
        return bool(has_grown or self._shrinkage < _REDRAW_SHRINKAGE)

    @property
    def _max_error(self) -> float:
        return 0.0 if self.persistence is None else float(self.persistence.errors.max(initial=0))

    @property
    def _required_count(self) -> int:
        return math.ceil(min(self._method.draws, _PARTICLES_PER_ERROR) * self._max_error)

    def _find_persistence(self, states: np.ndarray) -> Persistence:
        method, rng = self._method, np.random.default_rng(int(self._total_error))

        def apply_transition(rows: np.ndarray) -> np.ndarray:
            noise = rng.standard_normal((len(rows), method.space.noise_size))
            return method.apply_transition(np.hstack([rows, noise]))

        return find_persistence(states, apply_transition, self._max_error, rng)
