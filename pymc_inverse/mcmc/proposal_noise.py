"""Gaussian noise for proposals, and the maps between points and whitened coordinates."""

import numpy as np
from numba import njit

from pymc_inverse.gaussian.reference import Reference, unwhiten, whiten
from pymc_inverse.runtime.vectors import axpby

TAIL_DEGREES = 2.0
_BLOCK_ENTRIES = 2**15


@njit(cache=True)
def compute_energy(norm_sq: float, size: int, is_heavy: bool) -> float:
    """Return the negative log density of N(0, I), or its Student t, at squared norm `norm_sq`."""
    return (
        0.5 * (TAIL_DEGREES + size) * np.log(TAIL_DEGREES + norm_sq) if is_heavy else 0.5 * norm_sq
    )


@njit(cache=True)
def draw_tail_variance(norm_sq: float, size: int, rng: np.random.Generator) -> float:
    """Draw the latent variance of a Student t (a Gaussian scale mixture) given a squared norm."""
    return (TAIL_DEGREES + norm_sq) / rng.chisquare(TAIL_DEGREES + size)


@njit(cache=True)
def draw_normal(rng: np.random.Generator, n_rows: int, size: int) -> np.ndarray:
    """Return a matrix of independent standard normal draws."""
    white = np.empty((n_rows, size))
    for row in range(n_rows):
        for i in range(size):
            white[row, i] = rng.standard_normal()
    return white


@njit(cache=True)
def draw_noise_block(
    reference: Reference, max_rows: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return white noise ξ and S ξ, as rows, for at most `max_rows` proposals.

    One matrix product for a block of proposals is several times faster than one for each.
    """
    size = len(reference.mean)
    white = draw_normal(rng, min(max_rows, 64, max(1, _BLOCK_ENTRIES // size)), size)
    return white, unwhiten(reference, white)


@njit(cache=True)
def to_white(reference: Reference, position: np.ndarray) -> np.ndarray:
    """Return the whitened coordinates of a point."""
    return whiten(reference, position - reference.mean)


@njit(cache=True)
def from_white(reference: Reference, white: np.ndarray) -> np.ndarray:
    """Return the point with these whitened coordinates."""
    position = unwhiten(reference, white)
    axpby(position, 1.0, position, 1.0, reference.mean)
    return position


@njit(cache=True, fastmath={"contract"})
def set_ellipse_point(
    out: np.ndarray, center: np.ndarray, a: float, x: np.ndarray, b: float, offset: np.ndarray
) -> None:
    """Set ``out = center + a (x - center) + b offset``."""
    for i in range(len(out)):
        out[i] = center[i] + a * (x[i] - center[i]) + b * offset[i]
