"""Convolution of signals and images."""

import functools
import math
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import NDArray
from pytensor.graph import Constant
from pytensor.tensor import TensorVariable
from scipy import sparse
from scipy.fft import next_fast_len

from pymc_inverse.ops.compiled import products
from pymc_inverse.ops.fourier import hartley
from pymc_inverse.ops.kernel_op import KernelOp
from pymc_inverse.ops.matrix import matvec
from pymc_inverse.ops.operands import (
    Shape,
    as_fixed,
    as_operand,
    as_real,
    flatten_core,
    get_static_shape,
    reshape_core,
)

# From the names in scipy.ndimage to those in numpy.pad.
PADDING = {
    "constant": "constant",
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
}
# The cost of convolving by FFT, in multiplications of the direct sum: fixed, and per n log2(n).
FFT_OVERHEAD = 10_000
FFT_COST = 10


class Correlate(KernelOp):
    """Cross-correlation in "valid" mode, or its transpose with respect to the image."""

    __props__ = ("operand_shapes", "transposed")
    linear_inputs: tuple[int, ...] = (0,)

    def __init__(self, operand_shapes: tuple[Shape, ...], transposed: bool = False) -> None:
        self.operand_shapes, self.transposed = operand_shapes, transposed
        sign = 1 if transposed else -1
        self.output_shape = tuple(n + sign * (k - 1) for n, k in zip(*operand_shapes, strict=True))

    @property
    def kernel(self) -> Any:
        """The Numba function that computes the output."""
        return products.convolve_full if self.transposed else products.correlate

    def vjp(self, index: int, operands: list, output: Any, cotangent: Any) -> TensorVariable:
        """Return the derivative for the image (0) or the weights (1)."""
        image, weights = operands
        image_shape, weights_shape = self.operand_shapes
        if index == 0:
            adjoint = Correlate((self.output_shape, weights_shape), not self.transposed)
            return adjoint.apply(cotangent, weights)
        if self.transposed:
            return Correlate((self.output_shape, image_shape)).apply(cotangent, image)
        return Correlate((image_shape, self.output_shape)).apply(image, cotangent)


def convolve(signal: Any, kernel: Any, *, mode: str = "constant") -> TensorVariable:
    """Convolve a signal or an image with a kernel, keeping its shape.

    The result equals that of ``scipy.ndimage.convolve`` in the same `mode`. The center of a kernel
    of length k is its entry ``k // 2``. Large kernels are applied by FFT, and a fixed kernel that
    is a column times a row in two 1-D passes.

    Parameters
    ----------
    signal : tensor_like, shape (..., n) or (..., nx, ny)
    kernel : tensor_like, shape (k,) or (kx, ky)
        Its dimensions decide between 1-D and 2-D. It may depend on unknowns.
    mode : {"constant", "reflect", "mirror", "nearest", "wrap"}
        How the signal ``a b c`` continues to the right: ``0 0``, ``c b``, ``b a``, ``c c`` or
        ``a b``.

    Returns
    -------
    TensorVariable
        With the shape of `signal`.

    Examples
    --------
    >>> convolve([0.0, 4.0, 0.0, 0.0], [0.25, 0.5, 0.25]).eval()
    array([1., 2., 1., 0.])
    """
    if mode not in PADDING:
        raise ValueError(f"`mode` must be one of {', '.join(map(repr, PADDING))}, not {mode!r}.")
    signal, kernel = as_real(signal, "`signal`"), as_real(kernel, "`kernel`")
    if kernel.ndim not in (1, 2) or 0 in kernel.type.shape:
        raise ValueError(f"`kernel` must be a vector or a matrix, not shape {kernel.type.shape}.")
    if isinstance(kernel, Constant):
        kernel = as_real(_trim_kernel(as_fixed(kernel, "`kernel`")), "`kernel`")
    shape = get_static_shape(signal, kernel.ndim, "`signal`")
    if 0 in shape:
        raise ValueError(f"`signal` is empty: it has shape {shape}.")
    taps = get_static_shape(kernel, kernel.ndim, "`kernel`")
    signal, kernel = as_operand(signal, shape, "`signal`"), as_operand(kernel, taps, "`kernel`")

    passes = _separate_kernel(kernel)
    periods = tuple(_choose_period(n, k, mode) for n, k in zip(shape, taps, strict=True))
    direct_cost = math.prod(shape) * sum(math.prod(weights.type.shape) for weights in passes)
    if direct_cost > FFT_OVERHEAD + FFT_COST * math.prod(periods) * math.log2(math.prod(periods)):
        return _convolve_by_fft(signal, kernel, periods, mode)

    paddings = [_build_padding_matrix(n, k, mode) for n, k in zip(shape, taps, strict=True)]
    image = _apply_along_axes(paddings, signal)
    image = image if len(shape) == 2 else image[..., None, :]
    for weights in passes:
        image = Correlate((image.type.shape[-2:], weights.type.shape)).apply(image, weights)
    return image if len(shape) == 2 else image.squeeze(-2)


