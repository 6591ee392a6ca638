"""Estimates the scales of a density from its values alone, without derivatives."""

import numpy as np

from pymc_inverse.gaussian.reference import Reference, build_reference, rescale_directions, unwhiten
from pymc_inverse.runtime.evaluation import RowEvaluator

_BLOCK_SIZE = 64


def correct_direction_scales(log_density: RowEvaluator, reference: Reference) -> Reference:
    """Correct sds for which the curvature is misleading, as at a kink, plateau or boundary."""
    steps = unwhiten(reference, reference.directions)
    factors = _search_scales(log_density, reference.mean, steps, 6.0)
    is_wrong = factors != 1
    return rescale_directions(reference, reference.directions[is_wrong], factors[is_wrong])


def fit_coordinate_scales(
    log_density: RowEvaluator, point: np.ndarray, initial_scale: np.ndarray
) -> Reference:
    """Return the diagonal Gaussian at `point` with each coordinate's conditional sd."""
    scale = initial_scale.copy()
    for start in range(0, len(point), _BLOCK_SIZE):
        steps = np.eye(min(_BLOCK_SIZE, len(point) - start), len(point), start) * initial_scale
        scale[start : start + _BLOCK_SIZE] *= _search_scales(log_density, point, steps, 2.0)
    return build_reference(point, scale)


def _search_scales(
    log_density: RowEvaluator, point: np.ndarray, steps: np.ndarray, max_ratio: float
) -> np.ndarray:
    """Return factors for `steps` over which the log density drops by 1/2, within `max_ratio`."""
    factors = np.ones(len(steps))
    low, high = np.zeros(len(steps)), np.full(len(steps), np.inf)
    peak = log_density(point[None])[0]
    pending = np.arange(len(steps))
    for _ in range(24):
        if not len(pending):
            break
        offsets = steps[pending] * factors[pending, None]
        drops = peak - np.array([log_density(point + offsets), log_density(point - offsets)])
        # If one side is outside the support, the other side gives the scale.
        curvature = np.where(np.isinf(drops).any(axis=0), drops.min(axis=0), drops.mean(axis=0))
        curvature = 2 * np.abs(curvature)
        is_wide, is_narrow = curvature > max_ratio, curvature < 1 / max_ratio
        high[pending[is_wide]] = factors[pending[is_wide]]
        low[pending[is_narrow]] = factors[pending[is_narrow]]
        pending, curvature = pending[is_wide | is_narrow], curvature[is_wide | is_narrow]
        bracketed = pending[(low[pending] > 0) & np.isfinite(high[pending])]
        factors[pending] *= np.clip(curvature, 1e-2, 1e2) ** -0.5
        factors[bracketed] = np.sqrt(low[bracketed] * high[bracketed])
        pending = pending[high[pending] > 1.5 * low[pending]]
    # No curvature: the density is improper along this line, or `point` is far from its mass.
    factors[pending[np.isinf(high[pending])]] = 1.0
    return factors
