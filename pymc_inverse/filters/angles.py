"""Periodic coordinates of a population, shifted to the period in which they are contiguous."""

import numpy as np

from pymc_inverse.runtime.window import Window, wrap_angles

# A Gaussian with this sd, in radians, has 0.2% of its mass outside one period.
_MAX_GAUSSIAN_SD = 1.0


class DiffuseAngleError(ValueError):
    """A periodic unknown is too uncertain for a Gaussian approximation."""


def concatenate_indices(periodic: dict[str, np.ndarray]) -> np.ndarray:
    """Return the indices of all periodic variables."""
    return np.concatenate([np.empty(0, dtype=np.int64), *periodic.values()])


def find_window(indices: np.ndarray, points: np.ndarray, weights: np.ndarray | None) -> Window:
    """Return the period about the circular mean that is nearest to the arithmetic mean.

    `weights` are None if they are equal. Rows that are not finite are ignored.
    """
    angles = points[:, indices]
    is_finite = np.isfinite(angles).all(axis=1)
    weights = is_finite * (1.0 if weights is None else weights)
    angles = np.where(is_finite[:, None], angles, 0.0)
    mean = weights @ angles / (weights.sum() or 1.0)
    return Window(indices, mean + wrap_angles(np.angle(weights @ np.exp(1j * angles)) - mean))


def unwrap_angles(
    indices: np.ndarray, points: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the equivalent rows in the period about their circular mean."""
    return find_window(indices, points, weights).wrap(points) if len(indices) else points


def raise_if_diffuse(periodic: dict[str, np.ndarray], covariance_factor: np.ndarray) -> None:
    """Raise if an angle's sd is too large for a Gaussian. `periodic` has each angle's columns."""
    for name, indices in periodic.items():
        sd = np.linalg.norm(covariance_factor[:, indices], axis=0).max()
        if sd > _MAX_GAUSSIAN_SD:
            raise DiffuseAngleError(
                f"{name!r} is periodic with an sd of {sd:.2g} radians, but a Kalman or ensemble "
                f"update needs at most {_MAX_GAUSSIAN_SD:g}. Use particles: "
                "Filter(method='particle') or pmi.sample_smc."
            )
