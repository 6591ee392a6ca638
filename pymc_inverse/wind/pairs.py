"""Fits each cell's pair of nearly opposite winds, and their residuals, by least squares.

The backscatter of three beams lies near a two-dimensional surface, the forward model's cone, so a
fitted wind leaves one residual, along the normal to the cone. No result here depends on which
wind of a pair is the true one.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from pymc_inverse.wind.forward import MAX_SPEED, ForwardLikelihood
from pymc_inverse.wind.swath import EARTH_RADIUS, Cells, SiteLayout

BEAM_COUNT = 3
REFERENCE_SPACING = 25.0  # km
_NEIGHBOUR_COUNT = 9
# Cells farther apart than this multiple of the median spacing are not neighbours.
_MAX_NEIGHBOUR_DISTANCE = 2.4
_AXIS_COUNT = 12
_LOG_SPEED_BOUNDS = -2.0, float(np.log(MAX_SPEED))
_DIFFERENCE_STEP = 1e-4
# The sd in radians of a direction about its axis. It keeps a fit in its own ambiguity.
_DIRECTION_SD = 0.25
# The weight of a cell's own misfit in the choice of its axis, besides its neighbourhood's mean.
_OWN_MISFIT_WEIGHT = 0.3
# A trough's half-width in km, and the depth in m/s that noise explains.
_TROUGH_RADIUS, _TROUGH_NOISE = 150.0, 1.0


class AmbiguityPairs(NamedTuple):
    """The two fitted winds of each of n cells.

    Attributes
    ----------
    winds : ndarray, shape (2, n, 2)
    residuals : ndarray, shape (2, n)
        The signed distance of the log backscatter from the cone at each wind, in units of the
        likelihood's scale. It is 0 in a cell with fewer than three beams.
    sensitivities : ndarray, shape (n, 3)
        The derivative of the mean of the two residuals with respect to each log backscatter.
    """

    winds: np.ndarray
    residuals: np.ndarray
    sensitivities: np.ndarray

    @property
    def midpoints(self) -> np.ndarray:
        """The (n, 2) mean of the two winds."""
        return self.winds.mean(axis=0)

    @property
    def half_differences(self) -> np.ndarray:
        """The (n, 2) first wind less the midpoint."""
        return (self.winds[0] - self.winds[1]) / 2

    @property
    def speeds(self) -> np.ndarray:
        """The (n,) length of `half_differences`."""
        return np.linalg.norm(self.half_differences, axis=1)


def find_neighbours(layout: SiteLayout) -> tuple[np.ndarray, float]:
    """Return each site's 9 nearest sites, padded with its own index, and their spacing in km."""
    points = EARTH_RADIUS * layout.frames[:, 2]
    own_index = np.arange(len(points))[:, None]
    distances, neighbours = KDTree(points).query(points, _NEIGHBOUR_COUNT)
    spacing = float(np.median(distances[:, 1])) if len(points) > 1 else REFERENCE_SPACING
    neighbours = np.where(distances < _MAX_NEIGHBOUR_DISTANCE * spacing, neighbours, own_index)
    is_same_segment = layout.segment[neighbours] == layout.segment[:, None]
    return np.where(is_same_segment, neighbours, own_index), spacing


def compute_axis_variation(pairs: AmbiguityPairs, neighbours: np.ndarray) -> np.ndarray:
    """Return the rms difference in m/s between each wind and its neighbours', up to reversal."""
    vectors, squared_lengths = pairs.half_differences, pairs.speeds**2
    products = np.abs(np.einsum("nka,na->nk", vectors[neighbours], vectors))
    squared_distances = squared_lengths[:, None] + squared_lengths[neighbours] - 2 * products
    return np.sqrt(squared_distances.mean(axis=1).clip(min=0))


def find_speed_troughs(
    pairs: AmbiguityPairs, neighbours: np.ndarray, spacing: float, min_depth: float
) -> np.ndarray:
    """Return a mask of the lines of minimum speed whose relative depth exceeds `min_depth`."""
    speeds = pairs.speeds[neighbours].mean(axis=1)
    # A site on an edge has a neighbour that does not list it. It is compared only along the edge,
    # because a speed that falls toward the edge is not a minimum. Its steps there span two sites.
    own_index = np.arange(len(speeds))[:, None]
    is_edge = ~(neighbours[neighbours] == own_index[..., None]).any(axis=2).all(axis=1)
    neighbours = np.where(is_edge[:, None] & ~is_edge[neighbours], own_index, neighbours)
    envelope = _compute_closing(speeds, neighbours, round(_TROUGH_RADIUS / spacing))
    is_deep = envelope - speeds > np.maximum(min_depth * envelope, _TROUGH_NOISE)
    return is_deep & (_compute_closing(speeds, neighbours, 1) > speeds)


def _compute_closing(values: np.ndarray, neighbours: np.ndarray, radius: int) -> np.ndarray:
    """Return the morphological closing, which fills minima up to `2 * radius` sites wide."""
    for reduce in radius * [np.max] + radius * [np.min]:
        values = reduce(values[neighbours], axis=1)
    return values


