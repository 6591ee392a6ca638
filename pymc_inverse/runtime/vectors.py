"""Vector arithmetic for compiled code, without temporary arrays."""

import numpy as np
from numba import njit

from pymc_inverse.runtime import numba_cache  # noqa: F401


@njit(cache=True)
def copy_vector(out: np.ndarray, x: np.ndarray) -> None:
    """Set ``out[:] = x``, by a loop that compiles much faster than Numba's slice assignment."""
    for i in range(len(out)):
        out[i] = x[i]


@njit(cache=True, fastmath={"contract"})
def axpby(out: np.ndarray, a: float, x: np.ndarray, b: float, y: np.ndarray) -> None:
    """Set ``out = a x + b y``."""
    for i in range(len(out)):
        out[i] = a * x[i] + b * y[i]


@njit(cache=True, fastmath={"contract"})
def dot(x: np.ndarray, y: np.ndarray) -> float:
    """Return the inner product, summed in a fixed order so that a seed fixes the draws.

    BLAS's order depends on its threads, and the compiler's on whether the code came from the cache.
    """
    a = b = c = d = 0.0
    for i in range(len(x) // 4):
        a += x[4 * i] * y[4 * i]
        b += x[4 * i + 1] * y[4 * i + 1]
        c += x[4 * i + 2] * y[4 * i + 2]
        d += x[4 * i + 3] * y[4 * i + 3]
    for i in range(len(x) // 4 * 4, len(x)):
        a += x[i] * y[i]
    return (a + b) + (c + d)
