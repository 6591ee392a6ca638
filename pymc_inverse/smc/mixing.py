"""The stopping rule for the MCMC moves of an SMC stage."""

import numpy as np

from pymc_inverse.gaussian.mixture import get_leading_axes
from pymc_inverse.gaussian.reference import Reference, whiten

_MAX_SERIES = 24
# Diffusion doubles the squared distance when the moves double. Much less indicates separate modes.
_MIN_DISTANCE_GROWTH = 1.15


class MixingMonitor:
    """Tracks the likelihood rank, the most informed directions, and a subset of coordinates.

    Mixing is complete when each one's correlation with its initial value is under
    `target_correlation`, or cannot get there in `max_moves` although the likelihood's has.
    """

    def __init__(
        self,
        reference: Reference,
        points: np.ndarray,
        log_ratio: np.ndarray,
        target_correlation: float,
        max_moves: int,
    ) -> None:
        self.reference, self.max_moves = reference, max_moves
        self.target_correlation = target_correlation
        # The inverse factor is symmetric up to `scale`, so this maps the axes to point space.
        axes = get_leading_axes(reference, _MAX_SERIES)
        self.projections = whiten(reference, axes * reference.scale) / reference.scale
        self.sorted_ratios = np.sort(log_ratio)
        self.coordinates, self.series = self._compute_statistics(points, log_ratio)
        self.variances = np.append(self.series.var(axis=0), self.coordinates.var(axis=0).mean())
        self.distances: dict[int, np.ndarray] = {}
        self.correlation = 1.0

    def has_mixed(self, points: np.ndarray, log_ratio: np.ndarray, count: int) -> bool:
        """Return whether the particles have mixed after `count` moves."""
        if count // (count & -count) > 3:  # check after 1, 2, 3, 4, 6, 8, 12, ... moves
            return False
        coordinates, series = self._compute_statistics(points, log_ratio)
        series_jumps = ((series - self.series) ** 2).mean(axis=0)
        jumps = np.append(series_jumps, ((coordinates - self.coordinates) ** 2).mean())
        variances = self.variances + np.append(series.var(axis=0), coordinates.var(axis=0).mean())
        distances = np.divide(jumps, variances, out=np.ones(len(jumps)), where=variances > 0)
        self.distances[count] = distances
        self.correlation = float(1 - distances.min())
        is_mixed = distances > 1 - self.target_correlation
        if count >= self.max_moves / 8:
            is_mixed |= distances < _MIN_DISTANCE_GROWTH * self.distances[count // 2]
            is_mixed |= is_mixed[0] & (distances * self.max_moves / count < 0.5)
        else:
            # Duplicates of a few points decorrelate well before their variance stabilizes.
            is_mixed &= variances < 2.5 * self.variances + 1e-300
        return bool(is_mixed.all() and jumps[-1] > 0)

    def _compute_statistics(
        self, points: np.ndarray, log_ratio: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return evenly spaced coordinates, and the likelihood ranks with the projections."""
        ranks = np.searchsorted(self.sorted_ratios, log_ratio)
        subset = slice(None, None, 1 + points.shape[1] // _MAX_SERIES)
        coordinates = points[:, subset] / self.reference.scale[subset]
        return coordinates, np.column_stack([ranks, points @ self.projections.T])
