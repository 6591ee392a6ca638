"""A Gaussian N(m, SS') stored as an operator, so that a large one needs no n-by-n matrix.

The factor is ``S = U⁻¹ diag(scale) (I + V' diag(direction_scales - 1) V)``, where U is unit upper
triangular and banded, and the rows of V are orthonormal. This covers a diagonal prior, a prior with
a low-rank update, a banded precision and a dense covariance.

The functions that apply S take one vector or a stack of row vectors, in NumPy or in Numba.
"""

from typing import NamedTuple

import numpy as np
from numba import njit
from numba.extending import register_jitable
from scipy import linalg

from pymc_inverse.runtime.state import register_tuple

MAX_DENSE_SIZE = 2048


@register_tuple
class Reference(NamedTuple):
    """The arrays of a Gaussian reference; create one with a `build_*` function of this module."""

    mean: np.ndarray
    scale: np.ndarray
    bands: np.ndarray  # bands[i, k] = U[i, i + k + 1]
    directions: np.ndarray  # V
    direction_scales: np.ndarray
    dense_factor: np.ndarray  # S' if a dense product is cheaper; otherwise empty


def build_reference(
    mean: np.ndarray,
    scale: np.ndarray,
    bands: np.ndarray | None = None,
    directions: np.ndarray | None = None,
    direction_scales: np.ndarray | None = None,
) -> Reference:
    """Assemble a reference; with only a mean and a scale it is diagonal."""
    n = len(mean)
    parts = (
        mean,
        scale,
        np.empty((n, 0)) if bands is None else bands,
        np.empty((0, n)) if directions is None else directions,
        np.empty(0) if direction_scales is None else direction_scales,
        np.empty((0, 0)),
    )
    reference = Reference(*(np.array(part, dtype=float, order="C") for part in parts))
    if 2 * len(reference.direction_scales) > n:
        return reference._replace(dense_factor=np.ascontiguousarray(unwhiten(reference, np.eye(n))))
    return reference


def build_from_factor(mean: np.ndarray, factor: np.ndarray) -> Reference:
    """Return N(mean, factor factor'), split into sds and correlations for scale invariance."""
    scale = np.linalg.norm(factor, axis=1)
    axes, direction_scales, _ = linalg.svd(factor / scale[:, None], lapack_driver="gesvd")
    return build_reference(mean, scale, None, axes.T, np.maximum(direction_scales, 1e-14))


def build_from_banded_precision(mean: np.ndarray, lower: np.ndarray) -> Reference:
    """Return the Gaussian whose precision has ``lower[k, i] = P[i + k, i]``."""
    factor = linalg.cholesky_banded(lower, lower=True)
    return build_reference(mean, 1 / factor[0], (factor[1:] / factor[0]).T)


def replace_mean(reference: Reference, mean: np.ndarray) -> Reference:
    """Return the Gaussian with the same covariance and the given `mean`."""
    return reference._replace(mean=np.array(mean, dtype=float))


def rescale_directions(
    reference: Reference, axes: np.ndarray, factors: np.ndarray, tolerance: float = 0.01
) -> Reference:
    """Multiply the sds along orthonormal whitened `axes` by `factors`.

    Directions that hardly differ from the diagonal or banded part are then dropped, while the
    Kullback-Leibler divergence that this causes stays under `tolerance`.
    """
    n = len(reference.mean)
    if not len(factors):
        return reference
    if n <= MAX_DENSE_SIZE and not reference.bands.size and _loses_precision(reference, factors):
        factor = _apply_low_rank(np.eye(n), axes, factors)
        return build_from_factor(reference.mean, unwhiten(reference, factor).T)
    if len(reference.direction_scales):
        basis = linalg.qr(np.vstack([reference.directions, axes]).T, mode="economic")[0].T
        factor = _apply_low_rank(
            _apply_low_rank(basis, axes, factors), reference.directions, reference.direction_scales
        )
        rotation, factors, _ = linalg.svd(basis @ factor.T, lapack_driver="gesvd")
        axes = rotation.T @ basis
    order = np.argsort(np.abs(np.log(factors)))
    indices = order[np.cumsum(np.log(factors[order]) ** 2) > tolerance][::-1]
    return build_reference(
        reference.mean, reference.scale, reference.bands, axes[indices], factors[indices]
    )


