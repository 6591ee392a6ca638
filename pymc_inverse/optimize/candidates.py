"""Deduplication of the points at which optimizer starts have converged."""

from collections.abc import Iterator

import numpy as np
from scipy.spatial.distance import cdist

from pymc_inverse.optimize.search_space import SearchSpace

# The tolerance for differences in log density, and for squared Mahalanobis distances.
_TOLERANCE = 0.1


class Candidates:
    """Candidate modes. A point is discarded if it is connected to its nearest better candidate.

    `points` are the known modes. A point whose log density is more than `max_deficit` below the
    maximum is ignored.
    """

    def __init__(self, points: np.ndarray, log_densities: np.ndarray, max_deficit: float) -> None:
        self._points, self._log_densities, self._max_deficit = points, log_densities, max_deficit
        self._pending: list[int] = []

    def add_points(self, space: SearchSpace, points: np.ndarray, log_densities: np.ndarray) -> None:
        """Queue those `points` that are not connected to a candidate of higher density."""
        threshold = np.concatenate([self._log_densities, log_densities]).max() - self._max_deficit
        order = np.argsort(-log_densities)[: np.sum(log_densities > threshold)]
        if not len(order):
            return
        points, log_densities, first = points[order], log_densities[order], len(self._points)
        self._points = np.vstack([self._points, points])
        self._log_densities = np.concatenate([self._log_densities, log_densities])

        domain = space.domain
        scaled = domain.subtract(self._points, self._points[0]) / domain.prior.scale
        distances = cdist(scaled[first:], scaled)
        is_later = np.arange(len(scaled)) >= np.arange(first, len(scaled))[:, None]
        distances[is_later | (self._log_densities < log_densities[:, None] - _TOLERANCE)] = np.inf
        nearest, is_new = self._points[distances.argmin(axis=1)], np.isinf(distances.min(axis=1))
        shifted = domain.subtract(points, nearest) + space.reference.mean
        is_distant = domain.compute_squared_distances(space.reference, shifted) > _TOLERANCE
        rows = np.flatnonzero(is_distant & ~is_new)
        is_new[rows] = ~space.find_connected(points[rows], log_densities[rows], nearest[rows])
        self._pending += (first + np.flatnonzero(is_new)).tolist()

    def pop_pending(self, count: int) -> Iterator[tuple[np.ndarray, bool]]:
        """Yield up to `count` queued points by decreasing density, and whether each is the best."""
        self._pending.sort(key=lambda index: -self._log_densities[index])
        indices, self._pending = self._pending[:count], self._pending[count:]
        highest = self._log_densities.max()
        for index in indices:
            if self._log_densities[index] > highest - self._max_deficit:
                yield self._points[index], self._log_densities[index] == highest
