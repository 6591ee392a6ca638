"""The Kalman analysis in square-root form, for a Gaussian or an ensemble.

A distribution is ``mean + w @ factor`` for k standard normal coefficients w. Observations are
whitened, so that their noise is standard normal. Any leading axes are independent analyses.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

_BLOCK_ENTRIES = 2**21


class Analysis(NamedTuple):
    """The posterior of the coefficients: ``shift + (I + axes (axis_scales - 1) axes') white``."""

    shift: np.ndarray
    axes: np.ndarray
    axis_scales: np.ndarray
    inflation: np.ndarray  # the multiplier of the forecast's covariance factor
    log_likelihood: np.ndarray  # without the noise's normalizing constant

    @property
    def degrees_of_freedom(self) -> float:
        """The number of directions that the observations determine, for a single analysis."""
        return float(np.sum(1 - self.axis_scales**2))

    def apply(self, factor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the change of the mean, and the updated covariance factor."""
        factor = self.inflation[..., None] * factor
        change = self.axes @ ((self.axis_scales - 1)[..., None] * (self.axes.mT @ factor))
        return (self.shift[..., None, :] @ factor)[..., 0, :], factor + change


def compute_analysis(
    observed: np.ndarray, innovation: np.ndarray, inflation: float | None = 1.0
) -> Analysis:
    """Condition on ``innovation = w @ observed + noise``, by one thin SVD.

    If `inflation` is None it is estimated from the ensemble's sampling error (the finite-size
    filter of Bocquet and Sakov 2012).
    """
    axes, singular, right_axes = np.linalg.svd(observed, full_matrices=False)
    projected = np.matvec(right_axes, innovation)
    remainder = innovation - np.vecmat(projected, right_axes)
    var_scale = np.full((*singular.shape[:-1], 1), (inflation or 1.0) ** 2)
    for _ in range(0 if inflation else 12):
        weights = var_scale * singular * projected / (1 + var_scale * singular**2)
        squared_norm = np.vecdot(weights, weights)[..., None]
        var_scale = np.minimum(1 + squared_norm / observed.shape[-2], 100)
    singular = np.sqrt(var_scale) * singular
    total = 1 + singular**2
    misfit = np.vecdot(remainder, remainder) + np.sum(projected**2 / total + np.log(total), axis=-1)
    shift = np.matvec(axes, singular * projected / total)
    return Analysis(shift, axes, total**-0.5, np.sqrt(var_scale), -0.5 * misfit)


def compute_local_analysis(
    factor: np.ndarray,
    observed: np.ndarray,
    innovation: np.ndarray,
    taper: sparse.csr_array,
    inflation: float | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Update each column of `factor`, with the observations weighted by its row of `taper`.

    Returns the change of the mean, the updated factor and each column's inflation (Hunt, Kostelich
    and Szunyogh 2007).
    """
    counts = np.diff(taper.indptr)
    slots = np.arange(max(counts.max(), 1))
    columns, roots = np.append(taper.indices, 0), np.append(np.sqrt(taper.data), 0.0)
    step, parts = max(1, _BLOCK_ENTRIES // (len(slots) * len(factor))), []
    for rows in np.split(np.arange(len(counts)), range(step, len(counts), step)):
        entries = np.where(slots < counts[rows, None], taper.indptr[rows, None] + slots, -1)
        indices, weights = columns[entries], roots[entries]
        local_observed = (observed.T[indices] * weights[..., None]).mT
        analysis = compute_analysis(local_observed, innovation[indices] * weights, inflation)
        change, new = analysis.apply(factor.T[rows, :, None])
        parts.append((change[:, 0], new[..., 0], analysis.inflation[:, 0]))
    change, new, factors = map(np.concatenate, zip(*parts, strict=True))
    return change, new.T, factors


def draw_balanced_noise(
    rng: np.random.Generator, count: int, size: int, uncorrelated_with: np.ndarray | None = None
) -> np.ndarray:
    """Return normal rows with zero sample mean and, if `count` allows, unit sample covariance.

    If `count` also allows it, they have no sample correlation with `uncorrelated_with`.
    """
    noise = rng.standard_normal((count, size))
    noise -= noise.mean(axis=0)
    if count <= size + 1 or not size:
        return noise * np.sqrt(count / (count - 1))
    if uncorrelated_with is not None and count > size + uncorrelated_with.shape[1] + 1:
        anomalies = uncorrelated_with - uncorrelated_with.mean(axis=0)
        # Centering first preserves small anomalies; the constant column recenters the noise.
        noise = np.column_stack([np.ones(count), anomalies, noise])
    basis, triangle = np.linalg.qr(noise)
    return np.asarray(basis[:, -size:] * np.sign(np.diag(triangle)[-size:]) * np.sqrt(count - 1))


def compute_mean_and_factor(members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an ensemble's mean and a factor of its sample covariance."""
    mean = members.mean(axis=0)
    return mean, (members - mean) / np.sqrt(len(members) - 1)


def replace_failed_members(
    members: np.ndarray, is_valid: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return an ensemble with `members` at `is_valid`, and draws from their Gaussian elsewhere."""
    if is_valid.all():
        return members
    mean, factor = compute_mean_and_factor(members)
    ensemble = np.empty((len(is_valid), len(mean)))
    ensemble[is_valid] = members
    ensemble[~is_valid] = mean + rng.standard_normal((np.sum(~is_valid), len(members))) @ factor
    return ensemble
