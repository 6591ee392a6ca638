"""Clustering of a population, with a Gaussian reference for the moves in each cluster."""

from collections.abc import Sequence

import numpy as np

from pymc_inverse.gaussian.mixture import GaussianMixture, get_leading_axes
from pymc_inverse.gaussian.reference import (
    Reference,
    compute_log_determinant,
    pull_back,
    unwhiten,
    whiten,
)

MAX_CLUSTERS = 8
_MIN_SIZE, _MAX_AXES = 15, 24
_BLOCK_ENTRIES = 2**14
# The fraction of the variance that a split must explain: 0.64 for a Gaussian, 0.75 for a uniform.
_MIN_SEPARATION = 0.79


def split_points(
    clusters: GaussianMixture, points: np.ndarray
) -> list[tuple[Reference, np.ndarray]]:
    """Recluster `points`; return each group's previous Gaussian and its row indices."""
    labels = clusters.compute_log_responsibilities(points).argmax(axis=0)
    queue = [(clusters.references[k], np.flatnonzero(labels == k)) for k in np.unique(labels)]
    groups: list[tuple[Reference, np.ndarray]] = []
    while queue:
        reference, rows = queue.pop(0)
        can_split = len(groups) + len(queue) + 1 < MAX_CLUSTERS and len(rows) >= 4 * _MIN_SIZE
        if can_split and (is_left := _split_cluster(reference, points[rows])) is not None:
            queue += [(reference, rows[is_left]), (reference, rows[~is_left])]
        else:
            groups.append((reference, rows))
    return groups


def _split_cluster(reference: Reference, points: np.ndarray) -> np.ndarray | None:
    """Return a mask of the points on one side of a gap, or None without a gap (Otsu 1979)."""
    centered = points - points.mean(axis=0)
    white = whiten(reference, centered) @ get_leading_axes(reference, _MAX_AXES).T
    # The line between two modes is an axis of the fourth moments (Cardoso 1989).
    _, axes = np.linalg.eigh((white.T * np.vecdot(white, white)) @ white)
    series = np.hstack([white, white @ axes, centered[:, :_MAX_AXES]])
    ordered, count = np.sort(series, axis=0), len(points)
    counts = np.arange(_MIN_SIZE, count - _MIN_SIZE)  # of the points left of each split
    between = np.cumsum(ordered, axis=0)[counts - 1] ** 2 / (counts * (count - counts))[:, None]
    explained = between / np.maximum(series.var(axis=0), 1e-300)
    row, column = np.unravel_index(explained.argmax(), explained.shape)
    is_left = series[:, column] < ordered[counts[row], column]
    has_gap = explained[row, column] > _MIN_SEPARATION and is_left.sum() >= _MIN_SIZE
    return is_left if has_gap else None


class ClusterAssignment:
    """Assigns each particle to a cluster of its half, which defines its whitened coordinates.

    The cluster is drawn by its responsibility, or by its mixture weight if `use_weights`.
    """

    def __init__(
        self,
        half_clusters: Sequence[GaussianMixture],
        points: np.ndarray,
        rng: np.random.Generator,
        use_weights: bool = False,
    ) -> None:
        # Small blocks of rows stay in the CPU cache through all passes of a transform.
        middle, step = len(points) // 2, max(32, _BLOCK_ENTRIES // points.shape[1])
        self._mixed: list[tuple[GaussianMixture, slice, np.ndarray]] = []
        self._parts: list[tuple[Reference, slice | np.ndarray]] = []
        halves = slice(0, middle), slice(middle, len(points))
        for clusters, rows in zip(half_clusters, halves, strict=True):
            if len(clusters.weights) == 1:
                starts = range(rows.start, rows.stop, step)
                blocks = [slice(i, min(i + step, rows.stop)) for i in starts]
                self._parts += [(clusters.references[0], block) for block in blocks]
                continue
            half, log_weights = points[rows], np.log(clusters.weights)
            logits = log_weights if use_weights else clusters.compute_log_responsibilities(half).T
            labels = np.argmax(logits + rng.gumbel(size=(len(half), len(clusters.weights))), axis=1)
            self._mixed.append((clusters, rows, labels))
            for k in np.unique(labels):
                members = rows.start + np.flatnonzero(labels == k)
                self._parts.append((clusters.references[k], members))

    def compute_log_correction(self, points: np.ndarray) -> np.ndarray:
        """Return the assignment's term in the log Metropolis-Hastings ratio."""
        factors = np.zeros(len(points))
        for clusters, rows, labels in self._mixed:
            log_determinants = [compute_log_determinant(r) for r in clusters.references]
            volumes = log_determinants - np.log(clusters.weights)
            terms = clusters.compute_log_responsibilities(points[rows]).T + volumes
            factors[rows] = terms[np.arange(len(labels)), labels]
        return factors

    def whiten_points(self, points: np.ndarray) -> np.ndarray:
        """Return the whitened coordinates of points."""
        white = np.empty(points.shape)
        for reference, rows in self._parts:
            white[rows] = whiten(reference, points[rows] - reference.mean)
        return white

    def unwhiten_points(self, white: np.ndarray) -> np.ndarray:
        """Return the points with these whitened coordinates."""
        points = np.empty(white.shape)
        for reference, rows in self._parts:
            points[rows] = unwhiten(reference, white[rows]) + reference.mean
        return points

    def compute_forces(self, white: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return the whitened gradient of log(target / reference)."""
        force = np.empty(white.shape)
        for reference, rows in self._parts:
            force[rows] = white[rows] + pull_back(reference, gradient[rows])
        return force
