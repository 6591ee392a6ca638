"""The coordinate types of a posterior's flat vector: real, integer and periodic."""

from typing import NamedTuple

import numpy as np

from pymc_inverse.gaussian.reference import Reference, build_reference, whiten
from pymc_inverse.runtime.window import wrap_angles

# An integer n is stored as a real t that rounds to n, with t - n ~ N(0, INTEGER_SD²) in that cell.
# Every integer value then has a local maximum with a Laplace fit.
INTEGER_SD = 0.2
_MAX_BLOCK_ENTRIES = 2**25


class Domain(NamedTuple):
    """The Gaussian approximation of the prior, and the indices of each coordinate type."""

    prior: Reference
    hyperparameters: np.ndarray
    integers: np.ndarray
    periodic: np.ndarray  # the density has period 2π in each

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return len(self.prior.mean)

    def split_rows(self, count: int, copy_count: int = 4) -> list[np.ndarray]:
        """Split the indices of `count` points into blocks that fit in memory `copy_count` times."""
        block_count = min(-(-count * copy_count * self.size // _MAX_BLOCK_ENTRIES), count)
        return np.array_split(np.arange(count), max(block_count, 1))

    def build_reference(self, point: np.ndarray) -> Reference:
        """Return a diagonal Gaussian at `point` with the prior sds; `INTEGER_SD` for integers."""
        scale = self.prior.scale.copy()
        scale[self.integers] = INTEGER_SD
        return build_reference(point, scale)

    def round_integers(self, points: np.ndarray) -> np.ndarray:
        """Return a copy of `points` with the integer coordinates rounded."""
        points = np.array(points, dtype=float)
        points[..., self.integers] = np.floor(points[..., self.integers] + 0.5)
        return points

    def subtract(self, points: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Return ``points - origin``, with each periodic difference in [-π, π)."""
        offsets = points - origin
        if len(self.periodic):
            offsets[..., self.periodic] = wrap_angles(offsets[..., self.periodic])
        return np.asarray(offsets)

    def compute_squared_distances(self, reference: Reference, points: np.ndarray) -> np.ndarray:
        """Return each row's squared Mahalanobis distance from the mean of `reference`."""
        white = whiten(reference, self.subtract(points, reference.mean))
        return np.asarray(np.vecdot(white, white))
