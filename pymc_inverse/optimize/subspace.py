"""An affine slice of the full vector, along the directions of non-quadratic log density.

Conditional on those coordinates, the rest of the vector is Gaussian. So the density on the slice
through the conditional means is proportional to their marginal, and can be explored instead.
"""

from copy import copy

import numpy as np
from scipy import linalg

from pymc_inverse.gaussian.reference import (
    Reference,
    build_reference,
    compute_log_determinant,
    pull_back,
    replace_mean,
    rescale_directions,
    unwhiten,
)


class Subspace:
    """Coordinates ``a = functionals (x - prior.mean) / prior.scale``, and the slice of a Gaussian.

    The rows of `functionals` are orthonormal, so the prior of ``a`` is about N(0, I).
    """

    def __init__(self, functionals: np.ndarray, prior: Reference, reference: Reference) -> None:
        self.functionals, self._prior, self._reference = functionals, prior, reference
        self.rank, size = functionals.shape
        self._center = self.project(reference.mean)
        # Under the reference, a = center + rotation diag(sds) axes w for a white vector w.
        factor = self._compute_factor(reference)
        rotation, sds, self._axes = linalg.svd(factor, full_matrices=False, lapack_driver="gesvd")
        self.factor, self._inverse_factor = rotation * sds, (rotation / sds).T
        self.basis = unwhiten(reference, self._inverse_factor.T @ self._axes)
        self.log_shrinkage = float(-np.log(sds).sum())
        # Adding this to the log density on the slice gives the log marginal density of a.
        log_determinant = compute_log_determinant(reference) + self.log_shrinkage
        self.log_complement_volume = log_determinant + (size - self.rank) * np.log(2 * np.pi) / 2

    def project(self, points: np.ndarray) -> np.ndarray:
        """Return the coordinates of points."""
        return np.asarray((points - self._prior.mean) / self._prior.scale @ self.functionals.T)

    def lift(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the points of the slice that have these coordinates."""
        return np.asarray(self._reference.mean + (coordinates - self._center) @ self.basis)

    def project_gaussian(self, reference: Reference) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and a square covariance factor of a Gaussian's coordinates."""
        return self.project(reference.mean), np.linalg.qr(self._compute_factor(reference).T, "r").T

    def lift_gaussian(self, mean: np.ndarray, factor: np.ndarray) -> Reference:
        """Return the Gaussian whose coordinates have this mean and covariance factor."""
        rotation, sds, _ = linalg.svd(self._inverse_factor @ factor, lapack_driver="gesvd")
        rescaled = rescale_directions(self._reference, rotation.T @ self._axes, sds)
        return replace_mean(rescaled, self.lift(mean))

    def decouple(self, count: int) -> Subspace:
        """Return a copy whose first `count` basis vectors change only their own coordinate."""
        other = copy(self)
        other.basis = np.vstack([self.functionals[:count] * self._prior.scale, self.basis[count:]])
        return other

    def complete_directions(self) -> Reference:
        """Return the same Gaussian, with `directions` extended to span the subspace."""
        reference, known = self._reference, self._reference.directions
        _, lengths, axes = linalg.svd(self._axes - (self._axes @ known.T) @ known, False)
        extra = axes[lengths > 0.1]
        scales = np.append(reference.direction_scales, np.ones(len(extra)))
        return build_reference(*reference[:3], np.vstack([known, extra]), scales)

    def draw_complement(self, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Return a random offset that changes no coordinate, and its squared whitened length."""
        white = rng.standard_normal(len(self._reference.mean))
        white -= (self._axes @ white) @ self._axes
        return unwhiten(self._reference, white), float(white @ white)

    def _compute_factor(self, reference: Reference) -> np.ndarray:
        return pull_back(reference, self.functionals * (1 / self._prior.scale))
