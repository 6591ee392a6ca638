"""The leapfrog integrator that treats the Gaussian reference's dynamics exactly."""

import numpy as np
from numba import njit

from pymc_inverse.gaussian.reference import Reference, pull_back
from pymc_inverse.runtime.vectors import axpby

MAX_ENERGY_ERROR = 1000.0


@njit(cache=True)
def compute_force(reference: Reference, white: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Return the gradient of the log of target over reference, in whitened coordinates."""
    force = pull_back(reference, gradient)
    axpby(force, 1.0, force, 1.0, white)
    return force


@njit(cache=True, fastmath={"contract"})
def kick_and_rotate(
    white: np.ndarray,
    velocity: np.ndarray,
    force: np.ndarray,
    half_step: float,
    cos: float,
    sin: float,
) -> None:
    """Add ``half_step * force`` to `velocity`, then rotate (`white`, `velocity`) in place."""
    for i in range(len(white)):
        new_velocity = velocity[i] + half_step * force[i]
        velocity[i] = cos * new_velocity - sin * white[i]
        white[i] = cos * white[i] + sin * new_velocity
