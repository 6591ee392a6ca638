"""The exact Gaussian fit of a quadratic log density."""

import numpy as np

from pymc_inverse.gaussian.reference import Reference, replace_mean, unwhiten
from pymc_inverse.optimize.newton import Objective, fit_curvature

# The maximum norm of the fit's error in the whitened gradient, at a random draw.
EXACT_FIT_TOLERANCE = 1e-4


def fit_quadratic(
    objective: Objective, fit: Reference, rng: np.random.Generator, tolerance: float, max_rank: int
) -> tuple[Reference, float]:
    """Return the fitted Gaussian, and the norm of its whitened gradient error at a draw."""
    error = np.inf
    for _ in range(4):  # later iterations correct rounding errors
        fit, _ = fit_curvature(objective, fit, rng, tolerance / 4, max_rank)
        for _ in range(2):
            gradient, _ = objective.expand_quadratic(fit, fit.mean)
            fit = replace_mean(fit, fit.mean + unwhiten(fit, gradient))
        white = rng.standard_normal(len(fit.mean))
        gradient, _ = objective.expand_quadratic(fit, fit.mean + unwhiten(fit, white))
        previous, error = error, float(np.linalg.norm(gradient + white))
        if error < tolerance or error > previous / 2 or is_at_max_rank(fit, max_rank):
            break
    return fit, error


def is_at_max_rank(fit: Reference, max_rank: int) -> bool:
    """Return whether `max_rank` may have truncated the directions of `fit`."""
    return max_rank < len(fit.mean) and len(fit.direction_scales) > 0.9 * max_rank