def fit_ambiguity_pairs(
    cells: Cells, likelihood: ForwardLikelihood, neighbours: np.ndarray
) -> AmbiguityPairs:
    """Fit the two winds along the axis that fits each cell and its `neighbours` best."""
    misfit = _LogMisfit(cells, likelihood)
    axis, log_speed = _select_axes(misfit, neighbours)
    fits = [_fit_wind(misfit, log_speed, axis + angle) for angle in (0, np.pi)]
    winds, residuals, normals = (np.stack(values) for values in zip(*fits, strict=True))
    has_residual = (misfit.weights > 0).all(axis=1)
    sensitivities = normals.mean(axis=0) * misfit.weights * has_residual[:, None]
    return AmbiguityPairs(winds, residuals * has_residual, sensitivities)


class _LogMisfit:
    """The weighted residuals of the first three beams' log backscatter. A missing beam has 0."""

    def __init__(self, cells: Cells, likelihood: ForwardLikelihood) -> None:
        padding = (0, 0), (0, max(BEAM_COUNT - cells.sigma0.shape[1], 0))
        sigma0, incidence, azimuth, kp = (
            np.pad(values[:, :BEAM_COUNT], padding, constant_values=np.nan)
            for values in (cells.sigma0, cells.incidence, cells.azimuth, cells.kp)
        )
        sigma0 = sigma0.clip(min=likelihood.floor)
        variance = kp**2 + likelihood.model_error**2 + (likelihood.floor / sigma0) ** 2
        self.weights, self.observed = np.nan_to_num(variance**-0.5), np.nan_to_num(np.log(sigma0))
        self.incidence, self.azimuth = np.nan_to_num(incidence, nan=40), np.nan_to_num(azimuth)
        self.forward = likelihood.forward

    def __call__(self, log_speed: np.ndarray, direction: np.ndarray) -> np.ndarray:
        phi = np.degrees(direction)[:, None] - self.azimuth
        predicted = self.forward(np.exp(log_speed)[:, None], phi, self.incidence)
        return self.weights * (self.observed - np.log(predicted.clip(min=1e-12)))


def _select_axes(misfit: _LogMisfit, neighbours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scan the directions; return each cell's axis in radians, and its log speed there."""
    site_count = len(neighbours)
    squared_misfits, log_speeds = np.empty((2, site_count, 2 * _AXIS_COUNT))
    log_speed = np.full(site_count, 2.0)
    for index in range(2 * _AXIS_COUNT):
        direction = np.full(site_count, index * np.pi / _AXIS_COUNT)
        for _ in range(1 if index else 5):
            residual = misfit(log_speed, direction)
            derivative = residual - misfit(log_speed + _DIFFERENCE_STEP, direction)
            derivative /= _DIFFERENCE_STEP
            step = (derivative * residual).sum(axis=1) / ((derivative**2).sum(axis=1) + 1e-3)
            log_speed = (log_speed + step.clip(-1, 1)).clip(*_LOG_SPEED_BOUNDS)
        squared_misfits[:, index] = ((residual - derivative * step[:, None]) ** 2).sum(axis=1)
        log_speeds[:, index] = log_speed
    # The grid of directions is coarse, so a squared misfit below about 12 is a good fit.
    costs = np.log1p(squared_misfits.reshape(site_count, 2, _AXIS_COUNT).mean(axis=1) / 12)
    best = (costs[neighbours].mean(axis=1) + _OWN_MISFIT_WEIGHT * costs).argmin(axis=1)
    return best * np.pi / _AXIS_COUNT, log_speeds[np.arange(site_count), best]


def _fit_wind(
    misfit: _LogMisfit, log_speed: np.ndarray, axis: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run damped Gauss-Newton; return the winds, their residuals and the cone's unit normals."""
    direction, prior_precision = axis, np.diag([1e-2, _DIRECTION_SD**-2])
    for step_size in (1.0, 1.0, 0.6, 0.6, 0.6):
        residual = misfit(log_speed, direction)
        by_speed = (residual - misfit(log_speed + _DIFFERENCE_STEP, direction)) / _DIFFERENCE_STEP
        by_angle = (residual - misfit(log_speed, direction + _DIFFERENCE_STEP)) / _DIFFERENCE_STEP
        jacobian = np.stack([by_speed, by_angle], axis=-1)
        gradient = jacobian.mT @ residual[..., None]
        gradient[:, 1, 0] -= (direction - axis) / _DIRECTION_SD**2
        step = np.linalg.solve(jacobian.mT @ jacobian + prior_precision, gradient)[..., 0]
        log_speed = (log_speed + step[:, 0].clip(-0.25, 0.25)).clip(*_LOG_SPEED_BOUNDS)
        direction = direction + step_size * step[:, 1].clip(-0.25, 0.25)
    normal = np.cross(by_speed, by_angle)
    normal /= np.linalg.norm(normal, axis=1, keepdims=True).clip(min=1e-12)
    wind = np.exp(log_speed)[:, None] * np.column_stack([np.sin(direction), np.cos(direction)])
    return wind, (normal * residual).sum(axis=1), normal
