"""One period of the periodic coordinates of a flat vector."""

from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    """One period of each periodic coordinate. Restricted to it, the density is integrable."""

    indices: np.ndarray
    centers: np.ndarray

    @classmethod
    def enclose(cls, indices: np.ndarray, points: np.ndarray) -> Window:
        """Return the window whose edges lie in the middle of the widest gap between `points`."""
        angles = np.sort(wrap_angles(points[:, indices]), axis=0)
        gaps = np.diff(angles, axis=0, append=angles[:1] + 2 * np.pi)
        edges = np.take_along_axis(angles + gaps / 2, gaps.argmax(axis=0)[None], axis=0)[0]
        return cls(indices, wrap_angles(edges - np.pi))

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Return whether each row is inside."""
        return np.asarray((np.abs(points[..., self.indices] - self.centers) <= np.pi).all(axis=-1))

    def wrap(self, points: np.ndarray) -> np.ndarray:
        """Return the equivalent rows inside the window."""
        if not len(self.indices):
            return points
        points = points.copy()
        offsets = points[..., self.indices] - self.centers
        points[..., self.indices] = self.centers + wrap_angles(offsets)
        return points


NO_WINDOW = Window(np.empty(0, dtype=np.int64), np.empty(0))


def wrap_angles(angles: np.ndarray) -> np.ndarray:
    """Return the equivalent angles in [-π, π)."""
    with np.errstate(invalid="ignore"):
        return np.asarray((angles + np.pi) % (2 * np.pi) - np.pi)
