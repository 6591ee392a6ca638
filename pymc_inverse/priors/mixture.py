"""An FFT factor whose spectrum is positive at every length scale, random or very long.

Circulant embedding needs padding in proportion to the length scale, which a random one does not
bound. But Matérn and rational quadratic kernels are positive mixtures of Gaussians, and a Gaussian
is a product over axes. Along an axis, a narrow Gaussian embeds in a short period, and a wide one
is a positive sum of a fixed set of low-frequency waves. So the basis is fixed, and length scales
enter only through variances that are smooth and positive by construction.
"""

from dataclasses import dataclass
from functools import reduce
from math import prod

import numpy as np
import pytensor.tensor as pt
import scipy.fft
import scipy.special
from numpy.polynomial import chebyshev
from pymc.gp import cov as gp
from pytensor.tensor import TensorVariable

from pymc_inverse.ops.fourier import hartley
from pymc_inverse.priors.covariance import (
    MATERN,
    Kernel,
    evaluate_constant,
    get_length_scales,
    is_fixed,
)
from pymc_inverse.priors.factor import (
    MAX_MATRIX_SIZE,
    MAX_VECTOR_SIZE,
    TOLERANCE,
    Factor,
    apply_kronecker,
    drop_negligible_modes,
    estimate_fft_work,
    estimate_product_work,
)
from pymc_inverse.priors.points import Axis, Points

#: A Gaussian is below the tolerance beyond this many widths.
_CUTOFF_WIDTHS = 6.2
#: A Gaussian is blended from periodic modes to low-frequency waves over this ratio of widths.
_BLEND_RATIO = 1.3


@dataclass
class _Basis:
    """The modes along one axis: `period` Hartley modes, then the low-frequency waves."""

    axis: Axis
    is_single_row: bool

    def __post_init__(self) -> None:
        n, extent = len(self.axis), self.axis.extent
        self.spacing = extent / (n - 1)
        # Less padding needs more waves, which are cheap only when many rows share them.
        padding = n if self.is_single_row else min(n, int(6 * n**0.5 + n / 4))
        self.period = scipy.fft.next_fast_len(n + padding, real=True)
        self.max_width = (self.period - n + 1) * self.spacing / _CUTOFF_WIDTHS
        max_frequency = _CUTOFF_WIDTHS * _BLEND_RATIO / self.max_width
        quadrature = _build_graded_quadrature(max_frequency, extent, self.max_width)
        self.frequencies, self.weights = quadrature
        self.size = self.period + len(self.frequencies)
        self.degree = min(int(max_frequency * extent / 2) + 20, n)

    def estimate_work(self, rows: int) -> float:
        """Estimate the work of `apply`."""
        columns = len(self.axis) + len(self.frequencies)
        fft_work = estimate_fft_work(self.period, rows)
        return fft_work + estimate_product_work(columns, self.degree, rows)

    def build_variances(self, widths: TensorVariable) -> TensorVariable:
        """Return the variance of each mode (columns) for Gaussians of these widths (rows)."""
        blend = pt.clip(1 + pt.log(widths / self.max_width) / np.log(_BLEND_RATIO), 0, 1)[:, None]
        # Both weights vanish to sixth order, so their square roots are twice differentiable.
        wide, narrow = blend**6, (1 - blend) ** 6
        lags = self.spacing * np.arange(self.period)
        images = np.stack([lags, self.spacing * self.period - lags])
        wrapped = pt.exp(-0.5 * (images / widths[:, None, None]) ** 2).sum(1)
        periodic = pt.maximum(hartley(wrapped), 0) / np.sqrt(self.period)
        low_frequency = self.weights * pt.exp(-0.5 * (self.frequencies * widths[:, None]) ** 2)
        low_frequency /= low_frequency.sum(1, keepdims=True)
        return pt.concatenate([narrow * periodic, wide * low_frequency], axis=1) / (narrow + wide)

    def apply(self, amplitudes: TensorVariable) -> TensorVariable:
        """Sum the modes at the axis's points."""
        n = len(self.axis)
        field = np.sqrt(self.period) * hartley(amplitudes[..., : self.period])[..., :n]
        low_frequency = amplitudes[..., self.period :]
        unit = np.linspace(-1, 1, n)
        if self.degree == n:
            return self.axis.reorder_nodes(field + low_frequency @ self._evaluate_waves(unit))
        # On a long axis Chebyshev polynomials span the waves with far fewer terms.
        nodes = chebyshev.chebpts1(self.degree)
        coefficients = chebyshev.chebfit(nodes, self._evaluate_waves(nodes).T, self.degree - 1)
        polynomials = chebyshev.chebvander(unit, self.degree - 1)
        return self.axis.reorder_nodes(field + (low_frequency @ coefficients.T) @ polynomials.T)

    def _evaluate_waves(self, unit: np.ndarray) -> np.ndarray:
        phase = np.outer(self.frequencies, unit * self.axis.extent / 2)
        return np.cos(phase) + np.sin(phase)


