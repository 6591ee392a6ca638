"""Fixed stationary kernels on regular grids, embedded in a periodic field and applied by FFT.

References
----------
Dietrich and Newsam (1997). Fast and exact simulation of stationary Gaussian processes through
circulant embedding of the covariance matrix. SIAM J. Sci. Comput. 18, 1088-1107.

Bachmayr, Graham, Nguyen and Scheichl (2020). Unified analysis of periodization-based sampling
methods for Matérn covariances. SIAM J. Numer. Anal. 58, 2953-2980.
"""

from math import prod

import numpy as np
import scipy.fft
import scipy.special
from pytensor.tensor import TensorVariable

from pymc_inverse.ops.fourier import hartley
from pymc_inverse.priors.covariance import (
    Kernel,
    compute_covariance_column,
    has_fixed_parameters,
    has_matrix,
    is_stationary,
)
from pymc_inverse.priors.factor import (
    MAX_VECTOR_SIZE,
    TOLERANCE,
    Factor,
    drop_negligible_modes,
    estimate_fft_work,
)
from pymc_inverse.priors.points import Points, list_grid_points

#: The maximum ratio of the padded size to the number of points.
_MAX_GROWTH = 64


def build_circulant_factor(cov: Kernel, points: Points, batch: int, budget: float) -> Factor | None:
    """Find the smallest padding whose spectrum is non-negative to the tolerance."""
    if not points.spacings or not is_stationary(cov) or has_matrix(cov):
        return None
    is_affordable = estimate_fft_work(points.size, batch) < budget
    if not is_affordable or not has_fixed_parameters(cov, points.coordinates):
        return None
    max_size = min(MAX_VECTOR_SIZE, _MAX_GROWTH * max(points.size, 1024))
    if not _has_decayed(cov, points, max_size / points.size):
        return None
    values = _evaluate_at_lags(cov, points.spacings, points.shape)
    variance = values.flat[0]
    # Beyond `max_lags` along an axis the kernel is negligible, and so is its wrap-around.
    max_lags = np.array([lags.max() for lags in np.nonzero(np.abs(values) > TOLERANCE * variance)])
    shape = np.array(points.shape)
    padding = max_lags
    while True:
        period = np.array([scipy.fft.next_fast_len(int(m), real=True) for m in shape + padding])
        size = prod(period.tolist())
        if size > max_size or estimate_fft_work(size, batch) >= budget:
            return None
        kernel = _evaluate_at_lags(cov, points.spacings, tuple(period - shape + 1))
        spectrum = scipy.fft.fftn(_periodize_kernel(kernel, max_lags, period)).real.ravel()
        if -spectrum[spectrum < 0].sum() <= TOLERANCE * variance * size:
            break
        # Axes that are short relative to the length scale need the padding most.
        edges = np.array([np.abs(kernel.take(-1, axis)).max() for axis in range(points.ndim)])
        padding = np.where(edges >= 0.1 * edges.max(), period * 5 // 4 + 1, period) - shape
    spectrum = np.maximum(spectrum, 0)
    amplitudes = np.sqrt(spectrum)

    def apply(white: TensorVariable) -> TensorVariable:
        rows = white.type.shape[:-1]
        periodic = hartley((amplitudes * white).reshape((*rows, *period.tolist())), len(period))
        field = periodic[(..., *map(slice, points.shape))]
        for position, axis in enumerate(points.axes, len(rows)):
            field = axis.reorder_nodes(field.swapaxes(position, -1)).swapaxes(position, -1)
        return field.reshape((*rows, points.size))

    fractions = 2 * spectrum / (size * variance)
    work = estimate_fft_work(size, batch)
    return drop_negligible_modes(Factor("fft", size, work, apply, fractions))


def _has_decayed(cov: Kernel, points: Points, growth: float) -> bool:
    """Return whether the kernel has decayed along each axis by the longest period allowed."""
    extents = np.diag([axis.extent for axis in points.axes])
    multiples = np.geomspace(growth / 2, growth, 50)
    lags = np.vstack([np.zeros(points.ndim), np.kron(extents, multiples[:, None])])
    values = compute_covariance_column(cov, lags, 0)
    return bool(np.abs(values[1:]).max() < 0.01 * values[0] < np.inf)


def _evaluate_at_lags(cov: Kernel, spacings: list[float], shape: tuple[int, ...]) -> np.ndarray:
    lags = list_grid_points([h * np.arange(n) for h, n in zip(spacings, shape, strict=True)])
    return compute_covariance_column(cov, lags, 0).reshape(shape)


def _periodize_kernel(kernel: np.ndarray, max_lags: np.ndarray, period: np.ndarray) -> np.ndarray:
    """Taper the kernel beyond `max_lags`, and add its mirror image one period away."""
    for axis, (max_lag, length) in enumerate(zip(max_lags, period, strict=True)):
        kernel = np.moveaxis(kernel, axis, -1)
        support = kernel.shape[-1]
        progress = np.clip((np.arange(support) - max_lag) / (support - max_lag), 0, 1)
        kernel = kernel * scipy.special.betainc(5, 5, 1 - progress)
        wrapped = np.zeros((*kernel.shape[:-1], length))
        wrapped[..., :support] = kernel
        wrapped[..., length - support + 1 :] += kernel[..., :0:-1]
        kernel = np.moveaxis(wrapped, -1, axis)
    return kernel
