"""Laplace approximations whose precision is banded, in O(n) time and memory."""

import numpy as np
from numba import njit
from scipy.linalg import LinAlgError

from pymc_inverse.gaussian.eigen import Operator
from pymc_inverse.gaussian.reference import Reference, build_from_banded_precision, replace_mean
from pymc_inverse.optimize.newton import Mode, Objective, compute_resolution, maximize_log_density

_MAX_ENTRIES = 2**26


def find_banded_mode(
    objective: Objective, diagonal: Reference, rng: np.random.Generator
) -> Mode | None:
    """Maximize from the mean of `diagonal`; return None if the Hessian is not banded."""
    point, reference = diagonal.mean, diagonal
    for attempt in range(10):
        if attempt:
            point, _ = maximize_log_density(objective, reference, 1e-10)
        lower = _estimate_bands(objective.expand_quadratic(diagonal, point)[1], len(point), rng)
        if lower is None and not attempt:  # finite differences are inaccurate near a cusp
            continue
        if lower is None:
            return None
        for k in range(len(lower)):
            lower[k, : len(point) - k] /= diagonal.scale[k:] * diagonal.scale[: len(point) - k]
        try:
            reference = build_from_banded_precision(point, lower)
        except LinAlgError:  # indefinite Hessian: not yet near a mode
            reference = replace_mean(diagonal, point)
            continue
        gradient = objective.expand_quadratic(reference, point)[0]
        resolution = compute_resolution(objective.estimate_noise(point), len(point))
        is_stationary = gradient @ gradient < 1e-10 + resolution**2
        if converged := bool(attempt or not resolution) and is_stationary:
            break
    else:
        converged = False
    return Mode(reference, float(objective.evaluate_log_densities(point[None])[0]), bool(converged))


def _estimate_bands(multiply: Operator, size: int, rng: np.random.Generator) -> np.ndarray | None:
    """Return ``lower[k, i] = A[i + k, i]``, from 2 * width + 1 products (column coloring)."""
    index = np.arange(size)
    columns = np.unique(np.linspace(0, size - 1, 7).astype(int))
    responses = np.abs(multiply((index == columns[:, None]).astype(float)))
    is_nonzero = responses > 1e-9 * responses.max(1, keepdims=True)
    width = int(np.abs(index - columns[:, None])[is_nonzero].max(initial=0))
    probe = rng.standard_normal(size) / np.sqrt(size)
    expected = multiply(probe[None])[0]
    while (2 * width + 1) * size <= _MAX_ENTRIES:
        color_count = min(2 * width + 1, size)
        products = multiply((index % color_count == np.arange(color_count)[:, None]).astype(float))
        lower, actual = np.zeros((width + 1, size)), np.zeros(size)
        for k in range(width + 1):
            lower[k, : size - k] = products[index[: size - k] % color_count, index[k:]]
            actual[k:] += lower[k, : size - k] * probe[: size - k]
            actual[: size - k] += lower[k, : size - k] * probe[k:] * (k > 0)
        if np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected):
            return lower
        if width == size - 1:
            break
        width = min(2 * width + 1, size - 1)  # the sampled columns underestimated the bandwidth
    return None


@njit(cache=True)
def compute_banded_variances(scale: np.ndarray, bands: np.ndarray) -> np.ndarray:
    """Return the covariance's diagonal, by the recursion of Takahashi, Fagan and Chin (1973)."""
    size, width = bands.shape
    cov = np.zeros((size, width + 1))  # cov[i, k] = covariance[i, i + k]
    for i in range(size - 1, -1, -1):
        bandwidth = min(width, size - 1 - i)
        cov[i, 0] = scale[i] ** 2
        for k in range(bandwidth, -1, -1):
            for j in range(1, bandwidth + 1):
                cov[i, k] -= bands[i, j - 1] * cov[i + min(j, k), abs(j - k)]
    return cov[:, 0].copy()
