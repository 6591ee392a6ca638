"""The distance from each cell's backscatter to the cone, the surface that all winds span."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import njit

type BackscatterModel = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

# Distances are in log(sigma0 + offset), so errors are relative above -25 dB and absolute below.
SIGMA0_OFFSET = 3e-3
# The relative error of a beam besides `kp`, including calibration.
_MODEL_ERROR = 0.06
_SPEEDS = np.geomspace(0.2, 70, 235)
# Backscatter falls with speed in hurricanes, which makes a local minimum at high speeds.
_MAX_START_INDEX = int(np.searchsorted(_SPEEDS, 18.0))
_DIRECTION_COUNT = 72
_PHI_STEP = 2.0
_INCIDENCE_STEP = 0.5
# The sum over speeds stops where the squared distance exceeds its minimum by this much.
_MAX_DISTANCE_EXCESS = 12.0
# The speed prior is a mixture of Rayleigh distributions, as (weight, scale in m/s). The second
# keeps the density of storms above that of bright ice.
_SPEED_PRIOR = ((0.9, 7.0), (0.1, 20.0))
# The distance has a Student t distribution with these degrees of freedom.
_DEGREES_OF_FREEDOM = 6.0


class ConeFit(NamedTuple):
    """Each cell's fit to the backscatter model.

    Attributes
    ----------
    squared_distance : ndarray
        The smallest sum of squared standardised residuals over all winds.
    log_peak_density : ndarray
        The value of `compute_log_density` at a distance of 0.
    """

    squared_distance: np.ndarray
    log_peak_density: np.ndarray

    def compute_log_density(self, variance_scale: float = 1.0) -> np.ndarray:
        """Return the density of ``log(sigma0 + SIGMA0_OFFSET)``, with the wind integrated out.

        `variance_scale` multiplies the variance of the distance.
        """
        energy = np.log1p(self.squared_distance / (variance_scale * _DEGREES_OF_FREEDOM))
        return (
            self.log_peak_density
            - ((_DEGREES_OF_FREEDOM + 1) * energy + np.log(variance_scale)) / 2
        )


def fit_cone(
    forward: BackscatterModel,
    sigma0: np.ndarray,
    incidence: np.ndarray,
    azimuth: np.ndarray,
    kp: np.ndarray,
) -> ConeFit:
    """Fit `forward` to (cell, beam) measurements, which have NaN for a missing beam."""
    is_valid = np.isfinite(sigma0)
    min_incidence = np.nanmin(incidence)
    incidence_index = np.nan_to_num(incidence - min_incidence) / _INCIDENCE_STEP
    incidences = min_incidence + _INCIDENCE_STEP * np.arange(int(incidence_index.max()) + 2)
    phis = np.arange(0, 180 + _PHI_STEP, _PHI_STEP)
    table = _transform_sigma0(forward(_SPEEDS, phis[:, None], incidences[:, None, None]))
    variance = _MODEL_ERROR**2 + (kp * sigma0 / (np.abs(sigma0) + SIGMA0_OFFSET)) ** 2
    speed_weights = sum(
        weight * (_SPEEDS / scale) ** 2 * np.exp(-((_SPEEDS / scale) ** 2) / 2)
        for weight, scale in _SPEED_PRIOR
    )
    squared_distance, prior_mass = _search_cone(
        table,
        speed_weights / np.sum(speed_weights) / _DIRECTION_COUNT,
        np.nan_to_num(_transform_sigma0(sigma0)),
        incidence_index,
        np.nan_to_num(azimuth),
        np.where(is_valid, 1 / variance, 0),
    )
    log_normalizer = -np.nansum(np.log(2 * np.pi * variance), axis=1) / 2
    return ConeFit(squared_distance, np.log(prior_mass) + log_normalizer)


def _transform_sigma0(sigma0: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(sigma0, 0) + SIGMA0_OFFSET)


@njit(cache=True)
def _search_cone(
    table: np.ndarray,
    speed_weights: np.ndarray,
    observed: np.ndarray,
    incidence_index: np.ndarray,
    azimuth: np.ndarray,
    precision: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's minimum squared distance d, and the prior mean of exp((d_min - d) / 2).

    `table` is on (incidence, phi, speed). At each direction, the search descends in speed from the
    previous direction's optimum.
    """
    cell_count, beam_count = observed.shape
    speed_count = len(speed_weights)
    min_distances, prior_masses = np.full(cell_count, np.inf), np.zeros(cell_count)
    phi_index = np.empty(beam_count, np.int64)
    for cell in range(cell_count):
        best_speed = _MAX_START_INDEX
        for direction in range(_DIRECTION_COUNT):
            for beam in range(beam_count):
                phi = direction * 360 / _DIRECTION_COUNT - azimuth[cell, beam]
                phi_index[beam] = round(abs((phi + 180) % 360 - 180) / _PHI_STEP)
            start, best_distance = min(best_speed, _MAX_START_INDEX), np.inf
            for step in (1, -1):
                speed, previous = start + min(step, 0), best_distance
                while 0 <= speed < speed_count:
                    distance = 0.0
                    for beam in range(beam_count):
                        lower = int(incidence_index[cell, beam])
                        fraction = incidence_index[cell, beam] - lower
                        predicted = (1 - fraction) * table[lower, phi_index[beam], speed]
                        predicted += fraction * table[lower + 1, phi_index[beam], speed]
                        distance += precision[cell, beam] * (observed[cell, beam] - predicted) ** 2
                    if distance < best_distance:
                        best_speed, best_distance = speed, distance
                    if distance < min_distances[cell]:
                        prior_masses[cell] *= np.exp((distance - min_distances[cell]) / 2)
                        min_distances[cell] = distance
                    excess = distance - min_distances[cell]
                    if excess < _MAX_DISTANCE_EXCESS:
                        prior_masses[cell] += speed_weights[speed] * np.exp(-excess / 2)
                    elif distance > previous:
                        break
                    speed, previous = speed + step, distance
    return min_distances, prior_masses
