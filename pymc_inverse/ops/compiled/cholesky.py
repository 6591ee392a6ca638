"""Supernodal Cholesky factorization of a sparse matrix, in its square-root-free form.

A supernode is a run of columns that share their rows, stored as a dense panel, column after
column. A column holds the reciprocal of its pivot on the diagonal and, below it, the entries of
the Schur complement at the time of its elimination. `ordering.plan_cholesky` describes the
index arrays. They are unsigned so that Numba leaves out its test for negative indices.
"""

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from pymc_inverse.ops.compiled import jit_kernel

EPSILON = float(np.finfo(np.float64).eps)
# Below this many multiplications, a call of BLAS costs more than it saves.
BLAS_THRESHOLD = 600
# Up to this panel width, gathering its rows into a dense vector costs more than it saves.
MAX_NARROW_WIDTH = 2
ONE = uint64(1)


@jit_kernel
def factorize(
    values: NDArray,
    slots: NDArray,
    order: NDArray,
    supernodes: NDArray,
    rows: NDArray,
    columns: NDArray,
    relative: NDArray,
) -> NDArray:
    """Return the factor, or NaN unless the matrix is positive definite to working precision."""
    size = len(order)
    factor = np.zeros(supernodes[-1, 2])
    for entry in range(len(values)):
        factor[slots[entry]] += values[entry]
    min_pivots = np.empty(size)
    for column in range(size):
        min_pivots[column] = size * EPSILON * abs(factor[columns[column, 0]])
    max_height = uint64(0)
    for node in range(len(supernodes) - 1):
        max_height = max(max_height, uint64(supernodes[node + 1, 1] - supernodes[node, 1]))
    work = np.empty((3, max_height * max_height))

    for node in range(len(supernodes) - 1):
        first, top, panel = supernodes[node, 0], supernodes[node, 1], supernodes[node, 2]
        width = uint64(supernodes[node + 1, 0] - first)
        height = uint64(supernodes[node + 1, 1] - top)
        for k in range(width):
            column = panel + k * height
            _update_column(factor, panel, height, k)
            pivot = factor[column + k]
            if not min_pivots[first + k] < pivot < np.inf:
                factor[:] = np.nan
                return factor
            factor[column + k] = 1.0 / pivot

        below = height - width
        if width * below * below > BLAS_THRESHOLD and width > MAX_NARROW_WIDTH:
            _multiply_panel(factor, panel, width, height, work)
            for j in range(below):
                target, start = columns[rows[top + width + j], 1], relative[top + width + j]
                for i in range(j, below):
                    factor[target + relative[start + i]] -= work[2, j * below + i]
        else:
            for j in range(below):
                target, start = columns[rows[top + width + j], 1], relative[top + width + j]
                for k in range(width):
                    column = panel + k * height
                    scale = factor[column + width + j] * factor[column + k]
                    for i in range(j, below):
                        factor[target + relative[start + i]] -= scale * factor[column + width + i]
    return factor


@jit_kernel
def _update_column(factor: NDArray, panel: int, height: int, k: int) -> None:
    """Subtract the earlier columns of a panel from its column ``k``."""
    column = panel + k * height
    j = uint64(0)
    while j + ONE < k:
        p = panel + j * height
        q = p + height
        a, b = factor[p + k] * factor[p + j], factor[q + k] * factor[q + j + ONE]
        for i in range(k, height):
            factor[column + i] -= a * factor[p + i] + b * factor[q + i]
        j += ONE + ONE
    if j < k:
        p = panel + j * height
        a = factor[p + k] * factor[p + j]
        for i in range(k, height):
            factor[column + i] -= a * factor[p + i]


@jit_kernel
def _multiply_panel(factor: NDArray, panel: int, width: int, height: int, work: NDArray) -> None:
    """Write to ``work[2]`` the dense matrix that a panel subtracts from later columns."""
    below = height - width
    for k in range(width):
        column = panel + k * height
        reciprocal = factor[column + k]
        for i in range(below):
            work[0, k * below + i] = factor[column + width + i]
            work[1, k * below + i] = factor[column + width + i] * reciprocal
    entries = work[0, : width * below].reshape(width, below)
    scaled = work[1, : width * below].reshape(width, below)
    np.dot(entries.T, scaled, work[2, : below * below].reshape(below, below))


@jit_kernel
def solve_factored(
    rhs: NDArray, factor: NDArray, order: NDArray, supernodes: NDArray, rows: NDArray
) -> NDArray:
    """Solve with the factor."""
    x, dense = np.empty(len(rhs)), np.empty(len(rhs))
    for i in range(len(rhs)):
        x[i] = rhs[order[i]]

    for node in range(len(supernodes) - 1):
        first, top, panel = supernodes[node, 0], supernodes[node, 1], supernodes[node, 2]
        width = uint64(supernodes[node + 1, 0] - first)
        height = uint64(supernodes[node + 1, 1] - top)
        if width <= MAX_NARROW_WIDTH:
            for k in range(width):
                column = panel + k * height
                scale = x[first + k] * factor[column + k]
                for i in range(k + ONE, height):
                    x[rows[top + i]] -= scale * factor[column + i]
            continue
        for i in range(height):
            dense[i] = x[rows[top + i]]
        for k in range(width):
            column = panel + k * height
            scale = dense[k] * factor[column + k]
            for i in range(k + ONE, height):
                dense[i] -= scale * factor[column + i]
        for i in range(height):
            x[rows[top + i]] = dense[i]

    for node in range(len(supernodes) - 2, -1, -1):
        first, top, panel = supernodes[node, 0], supernodes[node, 1], supernodes[node, 2]
        width = uint64(supernodes[node + 1, 0] - first)
        height = uint64(supernodes[node + 1, 1] - top)
        if width <= MAX_NARROW_WIDTH:
            for back in range(width):
                last = width - ONE - back
                column, total = panel + last * height, x[first + last]
                for i in range(last + ONE, height):
                    total -= factor[column + i] * x[rows[top + i]]
                x[first + last] = total * factor[column + last]
            continue
        for i in range(height):
            dense[i] = x[rows[top + i]]
        for back in range(width):
            last = width - ONE - back
            column, total = panel + last * height, dense[last]
            for i in range(last + ONE, height):
                total -= factor[column + i] * dense[i]
            x[first + last] = dense[last] = total * factor[column + last]

    for i in range(len(rhs)):
        dense[order[i]] = x[i]
    return dense
