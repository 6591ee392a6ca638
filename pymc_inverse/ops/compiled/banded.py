"""LU factorization of a banded matrix, with row scaling and partial pivoting.

The factor has one row for each column j of the matrix: the band as in LAPACK's ``gbtrf``, with
entry (i, j) at position ``lower + upper + i - j``, then the distance to the pivot row, then the
scale of row j.
"""

import numpy as np
from numpy.typing import NDArray

from pymc_inverse.ops.compiled import jit_kernel
from pymc_inverse.ops.compiled.cholesky import EPSILON


@jit_kernel
def factorize(
    values: NDArray, rows: NDArray, columns: NDArray, order: NDArray, bandwidths: NDArray
) -> NDArray:
    """Return the factor, or NaN if the matrix is singular to working precision."""
    size, lower, upper = len(order), bandwidths[0], bandwidths[1]
    diagonal = lower + upper
    band = np.zeros((size, diagonal + lower + 3))
    for entry in range(len(values)):
        band[columns[entry], diagonal + rows[entry] - columns[entry]] += values[entry]
    min_pivots = size * EPSILON * _scale_rows(band, lower, upper)

    last_column = 0
    for j in range(size):
        column = band[j, diagonal : diagonal + min(lower, size - 1 - j) + 1]
        pivot_offset, total = 0, 0.0
        for i in range(len(column)):
            total += abs(column[i])
            if abs(column[i]) > abs(column[pivot_offset]):
                pivot_offset = i
        pivot = column[pivot_offset]
        if not (abs(pivot) > min_pivots[j] and total < np.inf):
            band[:] = np.nan
            break
        band[j, -2] = pivot_offset
        column[pivot_offset] = column[0]
        column[0] = 1.0 / pivot
        for i in range(1, len(column)):
            column[i] *= column[0]
        last_column = max(last_column, min(j + upper + pivot_offset, size - 1))
        for k in range(j + 1, last_column + 1):
            target = band[k, diagonal + j - k :]
            scale = target[pivot_offset]
            target[pivot_offset] = target[0]
            target[0] = scale
            for i in range(1, len(column)):
                target[i] -= scale * column[i]
    return band.ravel()


@jit_kernel
def _scale_rows(band: NDArray, lower: int, upper: int) -> NDArray:
    """Scale each row to unit absolute sum, and return the largest entry of each column."""
    size, diagonal = len(band), lower + upper
    for j in range(size):
        for i in range(max(0, j - upper), min(size, j + lower + 1)):
            band[i, -1] += abs(band[j, diagonal + i - j])
    for i in range(size):
        band[i, -1] = 1.0 / band[i, -1]
    column_max = np.zeros(size)
    for j in range(size):
        for i in range(max(0, j - upper), min(size, j + lower + 1)):
            band[j, diagonal + i - j] *= band[i, -1]
            column_max[j] = max(column_max[j], abs(band[j, diagonal + i - j]))
    return column_max


@jit_kernel
def solve_factored(rhs: NDArray, factor: NDArray, order: NDArray, bandwidths: NDArray) -> NDArray:
    """Solve with the factor."""
    size, lower, diagonal = len(order), bandwidths[0], bandwidths[0] + bandwidths[1]
    if np.isnan(factor[0]):
        return np.full(size, np.nan)
    band, x, result = factor.reshape(size, -1), np.empty(size), np.empty(size)
    for i in range(size):
        x[i] = rhs[order[i]] * band[i, -1]
    for j in range(size):
        column, tail, pivot_offset = band[j, diagonal:], x[j:], int(band[j, -2])
        value = tail[pivot_offset]
        tail[pivot_offset] = tail[0]
        tail[0] = value
        for i in range(1, min(lower + 1, len(tail))):
            tail[i] -= value * column[i]
    for j in range(size - 1, -1, -1):
        count = min(diagonal, j)
        column, head = band[j, diagonal - count :], x[j - count :]
        value = result[order[j]] = x[j] * band[j, diagonal]
        for i in range(count):
            head[i] -= value * column[i]
    return result


@jit_kernel
def solve_factored_transposed(
    rhs: NDArray, factor: NDArray, order: NDArray, bandwidths: NDArray
) -> NDArray:
    """Solve with the transpose of the matrix, from the same factor."""
    size, lower, diagonal = len(order), bandwidths[0], bandwidths[0] + bandwidths[1]
    if np.isnan(factor[0]):
        return np.full(size, np.nan)
    band, x, result = factor.reshape(size, -1), np.empty(size), np.empty(size)
    for j in range(size):
        count = min(diagonal, j)
        column, head, total = band[j, diagonal - count :], x[j - count :], rhs[order[j]]
        for i in range(count):
            total -= head[i] * column[i]
        x[j] = total * band[j, diagonal]
    for j in range(size - 1, -1, -1):
        column, tail, pivot_offset = band[j, diagonal:], x[j:], int(band[j, -2])
        total = tail[0]
        for i in range(1, min(lower + 1, len(tail))):
            total -= tail[i] * column[i]
        tail[0] = tail[pivot_offset]
        tail[pivot_offset] = total
    for i in range(size):
        result[order[i]] = x[i] * band[i, -1]
    return result