def build_mixture_factor(cov: Kernel, points: Points, batch: int, budget: float) -> Factor | None:
    """Represent a Gaussian, Matérn or rational quadratic kernel on a regular grid."""
    if not points.spacings or (mixture := _expand_in_gaussians(cov)) is None:
        return None
    if sorted(cov.active_dims) != list(range(points.ndim)):
        return None
    widths, weights = mixture
    bases = [_Basis(axis, is_single_row=batch * points.size == len(axis)) for axis in points.axes]
    sizes = [basis.size for basis in bases]
    size, fixed = prod(sizes), is_fixed(cov.ls)
    work = sum(basis.estimate_work(batch * size // basis.size) for basis in bases)
    work += 0 if fixed else 10.0 * size + len(widths) * (0.2 * size + 60.0 * sum(sizes))
    max_entries = max(max(len(widths), basis.degree) * basis.size for basis in bases)
    if work >= budget or size > MAX_VECTOR_SIZE or max_entries > MAX_MATRIX_SIZE:
        return None
    scales = dict(zip(cov.active_dims, get_length_scales(cov), strict=True))
    *leading, last = (basis.build_variances(widths * scales[i]) for i, basis in enumerate(bases))
    leading_variances = reduce(_multiply_rowwise, leading, pt.as_tensor(weights[:, None]))
    variances = (leading_variances.T @ last).ravel()
    # The floor keeps the root's derivative finite where a mode has no variance.
    amplitudes = pt.sqrt(variances + 0.1 * TOLERANCE / size)
    fractions = None
    if fixed:
        amplitudes = evaluate_constant(amplitudes)
        fractions = 2**points.ndim * amplitudes**2

    def apply(white: TensorVariable) -> TensorVariable:
        return apply_kronecker(amplitudes * white, [b.apply for b in bases], sizes, points.shape)

    return drop_negligible_modes(Factor("fft", size, work, apply, fractions))


def _multiply_rowwise(left: TensorVariable, right: TensorVariable) -> TensorVariable:
    return pt.join_dims(left[:, :, None] * right[:, None, :], 1, 2)


def _expand_in_gaussians(cov: Kernel) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the widths, in units of `ls`, and weights of Gaussians that sum to the kernel."""
    if type(cov) is gp.ExpQuad:
        return np.ones(1), np.ones(1)
    if type(cov) in MATERN:
        smoothness, ls_factor = MATERN[type(cov)]
        squares, weights = _build_gamma_quadrature(smoothness)
        return ls_factor * np.sqrt(squares), weights
    is_rational = type(cov) is gp.RatQuad and is_fixed(cov.alpha)
    if is_rational and (alpha := evaluate_constant(cov.alpha)) >= 0.1:
        precisions, weights = _build_gamma_quadrature(alpha.item())
        return precisions**-0.5, weights
    return None


def _build_gamma_quadrature(shape: float) -> tuple[np.ndarray, np.ndarray]:
    """Integrate against a gamma distribution of mean 1, by the trapezoidal rule in log x."""
    low, high = np.log(scipy.special.gammaincinv(shape, [0.1 * TOLERANCE, 1 - 0.1 * TOLERANCE]))
    step = 0.45 / np.sqrt(1 + shape / 3)
    logs = np.arange(low, high + step, step)
    return np.exp(logs) / shape, scipy.special.softmax(shape * logs - np.exp(logs))


def _build_graded_quadrature(
    max_frequency: float, extent: float, max_width: float
) -> tuple[np.ndarray, np.ndarray]:
    """Integrate a Gaussian spectrum of any width against cos(frequency * lag), for lags in range.

    This is the trapezoidal rule after a change of variable. The nodes are uniform at high
    frequency, to resolve the cosine, and geometric towards zero, to resolve the spectrum. They are
    sparser there, since a very wide Gaussian is nearly constant over the extent.
    """
    breakpoints = np.array([[1e-4], [1e-3], [1e-2], [1e-1]]) / extent
    slope = (extent + max_width) / (2 * np.pi)
    dense = np.concatenate([[0], np.geomspace(1e-6 / extent, 2 * max_frequency, 500)])

    def to_index(frequencies: np.ndarray) -> np.ndarray:
        return np.arcsinh(frequencies / breakpoints).sum(0) + slope * frequencies

    def compute_density(frequencies: np.ndarray) -> np.ndarray:
        return (1 / np.hypot(frequencies, breakpoints)).sum(0) + slope

    last = np.ceil(to_index(np.array([max_frequency])).item())
    index = np.arange(-last, last + 1)
    nodes = np.sign(index) * np.interp(np.abs(index), to_index(dense), dense)
    for _ in range(3):
        nodes -= (to_index(nodes) - index) / compute_density(nodes)
    return nodes, 1 / compute_density(nodes)
