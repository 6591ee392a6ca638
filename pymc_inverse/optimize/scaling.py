"""Calibration of each input scale of a low-precision solver, from the response of the outputs.

A prior sd can be far above the range in which the solver is linear, and a flat prior has no sd.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from pymc_inverse.runtime.evaluation import RowEvaluator

_STEP = 0.1  # in units of the scale
_MAX_DECADES = 20
# A change above this fraction of the outputs' norm is taken to be well above their noise.
_SIGNIFICANT_CHANGE = 0.01
# A change above this multiple of that norm has rounding errors that do not apply at the point.
_EXCESSIVE_CHANGE = 10.0
# A step is not decreased below ten posterior sds, even if the outputs are zero or stationary.
_MIN_DENSITY_CHANGE = 50.0
_MAX_NONLINEARITY = 0.3  # the second difference over the central first difference


class _Response(NamedTuple):
    """The change in the outputs over one step to each side of a point."""

    has_failed: bool
    is_significant: bool
    is_excessive: bool
    is_linear: bool

    @property
    def is_too_large(self) -> bool:
        """Whether the step should be decreased."""
        return self.is_significant and (self.is_excessive or not self.is_linear)


def calibrate_scale(
    function: RowEvaluator,
    log_densities: RowEvaluator,
    point: np.ndarray,
    scale: np.ndarray,
    max_scale: np.ndarray,
) -> np.ndarray:
    """Return `scale` times powers of ten, so that each input has a resolved, linear response.

    An entry that is already suitable costs two evaluations, and each power of ten up to four.
    """
    center = function(point[None])[0]
    is_defined = np.isfinite(center)
    if not is_defined.any():
        return scale
    magnitude = np.linalg.norm(center[is_defined])

    get_log_density = cache(lambda: log_densities(point[None])[0])

    def build_neighbors(index: int, unit: float) -> np.ndarray:
        return point + np.outer([_STEP * unit, -_STEP * unit], np.arange(len(point)) == index)

    def is_within_posterior(index: int, unit: float) -> bool:
        with np.errstate(invalid="ignore"):
            changes = log_densities(build_neighbors(index, unit)) - get_log_density()
        return bool(np.all(np.abs(changes) < _MIN_DENSITY_CHANGE))

    def measure_response(index: int, unit: float) -> _Response:
        with np.errstate(invalid="ignore", over="ignore"):
            changes = (function(build_neighbors(index, unit)) - center)[:, is_defined]
            norms = np.linalg.norm(changes, axis=1)
            first, second = np.linalg.norm([changes[0] - changes[1], changes.sum(axis=0)], axis=1)
        is_finite = np.isfinite(norms)
        return _Response(
            has_failed=not is_finite.all(),
            is_significant=bool(np.all(norms[is_finite] > _SIGNIFICANT_CHANGE * magnitude)),
            is_excessive=bool(0 < _EXCESSIVE_CHANGE * magnitude < norms.min()),
            is_linear=bool(is_finite.all() and second < _MAX_NONLINEARITY * first),
        )

    calibrated = np.array(scale)
    for index, unit in enumerate(scale):
        measure = partial(measure_response, index)
        response = measure(unit)
        if response.is_too_large:
            calibrated[index] = _decrease_unit(measure, partial(is_within_posterior, index), unit)
        elif not response.is_significant:
            calibrated[index] = _increase_unit(measure, unit, max_scale[index], response.is_linear)
    return calibrated


def _decrease_unit(
    measure: Callable[[float], _Response], is_within_posterior: Callable[[float], bool], unit: float
) -> float:
    """Return the largest unit that is not too large, unless its response is lost in the noise."""
    for current in unit * 0.1 ** np.arange(_MAX_DECADES):
        if is_within_posterior(current):
            return float(current)
        response = measure(current / 10)
        if not response.is_too_large:
            return float(current / 10 if response.is_linear else current)
    return unit


def _increase_unit(
    measure: Callable[[float], _Response], unit: float, max_unit: float, is_linear: bool
) -> float:
    """Return the smallest unit with a significant response, or the largest with a linear one."""
    trials = unit * 10.0 ** np.arange(1, _MAX_DECADES)
    for trial in trials[trials < 2 * max_unit]:
        response = measure(trial)
        if response.has_failed or (is_linear and not response.is_linear):
            break
        if response.is_significant:
            return float(trial)
        if response.is_linear:
            unit, is_linear = float(trial), True
    return unit