def _loses_precision(reference: Reference, factors: np.ndarray) -> bool:
    """Return whether ``1 + (direction_scales - 1)`` could lose most significant digits."""
    return bool(factors.min() * reference.direction_scales.min(initial=1.0) < 1e-8)


@register_jitable
def _apply_low_rank(
    x: np.ndarray, directions: np.ndarray, direction_scales: np.ndarray
) -> np.ndarray:
    if len(direction_scales) == 0:
        return x.copy()
    return x + ((x @ directions.T) * (direction_scales - 1.0)) @ directions


@register_jitable
def unwhiten(reference: Reference, white: np.ndarray) -> np.ndarray:
    """Apply S: turn whitened vectors into offsets from the mean."""
    if reference.dense_factor.size:
        return white @ reference.dense_factor
    x = _apply_low_rank(white, reference.directions, reference.direction_scales)
    _solve_base(reference.scale, reference.bands, x.reshape(-1, len(reference.scale)))
    return x


@register_jitable
def pull_back(reference: Reference, gradient: np.ndarray) -> np.ndarray:
    """Apply S': turn gradients into gradients with respect to the whitened vector."""
    if reference.dense_factor.size:
        return gradient @ reference.dense_factor.T
    x = gradient.copy()
    _solve_base_transposed(reference.scale, reference.bands, x.reshape(-1, len(reference.scale)))
    return _apply_low_rank(x, reference.directions, reference.direction_scales)


@register_jitable
def whiten(reference: Reference, offset: np.ndarray) -> np.ndarray:
    """Apply S⁻¹: turn offsets from the mean into whitened vectors."""
    x = offset.copy()
    _multiply_base(reference.scale, reference.bands, x.reshape(-1, len(reference.scale)))
    return _apply_low_rank(x, reference.directions, 1.0 / reference.direction_scales)


def compute_log_determinant(reference: Reference) -> float:
    """Return log |S|."""
    return float(np.log(reference.scale).sum() + np.log(reference.direction_scales).sum())


def compute_variances(reference: Reference) -> np.ndarray:
    """Return the diagonal of the covariance of a reference without bands."""
    return reference.scale**2 * (1 + (reference.direction_scales**2 - 1) @ reference.directions**2)


def compute_log_density(reference: Reference, points: np.ndarray) -> np.ndarray:
    """Return the normalized log density at each point."""
    white = whiten(reference, points - reference.mean)
    constant = compute_log_determinant(reference) + 0.5 * len(reference.mean) * np.log(2 * np.pi)
    return -0.5 * (white**2).sum(axis=-1) - constant


def draw_samples(reference: Reference, rng: np.random.Generator, size: int) -> np.ndarray:
    """Return `size` independent draws as rows."""
    return reference.mean + unwhiten(reference, rng.standard_normal((size, len(reference.mean))))


@njit(cache=True)
def _solve_base(scale: np.ndarray, bands: np.ndarray, rows: np.ndarray) -> None:
    n, width = bands.shape
    for row in range(len(rows)):
        x = rows[row]
        for i in range(n):
            x[i] *= scale[i]
        for i in range(n - 2 if width else -1, -1, -1):
            for k in range(min(width, n - 1 - i)):
                x[i] -= bands[i, k] * x[i + k + 1]


@njit(cache=True)
def _solve_base_transposed(scale: np.ndarray, bands: np.ndarray, rows: np.ndarray) -> None:
    n, width = bands.shape
    for row in range(len(rows)):
        x = rows[row]
        for i in range(n if width else 0):
            for k in range(min(width, n - 1 - i)):
                x[i + k + 1] -= bands[i, k] * x[i]
        for i in range(n):
            x[i] *= scale[i]


@njit(cache=True)
def _multiply_base(scale: np.ndarray, bands: np.ndarray, rows: np.ndarray) -> None:
    n, width = bands.shape
    for row in range(len(rows)):
        x = rows[row]
        for i in range(n if width else 0):
            for k in range(min(width, n - 1 - i)):
                x[i] += bands[i, k] * x[i + k + 1]
        for i in range(n):
            x[i] /= scale[i]


def compute_max_rank(size: int) -> int:
    """Return the maximum number of directions in a reference of dimension `size`."""
    return min(size, 1024, max(64, 2**25 // size))