def _convolve_by_fft(
    signal: TensorVariable, kernel: TensorVariable, periods: Shape, mode: str
) -> TensorVariable:
    """Embed the signal and the kernel periodically, and use Hartley's convolution theorem."""
    ndim = len(periods)
    embed, fold, negate, crop = [], [], [], []
    for n, k, period in zip(signal.type.shape[-ndim:], kernel.type.shape, periods, strict=True):
        crop.append(sparse.eye_array(n, period))
        positions = np.arange(n + k - 1) - (k - 1) // 2
        extended = _build_wrap_matrix(positions, period) @ _build_padding_matrix(n, k, mode)
        embed.append(crop[-1].T if mode == "wrap" else extended)
        fold.append(_build_wrap_matrix(np.arange(k) - k // 2, period) * math.sqrt(period))
        negate.append(_build_wrap_matrix(-np.arange(period), period))
    spectrum = hartley(_apply_along_axes(embed, signal), ndim)
    response = hartley(_apply_along_axes(fold, kernel), ndim)
    even = (response + _apply_along_axes(negate, response)) / 2
    product = spectrum * even + _apply_along_axes(negate, spectrum) * (response - even)
    return _apply_along_axes(crop, hartley(product, ndim))


def _choose_period(length: int, taps: int, mode: str) -> int:
    """Return a fast FFT length at which the circular convolution equals the requested one."""
    if mode == "wrap":
        return length
    return next_fast_len(length + (taps // 2 if mode == "constant" else taps - 1), real=True)


def _build_wrap_matrix(positions: NDArray, period: int) -> sparse.csc_array:
    """Return the matrix that adds each entry of a vector to its position on a circle."""
    return sparse.eye_array(period, format="csc")[:, positions % period]


def _apply_along_axes(matrices: list, tensor: TensorVariable) -> TensorVariable:
    """Apply one matrix along each of the last axes."""
    new_shape, shape = zip(*(matrix.shape for matrix in matrices), strict=True)
    joint = functools.reduce(functools.partial(sparse.kron, format="csr"), matrices)
    return reshape_core(matvec(joint, flatten_core(tensor, shape)), 1, new_shape)


def _trim_kernel(kernel: NDArray) -> NDArray:
    """Drop tails below rounding level, symmetrically from both ends of each axis."""
    significant = abs(kernel) >= np.finfo(float).eps * abs(kernel).max() / kernel.size
    margins = [
        min(indices.min(), length - 1 - indices.max())
        for indices, length in zip(np.nonzero(significant), kernel.shape, strict=True)
    ]
    return kernel[tuple(slice(margin, -margin or None) for margin in margins)]


def _build_padding_matrix(length: int, taps: int, mode: str) -> sparse.csr_array:
    """Return the matrix that pads a signal for a kernel of length `taps`."""
    widths = (taps - 1) // 2, taps // 2
    sources: NDArray = np.pad(np.arange(1, length + 1), widths, PADDING[mode])  # type: ignore[call-overload]
    return sparse.eye_array(length + 1, length, k=-1, format="csr")[sources]


def _separate_kernel(kernel: TensorVariable) -> list[TensorVariable]:
    """Return weights to correlate with in turn: a column and a row, if it is separable."""
    if not isinstance(kernel, Constant):
        matrix = pt.atleast_2d(kernel)
        return [pt.specify_shape(matrix[::-1, ::-1], matrix.type.shape)]
    weights = np.atleast_2d(kernel.data)[::-1, ::-1]
    passes = [weights]
    if min(weights.shape) > 3 and weights.any():
        i, j = np.unravel_index(abs(weights).argmax(), weights.shape)
        column, row = weights[:, [j]], weights[[i]] / weights[i, j]
        if abs(column * row - weights).max() <= 1e-15 * abs(weights[i, j]):
            passes = [row, column]
    return [pt.constant(matrix.copy(), dtype="float64") for matrix in passes]
