"""The coordinates and the metric in which the batched optimizer takes its steps."""

from typing import NamedTuple

import numpy as np

from pymc_inverse.gaussian.reference import Reference, pull_back, unwhiten
from pymc_inverse.optimize.domain import Domain
from pymc_inverse.optimize.multistart import BatchOptimizer
from pymc_inverse.optimize.newton import Objective
from pymc_inverse.optimize.subspace import Subspace

# Two points are connected if a path between them stays within this log density of the lower one.
_MAX_BARRIER = 0.5
_CHORD_FRACTIONS = (0.5, 0.2, 0.8, 0.05, 0.35, 0.65)
_SECTION_FRACTIONS = (0.5, 0.25, 0.75, 0.1)
_SECTION_ITERATION_COUNT = 20


class SearchSpace(NamedTuple):
    """Steps are in prior sds, over the full vector or over the coordinates of `subspace`.

    Without a gradient each coordinate costs one solve, so steps are restricted to the subspace.
    """

    objective: Objective
    domain: Domain
    reference: Reference  # its covariance is the metric
    subspace: Subspace | None
    is_free: np.ndarray  # for each coordinate of a step
    offsets: np.ndarray  # the log density of a point is the mean over these rows added to it

    @property
    def solves_per_gradient(self) -> int:
        """The approximate number of solves for each row of `evaluate_derivatives`."""
        return len(self.offsets) * (1 if self.subspace is None else 1 + int(self.is_free.sum()))

    def evaluate_log_densities(self, points: np.ndarray) -> np.ndarray:
        """Return the log density of each row."""
        return self._average(self.objective.evaluate_log_densities(self._add_offsets(points)))

    def evaluate_derivatives(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density of each row, and its gradient in the coordinates of a step."""
        directions = None if self.subspace is None else self.subspace.basis[self.is_free]
        parts = self.objective.evaluate_derivatives(self._add_offsets(points), directions)
        log_densities, derivatives = map(self._average, parts)
        if self.subspace is None:
            return log_densities, derivatives * (self.domain.prior.scale * self.is_free)
        gradients = np.zeros((len(points), len(self.is_free)))
        gradients[:, self.is_free] = derivatives
        return log_densities, gradients

    def convert_steps(self, steps: np.ndarray) -> np.ndarray:
        """Convert steps to offsets of the full vector."""
        return steps @ self.subspace.basis if self.subspace else steps * self.domain.prior.scale

    def convert_offsets(self, offsets: np.ndarray) -> np.ndarray:
        """Convert offsets of the full vector to the nearest steps."""
        steps = offsets / self.domain.prior.scale
        return (steps @ self.subspace.functionals.T if self.subspace else steps) * self.is_free

    def precondition(self, gradients: np.ndarray) -> np.ndarray:
        """Multiply gradients by the reference's covariance."""
        if self.subspace is not None:
            return (gradients @ self.subspace.factor) @ self.subspace.factor.T * self.is_free
        scale = self.domain.prior.scale
        steps = unwhiten(self.reference, pull_back(self.reference, gradients / scale))
        return np.asarray(steps / scale * self.is_free)

    def start_optimizer(
        self, points: np.ndarray, normals: np.ndarray | None = None
    ) -> BatchOptimizer:
        """Return an optimizer initialized at `points`."""
        return BatchOptimizer(self.evaluate_derivatives, self.convert_steps, points, normals)

    def find_connected(
        self, points: np.ndarray, log_densities: np.ndarray, ends: np.ndarray
    ) -> np.ndarray:
        """Return whether no low-density barrier separates each point from its row of `ends`.

        The chord is tested first. A curved ridge leaves the chord but crosses every hyperplane
        normal to it, so the maxima within several such hyperplanes are tested next.
        """
        chords, thresholds = -self.domain.subtract(points, ends), log_densities - _MAX_BARRIER

        def interpolate_chords(rows: np.ndarray, fraction: float) -> np.ndarray:
            return self.domain.round_integers(points[rows] + fraction * chords[rows])

        straight = np.arange(len(points))
        for fraction in _CHORD_FRACTIONS:
            chord_values = self.evaluate_log_densities(interpolate_chords(straight, fraction))
            straight = straight[chord_values > thresholds[straight]]
        curved = np.setdiff1d(np.arange(len(points)), straight)
        for fraction in _SECTION_FRACTIONS:
            if len(curved):
                sections = interpolate_chords(curved, fraction)
                curved = curved[self._test_sections(sections, chords[curved], thresholds[curved])]
        return np.isin(np.arange(len(points)), np.concatenate([straight, curved]))

    def _test_sections(
        self, points: np.ndarray, chords: np.ndarray, thresholds: np.ndarray
    ) -> np.ndarray:
        """Return whether each point reaches its threshold by steps normal to its chord."""
        normals = self.convert_offsets(chords)
        lengths = np.linalg.norm(normals, axis=1)
        optimizer = self.start_optimizer(points, normals / np.maximum(lengths, 1e-300)[:, None])
        optimizer.set_preconditioner(self.precondition)
        has_reached = np.zeros(len(points), dtype=bool)
        for _ in range(_SECTION_ITERATION_COUNT):
            rows = optimizer.indices
            moves = self.convert_offsets(optimizer.points - points[rows])
            is_near = np.linalg.norm(moves, axis=1) <= lengths[rows]
            has_reached[rows] = is_near & (optimizer.log_densities > thresholds[rows])
            optimizer.keep_rows(is_near & ~has_reached[rows] & ~optimizer.has_converged)
            if not len(optimizer):
                break
            optimizer.take_step()
        return has_reached

    def _average(self, values: np.ndarray) -> np.ndarray:
        """Return the mean over `offsets` of values at the rows of `_add_offsets`."""
        if (count := len(self.offsets)) == 1:
            return values
        return np.asarray(values.reshape(count, len(values) // count, *values.shape[1:]).mean(0))

    def _add_offsets(self, points: np.ndarray) -> np.ndarray:
        if len(self.offsets) == 1 and not self.offsets.any():
            return points
        return (self.offsets[:, None] + points).reshape(-1, points.shape[1])
