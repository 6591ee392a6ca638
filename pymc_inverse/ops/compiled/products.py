"""Products with sparse matrices and with convolution kernels."""

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from pymc_inverse.ops.compiled import jit_kernel


@jit_kernel
def multiply_csr(
    vector: NDArray, data: NDArray, columns: NDArray, starts: NDArray, shape: NDArray
) -> NDArray:
    """Multiply a vector by a CSR matrix."""
    result = np.empty(shape[0])
    for row in range(len(result)):
        total = 0.0
        for entry in range(uint64(starts[row]), uint64(starts[row + 1])):
            total += data[entry] * vector[columns[entry]]
        result[row] = total
    return result


@jit_kernel
def multiply_csr_transposed(
    vector: NDArray, data: NDArray, columns: NDArray, starts: NDArray, shape: NDArray
) -> NDArray:
    """Multiply a vector by the transpose of a CSR matrix."""
    result = np.zeros(shape[1])
    for row in range(len(vector)):
        value = vector[row]
        for entry in range(uint64(starts[row]), uint64(starts[row + 1])):
            result[columns[entry]] += data[entry] * value
    return result


@jit_kernel
def correlate(image: NDArray, weights: NDArray) -> NDArray:
    """Return the cross-correlation of `image` with `weights`, in "valid" mode."""
    height, width = weights.shape
    stride = image.shape[1]
    result = np.zeros((len(image) - height + 1, stride - width + 1))
    pixels, taps = image.ravel(), weights.ravel()
    offsets = np.empty(len(taps), uint64)
    for i in range(height):
        for j in range(width):
            offsets[i * width + j] = i * stride + j
    for row in range(len(result)):
        _add_taps(result[row], pixels[row * stride :], taps, offsets)
    return result


@jit_kernel
def _add_taps(line: NDArray, pixels: NDArray, taps: NDArray, offsets: NDArray) -> None:
    # Four taps a pass: the loop is bound by its loads and stores of `line`.
    unrolled_count = len(taps) - len(taps) % 4
    for tap in range(0, unrolled_count, 4):
        a, b, c, d = taps[tap], taps[tap + 1], taps[tap + 2], taps[tap + 3]
        p, q, r, s = offsets[tap], offsets[tap + 1], offsets[tap + 2], offsets[tap + 3]
        for i in range(uint64(len(line))):
            line[i] += a * pixels[p + i] + b * pixels[q + i] + c * pixels[r + i] + d * pixels[s + i]
    for tap in range(unrolled_count, len(taps)):
        a, p = taps[tap], offsets[tap]
        for i in range(uint64(len(line))):
            line[i] += a * pixels[p + i]


@jit_kernel
def convolve_full(image: NDArray, weights: NDArray) -> NDArray:
    """Apply the transpose of `correlate`, which is the full convolution."""
    height, width = weights.shape
    padded = np.zeros((len(image) + 2 * height - 2, image.shape[1] + 2 * width - 2))
    for row in range(len(image)):
        line = padded[row + height - 1, width - 1 :]
        for column in range(image.shape[1]):
            line[column] = image[row, column]
    return correlate(padded, weights[::-1, ::-1].copy())
